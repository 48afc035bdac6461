"""A team run that kills its own process at a chosen journal write: FOLDER WRITE before|after."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from callboard import Agent, Context, Runner, tool
from callboard.stores import open_store
from callboard.testing import ScriptedModel, call
from tests.helpers import append, calls_then_reports, results_in

DELAYS = {"charge": 0.0, "reserve": 0.02, "notify": 0.04, "refund": 0.0, "quote": 0.01}


def build(folder):
    def effect(name, **options):
        async def work(item: str, ctx: Context) -> str:
            await asyncio.sleep(DELAYS[name])
            append(folder / "effects", f"{name} {item} {ctx.idempotency_key}")
            await asyncio.sleep(DELAYS[name])
            return f"{name} {item}"

        return tool(work, name=name, **options)

    def clerk(prompt):
        done = results_in(prompt)
        if not done:
            return [call(name, item="kettle") for name in ("charge", "reserve", "notify")]
        return call("refund", item="lid") if len(done) == 3 else call("finish_task", result=summary(prompt))

    def summary(prompt):
        return ", ".join(message.text for message in prompt.messages if message.role == "tool")

    sales = Agent(
        "sales",
        mode="task",
        model=ScriptedModel(clerk),
        tools=[effect("charge"), effect("reserve"), effect("notify"), effect("refund", approval=True)],
    )
    pricing = Agent(
        "pricing",
        mode="single_turn",
        model=ScriptedModel(calls_then_reports(call("quote", item="a"), call("quote", item="b"))),
        tools=[effect("quote", repeatable=True)],
    )
    script = calls_then_reports(call("sales", request="sell"), call("pricing", request="price"))
    return Agent("desk", model=ScriptedModel(script), sub_agents=[sales, pricing])


async def main(folder, fatal_write, moment):
    store = open_store(folder / "runs.db")
    commit, writes = store.commit, 0

    def die_if(now):
        if (writes, now) == (fatal_write, moment):
            os.kill(os.getpid(), signal.SIGKILL)

    async def counted(*arguments):
        nonlocal writes
        writes += 1
        die_if("before")
        written = await commit(*arguments)
        die_if("after")
        return written

    store.commit = counted
    runner = Runner(build(folder), store=store)
    result = await runner.run("Sell me a kettle", key="order")
    await runner.answer(result.requests[0].id, True)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
