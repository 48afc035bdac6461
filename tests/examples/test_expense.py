"""The expense example, as its page shows it."""

import sqlite3
from contextlib import closing

import pytest

from callboard.examples.expense import root_agent
from callboard.testing import FakeClock, ScriptedModel
from tests.cli.conftest import Terminal

CLAIM = {"purpose": "会议", "amount": 8000, "manager": "li"}


@pytest.fixture
def books(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPENSE_BOOKS", str(tmp_path / "books.db"))

    def read():
        with closing(sqlite3.connect(tmp_path / "books.db")) as db:
            return db.execute("SELECT kind, amount FROM books ORDER BY rowid").fetchall()

    return read


async def test_a_returned_claim_is_amended_and_paid_on_its_day(runner_for, books):
    clock = FakeClock()
    runner = runner_for(root_agent, clock=clock, model=ScriptedModel([{"total": 6000}, {"total": 6000}]))
    result = await runner.run(CLAIM | {"receipt": "合计 6000 元", "pay_on": "2030/2/1"}, user="ann")
    assert (result.state, result.output) == ("RETURNED", None)
    result = await runner.send(result.run_id, "resubmit", {"amount": 6000})
    for name, verdict in [("li", True), ("fay", False), ("wang", False)]:
        result = await runner.answer(result.requests[0].id, verdict, by=name, reason="Too much")
    assert ((await runner.cases("RETURNED"))[0].fields["why"], len(books())) == ("Too much", 2)
    result = await runner.send(result.run_id, "resubmit", {"amount": 4000, "receipt": None})
    assert (await runner.answer(result.requests[0].id, True, by="li")).state == "SCHEDULED"
    clock.advance(days=31)
    await runner.run_due()
    assert books() == [("reserved", 6000), ("released", 6000), ("reserved", 4000), ("paid", 4000)]


async def test_the_commands_pass_a_request_on_and_show_where_claims_stick(runner_for, books, tmp_path, store):
    runner, cli = runner_for(root_agent), Terminal(tmp_path)
    result = await runner.answer((await runner.run(CLAIM)).requests[0].id, True, by="li")
    passed = cli("reassign", "expense", result.requests[1].id, "周", "--by", "wang", "--store", store)
    assert "is now for 周" in passed.out
    assert "no official dates for CN" in cli("check", "expense").out
    rows = [line.split()[:2] for line in cli("cases", "--stats", "--store", store).out.splitlines()]
    assert all(row in rows for row in (["BOARD", "1"], ["周", "1"], ["finance", "1"]))
