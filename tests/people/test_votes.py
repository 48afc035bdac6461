"""Several approvers, passing a request on, and deadlines in working time, outside procedures."""

import asyncio
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from callboard import Agent, CallboardError, Context, node, tool
from callboard.journal.records import Answer
from callboard.people import Assign, Default, ask_user
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import calls_then_reports, stored


@pytest.fixture
def paid():
    return []


@pytest.fixture
def paying(paid):
    def make(rule):
        @tool(approval=rule)
        def pay(amount: int) -> str:
            paid.append(amount)
            return "Paid."

        return pay

    return make


def seats(result):
    return {request.assignee: request.id for request in result.requests}


@pytest.mark.parametrize("by_model", [False, True])
@pytest.mark.parametrize(
    ("need", "votes", "payments"),
    [
        (1, "y", 1),
        (1, "n", 0),
        (2, "yy", 1),
        (2, "yny", 1),
        (2, "nn", 0),
        ("all", "yyy", 1),
        ("all", "yn", 0),
    ],
)
async def test_the_votes_decide_and_the_rest_are_withdrawn(
    runner_for, paying, paid, by_model, need, votes, payments
):
    pay = paying(Assign(["a", "b", "c"], need=need))
    agent = Agent("desk", model=ScriptedModel(calls_then_reports(call("pay", amount=4))), tools=[pay])
    runner = runner_for(agent if by_model else pay)
    result = await runner.run("Pay." if by_model else 4)
    ids = seats(result)
    for name, vote in zip("abc", votes, strict=False):
        assert (result.status, paid) == ("waiting", [])
        result = await runner.answer(ids.pop(name), vote == "y", by=name, reason=f"{name} says {vote}")
    assert (len(paid), await runner.inbox()) == (payments, [])
    assert [effect.status for effect in result.effects] == ["done" if payments else "declined"]
    assert payments or "says n" in result.effects[0].error
    for left in ids.values():
        with pytest.raises(CallboardError, match="no longer open"):
            await runner.answer(left, True)


async def test_one_person_counts_once_even_in_a_race(runner_for, paying, paid):
    runner = runner_for(paying(Assign(["finance", "finance", "li"], need=2)))
    first, second, own = (await runner.run(4)).requests
    with pytest.raises(CallboardError, match=f"li has request {own.id}"):
        await runner.answer(first.id, True, by="li")
    for request in (first, second):  # as if both had passed the check at once
        await stored(runner).answer(request.id, Answer(True, 1.0, "wang"))
    again = next(r for r in (await runner.resume(first.run_id)).requests if r.assignee == "finance")
    assert (paid, [vote["by"] for vote in again.votes["cast"]], again.votes["need"]) == ([], ["wang"], 2)
    with pytest.raises(CallboardError, match="already voted"):
        await runner.answer(again.id, True, by="Wang")
    with pytest.raises(CallboardError, match="already voted"):
        await runner.reassign(again.id, "wang")
    await runner.answer(again.id, True, by="zhao")
    assert paid == [4]


async def test_votes_from_several_processes_pay_once(runner_for, paying, paid):
    pay = paying(Assign(list("abcde"), need=2))
    ids = seats(await runner_for(pay).run(4))
    votes = (runner_for(pay).answer(id, True, by=name) for name, id in ids.items())
    done = await asyncio.gather(*votes, return_exceptions=True)
    assert paid == [4] and all(isinstance(one, CallboardError) for one in done if isinstance(one, Exception))


async def test_an_edit_cannot_pass_several_approvers(runner_for, paying, paid):
    runner = runner_for(paying(lambda amount: Assign(["a", "b"], need=2 if amount > 100 else 1)))
    result = await runner.answer(seats(await runner.run(4))["a"], {"edit": {"amount": 500}}, by="a")
    with pytest.raises(CallboardError, match="true or false"):
        await runner.answer(seats(result)["a"], {"edit": {"amount": 900}}, by="a")
    await runner.answer(seats(result)["a"], True, by="a")
    assert paid == []
    await runner.answer(seats(result)["b"], True, by="b")
    await runner.answer(seats(await runner.run(4))["b"], {"edit": {"amount": 50}}, by="b")
    assert paid == [500, 50]


@pytest.mark.parametrize(("then", "payments"), [("reject", []), (Default(True), [4])])
async def test_the_deadline_answers_for_the_silent(runner_for, paying, paid, then, payments):
    clock = FakeClock()
    runner = runner_for(paying(Assign(["a", "b", "c"], need=2, deadline="1h", then=then)), clock=clock)
    ids = seats(await runner.run(4))
    await runner.answer(ids["a"], True, by="a")
    clock.advance(hours=2)
    with pytest.raises(CallboardError):
        await runner.answer(ids["b"], True, by="b")
    assert (paid, await runner.inbox()) == (payments, [])


@pytest.mark.parametrize(("answers", "said"), [("SLL", "L"), ("SML", "did not agree")])
async def test_a_question_takes_the_first_answer_that_enough_give(runner_for, answers, said):
    @node
    async def size(ctx: Context) -> str:
        return await ctx.ask("Size?", choices=list("SML"), assign=Assign(["a", "b", "c"], need=2))

    runner = runner_for(size)
    for request, answer in zip((await runner.run()).requests, answers, strict=True):
        result = await runner.answer(request.id, answer, by=request.assignee)
    assert said in (result.output or result.reason)


