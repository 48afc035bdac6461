"""Several attempts at one task, and a way to choose among them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from callboard.agents.agent import Agent
from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.base.values import canonical, clip, digest, jsonable
from callboard.core.context import Context, Target
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.core.requests import Assign
from callboard.models import Model
from callboard.outline.parts import END, START, Outline
from callboard.outline.types import KnownTypes, one_of, shared_input
from callboard.patterns._critic import Critic, Review, answering, consult, reads_text, text_of
from callboard.patterns._pattern import Pattern, check_function

T = TypeVar("T")
_TIES = ("first", "ask", "fail")


@dataclass(frozen=True)
class Voted(Generic[T]):
    output: T
    agreement: float  # the share of the attempts made, failed ones included, that gave this answer
    answers: list[T]  # of every attempt that gave one, in order
    failed: int
    tied: bool  # the tie policy chose


def vote(
    voters: Target | Sequence[Target],
    *,
    n: int | None = None,
    models: Sequence[Model | str] = (),
    key: Callable[[Any], Any] | None = None,
    score: Target | None = None,
    judge: Target | None = None,
    tie: Literal["first", "ask", "fail"] | Assign | Target = "first",
    stop_early: bool = True,
    name: str | None = None,
    description: str = "",
) -> Node:
    """Make several attempts and choose one: the most common, unless `score` or `judge` is given.

    Args:
        voters: One node, or several.
        n: Attempts in all, which the voters take in turn. By default one each, or 3 for a lone voter.
        models: Run one agent on each of these models.
        key: What makes two answers the same. By default, equality, and for text not case or spacing.
        score: A node that scores an answer. The highest wins.
        judge: A node that picks among the different answers. A function returns an index.
        tie: "first" takes the earliest, "ask" or an `Assign` asks a person, "fail" fails, a node judges.
        stop_early: In a majority vote, make only the attempts that could still change the result.
    """
    given = _voters(voters, models)
    total = (3 if len(given) == 1 else len(given)) if n is None else check_count(n, "n", least=len(given))
    check_function(key, "the key")
    if score is not None and judge is not None:
        raise CallboardError("A vote is decided by score or by judge, not both. Give the judge as tie=.")
    if isinstance(tie, str) and tie not in _TIES:
        raise CallboardError(f"The tie policy is {tie!r}; choose from {', '.join(_TIES)}, or give a node.")
    scorer = None if score is None else Critic(score, Review)
    chooser = None if judge is None else as_node(judge)
    breaker = tie if isinstance(tie, str | Assign) else as_node(tie)
    helpers = {"score": scorer and scorer.node, "judge": chooser, "on a tie": breaker}
    deciders = {role: node for role, node in helpers.items() if isinstance(node, Node)}
    known = KnownTypes([*given, *deciders.values()])
    nodes = [known.lend_to(node) for node in given]
    name = name or f"vote_{nodes[0].name}"
    in_waves = stop_early and scorer is None and chooser is None

    async def body(input: Any, ctx: Context) -> Any:
        answers, errors, alike = list[Any](), list[Exception](), dict[str, list[Any]]()
        made = 0
        while size := _needed(total - made, alike.values()) if in_waves else total - made:
            calls = [ctx.call(nodes[turn % len(nodes)], deepcopy(input)) for turn in range(made, made + size)]
            made += size
            for result in await ctx.parallel(*calls, on_error="collect"):
                if isinstance(result, Exception):
                    errors.append(result)
                else:
                    answers.append(result)
                    alike.setdefault(_essence(result, key), []).append(result)
        if not answers:
            raise errors[-1]
        best = camps = list(alike.values())
        if chooser is not None and len(camps) > 1:
            best = [await _judged(ctx, chooser, camps, input)]
        elif len(camps) > 1:
            marks = [len(camp) if scorer is None else await _mark(ctx, scorer, camp, input) for camp in camps]
            best = [camp for camp, mark in zip(camps, marks, strict=True) if mark == max(marks)]
        winner = best[0] if len(best) == 1 else await _break_tie(ctx, breaker, best, input)
        return Voted(winner[0], len(winner) / made, answers, len(errors), len(best) > 1)

    gives: Any = Voted[one_of(node.output_type for node in nodes)]  # type: ignore[misc]
    outline = _outline(nodes, total, deciders)
    return Pattern("vote", body, name, description, shared_input(nodes), gives, outline)


def _outline(nodes: list[Node], total: int, deciders: dict[str, Node]) -> Outline:
    outline, last = Outline(dict(deciders)), "count"
    for number, node in enumerate(nodes):
        outline.parts[f"{number}"] = node
        times = len(range(number, total, len(nodes)))
        outline.arrows += [(START, f"{number}", f"{times} times" * (times > 1)), (f"{number}", last, "")]
    for role in deciders:
        outline.arrows.append((last, role, role))
        last = role
    outline.arrows.append((last, END, ""))
    return outline


def _essence(answer: Any, key: Callable[[Any], Any] | None) -> str:
    """The same for answers that count as the same."""
    if key is not None:
        answer = canonical(key(answer))
    elif isinstance(answer, str):
        answer = " ".join(answer.casefold().split())
    return digest(jsonable(answer, "An answer"))


def _needed(left: int, camps: Iterable[list[Any]]) -> int:
    """The fewest further attempts that could decide it. Counting, unlike a race, replays alike."""
    lead, second, *_ = (*sorted(map(len, camps), reverse=True), 0, 0)
    return max(0, min(left, (second + left - lead) // 2 + 1))


def _voters(voters: Target | Sequence[Target], models: Sequence[Model | str]) -> list[Node]:
    nodes = [as_node(one) for one in (voters if isinstance(voters, Sequence) else [voters])]
    if not nodes:
        raise CallboardError("A vote needs at least one voter.")
    if not models:
        return nodes
    if len(nodes) > 1 or not isinstance(nodes[0], Agent) or isinstance(models, str):
        raise CallboardError("To vote across models, give one agent and a list as models=.")
    return [dataclasses.replace(nodes[0], model=model) for model in models]


async def _mark(ctx: Context, scorer: Critic, camp: list[Any], input: Any) -> float:
    verdict = await scorer.judge(ctx, camp[0], input)
    if verdict.score is None:
        raise CallboardError(f"{scorer.node.name} gave no score. It must give a number.")
    return verdict.score


async def _judged(ctx: Context, judge: Node, camps: list[list[Any]], input: Any) -> list[Any]:
    answers = [camp[0] for camp in camps]
    first = int(reads_text(judge))  # models count from 1
    numbers = range(first, first + len(answers))
    if reads_text(judge):
        menu = "".join(f"{number}. {text_of(one)}\n" for number, one in zip(numbers, answers, strict=True))
        asked = answering(judge, Literal[tuple(numbers)])
        chosen = await consult(ctx, asked, f"{menu}\nGive the number of the best answer.", input, "Answers")
    else:
        chosen = await consult(ctx, judge, answers, input)
    if type(chosen) is not int or chosen not in numbers:
        raise CallboardError(
            f"{judge.name} must give a number from {first} to {numbers[-1]}, not {clip(repr(chosen), 80)}."
        )
    return camps[chosen - first]


async def _break_tie(
    ctx: Context, policy: str | Assign | Node, camps: list[list[Any]], input: Any
) -> list[Any]:
    if isinstance(policy, Node):
        return await _judged(ctx, policy, camps, input)
    if policy == "first":
        return camps[0]
    if policy == "fail":
        menu = "; ".join(f"{number}. {clip(text_of(camp[0]), 80)}" for number, camp in enumerate(camps, 1))
        raise CallboardError(f"The vote is tied: {menu}")
    question = f"The vote is tied. Which answer is right for: {clip(text_of(input), 300)}"
    assign = policy if isinstance(policy, Assign) else None
    chosen = await ctx.break_tie(question, [camp[0] for camp in camps], assign=assign)
    return next(camp for camp in camps if camp[0] is chosen)
