"""The store's index of effects, as one execution keeps it in step with its journal."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from callboard.base.errors import LeaseLost, StoreError
from callboard.base.threads import background_loop
from callboard.base.values import copy_of, digest, picture
from callboard.core.execution import Execution, Services
from callboard.core.function import Function
from callboard.core.node import log
from callboard.core.step import Step
from callboard.journal import failures
from callboard.journal.effects import absorb, effects_of, fold, status_of
from callboard.journal.entries import Entry
from callboard.journal.records import Answer, EffectRecord, Request, Run
from callboard.journal.store import Store
from callboard.policies.effects.identity import (
    Free,
    Once,
    function_name,
    function_of,
    identity_of,
    is_guarded,
    is_same_function,
    keyed_tool,
    mentions_key,
    recorded_keys,
    variant_of,
)

_LATEST = 50  # of one call's records. Only a model that was stopped for making no progress has had more
_OLD_AT_ONCE = 100
_TELLING = ("request", "settled", "finished")  # entries that change a record, though its status may stay
_KEEP_TRYING_SECONDS = 3600.0
_late: dict[Future[None], tuple[Store, str]] = {}  # outcomes yet to be recorded, with their stores and runs


class Ledger:
    def __init__(self, execution: Execution) -> None:
        # Models' calls, by tool and identity.
        self.passing: dict[tuple[str, str], tuple[Step, asyncio.Event]] = {}
        self._retrying: dict[tuple[str, str, int], Step] = {}
        self.acting: set[str] = set()  # the paths of guarded calls that are running here
        self._execution, self._run, self._store = execution, execution.run, execution.store
        self._written: set[str] = set()  # identities, which the store may not have yet
        self._past: list[EffectRecord] | None = None
        execution.on_close.append(self._save_unwritten)

    @classmethod
    def of(cls, step: Step) -> "Ledger":
        memo = step.execution.memo
        if "ledger" not in memo:
            memo["ledger"] = cls(step.execution)
        return memo["ledger"]  # type: ignore[no-any-return]

    def track(self, node: Function, step: Step, input: Any) -> EffectRecord:
        """The step's record. From now on, each entry that changes it commits together with its index."""
        records = fold(step.entries)
        if not records or records[-1].is_closed:
            records = [EffectRecord(self._run.id, step.path, node.name, self._run.seq, scope=step.scope.path)]
        record = records[-1]
        record.tool, record.function = node.name, function_name(node)
        record.identity = identity_of(node, input)
        record.variant = variant_of(node, self._execution.services)
        if (proposed := step.memo.setdefault("proposed", record.identity)) != record.identity:
            record.proposed = proposed
        record.key, record.withheld = step.idempotency_key, step.inherited.holds_text
        record.guarded |= "guarded" in step.marks
        if step.entries or "assignees" in self._run.facts:
            record.assignee = step.assignee()
        step.memo["effect"] = record
        step.on_write = functools.partial(self._follow, record, Free in node.policies, step)
        return record

    def _follow(self, record: EffectRecord, is_free: bool, step: Step, entry: Entry) -> None:
        before = record.status, record.attempt
        absorb(record, entry)
        if "follows" in entry.data and (earlier := step.memo.pop("supersedes", None)):
            earlier = dataclasses.replace(earlier, status="failed", claims=[])
            earlier.is_settled = earlier.is_superseded = True
            self.put(earlier)
        is_news = before != (record.status, record.attempt) or entry.kind in _TELLING
        if is_news and (record.tries or record.guarded):
            was_doubted = record.tries > 1 or step.count("settled") > 0 or "key" in step.intent
            is_needed = record.status == "failed" or (not is_free and (record.guarded or was_doubted))
            keep = record.status in ("running", "in_doubt") or (record.is_effect and is_needed)
            self.put(dataclasses.replace(record, guarded=False) if is_free else record, keep)

    def put(self, record: EffectRecord, keep: bool = True) -> None:
        """One of this session's, in the next commit."""
        if record.guarded and "guarded" not in self._run.facts:
            self._run.learn(guarded=True)
        if record.status == "in_doubt" and "doubts" not in self._run.facts:
            self._run.learn(doubts=True)
        row = as_row(record)
        self._written.add(row.identity)
        self._execution.journal.changes.effects.append((row, keep))

    def takes_retry(self, record: EffectRecord, step: Step) -> bool:
        """One verdict wakes every step that waits on it, and only the first may make the call."""
        first = self._retrying.setdefault(place_of(record), step)
        if first.path == step.path or (first.outcome is not None and first.started is None):
            self._retrying[place_of(record)] = step
            return True
        return False

    async def find(self, **filters: Any) -> list[EffectRecord]:
        """With all that this execution has written."""
        await self._execution.journal.committed()
        return await self._store.effects(self._run.app, **filters)

    async def equal_to(self, node: Function, record: EffectRecord) -> list[EffectRecord]:
        """The session's other calls of this function with these arguments, latest first."""
        if record.identity in self._written:
            await self._execution.journal.committed()
        services, store, run = self._execution.services, self._store, self._run
        identities = [record.identity, ""]
        while True:
            found = await store.effects(run.app, session=run.session, identities=identities, limit=_LATEST)
            if not (old := [other for other in found if not other.path]):
                break
            await _index(services, old)
        return [
            await self._unless_taken(other) if other.is_late else other
            for other in found
            if (other.run_id, other.path) != (record.run_id, record.path)
            and not other.is_superseded
            and is_same_function(node, other, services.functions)
        ]

    async def _unless_taken(self, late: EffectRecord) -> EffectRecord:
        """A result may be recorded as late although its own step has had it after all."""
        run = await self._store.run(late.run_id)
        for own in fold(await self._store.function_entries(run)) if run else ():
            if place_of(own) == place_of(late) and own.status == "done":
                late.is_late = False
        return late

    async def stored(self, record: EffectRecord) -> EffectRecord:
        """The record with all that has been learnt of it outside its own step."""
        found = await self.find(run_id=record.run_id)
        return next((r for r in found if place_of(r) == place_of(record)), record)

    async def past(self) -> list[EffectRecord]:
        """The run's effects, as they stood when this was first asked."""
        if self._past is None:
            await self._execution.journal.committed()
            found = await effects_of(self._store, self._run)
            self._past = found if self._past is None else self._past
        return self._past

    async def claim(self, record: EffectRecord) -> list[str]:
        """The claims that others hold."""
        services = self._execution.services
        if "indexed" not in services.memo:  # any run from format 1 may have used a key
            for status in ("done", "waiting"):
                while old := await self.find(identities=[""], statuses=[status], limit=_OLD_AT_ONCE):
                    await _index(services, old)
            services.memo["indexed"] = True
        # A claim is safe only once the store shows its run as going on.
        self._execution.journal.changes  # noqa: B018
        await self._execution.journal.committed()
        return await self._store.claim(self._run.app, record)

    def await_late(self, record: EffectRecord, thread: Future[Any]) -> None:
        """Record what a thread comes to, although its step has been cut off and its run may have ended."""
        record, store, run, now = copy_of(record), self._store, self._run, self._execution.now

        async def outcome() -> None:
            await asyncio.wait([waiting := asyncio.wrap_future(thread)])
            if (error := waiting.exception()) is None:
                record.status, record.result, record.error = "done", picture(waiting.result()), None
            else:
                record.error = failures.record(error, record.path)
                record.status = status_of(record.error | {"text": ""}, record.follows)
            record.time = now()
            await _persistently(lambda: _record_late(store, run, [record]))

        _in_background(outcome(), store, run.id)

    def _save_unwritten(self) -> None:
        """The store has failed this execution, but what its functions returned is known."""
        journal, store, run = self._execution.journal, self._store, self._run
        if journal.error is None or isinstance(journal.error, LeaseLost) or not journal.has_acted:
            return  # a writer that was replaced writes nothing more
        lost = [entry for entry in journal.unwritten if entry.data.get("type") == "tool"]

        async def save() -> None:
            kept = [entry for entry in await store.function_entries(run) if entry.seq < lost[0].seq]
            indexed = {(r.path, r.attempt): r for r in await store.effects(run.app, run_id=run.id)}
            known = []
            for found in fold([*kept, *lost]):
                if found.is_effect and found.status == "done" and found.attempt < lost[0].seq <= found.seq:
                    record = indexed.get((found.path, found.attempt), found)
                    record.settle_as(found)
                    known.append(record)
            await _record_late(store, run, known)

        if lost:
            _in_background(_persistently(save), store, run.id)


