from contextlib import asynccontextmanager

from google.adk import Agent
from google.adk.integrations.openai import OpenAILlm
from google.adk.runners import InMemoryRunner
from google.genai.types import Content, Part
from harness import INSTRUCTION, fetch, main


@asynccontextmanager
async def agent(url, path):
    async def ask(text):
        session = await runner.session_service.create_session(app_name="bench", user_id="user")
        message = Content(role="user", parts=[Part(text=text)])
        events = runner.run_async(user_id="user", session_id=session.id, new_message=message)
        return [event async for event in events][-1].content.parts[0].text

    model = OpenAILlm(model="bench", base_url=url, api_key="none")
    reader = Agent(name="reader", model=model, instruction=INSTRUCTION, tools=[fetch])
    runner = InMemoryRunner(reader, app_name="bench")
    yield ask


main(agent=agent)
