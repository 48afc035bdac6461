import asyncio

import pytest
from pydantic import BaseModel

from callboard import SOP, Agent, Artifact, CallboardError, Context, Workflow, node, tool
from callboard.stores import open_store
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports, eventually

END = {"final": True}


async def test_a_case_lives_its_life_across_restarts(tickets, runner_for, clock):
    def restarted():
        return runner_for(tickets.sop(), clock=clock)

    result = await restarted().run({"user_id": "u1", "description": "broken"}, user="ann")
    case = result.run_id
    assert (result.status, result.state, result.requests) == ("waiting", "WAITING_USER_INPUT", [])
    assert await restarted().inbox() == []
    reply = {"description": tickets.case["description"]}
    assert (await restarted().send(case, "user_reply", reply, by="ann")).state == "ASSIGNED"
    clock.advance(hours=24)
    await restarted().run_due()
    assert (await restarted().send(case, "resolved", by="bob", reason="重启")).state == "RESOLVED"
    clock.advance(hours=72)
    (result,) = await restarted().run_due()
    assert (result.status, result.state) == ("done", "CLOSED")
    assert result.output == tickets.case | {"category": "fault"}
    assert tickets.done == [
        "request_more_info",
        "classify_issue",
        "assign_team",
        "remind_lead",
        "send_survey",
    ]
    trail = await restarted().audit(case)
    assert [(row.from_, row.to, row.rule, row.actor) for row in trail] == [
        (None, "NEW", "start", "ann"),
        ("NEW", "WAITING_USER_INPUT", "next", None),
        ("WAITING_USER_INPUT", "NEW", "event user_reply", "ann"),
        ("NEW", "CLASSIFIED", "next", None),
        ("CLASSIFIED", "ASSIGNED", "next", None),
        ("ASSIGNED", "ASSIGNED", "every 24h", "timer"),
        ("ASSIGNED", "RESOLVED", "event resolved", "bob"),
        ("RESOLVED", "CLOSED", "after 72h", "timer"),
    ]
    assert (trail[3].result, trail[3].guard) == ({"category": "fault"}, "len(description) >= 20")
    assert (trail[6].reason, trail[7].time - trail[0].time) == ("重启", 96 * 3600)


@pytest.mark.parametrize(
    ("event", "fields", "said"),
    [
        ("resolved", None, "not legal in state WAITING_USER_INPUT. Legal events: user_reply"),
        ("user_repyl", None, "Did you mean user_reply"),
        ("user_reply", {"user_id": "other"}, "no field 'user_id'"),
        ("user_reply", {"description": 5}, "description: 5 is not of type 'string'"),
        ("user_reply", ["x"], "fields are a dict"),
    ],
)
async def test_a_wrong_event_is_refused_and_changes_nothing(tickets, runner_for, store, event, fields, said):
    runner = runner_for(tickets.sop())
    case = (await runner.run({"user_id": "u1", "description": "?"})).run_id
    before = await open_store(store).run(case)
    with pytest.raises(CallboardError, match=said):
        await runner.send(case, event, fields, id="hook-1")
    assert await open_store(store).run(case) == before
    assert (await runner.send(case, "user_reply", {"description": "x" * 20}, id="hook-1")).state == "ASSIGNED"


@pytest.mark.parametrize(
    ("input", "said"),
    [
        ({"user_id": "u1"}, "description is missing"),
        ({"user_id": 1, "description": ""}, "user_id: 1 is not of type"),
        ({"user_id": "u1", "description": "", "category": "vip"}, "no field 'category'"),
        ("hello", "takes a case's fields"),
    ],
)
async def test_input_that_is_no_case_is_refused_before_it_is_stored(tickets, runner_for, store, input, said):
    with pytest.raises(CallboardError, match=said):
        await runner_for(tickets.sop()).run(input)
    assert await open_store(store).runs(limit=1) == []


