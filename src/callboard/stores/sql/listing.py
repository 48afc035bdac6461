"""What runs and requests are found and sorted by. It is written in the same commits as they are."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from callboard.journal.entries import Entry
from callboard.journal.records import Run
from callboard.stores.sql.base import Database

_LONGEST_TEXT = 1000  # characters of one input, answer or outcome
_MOST_SAID = 4000
_MONEY = re.compile(
    r"(?i)(^|_)(amount|total|price|cost|fee|sum)(_(usd|cny|eur|gbp|yuan|cents))?$|金额|总额|总价|价格|费用"
)


def folded(text: str) -> str:
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text.encode(errors="ignore").decode())
    return plain.casefold().replace("\0", " ")


def words_of(*values: Any) -> str:
    """The start of the texts and numbers in JSON values, without their keys."""
    texts, room = [], _LONGEST_TEXT
    for leaf in _leaves(values):
        texts.append(leaf[:room])
        if (room := room - len(leaf) - 1) <= 0:
            break
    return folded(" ".join(texts))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [value.get("name")] if "media_type" in value else value.values()  # a file goes by its name
    elif not isinstance(value, list | tuple):
        yield from () if value is None or isinstance(value, bool) else [str(value)]
        return
    for part in value:
        yield from _leaves(part)


def amount_of(payload: Any) -> tuple[str, float] | None:
    """What is at stake in a request: the first field whose name speaks of money, and its number."""
    parts = [payload, *payload.values()] if isinstance(payload, dict) else []
    for name, value in (pair for part in parts if isinstance(part, dict) for pair in part.items()):
        is_number = type(value) in (int, float, str) and re.fullmatch(r"-?\d{1,15}(\.\d+)?", str(value))
        if is_number and _MONEY.search(name):
            return name, float(value)
    return None


def list_entry(db: Database, run: Run, number: int, entry: Entry) -> None:
    """A run is found by its input, and by what people have said in it since."""
    data = entry.data
    if entry.kind == "input":
        said = f"{words_of(run.id, run.session, run.user)} {words_of(data.get('input'))}"
        db.execute(
            "INSERT INTO listings VALUES (?, ?, ?, ?, ?, ?, ?)", (number, run.app, *_outcome(run), said)
        )
    elif entry.kind == "answer" or "exchange" in data:
        said = words_of(data.get("value"), data.get("output"), data.get("reason"), data.get("by"))
        sql = "UPDATE listings SET said = said || ? WHERE run = ? AND length(said) < ?"
        db.execute(sql, (f" {said}", number, _MOST_SAID))


def list_outcome(db: Database, run: Run, number: int) -> None:
    sql = "UPDATE listings SET touched_at = ?, cost = ?, late_at = ?, outcome = ? WHERE run = ?"
    db.execute(sql, (*_outcome(run), number))


def _outcome(run: Run) -> tuple[float, float, float | None, str]:
    case = run.cases.get(run.root, {})
    late_at = None if run.status in ("done", "cancelled") else case.get("deadline")
    text = words_of(run.state, run.reason, case.get("case", run.output))
    return run.updated_at, run.usage.cost or 0.0, late_at, text
