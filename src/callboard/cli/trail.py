"""A case in the terminal: its audit trail, its times, and the fields of its events."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from callboard.cli.terminal import say
from callboard.core.values import one_line
from callboard.sop import views


def local_time(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp).astimezone()


def age(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next((index for index, (number, _) in enumerate(parts) if number), 3)
    return "".join(f"{number}{unit}" for number, unit in parts[first : first + 2] if number) or "0s"


def print_trail(rows: Sequence[views.Transition]) -> None:
    for row in rows:
        move = " → ".join(dict.fromkeys(state for state in (row.from_, row.to) if state))
        cause = row.rule if row.actor in (None, "timer") else f"{row.rule}, by {row.actor}"
        say(f"{local_time(row.time):%Y-%m-%d %H:%M:%S}  ", "dim", end="")
        say(f"{row.path}: {move}" if "/" in row.path else move, "bold", end="")
        say(f"  {cause}")
        if row.guard:
            say(f"    when {row.guard}", "dim")
        if row.fields:
            say(f"    set {one_line(row.fields)}", "dim")
        if row.reason:
            say(f"    reason: {one_line(row.reason, 300)}")
        if row.error:
            say(f"    {row.action or 'It'} failed: {one_line(row.error, 300)}", "red")
        elif row.action:
            say(f"    {row.action}{'' if row.result is None else ': ' + one_line(row.result)}")


def usage(schema: dict[str, Any]) -> str:
    return " ".join(
        f"{name}=…" if name in schema["required"] else f"[{name}=…]" for name in schema["properties"]
    )
