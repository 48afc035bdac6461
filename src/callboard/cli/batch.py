"""The `batch` command. Each row of a table is an ordinary run of the app, found again by its key.

So rows share no state, a changed file costs only its changed rows, and `show`, `inbox` and `answer` work on a
row as on any run.
"""

import asyncio
import json
import os
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import click

from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.base.values import as_text, count, digest, dumps, jsonable, one_line
from callboard.cli.desk import Desk, desk_command
from callboard.cli.display import describe_requests
from callboard.cli.terminal import command_line, complain, print_json, say, showing
from callboard.journal import failures
from callboard.journal.budget import Usage
from callboard.journal.effects import effects_of
from callboard.journal.records import Request
from callboard.journal.views import Result, find_run
from callboard.models import AuthenticationError, ModelError, QuotaError, RateLimitError, UnavailableError
from callboard.stores.sql.removal import BATCH_ROW, REMOVED
from callboard.tables import read_table
from callboard.tables.table import ABSENT, Row, Table, is_blank
from callboard.tables.writing import check_writable, unused_name, write_table

Standing = Literal["done", "failed", "waiting", "skipped", "not_run"]

_LOOKUPS_AT_ONCE = 200
_OUTAGE_AFTER = 20  # failures in a row that are the model's fault
_OUTAGES = (ModelError, AuthenticationError, QuotaError, RateLimitError, UnavailableError)


@dataclass(frozen=True, slots=True)
class Outcome:
    standing: Standing
    error: str | None = None
    run_id: str | None = None
    output_json: str = "null"  # a fraction of the size of the value itself
    requests: Sequence[Request] = ()
    cell: Any = None  # in place of the output, where only the earlier output file has that

    @property
    def output(self) -> Any:
        return json.loads(self.output_json) if self.cell is None else self.cell


_UNFINISHED = _WAITING, _NOT_YET = "Waiting: ", "Not run yet. Run the same command again."
_NOT_RUN = Outcome("not_run", _NOT_YET)
_PRUNED = Outcome("failed", "Its run has been pruned.")  # until the output file says how it ended
_SKIPPED = Outcome("skipped", "Skipped: the input is empty.")


