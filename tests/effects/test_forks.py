import asyncio

import pytest

from callboard import CallboardError, Context, Workflow, node, tool
from callboard.models import ModelError
from callboard.testing import call
from tests.effects.common import PAY, desk, lose_the_reply


@tool(repeatable=True)
def choose(order: str) -> str:
    return order


def graph_of(pay):
    return Workflow("w", [("START", choose, pay)])


async def names(runner, run_id, path):
    return [(one["name"], one.get("status")) for one in await runner.repeats(run_id, path)]


async def test_a_repeatable_tool_that_reads_its_key_is_listed(runner_for):
    @tool(repeatable=True)
    def pay(order: str, ctx: Context) -> str:
        return ctx.idempotency_key

    runner = runner_for(graph_of(pay))
    assert await names(runner, (await runner.run("A1")).run_id, "w/choose") == [("pay", None)]


async def test_what_any_of_the_family_has_done_is_listed(runner_for, bank):
    runner = runner_for(graph_of(bank.tool()))
    original = await runner.run("A1")
    dry = await runner.fork(original.run_id, "w/pay", output="pretend")
    (repeat,) = await runner.repeats(dry.run_id, "w/choose")
    assert (repeat["run_id"], repeat["status"], dry.effects) == (original.run_id, "done", [])
    assert await runner.repeats(dry.run_id, "w/pay", output="other") == []


async def test_what_an_unfinished_original_may_still_do_is_listed(runner_for, bank):
    runner = runner_for(graph_of(bank.tool(approval=True)))
    assert await names(runner, (await runner.run("A1")).run_id, "w/choose") == [("pay", "waiting")]
    runner = runner_for(desk([bank.tool()], ModelError("down")))
    failed = await runner.run("Refund")
    assert await names(runner, failed.run_id, "desk") == [("pay", "possible")]


async def test_a_payment_that_a_later_message_made_is_listed(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], "Which order?", PAY))
    first = await runner.run("Refund", session="s")
    await runner.run("A1", session="s")
    assert await names(runner, first.run_id, "desk") == [("pay", "done")]


async def test_a_forks_approver_is_shown_that_the_original_has_paid(runner_for, bank):
    runner = runner_for(graph_of(bank.tool(approval=True)))
    original = await runner.answer((await runner.run("A1")).requests[0].id, True)
    (request,) = (await runner.fork(original.run_id, "w/choose")).requests
    assert request.payload["repeat"]["run_id"] == original.run_id


async def test_a_forks_model_is_held_to_the_effects_in_its_history(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], PAY, "Paid.", "Hello.", PAY))
    await runner.run("Refund", session="s")
    forked = await runner.fork((await runner.run("Hi", session="s")).run_id, "desk")
    assert "receipt 1" in forked.output and bank.paid == ["A1"]


async def test_a_fork_starts_from_the_state_and_files_of_its_step(runner_for):
    async def add(name: str, ctx: Context) -> list:
        found = [ctx.state.get("seen", []).copy(), [file.name for file in await ctx.artifacts()]]
        ctx.state.setdefault("seen", []).append(name)
        await ctx.save_artifact(name, name)
        return found

    @node
    async def flow(ctx, word: str):
        return [await ctx.call(add, f"{word}{number}") for number in range(3)]

    runner = runner_for(flow)
    _, original, _ = [await runner.run(word, session="s") for word in "甲乙丙"]
    for path in ("flow", "flow/add", "flow/add#3"):
        forked = await runner.fork(original.run_id, path)
        assert forked.output == original.output
        assert (await runner.fork(forked.run_id, "flow/add#2")).output == original.output


async def test_a_key_makes_one_fork_which_is_linked_both_ways(runner_for, bank):
    runner = runner_for(graph_of(bank.tool()))
    run_id = (await runner.run("A1")).run_id
    forks = await asyncio.gather(*(runner.fork(run_id, "w/pay", key="k") for _ in range(3)))
    assert len({fork.run_id for fork in forks}) == 1 and len(bank.paid) == 2
    assert [(fork.run_id, fork.forked_from) for fork in await runner.forks(run_id)] == [
        (forks[0].run_id, run_id)
    ]


async def test_a_fork_cannot_go_on_from_an_effect_that_was_undone(runner_for, bank):
    ship = tool(lambda receipt: None, name="ship", approval=True)
    runner = runner_for(Workflow("w", [("START", bank.tool(undo=bank.take_back), ship)]))
    run_id = (await runner.run("A1")).run_id
    await runner.cancel(run_id, undo=True)
    with pytest.raises(CallboardError, match="has been undone"):
        await runner.fork(run_id, "w/ship")


async def test_a_node_that_hides_its_tools_is_listed_in_their_place(runner_for, bank):
    tools = {"pay": bank.tool()}

    @node
    async def flow(ctx):
        await ctx.ask("Pay?", bool)
        await ctx.call(tools["pay"], "A1")

    runner = runner_for(flow)
    assert await names(runner, (await runner.run()).run_id, "flow") == [("flow", "possible")]


