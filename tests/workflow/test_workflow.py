import asyncio
import enum
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Context, Event, Join, Tool, Workflow, node, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports, eventually


class Ticket(BaseModel):
    text: str
    day: date = date(2030, 1, 1)


class Twin(BaseModel):
    text: str
    day: date = date(2030, 1, 1)


def named(name, function=None):
    return Tool(function or (lambda value: f"{value} {name}"), name=name)


@node
async def pause(value, ctx: Context):
    await ctx.ask("Go on?", bool)


async def test_a_chain_feeds_each_output_on_and_routes_by_event(runner_for):
    def clean(text):
        return text.strip()

    def classify(text):
        return Event(route="bug" if "崩溃" in text else "billing", output=text.upper())

    fix, invoice = named("fix"), named("invoice")
    flow = Workflow(
        name="flow", edges=[("START", clean, classify), (classify, {"bug": fix, "billing": invoice})]
    )
    runner = runner_for(flow)
    assert (await runner.run(" app 崩溃 ")).output == "APP 崩溃 fix"
    assert (await runner.run("pay")).output == "PAY invoice"


async def test_a_join_gives_a_dict_or_fills_parameters_by_name(runner_for):
    a, b = named("a"), named("b")
    both = Workflow(name="both", edges=[("START", (a, b), Join("ready"), named("c", lambda both: both))])
    assert (await runner_for(both).run("x")).output == {"a": "x a", "b": "x b"}
    spread = Workflow("spread", [("START", (a, b), Join("ready"), named("c", lambda a="", b="": f"{b}|{a}"))])
    assert (await runner_for(spread).run("x")).output == "x b|x a"


async def test_a_join_fires_once_after_unequal_branches_and_leaves_a_skipped_one_out(runner_for):
    fired = []
    short, first, second, never = map(named, ["short", "first", "second", "never"])
    choose = named("choose", lambda value: "no")
    edges = [
        ("START", (short, first, choose)),
        (first, second),
        (choose, {"yes": never, "no": named("aside")}),
        ((short, second, never), Join("all"), named("last", lambda got: fired.append(got))),
    ]
    assert (await runner_for(Workflow("flow", edges)).run("x")).status == "done"
    assert fired == [{"short": "x short", "second": "x first second"}]


async def test_a_fast_branch_does_not_wait_for_an_unrelated_slow_one(runner_for):
    reached = asyncio.Event()

    async def slow(value):
        await reached.wait()

    async def after_fast(value):
        reached.set()

    flow = Workflow("flow", [("START", slow), ("START", named("fast"), after_fast)])
    assert (await runner_for(flow).run("x")).output == {"slow": None, "after_fast": None}


async def test_an_answer_reaches_a_branch_while_its_sibling_still_runs(runner_for):
    reached = asyncio.Event()

    async def slow(value):
        await reached.wait()

    async def after_answer(value):
        reached.set()

    runner = runner_for(Workflow("flow", [("START", slow), ("START", pause, after_answer)]))
    await runner.start("x")
    (request,) = await eventually(runner.inbox)
    assert (await runner.answer(request.id, True)).status == "done"


async def test_a_mistyped_route_fails_the_run_and_names_the_known_ones(runner_for):
    pick = named("pick", lambda text: Event(route=text))
    routes = {"bug": named("fix"), "billing": named("invoice")}
    result = await runner_for(Workflow("flow", [("START", pick, routes)])).run("bgu")
    assert result.status == "failed"
    assert "'bgu'" in result.reason and "'bug', 'billing'" in result.reason and "mean 'bug'" in result.reason
    with_default = Workflow("other", [("START", pick, routes | {"DEFAULT": named("rest")})])
    assert (await runner_for(with_default).run("bgu")).output == "bgu rest"


async def test_a_bare_label_routes_and_passes_the_input_on(runner_for):
    class Size(enum.Enum):
        BIG = "大"
        SMALL = "小"

    def size(text: str) -> Size:
        return Size.BIG if len(text) > 3 else Size.SMALL

    sorter = Agent("sorter", model=ScriptedModel(lambda prompt: "Bug.\n"))
    edges = [("START", size, {Size.BIG: sorter, "小": "END"}), (sorter, {"bug": named("fix")})]
    runner = runner_for(Workflow("flow", edges))
    assert (await runner.run("long text")).output == "long text fix"
    assert (await runner.run("ab")).output == "ab"


