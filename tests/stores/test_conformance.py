"""What every store must do."""

import asyncio
import dataclasses

import pytest

from callboard import Budget
from callboard.base.errors import LeaseLost, StoreError
from callboard.journal.budget import Usage
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Changes, Request, Run


def alive(owner):
    return False


def entry(run, seq, scope="", position=None):
    return Entry(run.id, seq, scope, "步骤", "finished", 1.5, {"output": ["退款", None, "\ud800"]}, position)


def request(run, request_id):
    return Request(request_id, "approval", "可以吗?", {"amount": 1}, {"type": "boolean"}, run.id, "a/b", 2.0)


async def new_run(opened, run_id="r1", app="app", session="s", key=None):
    run = Run(run_id, app, session, "root", 1.0, 1.0)
    await opened.create(run, entry(run, 1), key)
    return run


async def leased_run(opened, **options):
    run = await new_run(opened, **options)
    return run, await opened.acquire(run.app, run.session, "me", 30, alive)


async def park(opened, lease, run, *request_ids, due_at=None, withdrawn=()):
    changes = Changes(opened=[request(run, key) for key in request_ids], withdrawn=list(withdrawn))
    return await opened.commit(lease, dataclasses.replace(run, status="waiting", due_at=due_at), changes)


async def test_a_run_and_its_entries_come_back_as_written(opened):
    run, lease = await leased_run(opened)
    run = dataclasses.replace(
        run,
        status="done",
        output={"答": 1},
        usage=Usage(2, 1, None),
        budget=Budget(model_calls=3),
        due_at=None,
    )
    written = [entry(run, 2, "root"), entry(run, 3, "root/inner"), entry(run, 4, "root")]
    assert await opened.commit(lease, run, Changes(entries=written))
    assert await opened.run("r1") == run
    assert await opened.entries("r1") == [entry(run, 1), *written]
    assert await opened.entries("r1", "root") == [written[0], written[2]]
    assert await opened.run("missing") is None


async def test_a_key_starts_one_run_for_each_app(opened):
    await asyncio.gather(*(new_run(opened, f"r{n}", key="k") for n in range(5)))
    await new_run(opened, "other", app="other", key="k")
    assert [run.id for run in await opened.runs(app="app", limit=9)] == [await opened.keyed("app", "k")]
    assert await opened.keyed("other", "k") == "other"


async def test_runs_are_listed_newest_first_and_filtered(opened):
    for run_id, session in [("a", "s"), ("b", "t"), ("c", "s")]:
        await new_run(opened, run_id, session=session)
    assert [run.id for run in await opened.runs(limit=2)] == ["c", "b"]
    assert [run.id for run in await opened.runs(session="s", limit=9)] == ["c", "a"]
    assert await opened.runs(status="done", limit=9) == []


async def test_a_session_has_one_writer_until_it_lets_go(opened):
    leases = await asyncio.gather(*(opened.acquire("app", "s", f"o{n}", 30, alive) for n in range(5)))
    (winner,) = filter(None, leases)
    assert await opened.acquire("other app", "s", "x", 30, alive)
    await opened.release(winner)
    assert (await opened.acquire("app", "s", "next", 30, alive)).epoch > winner.epoch


@pytest.mark.parametrize(("seconds", "is_dead"), [(-1, alive), (30, lambda owner: owner == "old")])
async def test_a_writer_that_was_replaced_writes_nothing(opened, seconds, is_dead):
    run = await new_run(opened)
    old = await opened.acquire("app", "s", "old", seconds, alive)
    assert await opened.acquire("app", "s", "new", 30, is_dead)
    with pytest.raises(LeaseLost):
        await opened.commit(old, run, Changes(entries=[entry(run, 2)], state={"k": "1"}))
    with pytest.raises(LeaseLost):
        await opened.renew(old, 30)
    await opened.release(old)
    assert await opened.acquire("app", "s", "third", 30, alive) is None
    assert (len(await opened.entries("r1")), await opened.state("app", "s")) == (1, {})


