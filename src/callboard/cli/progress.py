"""Showing how far a long command has got: a bar in a terminal, and a line now and then in a log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.table import Table

from callboard.cli.terminal import complain, error_console, plain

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
