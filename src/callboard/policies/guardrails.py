"""Guardrails: checks on what goes into a node, what comes out, and the tools that it calls."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from callboard.base.errors import Blocked, CallboardError, Stopped, Unwind
from callboard.base.fields import rewritten
from callboard.base.threads import Callback
from callboard.base.values import canonical, decode, digest, jsonable, native, zoned
from callboard.core.context import Context
from callboard.core.function import Function
from callboard.core.node import Layer, Next, Node, perform
from callboard.core.step import Step
from callboard.journal import failures
from callboard.policies.arguments import complete
from callboard.policies.rules import Block, Vetting

Place = Literal["input", "output", "tool"]


@dataclass(frozen=True)
class Rewrite:
    """A guardrail's verdict: go on with this value instead."""

    value: Any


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
    has_any_before_storing = False  # in this process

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
        Guardrail.has_any_before_storing |= self.before_storing
        self._is_node = isinstance(check, Node)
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
            reason = f"the check failed ({failures.describe(error)})"
            return {"verdict": "block", "reason": reason, "failed": True}

    def refusal(self, place: Place, verdict: dict[str, Any]) -> Blocked:
        what = "tool call" if place == "tool" else place
        reason = verdict["reason"] or "no reason given"
        return Blocked(f"The guardrail {self.name} blocked the {what}: {reason}.")


def _verdict(given: Any) -> dict[str, Any]:
    if isinstance(given, Rewrite):
        return {"verdict": "rewrite", "value": jsonable(given.value, "A guardrail's rewrite")}
    allowed = False if isinstance(given, Block) else native(getattr(given, "allowed", given))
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
        assert isinstance(guardrail._check, Callback)
        try:
            verdict = _verdict(await guardrail._check({}, value=value))
        except Exception as error:  # whose text may hold the value
            verdict = {"verdict": "block", "reason": f"the check failed ({type(error).__name__})"}
        if verdict["verdict"] == "block":
            raise guardrail.refusal("input", verdict)
        if "value" in verdict:
            value = verdict["value"]
            rewriters.append(guardrail.name)
    return value, rewriters


class GuardrailStop(Stopped):
    """A guardrail blocked an input or an output."""


def stop_for(step: Step, place: Place, reason: str) -> Stopped:
    if place == "input" and step.is_root:
        step.execution.set_void(True)
    return GuardrailStop(reason, path=step.path)


async def screen_or_stop(guardrails: Sequence[Guardrail], place: Place, step: Step, value: Any) -> Any:
    try:
        return await screen(guardrails, place, step, value)
    except Blocked as block:
        raise stop_for(step, place, str(block)) from None


async def screen_sent(guardrails: Sequence[Guardrail], step: Step, value: Any) -> Any:
    """For what the user sent, which has passed some guardrails already, on its way into the store."""
    passed = step.execution.services.before_storing
    return await screen_or_stop([g for g in guardrails if g not in passed], "input", step, value)


async def screen_output(guardrails: Sequence[Guardrail], node: Node, step: Step, output: Any) -> Any:
    if not any("output" in guardrail.on for guardrail in guardrails):
        return output
    value = zoned(output, f"The output of {node.name}")
    screened = await screen_or_stop(guardrails, "output", step, value)
    if screened == value:
        return output
    changed = rewritten(output, screened, lambda value: zoned(value, "The output"))
    is_json = changed is screened and not isinstance(output, str)
    return decode(screened, node.output_type) if is_json else changed


@dataclass(frozen=True)
class Checks:
    """A node's own guardrails."""

    guardrails: tuple[Guardrail, ...]


@dataclass(frozen=True)
class Speaker:
    """The node screens its own output, before it speaks. A judge that has no model uses this one."""

    model: Any


def guardrails_of(node: Node, place: Place | None = None) -> tuple[Guardrail, ...]:
    checks = node.policy(Checks)
    return tuple(g for g in checks.guardrails if place is None or place in g.on) if checks else ()


