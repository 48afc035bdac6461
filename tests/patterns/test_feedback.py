import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, tool
from callboard.patterns import Refined, Verdict, chain, gate, refine
from callboard.testing import ScriptedModel


class Draft(BaseModel):
    text: str


def write(topic: str, feedback: str = "", previous: Draft | None = None) -> Draft:
    return Draft(text=(previous.text if previous else topic) + feedback)


def publish(draft: Draft) -> str:
    return f"<{draft.text}>"


async def test_gates_send_work_back_until_all_of_them_pass(runner_for):
    def has_a(draft: Draft):
        return draft.text.endswith("a") or "a"

    def has_b(draft: Draft, input: str):
        return None if draft.text.startswith(input) and "b" in draft.text else "b"

    assert (await runner_for(chain(write, gate(has_a), gate(has_b), publish)).run("稿")).output == "<稿aba>"


@pytest.mark.parametrize(("verdict", "output"), [(False, "x"), ("!", "x!!"), (Verdict(feedback="?"), "x??")])
async def test_a_gate_stops_the_chain_with_the_work_so_far(runner_for, verdict, output):
    def strict(draft):
        return verdict

    result = await runner_for(chain(write, gate(strict), publish)).run("x")
    assert (result.status, result.output) == ("stopped", {"text": output})
    assert "The gate strict stopped the chain" in result.reason


async def test_agents_check_and_repair_with_the_task_the_attempt_and_the_feedback(runner_for):
    writer = ScriptedModel(["first", "second"])
    checker = ScriptedModel([{"feedback": "太短", "passed": False}, {"feedback": "", "passed": True}])
    steps = chain(Agent("writer", model=writer), gate(Agent("checker", model=checker)))
    assert (await runner_for(steps).run("a poem")).output == "second"
    assert all(part in writer.prompts[1].messages[0].text for part in ("a poem", "first", "太短"))
    assert checker.prompts[1].messages[0].text == "Input:\na poem\n\nAttempt:\nsecond"


async def test_a_chain_replays_its_repairs_after_a_restart(runner_for):
    seen = []

    def check(draft: Draft):
        seen.append(draft.text)
        return len(draft.text) > 1 or "+"

    @tool(approval=True)
    def send(draft: Draft) -> Draft:
        return draft

    steps = chain(gate(lambda topic: topic != ""), write, gate(check), send)
    waiting = await runner_for(steps).run("x")
    assert (await runner_for(steps).answer(waiting.requests[0].id, True)).output == Draft(text="x+")
    assert seen == ["x", "x+"]
    assert (await runner_for(steps).run("")).status == "stopped"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: chain(), "at least one step"),
        (lambda: chain(publish, publish), "publish gives str, but publish takes Draft"),
        (lambda: chain(publish, gate(bool, repairs=1)), "Add the parameter feedback"),
        (lambda: chain(gate(bool, repairs=1), write), "no step to repair"),
        (lambda: refine(publish, bool), "Add the parameter feedback"),
        (lambda: refine(write, bool, rounds=0), "rounds"),
    ],
)
def test_faults_are_refused_when_the_pattern_is_built(build, message):
    with pytest.raises(CallboardError, match=message):
        build()


@pytest.mark.parametrize(
    ("scores", "options", "best", "ended"),
    [
        ([1, "pass"], {}, 1, "passed"),
        ([5, 9], {"target": 8}, 1, "target"),
        ([5, 7, 6, 7], {"rounds": 9}, 1, "no_improvement"),
        ([5, 4], {"patience": 1}, 0, "no_improvement"),
        ([3, 6, 5], {}, 1, "rounds"),
        ([None, None, None], {}, 2, "rounds"),
    ],
)
async def test_refine_ends_for_each_reason_with_the_best_attempt(runner_for, scores, options, best, ended):
    def verdict(at):
        return Verdict(passed=True) if scores[at] == "pass" else Verdict(score=scores[at], feedback="+")

    def evaluate(draft: Draft):
        return verdict(draft.text.count("+"))

    result = await runner_for(refine(write, evaluate, report=True, **options)).run("x")
    assert result.output == Refined(Draft(text="x" + "+" * best), verdict(best), len(scores), ended)


async def test_refine_ends_when_the_generator_repeats_itself(runner_for):
    editor = ScriptedModel([{"feedback": "more", "score": 4, "passed": False}])
    writer = Agent(
        "writer", model=ScriptedModel(lambda _: {"text": "same"}), input_schema=Draft, output_schema=Draft
    )
    result = await runner_for(refine(writer, Agent("editor", model=editor), rounds=9)).run(Draft(text="x"))
    assert (result.output, result.usage.model_calls) == (Draft(text="same"), 3)


async def test_something_that_is_no_verdict_fails_clearly(runner_for):
    assert "is no verdict" in (await runner_for(refine(write, lambda draft: {"ok": True})).run("x")).reason
