"""A value that has been validated is handed on as it is, wherever it goes next."""

import functools
import uuid
from collections import Counter, defaultdict
from datetime import date, datetime
from typing import Annotated, Generic, TypedDict, TypeVar

import numpy as np
import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, model_validator

from callboard import SOP, Agent, Budget, CallboardError, Context, Event, Runner, Workflow, node, tool
from callboard.guardrails import Guardrail, Rewrite, redact
from callboard.patterns import fan_out
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports

T = TypeVar("T")
Cents = Annotated[int, AfterValidator(lambda n: n * 100)]
WRITTEN = {"grandTotal": 7, "note": "From a@example.com"}


class Aliased(BaseModel):
    total: int = Field(validation_alias="grandTotal")
    note: str = ""


class Bill(Aliased):
    @model_validator(mode="after")
    def _in_cents(self):
        self.total *= 100
        return self


class Day(BaseModel, strict=True):
    day: date


class Page(TypedDict, Generic[T]):
    items: list[T]


class Days(Page[date]):
    pass


def bill() -> Bill:
    return Bill(**WRITTEN)


def total(bill: Bill) -> int:
    return bill.total


def cents(amount: Cents, ctx: Context) -> list:
    return [amount, ctx.input]


def last_day(page: Page[date], days: Days) -> date:
    return max(page["items"] + days["items"])


def day_of(given: Day) -> int:
    return given.day.day


def same_row(row) -> dict:
    return row


@pytest.mark.parametrize(
    ("root", "input", "expected"),
    [
        (total, bill(), 700),
        (Workflow("steps", edges=[("START", bill, total)]), None, 700),
        (Workflow("first", edges=[("START", total)]), WRITTEN, 700),
        (Workflow("bare", edges=[("START", cents)]), 7, [700, 700]),
        (fan_out(day_of), [{"day": "2030-01-02"}], [2]),
        (last_day, {"page": {"items": ["2030-01-02"]}, "days": {"items": ["2030-01-01"]}}, date(2030, 1, 2)),
        (same_row, {"at": pd.Timestamp("2030-01-02")}, {"at": datetime(2030, 1, 2)}),
    ],
    ids=range(7),
)
async def test_an_input_is_converted_once(runner_for, root, input, expected):
    assert (await runner_for(root, store="memory").run(input)).output == expected


