"""A report for a terminal, or for a failed test."""

import io
from collections.abc import Callable, Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from callboard.evaluation.layout import Grid, Line, blocks
from callboard.evaluation.report import Comparison, Report

_STYLES = {"verdict": "bold", "warning": "yellow", "plain": "", "aside": "dim"}
_MOST_ITEMS = 10
Plain = Callable[[str, str], Text]


def renderables(found: Report | Comparison, width: int, plain: Plain = Text) -> Iterator[RenderableType]:
    """`plain` makes text safe to show."""
    for block in blocks(found):
        if isinstance(block, Line):
            yield plain(block.text, _STYLES[block.tone])
            continue
        yield Text()
        if block.title:
            yield plain(block.title, "bold")
        if isinstance(block, Grid):
            yield _table(block, width, plain)
            continue
        for item in block.items[:_MOST_ITEMS]:
            yield plain(item.heading, "")
            for line in item.lines:
                yield Padding(plain(line.text, _STYLES[line.tone]), (0, 0, 0, 2), expand=False)
        if more := block.items[_MOST_ITEMS:]:
            yield Text(f"The JSON and the HTML report have {len(more):,} more.", "dim")


def _table(grid: Grid, width: int, plain: Plain) -> Table:
    header, rows = grid.header, grid.rows
    if grid.is_matrix and sum(cell_len(name) + 3 for name in header) + max(map(cell_len, header)) > width:
        named = {row[0]: row[1:] for row in rows}
        rows = [[f"{n} {name}", *named.get(name, [])] for n, name in enumerate(header[1:], 1)]
        header = [header[0], *map(str, range(1, len(header)))]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, name in enumerate(header):
        table.add_column(plain(name, ""), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell, "") for cell in row))
    return table


def as_plain_text(found: Report | Comparison) -> str:
    console = Console(file=(file := io.StringIO()), width=120, color_system=None, force_jupyter=False)
    for renderable in renderables(found, console.width):
        console.print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
