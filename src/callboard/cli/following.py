"""`callboard run` on a procedure: open a case, watch it move, and type its events."""

import asyncio
import contextlib
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from callboard.cli.desk import Desk
from callboard.cli.terminal import complain, say
from callboard.cli.trail import print_trail, usage
from callboard.cli.typed import read_answer, read_field, read_fields
from callboard.core.errors import CallboardError
from callboard.core.records import Run
from callboard.core.results import Result, find_run
from callboard.core.sync import wait_for
from callboard.sop import SOP, views

_POLL_SECONDS = 0.25


def run_case(
    desk: Desk, sop: SOP, message: str | None, session: str | None, user: str | None, files: Sequence[str]
) -> Result:
    """With a message, open a case and leave. Without, ask for its fields and stay with it."""
    try:
        given = _ask_for_case(sop, desk.as_json) if message is None else message
    except EOFError:
        raise CallboardError("No case was opened. Give its fields with -m, as JSON.") from None
    run_id = wait_for(desk.runner.start(given, session=session, user=user, files=files))
    follower = _Follower(desk, run_id, user)
    with contextlib.suppress(KeyboardInterrupt):
        wait_for(follower.follow(stay=message is None and not desk.as_json))
    result = wait_for(desk.runner.get(run_id))
    if result.status == "running":
        desk.say_interrupted()
    elif follower.told is None or result.status == "waiting":
        desk.report_case(result, follower.seen)
    return result


def _ask_for_case(sop: SOP, quiet: bool) -> Any:
    if quiet or not sop._fields:
        return _typed("" if quiet else f"The fields of a new case of {sop.name}, as JSON: ") or None
    say(f"A new case of {sop.name}. {sop.description}".rstrip(), "bold")
    case: dict[str, Any] = {}
    for name, schema in sop._fields.items():
        text = _typed(f"{name}{' (optional)' if schema.get('default', 0) is None else ''}: ")
        if text.startswith("{") and name == next(iter(sop._fields)) and schema.get("type") != "object":
            return text  # the whole case, as JSON
        if text or "default" not in schema:
            case[name] = read_field(text, schema)
    return case


def _typed(prompt: str) -> str:
    if sys.stdin.isatty():
        return input(prompt).strip()
    if (line := _read_line()) is None:
        raise EOFError
    if prompt:
        say(prompt + line)
    return line


def _read_line() -> str | None:
    # Unbuffered, since Python cannot exit while a thread waits inside the buffered reader.
    line: bytes = sys.stdin.buffer.raw.readline()  # type: ignore[union-attr]
    return line.decode(sys.stdin.encoding, "replace").strip() if line else None


class _Follower:
    def __init__(self, desk: Desk, run_id: str, user: str | None) -> None:
        self._desk, self._runner, self._run_id, self._user = desk, desk.runner, run_id, user
        self.seen = 0  # rows of the audit trail
        self.told: Any = None  # where the case stood when that was last said
        self._seq = 0

    async def follow(self, stay: bool) -> None:
        await self._during(self._catch_up())
        if not stay:
            return
        say("Type an event with its fields, or just watch. Ctrl-D leaves, and the case stays open.", "dim")
        lines = _lines()
        while (result := await self._tell()).status in ("waiting", "running"):
            try:
                line = await asyncio.wait_for(lines.get(), _POLL_SECONDS)
            except TimeoutError:
                line = ""
            if line is None or line in ("/exit", "/quit"):
                return
            try:
                await self._during(self._act(line, result) if line else self._catch_up())
            except CallboardError as error:
                complain(str(error))

    async def _catch_up(self) -> None:
        run = await self._run()
        if run.due_at is not None and run.due_at <= time.time():
            await self._runner._advance(run)

    async def _act(self, line: str, result: Result) -> None:
        if not sys.stdin.isatty():
            say(f"> {line}")
        events = await views.legal_events(self._desk.store, await self._run())
        name, _, rest = line.partition(" ")
        if result.requests and name not in events:
            request = result.requests[0]
            await self._runner.answer(request.id, read_answer(line, request), by=self._user)
            return
        fields = read_fields(_words(rest.strip(), events.get(name)), events.get(name))
        await self._runner.send(self._run_id, name, fields, by=self._user)

    async def _during(self, work: Any) -> None:
        """Print the case's moves as they happen."""
        task = asyncio.ensure_future(work)
        while not task.done():
            await asyncio.wait([task], timeout=_POLL_SECONDS)
            await self._print_moves()
        await task

    async def _print_moves(self) -> None:
        if not self._desk.as_json and (run := await self._run()).seq != self._seq:
            rows = await views.audit(self._desk.store, run)
            print_trail(rows[self.seen :])
            self.seen, self._seq = len(rows), run.seq

    async def _tell(self) -> Result:
        await self._print_moves()
        run, result = await self._run(), await self._runner.get(self._run_id)
        standing = (run.state_since, result.status, [request.id for request in result.requests])
        if result.status == run.status != "running" and standing != self.told:
            await self._print_moves()
            self.told = standing
            self._desk.say_standing(run, result)
            for name, schema in (await views.legal_events(self._desk.store, run)).items():
                say(f"  {name} {usage(schema)}".rstrip(), "cyan")
        return result

    async def _run(self) -> Run:
        return await find_run(self._desk.store, self._run_id)


def _words(text: str, schema: dict[str, Any] | None) -> list[str]:
    """No shell reads this line, so a value runs on to the next field's name without quotes."""
    listed = list(schema["properties"]) if schema else []
    if text.startswith("{") or not text:
        return [text] if text else []
    try:
        parts = shlex.split(text) if '="' in text else text.split()
    except ValueError:
        parts = text.split()
    words: list[str] = []
    for part in parts:
        if "=" in part and (part.partition("=")[0] in listed or not words):
            words.append(part)
        elif words:
            words[-1] += f" {part}"
        else:
            words.append(f"{listed[0]}={part}" if len(listed) == 1 else part)
    return words


def _lines() -> "asyncio.Queue[str | None]":
    """What is typed, then None. A thread reads it, so that timers fire while the prompt is open."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def read() -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the loop or the input has closed
            for line in iter(_read_line, None):
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, None)

    threading.Thread(target=read, daemon=True).start()
    return lines
