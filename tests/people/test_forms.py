from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from callboard import Agent, CallboardError, Rejected, node, tool
from callboard.people import Decision, ask_user, request_human_approval
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports


class Line(BaseModel):
    item: str
    count: int


class Order(BaseModel):
    lines: list[Line]


ORDER = Order(lines=[Line(item="茶", count=1)])


def paying(paid, **options):
    def even(amount):
        if amount % 2:
            raise ValueError("must be even")
        return amount

    @tool(approval=True, **options)
    def pay(amount: Annotated[int, AfterValidator(even)]) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return Agent("desk", model=ScriptedModel(calls_then_reports(call("pay", amount=100))), tools=[pay])


async def test_an_edited_call_runs_as_edited_and_the_agent_is_told(runner_for):
    paid = []
    (request,) = (await runner_for(paying(paid)).run("go")).requests
    with pytest.raises(CallboardError, match=r"edit\.amount: 'ten' is not of type 'integer'"):
        await runner_for(paying(paid)).answer(request.id, {"edit": {"amount": "ten"}})
    (again,) = (await runner_for(paying(paid)).answer(request.id, {"edit": {"amount": 7}})).requests
    assert "must be even" in again.title and paid == []
    result = await runner_for(paying(paid)).answer(again.id, {"edit": {"amount": 40}})
    assert paid == [40] and '{"amount":40}' in result.output and result.output.endswith("paid 40")


async def test_an_edit_cannot_get_past_the_allow_rule(runner_for):
    paid = []
    runner = runner_for(paying(paid, allow=lambda amount: amount <= 100))
    result = await runner.answer((await runner.run("go")).requests[0].id, {"edit": {"amount": 5000}})
    assert "not permitted" in result.output and paid == []


async def test_a_delegation_can_be_edited(runner_for):
    echo = ScriptedModel(lambda prompt: prompt.messages[0].text)
    child = Agent("child", model=echo, mode="single_turn", approval=True)
    model = ScriptedModel(calls_then_reports(call("child", request="all")))
    runner = runner_for(Agent("desk", model=model, sub_agents=[child]))
    (request,) = (await runner.run("go")).requests
    assert request.payload == {"tool": "child", "arguments": {"request": "all"}}
    assert (await runner.answer(request.id, {"edit": {"request": "一半"}})).output.endswith("\n一半")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (True, Decision(True, ORDER, False, "lead", "why")),
        (False, Decision(False, ORDER, False, "lead", "why")),
        ({"edit": {"lines": []}}, Decision(True, Order(lines=[]), True, "lead", "why")),
    ],
)
async def test_a_proposal_is_approved_edited_or_rejected(runner_for, answer, expected):
    @node
    async def buy(ctx) -> Decision[Order]:
        return await ctx.approve("Buy?", ORDER)

    (request,) = (await runner_for(buy).run()).requests
    with pytest.raises(CallboardError, match=r"edit\.lines\.0"):
        await runner_for(buy).answer(request.id, {"edit": {"lines": [{"item": "x"}]}})
    result = await runner_for(buy).answer(request.id, answer, by="lead", reason="why")
    assert result.output == expected and bool(result.output) == expected.approved


@pytest.mark.parametrize(
    ("answer", "output"), [(True, "草稿"), ("定稿", "定稿"), ({"edit": "定稿"}, "定稿"), (False, "dropped")]
)
async def test_a_draft_is_corrected(runner_for, answer, output):
    @node
    async def write(ctx):
        try:
            return await ctx.correct("Check", "草稿")
        except Rejected:
            return "dropped"

    (request,) = (await runner_for(write).run()).requests
    assert (request.kind, request.payload) == ("correction", {"draft": "草稿"})
    assert (await runner_for(write).answer(request.id, answer)).output == output


async def test_all_forms_wait_side_by_side_and_refuse_what_does_not_fit(runner_for):
    @node
    async def everything(ctx):
        size, order, text, decision = await ctx.parallel(
            ctx.ask("Size?", choices=["S", "L"]),
            ctx.break_tie("Which?", [Order(lines=[]), ORDER]),
            ctx.correct("Check", "a"),
            ctx.approve("Go?"),
        )
        return [size, order.lines[0].item, text, decision.approved]

    requests = (await runner_for(everything).run()).requests
    assert [request.kind for request in requests] == ["question", "tie_break", "correction", "approval"]
    for request, wrong, right in zip(requests, ["M", 2, 5, {"edit": 1}], ["L", 1, "b", True], strict=True):
        with pytest.raises(CallboardError, match="still open"):
            await runner_for(everything).answer(request.id, wrong)
        result = await runner_for(everything).answer(request.id, right)
    assert result.output == ["L", "茶", "b", True]


async def test_an_agent_asks_the_user_of_its_own_accord(runner_for):
    model = ScriptedModel(
        calls_then_reports(call("ask_user", question="哪个城市？", choices=["杭州", "苏州"]))
    )
    agent = Agent("desk", model=model, tools=[ask_user])
    assert (await runner_for(agent).run("go", session="s")).output == "哪个城市？\n1. 杭州\n2. 苏州"
    assert (await runner_for(agent).run("2", session="s")).output == "苏州"


async def test_an_agent_asks_for_approval_of_its_own_accord_and_later_calls_wait(runner_for):
    wiped = []
    calls = call("request_human_approval", action="Wipe the disk"), call("wipe")
    wipe = tool(lambda: wiped.append(1), name="wipe")
    agent = Agent(
        "desk", model=ScriptedModel(calls_then_reports(*calls)), tools=[request_human_approval, wipe]
    )
    (request,) = (await runner_for(agent).run("go")).requests
    assert (request.title, request.for_user) == ("Approve this? Wipe the disk", False)
    result = await runner_for(agent).answer(request.id, False, reason="Not on a Friday")
    assert "Not on a Friday" in result.output and wiped == []
