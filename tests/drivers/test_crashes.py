"""Real processes, killed for real."""

import asyncio
import itertools
import signal
from collections import Counter

import pytest

from callboard import CallboardError, Context, Runner, node, tool
from callboard.base.errors import StoreError
from callboard.host import Host
from callboard.intake import Message
from callboard.journal.records import Answer
from callboard.stores import open_store
from tests.drivers import crashing_team
from tests.helpers import append, eventually, lines, python, stored


async def finish_truthfully(folder, kinds):
    """Resume, answering each request as someone would who looked up what really happened."""
    async with Runner(crashing_team.build(folder), store=folder / "runs.db") as runner:
        await runner.run_due()
        while requests := await runner.inbox():
            request = requests[0]
            kinds[request.kind] += 1
            answer = True
            if request.kind == "unknown_outcome":
                key = request.payload["idempotency_key"]
                found = [line.rpartition(" ")[0] for line in lines(folder / "effects") if line.endswith(key)]
                answer = {"result": found[0]} if found else "retry"
                kinds["supplied" if found else "retried"] += 1
            await runner.answer(request.id, answer)
        return await runner.run("Sell me a kettle", key="order")


async def finished_calls(folder):
    store = open_store(folder / "runs.db")
    (run,) = await store.runs(limit=1)
    finished = [
        e.data["output"]
        for e in await store.entries(run.id)
        if (e.kind, e.data.get("type")) == ("finished", "tool")
    ]
    await store.close()
    return finished


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_team_killed_at_every_journal_write_ends_as_if_undisturbed(tmp_path, moment):
    def crash_at(write):
        folder = tmp_path / str(write)
        folder.mkdir()
        process = python(crashing_team.__file__, folder, write, moment)
        errors = process.communicate()[1]
        assert process.returncode in (0, -signal.SIGKILL), errors
        return folder, process.returncode != 0

    kinds = Counter()
    expected = await finish_truthfully(crash_at(0)[0], kinds)
    assert expected.output == "charge kettle, reserve kettle, notify kettle, refund lid | quote a | quote b"
    for write in itertools.count(1):
        folder, killed = crash_at(write)
        if not killed:
            break
        finished, before = await finished_calls(folder), len(lines(folder / "effects"))
        result = await finish_truthfully(folder, kinds)
        assert (result.status, result.output, result.usage) == ("done", expected.output, expected.usage), (
            write
        )
        effects = [line.rpartition(" ")[0] for line in lines(folder / "effects")]
        assert not set(finished) & set(effects[before:]), write
        counts = Counter(effect for effect in effects if not effect.startswith("quote"))
        assert (len(counts), set(counts.values())) == (4, {1}), write
        assert len(set(lines(folder / "effects"))) == 6, write  # a repeat carries the same key
    assert write > 10
    # These calls run in turn. A kill before a result's commit loses it; one after an intent's loses the call.
    assert kinds["supplied" if moment == "before" else "retried"]


def paying(folder, hang, **options):
    @tool(**options)
    async def pay(amount: int, ctx: Context) -> int:
        append(f"{folder}/paid", ctx.idempotency_key)
        await asyncio.sleep(hang)
        return amount

    @node
    async def checkout(ctx):
        return await ctx.call(pay, 5)

    return checkout


async def with_short_lease(root, store, seconds):
    host = Host(root, open_store(store), lease_seconds=seconds)
    await host.advance(run := await host.submit(Message(None)))
    return await host.own(run.id)


def in_another_process(tmp_path, store, hang, then="runner.run_sync()", options=""):
    return python(
        "-c",
        "import asyncio; from callboard import Runner\n"
        "from tests.drivers.test_crashes import paying, with_short_lease\n"
        f"runner = Runner(paying({str(tmp_path)!r}, {hang}, {options}), store={store!r})\n{then}",
    )


