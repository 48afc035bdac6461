"""The commands that need only the store: looking at runs, ending them, deleting them and copying them."""

import os
import re
import time
from pathlib import Path
from typing import Any, get_args

import click

from callboard.base.errors import CallboardError
from callboard.base.options import require, seconds
from callboard.base.values import count, fields_of, one_line, readable
from callboard.cli.desk import Desk, json_option, store_command, store_option, temporal_option, using
from callboard.cli.display import (
    STATUS_STYLES,
    describe_requests,
    print_effects,
    print_trace,
    print_trail,
    second,
)
from callboard.cli.terminal import command_line, console, plain, print_json, print_table, say
from callboard.core.artifacts import find as find_artifact
from callboard.forking.family import forks_of
from callboard.guardrails import redacted
from callboard.host import cancel_without_code
from callboard.journal.entries import Status
from callboard.journal.records import Artifact, Run
from callboard.journal.store import Removed, Store
from callboard.journal.views import Result, find_run, result_of
from callboard.policies.unstored import OWN_CHECK
from callboard.sop.cases import audit_trail
from callboard.stores import delete_for_good, prune_for_good
from callboard.stores.urls import without_password
from callboard.trace import trace


@store_command(lists=True)
@click.option("--app", help="Only this app's.")
@click.option("--session", help="Only this session's.")
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--limit", default=20, type=click.IntRange(1), show_default=True)
async def runs(store: Store, as_json: bool, **wanted: Any) -> None:
    """List runs, newest first."""
    found = await store.runs(**wanted)
    for run in found:
        run.output = readable(run.output)
    if as_json:
        fields = ("app", "session", "user", "status", "output", "reason", "usage", "created_at", "updated_at")
        return print_json([{"run_id": r.id, **{name: getattr(r, name) for name in fields}} for r in found])
    if not found:
        return say("No runs.")
    headings = ("Run", "Status", "Started", "App", "Session", "Outcome")[: 6 if console.width >= 110 else 5]
    print_table(headings, (_row(run)[: len(headings)] for run in found), unbroken=3)


def _row(run: Run) -> list[Any]:
    status, started = plain(run.status, STATUS_STYLES[run.status]), second(run.created_at).partition("-")[2]
    return [run.id, status, started, run.app, run.session, one_line(run.reason or run.output or "", 60)]


@store_command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--brief", is_flag=True, help="Leave out the prompts, and shorten long values.")
async def show(store: Store, run_id: str | None, brief: bool, as_json: bool) -> None:
    """Show a run's steps, timings, tokens and prompts. The default is the latest run."""
    found = [await find_run(store, run_id)] if run_id else await store.runs(limit=1)
    if not found:
        raise CallboardError("This store has no runs yet.")
    [run] = found
    result, spans = await result_of(store, run), await trace(store, run)
    trail, forks = await audit_trail(store, run), await forks_of(store, run)
    if as_json:
        more = {"app": run.app, "steps": spans, "audit": trail, "forks": forks}
        return print_json(fields_of(result) | more)
    print_trace(run, spans, brief)
    print_effects(result)
    if result.forked_from:
        say(f"Forked from {result.forked_from}")
    for link in forks:
        say(f"Forked at {link['path']} as {link['run_id']}")
    if trail:
        say("\nAudit trail", "bold")
        print_trail(trail)


@store_command()
@click.argument("run_id", metavar="RUN")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Save them in this folder.")
async def artifacts(store: Store, run_id: str, out: Path | None, as_json: bool) -> None:
    """List a run's files, or export them. No file that exists is overwritten."""
    run = await find_run(store, run_id)
    found = [
        (artifact, out and _export(out, artifact, (await find_artifact(store, run, artifact))[1]))
        for artifact in reversed(await store.artifacts(run.id))  # a name goes to its latest version
    ][::-1]
    if as_json:
        return print_json([{**fields_of(artifact), "path": path} for artifact, path in found])
    for file, path in found:
        say(f"{file.id}  {path or file.name}  ({file.media_type}, {count(file.size, 'byte')})")
    if not found:
        say("This run has no artifacts.")


def _export(folder: Path, artifact: Artifact, content: bytes) -> Path:
    name = re.sub(r'[<>:"|?*]', "_", artifact.name)  # Windows reads these as drives, streams or worse
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / name, folder / f"{artifact.id}-{name}"):
            if not os.path.lexists(path):
                path.write_bytes(content)
            if path.is_file() and path.read_bytes() == content:
                return path
    except OSError as error:
        raise CallboardError(f"Cannot write {folder / name}: {error.strerror}.") from None
    raise CallboardError(f"{path} exists, with other content. Choose an empty folder.")