@pytest.mark.parametrize("pays_the_rest", [True, False])
async def test_a_function_that_the_fork_has_behind_it_is_listed_only_if_it_comes_again(
    runner_for, bank, pays_the_rest
):
    pay = bank.tool()

    @node(name="flow")
    async def once(ctx):
        await ctx.call(pay, "deposit")
        await ctx.ask("Go on?", bool)

    @node(name="flow")
    async def twice(ctx):
        await ctx.call(pay, "deposit")
        await ctx.ask("Go on?", bool)
        await ctx.call(pay, "rest")

    runner = runner_for(twice if pays_the_rest else once)
    assert (
        await names(runner, (await runner.run()).run_id, "flow/ask") == [("pay", "possible")] * pays_the_rest
    )


async def test_a_fork_that_keeps_a_failure_lists_the_originals_later_success(runner_for, bank):
    bank.fates, pay = [lose_the_reply], bank.tool()

    @node
    async def flow(ctx):
        try:
            await ctx.call(pay, "A1")
        finally:
            await ctx.call(choose, "A1")

    runner = runner_for(flow)
    run_id = (await runner.run()).run_id
    assert (await runner.resume(run_id, retry=True)).status == "done"
    assert await names(runner, run_id, "flow/choose") == [("pay", None)]


async def test_another_runs_call_of_a_tool_does_not_hide_that_this_one_may_call_it(runner_for, bank):
    hold = tool(lambda order: order, name="hold", approval=lambda order: order == "A1")
    runner = runner_for(Workflow("w", [("START", hold, bank.guarded())]))
    waiting, _ = [await runner.run(order, session="s") for order in ("A1", "B2")]
    assert {("pay", "done"), ("pay", "possible")} <= set(await names(runner, waiting.run_id, "w/hold"))


@pytest.mark.parametrize("generations", [1, 2])
async def test_a_fork_stops_once_its_original_has_undone_what_it_began_with(runner_for, bank, generations):
    shipped = []
    ship = tool(lambda receipt: shipped.append(receipt), name="ship", approval=True)
    runner = runner_for(Workflow("w", [("START", bank.tool(undo=bank.take_back), ship)]))
    fork = original = await runner.run("A1")
    dry = await runner.fork(original.run_id, "w/pay", output="pretend")
    for _ in range(generations):
        fork = await runner.fork(fork.run_id, "w/ship")
    await runner.cancel(original.run_id, undo=True)
    for result in (await runner.answer(fork.requests[0].id, True), await runner.resume(fork.run_id)):
        assert (result.status, shipped) == ("stopped", []) and "has since been undone" in result.reason
    with pytest.raises(CallboardError, match="has been undone"):
        await runner.fork(fork.run_id, "w/ship")
    assert (await runner.answer(dry.requests[0].id, True)).status == "done" and shipped == ["pretend"]


async def test_a_fork_that_paid_for_itself_outlasts_its_originals_undo(runner_for, bank):
    pay = tool(lambda order: order, name="pay", undo=lambda: None)
    runner = runner_for(Workflow("w", [("START", pay, bank.tool(name="ship", approval=True))]))
    original = await runner.run("A1")
    second = await runner.fork((await runner.fork(original.run_id, "w/pay")).run_id, "w/ship")
    await runner.cancel(original.run_id, undo=True)
    assert (await runner.answer(second.requests[0].id, True)).status == "done"


async def test_a_forks_model_is_not_given_the_result_of_an_effect_that_was_undone(runner_for, bank):
    hold = tool(lambda: None, name="hold", approval=True)
    runner = runner_for(desk([bank.tool(undo=bank.take_back), hold], PAY, call("hold"), "Hi.", "Hi.", PAY))
    paying = await runner.run("Refund", session="s")
    fork = await runner.fork((await runner.run("Hello", session="s")).run_id, "desk")
    await runner.cancel(paying.run_id, undo=True)
    assert (await runner.run("Refund", session=fork.session)).output == "receipt 1" and bank.paid == ["A1"]


async def test_a_fork_is_told_truly_what_its_relatives_have_done(runner_for, bank):
    runner = runner_for(graph_of(bank.tool(approval=True, confirm="Pay {order}?")))
    original = await runner.run("A1")
    first = await runner.fork(original.run_id, "w/choose")
    assert first.output.startswith("This also waits for a decision elsewhere.")
    (request,) = (await runner.run("yes", session=first.session)).requests
    assert request.title.startswith("This is a repeat if both are approved")
    await runner.answer(request.id, True)
    second = await runner.fork(original.run_id, "w/choose")
    assert second.output.startswith("This was already done") and bank.paid == ["A1"]


async def test_an_edited_output_is_not_shown_as_a_payment(runner_for, bank):
    runner = runner_for(graph_of(bank.tool(approval=True, undo=bank.take_back)))
    original = await runner.answer((await runner.run("A1")).requests[0].id, False)
    await runner.fork(original.run_id, "w/pay", output="pretend")
    assert "repeat" not in (await runner.fork(original.run_id, "w/choose")).requests[0].payload


async def test_a_fork_of_a_forks_later_message_knows_the_calls_of_that_fork(runner_for):
    seen = tool(lambda ctx: [one.result for one in ctx.calls("choose")], name="seen", repeatable=True)
    script = [call("choose", order="A1"), "Chosen.", "Chosen.", call("seen"), "Seen.", call("seen")]
    runner = runner_for(desk([choose, seen], *script))
    fork = await runner.fork((await runner.run("Choose")).run_id, "desk/turn:1/choose", input={"order": "B2"})
    later = await runner.run("Which?", session=fork.session)
    assert (await runner.fork(later.run_id, "desk")).output == '["B2"]'