@pytest.mark.parametrize(
    ("answer", "status", "output", "payments"),
    [("retry", "done", 5, 2), ({"result": 7}, "done", 7, 1), ("fail", "failed", None, 1)],
)
async def test_a_payment_caught_in_flight_waits_for_a_person(
    runner_for, tmp_path, store, answer, status, output, payments
):
    runner = runner_for(paying(tmp_path, 0))
    with in_another_process(tmp_path, store, 60) as process:
        await eventually(lambda: lines(tmp_path / "paid"))
        assert await runner.run_due() == []  # its owner is alive
        process.kill()
        # Not yet reaped, and with 30 s of its lease left, it is still known to be dead.
        (waiting,) = await eventually(runner.run_due, seconds=5)
    (request,) = waiting.requests
    assert (request.kind, request.payload["arguments"]) == ("unknown_outcome", {"amount": 5})
    for wrong in (True, {"result": "five"}):
        with pytest.raises(CallboardError, match='"retry", "fail" or'):
            await runner.answer(request.id, wrong)
    result = await runner.answer(request.id, answer)
    assert (result.status, result.output) == (status, output)
    assert lines(tmp_path / "paid") == [request.payload["idempotency_key"]] * payments


async def test_a_paused_owner_loses_its_lease_and_writes_nothing_more(runner_for, tmp_path, store):
    runner = runner_for(paying(tmp_path, 0))
    then = f"asyncio.run(with_short_lease(paying({str(tmp_path)!r}, 1), {store!r}, 0.5))"
    with in_another_process(tmp_path, store, 1, then) as process:
        await eventually(lambda: lines(tmp_path / "paid"))
        process.send_signal(signal.SIGSTOP)
        try:
            (waiting,) = await eventually(runner.run_due)
        finally:
            process.send_signal(signal.SIGCONT)
        assert "Another process took over" in process.communicate()[1]
    assert await runner.get(waiting.run_id) == waiting


async def test_a_long_step_keeps_its_lease(runner_for, tmp_path, store):
    run = asyncio.create_task(with_short_lease(paying(tmp_path, 2.5), store, 1.5))
    rival = runner_for(paying(tmp_path, 0))
    await eventually(lambda: lines(tmp_path / "paid"))
    while not run.done():
        assert await rival.run_due() == []
        await asyncio.sleep(0.05)
    assert run.result().output == 5


async def test_of_several_processes_that_approve_at_once_one_wins(runner_for, tmp_path, store):
    runner = runner_for(paying(tmp_path, 0, approval=True))
    waiting = await runner.run()
    ready = tmp_path / "ready"
    race = (
        f"from tests.helpers import *; append({str(ready)!r}, 1)\n"
        f"wait_until(lambda: len(lines({str(ready)!r})) == 4)\n"
        f"print(asyncio.run(runner.answer({waiting.requests[0].id!r}, True)).status)"
    )
    racers = [in_another_process(tmp_path, store, 0.3, race, "approval=True") for _ in range(4)]
    outputs = [racer.communicate() for racer in racers]
    assert sorted(out for out, _ in outputs) == ["", "", "", "done\n"]
    assert sum("already answered" in errors for _, errors in outputs) == 3
    assert len(lines(tmp_path / "paid")) == 1


async def test_an_answer_that_races_the_run_as_it_parks_is_never_lost(runner_for):
    @node
    async def flow(ctx):
        return await ctx.ask("Now?", bool)

    runner, elsewhere = runner_for(flow), runner_for(flow)
    commit = stored(runner).commit

    async def answer_first(lease, run, changes):
        if run.status == "waiting":
            await stored(elsewhere).answer((await elsewhere.inbox())[0].id, Answer(True, 0))
        return await commit(lease, run, changes)

    stored(runner).commit = answer_first
    assert (await runner.run()).output is True


@pytest.mark.parametrize(("failures", "then"), [(1, None), (2, "unknown_outcome")])
async def test_a_failed_write_after_a_payment_never_repeats_it(runner_for, tmp_path, failures, then):
    runner = runner_for(paying(tmp_path, 0))
    commit, left = stored(runner).commit, failures

    async def failing(*arguments):
        nonlocal left
        if lines(tmp_path / "paid") and (left := left - 1) >= 0:
            raise StoreError("The disk hiccuped.")
        return await commit(*arguments)

    stored(runner).commit = failing
    if then is None:
        assert (await runner.run()).output == 5
    else:
        with pytest.raises(StoreError, match="hiccuped"):
            await runner.run()
        assert (await runner.run_due())[0].requests[0].kind == then
    assert len(lines(tmp_path / "paid")) == 1
