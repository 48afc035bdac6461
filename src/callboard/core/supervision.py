"""A budget, guardrails and remedies around any node.

It adds nothing to the node's path: its own steps stand beside the node's. So supervising a node, or ceasing
to, strands no waiting run.
"""

import asyncio
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from callboard.core import failures
from callboard.core.budget import Budget, Meter, check_budget, tighter
from callboard.core.calling import call
from callboard.core.errors import CallboardError, Rejected
from callboard.core.function import FromFunction, Function, as_node
from callboard.core.guardrail import Blocked, Guardrail
from callboard.core.node import Node, Work, log, perform
from callboard.core.remedies import Alert, AskPerson, Fallback, Incident, Remedy, WrapUp
from callboard.core.screening import GuardrailStop, screen_or_stop, screen_output, screen_sent, stop_for
from callboard.core.signals import Stopped, Unwind
from callboard.core.step import Step
from callboard.core.values import canonical, digest, jsonable
from callboard.core.waits import Ask

Guardrails = Sequence[Guardrail | Callable[..., Any]]
Remedies = Remedy | Sequence[Remedy]


@dataclass(frozen=True)
class Supervision:
    budget: Budget | None
    guardrails: tuple[Guardrail, ...]
    remedies: dict[str, tuple[Remedy, ...]]  # by status

    @classmethod
    def of(
        cls, budget: Budget | None, guardrails: Guardrails, on_stop: Remedies, on_failure: Remedies
    ) -> "Supervision | None":
        check_budget(budget)
        if not isinstance(guardrails, list | tuple):
            raise CallboardError("guardrails must be a list.")
        remedies = {"stopped": _checked(on_stop, "on_stop"), "failed": _checked(on_failure, "on_failure")}
        checks = tuple(g if isinstance(g, Guardrail) else Guardrail(g) for g in guardrails)
        return cls(budget, checks, remedies) if budget or checks or any(remedies.values()) else None

    def around(self, inner: "Supervision | None") -> "Supervision":
        """Both budgets and all guardrails hold. This one's remedies replace the inner one's."""
        if inner is None:
            return self
        remedies = {status: own or inner.remedies[status] for status, own in self.remedies.items()}
        return Supervision(tighter(self.budget, inner.budget), self.guardrails + inner.guardrails, remedies)

    @property
    def keeps_last_call(self) -> bool:
        return any(isinstance(remedy, WrapUp) for remedy in self.remedies["stopped"])

    async def run(self, node: Node, step: Step, input: Any, work: Work) -> Any:
        outside, note, is_checked = step.inherited, step.aside("incident"), False
        try:
            with self._watching(node, step) as meters:
                try:
                    input, is_checked = await self._screen_input(node, step, input), True
                    if not note.entries:  # or else another node or a person has already taken over
                        return await self._work(node, step, input, work)
                except (Rejected, Blocked):
                    raise  # a refusal is not a failure to be worked around
                except (Exception, Stopped) as problem:
                    if not note.entries:
                        incident = self._incident(step, problem)
                        await self._alert(step, incident)
                        if not (
                            isinstance(problem, GuardrailStop) or (is_checked and step.inherited.is_cleared)
                        ):
                            raise  # nothing may act on an input that has no verdict
                        if self._remedy(incident, Fallback, AskPerson) is None:
                            return await self._last_answer(node, step, input, incident, problem, meters)
                        note.write("note", output=dataclasses.asdict(incident))
            step.inherited = outside
            return await self._take_over(node, step, input, Incident(**note.entries[0].data["output"]))
        finally:
            step.inherited = outside

    @contextlib.contextmanager
    def _watching(self, node: Node, step: Step) -> Iterator[list[Meter]]:
        """Put the budget and the guardrails in force. Gives the meters that keep a last call back."""
        inherited = step.inherited
        if model := getattr(node, "_model", None):  # a judge without a model of its own uses the agent's
            inherited = dataclasses.replace(inherited, model=model)
        metering = (
            step.execution.metering(step.path, self.budget) if self.budget else contextlib.nullcontext()
        )
        with metering as meter:
            own = [meter] if meter else []
            step.inherited = dataclasses.replace(
                inherited, meters=(*inherited.meters, *own), guardrails=inherited.guardrails + self.guardrails
            )
            own += [step.execution.meter] if step.is_root else []
            for meter in own:
                meter.reserved = int(self.keeps_last_call)
                meter.answering = meter.overtime = False
            yield own

    async def _screen_input(self, node: Node, step: Step, input: Any) -> Any:
        guardrails = [g for g in self.guardrails if "input" in g.on and not g.parallel]
        if not guardrails:
            return input
        value = canonical(node.unbind(input))
        if step.is_root:
            screened = await screen_sent(guardrails, step, value)
        else:
            screened = await screen_or_stop(guardrails, "input", step, value)
        if screened == value:
            return input
        step.gated = None  # that was decided on the old input
        return node.rebind(input, screened)

    async def _beside_checks(self, node: Node, step: Step, input: Any, work: Work) -> Any:
        guardrails = [g for g in self.guardrails if "input" in g.on and g.parallel]
        if not guardrails:
            return await work(node, step, input)

        async def check() -> None:
            value = canonical(node.unbind(input))
            if await screen_or_stop(guardrails, "input", step, value) != value:
                raise stop_for(step, "input", "A guardrail that runs in parallel cannot rewrite the input.")

        verdict = asyncio.create_task(check())
        step.inherited = dataclasses.replace(step.inherited, verdicts=(*step.inherited.verdicts, verdict))
        try:
            try:
                output = await work(node, step, input)
            except (Exception, Unwind):
                await verdict  # a block outranks whatever the work ran into
                raise
            await verdict
            return output
        finally:
            verdict.cancel()

    async def _work(self, node: Node, step: Step, input: Any, work: Work) -> Any:
        # An agent screens its own output, before it speaks.
        if node.kind == "agent" or not any("output" in guardrail.on for guardrail in self.guardrails):
            return await self._beside_checks(node, step, input, work)
        # The result is recorded first: whatever becomes of the check, the work must not be in doubt.
        note = step.aside(f"result:{step.count('retry')}", "value")
        if not note.entries:
            stored = node.store(step, await self._beside_checks(node, step, input, work))
            step.save_state()
            note.write("note", output=stored, reply=step.extra.pop("reply", None))
        stored, reply = note.entries[0].data["output"], note.entries[0].data["reply"]
        output = stored if step.by_model else node.restore(stored, input)
        output = await screen_output(self.guardrails, node, step, output)
        if reply is not None:
            step.extra["reply"] = await screen_or_stop(self.guardrails, "output", step, reply)
        return output

    def _incident(self, step: Step, problem: BaseException) -> Incident:
        run_id = step.execution.run.id
        if not isinstance(problem, Stopped):
            return Incident(run_id, step.path, "failed", failures.describe(problem), None)
        if step.inherited.holds_text:
            problem.output = None  # no guardrail has passed it
        if not (step.is_root or problem.path is None or f"{problem.path}/".startswith(f"{step.path}/")):
            raise problem  # a limit further out was reached, and that is not this node's to remedy
        return Incident(run_id, step.path, "stopped", problem.reason, canonical(problem.output))

    def _remedy(self, incident: Incident, *kinds: type) -> Any:
        return next((remedy for remedy in self.remedies[incident.status] if isinstance(remedy, kinds)), None)

    async def _alert(self, step: Step, incident: Incident) -> None:
        for index, remedy in enumerate(self.remedies[incident.status]):
            if isinstance(remedy, Alert):
                alert = step.aside(f"alert:{digest(incident.reason, index, length=8)}", helper=True)
                alert.inherited = dataclasses.replace(alert.inherited, meters=())  # even when time is up
                try:
                    await perform(Function(_telling(remedy.hook, incident), repeatable=True), alert, {})
                except Exception as error:
                    log.warning("The alert for %s failed: %s", step.path, error)

    async def _last_answer(
        self,
        node: Node,
        step: Step,
        input: Any,
        incident: Incident,
        problem: BaseException,
        meters: list[Meter],
    ) -> Any:
        remedy = self._remedy(incident, WrapUp)
        if remedy is None or isinstance(problem, GuardrailStop):  # answering would get round the guardrail
            raise problem
        for meter in meters:
            meter.answering = meter.overtime = True
        try:
            answer = await remedy._give(node, step, input, incident)
        except (Exception, Stopped) as error:
            log.warning("%s could not give a last answer: %s", step.path, failures.describe(error))
            raise problem from None
        if not step.is_root:
            return answer
        step.execution.partial_output = jsonable(answer, "The last answer")
        raise problem

    async def _take_over(self, node: Node, step: Step, input: Any, incident: Incident) -> Any:
        remedy = self._remedy(incident, Fallback, AskPerson) or AskPerson()
        value = node.unbind(input)
        step.execution.meter.overtime |= step.is_root
        if isinstance(remedy, Fallback):
            other = as_node(remedy.node)
            taking_over = step.aside("fallback", other.kind)
            guardrails = taking_over.inherited.guardrails + self.guardrails
            taking_over.inherited = dataclasses.replace(taking_over.inherited, guardrails=guardrails)
            by_name = (
                isinstance(node, FromFunction) and isinstance(other, FromFunction) and other.takes(input)
            )
            given = other.bind((), input) if by_name else other.bind((value,), {})
            output = await perform(other, taking_over, given)
        else:
            answer_type = str if node.output_type is Any else node.output_type
            payload = {"input": canonical(value), "reason": incident.reason, "work_so_far": incident.output}
            ask = Ask(f"{remedy.title} {step.path} {incident.status}: {incident.reason}", answer_type)
            output = await perform(ask, step.aside("person", ask.kind), payload)
        output = await screen_output(self.guardrails, node, step, output)
        step.extra["incident"] = incident.reason
        await node.announce(step, output)
        return output