async def test_renewing_keeps_a_lease(opened):
    await opened.renew(await opened.acquire("app", "s", "me", -1, alive), 30)
    assert await opened.acquire("app", "s", "rival", 30, alive) is None


async def test_a_commit_is_all_or_nothing_and_does_not_spoil_its_neighbours(opened):
    run, lease = await leased_run(opened)
    bad = opened.commit(lease, run, Changes(entries=[entry(run, 2), entry(run, 1)], state={"bad": "1"}))
    good = opened.commit(lease, run, Changes(entries=[entry(run, 3)], state={"good": "1"}))
    failure, success = await asyncio.gather(bad, good, return_exceptions=True)
    assert isinstance(failure, StoreError) and success is True
    assert [e.seq for e in await opened.entries("r1")] == [1, 3]
    assert await opened.state("app", "s") == {"good": "1"}


async def test_state_and_conversation_belong_to_the_session(opened):
    first, lease = await leased_run(opened)
    second = await new_run(opened, "r2")
    await opened.commit(lease, first, Changes([entry(first, 2, position=1)], {"a": "1", "b": "2"}))
    await opened.commit(lease, second, Changes([entry(second, 2, position=2)], {"a": None, "b": '"二"'}))
    await opened.commit(lease, first, Changes([entry(first, 3), entry(first, 4, position=3)]))
    assert [(e.run_id, e.seq) for e in await opened.conversation("app", "s")] == [
        ("r1", 2),
        ("r2", 2),
        ("r1", 4),
    ]
    assert [e.position for e in await opened.conversation("app", "s", after=2)] == [3]
    assert await opened.state("app", "s") == {"b": '"二"'}
    assert (await opened.conversation("other", "s"), await opened.state("app", "t")) == ([], {})


async def test_one_answer_wins_and_makes_the_run_due(opened):
    run, lease = await leased_run(opened)
    await park(opened, lease, run, "q1", "q2")
    assert await opened.due("app", 9e9) == {}
    won = await asyncio.gather(*(opened.answer("q1", Answer(n, 3.0, "by", "why")) for n in range(4)))
    assert won.count(True) == 1
    assert await opened.answers("r1") == {"q1": Answer(won.index(True), 3.0, "by", "why")}
    assert await opened.inbox(app="app") == await opened.inbox(session="s") == [request(run, "q2")]
    assert await opened.due("app", 0) == {"s": ["r1"]}
    await opened.commit(lease, run, Changes(taken=["q1"]))
    assert (await opened.answers("r1"), await opened.request("q1")) == ({}, (request(run, "q1"), "taken"))


async def test_a_run_cannot_park_past_an_answer_that_it_has_not_seen(opened):
    run, lease = await leased_run(opened)
    await opened.commit(lease, run, Changes(opened=[request(run, "q")]))
    await opened.answer("q", Answer(True, 3.0))
    assert not await park(opened, lease, run, "q")
    assert (await opened.run("r1")).status == "running"
    assert await park(opened, lease, await opened.run("r1"), "later")


async def test_a_last_commit_gives_up_the_lease_only_if_it_is_written(opened):
    run, lease = await leased_run(opened)
    await opened.post("r1", {})
    assert not await opened.commit(lease, dataclasses.replace(run, status="waiting"), Changes(is_last=True))
    assert not await opened.acquire("app", "s", "other", 30, alive)
    assert await opened.commit(lease, dataclasses.replace(run, status="done"), Changes(is_last=True))
    assert await opened.acquire("app", "s", "other", 30, alive)


async def test_requests_that_a_run_no_longer_waits_for_are_withdrawn_and_can_reopen(opened):
    run, lease = await leased_run(opened)
    await park(opened, lease, run, "q1")
    await park(opened, lease, run, "q2", withdrawn=["q1"])
    assert not await opened.answer("q1", Answer(True, 3.0))
    await park(opened, lease, run, "q1", withdrawn=["q2"])
    assert [r.id for r in await opened.inbox(run_id="r1")] == ["q1"]


