import asyncio
import dataclasses
import json

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Context, Runner, Workflow, node, tool
from callboard.evaluation import App, compare, evaluate
from callboard.journal.budget import Usage
from callboard.limits import Alert, Fallback
from callboard.memory import LongTerm
from callboard.models import Message, Reply
from callboard.patterns import route, vote
from callboard.testing import ScriptedModel, call
from tests.evaluation.apps import problems, shop, ticket
from tests.models.server import ModelServer, chat


def echo(text: str) -> str:
    return text


async def test_checks_on_text():
    checks = [
        {"expected": " ＨＥＬＬＯ  world"},
        {"expected": "hello"},
        {"contains": ["WORLD", "moon"], "not_contains": "hello"},
        {"matches": "^Hello", "not_matches": ["w.rld"]},
    ]
    report = await evaluate(echo, [{"input": "Hello world", **each} for each in checks])
    assert problems(report) == [
        [],
        ['expected "hello", got "Hello world"'],
        ['does not say "moon"', 'says "hello"'],
        ["matches /w.rld/"],
    ]
    assert report.pass_rate == 0.25
    report.check(0.25)
    with pytest.raises(AssertionError, match=r"(?s)threshold of 50%.*case 2: Hello world"):
        report.check(0.5)


async def test_checks_on_structure_also_take_the_text_of_a_cell():
    class Order(BaseModel):
        total: float
        paid: bool
        items: list[dict[str, str]]

    def read(count: int) -> Order:
        return Order(total=count * 0.1, paid=True, items=[{"sku": "007"}])

    checks = [
        {"fields": {"total": 0.3, "paid": "TRUE", "items.0.sku": "007"}},
        {"expected": '{"total": 0.3, "paid": true, "items": [{"sku": "007"}]}'},
        {"fields": '{"paid": 1, "items": {"0": {"sku": "7"}}, "colour": null}'},
    ]
    assert problems(await evaluate(read, [{"input": "3", **each} for each in checks])) == [
        [],
        [],
        ["paid is true, not 1", 'items.0.sku is "007", not "7"', "has no field colour"],
    ]


async def test_turns_answers_and_tools():
    paid = []
    cases = [
        {
            "turns": [
                {"input": "order", "status": "waiting", "agent": "orders"},
                {"input": 7, "agent": "orders"},
            ],
            "contains": "7 shipped",
        },
        {"input": "refund 500", "answers": "yes", "tools": "refund", "expected": "Paid 500."},
        {"input": "refund 600", "not_tools": "refund", "status": "waiting"},
        {
            "turns": ["refund 700", {"answer": False, "reason": "Too much"}],
            "not_tools": "refund",
            "contains": "too much",
        },
        {"input": "refund 5", "answers": [True], "not_tools": ["refund"]},
        {"turns": ["hi", {"answer": True}], "tools": "refund"},
    ]
    assert problems(await evaluate(shop(paid), cases)) == [
        *([[]] * 4),
        ["called refund", "nobody was asked for the answer true"],
        ["turn 2: No request is open for the answer true."],
    ]
    assert sorted(paid) == [5, 500]


async def test_routing_makes_a_confusion_matrix():
    turns = [{"input": "投诉"}, {"input": "more", "agent": "complaints"}, {"input": "bye", "agent": "desk"}]
    cases = [{"input": text, "agent": "orders"} for text in ("order", "投诉", "投诉", "hi")] + [
        {"turns": turns}
    ]
    report = await evaluate(shop([]), cases)
    assert report.confusion == {
        "complaints": {"complaints": 1},
        "desk": {"desk": 1},
        "orders": {"orders": 1, "complaints": 2, "desk": 1},
    }
    assert "2 of 4 for orders went to complaints. Look at the descriptions of orders and complaints" in str(
        report
    )


async def test_the_branch_of_a_route_counts_and_its_chooser_does_not():
    chooser = Agent("chooser", model=ScriptedModel(lambda prompt: {"label": "bug"}))
    app = route(chooser, [tool(echo, name="bug"), tool(echo, name="billing")])
    report = await evaluate(app, [{"input": "x", "agent": name} for name in ("bug", "billing")])
    assert report.confusion == {"billing": {"bug": 1}, "bug": {"bug": 1}}


async def test_a_procedure_takes_events_and_time():
    sent = []
    start, resolved = {"input": {"user": "安"}}, {"event": "resolved", "data": {"note": "ok"}}
    cases = [
        {
            "turns": [start, {"wait": "50h", "tools": "remind"}, resolved, {"wait": "71h"}],
            "state": "RESOLVED",
            "fields": {"note": "ok"},
        },
        {
            "turns": [start, resolved, {"wait": "72h"}],
            "state": "CLOSED",
            "tools": ["survey", "send_survey"],
            "fields": {"surveyed": False},
        },
        {"turns": [start], "state": "CLOSED"},
        {"turns": [start, {"event": "confirmed"}], "state": "CLOSED"},
    ]
    found = problems(await evaluate(ticket(sent), cases, replace={"survey": {"surveyed": False}}))
    assert found[:3] == [[], [], ["is in the state OPEN, not CLOSED"]]
    assert "not legal in state OPEN" in found[3][0]
    assert sent == ["reminder"] * 2
    with pytest.raises(CallboardError, match=r"(?s)case 1: .*Did you mean 'resolved'.*case 2: .*'CLOSED'"):
        await evaluate(
            ticket(sent),
            [{"turns": [start, {"event": "resolve"}], "state": "OPEN"}, {**start, "state": "closed"}],
        )


