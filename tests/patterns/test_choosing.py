import asyncio
from collections import Counter
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from callboard import Agent, CallboardError, Event, Runner, Tool, Workflow
from callboard.models import UnavailableError
from callboard.patterns import Failure, Voted, parallel, route, vote
from callboard.routing import ExampleRouter
from callboard.testing import ScriptedModel


class Fix(BaseModel):
    text: str


class Bill(BaseModel):
    text: str


def bug(text: str) -> Fix:
    """Something is broken."""
    return Fix(text=text)


def billing(text: str) -> Bill:
    return Bill(text=text)


def saying(*answers):
    """One voter for each answer. None fails."""

    def voter(answer):
        async def say(question):
            if answer is None:
                raise ValueError("no idea")
            return answer

        return say

    return [Tool(voter(answer), name=f"voter{number}") for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("said", "output"),
    [
        ("bug", Fix(text="x")),
        (("billing", 0.9), Bill(text="x")),
        ({"label": "billing"}, Bill(text="x")),
        (Event(route="bug", output="y"), Fix(text="y")),
        (None, "X"),
        ("other", "X"),
    ],
)
async def test_a_rule_routes_and_each_branch_keeps_its_type(runner_for, said, output):
    result = await runner_for(
        route(lambda text: said, [bug, billing], fallback=lambda text: text.upper())
    ).run("x")
    assert result.output == output and type(result.output) is type(output)


@pytest.mark.parametrize(
    ("said", "message"), [("bgu", "Did you mean 'bug'"), (("bug", 0.1), "not sure"), ("bug", "no confidence")]
)
async def test_without_a_fallback_an_unusable_choice_fails_the_run(runner_for, said, message):
    threshold = None if said == "bgu" else 0.5
    assert message in (await runner_for(route(lambda _: said, [bug], threshold=threshold)).run("x")).reason


async def test_a_model_is_held_to_the_labels_and_a_person_decides_when_it_is_unsure(runner_for):
    model = ScriptedModel([{"label": "bug", "confidence": 0.9}, {"label": "bug", "confidence": 0.4}])
    desk = route(Agent("sort", model=model), [bug, billing], threshold=0.7, fallback="ask")
    assert (await runner_for(desk).run("a")).output == Fix(text="a")
    assert model.prompts[0].output_schema["properties"]["label"]["enum"] == ["bug", "billing"]
    assert "- bug: Something is broken." in model.prompts[0].system
    (request,) = (await runner_for(desk).run("b")).requests
    assert request.payload == {"input": "b", "guess": "bug", "confidence": 0.4}
    with pytest.raises(CallboardError):
        await runner_for(desk).answer(request.id, "other")
    assert (await runner_for(desk).answer(request.id, "billing")).output == Bill(text="b")


async def test_examples_route_without_a_model(runner_for):
    examples = {"bug": ["应用崩溃了", "一打开就崩溃"], "billing": ["我要开发票", "发票金额不对"]}
    result = await runner_for(route(ExampleRouter(examples, threshold=0), [bug, billing])).run("请给我发票")
    assert (result.output, result.usage.model_calls) == (Bill(text="请给我发票"), 0)
    with pytest.raises(CallboardError, match="'billing', which leads nowhere"):
        route(ExampleRouter(examples), [bug])


def test_declared_labels_are_checked_against_the_branches():
    def rule(text) -> Literal["bug"]: ...

    with pytest.raises(CallboardError, match="never chooses the route 'billing'"):
        route(rule, [bug, billing])


async def test_sections_run_at_once_and_reach_the_aggregator_typed(runner_for):
    arrived = asyncio.Barrier(2)

    async def section(text: str) -> Fix:
        await arrived.wait()
        return Fix(text=text)

    def merge(left: Fix, right: Fix) -> Bill:
        return Bill(text=left.text + right.text)

    both = parallel({"left": section, "right": section}, merge)
    assert (await runner_for(Workflow("flow", [("START", both)])).run("x")).output == Bill(text="xx")
    with pytest.raises(CallboardError, match="takes right as Fix, but gets Bill"):
        parallel({"left": section, "right": billing}, merge)