class GuardrailsInForce(Layer):
    """From here inward, and for all that the node calls."""

    policy = Checks

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        outside, speaker = step.inherited, node.policy(Speaker)
        step.inherited = dataclasses.replace(
            outside,
            model=(speaker and speaker.model) or outside.model,
            guardrails=outside.guardrails + guardrails_of(node),
        )
        try:
            return await next(node, step, input)
        finally:
            step.inherited = outside


class InputChecks(Layer):
    policy = Checks

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        return await next(node, step, await check_input(node, step, input))


async def check_input(node: Node, step: Step, input: Any) -> Any:
    """The input as the node's guardrails let it through."""
    step.memo.pop("checked input", None)
    if guardrails := [g for g in guardrails_of(node, "input") if not g.parallel]:
        value = canonical(node.unbind(input))
        if step.is_root:
            screened = await screen_sent(guardrails, step, value)
        else:
            screened = await screen_or_stop(guardrails, "input", step, value)
        if screened != value:
            input = node.rebind(input, rewritten(node.unbind(input), screened, canonical))
    step.memo["checked input"] = input
    return input


def checked_input(node: Node, step: Step, input: Any) -> tuple[Any, bool]:
    """For a layer further out: the input as far as it was checked, and whether every check has passed it."""
    is_checked = Checks not in node.policies or "checked input" in step.memo
    return step.memo.get("checked input", input), is_checked and step.inherited.is_cleared


class OutputChecks(Layer):
    policy = Checks

    def covers(self, node: Node, step: Step) -> bool:
        return Speaker not in node.policies and bool(guardrails_of(node, "output"))

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        # The result is recorded first: whatever becomes of the check, the work must not be in doubt.
        note = step.aside(f"result:{step.count('retry')}", "value")
        if not note.entries:
            stored = node.store(step, await next(node, step, input))
            step.save_state()
            note.write("note", output=stored, reply=step.marks.pop("reply", None))
        stored, reply = note.entries[0].data["output"], note.entries[0].data["reply"]
        output = stored if step.by_model else node.restore(stored, input)
        output = await screen_output(guardrails_of(node), node, step, output)
        if reply is not None:
            step.marks["reply"] = await screen_or_stop(guardrails_of(node), "output", step, reply)
        return output


class ParallelChecks(Layer):
    """Checks of the input that run beside the work."""

    policy = Checks

    def covers(self, node: Node, step: Step) -> bool:
        return any(g.parallel for g in guardrails_of(node, "input"))

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        async def check() -> None:
            guardrails = [g for g in guardrails_of(node, "input") if g.parallel]
            value = canonical(node.unbind(input))
            if await screen_or_stop(guardrails, "input", step, value) != value:
                raise stop_for(step, "input", "A guardrail that runs in parallel cannot rewrite the input.")

        verdict = asyncio.create_task(check())
        step.inherited = dataclasses.replace(step.inherited, verdicts=(*step.inherited.verdicts, verdict))
        try:
            try:
                output = await next(node, step, input)
            except (Exception, Unwind):
                await verdict  # a block outranks whatever the work ran into
                raise
            await verdict
            return output
        finally:
            verdict.cancel()


class AwaitVerdicts(Layer):
    """Nothing acts until the checks that run beside the work have passed."""

    def covers(self, node: Node, step: Step) -> bool:
        return bool(step.inherited.verdicts) and not node.is_scope

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        await step.inherited.cleared()
        return await next(node, step, input)


class ToolChecks(Vetting):
    def covers(self, node: Node, step: Step) -> bool:
        guardrails = step.inherited.guardrails
        return bool(guardrails) and isinstance(node, Function) and any("tool" in g.on for g in guardrails)

    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        call = {"tool": node.name, "arguments": complete(node, input)}
        screened = await screen(step.inherited.guardrails, "tool", step, call)
        return input if screened == call else node.bind((), screened["arguments"])
