from contextlib import asynccontextmanager

from harness import INSTRUCTION, fetch, main

from callboard import Agent, Runner, Workflow
from callboard.models import load_model


async def add_one(n: int) -> int:
    return n + 1


@asynccontextmanager
async def running(root, path):
    async def run(input):
        return (await runner.run(input)).output

    async with Runner(root, store=path) as runner:
        yield run


def agent(url, path):
    model = load_model("openai-chat:bench", base_url=url, api_key="none")
    return running(Agent("reader", model=model, instruction=INSTRUCTION, tools=[fetch], max_turns=1000), path)


def chain(size, path):
    steps = (Workflow.step(add_one, name=f"step{n}") for n in range(size))
    return running(Workflow("chain", [("START", *steps)]), path)


def fan_out(size, path):
    from callboard.patterns import fan_out

    return running(fan_out(add_one), path)


main(agent=agent, chain=chain, fan_out=fan_out)