async def test_a_failed_section_fails_the_whole_or_is_collected(runner_for):
    sections = {"好": bug, "坏": saying(None)[0]}
    assert (await runner_for(parallel(sections)).run("x")).status == "failed"
    result = await runner_for(parallel(sections, on_error="collect")).run("x")
    assert result.output == {"好": Fix(text="x"), "坏": Failure("voter0", "ValueError: no idea", "x")}


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["a", "b", "c", None]), min_size=2, max_size=7).filter(any))
def test_stopping_early_never_changes_the_winner_and_wastes_no_attempt(answers):
    async def run():
        async with Runner(vote(saying(*answers)), store="memory") as runner:
            return (await runner.run("q")).output

    def is_decided(count):
        lead, second, *_ = [*sorted(Counter(filter(None, answers[:count])).values(), reverse=True), 0, 0]
        return count == len(answers) or lead > second + len(answers) - count

    voted, tally = asyncio.run(run()), Counter(filter(None, answers)).most_common()
    made = len(voted.answers) + voted.failed
    assert voted.output == tally[0][0] and voted.tied == (tally[1:] != [] and tally[0][1] == tally[1][1])
    assert is_decided(made) and not is_decided(made - 1)
    assert voted.agreement == answers[:made].count(voted.output) / made


async def test_one_agent_votes_on_several_models(runner_for):
    models = [ScriptedModel([{"text": text}]) for text in "aba"]
    result = await runner_for(vote(Agent("solve", output_schema=Fix), models=models)).run("q")
    assert result.output == Voted(Fix(text="a"), 2 / 3, [Fix(text=text) for text in "aba"], 0, False)


@pytest.mark.parametrize(
    ("options", "output", "agreement"),
    [
        ({"stop_early": False}, "Yes", 0.5),
        ({"key": lambda text: text[0].isupper(), "stop_early": False}, "Yes", 0.75),
        ({"score": len}, "Perhaps", 0.25),
        ({"judge": lambda answers, input: answers.index(input)}, "No", 0.25),
        ({"judge": Agent("judge", model=ScriptedModel(["3"]))}, "Perhaps", 0.25),
    ],
)
async def test_majority_score_or_judge_decides(runner_for, options, output, agreement):
    voted = (await runner_for(vote(saying("Yes", "No", " yes", "Perhaps"), **options)).run("No")).output
    assert (voted.output, voted.agreement) == (output, agreement)


def test_options_that_could_only_fail_later_are_refused_at_once():
    with pytest.raises(CallboardError, match="Give that node as fallback="):
        route(str, {"bug": bug, "DEFAULT": billing})
    with pytest.raises(CallboardError, match="plain function as the key, not 'text'"):
        vote(bug, key="text")


async def test_each_tie_policy(runner_for):
    def tied(policy):
        return runner_for(vote(saying("甲", "乙"), tie=policy))

    assert "tied: 1. 甲; 2. 乙" in (await tied("fail").run("q")).reason
    assert (await tied(lambda answers: 1).run("q")).output.output == "乙"
    (request,) = (await tied("ask").run("q")).requests
    assert (await tied("ask").answer(request.id, 1)).output == Voted("乙", 0.5, ["甲", "乙"], 0, True)


async def test_a_vote_whose_attempts_all_failed_can_be_resumed(runner_for):
    model = ScriptedModel([UnavailableError("down")] * 3 + ["up"])
    runner = runner_for(vote(Agent("solve", model=model)))
    failed = await runner.run("q")
    assert (failed.status, failed.reason) == ("failed", "down")
    assert (await runner.resume(failed.run_id)).output == Voted("up", 1 / 3, ["up"], 2, False)
