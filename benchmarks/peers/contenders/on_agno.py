import uuid
from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.openai.like import OpenAILike
from harness import INSTRUCTION, fetch, main


@asynccontextmanager
async def agent(url, path):
    async def ask(text):
        return (await reader.arun(text, session_id=uuid.uuid4().hex)).content

    model = OpenAILike(id="bench", base_url=url, api_key="none")
    reader = Agent(model=model, instructions=INSTRUCTION, tools=[fetch], telemetry=False)
    yield ask


main(agent=agent)