async def session_effects(services: Services, app: str, session: str) -> list[EffectRecord]:
    """All that the index keeps of a session, latest first."""
    await _index(services, await services.store.effects(app, session=session, identities=[""]))
    return await services.store.effects(app, session=session)


async def late_outcomes(store: Store, seconds: float, run_id: str | None = None) -> None:
    """Give the threads that were left behind in this process a moment, to finish and be recorded."""
    waiting = [late for late, (at, of) in list(_late.items()) if (of == run_id if run_id else at is store)]
    if waiting:
        await asyncio.wait(map(asyncio.wrap_future, waiting), timeout=seconds)


async def questions_about(store: Store, run: Run, record: EffectRecord) -> list[Request]:
    """The session's open requests that ask what became of an effect."""
    requests = await store.inbox(app=run.app, session=run.session)
    return [r for r in requests if r.kind == "unknown_outcome" and r.payload["idempotency_key"] == record.key]


async def answer_alike(store: Store, run: Run, record: EffectRecord, answer: Answer) -> None:
    """Wake whoever else asks about an effect. They go by its record, and not by this answer."""
    for request in await questions_about(store, run, record):
        await store.answer(request.id, answer)


def place_of(record: EffectRecord) -> tuple[str, str, int]:
    """It tells one try from every other."""
    return record.run_id, record.path, record.attempt


