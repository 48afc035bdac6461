import asyncio
import contextlib

import pytest

from callboard import CallboardError, Context, node, tool
from callboard.testing import call
from tests.effects.common import PAY, desk, lose_the_reply, statuses


def flow_of(pay, ending=None):
    @node
    async def inner(ctx):
        await ctx.call(pay, "B2")

    @node
    async def flow(ctx):
        await ctx.call(pay, "A1")
        await ctx.call(inner)
        if ending == "failed":
            raise ValueError("No stock.")
        if ending == "stopped":
            ctx.stop("No stock.", None)
        if not await ctx.ask("Keep them?", bool):
            await ctx.undo()
            await ctx.ask("Anything else?", bool)

    return flow


async def test_a_node_undoes_newest_first_and_a_replay_does_not_do_it_again(runner_for, bank):
    undone = []

    def take_back(order: str, amount: float, result: str, ctx: Context):
        undone.append((order, amount, result, ctx.user))

    runner = runner_for(flow_of(bank.tool(undo=take_back)))
    result = await runner.run(user="ann")
    while result.requests:
        result = await runner.answer(result.requests[0].id, False)
    assert undone == [("B2", 10, "receipt 2", "ann"), ("A1", 10, "receipt 1", "ann")]
    assert [(e.tool, e.status) for e in result.effects] == [("pay", "undone")] * 2 + [
        ("take_back", "done")
    ] * 2


@pytest.mark.parametrize("ending", ["waiting", "failed", "stopped", "cancelled"])
async def test_cancel_undoes_only_when_asked_and_only_once(runner_for, bank, ending):
    runner = runner_for(flow_of(bank.tool(undo=bank.take_back, once="order"), ending))
    run_id = (await runner.run()).run_id
    if ending == "cancelled":
        await runner.cancel(run_id)
    assert ((await runner.get(run_id)).status, bank.paid) == (ending, ["A1", "B2"])
    for _ in range(2):
        result = await runner.cancel(run_id, undo=True, by="ops", reason="撤回")
    assert (result.status, bank.paid, statuses(result)[:2]) == ("cancelled", [], ["undone"] * 2)
    assert "ops" in result.reason and "撤回" in result.reason
    assert (await runner.resume(run_id)).status == "cancelled"
    await runner.run()
    assert bank.paid == ["A1", "B2"]  # the keys were free again


def whose_undo_fails_once(bank):
    outages = [ConnectionError("down")]

    def take_back(order):
        if outages:
            raise outages.pop()
        bank.take_back(order)

    return bank.tool(undo=take_back)


async def test_an_undo_that_fails_waits_for_a_person_and_so_do_the_older_ones(runner_for, bank):
    runner = runner_for(flow_of(whose_undo_fails_once(bank)))
    waiting = await runner.cancel((await runner.run()).run_id, undo=True)
    assert (waiting.status, bank.paid) == ("waiting", ["A1", "B2"])
    result = await runner.answer(waiting.requests[0].id, "retry")
    assert (result.status, bank.paid) == ("cancelled", [])


async def test_an_effect_in_doubt_is_settled_before_it_is_undone(runner_for, bank):
    @tool(undo=bank.take_back, timeout=0.05)
    async def pay(order: str) -> None:
        bank.paid.append(order)
        await asyncio.sleep(60)

    runner = runner_for(flow_of(pay))
    (request,) = (await runner.cancel((await runner.run()).run_id, undo=True)).requests
    assert bank.paid == ["A1"]
    assert (await runner.answer(request.id, {"result": None})).status == "cancelled" and bank.paid == []


async def test_after_an_undo_a_models_equal_call_is_new(runner_for, bank):
    hold = tool(lambda: None, name="hold", approval=True)
    runner = runner_for(desk([bank.tool(undo=bank.take_back), hold], PAY, call("hold"), PAY))
    await runner.cancel((await runner.run("Refund", session="s")).run_id, undo=True)
    assert statuses(await runner.run("Refund after all", session="s")) == ["done"] and bank.paid == ["A1"]


async def test_a_run_that_is_done_is_not_undone(runner_for, bank):
    runner = runner_for(bank.tool(undo=bank.take_back))
    with pytest.raises(CallboardError, match="nothing was undone"):
        await runner.cancel((await runner.run("A1")).run_id, undo=True)
    assert bank.paid == ["A1"]


async def test_an_undo_that_was_given_up_can_be_asked_for_again(runner_for, bank):
    runner = runner_for(flow_of(whose_undo_fails_once(bank)))
    waiting = await runner.cancel((await runner.run()).run_id, undo=True)
    assert (await runner.answer(waiting.requests[0].id, "fail")).status == "cancelled" and bank.paid == ["B2"]
    await runner.cancel(waiting.run_id, undo=True)
    assert bank.paid == []


async def test_each_tool_of_a_factory_has_its_own_undo(runner_for):
    refunded = []

    def charging(account):
        return tool(lambda: account, name="charge", undo=lambda: refunded.append(account))

    card, wallet = charging("card"), charging("wallet")

    @node
    async def flow(ctx, account: str):
        await (ctx.call(wallet) if account == "wallet" else ctx.call(card))
        await ctx.undo()

    for account in ("card", "wallet"):
        await runner_for(flow).run(account)
    assert refunded == ["card", "wallet"]


async def test_an_undo_tells_of_a_call_that_raised_and_takes_it_back_once_it_is_settled(runner_for, bank):
    bank.fates = [lambda: None, lose_the_reply]
    runner = runner_for(flow_of(bank.tool(undo=bank.take_back)))
    result = await runner.cancel((await runner.run()).run_id, undo=True)
    assert bank.paid == ["B2"] and 'taken effect: pay(order="B2"' in result.reason
    await runner.settle(result.run_id, "flow/inner/pay", {"result": "receipt 2"})
    assert (await runner.cancel(result.run_id, undo=True)).reason == "The run was cancelled."
    assert bank.paid == []


async def test_a_node_hears_what_its_undo_has_left(runner_for, bank, caplog):
    bank.fates, pay = [lose_the_reply], bank.tool(undo=bank.take_back)

    @node
    async def flow(ctx):
        with contextlib.suppress(ConnectionError):
            await ctx.call(pay, "A1")
        return await ctx.undo()

    runner = runner_for(flow)
    assert "at flow/pay" in (await runner.run()).output and "has not undone 1 call" in caplog.text
    assert (await runner.run()).output is None
