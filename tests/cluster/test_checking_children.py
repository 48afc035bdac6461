"""Replaying the child runs of a fan-out: for `check --waiting`, and to try an answer."""

import asyncio
import runpy

from callboard.web import create_app
from tests.cli.conftest import Terminal
from tests.cluster import serving
from tests.web.served import Api
from tests.web.served import serving as serving_app

cluster = serving.cluster
APP = """
from typing import Annotated
from pydantic import AfterValidator
from callboard import Context, node
from callboard.people import Assign

def known(courier):
    if courier != "SF":
        raise ValueError("No such courier.")
    return courier

async def pay(item: int) -> int:
    return item

@node
async def settle(ctx: Context, item: int) -> int:
    if item == 77:
        await ctx.call(pay, item)
        await ctx.ask("Courier?", Annotated[str, AfterValidator(known)], assign=Assign("kim"))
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
    async with serving_app(create_app(runner, serve=False)) as url, Api.at(url) as api:
        assert [one["id"] for one in (await api.get(f"runs/{waiting.run_id}"))["requests"]] == [request.id]
        refused = await api.send("POST", f"requests/{request.id}/answer", json={"value": "EMS"})
        assert (refused.status_code, "No such courier" in refused.json()["detail"]) == (400, True)
    assert (await runner.answer(request.id, "SF")).output == list(range(100))
