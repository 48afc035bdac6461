"""Quoted arguments and reply templates."""

from typing import Annotated

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, Context, Quoted, Tool, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in


def get_order(order_id: Annotated[str, Quoted()]) -> dict:
    return {"parcel": "SF1", "status": "已发货"}


@pytest.mark.parametrize(
    ("said", "value", "allowed"),
    [
        ("Where is ORD-12?", "ORD-12", True),
        ("订单ord-12到哪了", "ORD-12", True),
        ("订单ＯＲＤ－１２。", "ORD-12", True),
        ("寄到杭州市", "杭州", True),
        ("refund 59.90 please", 59.9, True),
        ("refund 100.", 100.0, True),
        ("both A1 and B2", ["A1", "B2"], True),
        ("anything", None, True),
        ("I am O’Neil", "O'Neil", True),
        ("I am O’Neil", "O’Neil", True),
        ("Where is ORD\u201112?", "ORD-12", True),
        ("Call \u202d138\u200b0013\u202c", "1380013", True),
        ("Where is ORD-12?", "ORD-\u200b12", False),
        ("Where is ORD-123?", "ORD-12", False),
        ("Where is ORD-12-001?", "001", False),
        ("refund 100.50", 100, False),
        ("only A1", ["A1", "B2"], False),
        ("Where is my order?", "ORD-12", False),
        ("Where is my order?", "", False),
    ],
)
async def test_a_quoted_value_must_have_been_said(runner_for, said, value, allowed):
    def use(value: Annotated[str | float | list[str] | None, Quoted]) -> str:
        return "ran"

    model = ScriptedModel([call("use", value=value), "ok"])
    await runner_for(Agent("a", model=model, tools=[use])).run(said)
    (told,) = results_in(model.prompts[1])
    assert told == "ran" if allowed else "ask the user" in told


async def test_a_tools_result_can_be_quoted_but_an_error_or_the_models_own_words_cannot(runner_for):
    track = Tool.from_schema(
        "track", {"properties": {"number": {}}}, lambda number: "moving", quoted=["number"]
    )
    script = [
        "Is it SF9?",
        *[call("track", number="SF9")] * 2,
        call("get_order", order_id="A1"),
        call("track", number="SF1"),
        "ok",
    ]
    model = ScriptedModel(script)
    runner = runner_for(Agent("a", model=model, tools=[get_order, track]))
    await runner.run("About A1", session="s")
    await runner.run("Just track it", session="s")
    assert [m.is_error for m in model.prompts[-1].messages if m.role == "tool"] == [True, True, False, False]


async def test_a_number_invented_by_the_coordinator_is_asked_for_without_a_model_call(runner_for):
    def question(ctx: Context):
        return "订单号是多少？" if not ctx.user_messages[-1].isascii() else "Which order?"

    @tool(reply="{order_id}：{status}")
    def find(order_id: Annotated[str, Quoted(ask=question)]) -> dict:
        return {"status": "已发货"}

    model = ScriptedModel(
        [call("orders", request="Look up A9"), call("find", order_id="A9"), call("find", order_id="A1")]
    )
    desk = Agent("desk", model=model, sub_agents=[Agent("orders", mode="task", tools=[find])])
    asked = await runner_for(desk).run("我的订单呢", session="s")
    assert (asked.status, asked.output) == ("waiting", "订单号是多少？")
    events = [event async for event in runner_for(desk).stream("A1", session="s")]
    assert (events[-1].result.output, events[-1].result.usage.model_calls) == ("A1：已发货", 3)
    assert [event.data["text"] for event in events if event.kind == "text"] == ["A1：已发货"]


class Query(BaseModel):
    order_id: Annotated[str, Quoted(ask="Which order?")]


async def test_a_field_of_a_specialists_input_can_be_quoted(runner_for):
    orders = Agent("orders", mode="task", input_schema=Query)
    desk = Agent("desk", model=ScriptedModel([call("orders", order_id="A9")]), sub_agents=[orders])
    assert (await runner_for(desk).run("My order?")).output == "Which order?"


async def test_templates_are_joined_and_remembered(runner_for):
    model = ScriptedModel([[call("get_order", order_id="A1"), call("get_order", order_id="{B2}")], "Bye."])
    runner = runner_for(Agent("a", model=model, tools=[tool(get_order, reply="{order_id} is {status}")]))
    assert (await runner.run("A1 and {B2}", session="s")).output == "A1 is 已发货\n\n{B2} is 已发货"
    await runner.run("Thanks", session="s")
    assert model.prompts[-1].messages[-2].text == "A1 is 已发货\n\n{B2} is 已发货"


@pytest.mark.parametrize("reply", [lambda result: None, "{no_such_field}"])
async def test_the_model_words_what_a_template_does_not(runner_for, reply):
    model = ScriptedModel([call("get_order", order_id="A1"), "It has shipped."])
    agent = Agent("a", model=model, tools=[tool(get_order, reply=reply)])
    assert (await runner_for(agent).run("A1")).output == "It has shipped."


class Status(BaseModel):
    status: str


async def test_a_specialist_can_word_the_final_reply_from_its_output(runner_for):
    orders = Agent(
        "orders", mode="task", output_schema=Status, reply=lambda result: f"It is {result.status}."
    )
    model = ScriptedModel([call("orders", request="A1"), call("finish_task", status="late")])
    assert (
        await runner_for(Agent("desk", model=model, sub_agents=[orders])).run("A1")
    ).output == "It is late."


async def test_a_template_does_not_break_an_agents_output_type(runner_for):
    fits = Agent(
        "a",
        model=ScriptedModel([call("get_order", order_id="A1")]),
        output_schema=Status,
        tools=[tool(get_order, reply="ok")],
    )
    assert (await runner_for(fits).run("A1")).output == Status(status="已发货")
    model = ScriptedModel([call("get_order", order_id="A1"), 3])
    misfits = Agent("b", model=model, output_schema=int, tools=fits.tools)
    assert (await runner_for(misfits).run("A1")).output == 3


@pytest.mark.parametrize("output_schema", [None, Status])
async def test_a_template_words_a_rejection_so_that_no_model_can_call_it_a_success(runner_for, output_schema):
    gated = tool(get_order, approval=True, rejected="{order_id} was declined.")
    orders = Agent("orders", mode="task", tools=[gated], output_schema=output_schema)
    model = ScriptedModel([call("orders", request="A1"), call("get_order", order_id="A1")])
    desk = Agent("desk", model=model, sub_agents=[orders])
    [request] = (await runner_for(desk).run("A1")).requests
    assert (await runner_for(desk).answer(request.id, False)).output == "A1 was declined."


def test_a_broken_template_or_question_is_refused_where_it_is_written():
    with pytest.raises(CallboardError, match="reply of get_order is not a valid format string"):
        Tool(get_order, reply="订单{status")
    with pytest.raises(CallboardError, match="takes the question"):
        Quoted(ask=True)
