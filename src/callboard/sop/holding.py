"""A move whose action waits for a person: telling that it does, and withdrawing it."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from callboard.base.errors import Rejected
from callboard.base.values import digest
from callboard.core import recovery
from callboard.core.execution import Execution
from callboard.core.step import Scope, Step
from callboard.journal import failures
from callboard.journal.effects import effects_of, is_under
from callboard.journal.records import EffectRecord, Request
from callboard.policies.effects.changed_code import home_of
from callboard.policies.effects.doubts import settle
from callboard.policies.effects.ledger import Ledger
from callboard.sop.reading import Json

GATE = "event"


def gate_of(definition: Json, state: str) -> Json:
    """The payload of a gate, by which a sender checks an event."""
    gate = {"state": state, "events": definition["states"][state]["events"], "unset": definition["unset"]}
    return gate | ({"zone": definition["calendar"]["zone"]} if definition.get("calendar") else {})


async def requests_under(execution: Execution, path: str, ids: Iterable[str]) -> list[Request]:
    await execution.journal.committed()
    found = {request.id: request for request in await execution.store.open_requests(execution.run.id)}
    for answered in (ids := set(ids)) - found.keys():
        if stored := await execution.store.request(answered):
            found[answered] = stored[0]
    return [request for request in found.values() if request.id in ids and is_under(request.path, path)]


def can_be_held(execution: Execution, requests: list[Request], wake_at: float | None, state: Json) -> bool:
    """Nothing goes past an effect in doubt, nor past work that child runs are doing.

    An event that is legal everywhere must also reach a move that sleeps, or waits for an inner case.
    """
    kinds = {request.kind for request in requests}
    is_open = any("everywhere" in event for event in state["events"].values())
    waits = bool(kinds - {GATE}) or (is_open and bool(kinds or wake_at))
    return waits and "unknown_outcome" not in kinds and not execution.run.child_ids


def made_under(path: str, records: Iterable[EffectRecord]) -> list[Json]:
    """The effects of a move that stand, or may."""
    return [
        {name: getattr(record, name) for name in ("tool", "arguments", "status", "result")}
        for record in records
        if record.status not in ("waiting", "declined", "undone")
        and not record.unmade
        and is_under(home_of(record)[0], path)
    ]


async def withdraw(move: Step, reason: str) -> list[Json]:
    """Decline the calls that wait inside a move, and give the effects that it has made.

    It first parks until each effect in doubt is settled, and so is one that failed the case by raising.
    The caller must finish the move before it awaits.
    """
    execution, ledger, made = move.execution, Ledger.of(move), list[Json]()
    await execution.journal.committed()
    found = await effects_of(execution.store, execution.run)
    records = [record for record in found if is_under(home_of(record)[0], move.path)]
    fault = move.outcome and move.outcome.data["error"]["origin"]
    for record in records:
        has_raised = record.path == fault and record.status == "failed" and not record.unmade
        if has_raised or record.status in ("running", "in_doubt"):
            doubt = move.aside(f"doubt:{digest(record.path, record.attempt, length=8)}")
            record = await settle(doubt, record)
        made += made_under(move.path, [record])
    indexed = await ledger.find(run_id=execution.run.id, statuses=["waiting"])

    def declined(record: EffectRecord) -> EffectRecord:
        error = failures.record(Rejected(f"This call to {record.tool} was not made. {reason}"), record.path)
        return dataclasses.replace(record, status="declined", error=error, time=execution.now())

    for record in (declined(record) for record in records if record.status == "waiting"):
        assert record.error is not None
        name = record.path.removeprefix(f"{record.scope}/")
        execution.write(record.scope, name, "failed", {"type": "tool", "error": record.error})
    for row in (row for row in indexed if is_under(row.path, move.path)):
        ledger.put(declined(row))  # which frees its business key
    ledger._past = None
    run = execution.run
    run.cases = {path: case for path, case in run.cases.items() if not is_under(path, move.path)}
    return made


@contextlib.contextmanager
def taking_over(scope: Scope, paths: list[str]) -> Iterator[None]:
    """While a withdrawn move is made anew, a call that equals one of its effects takes that one's result."""
    run = scope.execution.run
    for path in paths:
        scope.execution.is_replay = True
        recovery.displace(scope, path, run.seq)
    try:
        yield
    finally:
        if paths:
            run.learn(displaced={at: kept for at, kept in run.facts["displaced"].items() if at not in paths})
