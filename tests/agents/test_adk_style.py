"""Teams written for Google's ADK need only another import."""

import pytest
from pydantic import BaseModel

from callboard import Agent
from callboard.agents import agent as agent_module
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in


class OrderQuery(BaseModel):
    order_id: str


class OrderResult(BaseModel):
    order_id: str
    status: str
    logistics: str


def get_order_status(order_id: str) -> dict:
    """按订单号取回状态。"""
    return {"order_id": order_id, "status": "已发货", "logistics": "顺丰 SF1234567890"}


@pytest.fixture
def gemini(monkeypatch):
    """Makes the name "gemini-flash-latest" load a script."""

    def use(*script):
        model, load = ScriptedModel(script), agent_module.load_model
        assert load("gemini-flash-latest").name  # the real name loads too, with no key
        monkeypatch.setattr(
            agent_module, "load_model", lambda spec: model if spec == "gemini-flash-latest" else load(spec)
        )
        return model

    return use


async def test_an_adk_style_travel_team(runner_for, gemini):
    def get_weather(city: str) -> str:
        """The weather now."""
        return f"{city}: light rain"

    def search_flights(origin: str, destination: str) -> str:
        """Flights between two cities."""
        return f"{origin} to {destination} at noon"

    model = gemini(
        call("weather_checker", request="Lhasa"), call("get_weather", city="Lhasa"), "Light rain.",
        call("flight_booker", request="To Lhasa"), "From where?",
        call("search_flights", origin="Chengdu", destination="Lhasa"), call("finish_task", result="Noon"),
        "Take the noon flight, and an umbrella.",
    )  # fmt: skip
    weather = Agent(name="weather_checker", mode="single_turn", tools=[get_weather])
    flights = Agent(name="flight_booker", mode="task", tools=[search_flights])
    runner = runner_for(
        Agent(name="travel_planner", model="gemini-flash-latest", sub_agents=[weather, flights])
    )
    assert (await runner.run("Plan a trip to Lhasa", session="s")).output == "From where?"
    assert (await runner.run("Chengdu", session="s")).output == "Take the noon flight, and an umbrella."
    assert [spec.name for spec in model.prompts[0].tools] == ["weather_checker", "flight_booker"]


async def test_adk_style_agents_of_each_mode(runner_for):
    def calc_total_price(unit: float, count: int) -> float:
        return unit * count

    complaints = Agent(
        name="complaint_handler", mode="chat", instruction="听完顾客的不满，再决定是否交回前台。"
    )
    orders = Agent(
        name="order_query_agent",
        mode="task",
        input_schema=OrderQuery,
        output_schema=OrderResult,
        tools=[get_order_status],
    )
    prices = Agent(name="price_calculator", mode="single_turn", tools=[calc_total_price])
    found = get_order_status("A1")
    for agent, given, script, expected in [
        (complaints, "太慢了", ["很抱歉"], "很抱歉"),
        (
            orders,
            OrderQuery(order_id="A1"),
            [call("get_order_status", order_id="A1"), call("finish_task", **found)],
            OrderResult(**found),
        ),
        (
            prices,
            "3 at 2.5",
            [call("calc_total_price", unit=2.5, count=3), lambda p: results_in(p)[0]],
            "7.5",
        ),
    ]:
        assert (await runner_for(agent, model=ScriptedModel(script)).run(given)).output == expected


async def test_an_adk_style_support_desk(runner_for, gemini):
    def get_refund_policy(product_category: str) -> dict:
        """某一类商品能不能退。"""
        return {"window": "7 天"}

    def get_logistics(tracking_no: str) -> dict:
        """包裹走到了哪里。"""
        return {"current": "广州转运中心"}

    def repeat(prompt):
        return results_in(prompt)[0]

    found = get_order_status("ORD-20260901-001")
    model = gemini(
        call("order_agent", order_id=found["order_id"]), call("get_order_status", order_id=found["order_id"]),
        call("finish_task", **found), repeat,
        call("refund_agent", request="耳机"), call("get_refund_policy", product_category="electronics"),
        lambda prompt: call("finish_task", result=repeat(prompt)), repeat,
        call("logistics_agent", request="SF1234567890"), call("get_logistics", tracking_no="SF1234567890"),
        repeat, repeat,
    )  # fmt: skip
    team = [
        Agent(
            name="order_agent",
            mode="task",
            description="管订单状态",
            input_schema=OrderQuery,
            output_schema=OrderResult,
            tools=[get_order_status],
        ),
        Agent(name="refund_agent", mode="task", description="管退货规定", tools=[get_refund_policy]),
        Agent(name="logistics_agent", mode="single_turn", description="管包裹位置", tools=[get_logistics]),
    ]
    root_agent = Agent(
        name="yunxiao_cs",
        model="gemini-flash-latest",
        description="前台",
        instruction="把问题交给对口的同事。",
        sub_agents=team,
    )
    for question, fact in [("我的单发了吗", "已发货"), ("耳机能退吗", "7 天"), ("包裹在哪", "广州转运中心")]:
        assert fact in (await runner_for(root_agent).run(question, session="s")).output
    offered = model.prompts[0].tools
    assert [(spec.description, spec.parameters["required"]) for spec in offered] == [
        ("管订单状态", ["order_id"]),
        ("管退货规定", ["request"]),
        ("管包裹位置", ["request"]),
    ]
