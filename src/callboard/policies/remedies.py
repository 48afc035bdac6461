"""What follows when a node is stopped or fails: an alert, a last answer, or someone else taking over."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from callboard.base.errors import Blocked, Rejected, Stopped, Unrecorded
from callboard.base.threads import call
from callboard.base.values import canonical, digest, jsonable, readable
from callboard.core.function import FromFunction, Function, as_node
from callboard.core.node import Layer, Next, Node, log, perform
from callboard.core.step import Step
from callboard.core.waits import Ask
from callboard.journal import failures
from callboard.journal.budget import Meter
from callboard.policies.effects.doubts import must_try_again
from callboard.policies.guardrails import (
    GuardrailStop,
    check_input,
    checked_input,
    guardrails_of,
    screen_output,
)


@dataclass(frozen=True)
class Incident:
    """What an `Alert` is told."""

    run_id: str
    path: str
    status: str  # "stopped" or "failed"
    reason: str
    output: Any  # the work so far


class WrapUp(ABC):
    """A remedy that makes one model call, which the budget keeps back for it."""

    @abstractmethod
    async def _give(self, node: Node, step: Step, input: Any, incident: Incident) -> Any: ...


@dataclass(frozen=True)
class Fallback:
    """Give the same input to another node, and use its output."""

    node: Node | Callable[..., Any]


@dataclass(frozen=True)
class AskPerson:
    """Open a request in the inbox, and use the person's answer as the output."""

    title: str = "Please take over."


@dataclass(frozen=True)
class Alert:
    """Call a function with the `Incident`. It can stand beside one of the others."""

    hook: Callable[[Incident], Any]


Remedy = WrapUp | Fallback | AskPerson | Alert


@dataclass(frozen=True)
class Remedies:
    """A supervised node's. It may have none, and still have one at work from before the code changed."""

    on_stop: tuple[Remedy, ...] = ()
    on_failure: tuple[Remedy, ...] = ()

    @property
    def keeps_last_call(self) -> bool:
        return any(isinstance(remedy, WrapUp) for remedy in self.on_stop)

    def all_for(self, incident: Incident) -> tuple[Remedy, ...]:
        return self.on_stop if incident.status == "stopped" else self.on_failure

    def first_for(self, incident: Incident, *kinds: type) -> Any:
        return next((remedy for remedy in self.all_for(incident) if isinstance(remedy, kinds)), None)


class Incidents(Layer):
    """Inside the node's budget: alerts and a last answer. For any other remedy it notes the incident."""

    policy = Remedies

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        remedies: Remedies = node.policies[Remedies]
        note = step.aside("incident")
        for meter in _own_meters(step):
            meter.reserved = int(remedies.keeps_last_call)
            meter.answering = meter.overtime = False
        while True:
            try:
                if not note.entries:
                    return await next(node, step, input)
                await check_input(node, step, input)  # for whoever has taken over
                return None
            except (Rejected, Blocked, Unrecorded):
                raise  # none is a failure to be worked around
            except (Exception, Stopped) as problem:
                if note.entries:
                    return None
                incident = _incident(step, problem)
                await _alert(remedies, step, incident)
                checked, is_checked = checked_input(node, step, input)
                if not (is_checked or isinstance(problem, GuardrailStop)):
                    raise  # nothing may act on an input that has no verdict
                if remedies.first_for(incident, Fallback, AskPerson) is None:
                    return await _last_answer(node, step, checked, incident, problem)
                # Going through the layers again settles a function that is itself in doubt.
                effect = None if node.repeatable else step.memo.get("effect")
                is_in_doubt = effect is not None and effect.status == "in_doubt"
                if not (is_in_doubt or await must_try_again(step, problem)):
                    note.write("note", output=dataclasses.asdict(incident))
                    return None


class TakeOver(Layer):
    """Outside the node's budget: once an incident is noted, a fallback or a person gives the output."""

    policy = Remedies

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        output, note = await next(node, step, input), step.aside("incident")
        if not note.entries:
            return output
        incident = Incident(**note.entries[0].data["output"])
        remedy = node.policies[Remedies].first_for(incident, Fallback, AskPerson) or AskPerson()
        input, _ = checked_input(node, step, input)
        step.execution.meter.overtime |= step.is_root
        if isinstance(remedy, Fallback):
            output = await _fall_back(remedy, node, step, input)
        else:
            output = await _ask_person(remedy, node, step, input, incident)
        output = await screen_output(guardrails_of(node), node, step, output)
        step.marks["incident"] = incident.reason
        await node.announce(step, output)
        return output


def _own_meters(step: Step) -> list[Meter]:
    own = [meter for meter in step.inherited.meters if meter.path == step.path]
    return [*own, step.execution.meter] if step.is_root else own


def _incident(step: Step, problem: BaseException) -> Incident:
    run_id = step.execution.run.id
    if not isinstance(problem, Stopped):
        return Incident(run_id, step.path, "failed", failures.describe(problem), None)
    if step.inherited.holds_text:
        problem.output = None  # no guardrail has passed it
    if not (step.is_root or problem.path is None or f"{problem.path}/".startswith(f"{step.path}/")):
        raise problem  # a limit further out was reached, and that is not this node's to remedy
    return Incident(run_id, step.path, "stopped", problem.reason, canonical(problem.output))


async def _alert(remedies: Remedies, step: Step, incident: Incident) -> None:
    for index, remedy in enumerate(remedies.all_for(incident)):
        if isinstance(remedy, Alert):
            alert = step.aside(f"alert:{digest(incident.reason, index, length=8)}", helper=True)
            alert.inherited = dataclasses.replace(alert.inherited, meters=())  # even when time is up
            try:
                await perform(Function(_telling(remedy.hook, incident), repeatable=True), alert, {})
            except Exception as error:
                log.warning("The alert for %s failed: %s", step.path, error)


def _telling(hook: Callable[[Incident], Any], incident: Incident) -> Callable[[], Any]:
    async def alert() -> None:
        await call(functools.partial(hook, incident))

    return alert


async def _last_answer(node: Node, step: Step, input: Any, incident: Incident, problem: BaseException) -> Any:
    remedy = node.policies[Remedies].first_for(incident, WrapUp)
    if remedy is None or isinstance(problem, GuardrailStop):  # answering would get round the guardrail
        raise problem
    for meter in _own_meters(step):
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


async def _fall_back(remedy: Fallback, node: Node, step: Step, input: Any) -> Any:
    other = as_node(remedy.node)
    taking_over = step.aside("fallback", other.kind)
    in_force = taking_over.inherited.guardrails + guardrails_of(node)
    taking_over.inherited = dataclasses.replace(taking_over.inherited, guardrails=in_force)
    by_name = isinstance(node, FromFunction) and isinstance(other, FromFunction) and other.takes(input)
    given = other.bind((), input) if by_name else other.bind((node.unbind(input),), {})
    return await perform(other, taking_over, given)


async def _ask_person(remedy: AskPerson, node: Node, step: Step, input: Any, incident: Incident) -> Any:
    answer_type = str if node.output_type is Any else node.output_type
    given = canonical(node.unbind(input))
    payload = {"input": given, "reason": incident.reason, "work_so_far": readable(incident.output)}
    ask = Ask(f"{remedy.title} {step.path} {incident.status}: {incident.reason}", answer_type)
    return await perform(ask, step.aside("person", ask.kind), payload)