class Batch:
    def __init__(
        self, desk: Desk, out: Path, table: Table, columns: Sequence[str], concurrency: int, redo_failed: bool
    ) -> None:
        self.rows = rows = table.rows
        self.out, self.added = out, [unused_name(name, table.columns) for name in ("result", "error")]
        self.outcomes = [_NOT_RUN] * len(rows)
        self.counts = dict.fromkeys(get_args(Standing), 0) | {"not_run": len(rows)}
        self.usage = Usage()  # of every row, whichever command ran it
        self.done_earlier = 0
        self.left = 0  # rows that this command has yet to run
        self.halted: str | None = None  # why no more rows are started
        app = os.path.realpath(desk.app) if os.path.exists(desk.app) else desk.app
        self._desk, self._name, self._columns = desk, [app, os.path.realpath(out)], columns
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
            await self._follow(index, f"{BATCH_ROW}{content}:{seen[content]}")

        await self._for_each(range(len(self.rows)), look_up_row, _LOOKUPS_AT_ONCE)
        if _PRUNED in self.outcomes:
            self._take_over()
        elif self.counts["not_run"] + self.counts["skipped"] == len(self.rows):
            await self._refuse_if_moved()
        self.done_earlier, self.left = self.counts["done"], len(self._keys)

    async def _refuse_if_moved(self) -> None:
        """A batch goes by its paths, so after a move or a renaming all its rows look new."""
        desk, out, (_, error) = self._desk, self.out, self.added
        if not (out.exists() and await desk.store.runs(app=desk.runner.app, limit=1)):
            return
        try:
            written = read_table(out, *self._columns, *self.added).rows
        except CallboardError:  # no batch wrote it
            return
        done = {self._as_written(row) for row in written if not row[error]}
        if any(self._as_written(self.rows[index]) in done for index in self._keys):
            raise CallboardError(
                f"{out} has results for these rows, from a batch whose app or output was at another path. "
                "Nothing was run. Move them back to go on, or give another --out to run every row again."
            )

    def _take_over(self) -> None:
        """A row whose run was pruned is not run again. It keeps its cells in the output file."""
        out, (result, error), lost = self.out, self.added, []
        table = read_table(out, *self._columns, *self.added) if out.exists() else Table([])
        written: dict[Any, list[Row]] = {}
        for row in reversed(table.rows):
            written.setdefault(self._as_written(row), []).append(row)
        for index, row in enumerate(self.rows):
            equals = written.get(self._as_written(row))
            earlier = equals.pop() if equals else None
            if self.outcomes[index] is not _PRUNED:
                continue
            problem = earlier and earlier[error]
            if earlier is None or (problem or "").startswith(_UNFINISHED):  # it has ended since
                lost.append(row.number)
                continue
            cell = dict(zip(table.columns, earlier.cells, strict=False)).get(result)
            self._set(index, Outcome("failed", problem) if problem else Outcome("done", cell=cell))
            if not (problem and self._redo_failed):
                del self._keys[index]
        if lost:
            raise CallboardError(
                f"Row {lost[0]}{_and_more(len(lost) - 1)} ran before, in a run that has since been pruned or "
                f"deleted, and {out} does not say how it ended. Nothing was run. Put back the file that says "
                "so, or take such rows out of the input. Another --out would run every row again."
            )

    def _as_written(self, row: Row) -> tuple[str, ...]:
        """Its input, alike in every format: a CSV file has only text, and guards a formula with a quote."""
        return tuple("" if row[name] is None else as_text(row[name]).lstrip("' ") for name in self._columns)

    async def run(self) -> None:
        # Failed rows go last, so that they can never keep the others from their turn.
        order = sorted(self._keys, key=lambda index: (self.outcomes[index].standing == "failed", index))
        await self._for_each(order, self._run_row, self._concurrency)

    async def _follow(self, index: int, key: str) -> None:
        """A row that was started over has several runs, whose keys grow by a "+" each time."""
        runner, store = self._desk.runner, self._desk.store
        while True:
            if run_id := await store.keyed(runner.app, key):
                result = await runner.get(run_id)
                self.usage += result.usage
                self._set(index, _outcome(result))
            elif await store.keyed(runner.app, REMOVED + key):
                self._set(index, _PRUNED)
            else:
                break
            if self.outcomes[index].standing != "failed":
                break
            key += "+"
        if self.outcomes[index].standing != "done":
            self._keys[index] = key

    async def _run_row(self, index: int) -> None:
        runner, before, key = self._desk.runner, self.outcomes[index], self._keys.pop(index)
        if before.run_id and not (self._redo_failed and before.standing == "failed"):
            result = await runner.get(before.run_id)
            # Resuming would put each such row to a person.
            is_kept = result.status == "failed" and await self._may_have_acted(result)
            await self._note(index, result if is_kept else await runner.resume(before.run_id), result.usage)
        else:
            try:
                input = self._desk.host.fitted(self._value(self.rows[index]))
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

    async def _may_have_acted(self, result: Result) -> bool:
        """Whether the row failed in a function that is not repeatable."""
        store = self._desk.store
        made = await effects_of(store, await find_run(store, result.run_id))
        return any(r.error and r.error["text"] == result.reason and not r.repeatable for r in made)

    async def _is_outage(self, result: Result) -> bool:
        entries = await self._desk.store.entries(result.run_id, "")
        errors = (failures.rebuild(entry.data["error"]) for entry in entries if entry.kind == "failed")
        return any(type(error) in _OUTAGES for error in errors)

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
        return Outcome("not_run", _NOT_YET, result.run_id)
    if result.status == "waiting":
        waits = " ".join(f"{request.title} ({request.id})" for request in result.requests)
        text = _WAITING + (waits or "for a timer.")
        return Outcome("waiting", text, result.run_id, requests=result.requests)
    return Outcome("failed", result.reason or result.status, result.run_id)


def _negative(usage: Usage) -> Usage:
    return Usage(*(-(getattr(usage, name) or 0) for name in usage.__slots__))


_SHOWN = 3
_FILE = click.Path(dir_okay=False, path_type=Path)


def _and_more(others: int) -> str:
    return f" and {others:,} more" if others else ""


def _cost(usage: Usage) -> str:
    return "cost unknown" if usage.cost is None else f"${usage.cost:,.{2 if usage.cost >= 1 else 4}f}"


def show_progress(work: Batch) -> AbstractContextManager[None]:
    total = len(work.rows)

    def status() -> str:
        parts = [f"{total - work.left:,}/{total:,} rows"]
        parts += [f"{work.counts[kind]:,} {kind}" for kind in ("failed", "waiting") if work.counts[kind]]
        return ", ".join([*parts, _cost(work.usage)])

    return showing(total, lambda: total - work.left, status)


def report(work: Batch, desk: Desk) -> None:
    counts, out, added = work.counts, work.out, work.added
    if work.halted:
        complain(f"{work.halted} Run the same command to go on.", "yellow")
    if desk.as_json:
        summary = {"out": str(out), "rows": len(work.rows), **counts, "done_earlier": work.done_earlier}
        return print_json({**summary, "columns": added, "usage": work.usage})
    tally = ", ".join(f"{n:,} {standing.replace('_', ' ')}" for standing, n in counts.items() if n)
    say(f"Wrote {count(len(work.rows), 'row')} to {out}{': ' if tally else ''}{tally}.")
    if work.usage.model_calls:
        say(f"{count(work.usage.model_calls, 'model call')}, {_cost(work.usage)}.")
    if work.done_earlier:
        say(
            f"{count(work.done_earlier, 'result')} came from an earlier run of this batch. After changing "
            "the app or the model, give another --out to run every row afresh.",
            "dim",
        )
    if added != ["result", "error"]:
        say(f"The input already had such a name, so the new columns are {' and '.join(added)}.", "dim")
    _report_failed(work, desk)
    _report_waiting(work, desk)