@click.command()
@click.argument("names", metavar="[APP] RUN", nargs=-1, required=True)
@click.option("--undo", is_flag=True, help="Take its effects back, newest first, even if it has failed.")
@click.option("--by", help="Who is cancelling, for the record.")
@click.option("--reason", help="Why, for the record.")
@store_option
@temporal_option
@json_option
def cancel(names: tuple[str, ...], store: str, temporal: str | None, as_json: bool, **order: Any) -> None:
    """End a run, whichever process has it. Without APP, undoing is left to a worker of that app."""
    if len(names) > 2:
        raise click.UsageError("Name one run, with its app before it if you like.")
    app, run_id = names[0] if len(names) == 2 else None, names[-1]

    async def work(opened: Store) -> Result:
        run = await find_run(opened, run_id)
        if (kinds := run.facts.get("redacts")) and order["reason"]:
            if OWN_CHECK in kinds:
                raise CallboardError(
                    "Its app checks a reason before storing it. Name the app: cancel APP RUN."
                )
            order["reason"] = redacted(order["reason"], kinds)
        await cancel_without_code(opened, run, **order)
        return await result_of(opened, await find_run(opened, run_id))

    if app is None:
        result = using(store, work)
    else:
        with Desk(app, store, temporal=temporal) as desk:
            result = desk.advance(desk.runner.cancel(run_id, **order))
    if as_json:
        print_json(result)
    elif result.requests:
        say(f"Run {run_id} is being undone, and waits for a person.")
        describe_requests(result.requests, app or "APP", store)
    elif order["undo"] and app is None:
        say(f"Run {run_id} will be undone by a worker of its app. To do it now:")
        say(f"  {command_line('cancel', 'APP', run_id, '--undo', store=store)}", "dim")
    else:
        say(f"Run {run_id} {'is' if result.status == 'cancelled' else 'had already ended:'} {result.status}.")
        print_effects(result)


@store_command()
@click.option("--older-than", default="30d", show_default=True, metavar="AGE", help="In s, m, h or d.")
@click.option("--app", help="Only this app's.")
@click.option("--dry-run", is_flag=True, help="Only count what would go.")
async def prune(store: Store, older_than: str, app: str | None, dry_run: bool, as_json: bool) -> None:
    """Delete old runs, and give their disk space back.

    Waiting and running runs stay, and so do users' memories and the history of any session still in use.
    """
    before = time.time() - seconds(older_than, or_zero=True)
    removed = await prune_for_good(store, before, app, dry_run)
    _report(removed, "Would delete" if dry_run else "Deleted", f"Nothing to prune at {older_than}.", as_json)


@store_command()
@click.option("--app", required=True, help="The app's name, as `callboard runs` shows it.")
@click.option("--session", help="Delete this session.")
@click.option("--user", help="Delete this user's memories, and every session that has a run of theirs.")
async def delete(store: Store, app: str, session: str | None, user: str | None, as_json: bool) -> None:
    """Delete a session or a user's data for good. Runs that are still going are deleted too."""
    if bool(session) == bool(user):
        raise CallboardError("Give either --session or --user.")
    name = session or user or ""
    removed = await delete_for_good(store, app, "user" if user else "session", name, True)
    nothing = f"The app {app!r} has nothing for {name!r}. `callboard runs --json` shows the names."
    _report(removed, "Deleted", nothing, as_json)


def _report(removed: Removed, verb: str, nothing: str, as_json: bool) -> None:
    if as_json:
        return print_json(removed)
    memories = count(removed.memories, "memory", "memories")
    summary = f"{verb} {count(removed.sessions, 'session')}, {count(removed.runs, 'run')} and {memories}."
    say(nothing if removed == Removed() else summary)


@click.command()
@click.argument("source")
@click.argument("target")
@json_option
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy a SQLite store to PostgreSQL, waiting runs included.

    SOURCE is the store's file, which no process may have open. TARGET is a postgresql:// URL.
    """
    require("cluster", "psycopg")
    from callboard.stores.copying import copy_store

    copied = copy_store(source, target)
    if as_json:
        return print_json(copied)
    memories = count(copied.memories, "memory", "memories")
    runs = f"{count(copied.runs, 'run')} ({copied.unfinished:,} unfinished)"
    say(f"Copied {runs}, {memories} and {count(copied.artifacts, 'artifact')} to {without_password(target)}.")
    advice = f"Use only the new store from now on: a run that also goes on in {source} does its work twice."
    say(advice, "yellow")