async def test_answering_the_hidden_request_cannot_get_round_the_checks(tickets, runner_for, store):
    runner = runner_for(tickets.sop())
    case = (await runner.run(tickets.case)).run_id
    (gate,) = await open_store(store).open_requests(case)
    with pytest.raises(CallboardError):
        await runner.answer(gate.id, {"event": "resolved", "fields": {"user_id": "other"}})
    assert (await runner.get(case)).state == "ASSIGNED"


async def test_a_redelivered_event_counts_once_even_after_the_case_closed(tickets, runner_for):
    runners = [runner_for(tickets.sop()) for _ in range(4)]
    one, other = [(await runners[0].run(tickets.case)).run_id for _ in range(2)]
    results = await asyncio.gather(*(runner.send(one, "resolved", id="hook") for runner in runners))
    assert {result.state for result in results} == {"RESOLVED"}
    await runners[0].send(one, "confirmed")
    assert (await runners[1].send(one, "resolved", id="hook")).status == "done"
    assert tickets.done.count("send_survey") == 1
    assert (await runners[0].send(other, "resolved", id="hook")).state == "RESOLVED"
    with pytest.raises(CallboardError, match="has ended"):
        await runners[0].send(one, "resolved")


async def test_a_timer_that_was_due_wins_without_a_worker(tickets, runner_for, clock):
    runner = runner_for(tickets.sop(), clock=clock)
    case = (await runner.run(tickets.case)).run_id
    await runner.send(case, "resolved")
    clock.advance(hours=73)
    with pytest.raises(CallboardError, match="not legal in state CLOSED"):
        await runner.send(case, "confirmed")
    assert (await runner.audit(case))[-1].rule == "after 72h"


async def test_exactly_one_wins_when_a_timer_races_an_event(runner_for, clock):
    done = []
    sop = SOP(
        "race",
        initial="OPEN",
        states={
            "OPEN": {
                "events": {"paid": {"do": "ship", "to": "PAID"}},
                "after": {"1h": {"do": "release", "to": "LAPSED"}},
            },
            "PAID": END,
            "LAPSED": END,
        },
        actions={"ship": lambda: done.append("PAID"), "release": lambda: done.append("LAPSED")},
    )
    sender, worker = runner_for(sop, clock=clock), runner_for(sop, clock=lambda: clock() + 3601)

    async def after(delay, work):
        await asyncio.sleep(max(0, delay))
        return await work

    for lead in range(-10, 10):
        done.clear()
        case = (await sender.run()).run_id
        sent, _ = await asyncio.gather(
            after(lead / 1000, sender.send(case, "paid")),
            after(-lead / 1000, worker.run_due()),
            return_exceptions=True,
        )
        winner = "LAPSED" if isinstance(sent, CallboardError) else "PAID"
        assert done == [winner] == [(await sender.get(case)).state]


async def test_after_downtime_a_recurring_timer_fires_once(tickets, runner_for, clock):
    runner = runner_for(tickets.sop(), clock=clock)
    await runner.run(tickets.case)
    for hours, reminders in [(23, 0), (2, 1), (23, 2), (24 * 10 + 20, 3), (23, 3), (1, 4)]:
        clock.advance(hours=hours)
        await runner.run_due()
        assert tickets.done.count("remind_lead") == reminders


async def test_what_stays_in_a_state_does_not_reset_its_timers(runner_for, clock):
    waiting = {
        "events": {"comment": {"fields": ["note"]}},
        "every": {"1h": {"do": "count"}},
        "after": {"90m": {"set": {"warned": True}}, "2h": {"when": "ticks > 9", "to": "END"}, "3h": "END"},
    }
    count = {"count": lambda ticks: {"ticks": ticks + 1}}
    sop = SOP(
        "s", initial="WAIT", case={"ticks": "int = 0"}, states={"WAIT": waiting, "END": END}, actions=count
    )
    runner = runner_for(sop, clock=clock)
    case = (await runner.run()).run_id
    for _ in range(5):
        clock.advance(minutes=30)
        assert (await runner.send(case, "comment", {"note": "hi"})).state == "WAIT"
    clock.advance(minutes=30)
    assert (await runner.run_due())[0].output == {"ticks": 2, "note": "hi", "warned": True}


