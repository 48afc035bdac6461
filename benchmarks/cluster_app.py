"""What the workers of cluster.py run. Each effect adds a line to the file that LEDGER names."""

import asyncio
import os
import time

from callboard import SOP, Agent, Context, node, tool
from callboard.testing import ScriptedModel, call

MODEL_SECONDS = float(os.environ.get("MODEL_SECONDS", "0.3"))
ITEMS = 100


def stamp():
    """Tells in the journal which process began a step, and when."""
    return f"<{os.getpid()}@{time.time():.3f}>"


async def record(what: str) -> str:
    began = stamp()
    with open(os.environ["LEDGER"], "a", encoding="utf-8") as ledger:
        ledger.write(f"{what}\n")
    await asyncio.sleep(MODEL_SECONDS / 3)
    return began


async def ship(job: str) -> str:
    return await record(f"{job} ship")


@tool(approval=True)
async def pay(job: str) -> str:
    return await record(f"{job} pay")


async def assign(job: str) -> str:
    return await record(f"{job} assign")


async def close(job: str) -> str:
    return await record(f"{job} close")


async def label(job: str) -> str:
    return await record(f"{job} label")


def model_that_calls(name, argument):
    async def reply(prompt):
        began = stamp()
        await asyncio.sleep(MODEL_SECONDS)
        if prompt.messages[-1].role == "tool":
            return f"Done {began}"
        return call(name, **{argument: prompt.messages[-1].text})

    return ScriptedModel(reply)


shipper = Agent("shipper", mode="single_turn", model=model_that_calls("ship", "job"), tools=[ship])
desk = Agent("desk", model=model_that_calls("shipper", "request"), sub_agents=[shipper])
cashier = Agent("cashier", model=model_that_calls("pay", "job"), tools=[pay])
ticket = SOP(
    "ticket",
    initial="NEW",
    states={
        "NEW": {"next": [{"do": assign, "to": "OPEN"}]},
        "OPEN": {"after": {"2s": {"do": close, "to": "CLOSED"}}},
        "CLOSED": {"final": True},
    },
)


@node
async def mixed(job: str, ctx: Context) -> None:
    kind = job.partition("-")[0]
    if kind == "ticket":
        await ctx.call(ticket, {"job": job})
    elif kind == "fan":
        await ctx.map(label, [f"{job}-{item}" for item in range(ITEMS)], concurrency=20)
    else:
        await ctx.call({"team": desk, "approval": cashier}[kind], job)


def effects_of(job):
    kind = job.partition("-")[0]
    if kind == "fan":
        return [f"{job}-{item} label" for item in range(ITEMS)]
    names = {"team": ["ship"], "approval": ["pay"], "ticket": ["assign", "close"]}[kind]
    return [f"{job} {name}" for name in names]


root_agent = mixed
