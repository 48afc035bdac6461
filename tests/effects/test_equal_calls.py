"""A model makes a call that is equal to an earlier effect."""

import asyncio
import secrets
import threading

import pytest
from pydantic import BaseModel, Field

from callboard import Blocked, Context, Workflow, node, tool
from callboard.limits import Fallback, supervised
from callboard.testing import call
from tests.effects.common import LARGE, PAY, all_text, desk, lose_the_reply, statuses
from tests.helpers import eventually


async def test_a_second_message_opens_no_second_approval(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], LARGE, LARGE))
    first, second = [await runner.run("Refund", session="s") for _ in range(2)]
    assert "pending" in second.output and (statuses(first), statuses(second)) == (["waiting"], [])
    (request,) = await runner.inbox()
    assert statuses(await runner.answer(request.id, True)) == ["done"] and bank.paid == ["A1"]


async def test_two_equal_calls_in_a_turn_are_one(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], [LARGE, LARGE]))
    (request,) = (await runner.run("Refund")).requests
    result = await runner.answer(request.id, True)
    assert result.output.count("receipt 1") == 2 and bank.paid == ["A1"]


@pytest.mark.parametrize(("agrees", "payments"), [(True, 2), (False, 1)])
async def test_a_model_that_insists_needs_a_person_who_is_shown_the_first_outcome(
    runner_for, bank, agrees, payments
):
    agent = desk([bank.guarded()], PAY, PAY, PAY)
    runner = runner_for(agent)
    (request,) = (await runner.run("Refund")).requests
    assert "already made" in agent.model.prompts[2].messages[-1].text and bank.paid == ["A1"]
    assert "repeat" in request.title and request.payload["repeat"]["result"] == "receipt 1"
    await runner.answer(request.id, agrees)
    assert len(bank.paid) == payments


async def test_an_earlier_result_sets_off_no_reply(runner_for, bank):
    runner = runner_for(desk([bank.guarded(reply="Paid.")], PAY, PAY, "It was paid before."))
    assert [(await runner.run("Refund", session="s")).output for _ in range(2)] == [
        "Paid.",
        "It was paid before.",
    ]


async def test_after_another_guarded_effect_an_equal_call_is_put_to_a_person_at_once(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], PAY, call("pay", order="B2"), PAY))
    assert "repeat" in (await runner.run("Go")).requests[0].payload and bank.paid == ["A1", "B2"]


async def test_a_rejected_call_is_new_and_its_rejection_is_shown(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], LARGE, LARGE))
    result = await runner.answer((await runner.run("Refund")).requests[0].id, False, reason="太贵")
    assert "太贵" in result.requests[0].title
    assert statuses(await runner.answer(result.requests[0].id, True)) == ["declined", "done"]


class Transfer(BaseModel):
    amount: float
    note: str = ""
    id: str = Field(default_factory=secrets.token_hex)


async def test_spelling_defaults_and_generated_values_do_not_make_calls_differ(runner_for):
    sent = []

    @tool(approval=lambda: False)
    def send(transfer: Transfer, urgent: bool = False) -> None:
        sent.append(transfer)

    again = call("send", transfer={"note": "", "amount": "5.0"}, urgent=False)
    await runner_for(desk([send], call("send", transfer={"amount": 5}), again)).run("Go")
    assert len(sent) == 1


@pytest.mark.parametrize("options", [{}, {"approval": lambda: False, "once": False}])
async def test_an_unguarded_or_free_tool_is_called_again(runner_for, bank, options):
    await runner_for(desk([bank.tool(**options)], PAY, PAY)).run("Go")
    assert bank.paid == ["A1", "A1"]


async def test_sessions_and_calls_by_code_are_not_held_back(runner_for, bank):
    pay = bank.guarded()

    @node
    async def twice(ctx):
        return [await ctx.call(pay, "A1") for _ in range(2)]

    await runner_for(twice).run()
    for _ in range(2):
        await runner_for(desk([pay], PAY)).run("Go")
    assert len(bank.paid) == 4