async def test_a_sleep_is_skipped():
    @node
    async def later(text: str, ctx: Context) -> str:
        await ctx.sleep(86400)
        return text

    (await evaluate(later, [{"input": "a", "expected": "a"}])).check()


async def test_an_error_fails_the_case_even_if_no_check_would():
    cases = [{"input": "break", "not_tools": "refund"}, {"input": "break", "status": "failed"}]
    report = await evaluate(shop([]), cases)
    assert problems(report) == [["The run failed: RuntimeError: the model broke"], []]
    assert report.pass_rate == 0.5


async def test_a_judge_applies_a_rubric_and_is_counted_apart():
    def judging(prompt):
        text = prompt.messages[-1].text
        assert "Is polite" in text
        return (
            RuntimeError("down")
            if "boom" in text
            else {"reason": "No please.", "meets_rubric": "please" in text}
        )

    cases = [{"input": text, "rubric": "Is polite"} for text in ("please", "now", "boom")]
    report = await evaluate(echo, cases, judge=ScriptedModel(judging))
    assert problems(report) == [[], ["the judge says: No please."], ["The judge failed: RuntimeError: down"]]
    assert (report.usage.model_calls, report.judge_usage.model_calls) == (0, 3)
    with pytest.raises(CallboardError, match="give --judge"):
        await evaluate(echo, cases)


async def test_own_scorers():
    async def is_short(output, case):
        return len(output) <= case["limit"]

    def is_careful(answer):
        assert answer != "b", "not b"
        return 1 / len(answer.strip("d")) > 0

    cases = [{"input": text, "limit": 1} for text in ("a", "aa", "b", "d")]
    found = problems(await evaluate(echo, cases, scorers=[is_short, is_careful]))
    assert found[:2] == [[], ["fails is_short"]]
    assert found[2][0].startswith("is_careful: not b")
    assert found[3] == ["The scorer is_careful raised ZeroDivisionError: division by zero"]
    forgetful = await evaluate(echo, cases[:1], scorers=[lambda output: None])
    assert problems(forgetful) == [["The scorer <lambda> gave None, not True or False."]]


async def test_a_replaced_tool_keeps_its_approval_and_wording_and_never_runs():
    paid = []
    case = {"input": "refund 500", "answers": [True], "tools": "refund"}
    (await evaluate(shop(paid), [case | {"expected": "Paid 1."}], replace={"refund": "1"})).check()
    doubled = {"refund": lambda amount: amount * 2}
    (await evaluate(shop(paid), [case | {"expected": "Paid 1000."}], replace=doubled)).check()
    assert paid == []


async def test_a_function_is_replaced_at_any_depth_and_no_alert_goes_out():
    done = []

    def pay(text: str) -> str:
        done.append(text)
        return "real"

    hidden = {"pay": pay}

    @node
    async def indirect(text: str, ctx: Context) -> str:
        return await ctx.call(hidden["pay"], text)

    broken = Agent("broken", model=ScriptedModel([]), on_failure=[Fallback(pay), Alert(done.append)])
    inner = Agent(
        "inner", model=ScriptedModel([call("pay", text="x"), lambda p: p.messages[-1].text]), tools=[pay]
    )
    case = [{"input": "x", "expected": "fake"}]
    for app in (broken, Workflow(name="flow", edges=[("START", echo, inner)])):
        (await evaluate(app, case, replace={"pay": "fake"})).check()
    with pytest.raises(CallboardError, match="give the function itself"):
        await evaluate(indirect, case, replace={"pay": "fake"})
    (await evaluate(indirect, case, replace={pay: "fake"})).check()
    assert done == []
    assert (await Runner(indirect, store="memory").run("x")).output == "real"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replace": {"refnud": 1}}, "no function or tool named 'refnud' to replace. Did you mean 'refund'"),
        ({"replace": {"orders": "x"}}, "orders is not a function"),
        ({"replace": {"refund": "lots"}}, "does not fit its return type"),
        ({"replace": {"refund": lambda total, currency: 1}}, "can only take"),
        ({"repeats": 0}, "1 or more as repeats"),
        ({"repeat": 2}, "no option 'repeat'"),
        ({"budget": Budget(cost=1)}, "price of scripted is unknown"),
        ({"live": ["refund"]}, "Only a replay"),
        ({"replay": True}, "no recording"),
    ],
)
async def test_mistakes_are_refused_before_any_call(options, message):
    app = shop([])
    with pytest.raises(CallboardError, match=message):
        await evaluate(app, [{"input": "refund 5", "expected": "x"}], **options)
    assert app.model.prompts == []


