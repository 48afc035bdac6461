"""`ctx.calls`: the session's finished calls. Few apps ask, so they are read only when one does."""

import asyncio
import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.values import canonical
from callboard.core.execution import Execution
from callboard.core.step import Step
from callboard.journal.effects import effect_of, fold
from callboard.journal.entries import Entry
from callboard.journal.records import EffectRecord
from callboard.policies.effects.identity import function_of, plain
from callboard.policies.effects.ledger import place_of


def calls(step: Step, name: str | None, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """The fields of each `Effect`. An `@node` function counts only when it is asked for by name."""
    if not (name is None or isinstance(name := getattr(name, "name", getattr(name, "__name__", name)), str)):
        raise CallboardError(f"ctx.calls takes the name of a tool, not {name!r}.")
    execution, found = step.execution, []
    for record in execution.memo.setdefault("calls", _Calls(execution)).finished(with_nodes=name is not None):
        if name in (None, record.tool):
            node = function_of(record, execution.services.functions) if arguments else None
            given = record.arguments if isinstance(record.arguments, dict) else {}
            given = (canonical(node.defaults) if node else {}) | given
            if all(key in given and _is_equal(given[key], value) for key, value in arguments.items()):
                found.append(dataclasses.asdict(effect_of(record)))
    return found


def _is_equal(recorded: Any, value: Any) -> bool:
    return bool(plain(recorded) == plain(value) or recorded == canonical(value))


class _Calls:
    """Only the run that holds the session's lease adds to them, so the others' are read once."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._lock = execution, threading.Lock()
        self._others: list[list[Entry]] | None = None
        self._own: dict[int, Entry] = {}
        self._read = 0
        self._settled: dict[Any, EffectRecord] = {}

    def finished(self, with_nodes: bool) -> list[EffectRecord]:
        journal = self._execution.journal
        with self._lock, ThreadPoolExecutor(1) as thread:  # a rule is no coroutine, and cannot await
            unwritten = journal.unwritten
            thread.submit(lambda: asyncio.run(self._load())).result()
            self._keep([*unwritten, *journal.unwritten])
            runs = [*(self._others or ()), [self._own[seq] for seq in sorted(self._own)]]
        records, types = [], ("tool", "node") if with_nodes else ("tool",)
        for entries in runs:
            helpers = {entry.path for entry in entries if "helper" in entry.data}
            chosen = (e for e in entries if e.path not in helpers and e.data["type"] in types)
            for record in fold(chosen):
                if known := self._settled.get(place_of(record)):
                    record.settle_as(known)
                records += [record] * (record.status == "done" and "~undo" not in record.path)
        return sorted(records, key=lambda record: record.time)

    async def _load(self) -> None:
        store, run = self._execution.store, self._execution.run
        if self._others is None:
            runs = await store.runs(app=run.app, session=run.session, limit=sys.maxsize)
            others = [other for other in runs if other.id != run.id]
            self._others = []
            for other in reversed(others):
                # What a fork copies of an earlier run is only its conversation.
                while other.forked_from and "forked_at" not in other.facts:
                    if (source := await store.run(other.forked_from[-1])) is None:
                        break
                    other = source
                self._others.append(await store.function_entries(other, with_nodes=True))
        new = await store.entries(run.id, after=self._read)
        self._keep(new)
        self._read = new[-1].seq if new else self._read
        known = await store.effects(run.app, session=run.session, statuses=["done", "undone"])
        self._settled = {place_of(record): record for record in known if record.is_settled}

    def _keep(self, entries: list[Entry]) -> None:
        self._own |= {entry.seq: entry for entry in entries if entry.data.get("type") in ("tool", "node")}
