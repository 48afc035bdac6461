"""The commands that need only the store."""

import dataclasses
import os
import re
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from rich.table import Table

from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.base.values import count, one_line
from callboard.cli.desk import Desk
from callboard.cli.display import STATUS_STYLES, describe_request, print_effects, print_trace, print_trail
from callboard.cli.terminal import (
    command_line,
    complain,
    console,
    json_option,
    plain,
    print_json,
    say,
    store_option,
    temporal_option,
)
from callboard.core.artifacts import find as find_artifact
from callboard.forking.family import forks_of
from callboard.guardrails import redacted
from callboard.host import cancel_without_code
from callboard.journal.entries import Status
from callboard.journal.records import Artifact, Run
from callboard.journal.store import Store
from callboard.journal.views import Result, find_run, result_of
from callboard.policies.unstored import OWN_CHECK
from callboard.sop import Transition
from callboard.sop.cases import audit_trail
from callboard.stores import open_store
from callboard.trace import Span, trace

T = TypeVar("T")


def using(location: str, work: Callable[[Store], Awaitable[T]]) -> T:
    async def use() -> T:
        store = open_store(location, create=False)
        try:
            return await work(store)
        finally:
            await store.close()

    return wait_for(use())


def listing(location: str, work: Callable[[Store], Awaitable[list[T]]]) -> list[T]:
    if "://" not in location and location != "memory" and not os.path.exists(os.path.expanduser(location)):
        complain(f"There is no store at {location} yet.", "dim")
        return []
    return using(location, work)


@click.command()
@click.option("--app", help="Only this app's.")
@click.option("--session", help="Only this session's.")
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--limit", default=20, type=click.IntRange(1), show_default=True)
@store_option
@json_option
def runs(
    app: str | None, session: str | None, status: str | None, limit: int, store: str, as_json: bool
) -> None:
    """List runs, newest first."""
    found = listing(store, lambda opened: opened.runs(app=app, session=session, status=status, limit=limit))
    if as_json:
        fields = ("app", "session", "user", "status", "output", "reason", "usage", "created_at", "updated_at")
        return print_json(
            [{"run_id": run.id, **{name: getattr(run, name) for name in fields}} for run in found]
        )
    if not found:
        return say("No runs.")
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("Run", "Status", "Started", "App", "Session"):
        table.add_column(heading, no_wrap=heading in ("Run", "Status", "Started"), overflow="fold")
    is_wide = console.width >= 110
    if is_wide:
        table.add_column("Outcome")
    for run in found:
        started = f"{datetime.fromtimestamp(run.created_at):%m-%d %H:%M:%S}"
        outcome = [plain(one_line(run.reason or run.output or "", 60))] if is_wide else []
        status_text = plain(run.status, STATUS_STYLES[run.status])
        table.add_row(run.id, status_text, started, plain(run.app), plain(run.session), *outcome)
    console.print(table)


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--brief", is_flag=True, help="Leave out the prompts, and shorten long values.")
@store_option
@json_option
def show(run_id: str | None, brief: bool, store: str, as_json: bool) -> None:
    """Show a run's steps, timings, tokens and prompts. The default is the latest run."""

    async def read(opened: Store) -> tuple[Run, Result, list[Span], list[Transition], list[dict[str, str]]]:
        found = [await find_run(opened, run_id)] if run_id else await opened.runs(limit=1)
        if not found:
            raise CallboardError("This store has no runs yet.")
        run = found[0]
        result, spans = await result_of(opened, run), await trace(opened, run)
        return run, result, spans, await audit_trail(opened, run), await forks_of(opened, run)

    run, result, spans, trail, forks = using(store, read)
    if as_json:
        fields = {name: getattr(result, name) for name in Result.__slots__}
        print_json({**fields, "app": run.app, "steps": spans, "audit": trail, "forks": forks})
    else:
        print_trace(run, spans, brief)
        print_effects(result)
        if result.forked_from:
            say(f"Forked from {result.forked_from}")
        for link in forks:
            say(f"Forked at {link['path']} as {link['run_id']}")
        if trail:
            say("\nAudit trail", "bold")
            print_trail(trail)


@click.command()
@click.argument("run_id", metavar="RUN")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Save them in this folder.")
@store_option
@json_option
def artifacts(run_id: str, out: Path | None, store: str, as_json: bool) -> None:
    """List a run's files, or export them. No file that exists is overwritten."""

    async def read(opened: Store) -> list[tuple[Artifact, Path | None]]:
        run = await find_run(opened, run_id)
        return [
            (artifact, out and _export(out, artifact, (await find_artifact(opened, run, artifact))[1]))
            for artifact in reversed(await opened.artifacts(run.id))  # a name goes to its latest version
        ][::-1]

    found = using(store, read)
    if as_json:
        return print_json([{**dataclasses.asdict(artifact), "path": path} for artifact, path in found])
    for artifact, path in found:
        say(
            f"{artifact.id}  {path or artifact.name}  ({artifact.media_type}, {count(artifact.size, 'byte')})"
        )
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
@click.option(
    "--undo", is_flag=True, help="Take its effects back, newest first. It may have failed or stopped."
)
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
        for request in result.requests:
            describe_request(request, app or "APP", store)
    elif order["undo"] and app is None:
        say(f"Run {run_id} will be undone by a worker of its app. To do it now:")
        say(f"  {command_line('cancel', 'APP', run_id, '--undo', store=store)}", "dim")
    else:
        say(f"Run {run_id} {'is' if result.status == 'cancelled' else 'had already ended:'} {result.status}.")
        print_effects(result)
