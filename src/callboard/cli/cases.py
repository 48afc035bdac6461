"""The commands for procedures: opening and watching a case, and sending to, listing and migrating cases."""

import asyncio
import contextlib
import itertools
import shlex
import sys
import threading
import time
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from callboard.base.errors import CallboardError
from callboard.base.options import seconds
from callboard.base.threads import wait_for
from callboard.base.values import as_text, count, dumps, fields_of
from callboard.cli.desk import Desk, desk_command, exit_for, store_command
from callboard.cli.display import age, print_trail, usage
from callboard.cli.terminal import complain, plain, print_json, print_table, say
from callboard.cli.typed import LEAVING, ask, read_answer, read_field, read_fields, read_line, read_pairs
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.journal.views import Result, find_run
from callboard.sop import SOP
from callboard.sop.cases import Case, audit_trail, legal_events, list_cases
from callboard.sop.fields import core_of, holds_files, misfit, with_iso_dates
from callboard.sop.stats import Row, Stats, stats_of

_POLL_SECONDS = 0.25


def run_case(
    desk: Desk, sop: SOP, message: str | None, session: str | None, user: str | None, files: Sequence[str]
) -> Result:
    """With a message, open a case and leave. Without, ask for its fields and stay with it."""
    try:
        given = _ask_for_case(sop, desk.as_json) if message is None else message
    except EOFError:
        raise CallboardError("No case was opened. Give its fields with -m, as JSON.") from None
    run_id = wait_for(desk.runner.start(given, session=session, user=user, files=files))
    follower = _Follower(desk, run_id, user)
    with contextlib.suppress(KeyboardInterrupt):
        wait_for(follower.follow(stay=message is None and not desk.as_json))
    result = wait_for(desk.runner.get(run_id))
    if result.status == "running":
        desk.say_interrupted()
    elif follower.told is None or result.status == "waiting":
        desk.report_case(result, follower.seen)
    return result


def _ask_for_case(sop: SOP, quiet: bool) -> Any:
    if quiet or not sop._fields:
        return ask("" if quiet else f"The fields of a new case of {sop.name}, as JSON: ") or None
    say(f"A new case of {sop.name}. {sop.description}".rstrip(), "bold")
    case: dict[str, Any] = {}
    form = {"properties": sop._fields, "required": []}
    for name, schema in sop._fields.items():
        if holds_files(name, schema):
            say(f"{name} is a file, which --attach gives.", "dim")
            continue
        while (text := ask(_prompt(name, schema))) or "default" not in schema:
            if text.startswith("{") and not case and schema.get("type") != "object":
                return text  # the whole case, as JSON
            value = read_field(text, schema)
            problem = misfit(with_iso_dates({name: value}, form, None), form)
            if not problem or not sys.stdin.isatty():  # a pipe's next line is meant for the next field
                case[name] = value
                break
            complain(problem)
    return case


def _prompt(name: str, schema: dict[str, Any]) -> str:
    hints = [" / ".join(map(as_text, choices))] if (choices := core_of(schema).get("enum")) else []
    if "default" in schema:
        hints.append("optional" if schema["default"] is None else f"default {as_text(schema['default'])}")
    return f"{name} ({', '.join(hints)}): " if hints else f"{name}: "


