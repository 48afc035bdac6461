"""The command that moves a store to PostgreSQL."""

import click

from callboard.cli.terminal import json_option, print_json, say
from callboard.core.extras import require
from callboard.core.values import count
from callboard.stores.urls import without_password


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
