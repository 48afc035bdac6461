import dataclasses
import re
from collections.abc import Sequence
from datetime import date
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, Event, Join, Tool, Workflow


class Order(BaseModel):
    id: str


class Rush(Order):
    pass


@dataclasses.dataclass
class Parcel:
    id: str


def typed(name, takes=Any, gives=Any):
    def function(value):
        return value

    function.__annotations__ = {"value": takes, "return": gives}
    return Tool(function, name=name)


a, b, c = typed("a"), typed("b"), typed("c")
pick = typed("pick", gives=Event[Literal["bug", "billing"]])


def pair(a: int, b: int):
    return a + b


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([(a, b)], 'No edge begins at "START"'),
        ([("START", a), (b, c)], "b is unreachable"),
        ([("START", pick, {"bug": a})], "the route 'billing', which leads nowhere"),
        ([("START", pick, {"bug": a, "biling": b, "DEFAULT": c})], "never chooses the route 'biling'"),
        ([("START", pick, a)], "the route 'bug', which leads nowhere"),
        ([("START", typed("yes", gives=bool), {True: a})], "the route False"),
        ([("START", Agent("sort", output_schema=Literal["x", "y"]), {"x": a})], "the route 'y'"),
        ([("START", typed("order", gives=Order), {"x": a})], "neither an Event nor a label"),
        ([("START", a), (Join("j"), b)], "The join j can never fire"),
        ([("START", a, Join("j"), Workflow.step(b, max_visits=2), Join("j"))], "it waits for b"),
        ([("START", a, b, {"again": a, "done": c})], "The loop through a, b has no bound"),
        ([("START", a, a)], "To run it at two places"),
        ([("START", Workflow.step(a, max_visits=2), b, c, {"in": b, "out": a})], "through b, c has no bound"),
        ([("START", Workflow.step(a, on_error=b)), (b, a)], "has no bound"),
        ([("START", Workflow.step(a, on_error=typed("d", str)))], "error route of a gives Failure"),
        ([("START", Agent("talk"), typed("d", Order))], "Give the agent before it an output_schema"),
        ([("START", typed("d", gives=Event[Literal["x"], int]), {"x": typed("e", Order)})], "d gives int"),
        (
            [("START", typed("d", gives=Order), typed("e", gives=bool), {True: typed("f", int)})],
            "gives Order",
        ),
        ([("START", (a, c), Join("j"), pair)], "j gives a, c, but pair takes (a, b)"),
        ([("START", a, Join("j"), pair)], "pair needs 'b'"),
        ([("START", (a, typed("b", gives=str)), Join("j"), pair)], "takes b as int, but gets str"),
        ([("START", (a, b), Join("j"), typed("d", str))], "j gives a dict of a, b, but d takes str"),
        ([("START", (a, b), Join)], "a Join needs a name"),
        ([("START", a, typed("a"))], "two different steps are named 'a'"),
        ([("START", Workflow.step(a, retries=1)), (Workflow.step(a, retries=2), b)], "options twice"),
        ([("START", a, "b")], "'b' is not a step"),
        ([("START", a, "START")], 'no edge can lead to "START"'),
        ([("START", "END", a)], 'nothing can follow "END"'),
        ([("START", {"x": a})], "START cannot choose a route"),
        (("START", a), "is not an edge"),
        ([], "must be a list"),
    ],
)
def test_a_faulty_workflow_is_refused_when_it_is_built(edges, message):
    with pytest.raises(CallboardError, match=re.escape(message)):
        Workflow("flow", edges)


@pytest.mark.parametrize(
    "options", [{"retries": -1}, {"timeout": 0}, {"backoff": "1s"}, {"max_visits": 0}, {"name": "a/b"}]
)
def test_a_faulty_option_is_refused(options):
    with pytest.raises(CallboardError):
        Workflow.step(a, **options)


@pytest.mark.parametrize(
    ("gives", "takes"),
    [
        (int, float),
        (Rush, Order),
        (Order, Rush),
        (dict, Order),
        (dict[str, str], Parcel),
        (Order | None, Order),
        (str, Literal["x"]),
        (str, date),
        (list[Rush], Sequence[Order]),
        (tuple[int, int], list[int]),
        (list, list[int]),
        (Order, object),
    ],
)
def test_types_that_may_fit_are_let_through(gives, takes):
    assert Workflow("flow", [("START", typed("a", gives=gives), typed("b", takes))]).name == "flow"


@pytest.mark.parametrize(
    ("gives", "takes"),
    [
        (str, int),
        (int, str),
        (None, str),
        (str, Order),
        (Order, Parcel),
        (Order, dict),
        (str, list[str]),
        (list[str], list[Order]),
        (dict[str, str], dict[str, Order]),
        (Literal["x"], Literal["y"]),
    ],
)
def test_types_that_cannot_fit_are_refused(gives, takes):
    with pytest.raises(CallboardError, match=r"a gives .+, but b takes"):
        Workflow("flow", [("START", typed("a", gives=gives), typed("b", takes))])
