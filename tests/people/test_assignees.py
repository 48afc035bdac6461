"""A call stays with the person whom its rule names, whatever becomes of its first request."""

from typing import Annotated

import pytest
from pydantic import AfterValidator

from callboard import Agent, Context, node, tool
from callboard.patterns import parallel
from callboard.people import Assign
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports


def even(amount: int) -> int:
    if amount % 2:
        raise ValueError("it must be even")
    return amount


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda amount: Assign("cfo" if amount > 1000 else "clerk", deadline="1h"))
    def pay(amount: Annotated[int, AfterValidator(even)]) -> str:
        paid.append(amount)
        return "Paid."

    return pay


@pytest.mark.parametrize("by_model", [False, True])
@pytest.mark.parametrize(
    ("second", "payments"), [(True, [5000]), (False, []), ({"edit": {"amount": 2000}}, [2000])]
)
async def test_an_edit_cannot_pass_the_person_who_must_approve_it(
    runner_for, pay, paid, by_model, second, payments
):
    agent = Agent("desk", model=ScriptedModel(calls_then_reports(call("pay", amount=4))), tools=[pay])
    runner = runner_for(agent if by_model else pay)
    (first,) = (await runner.run("Pay." if by_model else 4)).requests
    (request,) = (await runner.answer(first.id, {"edit": {"amount": 5000}})).requests
    assert (request.assignee, request.payload["arguments"], paid) == ("cfo", {"amount": 5000}, [])
    assert (await runner.resume(request.run_id)).requests == [request]
    assert (await runner.answer(request.id, second)).requests == []
    assert paid == payments


async def test_an_edit_within_a_persons_own_limit_is_enough(runner_for, pay, paid):
    runner = runner_for(pay)
    result = await runner.answer((await runner.run(4)).requests[0].id, {"edit": {"amount": 6}})
    assert (result.status, paid) == ("done", [6])


async def test_a_refused_edit_keeps_the_assignee_and_a_deadline(runner_for, pay):
    runner = runner_for(pay)
    (first,) = (await runner.run(2000)).requests
    (again,) = (await runner.answer(first.id, {"edit": {"amount": 2001}})).requests
    assert again.id != first.id
    assert (again.assignee, again.deadline is not None) == ("cfo", True)


async def test_changed_arguments_go_to_the_person_for_the_new_ones(runner_for, pay):
    amounts = [4]

    @node
    async def order(ctx: Context) -> str:
        return await ctx.call(pay, amounts[-1])

    runner = runner_for(order)
    result = await runner.run()
    amounts.append(5000)
    (diverged,) = (await runner.resume(result.run_id)).requests
    assert [r.assignee for r in (await runner.answer(diverged.id, "retry")).requests] == ["cfo"]


async def test_a_fork_keeps_the_assignee_of_a_request_that_was_open(runner_for, pay):
    def file() -> None: ...

    @node
    async def other(ctx: Context, amount: int) -> None:
        await ctx.ask("Where?")
        await ctx.call(file)

    runner = runner_for(parallel([pay, other], name="both"))
    result = await runner.run(5000)
    await runner.answer(next(r.id for r in result.requests if r.kind == "question"), "Here")
    forked = await runner.fork(result.run_id, "both/parallel/other/file")
    assert [r.assignee for r in forked.requests] == ["cfo"]
