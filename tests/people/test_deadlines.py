import asyncio

import pytest

from callboard import Agent, CallboardError, Rejected, node, tool
from callboard.people import Assign, Default
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import calls_then_reports, eventually


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def paid():
    return []


@pytest.fixture
def notices():
    return []


@pytest.fixture
def desk(runner_for, clock, paid, notices):
    def make(approval):
        @tool(approval=approval)
        def pay(amount: int) -> str:
            paid.append(amount)
            return "paid"

        agent = Agent("desk", model=ScriptedModel(calls_then_reports(call("pay", amount=9))), tools=[pay])
        return runner_for(agent, clock=clock, notify=notices.append)

    return make


async def test_silence_rejects(desk, clock, paid):
    rule = Assign("财务", deadline="4h")
    (request,) = (await desk(rule).run("go")).requests
    assert (request.assignee, request.deadline) == ("财务", clock() + 4 * 3600)
    clock.advance(hours=3.9)
    assert await desk(rule).run_due() == []
    clock.advance(hours=0.1)
    (result,) = await desk(rule).run_due()
    assert "Nobody approved" in result.output and paid == []


async def test_a_late_answer_is_refused_even_if_nothing_served_the_store(desk, clock, paid):
    runner = desk(Assign(deadline=60))
    (request,) = (await runner.run("go")).requests
    clock.advance(61)
    with pytest.raises(CallboardError, match="deadline"):
        await runner.answer(request.id, True)
    assert ((await runner.get(request.run_id)).status, paid) == ("done", [])


async def test_silence_approves_only_if_the_author_says_so(desk, clock, paid):
    runner = desk(Assign(deadline="1h", then=Default(True)))
    await runner.run("go")
    clock.advance(hours=1)
    assert ([result.output for result in await runner.run_due()], paid) == (["paid"], [9])


async def test_a_default_that_does_not_fit_is_refused_before_anyone_is_asked(desk, paid):
    result = await desk(Assign(deadline="1h", then=Default("yes"))).run("go")
    assert "default does not fit" in result.output and paid == []


async def test_a_reminder_repeats_and_comes_once_after_downtime(desk, clock, notices, paid):
    runner = desk(Assign("lead", deadline="24h", then="remind"))
    (request,) = (await runner.run("go")).requests
    for days in (1, 10):
        clock.advance(days=days)
        assert len(await runner.run_due()) == 1 and await runner.run_due() == []
    assert [notice.event for notice in notices] == ["opened", "reminded", "reminded"]
    assert len({notice.id for notice in notices}) == 3
    clock.advance(days=5)
    assert ((await runner.answer(request.id, True)).output, paid) == ("paid", [9])


async def test_escalation_keeps_the_request_and_the_terms_that_it_began_with(desk, clock, notices, paid):
    chain = Assign("lead", deadline="1h", then=Assign("cfo", deadline="2h"))
    (first,) = (await desk(lambda amount: chain if amount > 5 else False).run("go")).requests
    clock.advance(days=3)
    ((second,),) = [result.requests for result in await desk(False).run_due()]
    assert (second.id, second.assignee, second.deadline) == (first.id, "cfo", clock() + 7200)
    assert [(n.event, n.request.assignee) for n in notices] == [("opened", "lead"), ("escalated", "cfo")]
    clock.advance(hours=2)
    assert ([result.status for result in await desk(False).run_due()], paid) == (["done"], [])


async def test_each_form_at_its_deadline(runner_for, clock):
    hour = Assign(deadline="1h")

    @node
    async def forms(ctx):
        outcomes = await ctx.parallel(
            ctx.approve("a", assign=hour),
            ctx.ask("b", bool, assign=hour),
            ctx.ask("c", assign=Assign(deadline="1h", then=Default("默认"))),
            ctx.ask("d", assign=hour),
            ctx.correct("e", "draft", assign=hour),
            ctx.break_tie("f", [1, 2], assign=hour),
            on_error="collect",
        )
        assert outcomes[0].expired
        return [bool(outcomes[0]), *outcomes[1:3], *(isinstance(one, Rejected) for one in outcomes[3:])]

    await runner_for(forms, clock=clock).run()
    clock.advance(hours=1)
    (result,) = await runner_for(forms, clock=clock).run_due()
    assert result.output == [False, False, "默认", True, True, True]


async def test_a_message_after_the_deadline_does_not_answer_the_question(runner_for, clock):
    @node
    async def form(ctx, text: str):
        return await ctx.ask("Name?", for_user=True, assign=Assign(deadline=60, then=Default("nobody")))

    runner = runner_for(form, clock=clock)
    first = await runner.run("hi", session="s")
    clock.advance(61)
    assert (await runner.run("late", session="s")).run_id != first.run_id
    assert (await runner.get(first.run_id)).output == "nobody"


async def test_a_deadline_and_a_notice_reach_a_run_whose_other_branch_still_works(runner_for, clock, notices):
    release = asyncio.Event()

    async def slow():
        await release.wait()

    @node
    async def both(ctx):
        return await ctx.parallel(ctx.ask("ok?", bool, assign=Assign(deadline=60)), ctx.call(slow))

    runner = runner_for(both, clock=clock, notify=notices.append)
    running = asyncio.create_task(runner.run())
    await eventually(lambda: notices)
    clock.advance(60)

    async def is_closed():
        return not await runner.inbox()

    await eventually(is_closed)
    release.set()
    assert (await running).output == [False, None]


async def test_an_answer_that_races_the_deadline_takes_effect_exactly_if_it_was_accepted(runner_for, clock):
    @node
    async def gate(ctx):
        return await ctx.ask("ok?", bool, assign=Assign(deadline=60))

    late = FakeClock()
    late.advance(60)
    person, worker = runner_for(gate, clock=clock), runner_for(gate, clock=late)

    async def answer(request, delay):
        await asyncio.sleep(delay)
        return await person.answer(request.id, True)

    for round in range(25):
        (request,) = (await person.run()).requests
        said, _ = await asyncio.gather(
            answer(request, round / 1000), worker.run_due(), return_exceptions=True
        )
        assert (await person.resume(request.run_id)).output is not isinstance(said, CallboardError)


@pytest.mark.parametrize(
    "options", [{"deadline": "soon"}, {"deadline": 0}, {"then": "remind"}, {"deadline": 1, "then": True}]
)
def test_faulty_terms_are_refused(options):
    with pytest.raises(CallboardError):
        Assign("lead", **options)
