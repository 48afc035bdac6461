"""Actions that fail, loops, changed code, and moving cases to a new definition."""

import pytest

from callboard import SOP, CallboardError, Context, Workflow, node


def failing(times, calls):
    def send():
        calls.append("tried")
        if calls.count("tried") <= times:
            raise ConnectionError("mail is down")

    return send


async def test_a_failed_action_fails_the_case_in_its_state_until_it_is_resumed(tickets, runner_for):
    @node
    async def survey(ctx: Context):
        await ctx.call(tickets.actions["assign_team"])
        await ctx.call(send)

    send = failing(2, tickets.done)
    tickets.actions["send_survey"] = survey
    runner = runner_for(tickets.sop())
    case = (await runner.run(tickets.case)).run_id
    tickets.done.clear()
    result = await runner.send(case, "resolved", by="bob")
    assert (result.status, result.state, result.reason) == (
        "failed",
        "ASSIGNED",
        "ConnectionError: mail is down",
    )
    with pytest.raises(CallboardError, match="resumed first"):
        await runner.send(case, "resolved")
    assert (await runner.resume(case, retry=True)).status == "failed"
    (request,) = (await runner_for(tickets.sop()).resume(case)).requests
    assert (request.kind, request.payload["error"]) == ("unknown_outcome", "ConnectionError: mail is down")
    assert (await runner.answer(request.id, "retry")).state == "RESOLVED"
    assert tickets.done == ["assign_team", "tried", "tried", "tried"]
    assert [(row.rule, row.actor, row.to, bool(row.error)) for row in (await runner.audit(case))[3:]] == [
        *[("event resolved", "bob", None, True), ("settled", None, "ASSIGNED", False)] * 2,
        ("event resolved", "bob", "RESOLVED", False),
    ]


async def test_a_failed_action_can_lead_to_another_state(tickets, runner_for):
    tickets.actions["send_survey"] = failing(1, [])
    runner = runner_for(tickets.sop(("to: RESOLVED}", "to: RESOLVED, on_error: WAITING_USER_INPUT}")))
    case = (await runner.run(tickets.case)).run_id
    assert (await runner.send(case, "resolved")).state == "WAITING_USER_INPUT"
    assert (await runner.audit(case))[-1].error == "ConnectionError: mail is down"


@pytest.mark.parametrize(("option", "status"), [("", "failed"), (", on_error: ignore", "waiting")])
async def test_a_failed_reminder(tickets, runner_for, clock, option, status):
    tickets.actions["remind_lead"] = failing(1, calls := [])
    runner = runner_for(tickets.sop(("do: remind_lead", f"do: remind_lead{option}")), clock=clock)
    case = (await runner.run(tickets.case)).run_id
    clock.advance(hours=24)
    assert (await runner.run_due())[0].status == status
    await runner.resume(case, retry=True)
    assert len(calls) == (2 if status == "failed" else 1)
    assert (await runner.send(case, "resolved")).state == "RESOLVED"


async def test_a_workflow_retries_the_failed_action_of_a_procedure_inside_it(tickets, runner_for):
    tickets.actions["assign_team"] = failing(1, tickets.done)
    runner = runner_for(Workflow("flow", [("START", Workflow.step(tickets.sop(), retries=1, backoff=0.001))]))
    assert (await runner.run(tickets.case)).status == "waiting"
    assert tickets.done == ["classify_issue", "tried", "tried"]


async def test_moves_without_waiting_are_bounded(runner_for):
    again = [{"when": "n < 8", "do": "count", "to": "LOOP"}, {"to": "END"}]
    states, actions = {"LOOP": {"next": again}, "END": {"final": True}}, {"count": lambda n: {"n": n + 1}}
    runner = runner_for(SOP("loop", initial="LOOP", states=states, actions=actions, max_moves=5))
    result = await runner.run({"n": 0})
    assert (result.status, result.output) == ("failed", {"n": 5})
    assert "5 moves without waiting" in result.reason
    assert (await runner.resume(result.run_id)).output == {"n": 8}


