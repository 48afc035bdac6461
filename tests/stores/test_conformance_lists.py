"""What every store must do with pages, cases and files."""

from dataclasses import replace

from callboard.journal.records import Answer, Artifact, Changes, Run
from tests.stores.test_conformance import alive, entry, leased_run, new_run, park, request

FILE = Artifact("f1", "报告.csv", "text/csv", 3)


def ids(records):
    return [record.id for record in records]


async def add(opened, run_id, app="app", session=None, **fields):
    run = Run(run_id, app, session or run_id, "root", 1.0, 1.0, **fields)
    await opened.create(run, entry(run, 1))
    return run


async def test_runs_come_in_pages_and_by_user(opened):
    for run_id in "abcde":
        await add(opened, run_id, user="张三" if run_id in "ade" else None)
    assert ids(await opened.runs(app="app", before="d", limit=2)) == ["c", "b"]
    assert ids(await opened.runs(user="张三", status="running", before="e", limit=9)) == ["d", "a"]
    assert await opened.runs(before="missing", limit=9) == []


async def test_a_journal_can_be_read_from_a_point(opened):
    run, lease = await leased_run(opened)
    await opened.commit(lease, run, Changes([entry(run, seq, "ab"[seq % 2]) for seq in range(2, 9)]))
    assert [e.seq for e in await opened.entries("r1", after=3, limit=2)] == [4, 5]
    assert [e.seq for e in await opened.entries("r1", "a", after=2)] == [4, 6, 8]
    assert await opened.entries("r1", after=8) == []


async def test_the_inbox_comes_in_pages_and_leaves_out_events(opened):
    run, lease = await leased_run(opened)
    event = replace(request(run, "e"), kind="event")
    await opened.commit(
        lease, run, Changes(opened=[request(run, "z"), event, *(request(run, k) for k in "ba")])
    )
    for where in ({}, {"app": "app"}, {"app": "app", "session": "s"}, {"run_id": "r1"}):
        assert ids(await opened.inbox(**where)) == ["z", "b", "a"]
        assert ids(await opened.inbox(**where, after="z", limit=1)) == ["b"]
    assert ids(await opened.open_requests("r1")) == ["z", "e", "b", "a"]
    await opened.answer("z", Answer(True, 3.0))
    assert ids(await opened.inbox(after="z")) == ["b", "a"]
    assert await opened.inbox(app="other") == []


async def test_opening_a_request_again_replaces_it_but_never_undoes_an_answer(opened):
    run, lease = await leased_run(opened)
    await park(opened, lease, run, "q")
    escalated = replace(request(run, "q"), assignee="经理", deadline=9.0)
    await opened.commit(lease, run, Changes(opened=[escalated]))
    assert await opened.inbox() == [escalated]
    await opened.answer("q", Answer(None, 3.0))
    await opened.commit(lease, run, Changes(opened=[request(run, "q")]))
    assert await opened.request("q") == (escalated, "answered")
    assert await opened.answers("r1") == {"q": Answer(None, 3.0)}


async def test_cases_are_listed_by_time_in_their_state_and_counted(opened):
    await add(opened, "plain")
    await add(opened, "other", app="other", state="新", state_since=1.0)
    for run_id, state, since in [("a", "新", 3.0), ("b", "done", 2.0), ("c", "新", 2.0)]:
        await add(opened, run_id, state=state, state_since=since)
    moved = replace(await add(opened, "d"), state="新", state_since=1.0, cases={"root": {"n": 1}})
    await opened.commit(await opened.acquire("app", "d", "me", 30, alive), moved, Changes())
    assert await opened.cases("app", limit=1) == [moved]
    assert ids(await opened.cases("app", after="b", limit=9)) == ["c", "a"]
    assert ids(await opened.cases("app", state="新", entered_before=3.0, limit=9)) == ["d", "c"]
    assert await opened.case_counts("app") == {"新": 3, "done": 1}
    assert ids(await opened.cases(None, limit=2)) == ["other", "d"]


async def test_a_failed_run_can_be_cancelled_only_if_it_is_a_case(opened):
    await add(opened, "case", status="failed", due_at=None, state="新", state_since=1.0)
    await add(opened, "plain", status="failed", due_at=None)
    await opened.cancel("case")
    await opened.cancel("plain")
    assert await opened.due("app", 0) == {"case": ["case"]}


async def test_children_are_listed_in_order(opened):
    made = [await add(opened, run_id, parent=parent) for run_id, parent in ["zp", "bq", "ap"]]
    assert await opened.children("p") == [made[0], made[2]]


async def test_a_file_is_kept_once_and_found_throughout_its_session(opened):
    run = Run("r1", "app", "s", "root", 1.0, 1.0)
    for artifact in (FILE, replace(FILE, id="a", size=0), FILE):
        await opened.put_artifact(run, artifact, b"\0\xff1"[: artifact.size])
    await opened.create(run, entry(run, 1))
    await opened.put_artifact(await new_run(opened, "r2"), FILE, b"\0\xff1")
    assert (ids(await opened.artifacts("r1")), await opened.artifacts("r2")) == (["f1", "a"], [FILE])
    assert await opened.artifact("app", "s", "f1") == (FILE, b"\0\xff1")
    assert (await opened.artifact("app", "s", "a"))[1] == b""
    assert [await opened.artifact("app", "t", "f1"), await opened.artifact("other", "s", "f1")] == [None] * 2


async def test_a_file_whose_run_never_came_to_be_does_not_stay(opened):
    await new_run(opened, key="k")
    runs = [Run(name, "app", name, "root", 1.0, 1.0, name) for name in ("again", "session", "user", "old")]
    for run in runs:
        await opened.put_artifact(run, FILE, b"abc")
    await opened.create(runs[0], entry(runs[0], 1), "k")
    await opened.delete_session("app", "session")
    await opened.delete_user("app", "user")
    await opened.prune(1.0)
    assert [await opened.artifacts(run.id) for run in runs] == [[], [], [], [FILE]]
    await opened.prune(2.0)
    assert await opened.artifacts("old") == []
