"""A table's rows as runs. Each row is an ordinary run of the app, found again by its key.

So rows share no state, a changed file costs only its changed rows, and `show`, `inbox` and `answer` work on a
row as on any run.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from callboard.cli.desk import Desk
from callboard.core.errors import CallboardError
from callboard.core.records import Request
from callboard.core.results import Result
from callboard.core.usage import Usage
from callboard.core.values import digest, dumps, jsonable
from callboard.models import AuthenticationError, ModelError, QuotaError, RateLimitError, UnavailableError
from callboard.tables.table import Row, is_blank

Standing = Literal["done", "failed", "waiting", "skipped", "not_run"]

_LOOKUPS_AT_ONCE = 200
_OUTAGE_AFTER = 20  # failures in a row that are the model's fault
_OUTAGES = {
    f"{kind.__module__}:{kind.__qualname__}"
    for kind in (ModelError, AuthenticationError, QuotaError, RateLimitError, UnavailableError)
}


@dataclass(frozen=True, slots=True)
class Outcome:
    standing: Standing
    error: str | None = None
    run_id: str | None = None
    output_json: str = "null"  # a fraction of the size of the value itself
    requests: Sequence[Request] = ()

    @property
    def output(self) -> Any:
        return json.loads(self.output_json)


_NOT_RUN = Outcome("not_run", "Not run yet. Run the same command again.")
_SKIPPED = Outcome("skipped", "Skipped: the input is empty.")


class Batch:
    def __init__(
        self,
        desk: Desk,
        name: Any,
        rows: Sequence[Row],
        columns: Sequence[str],
        concurrency: int,
        redo_failed: bool,
    ) -> None:
        self.rows = rows
        self.outcomes = [_NOT_RUN] * len(rows)
        self.counts = dict.fromkeys(get_args(Standing), 0) | {"not_run": len(rows)}
        self.usage = Usage()  # of every row, whichever command ran it
        self.done_earlier = 0
        self.left = 0  # rows that this command has yet to run
        self.halted: str | None = None  # why no more rows are started
        self._desk, self._name, self._columns = desk, name, columns
        self._concurrency, self._redo_failed = concurrency, redo_failed
        self._keys: dict[int, str] = {}  # of the rows that are left
        self._failures_in_a_row = 0

    async def look_up(self) -> None:
        """Find what earlier commands did. This only reads."""
        seen: Counter[str] = Counter()

        async def look_up_row(index: int) -> None:
            row = self.rows[index]
            if all(is_blank(row[name]) for name in self._columns):
                return self._set(index, _SKIPPED)
            content = digest(self._name, self._value(row), length=24)
            seen[content] += 1  # equal rows are run separately, since each may stand for an action
            await self._follow(index, f"batch:{content}:{seen[content]}")

        await self._for_each(range(len(self.rows)), look_up_row, _LOOKUPS_AT_ONCE)
        self.done_earlier, self.left = self.counts["done"], len(self._keys)

    async def run(self) -> None:
        # Failed rows go last, so that they can never keep the others from their turn.
        order = sorted(self._keys, key=lambda index: (self.outcomes[index].standing == "failed", index))
        await self._for_each(order, self._run_row, self._concurrency)

    async def _follow(self, index: int, key: str) -> None:
        """A row that was started over has several runs, whose keys grow by a "+" each time."""
        runner = self._desk.runner
        while run_id := await self._desk.store.keyed(runner.app, key):
            result = await runner.get(run_id)
            self.usage += result.usage
            self._set(index, _outcome(result))
            if self.outcomes[index].standing != "failed":
                break
            key += "+"
        if self.outcomes[index].standing != "done":
            self._keys[index] = key

    async def _run_row(self, index: int) -> None:
        runner, before, key = self._desk.runner, self.outcomes[index], self._keys.pop(index)
        if before.run_id and not (self._redo_failed and before.standing == "failed"):
            used = (await runner.get(before.run_id)).usage
            await self._note(index, await runner.resume(before.run_id), used)
        else:
            try:
                input = runner._intake.fitted(self._value(self.rows[index]))
            except CallboardError as error:
                self._set(index, Outcome("failed", str(error)))
            else:
                await self._note(index, await runner.run(input, key=key), Usage())
        self.left -= 1

    async def _note(self, index: int, result: Result, counted: Usage) -> None:
        self._set(index, _outcome(result))
        self.usage += result.usage + _negative(counted)
        if result.status == "failed" and await self._is_outage(result):
            self._failures_in_a_row += 1
            if self._failures_in_a_row == _OUTAGE_AFTER:
                self.halted = f"Stopped early, because the model failed for {_OUTAGE_AFTER} rows in a row."
        else:
            self._failures_in_a_row = 0

    async def _is_outage(self, result: Result) -> bool:
        entries = await self._desk.store.entries(result.run_id, "")
        return any(entry.kind == "failed" and entry.data["error"]["class"] in _OUTAGES for entry in entries)

    def _value(self, row: Row) -> Any:
        return row[self._columns[0]] if len(self._columns) == 1 else {c: row[c] for c in self._columns}

    def _set(self, index: int, outcome: Outcome) -> None:
        self.counts[self.outcomes[index].standing] -= 1
        self.counts[outcome.standing] += 1
        self.outcomes[index] = outcome

    async def _for_each(
        self, indexes: Iterable[int], act: Callable[[int], Awaitable[None]], limit: int
    ) -> None:
        """After an error, what is under way is still finished."""
        queue = iter(indexes)

        async def worker() -> None:
            try:
                while not self.halted and (index := next(queue, None)) is not None:
                    await act(index)
            except Exception as error:
                self.halted = str(error)
                raise

        workers = [worker() for _ in range(min(limit, len(self.rows)))]
        for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
            raise error


def _outcome(result: Result) -> Outcome:
    if result.status == "done":
        return Outcome("done", output_json=dumps(jsonable(result.output, "The result")))
    if result.status == "running":
        return Outcome("not_run", _NOT_RUN.error, result.run_id)
    if result.status == "waiting":
        waits = " ".join(f"{request.title} ({request.id})" for request in result.requests)
        return Outcome(
            "waiting", f"Waiting: {waits or 'for a timer.'}", result.run_id, requests=result.requests
        )
    return Outcome("failed", result.reason or result.status, result.run_id)


def _negative(usage: Usage) -> Usage:
    return Usage(*(-(getattr(usage, name) or 0) for name in usage.__slots__))
