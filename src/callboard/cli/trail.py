"""A case in the terminal: its audit trail, what it waits for, and the fields that someone types."""

import contextlib
import json
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from callboard.cli.live import describe_request, one_line
from callboard.cli.terminal import command_line, complain, print_json, say
from callboard.core.answers import schema_problem
from callboard.core.errors import CallboardError
from callboard.core.records import Run
from callboard.core.results import Result, find_run
from callboard.core.sync import wait_for
from callboard.sop import views

if TYPE_CHECKING:
    from callboard.cli.running import Desk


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


def report(desk: "Desk", result: Result, seen: int = 0) -> None:
    """The moves after the first `seen` (-1 gives the last), and what can happen next."""
    if desk.as_json:
        return print_json(result)
    run = wait_for(find_run(desk.store, result.run_id))
    print_trail(wait_for(views.audit(desk.store, run))[seen:])
    events = wait_for(views.legal_events(desk.store, run))
    if run.state is None and not events:
        return desk.report(result)
    say_standing(desk, run, result)
    for name, schema in events.items():
        command = command_line("send", desk.app, run.id, name, store=desk.location)
        say(f"  {command} {usage(schema)}".rstrip(), "dim")
    if run.status == "waiting" and run.due_at is not None:
        say(f"  {command_line('worker', desk.app, store=desk.location)}  # fires its timers", "dim")


def say_standing(desk: "Desk", run: Run, result: Result) -> None:
    where = f"Case {run.id}" + (f" in {run.state}" if run.state else "")
    if result.status in ("failed", "stopped"):
        complain(f"{where} {result.status}: {result.reason}")
        complain(f"  {command_line('resume', desk.app, run.id, store=desk.location)}  # tries again", "dim")
    elif result.status == "waiting":
        wait = None if run.due_at is None else age(run.due_at - desk.runner._services.clock())
        say(f"{where} is waiting.{f' Its next timer is in {wait}.' if wait else ''}", "yellow")
    else:
        say(f"{where} is {result.status}.", "green" if result.status == "done" else "yellow")
    for request in result.requests:
        describe_request(request, desk.app, desk.location)


def usage(schema: dict[str, Any]) -> str:
    return " ".join(
        f"{name}=…" if name in schema["required"] else f"[{name}=…]" for name in schema["properties"]
    )


def read_fields(words: Sequence[str], schema: dict[str, Any] | None) -> Any:
    """One JSON object, or NAME=VALUE pairs."""
    if len(words) == 1 and words[0].lstrip().startswith(("{", "[")):
        try:
            return json.loads(words[0])
        except ValueError as error:
            raise CallboardError(f"The fields are not valid JSON ({error}). Or write NAME=VALUE.") from None
    if wrong := [word for word in words if "=" not in word]:
        raise CallboardError(f'Write fields as NAME=VALUE or as {{"name": "value"}}, not {wrong[0]!r}.')
    listed = schema["properties"] if schema else {}
    return {
        name: read_value(text, listed.get(name, {})) for name, _, text in (w.partition("=") for w in words)
    }


def read_value(text: str, schema: dict[str, Any]) -> Any:
    """Whichever reading fits the field, so that an order number stays text."""
    with contextlib.suppress(ValueError):
        if not schema or schema_problem(text, schema):
            return json.loads(text)
    return text