async def test_a_timer_is_due_from_its_time_and_only_for_its_app(opened):
    run, lease = await leased_run(opened)
    await park(opened, lease, run, due_at=100.0)
    assert [await opened.due("app", 99), await opened.due("other", 100)] == [{}, {}]
    assert await opened.due("app", 100) == {"s": ["r1"]}


async def test_cancelling_closes_requests_and_survives_the_owners_commits(opened):
    run, lease = await leased_run(opened)
    await park(opened, lease, run, "q")
    await opened.cancel("r1")
    await opened.commit(lease, run, Changes())
    assert (await opened.run("r1")).cancelling
    assert await opened.inbox() == []


async def test_mail_is_counted_and_kept_in_order_until_the_run_is_over(opened):
    run, lease = await leased_run(opened)
    assert [await opened.post("r1", {"n": n}) for n in ("一", "二")] == [True, True]
    assert not await park(opened, lease, run)
    await opened.commit(lease, dataclasses.replace(run, status="done"), Changes())
    assert not await opened.post("r1", {})
    assert await opened.mail("r1") == [{"n": "一"}, {"n": "二"}]


async def test_arrivals_count_mail_and_a_cancellation(opened):
    await new_run(opened)
    assert await opened.arrivals("r1") == await opened.arrivals("gone") == (0, False)
    await opened.post("r1", {})
    assert await opened.arrivals("r1") == (1, False)
    await opened.cancel("r1")
    assert await opened.arrivals("r1") == (2, True)


async def test_a_reader_that_never_pauses_lets_other_tasks_run(opened):
    await new_run(opened)
    cancelling = asyncio.create_task(opened.cancel("r1"))
    while not (await opened.run("r1")).cancelling:
        pass
    await cancelling
    assert await opened.due("app", 0) == {"s": ["r1"]}


async def test_a_closed_store_opens_again(opened):
    run = await new_run(opened)
    await opened.close()
    assert await opened.run("r1") == run


async def test_a_commit_that_is_repeated_does_no_harm_but_an_entry_never_changes(opened):
    run, lease = await leased_run(opened)
    changes = Changes([entry(run, 2, position=1), entry(run, 3)], {"k": "1"}, [request(run, "q")])
    assert await opened.commit(lease, run, changes)
    await opened.answer("q", Answer(True, 3.0))
    assert await opened.commit(lease, run, changes)
    with pytest.raises(StoreError, match="never change"):
        await opened.commit(lease, run, Changes([dataclasses.replace(entry(run, 3), data={})]))
    assert await opened.entries("r1") == [entry(run, 1), *changes.entries]
    assert (len(await opened.conversation("app", "s")), list(await opened.answers("r1"))) == (1, ["q"])


async def test_names_may_hold_any_character_and_a_path_may_be_long(opened):
    names = ["a\0b", "a\1\3b", "ab", "%s ? $1 '\"\\ /* 会话 */"]
    scope = "/".join(str(n**9) for n in range(500))
    for name in names:
        run, lease = await leased_run(opened, run_id=name, app=name, session=name, key=name)
        written = dataclasses.replace(entry(run, 2, scope), name=name, data={name: name})
        await opened.commit(lease, run, Changes([written], {name: "1"}))
        assert (await opened.keyed(name, name), await opened.state(name, name)) == (name, {name: "1"})
        assert await opened.entries(name, scope) == [written]
    assert [run.session for run in await opened.runs(limit=9)] == names[::-1]
    with pytest.raises(StoreError, match="not valid Unicode"):
        await new_run(opened, session="\ud800")


async def test_of_an_answer_and_a_cancellation_that_race_neither_is_half_done(opened):
    async def race(name):
        run, lease = await leased_run(opened, run_id=name, session=name)
        await park(opened, lease, run, name)
        _, won, _ = await asyncio.gather(
            opened.post(name, {}), opened.answer(name, Answer(1, 3.0)), opened.cancel(name)
        )
        assert (await opened.request(name))[1] == ("answered" if won else "withdrawn")
        assert (await opened.run(name)).inbox == 2 + won

    await asyncio.gather(*(race(f"r{n}") for n in range(20)))