class _Follower:
    def __init__(self, desk: Desk, run_id: str, user: str | None) -> None:
        self._desk, self._runner, self._run_id, self._user = desk, desk.runner, run_id, user
        self.seen = 0  # rows of the audit trail
        self.told: Any = None  # where the case stood when that was last said
        self._seq = 0

    async def follow(self, stay: bool) -> None:
        await self._during(self._catch_up())
        if not stay:
            return
        say("Type an event with its fields, or just watch. Ctrl-D leaves, and the case stays open.", "dim")
        lines = _lines()
        while (result := await self._tell()).status in ("waiting", "running"):
            try:
                line = await asyncio.wait_for(lines.get(), _POLL_SECONDS)
            except TimeoutError:
                line = ""
            if line is None or line in LEAVING:
                return
            try:
                await self._during(self._act(line, result) if line else self._catch_up())
            except CallboardError as error:
                complain(str(error))

    async def _catch_up(self) -> None:
        run = await self._run()
        if run.due_at is not None and run.due_at <= time.time():
            await self._desk.host.advance(run)

    async def _act(self, line: str, result: Result) -> None:
        if not sys.stdin.isatty():
            say(f"> {line}")
        events = await legal_events(self._desk.store, await self._run())
        name, _, rest = line.partition(" ")
        if result.requests and name not in events:
            request = result.requests[0]
            await self._runner.answer(request.id, read_answer(line, request), by=self._user)
            return
        fields = read_fields(_words(rest.strip(), events.get(name)), events.get(name))
        await self._runner.send(self._run_id, name, fields, by=self._user)

    async def _during(self, work: Any) -> None:
        """Print the case's moves as they happen."""
        task = asyncio.ensure_future(work)
        while not task.done():
            await asyncio.wait([task], timeout=_POLL_SECONDS)
            await self._print_moves()
        await task

    async def _print_moves(self) -> None:
        if not self._desk.as_json and (run := await self._run()).seq != self._seq:
            rows = await audit_trail(self._desk.store, run)
            print_trail(rows[self.seen :])
            self.seen, self._seq = len(rows), run.seq

    async def _tell(self) -> Result:
        await self._print_moves()
        run, result = await self._run(), await self._runner.get(self._run_id)
        standing = (run.state_since, result.status, [request.id for request in result.requests])
        if result.status == run.status != "running" and standing != self.told:
            await self._print_moves()
            self.told = standing
            self._desk.say_standing(run, result)
            for name, schema in (await legal_events(self._desk.store, run)).items():
                say(f"  {name} {usage(schema)}".rstrip(), "cyan")
        return result

    async def _run(self) -> Run:
        return await find_run(self._desk.store, self._run_id)


def _words(text: str, schema: dict[str, Any] | None) -> list[str]:
    """No shell reads this line, so a value runs on to the next field's name without quotes."""
    listed = list(schema["properties"]) if schema else []
    if text.startswith("{") or not text:
        return [text] if text else []
    try:
        parts = shlex.split(text) if '="' in text else text.split()
    except ValueError:
        parts = text.split()
    words: list[str] = []
    for part in parts:
        if "=" in part and (part.partition("=")[0] in listed or not words):
            words.append(part)
        elif words:
            words[-1] += f" {part}"
        else:
            words.append(f"{listed[0]}={part}" if len(listed) == 1 else part)
    return words


def _lines() -> "asyncio.Queue[str | None]":
    """What is typed, then None. A thread reads it, so that timers fire while the prompt is open."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def read() -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the loop or the input has closed
            for line in iter(read_line, None):
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, None)

    threading.Thread(target=read, daemon=True).start()
    return lines


_COLUMNS = ("time", "from", "to", "rule", "actor", "reason", "result", "action", "guard", "fields", "error")


@desk_command()
@click.argument("run_id", metavar="RUN")
@click.argument("event")
@click.argument("fields", metavar="[JSON]", nargs=-1)
@click.option("--id", help="The sender's id for this event. Sent again, it counts once.")
@click.option("--by", help="Who sends it, for the audit trail.")
@click.option("--reason", help="Why, for the audit trail.")
@click.option("--attach", "files", multiple=True, metavar="FILE", help="For a field of type file.")
@click.option("--path", help="Which case is meant, if several in the run take this event.")
@click.option("--move", type=int, help="The case's move as you saw it. If it has moved on, this is refused.")
def send(desk: Desk, run_id: str, event: str, fields: tuple[str, ...], **details: Any) -> None:
    """Send an event to a case, and advance it. Its fields are a JSON object, or NAME=VALUE pairs."""
    run = wait_for(find_run(desk.store, run_id))
    given = read_fields(fields, wait_for(legal_events(desk.store, run)).get(event))
    seen = len(wait_for(audit_trail(desk.store, run)))
    desk.report_case(result := desk.advance(desk.runner.send(run_id, event, given, **details)), seen)
    exit_for(result)


@store_command(lists=True)
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--app", help="Only this app's. It is the procedure's name.")
@click.option("--state", help="Only cases in this state.")
@click.option("--older-than", metavar="AGE", help="Only cases that have been in their state this long: 48h.")
@click.option("--all", "closed", is_flag=True, help="Also cases that have ended.")
@click.option("--audit", is_flag=True, help="The audit trails of the cases, in place of the list.")
@click.option("--stats", is_flag=True, help="Where open cases stick: times by state and by assignee.")
@click.option("--limit", type=click.IntRange(1), help="At most this many. On screen, the default is 50.")
@click.option("--out", type=click.Path(path_type=Path), help="Export to .csv, .tsv, .xlsx, .jsonl or .json.")
async def cases(
    store: Store,
    run_id: str | None,
    app: str | None,
    state: str | None,
    older_than: str | None,
    closed: bool,
    audit: bool,
    stats: bool,
    limit: int | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """List cases, longest in their state first. With RUN, show that case's audit trail."""
    now, least = time.time(), None if older_than is None else seconds(older_than)
    if run_id and run_id.lower().endswith((".yaml", ".yml", ".py")):
        raise click.UsageError("This command needs no app file. Leave it out, or give --app with its name.")
    if stats:
        if run_id or older_than or audit or limit:
            raise click.UsageError("--stats goes only with --app, --state, --all, --out and --json.")
        return _show_stats(await stats_of(store, app, now, state, closed), out, as_json, closed)
    ids = [run_id] if run_id else []
    if not run_id:
        listed = list_cases(store, app, now, state=state, age=least, closed=closed)
        found = await _first(listed, limit or (sys.maxsize if out or as_json else 50), is_asked=bool(limit))
        if not audit:
            return _list(found, now, out, as_json)
        ids = [case.run_id for case in found]
    by_run = {each: await audit_trail(store, await find_run(store, each)) for each in ids}
    if run_id and not by_run[run_id]:
        raise CallboardError(f"Run {run_id} has no procedure in it. `callboard show` gives its steps.")
    rows = [{"run_id": each, **row.model_dump()} for each, trail in by_run.items() for row in trail]
    if out:
        _export(out, ("run_id", *_COLUMNS, "id", "path", "is_move", "values"), rows, "time")
    elif as_json:
        print_json(rows)
    else:
        for each, trail in by_run.items():
            say(f"Case {each}", "bold")
            print_trail(trail)


