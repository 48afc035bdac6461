from __future__ import annotations  # hints are strings here, as in much real code

import asyncio
import functools
import sys
import threading
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from callboard import Agent, CallboardError, Context, Runner, Tool, tool
from callboard.models import Message, Reply, ToolCall
from callboard.testing import ScriptedModel, call
from tests.helpers import assert_paired, calls_then_reports, results_in


async def results_of(tools, *calls):
    """What the model is told after making these calls in one turn."""
    model = ScriptedModel([list(calls), "ok"])
    result = await Runner(Agent("a", model=model, tools=tools), store="memory").run("go")
    assert result.output == "ok", result.reason
    return results_in(model.prompts[-1])


class Address(BaseModel):
    city: str


def ship(
    to: Address,
    ctx: Context,
    on: date | None = None,
    speed: Literal["slow", "fast"] = "slow",
    boxes: Annotated[int, Field(ge=1)] = 1,
    schema: str = Field("v1", description="A name that Pydantic reserves."),
) -> dict:
    """Ship a parcel.

    Args:
        to: Where it goes.
    """
    return {"city": to.city, "on": on, "speed": speed, "schema": schema, "has_ctx": isinstance(ctx, Context)}


def test_the_schema_comes_from_hints_and_docstring():
    shipping = tool(ship)
    fields = shipping.parameters["properties"]
    assert (shipping.name, shipping.description) == ("ship", "Ship a parcel.")
    assert (list(fields), shipping.parameters["required"]) == (
        ["to", "on", "speed", "boxes", "schema"],
        ["to"],
    )
    assert fields["to"]["description"] == "Where it goes."
    assert (fields["speed"]["enum"], fields["boxes"]["minimum"]) == (["slow", "fast"], 1)


async def test_arguments_arrive_as_their_types_and_chinese_stays_readable():
    assert await results_of([ship], call("ship", to={"city": "杭州"}, on="2030-01-02")) == [
        '{"city":"杭州","on":"2030-01-02","speed":"slow","schema":"v1","has_ctx":true}'
    ]


class Shop:
    def price(self, product: str) -> int:
        return 3

    async def __call__(self, product: str) -> int:
        return 4


async def test_methods_partials_and_callable_objects_are_tools():
    def scaled(product: str, factor: int) -> int:
        return factor

    tools = [Shop().price, Shop(), functools.partial(scaled, factor=5)]
    calls = [call(name, product="x") for name in ("price", "Shop", "scaled")]
    assert await results_of(tools, *calls) == ["3", "4", "5"]
    assert list(tool(tools[2]).parameters["properties"]) == ["product"]


async def test_every_kind_of_bad_call_goes_back_to_the_model():
    def broken():
        raise KeyError("sku")

    def leaves():
        sys.exit(1)

    def opaque():
        return threading.Lock()

    told = await results_of(
        [ship, broken, leaves, opaque],
        call("../nothing"),
        call("ship", to={}, boxes=0, colour="red"),
        ToolCall("ship", malformed='{"to": {'),
        call("broken"),
        call("leaves"),
        call("opaque"),
    )
    assert "no tool named '../nothing'. Your tools are: ship, broken" in told[0]
    assert all(words in told[1] for words in ("to.city: Field required", "boxes:", "colour:"))
    assert "not a valid JSON object" in told[2] and '{"to": {' in told[2]
    assert told[3] == "Error: KeyError: 'sku'"
    assert "SystemExit" in told[4] and told[5].startswith("opaque succeeded.")


async def test_a_call_that_was_cut_off_never_runs(runner_for):
    ran = []
    cut = Reply(Message("assistant", calls=(call("pay", value=1),)), truncated=True)
    model = ScriptedModel([cut] * 3)
    result = await runner_for(
        Agent("a", model=model, tools=[tool(lambda value: ran.append(value), name="pay")])
    ).run("go")
    assert "output token limit" in results_in(model.prompts[1])[0]
    assert (result.status, ran) == ("failed", []) and "output token limit" in result.reason
    assert_paired(model.prompts[-1])


async def test_sync_tools_of_one_turn_all_run_at_once_and_off_the_loop():
    barrier = threading.Barrier(41, timeout=20)

    def meet() -> bool:
        barrier.wait()
        return True

    async def on_the_loop() -> bool:
        while barrier.n_waiting < 40:
            await asyncio.sleep(0.01)
        return meet()

    assert await results_of([meet, on_the_loop], *[call("meet")] * 40, call("on_the_loop")) == ["true"] * 41


async def test_a_timeout_is_reported_with_its_doubt():
    release = threading.Event()

    async def hang():
        await asyncio.Event().wait()

    tools = [
        tool(hang, timeout=0.05, repeatable=True),
        tool(lambda: release.wait(20), name="block", timeout=0.05),
    ]
    told = await results_of(tools, call("hang"), call("block"))
    release.set()
    assert told[0].endswith("hang timed out after 0.05 s.")
    assert "may still have taken effect" in told[1]


async def test_a_tool_from_a_schema_gets_validated_keywords():
    schema = {"type": "object", "properties": {"order-id": {"type": "integer"}}, "required": ["order-id"]}
    lookup = Tool.from_schema("lookup", schema, lambda **arguments: arguments, description="Look up.")
    told = await results_of([lookup], call("lookup", **{"order-id": 7}), call("lookup", **{"order-id": "x"}))
    assert (lookup.parameters, lookup.description, told[0]) == (schema, "Look up.", '{"order-id":7}')
    assert "order-id: 'x' is not of type 'integer'" in told[1]


class Connection: ...


def needs_connection(connection: Connection): ...
def has_unknown_type(value: Missing): ...  # noqa: F821


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Agent("a", tools=[needs_connection]), "through ctx.deps"),
        (lambda: tool(has_unknown_type), "type of 'value' in has_unknown_type"),
        (lambda: tool(Shop.price), "Pass it bound"),
        (lambda: tool(ship, timeout=0), "positive number"),
        (lambda: tool(ship, approval=lambda to, amount: True), "takes 'amount'"),
        (lambda: tool("ship"), "Expected a function"),
        (lambda: Tool.from_schema("t", {"type": "string"}, print), "must describe an object"),
        (
            lambda: Tool.from_schema("t", {"properties": {"a": {"type": "text"}}}, print),
            "not valid JSON Schema",
        ),
    ],
)
def test_a_faulty_tool_is_refused_when_built(build, words):
    with pytest.raises(CallboardError, match=words):
        build()


def test_a_decorated_function_can_still_be_called():
    assert tool(repeatable=True)(abs)(-2) == 2


async def test_nested_arguments_as_json_text_and_null_for_a_default_are_read_as_meant(runner_for):
    def order(items: list[str], note: str, count: int = 2, gift: bool | None = True) -> str:
        return f"{items} {note} {count} {gift}"

    asks = call("order", items='["茶"]', note="[1]", count=None, gift=None)
    runner = runner_for(Agent("a", tools=[order]), model=ScriptedModel(calls_then_reports(asks)))
    assert (await runner.run("Go")).output == "['茶'] [1] 2 None"