async def test_a_generated_default_in_the_input_is_the_same_in_each_replay(runner_for):
    class Order(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    @node
    async def flow(ctx: Context, order: Order) -> str:
        return str((await ctx.approve("Ship?", order)).value.id)

    (request,) = (await runner_for(flow).run({})).requests
    assert (await runner_for(flow).answer(request.id, True)).output == request.payload["proposal"]["id"]


async def test_events_and_work_so_far_show_a_result_as_its_json(runner_for):
    @node
    async def flow(ctx: Context) -> None:
        await ctx.call(Agent("desk", tools=[tool(bill, reply="Done")], output_schema=Bill), "?")
        await ctx.parallel(ctx.call(bill))
        await ctx.call(Agent("late"), "?")

    runner = runner_for(flow, model=ScriptedModel([call("bill")]), budget=Budget(model_calls=1))
    events = [event async for event in runner.stream()]
    assert events[-1].result.output == [{"total": 700, "note": WRITTEN["note"]}]
    assert "exact" not in repr([event.data for event in events])


async def test_a_model_that_was_changed_is_still_checked(runner_for):
    class Order(BaseModel):
        amount: int

        @model_validator(mode="after")
        def _limit(self):
            assert self.amount < 10
            return self

    def pay(order: Order) -> None: ...

    (order := Order(amount=1)).amount = 99
    with pytest.raises(CallboardError, match="Wrong arguments"):
        await runner_for(pay, store="memory").run(order)


async def test_a_procedure_hands_a_model_from_action_to_action(runner_for):
    states = {
        "A": {"next": [{"do": "bill", "into": "bill", "to": "B"}]},
        "B": {"events": {"go": {"do": "total", "to": "C"}}},
        "C": {"final": True},
    }
    procedure = SOP(name="billing", initial="A", states=states, actions=[bill, total])
    run_id, runner = (await runner_for(procedure).run({})).run_id, runner_for(procedure)
    await runner.send(run_id, "go")
    assert (await runner.audit(run_id))[-1].result == 700


@pytest.mark.parametrize("by", ["tool", "agent"])
async def test_a_result_with_a_reply_becomes_the_answer_as_it_is(runner_for, by):
    inner = Agent("bill", output_schema=Bill, reply="Done", model=ScriptedModel([WRITTEN]))
    agent = Agent("desk", output_schema=Bill, tools=[tool(bill, reply="Done") if by == "tool" else inner])
    model = ScriptedModel([call("bill") if by == "tool" else call("bill", request="?")])
    assert (await runner_for(agent, model=model).run("?")).output == bill()


async def test_a_guardrail_rewrites_only_the_text(runner_for):
    agent = Agent("desk", output_schema=Bill, guardrails=[redact(on="output")])
    output = (await runner_for(agent, model=ScriptedModel([WRITTEN])).run("?")).output
    assert output.total == 700 and "example.com" not in output.note
    shout = Guardrail(lambda value: Rewrite(value | {"note": "!"}))
    assert (await runner_for(total, guardrails=[shout]).run(WRITTEN)).output == 700


@pytest.mark.parametrize("by", ["code", "model"])
async def test_an_undo_gets_what_the_call_had_and_gave(runner_for, by):
    undone = []

    def back(given: Bill, tip: Cents, result: Bill, day) -> None:
        undone.append((given, tip, result, day))

    @tool(undo=back)
    def pay(given: Bill, tip: Cents, day: date) -> Bill:
        return given

    arguments = {"given": WRITTEN, "tip": 1, "day": "2030-01-02"}
    agent = Agent("desk", tools=[pay], model=ScriptedModel([call("pay", **arguments), "Paid."]))

    @node
    async def flow(ctx: Context) -> None:
        await (ctx.call(pay, **arguments) if by == "code" else ctx.call(agent, "Pay"))
        await ctx.ask("Undo?", bool)
        await ctx.undo()

    await runner_for(flow).answer((await runner_for(flow).run()).requests[0].id, True)
    assert undone == [(bill(), 100, bill(), date(2030, 1, 2))]


@pytest.mark.parametrize(
    ("proposal", "answer", "expected"),
    [
        (bill(), True, bill()),
        (Aliased(**WRITTEN), {"edit": {"note": "x"}}, Aliased(grandTotal=7, note="x")),
        (Aliased(**WRITTEN), {"edit": Aliased(grandTotal=8)}, Aliased(grandTotal=8)),
        (np.float64(1.5), True, 1.5),
        (bill(), {"edit": {"note": "x"}}, "would make 70000 of 700"),
    ],
    ids=range(5),
)
async def test_a_proposal_is_approved_as_it_was_shown(runner_for, proposal, answer, expected):
    seen = []

    @node
    async def flow(ctx: Context) -> None:
        seen.append((await ctx.approve("Pay?", proposal)).value)

    result = await runner_for(flow).answer((await runner_for(flow).run()).requests[0].id, answer)
    assert expected in result.requests[0].title if isinstance(expected, str) else seen == [expected]


async def test_an_answer_that_would_be_converted_again_is_refused(runner_for):
    @node
    async def flow(ctx: Context) -> int:
        return (await ctx.ask("Which?", Bill)).total

    runner = runner_for(flow)
    (request,) = (await runner.run()).requests
    with pytest.raises(CallboardError, match="JSON that the Bill was made from"):
        await runner.answer(request.id, bill())
    assert (await runner.answer(request.id, WRITTEN)).output == 700


def test_a_result_that_holds_a_secret_is_refused_when_the_app_is_built():
    class Login(BaseModel):
        password: SecretStr

    def login() -> Login: ...

    states = {"A": {"next": [{"do": "login", "to": "B"}]}, "B": {"final": True}}
    for build in (
        lambda: Runner(login),
        lambda: Workflow("flow", edges=[("START", login, bill)]),
        lambda: SOP(name="case", initial="A", states=states, actions=[login]),
    ):
        with pytest.raises(CallboardError, match="results of login hold a secret"):
            build()


SALES = pd.DataFrame({"cups": [3, 4], "shop": ["a", "b"]})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (SALES.cups.value_counts().to_dict(), {3: 1, 4: 1}),
        (
            {"shops": SALES.shop.unique(), "columns": SALES.columns, "month": pd.Period("2030-01")},
            {"shops": ["a", "b"], "columns": ["cups", "shop"], "month": "2030-01"},
        ),
        ({"day": np.datetime64("2030-01-02")}, {"day": date(2030, 1, 2)}),
        (Counter("aa"), Counter(a=2)),
        (defaultdict(int, a=np.int64(1)), defaultdict(int, a=1)),
    ],
    ids=range(5),
)
async def test_what_counting_and_pandas_give_passes_from_step_to_step(runner_for, value, expected):
    def make() -> dict:
        return value

    @node
    async def flow(ctx: Context) -> dict:
        return await ctx.call(make)

    assert repr((await runner_for(flow, store="memory").run()).output) == repr(expected)


async def test_a_model_is_shown_a_series_or_a_frame_with_its_labels(runner_for):
    def sales() -> list:
        return [SALES.cups, SALES.set_index("shop").cups, SALES.set_index("shop").head(1)]

    agent = Agent("analyst", tools=[sales], model=ScriptedModel(calls_then_reports(call("sales"))))
    assert (await runner_for(agent).run("?")).output == '[[3,4],{"a":3,"b":4},[{"shop":"a","cups":3}]]'


async def test_a_numpy_bool_is_a_verdict_and_a_route(runner_for):
    flow = Workflow("flow", edges=[("START", lambda n: Event(route=np.int64(n) > 0), {True: bill})])
    result = await runner_for(flow, guardrails=[Guardrail(lambda value: np.True_)]).run(1)
    assert result.output == bill()


def test_decorators_and_partials_hide_no_types_and_show_nothing_that_is_fixed():
    class Counted:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, *args, **kwargs): ...

    def find(day: date, database: "Unimported") -> str: ...  # noqa: F821

    fixed = functools.partial(find, database=None)
    for wrapped in (Counted(fixed), functools.lru_cache(fixed), functools.partial(Counted(find), database=1)):
        assert tool(wrapped).name == "find"
        assert tool(wrapped).parameters["properties"] == {"day": {"format": "date", "type": "string"}}
    with pytest.raises(CallboardError, match="loses its options"):
        tool(functools.partial(tool(total, once=True)))