async def test_a_case_keeps_the_definition_that_it_began_with(tickets, runner_for, clock):
    case = (await runner_for(tickets.sop(), clock=clock).run(tickets.case)).run_id
    changes = [("resolved:", "fixed:"), ("72h", "1h"), ("user_id: str", "user_id: str, tier: int")]
    runner = runner_for(tickets.sop(*changes), clock=clock)
    with pytest.raises(CallboardError, match="Legal events: resolved"):
        await runner.send(case, "fixed")
    await runner.send(case, "resolved")
    clock.advance(hours=71)
    assert await runner.run_due() == []
    assert (await runner.send(case, "confirmed")).status == "done"


async def test_an_action_that_the_code_has_lost_waits_for_a_person(tickets, runner_for):
    old = runner_for(tickets.sop())
    skipped, restored = [(await old.run(tickets.case)).run_id for _ in range(2)]
    del tickets.actions["send_survey"]
    runner = runner_for(tickets.sop(("do: send_survey, ", "")))
    (request,) = (await runner.send(skipped, "resolved")).requests
    assert (request.kind, request.payload) == ("diverged", {"action": "send_survey"})
    assert (await runner.answer(request.id, "skip", by="ann")).state == "RESOLVED"
    assert "ann chose to skip it" in (await runner.audit(skipped))[-1].error
    await runner.send(restored, "resolved")
    assert (await old.resume(restored)).state == "RESOLVED"
    assert tickets.done.count("send_survey") == 1
    assert await runner.inbox() == []


async def test_open_cases_migrate_when_asked_after_a_dry_run(tickets, runner_for, clock):
    old = runner_for(tickets.sop(), clock=clock)
    assigned, resolved, closed = [(await old.run(tickets.case)).run_id for _ in range(3)]
    for case, event in [(resolved, "resolved"), (closed, "resolved"), (closed, "confirmed")]:
        await old.send(case, event)
    clock.advance(hours=2)
    changes = [
        ("ASSIGNED", "WORKING"),
        ("resolved:", "fixed:"),
        ("72h", "1h"),
        ("str}", "str, tier: int = 1}"),
    ]
    runner = runner_for(tickets.sop(*changes), clock=clock)
    plan = {one.run_id: (one.outcome, one.note) for one in await runner.migrate(dry_run=True)}
    assert plan == {
        assigned: ("blocked", "The new definition has no state ASSIGNED. Say which state takes its place."),
        resolved: ("would move", "Due at once: after 1h."),
    }
    assert (await runner.get(resolved)).state == "RESOLVED"
    with pytest.raises(CallboardError, match="Did you mean WORKING"):
        await runner.migrate(states={"ASSIGNED": "WORKNG"})
    done = await runner.migrate(states={"ASSIGNED": "WORKING"}, by="ops")
    assert [one.outcome for one in done] == ["moved", "moved"]
    assert await runner.migrate() == []
    assert (await runner.get(resolved)).output["tier"] == 1
    row = (await runner.audit(assigned))[-1]
    assert (row.from_, row.to, row.rule, row.actor) == ("ASSIGNED", "WORKING", "migration", "ops")
    assert (await runner_for(tickets.sop(), clock=clock).send(assigned, "fixed")).state == "RESOLVED"


async def test_a_case_that_lacks_a_new_field_does_not_migrate(tickets, runner_for):
    await runner_for(tickets.sop()).run(tickets.case)
    (one,) = await runner_for(tickets.sop(("str}", "str, tier: int}"))).migrate()
    assert one.outcome == "blocked"
    assert "tier is missing" in one.note


async def test_a_case_inside_a_workflow_migrates(tickets, runner_for):
    case = (await runner_for(Workflow("flow", [("START", tickets.sop())])).run(tickets.case)).run_id
    runner = runner_for(Workflow("flow", [("START", tickets.sop(("resolved:", "fixed:")))]))
    assert [(one.path, one.outcome) for one in await runner.migrate([case])] == [("flow/ticket", "moved")]
    await runner.send(case, "fixed")
    assert tickets.done[-1] == "send_survey"


async def test_a_case_that_its_own_guard_failed_is_mended_by_migrating(tickets, runner_for):
    result = await runner_for(tickets.sop(("len(description)", "description"))).run(tickets.case)
    assert (result.status, result.state) == ("failed", "NEW")
    assert "The guard 'description >= 20' cannot be worked out" in result.reason
    runner = runner_for(tickets.sop())
    assert [one.note for one in await runner.migrate()] == ["It goes on to CLASSIFIED at once."]
    assert (await runner.get(result.run_id)).state == "ASSIGNED"
