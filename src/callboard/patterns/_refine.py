"""A generator and an evaluator, taking turns."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from callboard.base.options import check_count
from callboard.base.values import same
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import KnownTypes, shared_input
from callboard.patterns._critic import Critic, Review, Verdict, cannot_revise, revise
from callboard.patterns._pattern import Pattern, check_number
from callboard.workflow.checks import refuse

T = TypeVar("T")
Ending = Literal["passed", "target", "no_improvement", "rounds"]


@dataclass(frozen=True)
class Refined(Generic[T]):
    """The best attempt, what the evaluator said of it, and why the rounds ended."""

    output: T
    verdict: Verdict
    rounds: int
    ended: Ending


def refine(
    generator: Target,
    evaluator: Target,
    *,
    rounds: int = 3,
    target: float | None = None,
    patience: int = 2,
    report: bool = False,
    name: str | None = None,
    description: str = "",
) -> Node:
    """Generate, evaluate, and generate again with the feedback. Gives the best attempt.

    Args:
        rounds: The most attempts to make.
        target: A score that is good enough.
        patience: End after this many rounds in a row without a better score.
        report: Give a `Refined`, which also says how it went, and not the bare attempt.
    """
    critic, plain = Critic(evaluator, Review), as_node(generator)
    maker = KnownTypes([plain, critic.node]).lend_to(plain)
    name = name or f"refine_{maker.name}"
    check_count(rounds, "rounds")
    check_count(patience, "patience")
    check_number(target, "the target")
    refuse(name, [cannot_revise(maker)])

    def ending(verdicts: list[Verdict], best: int) -> Ending | None:
        last = verdicts[-1]
        if last.passed:
            return "passed"
        if target is not None and last.score is not None and last.score >= target:
            return "target"
        if len(verdicts) - 1 - best >= patience:
            return "no_improvement"
        return "rounds" if len(verdicts) == rounds else None

    async def body(input: Any, ctx: Context) -> Any:
        attempts, best = [await ctx.call(maker, deepcopy(input))], 0
        verdicts: list[Verdict] = []
        while True:
            verdicts.append(await critic.judge(ctx, attempts[-1], input))
            if _is_better(verdicts[-1], verdicts[best]):
                best = len(verdicts) - 1
            if ended := ending(verdicts, best):
                break
            attempts.append(await revise(ctx, maker, input, attempts[-1], _advice(verdicts[-1])))
            if same(attempts[-1], attempts[-2]):  # there is nothing new to evaluate
                ended = "no_improvement"
                break
        return Refined(attempts[best], verdicts[best], len(attempts), ended) if report else attempts[best]

    arrows = [
        (START, "generator", ""),
        ("generator", "evaluator", ""),
        ("evaluator", "generator", f"feedback, up to {rounds} rounds"),
        ("evaluator", END, "best attempt"),
    ]
    gives = Refined[maker.output_type] if report else maker.output_type  # type: ignore[name-defined]
    outline = Outline({"generator": maker, "evaluator": critic.node}, arrows)
    return Pattern("refine", body, name, description, shared_input([maker]), gives, outline)


def _is_better(new: Verdict, best: Verdict) -> bool:
    """Without scores, the later attempt has had more feedback."""
    return new.passed or best.score is None or (new.score is not None and new.score > best.score)


def _advice(verdict: Verdict) -> str:
    scored = "It did not pass." if verdict.score is None else f"It scored {verdict.score:g}."
    return verdict.feedback or f"{scored} Improve it."