async def test_after_an_error_a_repeat_needs_a_person_and_keeps_its_key(runner_for):
    keys = []

    def pay(order: str, ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        return "paid" if keys[1:] else lose_the_reply()

    runner = runner_for(desk([pay], PAY, PAY, PAY))
    (request,) = (await runner.run("Go")).requests
    assert len(keys) == 1 and "The reply was lost" in request.title
    assert (await runner.answer(request.id, True)).output == "paid" and keys == [keys[0]] * 2


class TooSoon(Blocked):
    pass


@pytest.mark.parametrize("refusal", [Blocked, TooSoon])
async def test_blocked_says_that_nothing_was_done(runner_for, refusal):
    tries = []

    @tool(approval=lambda: False, once="order")
    def pay(order: str) -> str:
        tries.append(order)
        if len(tries) == 1:
            raise refusal("Not yet.")
        return "paid"

    result = await runner_for(desk([pay], PAY, PAY)).run("Go")
    assert (result.output, statuses(result)) == ("paid", ["declined", "done"])


async def test_a_retry_after_a_timeout_gets_the_late_result(runner_for, bank):
    release = threading.Event()
    bank.fates = [release.wait]
    agent = desk([bank.tool(timeout=0.05)], PAY, lambda _: release.set() or PAY)
    result = await runner_for(agent).run("Go")
    assert "receipt 1" in result.output and (bank.paid, statuses(result)) == (["A1"], ["done"])


def hanging(bank, **options):
    async def pay(order: str) -> str:
        bank.paid.append(order)
        await asyncio.sleep(60 if len(bank.paid) == 1 else 0)
        return "receipt"

    return tool(pay, timeout=0.05, **options)


@pytest.mark.parametrize(("answer", "payments"), [({"result": "found"}, 1), ("fail", 1), ("retry", 2)])
async def test_a_call_in_doubt_waits_for_a_person_while_the_conversation_goes_on(
    runner_for, bank, answer, payments
):
    agent = desk([hanging(bank)], PAY, PAY, "Still checking.")
    runner = runner_for(agent)
    waiting = await runner.run("Go", session="s")
    assert ([r.kind for r in waiting.requests], statuses(waiting)) == (["unknown_outcome"], ["in_doubt"])
    assert (await runner.run("Hello?", session="s")).output == "Still checking."
    assert "taken effect" in all_text(agent.model.prompts[-1])
    assert (await runner.answer(waiting.requests[0].id, answer)).status == "done"
    assert len(bank.paid) == payments


async def test_a_guarded_call_in_doubt_holds_back_the_tools_other_calls(runner_for, bank):
    runner = runner_for(desk([hanging(bank, approval=lambda: False)], PAY, call("pay", order="B2")))
    waiting = await runner.run("Go")
    assert bank.paid == ["A1"]
    await runner.answer(waiting.requests[0].id, {"result": "found"})
    assert bank.paid == ["A1", "B2"]


@pytest.mark.parametrize("way", ["fallback", "on_error", "retries"])
async def test_nothing_goes_past_an_effect_in_doubt(runner_for, bank, way):
    pay, other = hanging(bank), bank.tool("by_cheque")
    step = {
        "fallback": lambda: supervised(pay, on_failure=Fallback(other)),
        "on_error": lambda: Workflow.step(pay, on_error=lambda failure: other("A1")),
        "retries": lambda: Workflow.step(pay, retries=2, backoff=0.001),
    }[way]()
    runner = runner_for(Workflow("w", [("START", step)]))
    (request,) = (await runner.run("A1")).requests
    result = await runner.answer(request.id, {"result": "found"})
    assert (request.kind, result.output, bank.paid) == ("unknown_outcome", "found", ["A1"])


async def test_specialists_that_work_at_once_pay_once(runner_for, bank):
    release = threading.Event()
    bank.fates = [lambda: release.wait(20)]
    pay = bank.guarded()
    team = [desk([pay], PAY, name=name, mode="single_turn") for name in ("one", "two")]
    runner = runner_for(desk([], [call("one", request="x"), call("two", request="x")], sub_agents=team))
    running = asyncio.create_task(runner.run("Go"))
    await eventually(lambda: any(len(agent.model.prompts) == 2 for agent in team))
    release.set()
    assert "under way" in (await running).output and bank.paid == ["A1"]


async def test_a_model_that_calls_a_node_again_does_not_go_past_its_effect_in_doubt(runner_for, bank):
    pay = hanging(bank)

    @node
    async def settle(ctx: Context):
        return await ctx.call(pay, "A1")

    runner = runner_for(desk([settle], call("settle"), "It timed out.", call("settle")))
    await runner.run("Go", session="s")
    (request,) = (await runner.run("Try again", session="s")).requests
    assert (request.kind, bank.paid) == ("unknown_outcome", ["A1"])


async def test_the_call_that_an_approver_edited_is_a_repeat_when_it_comes_again(runner_for, bank):
    runner = runner_for(desk([bank.guarded()], LARGE, LARGE))
    edit = {"edit": {"order": "A1", "amount": 200}}
    (request,) = (await runner.answer((await runner.run("Go")).requests[0].id, edit)).requests
    assert "amount=200" in request.title and "repeat" in request.payload


async def test_the_tools_of_one_factory_are_not_one_function(runner_for):
    frozen = []

    def clerk(account):
        def pay(order: str) -> None:
            frozen.append(account)

        return desk([tool(pay, approval=lambda: False)], PAY, name=account, mode="single_turn")

    calls = [call(name, request="x") for name in ("card", "wallet")]
    await runner_for(desk([], *calls, sub_agents=[clerk("card"), clerk("wallet")])).run("Go")
    assert frozen == ["card", "wallet"]


async def test_tries_under_one_key_are_one_effect(runner_for, bank):
    keys = []

    @tool(repeatable=True, timeout=0.05, undo=bank.take_back)
    async def pay(order: str, ctx: Context) -> None:
        bank.paid += [order] * (ctx.idempotency_key not in keys)
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(60 * (len(keys) == 1))

    hold = tool(lambda: None, name="hold", approval=True)
    runner = runner_for(desk([pay, hold], PAY, PAY, call("hold"), PAY))
    undone = await runner.cancel((await runner.run("Go", session="s")).run_id, undo=True)
    assert (undone.status, statuses(undone)[:2], bank.paid) == ("cancelled", ["failed", "undone"], [])
    await runner.run("After all", session="s")
    assert bank.paid == ["A1"] and keys[0] == keys[1] != keys[2]


async def test_one_retry_of_a_call_that_a_crash_caught_is_made_by_one_specialist(runner_for, bank):
    async def pay(order: str) -> str:
        bank.paid.append(order)
        await asyncio.sleep(60 if len(bank.paid) == 1 else 0.01)
        return "receipt"

    async def hesitate(prompt):
        await has_crashed.wait()
        return PAY

    has_crashed = asyncio.Event()
    team = [
        desk([pay], *script, name=name, mode="single_turn")
        for name, script in [("one", [hesitate] * 2), ("two", [PAY])]
    ]
    runner = runner_for(desk([], [call("one", request="x"), call("two", request="x")], sub_agents=team))
    running = asyncio.create_task(runner.run("Go", key="k"))
    await eventually(lambda: bank.paid)
    running.cancel()
    await asyncio.wait([running])
    has_crashed.set()
    result = await runner.run("Go", key="k")
    while result.requests:
        result = await runner.answer(result.requests[0].id, "retry")
    assert (result.status, len(bank.paid)) == ("done", 2)  # the try that was cut off, and one more
