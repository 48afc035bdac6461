"""The code changes while a run that has paid waits."""

import asyncio
import threading

import pytest

from callboard import SOP, Context, Workflow, node, tool
from callboard.models import ModelError
from callboard.testing import FakeClock, call
from tests.effects.common import PAY, desk, lose_the_reply, statuses
from tests.helpers import eventually


def flow_of(*steps):
    @node
    async def flow(ctx):
        for step in steps:
            await (ctx.ask("Go on?", bool) if step == "ask" else ctx.call(step, "A1"))

    return flow


@node
async def wait(ctx: Context, value: str) -> str:
    await ctx.ask("Go on?", bool)
    return "A1"


def graph_of(*steps):
    return Workflow("flow", [("START", *(wait if step == "ask" else step for step in steps))])


async def redeploy(runner_for, old, new, input=None):
    waiting = await runner_for(old).run(input)
    runner = runner_for(new)
    return runner, await runner.answer(waiting.requests[0].id, True)


async def answering(runner, result, *choices):
    """Give each request the first of these that it takes."""
    while result.requests:
        request = result.requests[0]
        result = await runner.answer(
            request.id, next(c for c in (*choices, True) if c in request.schema.get("enum", [True]))
        )
    return result


@pytest.mark.parametrize("build", [flow_of, graph_of])
@pytest.mark.parametrize("choice", ["same", "new"])
async def test_a_renamed_payment_is_asked_about_and_is_not_made_again(runner_for, bank, build, choice):
    def pay(order: str) -> str:
        bank.paid.append(order)
        return "receipt"

    old, new = build(tool(pay), "ask"), build(tool(pay, name="charge"), "ask")
    runner, result = await redeploy(runner_for, old, new, "A1" if build is graph_of else None)
    assert [request.kind for request in result.requests] == ["diverged"]
    result = await answering(runner, result, choice, "skip")
    assert (result.status, bank.paid) == ("done", ["A1"])


async def test_a_step_that_is_the_old_one_under_another_function_takes_its_result(runner_for, bank):
    def charge(number: str) -> str:
        raise AssertionError("It was paid already.")

    runner, result = await redeploy(runner_for, flow_of(bank.tool(), "ask"), flow_of(charge, "ask"))
    assert (await answering(runner, result, "same", "keep")).status == "done"


@pytest.mark.parametrize("choice", ["same", "new"])
async def test_a_payment_that_moved_into_another_node_is_not_made_again(runner_for, bank, choice):
    pay = bank.tool()

    @node
    async def billing(ctx: Context, order: str):
        await ctx.call(pay, order)

    runner, result = await redeploy(runner_for, flow_of(pay, "ask"), flow_of(billing, "ask"))
    assert ((await answering(runner, result, choice, "skip")).status, bank.paid) == ("done", ["A1"])


async def test_a_new_effect_before_a_finished_one_waits_until_a_person_says_that_it_is_new(runner_for, bank):
    logged = []
    log = tool(lambda order: logged.append(order), name="log")
    runner, result = await redeploy(runner_for, flow_of(bank.tool(), "ask"), flow_of(log, bank.tool(), "ask"))
    assert logged == []
    assert (await answering(runner, result, "new")).status == "done" and logged == bank.paid == ["A1"]


async def test_a_renamed_agent_does_not_pay_again(runner_for, bank):
    def clerk(name):
        return desk([bank.tool()], PAY, name=name)

    runner, result = await redeploy(
        runner_for, flow_of(clerk("clerk"), "ask"), flow_of(clerk("cashier"), "ask")
    )
    assert ((await answering(runner, result, "new", "skip")).status, bank.paid) == ("done", ["A1"])


async def test_a_renamed_specialist_does_not_pay_again(runner_for, bank):
    def team(name, *script):
        hold = tool(lambda: None, name="hold", approval=True)
        clerk = desk([bank.guarded(), hold], *script, name=name, mode="single_turn")
        return desk([], call(name, request="Refund"), sub_agents=[clerk])

    runner, result = await redeploy(runner_for, team("clerk", PAY, call("hold")), team("cashier", PAY), "Go")
    assert ((await answering(runner, result, "skip")).status, bank.paid) == ("done", ["A1"])


async def test_an_older_worker_does_not_skip_a_check_that_the_run_began_with(runner_for, bank):
    check = tool(lambda order: order, name="check", repeatable=True)
    newer, older = graph_of("ask", check, bank.tool()), graph_of("ask", bank.tool())
    _, result = await redeploy(runner_for, newer, older, "A1")
    assert "check" in result.requests[0].title and bank.paid == []
    assert (await runner_for(newer).resume(result.run_id)).status == "done" and bank.paid == ["A1"]


async def test_one_answer_settles_every_run_that_diverged_alike(runner_for, bank):
    old, new = runner_for(flow_of(bank.tool(), "ask")), runner_for(flow_of(bank.tool("charge"), "ask"))
    diverged = [await new.answer((await old.run()).requests[0].id, True) for _ in range(3)]
    results = await new.answer_all(diverged[1].requests[0].id, "same")
    assert [result.status for result in results] == ["done"] * 3 and len(bank.paid) == 3


async def test_a_migration_does_not_fire_a_spent_timer_again(runner_for, bank):
    def procedure(**more):
        states = {
            "OPEN": {"after": {"1h": {"do": "pay"}}, "events": {"close": "END", **more}},
            "END": {"final": True},
        }
        return SOP("late", initial="OPEN", case={"order": str}, states=states, actions={"pay": bank.tool()})

    clock = FakeClock()
    old, new = runner_for(procedure(), clock=clock), runner_for(procedure(drop="END"), clock=clock)
    await old.run({"order": "A1"})
    clock.advance(hours=2)
    await old.run_due()
    assert [migration.outcome for migration in await new.migrate()] == ["moved"]
    clock.advance(hours=2)
    await new.run_due()
    assert bank.paid == ["A1"]


