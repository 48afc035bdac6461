"""What every store must do when it deletes and prunes."""

import asyncio

import pytest

from callboard.base.errors import LeaseLost
from callboard.journal.records import Artifact, Changes, Run
from callboard.journal.store import Removed
from callboard.memory.index import new_passage
from callboard.stores.shelves import Shelf
from tests.stores.test_conformance import alive, entry, leased_run, request


async def put(opened, run_id, session, *, app="app", user=None, status="done", at=1.0, position=None, **more):
    """A run with one of everything."""
    run = Run(run_id, app, session, "root", at, at, user, **more)
    await opened.create(run, entry(run, 1), key=f"key {run_id}")
    await opened.post(run_id, {"a": 1})
    await opened.put_artifact(run, Artifact("f", "f.txt", "text/plain", 1), b"f")
    lease = await opened.acquire(app, session, "me", 30, alive)
    run.status, run.due_at, run.inbox = status, None, 1
    changes = Changes([entry(run, 2, position=position)], {"k": "1"}, [request(run, f"req {run_id}")])
    await opened.commit(lease, run, changes)
    await opened.release(lease)
    for shelf in [Shelf(app, "session", session), *([Shelf(app, "user", user)] if user else [])]:
        await opened.add_passages(shelf, [new_passage("m", "red", at)])


async def traces(opened, run_id, session, app="app"):
    found = [
        await opened.run(run_id),
        await opened.entries(run_id),
        await opened.keyed(app, f"key {run_id}"),
        await opened.mail(run_id),
        await opened.artifacts(run_id),
        await opened.request(f"req {run_id}"),
        await opened.conversation(app, session),
        await opened.state(app, session),
        await opened.shelf_size(Shelf(app, "session", session)),
    ]
    return {bool(one) for one in found}


async def left(opened):
    return sorted(run.id for run in await opened.runs(limit=99))


async def test_deleting_a_session_takes_all_of_it_and_nothing_else(opened):
    await put(opened, "r1", "s", user="alice", status="waiting", position=1)
    await put(opened, "r2", "t", position=1)
    await put(opened, "r3", "s", app="other", position=1)
    assert await opened.delete_session("app", "s") == Removed(sessions=1, runs=1, memories=1)
    await opened.compact()
    assert await traces(opened, "r1", "s") == {False}
    assert await traces(opened, "r2", "t") == await traces(opened, "r3", "s", "other") == {True}
    assert await opened.shelf_size(Shelf("app", "user", "alice")) == 1
    assert await opened.delete_session("app", "s") == Removed()


async def test_deleting_a_user_takes_their_shelf_and_each_of_their_sessions_whole(opened):
    await put(opened, "r1", "s", user="alice", position=1)
    await put(opened, "r2", "s", position=2)
    await put(opened, "r3", "t", user="alice")
    await put(opened, "r4", "alice", user="bob")
    await put(opened, "r5", "s", user="alice", app="other")
    assert await opened.delete_user("app", "alice") == Removed(sessions=2, runs=3, memories=3)
    assert await left(opened) == ["r4", "r5"]
    assert await traces(opened, "r2", "s") == {False}
    shelves = [Shelf("app", "user", "alice"), Shelf("app", "user", "bob"), Shelf("other", "user", "alice")]
    assert [await opened.holding(shelf, [["red"]], 5) != [[]] for shelf in shelves] == [False, True, True]


async def test_a_lease_from_before_a_deletion_has_no_power_over_the_session_begun_again(opened):
    old, stale = await leased_run(opened)
    await opened.delete_session("app", "s")
    with pytest.raises(LeaseLost, match="deleted"):
        await opened.commit(stale, old, Changes([entry(old, 2)], {"k": "1"}))
    new, lease = await leased_run(opened, run_id="r2")
    await opened.release(stale)
    for attempt in (
        opened.renew(stale, 30),
        opened.commit(stale, new, Changes()),
        opened.commit(lease, old, Changes()),
    ):
        with pytest.raises(LeaseLost):
            await attempt
    assert await opened.commit(lease, new, Changes([entry(new, 2)]))
    assert await opened.state("app", "s") == {}


async def test_pruning_takes_only_what_nothing_needs(opened):
    for status in ("done", "failed", "stopped", "cancelled"):
        await put(opened, status, status, status=status, user="alice", position=1)
    for name, options in {
        "waiting": {"status": "waiting"},
        "running": {"status": "running"},
        "new": {"at": 9},
    }.items():
        await put(opened, f"{name} spoke", name, position=1)
        await put(opened, f"{name} silent", name)
        await put(opened, name, name, **options)
    await put(opened, "leased", "leased", status="failed")
    await opened.acquire("app", "leased", "me", 30, alive)
    await put(opened, "other", "done", app="other")
    everything = await left(opened)
    expected = Removed(sessions=4, runs=7, memories=4)
    assert await opened.prune(5, app="app", dry_run=True) == expected
    assert await left(opened) == everything
    assert await opened.prune(5, app="app") == expected
    kept = [f"{name}{end}" for name in ("waiting", "running", "new") for end in ("", " spoke")]
    assert await left(opened) == sorted([*kept, "leased", "other"])
    assert await traces(opened, "waiting spoke", "waiting") == {True}
    assert await traces(opened, "done", "done") == {False}
    assert await opened.shelf_size(Shelf("app", "user", "alice")) == 1
    assert await opened.prune(5) == Removed(sessions=1, runs=1, memories=1)


async def test_pruning_keeps_an_open_case_and_the_children_of_a_run_that_stays(opened):
    await put(opened, "case", "case", status="failed", state="新")
    await put(opened, "closed", "closed", state="完")
    for session, status in [("s", "waiting"), ("t", "done")]:
        await put(opened, session, session, status=status)
        await put(opened, f"{session} child", session, parent=session)
        await put(opened, f"{session} grandchild", session, parent=f"{session} child")
    await opened.prune(5)
    assert await left(opened) == ["case", "s", "s child", "s grandchild"]
    assert await opened.acquire("app", "s", "me", 30, alive)


async def test_a_child_with_a_lease_of_its_own_learns_why_it_lost_it(opened):
    await put(opened, "child", "s", parent="parent", status="running")
    stale = await opened.acquire("app", "s/child", "me", -1, alive)
    lease = await opened.acquire("app", "s/child", "you", 30, alive)
    assert await opened.commit(lease, await opened.run("child"), Changes())
    with pytest.raises(LeaseLost, match="took over"):
        await opened.renew(stale, 30)
    await opened.delete_session("app", "s")
    with pytest.raises(LeaseLost, match="deleted"):
        await opened.renew(lease, 30)


async def test_a_deletion_that_races_with_commits_leaves_nothing(opened):
    async def race(name):
        run, lease = await leased_run(opened, run_id=name, session=name)
        changes = Changes([entry(run, 2, position=1)], {"k": "1"}, [request(run, f"req {name}")])
        committed, removed = await asyncio.gather(
            opened.commit(lease, run, changes), opened.delete_session("app", name), return_exceptions=True
        )
        assert committed is True or isinstance(committed, LeaseLost)
        assert (removed.runs, await traces(opened, name, name)) == (1, {False})

    await asyncio.gather(*(race(f"r{n}") for n in range(20)))