async def test_a_deputy_gets_the_request_its_deadline_and_its_reminders(runner_for, paying, paid):
    clock, told = FakeClock(), []
    pay = paying(Assign("li", deadline="2h", then="remind"))
    runner = runner_for(pay, clock=clock, notify=lambda n: told.append((n.event, n.request.assignee)))
    (first,) = (await runner.run(4)).requests
    clock.advance(hours=1)
    (passed,) = (await runner.reassign(first.id, "王", by="li", reason="On leave")).requests
    assert (passed.id, passed.assignee, passed.deadline) == (first.id, "王", first.deadline)
    clock.advance(hours=1)
    await runner.run_due()
    assert told == [("opened", "li"), ("escalated", "王"), ("reminded", "王")]
    assert ((await runner.answer(first.id, True)).status, paid) == ("done", [4])
    with pytest.raises(CallboardError, match="already answered"):
        await runner.reassign(first.id, "li")


async def test_what_cannot_be_passed_on_is_refused(runner_for):
    runner = runner_for(ask_user)
    (question,) = (await runner.run("Who?")).requests
    for assignee, said in [("li", "question to the user"), (" ", "one person"), (["a", "b"], "one person")]:
        with pytest.raises(CallboardError, match=said):
            await runner.reassign(question.id, assignee)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"assignee": []}, "a list of them"),
        ({"assignee": ["a", "b"], "need": 3}, "from 1 to 2"),
        ({"assignee": "a", "need": 2}, "from 1 to 1"),
        ({"deadline": "1h", "then": Assign(["a", "b"])}, "one person or role"),
        ({"calendar": {"zone": "Asia/Beijing"}}, "no time zone"),
        ({"calendar": {"zone": "UTC", "country": "China!"}}, "such as CN"),
        ({"calendar": {"zone": "UTC", "hours": ["22:00-06:00"]}}, "split a night"),
        ({"calendar": {"zone": "UTC", "holidays": ["1/5/2027"]}}, "year, month and day"),
    ],
)
def test_a_wrong_assignment_is_refused_at_once(options, said):
    with pytest.raises(CallboardError, match=said):
        Assign(**options)


CHINA = {"zone": "Asia/Shanghai", "country": "CN", "hours": ["09:00-12:00", "13:00-18:00"]}
LISTED = {"holidays": ["2040/10/1..2040年10月7日"], "workdays": ["2040-09-30"]}


@pytest.mark.parametrize(
    ("calendar", "start", "length", "end"),
    [
        (CHINA, "2025-03-07 17:00", "2 working days", "2025-03-11 17:00"),
        (CHINA, "2025-03-03 11:00", "2 Working Hours", "2025-03-03 14:00"),
        (CHINA, "2025-03-08 12:00", "1个工作日", "2025-03-10 18:00"),
        (CHINA, "2025-09-26 18:00", "1 working day", "2025-09-28 18:00"),  # a worked Sunday
        (CHINA, "2025-09-30 17:00", "2 working hours", "2025-10-09 10:00"),
        (CHINA | LISTED, "2040-09-28 18:00", "1.5 working days", "2040-10-08 14:00"),
        ({"zone": "Europe/Berlin"}, "2025-03-28 16:00", "2 working hours", "2025-03-31 10:00"),  # summer time
        ({"zone": "UTC", "workdays": ["Sat"]}, "2025-03-07 17:00", "1 working day", "2025-03-08 17:00"),
    ],
)
async def test_working_time_is_counted_by_the_calendar(
    runner_for, paying, caplog, calendar, start, length, end
):
    start, end = (
        datetime.fromisoformat(at).replace(tzinfo=ZoneInfo(calendar["zone"])) for at in (start, end)
    )
    runner = runner_for(paying(Assign("li", deadline=length, calendar=calendar)), clock=FakeClock(start))
    assert (await runner.run(4)).requests[0].deadline == end.timestamp()
    assert "no official dates" not in caplog.text


async def test_working_time_is_never_guessed_in_silence(runner_for, paying, caplog):
    result = await runner_for(paying(Assign("li", deadline="1 working day"))).run(4)
    assert (result.status, "needs a calendar" in result.reason) == ("failed", True)
    pay = paying(Assign("li", deadline="1 working day", calendar=CHINA))
    await runner_for(pay, clock=FakeClock(datetime(2061, 3, 1))).run(4)
    assert "no official dates for CN in 2061" in caplog.text


async def test_a_clock_that_was_ahead_stalls_no_reminder_and_no_sleep(runner_for):
    @node
    async def waits(ctx: Context):
        async def naps(ctx: Context):
            for _ in range(2):
                await ctx.sleep("1d")
            told.append("woke")

        ask = ctx.ask("Well?", assign=Assign("li", deadline="1d", then="remind"))
        await ctx.parallel(ask, ctx.call(node(naps)))

    clock, told = FakeClock(), []
    runner = runner_for(waits, clock=clock, notify=lambda notice: told.append(notice.event))
    await runner.run()
    for days in (365, -365, 1, 1):
        clock.advance(days=days)
        await runner.run_due()
    assert sorted(told) == ["opened", "reminded", "reminded", "reminded", "woke"]


async def test_where_several_must_agree_a_vote_needs_a_name_however_it_is_typed(runner_for, paying, paid):
    runner = runner_for(paying(Assign(["a", "b"], need="all")))
    first, second = (await runner.run(4)).requests
    for name in (None, " "):
        with pytest.raises(CallboardError, match="must have a name"):
            await runner.answer(first.id, True, by=name)
    await runner.answer(first.id, True, by="Li Min")
    with pytest.raises(CallboardError, match="already voted"):
        await runner.answer(second.id, True, by="Ｌｉ　ｍｉｎ")
    assert paid == []