async def test_several_routes_run_side_by_side_and_a_merge_runs_for_each_in_edge_order(runner_for):
    seen = []

    async def slow(value):
        await asyncio.sleep(0.05)
        return "slow"

    pick = named("pick", lambda value: Event(route=["b", "a"]))
    edges = [("START", pick, {"a": slow, "b": named("fast"), "c": named("no")}, named("log", seen.append))]
    await runner_for(Workflow("flow", edges)).run("x")
    assert seen == ["slow", "x fast"]


async def test_leaving_an_inner_loop_leaves_the_outer_one_going(runner_for):
    outer, inner = named("outer", lambda text: text + "["), named("inner", lambda text: text + "i")
    more = Workflow.step(named("more", lambda text: not text.endswith("ii")), max_visits=9)
    again = named("again", lambda text: Event(route=text.count("[") < 3, output=text + "]"))
    edges = [("START", outer, inner, more, {True: inner, False: again}), (again, {True: outer, False: "END"})]
    assert (await runner_for(Workflow("flow", edges)).run("")).output == "[ii][ii][ii]"


async def test_a_join_after_a_loop_waits_for_its_last_lap(runner_for):
    def grow(n: int) -> Event[Literal["more", "enough"], int]:
        return Event(route="more" if n < 3 else "enough", output=n + 1)

    ready, logged = Join("ready"), []
    edges = [
        ("START", Workflow.step(grow, max_visits=9), {"more": grow, "enough": ready}),
        (grow, named("log", lambda n: logged.append(n))),
        ("START", named("other"), ready, "END"),
    ]
    assert (await runner_for(Workflow("flow", edges)).run(0)).output == {"grow": 4, "other": "0 other"}
    assert logged == [1, 2, 3, 4]


async def test_a_loop_stops_at_its_bound_and_goes_on_once_that_is_raised(runner_for):
    calls = []

    def grow(n):
        calls.append(n)
        return Event(route=n < 4, output=n + 1)

    def flow(**options):
        return Workflow("flow", [("START", Workflow.step(grow, **options), {True: grow, False: "END"})])

    result = await runner_for(flow(max_visits=2)).run(0)
    assert (result.status, result.output) == ("stopped", 2) and "limit of 2 visits" in result.reason
    assert (await runner_for(flow(max_visits=9)).resume(result.run_id)).output == 5
    assert calls == [0, 1, 2, 3, 4]
    settle = named("settle", lambda failure: f"{failure.input}: {failure.error}")
    result = await runner_for(flow(max_visits=2, on_error=settle)).run(0)
    assert result.output == "2: grow reached its limit of 2 visits."


async def test_steps_read_the_input_and_their_own_past_but_no_sibling(runner_for):
    def read(value, ctx: Context):
        return [ctx.input, dict(ctx.outputs), ctx.outputs.get("beside")]

    model = ScriptedModel(["ok"])
    agent = Agent("agent", model=model, instruction=lambda ctx: f"{ctx.input}; {ctx.outputs['first']}")
    edges = [("START", named("beside")), ("START", named("first"), agent, read, "END")]
    result = await runner_for(Workflow("flow", edges)).run("x")
    assert result.output == ["x", {"first": "x first", "agent": "ok"}, None]
    assert model.prompts[0].system == "x; x first"
    assert "only inside a Workflow" in (await runner_for(read).run("x")).reason


async def test_a_step_that_changes_its_input_changes_no_other_steps(runner_for):
    def spoil(items, ctx: Context):
        items.append("spoilt")
        ctx.input.append("spoilt")
        return Event()

    flow = Workflow("flow", [("START", spoil, named("read", lambda items, ctx: items + ctx.input))])
    assert (await runner_for(flow).run([1])).output == [1, 1]


async def test_typed_values_survive_events_joins_and_a_restart(runner_for):
    def open_ticket(ticket: Ticket):
        return Event(route="go", output=Ticket(text=ticket.text + "!", day=date(2031, 2, 3)))

    def copy(ticket: Ticket) -> Twin:
        return Twin(**dict(ticket))

    def keep(ticket):
        return [ticket]

    def pack(got):
        return got["copy"] if isinstance(got["keep"][0], Ticket) else None

    flow = Workflow("flow", [("START", open_ticket, {"go": (copy, keep, pause)}, Join("all"), pack)])
    waiting = await runner_for(flow).run(Ticket(text="退款"))
    result = await runner_for(flow).answer(waiting.requests[0].id, True)
    assert result.output == Twin(text="退款!", day=date(2031, 2, 3))


