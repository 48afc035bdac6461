"""However a run or a delegation ends, what it has done is known."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from callboard import Context, Workflow, node, tool
from callboard.limits import Fallback, supervised
from callboard.models import ModelError
from callboard.stores.sqlite import SQLiteStore
from callboard.testing import call
from tests.effects.common import PAY, all_text, desk, lose_the_reply, statuses
from tests.helpers import eventually


async def test_a_specialist_pays_and_its_model_goes_down(runner_for, bank):
    clerk = desk([bank.tool()], PAY, ModelError("down"), name="clerk", mode="single_turn")
    front = desk([], call("clerk", request="Refund"), "Hello.", sub_agents=[clerk])
    runner = runner_for(front)
    failed = await runner.run("Refund", session="s")
    (effect,) = failed.effects
    assert (failed.status, effect.tool, effect.status) == ("failed", "pay", "done")
    assert (effect.arguments["order"], effect.result) == ("A1", "receipt 1")
    await runner.run("Did it work?", session="s")
    assert "receipt 1" in all_text(front.model.prompts[-1])


async def test_a_parents_model_hears_of_what_a_failed_node_did(runner_for, bank):
    pay = bank.tool()

    @node
    async def settle(ctx: Context):
        await ctx.call(pay, "A1")
        raise ValueError("No mail could be sent.")

    output = (await runner_for(desk([settle], call("settle"))).run("Go")).output
    assert "No mail" in output and "receipt 1" in output


async def test_a_payment_that_completes_after_stop_is_recorded(runner_for, bank):
    release = threading.Event()
    bank.fates = [lambda: release.wait(20)]
    runner = runner_for(agent := desk([bank.guarded()], PAY, PAY))
    run_id = await runner.start("Refund", session="s")
    await eventually(lambda: bank.paid)
    assert statuses(await runner.cancel(run_id)) == ["in_doubt"]
    release.set()

    async def is_recorded():
        return statuses(await runner.get(run_id)) == ["done"]

    await eventually(is_recorded)
    assert "receipt 1" in (await runner.run("Refund", session="s")).output and bank.paid == ["A1"]
    assert "succeeded: receipt 1" in all_text(agent.model.prompts[1])


def unstorable(bank):
    def pay(order: str):
        bank.paid.append(order)
        return threading.Lock()

    return pay


async def test_a_model_is_told_of_a_success_whose_result_cannot_be_stored(runner_for, bank):
    result = await runner_for(desk([unstorable(bank)], PAY)).run("Go")
    assert "succeeded" in result.output and statuses(result) == ["done"]


async def test_code_neither_retries_nor_replaces_a_success_whose_result_cannot_be_stored(runner_for, bank):
    pay = supervised(unstorable(bank), on_failure=Fallback(bank.tool("by_cheque")))
    runner = runner_for(Workflow("w", [("START", Workflow.step(pay, retries=2, backoff=0.001))]))
    failed = await runner.run("A1")
    assert (failed.status, statuses(failed)) == ("failed", ["done"])
    (request,) = (await runner.resume(failed.run_id, retry=True)).requests
    assert (await runner.answer(request.id, {"result": "receipt"})).output == "receipt"
    assert bank.paid == ["A1"]


async def test_a_payment_whose_state_clashes_is_done_and_is_not_made_again(runner_for, bank):
    both = asyncio.Barrier(2)

    async def pay(order: str, ctx: Context) -> str:
        spent = ctx.state.get("spent", 0)
        await both.wait()
        bank.paid.append(order)
        ctx.state["spent"] = spent + 1
        return order

    @node
    async def flow(ctx):
        return await ctx.map(pay, ["A1", "B2"])

    runner = runner_for(flow)
    failed = await runner.run()
    assert (failed.status, statuses(failed)) == ("failed", ["done", "done"]) and "spent" in failed.reason
    assert (await runner.resume(failed.run_id)).output == ["A1", "B2"] and len(bank.paid) == 2


async def test_two_runs_that_read_wait_and_write_a_balance_clash(runner_for):
    @node
    async def withdraw(ctx: Context, amount: int):
        balance = ctx.state.get("balance", 100)
        await ctx.ask("Pay out?", bool)
        ctx.state["balance"] = balance - amount

    runner = runner_for(withdraw)
    waiting = [await runner.run(amount, session="s") for amount in (60, 70)]
    first, second = [await runner.answer(result.requests[0].id, True) for result in waiting]
    assert (first.status, second.status) == ("done", "failed") and "balance" in second.reason


@pytest.mark.parametrize("retry", [True, False])
async def test_resume_puts_a_function_that_raised_to_a_person(runner_for, bank, retry):
    bank.fates = [lose_the_reply]
    runner = runner_for(Workflow("w", [("START", bank.tool())]))
    result = await runner.resume((await runner.run("A1")).run_id, retry=retry)
    assert [request.kind for request in result.requests] == ([] if retry else ["unknown_outcome"])
    assert len(bank.paid) == 1 + retry


async def test_retry_does_not_answer_for_a_call_that_was_cut_off(runner_for):
    @tool(timeout=0.01)
    async def pay() -> None:
        await asyncio.sleep(60)

    runner = runner_for(pay)
    result = await runner.resume((await runner.run()).run_id, retry=True)
    assert [request.kind for request in result.requests] == ["unknown_outcome"]


@pytest.mark.parametrize(("reads_again", "status"), [(False, "failed"), (True, "done")])
async def test_so_do_two_that_write_a_part_of_a_dict_unless_they_read_it_again(
    runner_for, reads_again, status
):
    @node
    async def withdraw(ctx: Context):
        balance = ctx.state.setdefault("balances", {"ann": 100})["ann"]
        await ctx.ask("Pay out?", bool)
        ctx.state["balances"]["ann"] = (ctx.state["balances"]["ann"] if reads_again else balance) - 10
        return ctx.state["balances"]

    runner = runner_for(withdraw)
    waiting = [await runner.run(session="s") for _ in range(2)]
    _, second = [await runner.answer(result.requests[0].id, True) for result in waiting]
    assert (second.status, second.output) == (status, {"ann": 80} if reads_again else None)


async def test_later_turns_hear_of_an_undo(runner_for, bank):
    hold = tool(lambda: None, name="hold", approval=True)
    agent = desk([bank.tool(undo=bank.take_back), hold], PAY, call("hold"))
    runner = runner_for(agent)
    await runner.cancel((await runner.run("Refund", session="s")).run_id, undo=True)
    await runner.run("Was I refunded?", session="s")
    assert "has since been undone" in all_text(agent.model.prompts[-1])


async def test_a_result_outlasts_a_lock_on_the_store(runner_for, store, bank):
    with closing(sqlite3.connect(store, check_same_thread=False, isolation_level=None)) as other:

        def lock_for_many_tries():
            other.execute("BEGIN IMMEDIATE")
            threading.Timer(1, other.rollback).start()

        bank.fates = [lock_for_many_tries]
        result = await runner_for(bank.tool(), store=SQLiteStore(store, busy_seconds=0.02)).run("A1")
    assert (result.output, statuses(result), bank.paid) == ("receipt 1", ["done"], ["A1"])


async def test_deleting_a_session_leaves_no_trace_of_its_effects_or_earlier_states(runner_for, store):
    @tool(once="order")
    def pay(order: str, ctx: Context) -> str:
        ctx.state["last"] = order
        return f"receipt for {order}"

    runner = runner_for(pay)
    for order in ("SECRET-1", "SECRET-2"):
        await runner.run(order, session="s")
    await runner.delete_session("s")
    assert not any(b"SECRET" in file.read_bytes() for file in Path(store).parent.iterdir())