async def test_guards_on_events_and_a_state_that_waits_until_its_guard_holds(runner_for):
    collecting = {
        "next": [{"when": "签名 and 金额 is not None", "to": "完成"}],
        "events": {"签字": {"set": {"签名": True}}, "报价": {"fields": {"金额": int}, "when": "金额 < 100"}},
    }
    runner = runner_for(SOP("合同", initial="收集", case={}, states={"收集": collecting, "完成": END}))
    case = (await runner.run()).run_id
    for fields, said in [
        ({"金额": 500}, "only when 金额 < 100. Other legal events: 签字"),
        ({}, "金额 is missing"),
    ]:
        with pytest.raises(CallboardError, match=said):
            await runner.send(case, "报价", fields)
    assert (await runner.send(case, "报价", {"金额": 5})).state == "收集"
    assert (await runner.send(case, "签字")).output == {"金额": 5, "签名": True}


async def test_the_time_scale_stays_with_the_case(tickets, runner_for, clock):
    await runner_for(tickets.sop(time_scale=3600), clock=clock).run(tickets.case)
    clock.advance(24)
    await runner_for(tickets.sop(), clock=clock).run_due()
    assert tickets.done[-1] == "remind_lead"


async def test_cases_are_listed_by_state_and_age(tickets, runner_for, clock):
    runner, ids = runner_for(tickets.sop(), clock=clock), []
    for description in (tickets.case["description"], "?", tickets.case["description"], "x" * 20):
        ids.append((await runner.run({"user_id": "u", "description": description})).run_id)
        clock.advance(hours=7)
    await runner.send(ids[3], "resolved")
    await runner.send(ids[3], "confirmed")
    assert [case.run_id for case in await runner.cases()] == ids[:3]
    assert [case.overdue for case in await runner.cases("ASSIGNED")] == [True, False]
    assert [case.run_id for case in await runner.cases(older_than="20h")] == ids[:2]
    assert [case.fields["category"] for case in await runner.cases("CLOSED")] == ["other"]


async def test_waking_a_case_does_not_read_its_past(tickets, runner_for, store, clock, monkeypatch):
    opened, read = open_store(store), []
    runner, entries = runner_for(tickets.sop(), store=opened, clock=clock), opened.entries

    async def counting(*args, **options):
        read[-1] += len(found := await entries(*args, **options))
        return found

    await runner.run(tickets.case)
    monkeypatch.setattr(opened, "entries", counting)
    for _ in range(20):
        read.append(0)
        clock.advance(hours=24)
        await runner.run_due()
    assert tickets.done.count("remind_lead") == 20
    assert read[-1] == read[0] < 5


async def test_files_arrive_as_references(runner_for):
    async def measure(receipt: Artifact, ctx: Context):
        return {"text": (await ctx.read_artifact(receipt)).decode()}

    events = {"upload": {"fields": {"receipt": "file"}, "do": measure, "to": "END"}, "skip": "END"}
    runner = runner_for(SOP("claim", initial="OPEN", states={"OPEN": {"events": events}, "END": END}))
    case, files = (await runner.run()).run_id, [("发票.txt", b"42")]
    with pytest.raises(CallboardError, match="no field for 发票"):
        await runner.send(case, "skip", files=files)
    assert await runner.artifacts(case) == []
    output = (await runner.send(case, "upload", files=files)).output
    assert (output["receipt"]["name"], output["text"]) == ("发票.txt", "42")


async def test_any_node_is_an_action(runner_for):
    class Label(BaseModel):
        label: str

    def shout(text: str) -> str:
        return text.upper()

    def whole(case, missing="default"):
        return {"seen": sorted(case), "missing": missing}

    inner = SOP("inner", initial="A", case={"label": str}, states={"A": {"events": {"go": "B"}}, "B": END})
    actions = [
        {"do": Agent("labeller", output_schema=Label, model=ScriptedModel([{"label": "bug"}]))},
        {"do": Workflow("loud", [("START", shout)]), "input": "text", "into": "loud"},
        {"do": inner},
        {"do": whole},
    ]
    states = {str(n): {"next": way | {"to": str(n + 1)}} for n, way in enumerate(actions)}
    runner = runner_for(SOP("outer", initial="0", states=states | {"4": END}))
    result = await runner.run({"text": "hi"})
    assert result.state == "2"
    assert (await runner.send(result.run_id, "go")).output == {
        **{"text": "hi", "label": "bug", "loud": "HI"},
        **{"seen": ["label", "loud", "text"], "missing": "default"},
    }


