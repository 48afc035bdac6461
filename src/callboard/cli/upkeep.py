"""The commands that look after a store: deleting from it, and moving it to PostgreSQL."""

import time

import click

from callboard.base.errors import CallboardError
from callboard.base.options import require, seconds
from callboard.base.values import count
from callboard.cli.inspecting import using
from callboard.cli.terminal import json_option, print_json, say, store_option
from callboard.journal.store import Removed
from callboard.stores import delete_for_good, prune_for_good
from callboard.stores.urls import without_password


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
    removed = using(store, lambda opened: prune_for_good(opened, before, app, dry_run))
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
        store, lambda opened: delete_for_good(opened, app, "user" if user else "session", name, True)
    )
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
    say(
        f"Copied {count(copied.runs, 'run')} ({copied.unfinished:,} unfinished), {memories} "
        f"and {count(copied.artifacts, 'artifact')} to {without_password(target)}."
    )
    say(
        f"Use only the new store from now on: a run that also goes on in {source} does its work twice.",
        "yellow",
    )
