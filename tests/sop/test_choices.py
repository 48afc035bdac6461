"""States in which an agent or a person chooses the transition."""

import pytest

from callboard import SOP, Agent, CallboardError
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in

END = {"final": True}


def refunds(done, kind, others=None, **rule):
    def pay(amount: int):
        done.append(amount)

    def history(customer: str) -> str:
        return f"{customer} has had no refunds"

    choices = {
        "approve": {"description": "the claim is fair", "when": "amount <= 100", "do": "pay", "to": "PAID"},
        "reject": "REJECTED",
    }
    states = {"REVIEW": {kind: {"choices": choices, **rule}, **(others or {})}, "PAID": END, "REJECTED": END}
    clerk = Agent("clerk", instruction=lambda ctx: f"Serve {ctx.user}.", tools=[pay])
    return SOP("refund", initial="REVIEW", states=states, actions=[pay, history, clerk])


def verdict(choice, reason="It looks right."):
    return {"choice": choice, "reason": reason}


async def test_an_agent_has_only_the_states_tools_and_its_reason_is_recorded(runner_for):
    script = [call("pay", amount=999), call("history", customer="ann"), verdict("approve", "首次退款")]
    model, done = ScriptedModel(script), []
    sop = refunds(done, "judge", agent="clerk", tools=["history"], sees=["amount"], into="outcome")
    runner = runner_for(sop, model=model)
    result = await runner.run({"amount": 40, "card": "secret"}, user="ann")
    assert (result.state, result.output["outcome"], done) == ("PAID", "approve", [40])
    first = model.prompts[0]
    assert "pay" not in [tool.name for tool in first.tools]
    assert first.messages[0].text == '{"amount":40}'
    assert first.system.startswith("Serve ann.\nChoose one:\n- approve: the claim is fair\n- reject\n")
    assert results_in(model.prompts[2]) == ["ann has had no refunds"]
    row = (await runner.audit(result.run_id))[-1]
    assert (row.rule, row.actor, row.reason) == ("choice approve", "clerk", "首次退款")


async def test_an_agent_must_name_a_legal_choice_and_a_reason(runner_for):
    script = [verdict("PAID"), verdict("approve", " "), {"choice": "approve"}, verdict("reject")]
    runner = runner_for(refunds(done := [], "judge"), model=ScriptedModel(script))
    result = await runner.run({"amount": 40})
    assert (result.status, result.state, done) == ("failed", "REVIEW", [])
    assert (await runner.resume(result.run_id)).state == "REJECTED"


async def test_an_agent_that_fails_can_lead_to_another_state(runner_for):
    runner = runner_for(refunds([], "judge", on_error="REJECTED"), model=ScriptedModel(lambda _: "Hm."))
    result = await runner.run({"amount": 40})
    assert result.state == "REJECTED"
    assert "no valid output" in (await runner.audit(result.run_id))[-1].error


@pytest.mark.parametrize(("rule", "named"), [({"otherwise": "REJECTED"}, "otherwise"), ({}, "choice reject")])
async def test_guards_apply_after_the_agent_has_chosen(runner_for, rule, named):
    model = ScriptedModel([verdict("approve"), verdict("approve"), verdict("reject")])
    runner = runner_for(refunds(done := [], "judge", **rule), model=model)
    result = await runner.run({"amount": 5000})
    assert (result.state, done) == ("REJECTED", [])
    row = (await runner.audit(result.run_id))[-1]
    assert row.rule == named
    assert row.reason.startswith("The guard amount <= 100 refused approve (It looks right.)")


async def test_a_person_decides_once_and_is_recorded(runner_for):
    sop = refunds(done := [], "decide", title="Refund?", assignee="finance", sees="amount")
    result = await runner_for(sop).run({"amount": 40, "card": "secret"})
    runner = runner_for(sop)
    (request,) = await runner.inbox()
    assert (request.kind, request.title, request.assignee) == ("approval", "Refund?", "finance")
    assert request.payload["case"] == {"amount": 40}
    assert (await runner.answer(request.id, True, by="li", reason="fair")).state == "PAID"
    with pytest.raises(CallboardError, match="already answered"):
        await runner.answer(request.id, True)
    row = (await runner.audit(result.run_id))[-1]
    assert (row.rule, row.actor, row.reason, done) == ("choice approve", "li", "fair", [40])


