"""The layers that make an effect, hold its business key, and record what became of it."""

import asyncio
from typing import Any

from pydantic import PydanticUserError, ValidationError

from callboard.base.errors import Blocked
from callboard.base.results import restore
from callboard.base.values import canonical
from callboard.core.context import Context
from callboard.core.function import Function
from callboard.core.node import Layer, Next, Node, preview
from callboard.core.step import Step
from callboard.journal import failures
from callboard.journal.effects import effects_of, in_words, is_under, status_of
from callboard.journal.entries import Data, node_name
from callboard.journal.records import EffectRecord
from callboard.policies.conversation.consent import AwaitConsent
from callboard.policies.effects.doubts import error_of, settle
from callboard.policies.effects.identity import (
    Once,
    Undo,
    business_key,
    function_name,
    is_guarded,
    may_act,
    mentions_key,
    variant_of,
)
from callboard.policies.effects.ledger import Ledger
from callboard.policies.remedies import Remedies
from callboard.policies.rules import AllowRule, Vetting


class Reporting(Layer):
    """A model that calls a node hears of the effects inside it, however the node ends."""

    def covers(self, node: Node, step: Step) -> bool:
        return node.is_scope and step.by_model

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        try:
            output = await next(node, step, input)
        except Exception:
            await report_effects(step)
            raise
        if "handed_back" in step.marks or "incident" in step.marks:
            await report_effects(step)
        elif "guarded" in step.execution.run.facts or "doubts" in step.execution.run.facts:
            await report_effects(step, only_weighty=True)
        return output


async def report_effects(step: Step, only_weighty: bool = False) -> None:
    """An unguarded call that finished may have been a mere read, which the node's own answer sums up."""
    await step.execution.journal.committed()
    found = await effects_of(step.execution.store, step.execution.run)
    inside = (r for r in found if r.path != step.path and is_under(r.path, step.path))
    chosen = (r for r in inside if not only_weighty or r.guarded or r.status == "in_doubt")
    if told := in_words(chosen, show_withheld=step.inherited.holds_text):
        step.marks["effects"] = told


class Proposal(Layer):
    """A call of a guarded tool is an effect from here on, even if it is refused."""

    def covers(self, node: Node, step: Step) -> bool:
        return is_guarded(node)

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        step.marks["guarded"] = True
        Ledger.of(step).track(node, step, input)
        try:
            return await next(node, step, input)
        except Exception:
            if step.memo["effect"].arguments is None and "earlier" not in step.marks:
                step.marks["arguments"] = preview(input)
            raise


class BusinessKey(Vetting):
    """`once=`. The key is taken before anyone is asked, so that nobody can approve past it."""

    def covers(self, node: Node, step: Step) -> bool:
        return (Once in node.policies or "race" in step.memo) and step.started is None

    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        assert isinstance(node, Function)
        await _claim(node, step, input)
        return input


async def _claim(node: Function, step: Step, input: Any) -> None:
    ledger, once = Ledger.of(step), node.policy(Once)
    record = ledger.track(node, step, input)
    claims = [*([business_key(node, input)] if once else []), *step.memo.get("race", ())]
    wanted = EffectRecord(record.run_id, record.path, record.tool, 0, key=record.key, claims=claims)
    wanted.repeatable = node.repeatable
    held = await ledger.claim(wanted) if claims else []
    if once and claims[0] in held:
        what = " and ".join(once.names or ["arguments"])
        why = f"one with the same {what} has been tried, or is pending."
        raise as_repeat(step, f"This call to {node.name} was not made: {why}")
    if held:
        why = "an equal call is under way. Do not repeat it."
        raise as_repeat(step, f"This call to {node.name} was not made: {why}")
    if claims:
        step.intent["claims"] = claims


def as_repeat(step: Step, for_model: str) -> Blocked:
    step.memo["reason"] = "It has already been requested."  # for a `blocked=` template
    return Blocked(for_model)