@pytest.mark.parametrize("output", [Ticket(text="a"), Twin(text="a"), {"text": "a"}, {"$type": "Twin"}, "a"])
async def test_endings_of_like_shape_keep_their_own_types(runner_for, output):
    def ticket(_) -> Ticket:
        return output

    def twin(_) -> Twin:
        return output

    def plain(_) -> dict | str:
        return output

    pick = named("pick", lambda _: type(output).__name__)
    flow = Workflow("flow", [("START", pick, {"Ticket": ticket, "Twin": twin, "DEFAULT": plain})])
    result = await runner_for(flow).run("x")
    assert result.output == output and type(result.output) is type(output)


async def test_a_task_agent_asks_its_question_and_nothing_runs_twice(runner_for):
    calls = []

    def script(prompt):
        return call("finish_task", text=prompt.messages[-1].text) if prompt.messages[1:] else "订单号？"

    def close(ticket: Ticket) -> str:
        return f"closed {ticket.text}"

    agent = Agent("orders", mode="task", model=ScriptedModel(script), output_schema=Ticket)
    flow = Workflow("flow", [("START", named("note", lambda text: calls.append(text) or text), agent, close)])
    asked = await runner_for(flow).run("hi", session="s")
    assert (asked.status, asked.output) == ("waiting", "订单号？")
    assert (await runner_for(flow).run("A1", session="s")).output == "closed A1"
    assert calls == ["hi"]


async def test_an_approval_holds_a_step_and_a_chat_message_does_not_answer_it(runner_for):
    paid = []
    flow = Workflow("flow", [("START", named("first"), tool(paid.append, name="pay", approval=True))])
    runner = runner_for(flow)
    waiting = await runner.run("x", session="s")
    await runner.run("yes", session="s")
    assert paid == []
    assert (await runner.answer(waiting.requests[0].id, True)).status == "done"
    assert paid == ["x first"]


@pytest.mark.parametrize("role", ["tools", "sub_agents"])
async def test_a_model_calls_a_workflow_with_its_first_steps_arguments(runner_for, role):
    def make(text: str, day: date) -> Ticket:
        return Ticket(text=text, day=day)

    flow = Workflow("file", [("START", make)], description="Files a ticket.")
    model = ScriptedModel(calls_then_reports(call("file", text="坏了", day="2031-01-02")))
    result = await runner_for(Agent("desk", model=model, **{role: [flow]})).run("hi")
    assert result.output == '{"text":"坏了","day":"2031-01-02"}'
    (spec,) = model.prompts[0].tools
    assert (spec.description, spec.parameters["required"]) == ("Files a ticket.", ["text", "day"])


async def test_a_budget_stops_a_workflow_and_resuming_finishes_it(runner_for):
    model = ScriptedModel(lambda prompt: prompt.messages[0].text + "!")
    flow = Workflow(
        "flow", [("START", Workflow.step(Agent("a", model=model), retries=2), Agent("b", model=model))]
    )
    runner = runner_for(flow, budget=Budget(model_calls=1))
    stopped = await runner.run("x")
    assert stopped.status == "stopped"
    assert (await runner.resume(stopped.run_id, budget=Budget(model_calls=2))).output == "x!!"


async def test_an_added_branch_strands_nothing_and_a_dropped_step_is_asked_about(runner_for):
    calls = []
    first = named("first", lambda value: calls.append(value))
    runner = runner_for(Workflow("flow", [("START", (first, pause))]))
    one, other = await runner.run("x"), await runner.run("y")
    added = runner_for(Workflow("flow", [("START", (named("new"), first, pause))]))
    assert (await added.answer(one.requests[0].id, True)).output["new"] == "x new"
    dropped = await runner_for(Workflow("flow", [("START", pause)])).answer(other.requests[0].id, True)
    assert dropped.requests[0].kind == "diverged" and calls == ["x", "y"]


async def test_a_wrong_input_is_refused_before_a_run_starts(runner_for):
    def first(ticket: Ticket):
        raise AssertionError

    with pytest.raises(CallboardError, match="Wrong input for flow: text: Field required"):
        await runner_for(Workflow("flow", [("START", first)])).run({})


async def test_a_long_chain_needs_no_recursion(runner_for):
    async def add(n: int) -> int:
        return n + 1

    flow = Workflow("flow", [("START", *(Workflow.step(add, name=f"add{n}") for n in range(1500)))])
    assert (await runner_for(flow, store="memory").run(0)).output == 1500