async def _first(listed: AsyncIterator[Case], most: int, is_asked: bool) -> list[Case]:
    found: list[Case] = []
    async for case in listed:
        if len(found) == most:
            if not is_asked:
                complain(f"These are the oldest {most}. For more, give --limit or --out.", "dim")
            break
        found.append(case)
    return found


def _list(found: list[Case], now: float, out: Path | None, as_json: bool) -> None:
    if out:
        return _export(out, Case.__slots__, list(map(fields_of, found)), "since")
    if as_json:
        return print_json(found)
    if not found:
        return say("No cases.")
    rows = ([c.run_id, c.app, c.state, age(now - c.since), _status(c), c.move] for c in found)
    print_table(("Run", "App", "State", "For", "Status", "Move"), rows)


def _status(case: Case) -> Text:
    if case.overdue and case.status == "waiting":
        return plain("overdue", "yellow")
    return plain(case.status, "red" if case.status in ("failed", "stopped") else "")


def _show_stats(stats: Stats, out: Path | None, as_json: bool, closed: bool) -> None:
    groups = {"state": stats["states"], "assignee": stats["assignees"]}
    if out:
        rows = [{"by": kind, **row} for kind, group in groups.items() for row in group]
        return _export(out, ("by", *Row.__annotations__), rows)
    if as_json:
        return print_json(stats)
    if not stats["states"]:
        return say("No cases." if closed else "No open cases. Add --all for the past.")
    lines: list[list[Any]] = list(map(_figures, stats["states"]))
    if stats["assignees"]:
        lines += [[], [plain("Assignee", "bold")], *map(_figures, stats["assignees"])]
    print_table(("State", "Cases", "Median", "Slowest tenth", "Overdue"), lines, unbroken=0, justify="right")


def _figures(row: Row) -> list[Any]:
    late = plain(f"{max(row['overdue'], 0.01):.0%}", "yellow") if row["overdue"] else "0%"
    return [row["name"] or "(anyone)", f"{row['count']:,}", age(row["median"]), age(row["p90"]), late]


def _export(path: Path, columns: tuple[str, ...], rows: list[dict[str, Any]], *times: str) -> None:
    from callboard.tables.writing import check_writable, write_table

    for row, key in itertools.product(rows, times):
        row[key] = datetime.fromtimestamp(row[key]).astimezone().isoformat(timespec="seconds")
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


@desk_command()
@click.argument("run_ids", metavar="[RUN]...", nargs=-1)
@click.option("--state", "renamed", multiple=True, metavar="OLD=NEW", help="Where the cases in a state go.")
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@click.option("--by", help="Who moves them, for the audit trail.")
def migrate(
    desk: Desk, run_ids: tuple[str, ...], renamed: tuple[str, ...], dry_run: bool, by: str | None
) -> None:
    """Move open cases to the app's present definition. Exits with 1 if some cannot move."""
    states = read_pairs(renamed, "--state OLD=NEW")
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
