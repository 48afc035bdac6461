"""Guardrails: checks on what goes into a node, what comes out, and the tools that it calls."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from callboard.core import failures
from callboard.core.calling import Callback
from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.node import Node, perform
from callboard.core.step import Step
from callboard.core.values import digest, jsonable

Place = Literal["input", "output", "tool"]


@dataclass(frozen=True)
class Block:
    """A guardrail's verdict: go no further."""

    reason: str = ""


@dataclass(frozen=True)
class Rewrite:
    """A guardrail's verdict: go on with this value instead."""

    value: Any


class Blocked(CallboardError):
    """A guardrail, or a tool's own rule, refused a call."""


class Guardrail(Node):
    """A check that allows (True or None), blocks (False or `Block`) or gives a `Rewrite`. Failing blocks.

    Args:
        check: A function of the value (as JSON) and, if it likes, `ctx`; or a node, such as an agent, whose
            output is a bool or has the fields `allowed` and `reason`.
        on: "input", "output", "tool", or several of them.
        parallel: Check the input beside the first model call. No tool runs, and no text is shown, before
            the verdict. Such a check cannot rewrite.
        before_storing: Rewrite what the user sends before it reaches the store. It must be a function
            of the value alone.
    """

    kind = "check"
    is_scope = True

    def __init__(
        self,
        check: Node | Callable[..., Any],
        *,
        on: Place | Iterable[Place] = "input",
        name: str | None = None,
        parallel: bool = False,
        before_storing: bool = False,
    ) -> None:
        self.name = name or str(getattr(check, "name", None) or getattr(check, "__name__", "guardrail"))
        self.on = frozenset([on] if isinstance(on, str) else on)
        self.parallel, self.before_storing = parallel, before_storing and "input" in self.on
        if not self.on or self.on - {"input", "output", "tool"}:
            raise CallboardError(
                f'The guardrail {self.name} must be on "input", "output" or "tool", not {on!r}.'
            )
        if not isinstance(check, Node) and not callable(check):
            raise CallboardError(f"A guardrail's check must be a function or a node, not {check!r}.")
        if before_storing and (parallel or isinstance(check, Node)):
            raise CallboardError(
                f"{self.name} runs before storing, so it must be a function, and not parallel."
            )
        self._check = check if isinstance(check, Node) else Callback(check, (), "value", self.name)

    def identity(self, input: Any) -> None:
        return None  # the value is part of the step's name

    async def execute(self, step: Step, input: Any) -> dict[str, Any]:
        try:
            if isinstance(self._check, Node):
                inner = (await step.enter()).step(self._check.name, self._check.kind)
                given = self._check.bind(("null" if input is None else input,), {})
                return _verdict(await perform(self._check, inner, given))
            return _verdict(await self._check({}, value=input, ctx=Context(step)))
        except Exception as error:
            return {
                "verdict": "block",
                "reason": f"the check failed ({failures.describe(error)})",
                "failed": True,
            }

    async def judge_unstored(self, value: Any) -> dict[str, Any]:
        assert isinstance(self._check, Callback)
        try:
            return _verdict(await self._check({}, value=value))
        except Exception as error:
            return {"verdict": "block", "reason": f"the check failed ({type(error).__name__})"}

    def refusal(self, place: Place, verdict: dict[str, Any]) -> Blocked:
        what = "tool call" if place == "tool" else place
        return Blocked(
            f"The guardrail {self.name} blocked the {what}: {verdict['reason'] or 'no reason given'}."
        )


def _verdict(given: Any) -> dict[str, Any]:
    if isinstance(given, Rewrite):
        return {"verdict": "rewrite", "value": jsonable(given.value, "A guardrail's rewrite")}
    allowed = False if isinstance(given, Block) else getattr(given, "allowed", given)
    if allowed is None or allowed is True:
        return {"verdict": "allow"}
    if allowed is not False:
        raise CallboardError(f"it returned a {type(given).__name__}, not True, False, Block or Rewrite")
    return {"verdict": "block", "reason": str(getattr(given, "reason", "")).rstrip(".。")}


async def screen(guardrails: Iterable[Guardrail], place: Place, step: Step, value: Any) -> Any:
    """Pass a JSON value through the guardrails for one place, in order. Raises `Blocked`."""
    used = Counter[str]()
    for guardrail in guardrails:
        if place in guardrail.on:
            # The name is unique even if two guardrails share theirs, and changes with the value.
            while True:
                used[guardrail.name] += 1
                mark = digest(value, used[guardrail.name], length=8)
                check = step.aside(f"{guardrail.name}:{place}:{mark}", helper=True)
                verdict = await perform(guardrail, check, value)
                # A check that failed is made again when someone resumes the run.
                if "failed" not in verdict or check.entries[-1].seq > step.execution.resumed_at:
                    break
            if verdict["verdict"] == "block":
                raise guardrail.refusal(place, verdict)
            value = verdict.get("value", value)
    return value


async def screen_unstored(guardrails: Iterable[Guardrail], value: Any) -> tuple[Any, list[str]]:
    """The value as it may be stored, and the names of the guardrails that rewrote it."""
    rewriters = []
    for guardrail in guardrails:
        verdict = await guardrail.judge_unstored(value)
        if verdict["verdict"] == "block":
            raise guardrail.refusal("input", verdict)
        if "value" in verdict:
            value = verdict["value"]
            rewriters.append(guardrail.name)
    return value, rewriters