async def test_a_person_is_offered_only_what_the_guards_allow(runner_for):
    runner = runner_for(refunds([], "decide"))
    (request,) = (await runner.run({"amount": 5000})).requests
    for wrong in (True, "approve"):
        with pytest.raises(CallboardError, match='Expected "reject"'):
            await runner.answer(request.id, wrong)
    assert (await runner.answer(request.id, "reject")).state == "REJECTED"


@pytest.mark.parametrize(
    ("then", "amount", "state", "assignee"),
    [
        ("reject", 40, "REJECTED", None),
        ({"default": "approve"}, 40, "PAID", None),
        ({"default": "approve"}, 5000, "REVIEW", "finance"),
        ("remind", 40, "REVIEW", "finance"),
        ({"assignee": "director"}, 40, "REVIEW", "director"),
    ],
)
async def test_what_silence_does_at_the_deadline(runner_for, clock, then, amount, state, assignee):
    runner = runner_for(refunds([], "decide", assignee="finance", deadline="4h", then=then), clock=clock)
    await runner.run({"amount": amount})
    clock.advance(hours=5)
    (result,) = await runner.run_due()
    assert (result.state, [r.assignee for r in result.requests]) == (state, [assignee] if assignee else [])
    if not assignee:
        assert (await runner.audit(result.run_id))[-1].actor == "deadline"


async def test_a_changed_case_is_put_to_the_person_again(runner_for):
    runner = runner_for(refunds(done := [], "decide", {"events": {"amend": {"fields": ["amount"]}}}))
    first = await runner.run({"amount": 40})
    (request,) = (await runner.send(first.run_id, "amend", {"amount": 90})).requests
    with pytest.raises(CallboardError, match="no longer open"):
        await runner.answer(first.requests[0].id, True)
    await runner.answer(request.id, True)
    assert done == [90]


@pytest.mark.parametrize(
    ("event", "amount", "assignee", "hours", "state"),
    [
        ("amend", 90, "director", 7, "PAID"),
        ("amend", 5000, "director", 7, "REVIEW"),  # silence may no longer approve
        ("reopen", 90, "finance", 10, "REVIEW"),
    ],
)
async def test_only_entering_the_state_again_restarts_a_deadline(
    runner_for, clock, event, amount, assignee, hours, state
):
    events = {"amend": {"fields": ["amount"]}, "reopen": {"fields": ["amount"], "to": "REVIEW"}}
    then = {"assignee": "director", "deadline": "2h", "then": {"default": "approve"}}
    sop = refunds([], "decide", {"events": events}, assignee="finance", deadline="4h", then=then)
    runner = runner_for(sop, clock=clock)
    (first,) = (await runner.run({"amount": 40})).requests
    for passed, name in ((3, "amend"), (2, "amend"), (1, event)):  # the second finds it due for escalation
        clock.advance(hours=passed)
        (request,) = (await runner.send(first.run_id, name, {"amount": amount})).requests
    assert (request.assignee, request.deadline) == (assignee, first.deadline + (hours - 4) * 3600)
    clock.advance(hours=1)
    await runner.run_due()
    assert (await runner.get(first.run_id)).state == state


async def test_a_decision_after_the_states_timer_was_due_comes_too_late(runner_for, clock):
    runner = runner_for(refunds(done := [], "decide", {"after": {"1d": "REJECTED"}}), clock=clock)
    (request,) = (await runner.run({"amount": 40})).requests
    clock.advance(days=2)
    with pytest.raises(CallboardError, match="no longer open"):
        await runner.answer(request.id, True)
    assert ((await runner.get(request.run_id)).state, done) == ("REJECTED", [])


@pytest.mark.parametrize("sees", [["amount"], ["amount", "late"]])
async def test_a_fork_can_change_a_decision_that_came_after_a_reminder(runner_for, clock, sees):
    runner = runner_for(
        refunds(done := [], "decide", {"every": {"1h": {"set": {"late": True}}}}, sees=sees), clock=clock
    )
    (first,) = (await runner.run({"amount": 40})).requests
    clock.advance(hours=1)
    (request,) = (await runner.run_due())[0].requests
    assert (request.id == first.id) == ("late" not in sees)
    assert (await runner.answer(request.id, False)).state == "REJECTED"
    assert (await runner.fork(request.run_id, request.path, answer=True)).state == "PAID"
    assert done == [40]
