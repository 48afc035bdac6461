from contextlib import asynccontextmanager

from harness import INSTRUCTION, fetch, main
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


@asynccontextmanager
async def agent(url, path):
    async def ask(text):
        return (await reader.run(text, usage_limits=UsageLimits(request_limit=None))).output

    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="none"))
    reader = Agent(model, instructions=INSTRUCTION, tools=[fetch])
    yield ask


main(agent=agent)
