"""Searching, filtering and sorting runs and requests, in each database."""

from dataclasses import replace

import pytest

from callboard import CallboardError
from callboard.journal.budget import Usage
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Changes, Request, Run
from callboard.stores.sql.search import Search


async def listed(store, run_id, input="", *, requests=(), entries=(), session=None, **fields):
    run = Run(run_id, fields.pop("app", "app"), session or run_id, "root", 1.0, 1.0, fields.pop("user", None))
    await store.create(run, Entry(run_id, 1, "", "", "input", 1.0, {"input": input}))
    return await rested(store, replace(run, **{"status": "waiting"} | fields), requests, entries)


async def rested(store, run, requests=(), entries=()):
    lease = await store.acquire(run.app, run.session, "me", 30, lambda _: False)
    await store.commit(lease, run, Changes(list(entries), opened=list(requests), is_last=True))
    return run


def approval(name, run_id, payload=None, **more):
    return Request(
        name, more.pop("kind", "approval"), "Pay?", payload, {"type": "boolean"}, run_id, "p", 1.0, **more
    )


async def found_runs(store, order="newest", **search):
    return [run.id for run in (await store.find_runs("app", Search(order, 9, **search)))[0]]


async def found_requests(store, order="oldest", **search):
    return [one.request.id for one in (await store.find_requests("app", Search(order, 9, **search)))[0]]


async def test_a_run_is_found_by_any_part_of_what_was_said_in_it(opened):
    answer = Entry("b", 2, "root", "ask", "answer", 2.0, {"value": "ORD-20260905", "by": "ann"})
    await listed(opened, "a", "我要退款，水壶漏水\0\ud800", user="Émile", status="failed", reason="Timeout")
    await listed(opened, "b", {"item": "Kettle", "off": "50%"}, entries=[answer], usage=Usage(cost=2.0))
    await listed(opened, "c", ["x" * 5000], output="已退款 ￥８９", status="done", updated_at=0.5)
    await listed(opened, "d", "退款", app="other")
    expected = {
        "退款": "ca", "漏": "a", "退款 水壶": "a", "éMILE": "a", "timeout": "a", "ＫＥＴＴ": "b", "0905": "b",
        "89": "c", "%": "b", "k_t": "", "item": "", "usage": "", "!": "", " ": "cba",
    }  # fmt: skip
    assert {text: "".join(await found_runs(opened, text=text)) for text in expected} == expected
    assert [await found_runs(opened, order) for order in ("oldest", "cost", "updated")] == [
        list(ids) for ids in ("abc", "bca", "bac")
    ]
    assert await opened.find_runs("app", Search("newest", 9, text="退款"), status="waiting") == ([], None)
    await opened.delete_session("app", "a")
    assert await found_runs(opened, text="漏") == []
    with pytest.raises(CallboardError, match="no cursor"):
        await found_runs(opened, cursor="a")


async def test_a_cursor_holds_when_its_row_has_moved_or_gone(opened):
    cases = [await listed(opened, f"c{n}", state="新", state_since=0.1 + n // 2) for n in range(5)]
    page, cursor = await opened.find_cases("app", Search("longest", 3), "新")
    assert page == cases[:3]
    await rested(opened, replace(cases[2], state="done", state_since=9.0))
    assert await opened.find_cases("app", Search("longest", 3, cursor), "新") == (cases[3:], None)
    await opened.delete_session("app", "c2")
    assert await opened.find_cases("app", Search("longest", 2, cursor), None) == (cases[3:], None)


async def test_requests_are_found_by_their_conversation_and_stay_late(opened):
    await listed(opened, "first", "水壶漏水", session="s", status="done")
    small = approval(
        "small", "r", {"arguments": {"amount": 5, "for_user": True}}, assignee="finance", deadline=3.0
    )
    run = await listed(opened, "r", "yes", session="s", requests=[small])
    large = approval("large", "t", {"case": {"报销金额": "1899.00"}}, assignee="李敏", deadline=2.0)
    others = [
        approval("theirs", "t", for_user=True),
        approval("gate", "t", kind="event"),
        approval("bare", "t"),
    ]
    await listed(opened, "t", requests=[large, *others, approval("bare", "t")], user="ann")
    await listed(
        opened,
        "case",
        state="新",
        state_since=1.0,
        cases={"root": {"deadline": 1.0, "case": {"a": "打印机"}}},
    )
    assert await found_requests(opened) == ["small", "large", "bare"]
    assert (
        await found_requests(opened, "amount")
        == await found_requests(opened, "deadline")
        == ["large", "small", "bare"]
    )
    assert (
        await found_requests(opened, text="漏水 finance")
        == await found_requests(opened, names=["fay", "finance"])
        == ["small"]
    )
    assert await found_requests(opened, text="1899") == await found_requests(opened, late_at=2.5) == ["large"]
    (theirs,), _ = await opened.find_requests("app", Search("oldest", 9), for_user=True)
    assert (theirs.request.id, theirs.run.user) == ("theirs", "ann")

    await rested(opened, run, [replace(small, assignee="cfo", deadline=99.0)])
    assert await found_requests(opened, late_at=4.0, names=["cfo"]) == ["small"]
    assert await found_runs(opened, late_at=2.5) == ["case", "t"]
    assert await found_runs(opened, names=["ann", "cfo"]) == ["t", "r"]
    assert await found_runs(opened, text="打印") == ["case"]
    await opened.answer("small", answer := Answer(True, 5.0, "fay"))
    assert await opened.standing("small") == (3.0, answer)
    assert [(one.request.id, one.answer) for one in await opened.decided("r", 5)] == [("small", answer)]
