"""Votes, events that are legal everywhere, undo, dates and working time, in a procedure."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest

from callboard import SOP, CallboardError, Context, node, tool
from callboard.evaluation import evaluate, record
from callboard.people import Assign
from callboard.sop.procedure import state_diagram
from callboard.sop.stats import stats_of
from callboard.testing import FakeClock
from tests.helpers import stored

EXPENSE = """\
name: expense
initial: REVIEW
calendar: {zone: Asia/Shanghai, country: CN, hours: ["09:00-12:00", "13:00-18:00"]}
case: {manager: str, amount: float, pay_on: date}
events:
  withdraw: {by: requester, undo: true, to: WITHDRAWN}
  amend: {by: requester, fields: [amount, manager, pay_on]}
states:
  REVIEW:
    decide:
      title: "Pay {amount}? {x.real} {x}"
      assignee: ["{manager}", finance, legal]
      need: 2
      deadline: 2 working days
      reason_into: why
      choices: {approve: {do: reserve, to: SCHEDULED}, reject: DECLINED}
  SCHEDULED:
    at: {pay_on: {do: pay, to: PAID}}
  PAID: {final: true}
  DECLINED: {final: true}
  WITHDRAWN: {final: true}
"""
CLAIM = {"manager": "li", "amount": 80, "pay_on": "2025年10月20日"}
END = {"END": {"final": True}}


def shanghai(text):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo("Asia/Shanghai"))


@pytest.fixture
def clock():
    return FakeClock(shanghai("2025-09-30 17:00"))


@pytest.fixture
def done():
    return []


@pytest.fixture
def reserve(done):
    @tool(undo=lambda: done.append("released"))
    def reserve() -> None:
        done.append("reserved")

    return reserve


@pytest.fixture
def expense(tmp_path, done, reserve):
    def pay(pay_on: date) -> None:
        done.append(pay_on)

    def make(*replacements):
        text = EXPENSE
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "expense.yaml").write_text(text, encoding="utf-8")
        return SOP.from_file(tmp_path / "expense.yaml", actions=[reserve, pay])

    return make


async def vote(runner, result, name, value=True, **more):
    request = next(request for request in result.requests if request.assignee == name)
    return await runner.answer(request.id, value, by=name, **more)


async def told(runner, result):
    return [(row.rule, row.actor) for row in await runner.audit(result.run_id)][1:]


async def test_two_of_three_approve_and_it_is_paid_at_midnight(runner_for, expense, clock, done):
    runner = runner_for(expense(), clock=clock)
    result = await runner.run(CLAIM, user="ann")
    assert [(r.assignee, r.title, r.deadline) for r in result.requests] == [
        (name, "Pay 80? {x.real} {x}", shanghai("2025-10-10 17:00").timestamp())
        for name in ("li", "finance", "legal")
    ]
    result = await runner.reassign(result.requests[2].id, "zhou", by="legal", reason="Away")
    result = await vote(runner, await vote(runner, result, "zhou"), "li")
    assert await told(runner, result) == [
        *[("reassigned", "legal"), ("approved", "zhou"), ("approved", "li")],
        *[("withdrawn", None), ("choice approve", "li")],
    ]
    clock.advance(shanghai("2025-10-20 00:00").timestamp() - clock() - 1)
    assert (await runner.run_due(), done) == ([], ["reserved"])
    clock.advance(1)
    assert ((await runner.run_due())[0].state, done) == ("PAID", ["reserved", date(2025, 10, 20)])


async def test_the_reasons_of_a_rejection_reach_the_case(runner_for, expense, clock):
    runner = runner_for(expense(), clock=clock)
    result = await vote(runner, await runner.run(CLAIM), "li", False, reason="No receipt")
    result = await vote(
        runner, await vote(runner, result, "legal", reason="Fine"), "finance", False, reason="太贵"
    )
    assert (result.state, result.output["why"]) == ("DECLINED", "No receipt; 太贵")


async def test_a_remark_keeps_the_votes_and_a_change_does_not(runner_for, expense, clock):
    runner = runner_for(expense(), clock=clock)
    first = await vote(runner, await runner.run(CLAIM), "finance")
    await runner.reassign(first.requests[1].id, "zhou")
    clock.advance(hours=1)
    result = await runner.send(first.run_id, "amend", {"note": "Please hurry."})
    assert [(r.assignee, len(r.votes["cast"])) for r in result.requests] == [("li", 1), ("zhou", 1)]
    result = await runner.send(first.run_id, "amend", {"amount": 900, "manager": "wu"})
    assert {r.assignee: (r.title[:8], r.votes["cast"]) for r in result.requests} == dict.fromkeys(
        ["wu", "finance", "zhou"], ("Pay 900?", [])
    )
    assert {r.assignee for r in result.requests if r.deadline == first.requests[0].deadline} >= {"zhou"}
    assert (await vote(runner, result, "wu")).state == "REVIEW"


async def test_a_split_vote_without_a_reject_is_taken_again(runner_for):
    decide = {"assignee": "{judges}", "need": "all", "choices": {"a": "END", "b": "END"}}
    runner = runner_for(SOP("s", initial="A", states={"A": {"decide": decide}, **END}))
    result = await runner.run({"judges": ["li", "wu", "li"]})
    result = await vote(runner, await vote(runner, result, "li", "a"), "wu", "b")
    assert (await vote(runner, await vote(runner, result, "li", "b"), "wu", "b")).status == "done"


async def test_an_empty_assignee_is_never_anyone(runner_for, expense):
    result = await runner_for(expense()).run(CLAIM | {"manager": " "})
    assert (result.status, result.requests, "{manager}" in result.reason) == ("failed", [], True)


async def test_a_withdrawal_undoes_first_and_a_new_date_moves_the_timer(runner_for, expense, clock, done):
    runner = runner_for(expense(), clock=clock)
    result = await vote(runner, await vote(runner, await runner.run(CLAIM), "li"), "legal")
    with pytest.raises(CallboardError, match="year, month and day"):
        await runner.send(result.run_id, "amend", {"pay_on": "1/12/2025"})
    await runner.send(result.run_id, "amend", {"pay_on": "2025/12/1"})
    clock.advance(days=40)
    result = await runner.send(result.run_id, "withdraw", by="ann")
    assert (result.state, result.output["pay_on"], done) == (
        "WITHDRAWN",
        "2025-12-01",
        ["reserved", "released"],
    )
    assert (await told(runner, result))[-2:] == [("undone", "ann"), ("event withdraw", "ann")]


@pytest.mark.parametrize("wait", ["approvals", "inner event", "inner decision", "sleep"])
async def test_an_event_of_every_state_reaches_whatever_waits(runner_for, reserve, done, wait):
    inner = {"decide": {"choices": {"approve": "END"}}} if "decision" in wait else {"events": {"go": "END"}}
    inner = SOP("inner", initial="A", states={"A": inner, **END})

    @node
    async def work(ctx: Context) -> None:
        await ctx.call(reserve)
        make = {"approvals": lambda: ctx.approve("OK?"), "sleep": lambda: ctx.sleep("1d")}
        await ctx.parallel(*(make.get(wait, lambda: ctx.call(inner, {}))() for _ in range(2)))

    states = {"A": {"next": {"do": work, "to": "END"}}, "OFF": {"final": True}, **END}
    clock, events = FakeClock(), {"stop": {"undo": True, "to": "OFF"}}
    runner = runner_for(SOP("outer", initial="A", states=states, events=events), clock=clock)
    result = await runner.send((await runner.run({})).run_id, "stop")
    assert (result.state, await runner.inbox(), done) == ("OFF", [], ["reserved", "released"])

    result = await runner.run({})
    for request in result.requests:
        await runner.answer(request.id, "approve" if "decision" in wait else True)
    for name in ("inner", "inner#2") if wait == "inner event" else ():
        await runner.send(result.run_id, "go", path=f"outer/1:A/work/parallel/{name}")
    clock.advance(days=1)
    assert (await runner.resume(result.run_id)).state == "END"


async def test_nothing_overtakes_an_undo_that_has_begun(runner_for, clock, done):
    release = tool(lambda: done.append("released"), name="release", approval=True)
    hold = tool(lambda: None, name="hold", undo=release)
    waiting = {"events": {"stop": {"undo": True, "to": "OFF"}}, "after": {"1h": "END"}}
    states = {"A": {"next": {"do": hold, "to": "B"}}, "B": waiting, "OFF": {"final": True}, **END}
    runner = runner_for(SOP("s", initial="A", states=states), clock=clock)
    (request,) = (await runner.send((await runner.run({})).run_id, "stop")).requests
    clock.advance(hours=2)
    await runner.run_due()
    assert ((await runner.answer(request.id, True)).state, done) == ("OFF", ["released"])


async def test_timers_and_an_actions_deadline_count_working_time(runner_for, clock, done):
    sign = tool(lambda: None, name="sign", approval=Assign("li", deadline="1 working day", then="remind"))
    nag = tool(lambda: done.append(clock()), name="nag")
    states = {"A": {"next": {"do": sign, "to": "END"}, "every": {"6 working hours": {"do": nag}}}, **END}
    runner = runner_for(
        SOP("s", initial="A", states=states, calendar={"zone": "Asia/Shanghai", "country": "CN"}), clock=clock
    )
    assert (await runner.run({})).requests[0].deadline == shanghai("2025-10-09 17:00").timestamp()
    for _ in range(24 * 10):
        clock.advance(hours=1)
        await runner.run_due()
    assert done == [shanghai(at).timestamp() for at in ("2025-10-09 15:00", "2025-10-10 13:00")]


async def test_a_date_that_an_action_moves_fires_again_and_a_past_one_cannot_loop(runner_for, clock, done):
    def bill(due: datetime) -> dict:
        done.append(due.hour)
        return {"due": due.replace(hour=due.hour + 1)} if due.hour < 20 else {}

    states = {"A": {"at": {"due": {"do": bill}}, "events": {"end": "END"}}, **END}
    options = {"initial": "A", "case": {"due": datetime | None}, "calendar": {"zone": "Asia/Shanghai"}}
    runner = runner_for(SOP("s", states=states, **options), clock=clock)
    await runner.run({"due": "2025-09-30 18:00"})
    await runner.run({})
    clock.advance(days=1)
    assert [result.reason for result in await runner.run_due()] == [None]
    assert done == [18, 19, 20]
    looping = SOP("loop", states=states | {"A": {"at": {"due": "A"}, "events": {"end": "END"}}}, **options)
    assert "without waiting" in (await runner_for(looping).run({"due": "2020-01-01 9:00"})).reason


async def test_a_timers_result_opens_a_guard(runner_for, clock):
    state = {"next": {"when": "ready", "to": "END"}, "every": {"1h": {"set": {"ready": True}}}}
    runner = runner_for(SOP("s", initial="A", states={"A": state, **END}), clock=clock)
    await runner.run({})
    clock.advance(hours=1)
    assert (await runner.run_due())[0].status == "done"


async def test_a_clock_that_was_ahead_stalls_no_timer(runner_for, clock, done):
    nag = {"1d": {"do": tool(lambda: done.append(1), name="nag")}}
    states = {"A": {"after": {"1d": "B"}}, "B": {"every": nag, "after": {"3d": "END"}}, **END}
    sop = SOP("s", initial="A", states=states)
    result = await runner_for(sop, clock=clock).run({})
    for days in (365, 1, -366, 1, 1, 1):
        clock.advance(days=days)
        await runner_for(sop, clock=clock).run_due()
    assert ((await runner_for(sop).get(result.run_id)).state, len(done)) == ("END", 3)


@pytest.mark.parametrize("then", ["remind", {"assignee": "boss"}, "action"])
async def test_a_case_past_its_approvers_deadline_is_overdue_until_it_moves(runner_for, clock, then):
    sign = tool(lambda: None, name="sign", approval=Assign("li", deadline="1d", then="remind"))
    decide = {"assignee": "li", "deadline": "1d", "then": then, "choices": {"approve": "B", "reject": "B"}}
    state = (
        {"next": {"do": sign, "to": "B"}}
        if then == "action"
        else {"decide": decide, "events": {"remark": None}}
    )
    runner = runner_for(
        SOP("s", initial="A", states={"A": state, "B": {"events": {"go": "END"}}, **END}), clock=clock
    )
    result = await runner.run({})
    assert not (await runner.cases())[0].overdue
    clock.advance(days=5)
    (result,) = await runner.run_due()
    result = result if then == "action" else await runner.send(result.run_id, "remark")
    assert (await runner.cases())[0].overdue
    await runner.answer(result.requests[0].id, True)
    assert not (await runner.cases())[0].overdue


@pytest.mark.parametrize(("more", "in_the_end"), [({"deadline": "1d", "then": "remind"}, 1), ({}, 0)])
async def test_whoever_is_escalated_to_is_overdue_only_by_their_own_deadline(
    runner_for, clock, more, in_the_end
):
    decide = {"assignee": "li", "deadline": "1d", "then": {"assignee": "boss", **more}}
    states = {"A": {"decide": decide | {"choices": {"approve": "END"}}}, **END}
    runner = runner_for(SOP("s", initial="A", states=states), clock=clock)
    await runner.run({})
    for hours, overdue in [(25, 0), (23, 0), (2, in_the_end), (1, in_the_end)]:
        clock.advance(hours=hours)
        await runner.run_due()
        stats = await stats_of(stored(runner), None, clock())
        assert [(row["name"], row["overdue"]) for row in stats["assignees"]] == [("boss", overdue)]
        assert stats["states"][0]["overdue"] == 1


async def test_stats_say_where_open_cases_stick(runner_for, expense, clock):
    runner = runner_for(expense(("2 working days", "9h\n      then: remind")), clock=clock)
    for _ in range(10):
        result = await runner.run(CLAIM)
        clock.advance(hours=1)
    await runner.reassign(result.requests[0].id, "王")
    await runner.cancel((await runner.run(CLAIM)).run_id)
    await vote(runner, await vote(runner, await runner.run(CLAIM), "li"), "legal")
    stats = await stats_of(stored(runner), None, clock())
    assert [tuple(row.values()) for row in stats["states"]] == [
        ("REVIEW", 10, 5.5 * 3600, 10 * 3600, 0.2),
        ("SCHEDULED", 1, 0, 0, 0),
    ]
    assert [(row["name"], row["count"], row["median"] / 3600) for row in stats["assignees"]] == [
        *[("li", 9, 6), ("finance", 10, 5.5), ("legal", 10, 5.5), ("王", 1, 0)]
    ]
    assert await stored(runner).case_counts("expense") == {"REVIEW": 10, "SCHEDULED": 1}
    past = await stats_of(stored(runner), None, clock(), "REVIEW", past=True)
    assert [(row["count"], row["median"] / 3600) for row in past["states"]] == [(12, 4.5)]
    assert {row["name"]: row["count"] for row in past["assignees"]} == {
        "li": 12,
        "finance": 12,
        "legal": 12,
        "王": 1,
    }


async def test_a_migration_brings_the_new_keys_and_a_fork_can_change_a_vote(runner_for, expense, clock):
    old = expense(("      need: 2\n", ""), ("  amend:", "  x:"), ("pay_on: date", "pay_on: any"))
    result = await runner_for(old, clock=clock).run(CLAIM)
    runner = runner_for(expense(), clock=clock)
    assert [one.outcome for one in await runner.migrate()] == ["moved"]
    assert (await runner.cases())[0].fields["pay_on"] == "2025-10-20"
    result = await runner.send(result.run_id, "amend", {"amount": 5})
    path = result.requests[0].path
    assert (await vote(runner, result, "li", False)).state == "REVIEW"
    assert (
        await vote(runner, await runner.fork(result.run_id, path, answer=True), "legal")
    ).state == "SCHEDULED"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("need: 2", "need: 4", "line 13: need takes .* from 1 to 3"),
        ('"{manager}"', '"{manger}"', "line 12: Nothing sets the field manger. Did you mean manager"),
        ('"{manager}"', "{manager: }", "line 12"),
        ("calendar:", "x-calendar:", "line 14: 2 working days needs a calendar"),
        ("hours:", "hour:", "line 3: .* Did you mean hours"),
        ("at: {pay_on", "at: {amount", "line 18: `at` takes a date"),
        ("undo: true, to: WITHDRAWN", "undo: true", "line 6: .* Give `to`"),
        ("by: requester, undo", "by: [], undo", "line 6: List who may send"),
    ],
)
def test_the_checker_knows_the_new_keys(expense, old, new, said):
    with pytest.raises(CallboardError, match=said):
        expense((old, new))


def test_a_year_without_official_dates_is_named_until_the_lists_fill_it(expense):
    (note,) = [*(sop := expense())._notes, *sop._warnings]
    year = int(note.split(" in ")[1][:4])
    listed = expense(("country: CN", f"country: CN, workdays: [{year}-02-05]"))
    assert [f"in {year + 1}," in text for text in (*listed._notes, *listed._warnings)] == [True]
    assert expense(("country: CN", "country: US"))._notes == []


def test_the_diagram_shows_who_and_what(expense):
    diagram = state_diagram(expense())
    for line in (
        "SCHEDULED --> WITHDRAWN: withdraw by requester / undo",
        "PAID: at pay_on / pay",
        "REVIEW: 2 of",
    ):
        assert line in diagram


async def test_votes_and_dates_are_evaluated_recorded_and_replayed(runner_for, expense, clock, store):
    turns = [{"input": CLAIM}, {"answer": True, "by": "legal"}, {"answer": True, "request": "li"}]
    turns += [{"wait": "19d", "state": "SCHEDULED"}, {"wait": "1d", "state": "PAID"}]
    (await evaluate(expense(), [{"starts_at": "2025-09-30 17:00+08:00", "turns": turns}])).check()
    runner = runner_for(expense(), clock=clock)
    result = await vote(runner, await runner.run(CLAIM), "legal")
    clock.advance(days=8)  # which are holidays
    await vote(runner, await runner.reassign(result.requests[0].id, "wu"), "wu")
    clock.advance(days=20)
    await runner.run_due()
    (await evaluate(expense(), [await record(result.run_id, store=store)], replay=True)).check()


async def test_a_guard_compares_times_across_zones(runner_for):
    states = {"A": {"next": [{"when": "sent <= due", "to": "END"}, "LATE"]}, "LATE": {"final": True}, **END}
    case, calendar = {"sent": "datetime", "due": "datetime"}, {"zone": "Asia/Shanghai"}
    runner = runner_for(SOP("bid", initial="A", case=case, calendar=calendar, states=states))
    for sent, state in {"2027-01-01T12:00Z": "LATE", "2027-01-01T19:00+09:00": "END"}.items():
        assert (await runner.run({"sent": sent, "due": "2027-01-01 18:00"})).state == state


@pytest.mark.parametrize("theirs", [{"events": {"stop": "END"}}, {}])
async def test_an_inner_case_does_not_swallow_the_outer_ones_withdrawal(runner_for, theirs):
    waits = {"events": {"go": "END"} | ({} if theirs else {"stop": "END"})}
    inner = SOP("inner", initial="A", states={"A": waits, **END}, **theirs)
    states = {"A": {"next": {"do": inner, "to": "END"}}, "OFF": {"final": True}, **END}
    runner = runner_for(SOP("outer", initial="A", states=states, events={"stop": "OFF"}))
    assert (await runner.send((await runner.run({})).run_id, "stop")).state == "OFF"
    assert (await runner.send((await runner.run({})).run_id, "stop", path="outer/1:A/inner")).state == "END"


async def test_an_event_cannot_leave_a_case_with_nobody_to_decide(runner_for, expense, clock):
    sop = expense(('["{manager}", finance, legal]', '"{manager}"'), ("manager: str", "manager: list"))
    runner = runner_for(sop, clock=clock)
    first = await runner.run(CLAIM | {"manager": ["li", "wu"]})
    for names, said in [([" "], "leaves that empty"), (["li"], "names only 1")]:
        with pytest.raises(CallboardError, match=said):
            await runner.send(first.run_id, "amend", {"manager": names})
    assert (await vote(runner, await vote(runner, first, "li"), "wu")).state == "SCHEDULED"
