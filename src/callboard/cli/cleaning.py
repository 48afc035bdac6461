"""The commands that delete."""

import time

import click

from callboard.cli.inspecting import using
from callboard.cli.terminal import json_option, print_json, say, store_option
from callboard.core.durations import seconds
from callboard.core.errors import CallboardError
from callboard.core.store import Removed
from callboard.core.values import count
from callboard.stores import deletion


@click.command()
@click.option("--older-than", default="30d", show_default=True, metavar="AGE", help="In s, m, h or d.")
@click.option("--app", help="Only this app's.")
@click.option("--dry-run", is_flag=True, help="Only count what would go.")
@store_option
@json_option
def prune(older_than: str, app: str | None, dry_run: bool, store: str, as_json: bool) -> None:
    """Delete old runs, and give their disk space back.

    Waiting and running runs stay, and so do users' memories and the history of any session still in use.
    """
    before = time.time() - seconds(older_than, or_zero=True)
    removed = using(store, lambda opened: deletion.prune(opened, before, app, dry_run))
    _report(removed, "Would delete" if dry_run else "Deleted", f"Nothing to prune at {older_than}.", as_json)


@click.command()
@click.option("--app", required=True, help="The app's name, as `callboard runs` shows it.")
@click.option("--session", help="Delete this session.")
@click.option("--user", help="Delete this user's memories, and every session that has a run of theirs.")
@store_option
@json_option
def delete(app: str, session: str | None, user: str | None, store: str, as_json: bool) -> None:
    """Delete a session or a user's data for good. Runs that are still going are deleted too."""
    if bool(session) == bool(user):
        raise CallboardError("Give either --session or --user.")
    name = session or user or ""
    removed = using(
        store, lambda opened: deletion.delete(opened, app, "user" if user else "session", name, True)
    )
    nothing = f"The app {app!r} has nothing for {name!r}. `callboard runs --json` shows the names."
    _report(removed, "Deleted", nothing, as_json)


def _report(removed: Removed, verb: str, nothing: str, as_json: bool) -> None:
    if as_json:
        return print_json(removed)
    memories = count(removed.memories, "memory", "memories")
    summary = f"{verb} {count(removed.sessions, 'session')}, {count(removed.runs, 'run')} and {memories}."
    say(nothing if removed == Removed() else summary)
