"""Showing how far a long command has got: a bar in a terminal, and a line now and then in a log."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.table import Table

from callboard.cli.terminal import _errors, complain, plain

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def showing(counts: Callable[[], tuple[int, int]], status: Callable[[], str]) -> Iterator[None]:
    """`counts` gives how much there is in all, and how much of it is done."""
    from rich.live import Live
    from rich.progress_bar import ProgressBar

    def bar() -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(*counts(), width=24), plain(status()))
        return line

    def log() -> None:
        while not over.wait(_SECONDS_BETWEEN_LINES):
            complain(status(), "")

    over = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(over.set)
        if _errors.is_interactive:
            stack.enter_context(
                Live(get_renderable=bar, console=_errors, transient=True, redirect_stdout=False)
            )
        else:
            threading.Thread(target=log, daemon=True).start()
        yield
