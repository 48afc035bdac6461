"""What was stored before effects had a record gets the same protection."""

import contextlib
import shutil
import sqlite3
from decimal import Decimal

import pytest

from callboard import node, tool
from callboard.base.values import clip, dumps
from callboard.testing import FakeClock
from tests.promises import holding
from tests.promises.paying import roots
from tests.promises.waiting import STORES


@pytest.fixture
def released(store):
    shutil.copy(STORES / "format-1-paying.db", store)


async def test_an_old_payment_or_approval_holds_an_equal_call_back(runner_for, released):
    runner = runner_for(roots(paid := [])[0])
    assert [(e.tool, e.status) for e in (await runner.run(key="small")).effects] == [("pay", "done")]
    assert "receipt for small" in (await runner.run("small", session="small")).output
    assert "pending" in (await runner.run("large", session="large")).output
    (request,) = await runner.inbox()
    assert (await runner.answer(request.id, True)).status == "done" and paid == ["large"]


async def test_an_old_waiting_run_holds_its_business_key_and_can_be_undone(runner_for, released):
    paid, undone = [], []
    runner = runner_for(roots(paid, once="order", undo=lambda order: undone.append(order))[1])
    assert "not made" in (await runner.run()).reason
    await runner.cancel((await runner.run(key="order")).run_id, undo=True)
    assert (paid, undone) == ([], ["ordered"])


async def test_an_old_run_that_has_ended_holds_its_business_key(runner_for, released):
    runner = runner_for(roots(paid := [], once="order")[0])
    assert "not made" in (await runner.run("small", session="another")).output
    assert "receipt" in (await runner.run("new", session="another")).output and paid == ["new"]


@pytest.mark.parametrize(
    "recorded", [{"amount": "10.50", "note": ""}, clip(dumps({"amount": "10.50", "note": "长" * 3000}), 2000)]
)
async def test_an_old_call_holds_its_key_however_it_was_recorded(runner_for, tmp_path, recorded):
    store = shutil.copy(STORES / "format-1-paying.db", tmp_path / "edited.db")
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        db.execute(
            "UPDATE entries SET data = json_set(data, '$.input', json(?)) "
            "WHERE json_extract(data, '$.input.order') = 'small'",
            [dumps(recorded)],
        )

    def pay(amount: Decimal, note: str) -> None: ...

    tools = {"pay": tool(pay, once="amount")}  # where only running the node finds it

    @node
    async def till(ctx, amount: str):
        await ctx.call(tools["pay"], amount, "")

    runner = runner_for(till, store=store)
    assert [(await runner.run(amount)).status for amount in ("10.5", "11")] == ["failed", "done"]


async def test_an_old_waiting_run_does_not_pay_again_under_a_new_name(runner_for, released):
    runner = runner_for(roots(paid := [], name="charge")[1])
    waiting = await runner.run(key="order")
    (request,) = (await runner.answer(waiting.requests[0].id, True)).requests
    assert ((await runner.answer(request.id, "same")).status, paid) == ("done", [])


async def test_an_old_fork_is_linked_with_its_original(runner_for, released):
    runner = runner_for(roots([])[1])
    original = await runner.run(key="order")
    (fork,) = await runner.forks(original.run_id)
    assert fork.forked_from == original.run_id
    assert original.run_id in [one.get("run_id") for one in await runner.repeats(fork.run_id, "order")]


@pytest.fixture
def held(store):
    shutil.copy(STORES / "format-1-holding.db", store)


@pytest.mark.parametrize(("days", "state", "payments"), [(1, "PAID", [1]), (4, "LAPSED", [])])
async def test_an_old_case_that_waits_for_an_approval_gets_its_timer(runner_for, held, days, state, payments):
    clock = FakeClock()
    runner = runner_for(holding.root(paid := []), clock=clock)
    clock.advance(days=days)
    (result,) = await runner.run_due()  # nothing but the migration has made it due
    for request in result.requests:
        result = await runner.answer(request.id, True)
    assert (result.state, paid) == (state, payments)