async def test_attempts_share_no_memory_and_setup_runs_before_each():
    memory, ready = LongTerm(), []

    async def count(text: str, ctx: Context) -> int:
        await memory.of(ctx).remember(ctx.run_id)
        ctx.state["n"] = ctx.state.get("n", 0) + ready.pop()
        return len(await memory.of(ctx).all()) + ctx.state["n"]

    cases = [{"input": "x", "user": "alice", "expected": 2}]
    report = await evaluate(count, cases, repeats=3, setup=lambda: ready.append(1))
    assert report.pass_hat == {1: 1, 2: 1, 3: 1}


async def test_concurrency_is_used_and_bounded():
    barrier, active, most = asyncio.Barrier(3), set(), []

    async def meet(text: str) -> str:
        active.add(text)
        most.append(len(active))
        await barrier.wait()
        active.remove(text)
        return text

    (await evaluate(meet, [{"input": f"t{n}", "expected": f"t{n}"} for n in range(9)], concurrency=3)).check()
    assert max(most) == 3


async def test_a_budget_is_never_passed_and_the_next_evaluation_goes_on(store):
    app = shop([])
    cases = [{"turns": ["a", f"b{n}"], "contains": "b"} for n in range(6)]
    first = await evaluate(app, cases, store=store, budget=Budget(model_calls=5))
    assert (len(app.model.prompts), len(first.attempts), first.pass_rate) == (5, 2, 1)
    assert first.unfinished == "The evaluation used its budget of 5 model calls."
    with pytest.raises(AssertionError, match="4 of 6 cases did not run"):
        first.check(0)
    (await evaluate(app, cases[::-1], store=store)).check()
    assert len(app.model.prompts) == 5 + 8
    await evaluate(app, cases, store=store)  # a finished one starts afresh
    assert len(app.model.prompts) == 5 + 8 + 12


async def test_results_from_before_an_edit_are_not_resumed(store):
    cases = [{"input": f"b{n}", "contains": "b"} for n in range(3)]
    await evaluate(shop([]), cases, store=store, budget=Budget(model_calls=2))
    await evaluate(edited := shop([], instruction="Other."), cases, store=store)
    await evaluate(same := shop([]), cases, store=store, fresh=True)
    assert len(edited.model.prompts) == len(same.model.prompts) == 3


async def test_no_worker_takes_over_a_run_of_an_evaluation(store, runner_for):
    app = shop([])
    (await evaluate(app, [{"input": "refund 500", "status": "waiting"}], store=store)).check()
    assert await runner_for(app).inbox() == []


async def test_cost_is_counted_and_unknown_is_never_zero():
    cases = [{"input": "q", "expected": "a"}] * 4
    with ModelServer(chat("a", usage=(1000, 500))) as server:
        priced = App(Agent("one"), name="priced", model=server.model(prices={"input": 1, "output": 2}))
        found = await compare(priced, dataclasses.replace(priced, name="other", model=server.model()), cases)
        limited = await evaluate(priced, cases, budget=Budget(cost=0.003))
    assert found.a.usage.cost == pytest.approx(0.008)
    assert found.b.usage.cost is found.to_json()["b"]["per_attempt"]["cost"] is None
    assert "unknown" in str(found)
    assert "Tokens a case (the cost is unknown)" in found.to_html()
    assert len(limited.attempts) == 2
    silent = await evaluate(Agent("one", model=ScriptedModel([Reply(Message("assistant", "a"))])), cases[:1])
    assert silent.usage == Usage(1, 0, None, None, cost=None)


async def test_comparing_a_call_with_a_vote():
    def guess(right):
        return Agent(
            "guess", model=ScriptedModel(lambda p: "yes" if int(p.messages[-1].text) < right else "no")
        )

    cases = [{"input": str(n), "expected": "yes"} for n in range(20)]
    found = await compare(guess(10), vote(guess(19), n=3), cases)
    assert (found.winner, found.difference, found.differing) == ("b", 0.45, list(range(10, 19)))
    assert found.verdict.startswith("vote_guess is better than guess, by 45 points (95% interval +")
    assert found.verdict.endswith("vote_guess takes 2.0 times the tokens of guess.")
    assert "Cases that both fail\ncase 20: 19" in str(found)
    assert json.loads(json.dumps(found.to_json()))["b"]["usage"]["model_calls"] == 40
    mirrored = await compare(guess(19), guess(10), cases)
    assert mirrored.verdict.startswith("guess (A) is better than guess (B), by 45 points")


async def test_the_page_keeps_text_as_text_and_loads_nothing():
    text = '<script>alert(1)</script><img src="x">退款'
    page = (
        await evaluate(App(echo, name=text), [{"input": text, "name": text, "contains": "<b>"}])
    ).to_html()
    assert "&lt;script&gt;" in page
    assert "退款" in page
    assert not any(part in page for part in ("<script", "<img", "<b>", "href=", "url("))