class Acting(Layer):
    """Round the function itself. One that was left in flight is settled first, and never simply run again."""

    def covers(self, node: Node, step: Step) -> bool:
        return isinstance(node, Function) and may_act(node)

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        ledger = Ledger.of(step)
        if step.started is not None and not node.repeatable:
            if (done := await _what_became(node, step, input)) is not None:
                return await take_result(node, step, input, done)
            step.write("retry")
            for layer in (AllowRule(), AwaitConsent()):  # much may have changed since the first try
                if layer.covers(node, step):
                    input = await layer.vet(node, step, input)
            await _claim(node, step, input)
        _declare(node, step, input)
        if step.by_model or step.entries or "effect" in step.memo:
            ledger.track(node, step, input)
            ledger.acting.add(step.path)
        try:
            output = await next(node, step, input)
        except (Exception, asyncio.CancelledError) as error:
            if step.started is not None and node.acts(step):
                _note_failure(node, step, input, error)
            raise
        finally:
            ledger.acting.discard(step.path)
        if "guarded" in step.marks and "effect" not in step.memo:
            ledger.track(node, step, input)
        if Remedies in node.policies and node.acts(step):  # its step may yet be stopped, or end otherwise
            step.write("settled", effect="done", guarded="guarded" in step.marks)
        return output


def _declare(node: Function, step: Step, input: Any) -> None:
    intent, function = step.intent, function_name(node)
    if node_name(step.name) != node.name:
        intent["tool"] = node.name
    if function and function.rpartition(".")[2] != node.name:
        intent["function"] = function
    if variant := variant_of(node, step.execution.services):
        intent["variant"] = variant
    if any("key" in entry.data for entry in step.entries):
        intent["key"] = step.idempotency_key
    if "guarded" not in step.marks and mentions_key(node):
        intent["keyed"] = True
    if "guarded" in step.marks:
        intent["guarded"] = True
        if not isinstance(preview(input), dict):
            intent["arguments"] = canonical(input)
        if Undo in node.policies:
            intent["undoable"] = True
        if Once in node.policies:
            intent.setdefault("claims", [business_key(node, input)])


def _note_failure(node: Function, step: Step, input: Any, error: BaseException) -> None:
    ledger, thread = Ledger.of(step), step.memo.pop("thread", None)
    record, failure = ledger.track(node, step, input), failures.record(error, step.path)
    status = status_of(failure, record.follows)
    if isinstance(error, asyncio.CancelledError):
        step.write("settled", effect="in_doubt", guarded="guarded" in step.marks)
    elif status == "in_doubt" or Remedies in node.policies:
        step.write("settled", effect=status, error=failure, guarded="guarded" in step.marks)
    if thread is not None:
        ledger.await_late(record, thread)


async def _what_became(node: Function, step: Step, input: Any) -> EffectRecord | None:
    """The record whose result the step is to take. None if it is to run again; if it failed, this raises."""
    if mentions_key(node):  # whether it read its key was lost with its outcome
        step.marks["guarded"] = True
    record = Ledger.of(step).track(node, step, input)
    if taken_over := await _successor(node, step, record):
        return taken_over
    verdicts = [e.data["effect"] for e in step.entries if e.kind == "settled" and e.seq > record.attempt]
    known = await settle(step, record, node.output_type, afresh="failed" in verdicts)
    if known.status == "done":
        step.write("settled", effect="done", output=known.result)
        return known
    assert known.error is not None
    verdict: Data = {"effect": known.status, "error": known.error}
    step.write("settled", **(verdict | {"unmade": True} if known.unmade else verdict))
    if not known.may_retry:
        raise error_of(known)
    if step.by_model and not Ledger.of(step).takes_retry(known, step):
        step.marks["earlier"] = ""
        raise as_repeat(step, "This call was not made again. An equal call is under way. Do not repeat it.")
    return None


async def _successor(node: Function, step: Step, record: EffectRecord) -> EffectRecord | None:
    """A later call that has made this same effect meanwhile, under its key."""
    for other in await Ledger.of(step).equal_to(node, record):
        is_later = other.key == record.key and other.tries > 0
        if is_later and other.status in ("running", "in_doubt"):
            other = await settle(step, other, node.output_type)
        if is_later and other.status == "done":
            step.marks["earlier"] = "A later call has made it."
            step.write("settled", effect="failed", unmade=True)
            return other
    return None


async def take_result(node: Function, step: Step, input: Any, record: EffectRecord) -> Any:
    """As the step's own output, although the function has not been called here."""
    if record.is_late:
        known = await Ledger.of(step).stored(record)
        known.is_late = record.is_late = False
        Ledger.of(step).put(known)
    try:
        result = restore(record.result, node.output_type)
    except (ValidationError, PydanticUserError):
        result = record.result
    return result if "earlier" in step.marks else await node.conclude(step, input, result, Context(step))
