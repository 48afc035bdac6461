"""The commands that need only the store."""

import dataclasses
import os
import re
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar, get_args

import click
from rich.table import Table

from callboard.cli.terminal import complain, console, json_option, plain, print_json, say, store_option
from callboard.cli.trail import print_trail
from callboard.cli.tree import STATUS_STYLES, print_trace
from callboard.core.artifacts import find as find_artifact
from callboard.core.errors import CallboardError
from callboard.core.execution import Services
from callboard.core.records import Artifact, Run, Status
from callboard.core.results import Result, find_run, result_of
from callboard.core.store import Store
from callboard.core.sync import wait_for
from callboard.core.values import count, one_line
from callboard.drivers.embedded import EmbeddedDriver
from callboard.sop import Transition, views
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

    async def read(opened: Store) -> tuple[Run, Result, list[Span], list[Transition]]:
        found = [await find_run(opened, run_id)] if run_id else await opened.runs(limit=1)
        if not found:
            raise CallboardError("This store has no runs yet.")
        run = found[0]
        return run, await result_of(opened, run), await trace(opened, run), await views.audit(opened, run)

    run, result, spans, trail = using(store, read)
    if as_json:
        fields = {name: getattr(result, name) for name in Result.__slots__}
        print_json({**fields, "app": run.app, "steps": spans, "audit": trail})
    else:
        print_trace(run, spans, brief)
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
@click.argument("run_id", metavar="RUN")
@store_option
@json_option
def cancel(run_id: str, store: str, as_json: bool) -> None:
    """End a run, whichever process has it."""

    async def work(opened: Store) -> Result:
        await EmbeddedDriver(Services(opened), None).cancel(await find_run(opened, run_id))
        return await result_of(opened, await find_run(opened, run_id))

    result = using(store, work)
    if as_json:
        print_json(result)
    else:
        say(f"Run {run_id} {'is' if result.status == 'cancelled' else 'had already ended:'} {result.status}.")
