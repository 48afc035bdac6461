"""The commands for procedures: sending events, listing cases, and migrating them."""

import sys
import time
from pathlib import Path
from typing import Any

import click
from rich.table import Table

from callboard.cli.desk import Desk, desk_options, exit_for
from callboard.cli.inspecting import listing, using
from callboard.cli.terminal import complain, console, json_option, plain, print_json, say, store_option
from callboard.cli.trail import age, local_time, print_trail
from callboard.cli.typed import read_fields, read_pairs
from callboard.core.durations import seconds
from callboard.core.errors import CallboardError
from callboard.core.results import find_run
from callboard.core.store import Store
from callboard.core.sync import wait_for
from callboard.core.values import count, dumps
from callboard.sop import views

_COLUMNS = ("time", "from", "to", "rule", "actor", "reason", "result", "action", "guard", "fields", "error")


@click.command()
@desk_options
@click.argument("run_id", metavar="RUN")
@click.argument("event")
@click.argument("fields", metavar="[JSON]", nargs=-1)
@click.option("--id", "event_id", help="The sender's id for this event. Sent again, it counts once.")
@click.option("--by", help="Who sends it, for the audit trail.")
@click.option("--reason", help="Why, for the audit trail.")
@click.option("--attach", "files", multiple=True, metavar="FILE", help="For a field of type file.")
@click.option("--path", help="Which case is meant, if several in the run take this event.")
def send(
    run_id: str,
    event: str,
    fields: tuple[str, ...],
    event_id: str | None,
    by: str | None,
    reason: str | None,
    files: tuple[str, ...],
    path: str | None,
    **options: Any,
) -> None:
    """Send an event to a case, and advance it. Its fields are a JSON object, or NAME=VALUE pairs."""
    with Desk(**options) as desk:
        run = wait_for(find_run(desk.store, run_id))
        known = wait_for(views.legal_events(desk.store, run)).get(event)
        seen = len(wait_for(views.audit(desk.store, run)))
        given = read_fields(fields, known)
        result = desk.advance(
            desk.runner.send(run_id, event, given, id=event_id, by=by, reason=reason, files=files, path=path)
        )
        desk.report_case(result, seen)
        exit_for(result)


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--app", help="Only this app's. It is the procedure's name.")
@click.option("--state", help="Only cases in this state.")
@click.option("--older-than", metavar="AGE", help="Only cases that have been in their state this long: 48h.")
@click.option("--all", "closed", is_flag=True, help="Also cases that have ended.")
@click.option("--audit", is_flag=True, help="The audit trails of the cases, in place of the list.")
@click.option("--limit", type=click.IntRange(1), help="At most this many. On screen, the default is 50.")
@click.option("--out", type=click.Path(path_type=Path), help="Export to .csv, .tsv, .xlsx, .jsonl or .json.")
@store_option
@json_option
def cases(
    run_id: str | None,
    app: str | None,
    state: str | None,
    older_than: str | None,
    closed: bool,
    audit: bool,
    limit: int | None,
    out: Path | None,
    store: str,
    as_json: bool,
) -> None:
    """List cases, longest in their state first. With RUN, show that case's audit trail."""
    now, least = time.time(), None if older_than is None else seconds(older_than)
    most = limit or (sys.maxsize if out or as_json else 50)

    async def read(opened: Store) -> list[views.Case]:
        found: list[views.Case] = []
        async for case in views.cases(opened, app, now, state=state, age=least, closed=closed):
            found.append(case)
            if len(found) > most:
                break
        return found

    async def trails(opened: Store, ids: list[str]) -> dict[str, list[views.Transition]]:
        return {each: await views.audit(opened, await find_run(opened, each)) for each in ids}

    found = [] if run_id else listing(store, read)
    if len(found) > most and not limit:
        complain(f"These are the oldest {most}. For more, give --limit or --out.", "dim")
    ids = [run_id] if run_id else [case.run_id for case in found[:most]]
    if not (run_id or audit):
        return _list(found[:most], now, out, as_json)
    by_run = using(store, lambda opened: trails(opened, ids)) if ids else {}
    if run_id and not by_run[run_id]:
        raise CallboardError(f"Run {run_id} has no procedure in it. `callboard show` gives its steps.")
    rows = [{"run_id": each, **row.model_dump()} for each, trail in by_run.items() for row in trail]
    if out:
        _export(out, ("run_id", *_COLUMNS, "id", "path"), rows, "time")
    elif as_json:
        print_json(rows)
    else:
        for each, trail in by_run.items():
            say(f"Case {each}", "bold")
            print_trail(trail)


def _list(found: list[views.Case], now: float, out: Path | None, as_json: bool) -> None:
    if out:
        columns = views.Case.__slots__
        return _export(
            out, columns, [{name: getattr(case, name) for name in columns} for case in found], "since"
        )
    if as_json:
        return print_json(found)
    if not found:
        return say("No cases.")
    table = Table("Run", "App", "State", "For", "Status", box=None, pad_edge=False, header_style="bold")
    for column in table.columns:
        column.overflow, column.no_wrap = "fold", column.header == "Run"
    for case in found:
        is_late = case.overdue and case.status == "waiting"
        style = "yellow" if is_late else "red" if case.status in ("failed", "stopped") else ""
        status = plain("overdue" if is_late else case.status, style)
        table.add_row(case.run_id, plain(case.app), plain(case.state), age(now - case.since), status)
    console.print(table)


def _export(path: Path, columns: tuple[str, ...], rows: list[dict[str, Any]], time_column: str) -> None:
    from callboard.tables.writing import check_writable, write_table

    rows = [row | {time_column: local_time(row[time_column]).isoformat(timespec="seconds")} for row in rows]
    if path.suffix.lower() == ".json":
        try:
            path.write_text(f"{dumps(rows)}\n", encoding="utf-8")
        except OSError as error:
            raise CallboardError(f"Cannot write {path}: {error.strerror}.") from None
    else:
        check_writable(path)
        for note in write_table(path, columns, ([row[name] for name in columns] for row in rows)):
            complain(note, "yellow")
    say(f"Wrote {count(len(rows), 'row')} to {path}.")


@click.command()
@desk_options
@click.argument("run_ids", metavar="[RUN]...", nargs=-1)
@click.option("--state", "renamed", multiple=True, metavar="OLD=NEW", help="Where the cases in a state go.")
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@click.option("--by", help="Who moves them, for the audit trail.")
def migrate(
    run_ids: tuple[str, ...], renamed: tuple[str, ...], dry_run: bool, by: str | None, **options: Any
) -> None:
    """Move open cases to the app's present definition. Exits with 1 if some cannot move."""
    states = read_pairs(renamed, "--state OLD=NEW")
    with Desk(**options) as desk:
        done = desk.advance(desk.runner.migrate(run_ids or None, states=states, dry_run=dry_run, by=by))
    blocked = sum(one.outcome == "blocked" for one in done)
    if desk.as_json:
        print_json(done)
    elif not done:
        say("No open case is on an older definition.")
    else:
        for one in done:
            where = one.state if one.to == one.state else f"{one.state} → {one.to}"
            line = f"{one.run_id}  {where}: {one.outcome}. {one.note}"
            say(line.rstrip(), "red" if one.outcome == "blocked" else "")
        moved = f"{count(len(done) - blocked, 'case')} {'would move' if dry_run else 'moved'}"
        say(f"{moved}, {blocked:,} blocked.{' Nothing was changed.' if dry_run else ''}")
    sys.exit(int(blocked > 0))