def stands(record: EffectRecord) -> bool:
    """Whether it has happened, may have, or may yet."""
    return record.status not in ("declined", "undone") and not record.unmade


def key_of(record: EffectRecord) -> str:
    """For a record that was read from the journal, which has the key only where it is not the step's own."""
    return record.key or digest(record.run_id, record.path, record.fingerprint, length=32)


def as_row(record: EffectRecord) -> EffectRecord:
    """A copy for the index, with what a record that was read from the journal lacks."""
    row = copy_of(record)
    row.identity, row.key = row.identity or digest(row.arguments), key_of(row)
    return row


async def _record_late(store: Store, run: Run, records: list[EffectRecord]) -> None:
    records = list(map(as_row, records))
    for record in records:
        record.is_settled, record.is_late = True, record.status == "done"
    await store.put_effects(records)
    for record in records:
        value = {"result": record.result} if record.status == "done" else "fail"
        await answer_alike(store, run, record, Answer(value, record.time, reason="Its outcome came late."))


async def _persistently(work: Callable[[], Awaitable[None]]) -> None:
    give_up, pause = time.monotonic() + _KEEP_TRYING_SECONDS, 0.1
    while True:
        try:
            return await work()
        except StoreError as error:
            if time.monotonic() > give_up:
                return log.error("The outcome of an effect could not be recorded. %s", error)
        await asyncio.sleep(pause := min(2 * pause, 5))


def _in_background(work: Coroutine[Any, Any, None], store: Store, run_id: str) -> None:
    """On a loop that outlasts the caller's."""
    late = asyncio.run_coroutine_threadsafe(work, background_loop())
    _late[late] = store, run_id
    late.add_done_callback(_late.pop)


async def _index(services: Services, placeholders: list[EffectRecord]) -> None:
    """Runs from format 1 are indexed when first needed, since it takes the app's code."""

    async def index(run_id: str) -> None:
        run = await services.store.run(run_id)
        await services.store.put_effects(await _effects_of_old(services, run) if run else [], indexes=run_id)

    await asyncio.gather(*(index(placeholder.run_id) for placeholder in placeholders))


async def _effects_of_old(services: Services, run: Run) -> list[EffectRecord]:
    records = []
    for record in fold(await services.store.function_entries(run)):
        node = function_of(record, services.functions) or keyed_tool(record.tool)
        record.key, record.identity = key_of(record), digest(record.arguments)
        if node is not None:
            record.identity = identity_of(node, record.arguments, recorded=True)
            record.guarded |= record.tries > 0 and (is_guarded(node) or mentions_key(node))
            record.guarded &= Free not in node.policies
            if Once in node.policies and record.tries:
                record.claims = recorded_keys(node, record.arguments)
        if record.is_effect and (record.guarded or record.status != "done"):
            records.append(record)
    return records
