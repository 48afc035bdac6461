"""JSON Lines: one object a line. Objects over several lines, or in one list, are read too."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from callboard.core.nesting import TOO_DEEP, too_deep
from callboard.tables.header import no_column
from callboard.tables.table import ABSENT, Row, Table, Unreadable, check_size, places_of

_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_DECODER = json.JSONDecoder(
    strict=False,
    parse_constant=lambda _: None,  # pandas writes NaN for an empty cell
    parse_float=lambda text: float(text) if math.isfinite(float(text)) else text,
)


def read_jsonl(text: str, wanted: Sequence[str], notes: list[str]) -> Table:
    table = Table([], notes=notes)
    keys: dict[str, None] = {}
    for number, fields in _objects(text):
        keys.update(dict.fromkeys(fields))
        check_size(rows=len(table) + 1, columns=len(keys), cells=len(keys) * (len(table) + 1))
        table.rows.append(Row(table.columns, number, tuple(fields.get(key, ABSENT) for key in keys)))
    table.columns += keys
    if not table.rows:
        raise Unreadable("is empty.")
    if not all(places_of(name, table.columns) for name in wanted):
        raise no_column(table.columns, wanted)
    return table


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    number, start, end = 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
            if too_deep(value):
                raise RecursionError
        except RecursionError:
            raise Unreadable(f"{TOO_DEEP} in line {number}. Flatten or remove it.") from None
        except ValueError as error:
            cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
            raise Unreadable(f"is not valid JSON in line {number} ({cause}). Mend or remove it.") from None
        if not isinstance(value, dict):
            raise Unreadable(f'has no object in line {number}. Write each row like {{"text": "…"}}.')
        if value:
            yield number, value
