"""Ordinary Python values work, or are refused before the work is done."""

import functools
from dataclasses import dataclass
from datetime import date, datetime
from enum import Enum
from typing import Annotated, NotRequired, TypedDict

import numpy as np
import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from callboard import Agent, CallboardError, Context, Runner, Workflow, node, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports


class Line(TypedDict):
    """A line of an order."""

    day: date
    parts: NotRequired[list["Line"]]


@dataclass
class Total:
    cups: int
    line: Line | None = None


class Size(Enum):
    BIG = "big"


class Booking(BaseModel, strict=True):
    day: date
    seats: tuple[int, int]
    size: Size


class Bill(BaseModel):
    total: int = Field(validation_alias="grandTotal")
    tip: int = Field(0, serialization_alias="gratuity")
    working: str = Field(exclude=True)
    tags: list[str]
    due: str
    size: Size = Size.BIG

    @field_validator("tags", mode="before")
    def _split(cls, text):
        return text.split(",")

    @field_validator("due")
    def _as_date(cls, text):
        return date.fromisoformat(text)

    @model_validator(mode="after")
    def _in_cents(self):
        self.total *= 100
        return self


WRITTEN = {"grandTotal": 7, "tip": 1, "working": "3+4", "tags": "a,b", "due": "2030-01-02"}
BILL, DAY, CUPS = Bill(**WRITTEN), date(2030, 1, 2), pd.Series([3, 4])


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (float, CUPS.mean(), 3.5),
        (dict, {np.str_("a"): [CUPS.any(), pd.NA, np.arange(2)]}, {"a": [True, None, [0, 1]]}),
        (dict[int, datetime], {CUPS.max(): pd.Timestamp("2030-01-02")}, {4: datetime(2030, 1, 2)}),
        (datetime, np.datetime64("2030-01-02T00:00:00.000000000"), datetime(2030, 1, 2)),
        (float, np.float64("nan"), float("nan")),
        (Total, Total(CUPS.sum(), {"day": DAY}), Total(7, {"day": DAY})),
        (list[Line], [{"day": DAY, "parts": [{"day": DAY}]}], None),
        (dict[str, Bill | None], {"a": BILL}, None),
        (Annotated[int, AfterValidator(lambda n: n * 2)], 4, None),
        (dict, {"$exact": 1, "json": 2}, None),
    ],
    ids=range(10),
)
async def test_a_result_comes_back_the_same_live_and_in_a_replay(runner_for, kind, value, expected):
    seen = []

    def make() -> kind:
        return value

    @node
    async def flow(ctx: Context) -> kind:
        seen.append(made := await ctx.call(make))
        await ctx.ask("Go on?", bool)
        return made

    waiting = await runner_for(flow).run()
    seen.append((await runner_for(flow).answer(waiting.requests[0].id, True)).output)
    assert list(map(repr, seen)) == [repr(expected or value)] * 3


async def test_numpy_scalars_reach_the_model_the_state_and_a_business_key(runner_for):
    def sold(ctx: Context) -> dict:
        ctx.state["cups"] = CUPS.sum()
        return {"cups": CUPS.sum()}

    agent = Agent("analyst", tools=[sold], model=ScriptedModel(calls_then_reports(call("sold"))))
    assert (await runner_for(agent).run("?")).output == '{"cups":7}'
    pay = tool(lambda order: order, name="pay", once=True)

    @node
    async def both(ctx: Context) -> list:
        return [await ctx.call(pay, order) for order in CUPS.to_numpy()]

    assert (await runner_for(both).run()).output == [3, 4]


@pytest.mark.parametrize("shape", ["alone", "task", "team", "workflow"])
async def test_a_typed_answer_is_converted_once(runner_for, shape):
    options = {"task": {"mode": "task"}, "team": {"sub_agents": [Agent("other", description="Other")]}}
    agent = Agent("adder", output_schema=Bill, **options.get(shape, {}))

    root = Workflow("flow", edges=[("START", agent)]) if shape == "workflow" else agent
    model = ScriptedModel([call("finish_task", **WRITTEN) if shape == "task" else WRITTEN])
    assert repr((await runner_for(root, model=model).run("3+4")).output) == repr(BILL)


async def test_an_excluded_field_stays_out_of_what_is_shown(runner_for):
    def bill() -> Bill:
        return BILL

    (effect,) = (await runner_for(bill).run()).effects
    assert effect.result["gratuity"] == 1 and "working" not in effect.result


async def test_an_answer_cannot_skip_validation_by_looking_stored(runner_for):
    class Note(BaseModel):
        size: int = 0

    @node
    async def asks(ctx: Context) -> int:
        return (await ctx.ask("?", Note)).size

    forged = {"$type": Note.__qualname__, "$value": {"size": 9}, "unset": [], "private": None}
    runner = runner_for(asks)
    assert (
        await runner.answer((await runner.run()).requests[0].id, {"$exact": forged, "json": 1})
    ).output == 0


async def test_strict_models_and_typed_dicts_are_parameters(runner_for):
    def book(booking: Booking, line: Line) -> str:
        return f"{booking.day:%d} {booking.seats} {booking.size.name} {line['day']:%d}"

    sent = {"booking": {"day": "2030-01-02", "seats": [1, 2], "size": "big"}, "line": {"day": "2030-01-03"}}
    agent = Agent("desk", tools=[book], model=ScriptedModel(calls_then_reports(call("book", **sent))))
    given = sent | {"booking": Booking(day=DAY, seats=(1, 2), size=Size.BIG)}
    for root, input in [(agent, "hi"), (book, sent), (book, given)]:
        assert (await runner_for(root).run(input)).output == "02 (1, 2) BIG 03"
    typed = Agent("typed", input_schema=Booking, output_schema=Line, model=ScriptedModel([sent["line"]]))
    assert (await runner_for(typed).run(given["booking"])).output == {"day": date(2030, 1, 3)}
    with pytest.raises(CallboardError, match="seats"):
        await runner_for(book).run(sent | {"booking": sent["booking"] | {"seats": ["1", "2"]}})


async def test_a_type_that_cannot_be_stored_is_refused_before_the_work(runner_for):
    made = []

    def table() -> pd.DataFrame:
        made.append(1)

    @node
    async def flow(ctx: Context) -> None:
        await ctx.call(table)

    with pytest.raises(CallboardError, match=r"results of table could not be stored.*DataFrame"):
        Runner(table)
    assert "so it is not run" in (await runner_for(flow).run()).reason and not made


def test_a_partial_keeps_its_own_name_and_description():
    def search(shelf: str, text: str, limit: int = 1) -> str:
        """Search a shelf."""

    faq = functools.partial(search, "faq")
    faq.__name__, faq.__doc__ = "search_faq", "Search the FAQ."
    wrapped = functools.update_wrapper(functools.partial(search, "manuals"), search)
    tools = Agent("desk", tools=[functools.partial(faq, limit=3), wrapped]).tools
    assert [(one.name, one.description, list(one.parameters["properties"])) for one in tools] == [
        ("search_faq", "Search the FAQ.", ["text"]),
        ("search", "Search a shelf.", ["text", "limit"]),
    ]