async def test_a_procedure_runs_in_a_workflow_and_as_a_tool(tickets, runner_for, store):
    def category(case: dict) -> str:
        return case["category"]

    model = ScriptedModel(calls_then_reports(call("ticket", **tickets.case)))
    for root, input, output in [
        (lambda: Workflow("flow", [("START", tickets.sop(), category)]), tickets.case, "fault"),
        (lambda: Agent("desk", model=model, tools=[tickets.sop()]), "help", '{"state":"CLOSED","case":{'),
    ]:
        case = (await runner_for(root()).run(input)).run_id
        assert (await runner_for(root()).send(case, "resolved")).state is None
        assert (await runner_for(root()).send(case, "confirmed")).output.startswith(output)
        assert [row.to for row in await runner_for(root()).audit(case)][-2:] == ["RESOLVED", "CLOSED"]
        assert (await open_store(store).run(case)).cases == {}
    assert tickets.done == ["classify_issue", "assign_team", "send_survey"] * 2


async def test_cases_side_by_side_are_told_apart_and_reached_while_a_sibling_works(tickets, runner_for):
    sop, release = tickets.sop(), asyncio.Event()

    async def slow():
        await release.wait()

    @node
    async def both(ctx: Context):
        await ctx.parallel(ctx.call(sop, tickets.case), ctx.call(sop, tickets.case), ctx.call(slow))
        return "closed"

    runner = runner_for(both)
    case = await runner.start()

    async def assigned():
        return sum(row.to == "ASSIGNED" for row in await runner.audit(case)) == 2

    await eventually(assigned)
    second = "both/parallel/ticket#2"
    sending = asyncio.create_task(runner.send(case, "resolved", path=second))
    await eventually(lambda: "send_survey" in tickets.done)
    release.set()
    await sending
    await runner.send(case, "resolved")
    with pytest.raises(CallboardError, match=f"Several cases take confirmed.*{second}"):
        await runner.send(case, "confirmed")
    await runner.send(case, "confirmed", path=second)
    assert (await runner.send(case, "confirmed")).output == "closed"


async def test_a_case_changes_state_only_once_its_action_is_approved(tickets, runner_for):
    tickets.actions["send_survey"] = tool(tickets.actions["send_survey"], name="survey", approval=True)
    runner = runner_for(tickets.sop())
    case = (await runner.run(tickets.case)).run_id
    result = await runner.send(case, "resolved")
    assert result.state == "ASSIGNED"
    with pytest.raises(CallboardError, match=f"waits for an answer to {result.requests[0].id}"):
        await runner.send(case, "confirmed")
    assert (await runner.answer(result.requests[0].id, False)).status == "failed"
    (again,) = (await runner.resume(case)).requests
    assert (await runner.answer(again.id, True)).state == "RESOLVED"
    assert tickets.done.count("send_survey") == 1


async def test_a_fork_of_a_case_goes_on_from_an_earlier_move(tickets, runner_for):
    runner = runner_for(tickets.sop())
    case = (await runner.run(tickets.case)).run_id
    await runner.send(case, "resolved")
    tickets.done.clear()
    fork = await runner.fork(case, "ticket/1:NEW/classify_issue", output={"category": "billing"})
    assert (fork.state, tickets.done) == ("ASSIGNED", ["assign_team"])
    await runner.send(fork.run_id, "resolved")
    assert (await runner.send(fork.run_id, "confirmed")).output["category"] == "billing"
    assert (await runner.get(case)).state == "RESOLVED"
