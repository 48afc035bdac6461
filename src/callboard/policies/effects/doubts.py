"""Effects that may or may not have happened: finding out, and holding back whatever would go past them."""

from typing import Any

from pydantic import PydanticUserError

from callboard.base.errors import CallboardError, StepError, Unrecorded
from callboard.base.values import adapter, digest, fields_of
from callboard.core import recovery
from callboard.core.execution import Services
from callboard.core.requests import Asking, history, terms_for
from callboard.core.step import Step
from callboard.journal import failures
from callboard.journal.effects import IN_DOUBT, effects_of, is_under
from callboard.journal.records import Answer, EffectRecord, Run
from callboard.policies.effects.ledger import Ledger, answer_alike, as_row, late_outcomes, session_effects

_LATE_SECONDS = 2.0  # before a person is asked. A result that comes after that answers for them


async def settle(
    step: Step, record: EffectRecord, result_type: Any = Any, afresh: bool = False
) -> EffectRecord:
    """The effect once its outcome is known, by a late result or from a person. Until then the step parks.

    The verdict is kept with the effect, so whichever step asks, there is only one. With `afresh`, a person
    is asked again unless it is known to have happened.
    """
    ledger, execution = Ledger.of(step), step.execution
    is_own = (record.run_id, record.path) == (execution.run.id, step.path)
    other = [record.run_id, record.path, record.attempt, *[step.count("failed")] * afresh]
    key = step.count("retry") if is_own else other
    if not history(step, "unknown_outcome", key):
        await late_outcomes(execution.store, _LATE_SECONDS, record.run_id)
    known = as_row(await ledger.stored(record))
    if known.is_settled and (known.status == "done" or not afresh):
        return known
    terms = terms_for(known.assignee or record.assignee or step.assignee(record.path))
    answer = _asking(step, known, result_type, key).answer(terms)
    _take_verdict(known, answer)
    ledger.put(known)
    await execution.journal.committed()
    await answer_alike(execution.store, execution.run, known, answer)
    return known


def _take_verdict(known: EffectRecord, answer: Answer) -> None:
    if isinstance(answer.value, dict):
        known.status, known.result, known.error = "done", answer.value["result"], None
        known.unmade, known.is_late = False, True
    elif known.status == "done":
        raise marked_as_failed(known, answer)
    else:
        known.status, known.unmade, known.may_retry = "failed", True, answer.value == "retry"
        known.error = failures.record(marked_as_failed(known, answer), known.path)
    known.is_settled, known.time = True, answer.at


def marked_as_failed(record: EffectRecord, answer: Answer) -> StepError:
    verdict = "said that it did not happen" if answer.value == "retry" else "marked it as failed"
    return StepError(f"{record.tool} was interrupted, and a person {verdict}. {answer.reason or ''}".strip())


def error_of(record: EffectRecord) -> Exception:
    """Of one that is settled as not done. Its origin is now the step that raises it."""
    assert record.error is not None
    return failures.rebuild(record.error | {"origin": ""})


def _asking(step: Step, record: EffectRecord, result_type: Any, key: Any) -> Asking:
    try:
        result = adapter(result_type).json_schema()
    except PydanticUserError:
        result = {}
    schema: dict[str, Any] = {"$defs": result.pop("$defs")} if "$defs" in result else {}
    payload = {"tool": record.tool, "arguments": record.arguments, "idempotency_key": record.key}
    choices, fate = ["retry", "fail"], "was interrupted, and may or may not have taken effect"
    advice = 'Answer "retry" to run it again, {"result": ...} if it did finish, or "fail".'
    if record.status == "done":
        choices, fate = ["fail"], "succeeded, but its result could not be stored"
        payload["result"], advice = record.result, 'Answer {"result": ...}, or "fail".'
    elif record.error and IN_DOUBT not in record.error["text"] and not record.unmade:
        payload["error"], fate = record.error["text"], "failed, and may or may not have taken effect"
    schema["anyOf"] = [{"enum": choices}, {**recovery.RESULT, "properties": {"result": result}}]
    return Asking(step, "unknown_outcome", f"{record.tool} {fate}. {advice}", schema, payload, key)


async def must_try_again(step: Step, problem: BaseException) -> bool:
    """Before a fallback of any kind takes a failed step's place: settle each effect in doubt inside it.

    If the failure was only that one was cut off, and it did happen or is to be made again, the step is
    reopened and goes on as if it had not failed.
    """
    if isinstance(problem, Unrecorded):
        raise problem
    run = step.execution.run
    if "doubts" not in run.facts:
        return False
    passed = step.aside(f"doubts:{step.count('retry')}", "value")
    found = [] if passed.entries else await Ledger.of(step).find(run_id=run.id)
    inside = (record for record in found if is_under(record.path, step.path))
    doubts = [r for r in inside if r.status == "in_doubt" or r.is_late or r.may_retry]
    if not doubts:
        return False
    error, is_mended = failures.record(problem, step.path), False
    for record in sorted(doubts, key=lambda record: record.attempt):
        known = await settle(step.aside(f"doubt:{digest(record.path, record.attempt, length=8)}"), record)
        is_cause = IN_DOUBT in error["text"] and is_under(record.path, error["origin"])
        is_mended |= is_cause and (known.status == "done" or known.may_retry)
    if is_mended and await recovery.reopen(step, "run", error):
        return True
    passed.write("note", output=None)
    return False


async def settle_from_outside(services: Services, run: Run, path: str, answer: Answer) -> None:
    """For an effect that its run has gone past, or can no longer ask about."""
    store, value = services.store, answer.value
    if value != "fail" and not (isinstance(value, dict) and value.keys() == {"result"}):
        raise CallboardError(
            f'Say "fail" if it did not happen, or {{"result": ...}} if it did, not {value!r}.'
        )
    raised = (r for r in await effects_of(store, run) if r.status in ("failed", "in_doubt"))
    unsure = {record.path: record for record in raised if not (record.unmade or record.is_superseded)}
    if path not in unsure:
        known = f"Those that did are at: {', '.join(unsure)}." if unsure else "It has none."
        raise CallboardError(f"Run {run.id} has no effect at {path!r} that raised or is in doubt. {known}")
    found = unsure[path]
    rows = (r for r in await session_effects(services, run.app, run.session) if r.run_id == found.run_id)
    record = as_row(next((r for r in rows if (r.path, r.attempt) == (path, found.attempt)), found))
    _take_verdict(record, answer)
    record.verdict = fields_of(answer)
    await store.put_effects([record])
    await answer_alike(store, run, record, answer)
