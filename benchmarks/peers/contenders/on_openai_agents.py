import uuid
from contextlib import asynccontextmanager

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from harness import INSTRUCTION, fetch, main, variant
from openai import AsyncOpenAI

set_tracing_disabled(True)


@asynccontextmanager
async def agent(url, path):
    async def ask(text):
        session = None if variant() == "memory" else SQLiteSession(uuid.uuid4().hex, path)
        try:
            return (await Runner.run(reader, text, max_turns=1000, session=session)).final_output
        finally:
            if session:
                session.close()

    model = OpenAIChatCompletionsModel("bench", AsyncOpenAI(base_url=url, api_key="none"))
    reader = Agent(name="reader", instructions=INSTRUCTION, model=model, tools=[function_tool(fetch)])
    yield ask


main(agent=agent)
