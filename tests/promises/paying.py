"""Runs that paid, or were about to, before effects had a record.

`python -m tests.promises.paying STORE` stored them with the release of format 1. For PostgreSQL, `pg_dump
--schema=callboard --inserts --no-owner` then gave `format-1.sql`, which has the runs of `waiting.py` too.
"""

import asyncio
import sys

from callboard import Agent, Runner, node, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in


def roots(paid, name="pay", **options):
    @tool(name=name, approval=lambda order: order.startswith("large"), **options)
    def pay(order: str) -> str:
        paid.append(order)
        return f"receipt for {order}"

    @node
    async def order(ctx):
        await ctx.call(pay, "ordered")
        return await ctx.ask("Ship it?", bool)

    def script(prompt):
        return " ".join(results_in(prompt)) or call(name, order=prompt.messages[-1].text)

    return Agent("till", model=ScriptedModel(script), tools=[pay]), order


async def store_them(location):
    till, order = roots([])
    async with Runner(till, store=location) as runner:
        for text in ("small", "large"):
            await runner.run(text, session=text, key=text)
    async with Runner(order, store=location) as runner:
        await runner.fork((await runner.run(key="order")).run_id, "order/pay", output="pretend")


if __name__ == "__main__":
    asyncio.run(store_them(sys.argv[1]))