def _telling(hook: Callable[[Incident], Any], incident: Incident) -> Callable[[], Any]:
    async def alert() -> None:
        await call(functools.partial(hook, incident))

    return alert


def _checked(given: Remedies, option: str) -> tuple[Remedy, ...]:
    remedies = tuple(given) if isinstance(given, list | tuple) else (given,)
    for remedy in remedies:
        if not isinstance(remedy, Remedy):
            raise CallboardError(
                f"{option} takes LastAnswer(), Fallback(node), AskPerson() or Alert(function) "
                f"from callboard.limits, not {remedy!r}."
            )
    if sum(not isinstance(remedy, Alert) for remedy in remedies) > 1:
        raise CallboardError(f"{option} can have only one of LastAnswer, Fallback and AskPerson.")
    return remedies


def supervised(
    node: Node | Callable[..., Any],
    *,
    budget: Budget | None = None,
    guardrails: Guardrails = (),
    on_stop: Remedies = (),
    on_failure: Remedies = (),
) -> Node:
    """The same node, with a budget, guardrails or remedies that cover it and all that it calls."""
    node = as_node(node)
    if supervision := Supervision.of(budget, guardrails, on_stop, on_failure):
        node = copy.copy(node)
        vars(node)["supervision"] = supervision.around(node.supervision)
    return node