def _report_failed(work: Batch, desk: Desk) -> None:
    failed = [
        (row, each) for row, each in zip(work.rows, work.outcomes, strict=True) if each.standing == "failed"
    ]
    first_by_error = {each.error: row for row, each in reversed(failed)}
    for error, row in sorted(first_by_error.items(), key=lambda item: item[1].number)[:_SHOWN]:
        alike = sum(each.error == error for _, each in failed) - 1
        complain(f"Row {row.number}{_and_more(alike)}: {one_line(error, 400)}")
    if run_id := next((each.run_id for _, each in failed if each.run_id), None):
        say("The same command retries what is safe to repeat; --redo-failed starts failed rows over.", "dim")
        say(f"To see one: {command_line('show', run_id, store=desk.location)}", "dim")


def _report_waiting(work: Batch, desk: Desk) -> None:
    waits = [(row, r) for row, each in zip(work.rows, work.outcomes, strict=True) for r in each.requests]
    for row, request in waits[:_SHOWN]:
        say(f"Row {row.number}: ", "yellow", end="")
        describe_requests([request], desk.app, desk.location)
    if len(waits) > _SHOWN:
        say(f"To see all {len(waits):,}: {command_line('inbox', store=desk.location)}", "dim")
    if any(request.kind == "unknown_outcome" for _, request in waits):
        say("If that function is safe to repeat, mark it @tool(repeatable=True), and nobody is asked.", "dim")
    if work.counts["waiting"]:
        say("Run the same command afterwards, to fill in the rows that wait.", "dim")


@desk_command()
@click.argument("file", type=_FILE)
@click.option(
    "--column",
    "columns",
    metavar="NAME",
    required=True,
    multiple=True,
    help="The input. Several make a dict.",
)
@click.option("--out", required=True, type=_FILE, help="Where to write: .csv, .tsv, .jsonl or .xlsx.")
@click.option("--concurrency", type=click.IntRange(1), default=32, show_default=True, help="Rows at once.")
@click.option("--redo-failed", is_flag=True, help="Start failed rows over, repeating what they already did.")
@click.option("--sheet", metavar="NAME", help="Of a workbook. The default is the first with the column.")
@click.option("--encoding", metavar="NAME", help="Of a text file, where it cannot be told, such as big5.")
def batch(desk: Desk, file: Path, out: Path, sheet: str | None, encoding: str | None, **options: Any) -> None:
    """Run an app on each row of a CSV, TSV or JSONL file, or of a workbook.

    The same command goes on where it left off, and runs only rows that are new, changed or unfinished.
    """
    if os.path.exists(out) and os.path.exists(file) and out.samefile(file):
        raise CallboardError(f"--out names the input file, {file}. Choose another, so that it is kept.")
    table = read_table(file, *options["columns"], sheet=sheet, encoding=encoding)
    for note in table.notes:
        complain(f"{file}: {note}", "yellow")
    check_writable(out)
    work = Batch(desk, out, table, **options)
    wait_for(work.look_up())
    with show_progress(work):
        _run_until_interrupted(work)
    try:
        notes = write_table(out, table.columns + work.added, _output_rows(table, work))
    except CallboardError as error:
        raise CallboardError(f"{error} The results are stored: run the same command again.") from None
    for note in notes:
        complain(f"{out}: {note}", "yellow")
    report(work, desk)
    sys.exit(int(bool(work.counts["failed"] or work.counts["not_run"])))


def _run_until_interrupted(work: Batch) -> None:
    """Cutting a function off would leave its outcome unknown, so the first Ctrl-C only stops new rows."""

    async def start() -> asyncio.Task[None]:
        return asyncio.create_task(work.run())

    async def finish(task: asyncio.Task[None]) -> None:
        await asyncio.shield(task)

    task = wait_for(start())
    try:
        wait_for(finish(task))
    except KeyboardInterrupt:
        work.halted = "Interrupted."
        complain("Finishing the rows that are under way. Press Ctrl-C again to leave them.", "yellow")
        wait_for(finish(task))


def _output_rows(table: Table, work: Batch) -> Iterator[list[Any]]:
    width = len(table.columns)
    for row, outcome in zip(table, work.outcomes, strict=True):
        yield [*row.cells[:width], *[ABSENT] * (width - len(row.cells)), outcome.output, outcome.error]
