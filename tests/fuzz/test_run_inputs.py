from typing import Any

import pytest

from callboard import SOP, Agent, CallboardError, node
from callboard.testing import ScriptedModel
from tests.fuzz.inputs import DEPTHS, nested


def deep(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


def keep(value: Any) -> Any:
    return value


@node
async def asking(ctx, value: Any) -> Any:
    return [await ctx.call(keep, value), await ctx.ask("And?", Any)]


def procedure():
    return SOP("p", initial="A", states={"A": {"final": True}})


@pytest.mark.parametrize("root", [keep, asking, Agent("a", model=ScriptedModel([])), procedure()])
async def test_an_input_that_is_too_deep_is_refused(runner_for, root):
    runner, looped = runner_for(root), []
    looped += [looped, looped]
    for value in [looped, *map(deep, DEPTHS)]:
        with pytest.raises(CallboardError, match="100 levels deep"):
            await runner.run(value)


async def test_the_deepest_input_survives_a_restart_and_a_deeper_answer_is_refused(runner_for):
    (request,) = (await runner_for(asking).run(deep(100))).requests
    runner = runner_for(asking)
    for depth in DEPTHS:
        with pytest.raises(CallboardError, match="100 levels deep"):
            await runner.answer(request.id, deep(depth))
    assert (await runner.answer(request.id, deep(100))).output == [deep(100), deep(100)]


async def test_a_case_given_as_deep_json_text_is_refused(runner_for):
    for depth in DEPTHS:
        with pytest.raises(CallboardError, match=r"100 levels deep|takes a case's fields"):
            await runner_for(procedure()).run(f'{{"a": {nested(depth)}}}')


async def test_an_event_that_is_too_deep_leaves_the_case_as_it_was(runner_for):
    states = {"A": {"events": {"go": {"fields": {"a": "any"}, "to": "B"}}}, "B": {"final": True}}
    runner = runner_for(SOP("p", initial="A", states=states))
    case = await runner.run()
    for depth in DEPTHS:
        with pytest.raises(CallboardError, match="100 levels deep"):
            await runner.send(case.run_id, "go", deep(depth))
    assert (await runner.send(case.run_id, "go", deep(100))).output == deep(100)


async def test_a_result_that_is_too_deep_to_store_fails_its_run_by_name(runner_for):
    for depth in DEPTHS:
        result = await runner_for(deep).run(depth)
        assert result.status == "done" or "deep ran, but its result" in result.reason, result.reason
