"""What was decided on is what runs, and the trail says what did."""

from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator

from callboard import SOP, CallboardError, Context, node, tool

END = {"final": True}


def doing(action):
    return SOP("s", initial="A", states={"A": {"next": {"do": action, "to": "END"}}, "END": END})


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("factor", [1, 10])
async def test_a_decided_value_that_validation_changes_is_shown_again(runner_for, factor, is_later):
    paid = []

    def pay(
        amount: Annotated[Decimal, AfterValidator(lambda v: v * factor)],
        on: date,
        order: Annotated[str, AfterValidator(str.upper)],
    ):
        paid.append(amount)

    way = {"do": pay, "to": "END"}
    decide = {
        "title": "Pay?",
        "assignee": "li",
        "choices": {"approve": "B" if is_later else way, "reject": "END"},
    }
    states = {"A": {"decide": decide}, "END": END} | ({"B": {"next": way}} if is_later else {})
    runner = runner_for(SOP("s", initial="A", states=states))
    run = await runner.run({"amount": 18.99, "on": "2030-01-01", "order": "a1"})
    run = await runner.answer(run.requests[0].id, True)
    if factor != 1:
        [request] = run.requests
        assert (paid, request.assignee) == ([], "li")
        assert "amount=18.99" in request.title and "189.9" in request.title
        run = await runner.answer(request.id, True)
    assert (run.status, paid) == ("done", [Decimal("18.99") * factor])


async def test_a_refused_edit_is_not_listed_with_the_move(runner_for):
    def check(amount):
        if amount == 1200:
            raise ValueError("not this")
        return amount

    @tool(approval=True)
    def pay(amount: Annotated[int, AfterValidator(check)]): ...

    runner = runner_for(doing(pay))
    run = await runner.run({"amount": 5000})
    for amount in (1200, 900):
        run = await runner.answer(run.requests[0].id, {"edit": {"amount": amount}}, by="li")
    _, refused, edited, move = await runner.audit(run.run_id)
    assert (refused.rule, refused.error, edited.rule) == ("refused", "amount: not this", "edited")
    assert [edit["arguments"] for edit in move.values["edits"]] == [{"amount": 900}]


async def test_a_cancelled_move_and_a_fork_say_what_was_done(runner_for):
    def reserve(amount: int):
        return "held"

    @node
    async def act(ctx: Context, amount: int):
        await ctx.call(reserve, amount)
        await ctx.approve("Go on?")

    runner = runner_for(doing(act))
    run = await runner.run({"amount": 5})
    path = run.effects[0].path
    first = await runner.fork(run.run_id, path, output="supplied")
    second = await runner.fork(first.run_id, first.requests[0].path, answer=True)
    forks = [row.values for row in await runner.audit(second.run_id) if row.rule == "forked"]
    assert (forks[0], forks[1]["answer"]) == (
        {"run_id": run.run_id, "step": path, "output": "supplied"},
        True,
    )
    await runner.cancel(run.run_id)
    [made] = (await runner.audit(run.run_id))[1].values["made"]
    assert (made["tool"], made["arguments"], made["result"]) == ("reserve", {"amount": 5}, "held")


async def test_an_id_stands_for_one_event(runner_for):
    events = {"pay": {"fields": {"on": "date"}}, "stop": "END"}
    runner = runner_for(SOP("s", initial="A", states={"A": {"events": events}, "END": END}))
    case = (await runner.run({})).run_id
    for _ in range(2):
        await runner.send(case, "pay", {"on": "2030/1/2"}, id="1")
    for other in (("pay", {"on": "2030/1/3"}), ("stop",)):
        with pytest.raises(CallboardError, match="already used"):
            await runner.send(case, *other, id="1")
    assert [row.rule for row in await runner.audit(case)] == ["start", "event pay"]
