"""`callboard check --waiting`, on a fan-out that waits in its child runs."""

import asyncio
import runpy

from tests.cli.conftest import Terminal
from tests.cluster import serving

cluster = serving.cluster
APP = """
from callboard import Context, node

async def pay(item: int) -> int:
    return item

@node
async def settle(ctx: Context, item: int) -> int:
    if item == 77:
        await ctx.call(pay, item)
        await ctx.ask("Ship it?", bool)
    return item

@node
async def root_agent(ctx: Context, count: int) -> list[int]:
    return await ctx.map(settle, range(count))
"""


async def test_a_change_that_only_a_child_run_would_meet_is_found(cluster, store, tmp_path):
    async def check(old, new):
        (tmp_path / "app.py").write_text(APP.replace(old, new), encoding="utf-8")
        words = ("check", "app.py", "--waiting", "--store", store, "--json")
        return (await asyncio.to_thread(Terminal(tmp_path), *words)).json

    (tmp_path / "old.py").write_text(APP, encoding="utf-8")
    runner = cluster(runpy.run_path(str(tmp_path / "old.py"))["root_agent"], app="root_agent")
    waiting = await runner.run(100)
    [request] = waiting.requests
    assert request.run_id != waiting.run_id and await check("", "") == []
    [error] = await check("pay, item)", "pay, item + 1000)")
    assert (error["level"], error["runs"], "pay" in error["message"]) == ("error", [request.run_id], True)
    [error] = await check("range(count)", "range(count + 10)")
    assert "with the items of its child runs" in error["message"]
    assert (await runner.answer(request.id, True)).output == list(range(100))