@pytest.mark.parametrize("fate", ["returns", "raises"])
async def test_a_renamed_step_takes_what_its_thread_came_to_after_a_timeout(runner_for, bank, fate):
    release = threading.Event()
    bank.fates = [lambda: release.wait(20) and fate == "raises" and lose_the_reply()]
    async with runner_for(graph_of(bank.tool(timeout=0.05))) as old:
        failed = await old.run("A1")
        release.set()
    runner = runner_for(graph_of(bank.tool("charge")))
    result = await answering(runner, await runner.resume(failed.run_id), "skip")
    if fate == "raises":
        (request,) = (await runner.resume(failed.run_id)).requests
        result = await runner.answer(request.id, {"result": "receipt 1"})
    assert (result.output, bank.paid) == ("receipt 1", ["A1"])


async def test_a_run_that_a_specialists_outage_failed_goes_on_after_its_renaming(runner_for, bank):
    def team(name, *script):
        clerk = desk([bank.guarded()], *script, name=name, mode="single_turn")
        return desk([], call(name, request="Refund"), sub_agents=[clerk])

    failed = await runner_for(team("clerk", PAY, ModelError("down"))).run("Go")
    runner = runner_for(team("cashier", PAY))
    result = await answering(runner, await runner.resume(failed.run_id), "skip")
    assert (result.status, bank.paid) == ("done", ["A1"])


async def test_one_answer_covers_a_step_that_was_both_renamed_and_moved(runner_for, bank):
    def charge(order: str, amount: float = 10) -> str:
        raise AssertionError("It was paid already.")

    @node
    async def billing(ctx: Context, order: str):
        await ctx.call(charge, order)

    runner, result = await redeploy(runner_for, flow_of(bank.tool(), "ask"), flow_of(billing, "ask"))
    assert (await runner.answer(result.requests[0].id, "same")).status == "done"


async def test_an_agents_renamed_tool_is_a_repeat(runner_for, bank):
    def charge(order: str) -> str:
        raise AssertionError("It was paid already.")

    await runner_for(desk([bank.guarded()], PAY)).run("Refund", session="s")
    runner = runner_for(desk([tool(charge, approval=lambda: False)], call("charge", order="A1")))
    assert "repeat" in (await runner.run("Refund", session="s")).requests[0].payload


@pytest.mark.parametrize("caller", ["code", "model"])
async def test_a_keyed_call_that_a_crash_caught_is_in_doubt_after_its_renaming(runner_for, caller):
    keys = []

    def root(name):
        @tool(name=name, repeatable=True)
        async def pay(order: str, ctx: Context) -> None:
            keys.append(ctx.idempotency_key)
            await asyncio.sleep(60)

        return graph_of(pay) if caller == "code" else desk([pay], *[PAY] * (name == "pay"))

    running = asyncio.create_task(runner_for(root("pay")).run("A1", key="k"))
    await eventually(lambda: keys)
    running.cancel()
    await asyncio.wait([running])
    runner = runner_for(root("charge"))
    result = await runner.answer((await runner.run("A1", key="k")).requests[0].id, "skip")
    assert (statuses(result), len(keys)) == (["in_doubt"], 1)


async def test_an_answer_about_a_renaming_does_not_hold_for_a_later_release_that_differs(runner_for, bank):
    check, hold = (tool(lambda order: "A1", name=name, approval=True) for name in ("check", "hold"))
    waiting = await runner_for(graph_of(bank.tool(), hold)).run("A1")
    (request,) = (await runner_for(graph_of(bank.tool("charge"), hold)).resume(waiting.run_id)).requests
    later = runner_for(graph_of(check, bank.tool("charge"), hold))
    (again,) = (await later.answer(request.id, "same")).requests
    assert "charge is pay" in request.title and "check is pay" in again.title and bank.paid == ["A1"]


async def test_a_payment_made_during_a_rollback_is_not_made_again_by_the_newer_code(runner_for, bank):
    pay = bank.tool(approval=True)

    def release(name):
        @node(name=name)
        async def billing(ctx: Context, order: str):
            await ctx.call(pay, order)
            await ctx.ask("Send the invoice?", bool)

        return runner_for(flow_of(billing))

    old, new = release("billing"), release("invoicing")
    run_id = (await old.run()).run_id
    await new.resume(run_id)
    await new.answer((await new.resume(run_id)).requests[0].id, "skip")
    (request,) = (await old.resume(run_id)).requests
    await old.answer(request.id, True)
    await answering(new, await new.resume(run_id), "skip", "new")
    assert bank.paid == ["A1"]


async def test_a_retry_that_newer_code_made_is_not_made_again_after_a_rollback(runner_for, bank):
    bank.fates, pay = [lose_the_reply], bank.tool(approval=True)

    def release(name):
        @node(name=name)
        async def billing(ctx: Context, order: str):
            await ctx.call(pay, order)

        return runner_for(flow_of(billing, "ask"))

    old, new = release("billing"), release("invoicing")
    run_id = (await answering(old, await old.run())).run_id
    result = await new.resume(run_id)
    for answer in ("new", "retry", True):
        result = await new.answer(result.requests[0].id, answer)
    assert len(bank.paid) == 2  # the try that raised, and the one that a person asked for
    for _ in range(2):
        result = await answering(old, await old.resume(run_id), "skip", "new")
    assert (result.status, len(bank.paid)) == ("done", 2)
