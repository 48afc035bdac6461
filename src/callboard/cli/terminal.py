"""Printing. Whatever users and models wrote stays text: no markup is read in it, and no escape code."""

import contextlib
import io
import json
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from callboard.base.values import jsonable
from callboard.stores import DEFAULT_STORE
from callboard.stores.urls import without_password


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, as `head` does, must not cut short the run that is being shown."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


console = _Console(highlight=False, markup=False, emoji=False)
error_console = _Console(stderr=True, highlight=False, markup=False, emoji=False)
# Control characters, and the marks that reorder text on screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def prepare_streams() -> None:
    """A console in a legacy code page must not raise on a character that it lacks."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def plain(text: str, style: str = "") -> Text:
    return Text(_UNSAFE.sub(lambda found: repr(found[0])[1:-1], text.replace("\r\n", "\n")), style)


def say(text: str = "", style: str = "", end: str = "\n") -> None:
    console.print(plain(text, style), end=end, soft_wrap=True)


def complain(text: str, style: str = "red") -> None:
    error_console.print(plain(text, style), soft_wrap=True)


def print_json(value: Any) -> None:
    text = json.dumps(jsonable(value, "The output"), ensure_ascii=False, indent=2)
    text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    out = sys.__stdout__ if sys.stdout is sys.stderr and sys.__stdout__ else sys.stdout
    click.echo(text if out.isatty() else text.encode(), out)  # a pipe always gets UTF-8


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], unbroken: int = 1, justify: Any = "left"
) -> None:
    """The first `unbroken` columns are never wrapped, so that an id can be copied."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for place, heading in enumerate(headings):
        side: Any = justify if place else "left"
        table.add_column(heading, justify=side, no_wrap=place < unbroken, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(str(cell)) for cell in row))
    console.print(table)


def command_line(*words: str, store: str | None = None) -> str:
    """A command for the user to copy, spelled the way that they called this one."""
    if store is not None and store != os.environ.get("CALLBOARD_STORE", DEFAULT_STORE):
        words += ("--store", without_password(store))
    return f"{os.environ.get('CALLBOARD_COMMAND', 'callboard')} {shlex.join(words)}"


_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def showing(total: int, done: Callable[[], int], status: Callable[[], str]) -> Iterator[None]:
    """The time left is added to the `status`, at the pace of what this command has done."""
    from rich.live import Live
    from rich.progress_bar import ProgressBar

    started, done_before = time.monotonic(), done()

    def text() -> str:
        if not (made := done() - done_before):
            return status()
        left = (time.monotonic() - started) / made * (total - done())
        return f"{status()}, {timedelta(seconds=round(left))} left"

    def bar() -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(total, done(), width=24), plain(text()))
        return line

    def log() -> None:
        while not over.wait(_SECONDS_BETWEEN_LINES):
            complain(text(), "")

    over = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(over.set)
        if error_console.is_interactive:
            stack.enter_context(
                Live(get_renderable=bar, console=error_console, transient=True, redirect_stdout=False)
            )
        else:
            threading.Thread(target=log, daemon=True).start()
        yield
