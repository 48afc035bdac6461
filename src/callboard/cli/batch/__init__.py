"""The `batch` command."""

import asyncio
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from callboard.cli.batch.rows import Batch
from callboard.cli.batch.view import report, show_progress
from callboard.cli.desk import Desk, desk_options
from callboard.cli.terminal import complain
from callboard.core.errors import CallboardError
from callboard.core.sync import wait_for
from callboard.tables import read_table
from callboard.tables.table import ABSENT, Table
from callboard.tables.writing import check_writable, unused_name, write_table


@click.command()
@desk_options
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--column",
    "columns",
    metavar="NAME",
    required=True,
    multiple=True,
    help="The column that holds the input. With several, the input is a dict of them.",
)
@click.option(
    "--out",
    metavar="FILE",
    required=True,
    type=click.Path(path_type=Path),
    help="Where to write: .csv, .tsv, .jsonl or .xlsx.",
)
@click.option("--concurrency", type=click.IntRange(1), default=32, show_default=True, help="Rows at once.")
@click.option("--redo-failed", is_flag=True, help="Start failed rows over, repeating what they already did.")
@click.option("--sheet", metavar="NAME", help="Of a workbook. The default is the first with the column.")
@click.option("--encoding", metavar="NAME", help="Of a text file, where it cannot be told, such as big5.")
def batch(
    file: Path,
    columns: tuple[str, ...],
    out: Path,
    concurrency: int,
    redo_failed: bool,
    sheet: str | None,
    encoding: str | None,
    **options: Any,
) -> None:
    """Run an app on each row of a CSV, TSV, JSONL or xlsx file.

    The same command goes on where it left off, and runs only rows that are new, changed or unfinished.
    """
    if os.path.exists(out) and os.path.exists(file) and out.samefile(file):
        raise CallboardError(f"--out names the input file, {file}. Choose another, so that it is kept.")
    table = read_table(file, *columns, sheet=sheet, encoding=encoding)
    for note in table.notes:
        complain(f"{file}: {note}", "yellow")
    with Desk(**options) as desk:
        check_writable(out)
        name = [os.path.realpath(desk.app) if os.path.exists(desk.app) else desk.app, os.path.realpath(out)]
        work = Batch(desk, name, table.rows, columns, concurrency, redo_failed)
        wait_for(work.look_up())
        with show_progress(work):
            _run_until_interrupted(work)
        added = [unused_name(name, table.columns) for name in ("result", "error")]
        try:
            notes = write_table(out, table.columns + added, _output_rows(table, work))
        except CallboardError as error:
            raise CallboardError(f"{error} The results are stored: run the same command again.") from None
        for note in notes:
            complain(f"{out}: {note}", "yellow")
        report(work, desk, out, added)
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
