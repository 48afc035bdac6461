"""What `batch` shows while it runs, and afterwards."""

from contextlib import AbstractContextManager
from pathlib import Path

from callboard.cli.batch.rows import Batch
from callboard.cli.desk import Desk
from callboard.cli.live import describe_request
from callboard.cli.progress import showing
from callboard.cli.terminal import command_line, complain, print_json, say
from callboard.core.usage import Usage
from callboard.core.values import count, one_line

_SHOWN = 3


def _cost(usage: Usage) -> str:
    return "cost unknown" if usage.cost is None else f"${usage.cost:,.{2 if usage.cost >= 1 else 4}f}"


def show_progress(work: Batch) -> AbstractContextManager[None]:
    total = len(work.rows)

    def status() -> str:
        parts = [f"{total - work.left:,}/{total:,} rows"]
        parts += [f"{work.counts[kind]:,} {kind}" for kind in ("failed", "waiting") if work.counts[kind]]
        return ", ".join([*parts, _cost(work.usage)])

    return showing(total, lambda: total - work.left, status)


def report(work: Batch, desk: Desk, out: Path, added: list[str]) -> None:
    counts = work.counts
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
        complain(f"Row {row.number}{f' and {alike:,} more' if alike else ''}: {one_line(error, 400)}")
    if run_id := next((each.run_id for _, each in failed if each.run_id), None):
        say("The same command retries what is safe to repeat; --redo-failed starts failed rows over.", "dim")
        say(f"To see one: {command_line('show', run_id, store=desk.location)}", "dim")


def _report_waiting(work: Batch, desk: Desk) -> None:
    waits = [(row, r) for row, each in zip(work.rows, work.outcomes, strict=True) for r in each.requests]
    for row, request in waits[:_SHOWN]:
        say(f"Row {row.number}: ", "yellow", end="")
        describe_request(request, desk.app, desk.location)
    if len(waits) > _SHOWN:
        say(f"To see all {len(waits):,}: {command_line('inbox', store=desk.location)}", "dim")
    if any(request.kind == "unknown_outcome" for _, request in waits):
        say("If that function is safe to repeat, mark it @tool(repeatable=True), and nobody is asked.", "dim")
    if work.counts["waiting"]:
        say("Run the same command afterwards, to fill in the rows that wait.", "dim")
