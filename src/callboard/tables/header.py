"""Finding the header among a file's first rows, by the columns that it must have."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from callboard.core.checks import closest
from callboard.core.values import clip
from callboard.tables.table import Line, Row, Table, Unreadable, check_size, folded, is_blank, places_of

SEARCHED_ROWS = 50


def filled(line: Line) -> int:
    return sum(not is_blank(cell) for cell in line[1])


def top_of(lines: Iterable[Line]) -> list[Line]:
    return list(islice(filter(filled, lines), SEARCHED_ROWS))


def find_header(top: list[Line], wanted: Sequence[str]) -> Line | None:
    found = [i for i, (_, cells) in enumerate(top) if all(places_of(name, cells) for name in wanted)]
    if found and filled(top[found[0]]) == 1:
        # A title may be the same word as a column.
        found = [i for i in found if min(map(filled, top[i : i + 2])) > 1 and top[i + 1 :]] or found
    return top[found[0]] if found else None


def no_header(top: list[Line], wanted: Sequence[str]) -> Unreadable:
    if not top:
        return Unreadable("is empty.")
    return no_column([cell.strip() for cell in max(top, key=filled)[1] if cell.strip()], wanted)


def no_column(columns: Sequence[str], wanted: Sequence[str]) -> Unreadable:
    name = next((name for name in wanted if not places_of(name, columns)), wanted[0])
    near = closest(name, columns, fold=folded)
    hint = f"Did you mean {near!r}?" if near else "Name one of those, or add a header row."
    return Unreadable(
        f"has no column {name!r}. Its header seems to be: {clip(', '.join(columns), 300)}. {hint}"
    )


def table_under(header: Line, lines: Iterator[Line], notes: list[str]) -> Table:
    """The rows below the header, without empty ones and without repeats of the header."""
    first, names = header
    check_size(columns=filled(header))
    table = Table([name.strip() for name in names], notes=notes)
    is_wide, above = filled(header) > 1, 0
    for number, cells in filter(filled, lines):
        if number < first:
            above += 1
        elif number > first and not (is_wide and list(cells) == list(names)):
            table.rows.append(Row(table.columns, number, tuple(cells)))
            check_size(rows=len(table))
    if above:
        notes.append(f"Its header is in row {first}, and what is above that is left out.")
    return table


def trim(table: Table) -> None:
    """Spreadsheets save empty columns that were once touched. Data without a name gets an unnamed column."""
    width = len(table.columns)
    while not table.columns[width - 1]:
        width -= 1
    for row in table:
        used = (place for place in range(width, len(row.cells)) if not is_blank(row.cells[place]))
        width = max(used, default=width - 1) + 1
    check_size(columns=width, cells=width * len(table))
    table.columns[:] = [*table.columns, *[""] * width][:width]
