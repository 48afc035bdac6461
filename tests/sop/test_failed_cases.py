"""A case that has failed still takes its state's events, and a used business key wastes nobody's vote."""

import asyncio

import pytest

from callboard import SOP, CallboardError, tool

END = {"final": True}
CLAIM = {"order": "A1", "boss": "li"}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def claim(paid):
    @tool(once="order", undo=lambda order: paid.remove(order))
    def pay(order: str) -> None:
        paid.append(order)
        if order == "X1":
            raise ConnectionError("The bank hung up.")

    choices = {"approve": {"do": pay, "to": "PAID"}, "reject": "GONE"}
    decide = {"assignee": ["{boss}", "finance"], "need": "all", "choices": choices}
    states = {"REVIEW": {"decide": decide}, "PAID": END, "GONE": END}
    events = {"withdraw": {"undo": True, "to": "GONE"}, "amend": {"fields": ["order", "boss"]}, "remark": {}}
    return SOP("claim", initial="REVIEW", states=states, events=events)


async def approve(runner, result):
    for request in result.requests:
        result = await runner.answer(request.id, True, by=request.assignee)
    return result


async def duplicate(runner):
    """A case whose key is taken while its votes are out."""
    first, second = await runner.run(CLAIM), await runner.run(CLAIM)
    await approve(runner, first)
    return await approve(runner, second)


async def test_nobody_is_asked_to_approve_what_has_been_paid(runner_for, claim, paid):
    runner = runner_for(claim)
    await approve(runner, await runner.run(CLAIM))
    result = await runner.run(CLAIM)
    assert (result.status, await runner.inbox()) == ("failed", [])
    assert "pay has been called before with the same order. Send the case an event" in result.reason
    result = await approve(runner, await runner.send(result.run_id, "amend", {"order": "A2"}))
    assert (result.state, paid) == ("PAID", ["A1", "A2"])


async def test_a_case_that_a_used_key_has_failed_can_be_withdrawn(runner_for, claim, paid):
    result = await duplicate(runner := runner_for(claim))
    assert (result.status, "amends or withdraws it" in result.reason) == ("failed", True)
    with pytest.raises(CallboardError, match="Did you mean withdraw"):
        await runner.send(result.run_id, "withdrew")
    for _ in range(2):
        result = await runner_for(claim).send(result.run_id, "withdraw", id="w1", by="ann", reason="Twice")
    assert (result.status, result.state, paid) == ("done", "GONE", ["A1"])
    assert [(row.rule, row.actor, row.to) for row in await runner.audit(result.run_id)][1:] == [
        *[
            ("approved", "li", "REVIEW"),
            ("approved", "finance", "REVIEW"),
            ("choice approve", "finance", None),
        ],
        *[("withdrawn", "ann", "REVIEW"), ("event withdraw", "ann", "GONE")],
    ]


async def test_a_remark_leaves_it_failed_and_an_amendment_is_voted_on_anew(runner_for, claim, paid):
    case = (await duplicate(runner := runner_for(claim))).run_id
    result = await runner.send(case, "remark", {"note": "Why?"})
    assert (result.status, "same order" in result.reason) == ("failed", True)
    result = await runner.send(case, "amend", {"order": "A2"})
    assert (len(result.requests), paid) == (2, ["A1"])
    assert ((await approve(runner, result)).state, paid) == ("PAID", ["A1", "A2"])
    assert (await runner.fork(case, result.requests[0].path, answer=False)).state == "GONE"


async def test_events_that_race_for_a_failed_case_all_count(runner_for, claim):
    case = (await duplicate(runner := runner_for(claim))).run_id
    await asyncio.gather(*(runner_for(claim).send(case, "amend", {"order": f"B{n}"}) for n in range(3)))
    amended = [row.fields["order"] for row in await runner.audit(case) if row.rule == "event amend"]
    assert sorted(amended) == ["B0", "B1", "B2"]


async def test_an_event_goes_past_a_payment_that_raised_only_once_that_is_settled(runner_for, claim, paid):
    runner = runner_for(claim)
    result = await approve(runner, await runner.run(CLAIM | {"order": "X1"}))
    remarked = await runner.send(result.run_id, "remark")
    assert (remarked.status, remarked.reason, remarked.requests) == ("failed", result.reason, [])
    (request,) = (await runner.send(result.run_id, "withdraw")).requests
    assert (request.kind, paid) == ("unknown_outcome", ["X1"])
    assert ((await runner.answer(request.id, {"result": None})).state, paid) == ("GONE", [])


async def test_a_case_that_nobody_could_decide_is_mended_by_an_event(runner_for, claim):
    runner = runner_for(claim)
    result = await runner.run(CLAIM | {"boss": ""})
    assert result.status == "failed"
    result = await runner.send(result.run_id, "amend", {"boss": "wu"})
    assert [request.assignee for request in result.requests] == ["wu", "finance"]


async def test_a_case_can_still_be_resumed_after_an_event_that_left_it_failed(runner_for, claim, paid):
    runner = runner_for(claim)
    case = (await approve(runner, await runner.run(CLAIM | {"order": "X1"}))).run_id
    await runner.send(case, "remark")
    (request,) = (await runner.resume(case)).requests
    assert ((await runner.answer(request.id, {"result": None})).state, paid) == ("PAID", ["X1"])


@tool(repeatable=True)
def divide(n: int) -> dict:
    return {"share": 1 / n}


INNER = SOP("inner", initial="A", states={"A": {"next": {"do": divide, "to": "B"}}, "B": END})
FAILING = {
    "action": {"next": {"do": divide, "to": "END"}},
    "inner case": {"next": {"do": INNER, "to": "END"}},
    "guard": {"next": [{"when": "1 / n", "to": "END"}, "GONE"]},
    "timer": {"after": {"1h": {"do": divide, "to": "END"}}},
    "reminder": {"every": {"1h": {"do": divide}}, "next": {"when": "share", "to": "END"}},
}


@pytest.mark.parametrize("what", FAILING)
async def test_whatever_failed_a_case_an_event_mends_or_ends_it(runner_for, clock, what):
    events = {"withdraw": "GONE", "amend": {"fields": ["n"]}, "remark": {}}
    sop = SOP("s", initial="A", states={"A": FAILING[what], "END": END, "GONE": END}, events=events)
    runner = runner_for(sop, clock=clock)
    for event, fields, state in [("amend", {"n": 2}, "END"), ("withdraw", {}, "GONE")]:
        case = (await runner.run({"n": 0})).run_id
        clock.advance(hours=1)
        await runner.run_due()
        assert (await runner.send(case, "remark")).status == "failed"
        assert (await runner_for(sop, clock=clock).send(case, event, fields)).state == state
