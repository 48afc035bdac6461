"""Showing a run as it happens, and where it stands afterwards."""

import json
import textwrap
from datetime import datetime
from typing import Any

from callboard.cli.terminal import command_line, complain, say
from callboard.core.answers import expected
from callboard.core.records import Request
from callboard.core.results import Result, RunEvent
from callboard.core.values import as_text, dumps, jsonable, one_line


def call_text(name: str, arguments: Any) -> str:
    if isinstance(arguments, dict):
        return f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"
    return f"{name}({'' if arguments is None else as_text(arguments)})"


def show_request(request: Request) -> None:
    say(request.title, "yellow")
    payload = request.payload
    if request.kind == "tie_break":
        for index, candidate in enumerate(payload["candidates"]):
            say(textwrap.indent(f"{index}: {_laid_out(candidate)}", "  "))
    elif not (request.kind == "approval" and request.title.endswith(")?") and "…" not in request.title):
        if isinstance(payload, dict) and payload.keys() in ({"draft"}, {"proposal"}):
            (payload,) = payload.values()
        if payload is not None:
            say(textwrap.indent(_laid_out(payload), "  "))
    due = f"due {datetime.fromtimestamp(request.deadline):%Y-%m-%d %H:%M}" if request.deadline else None
    if terms := ", ".join(filter(None, [request.assignee and f"for {request.assignee}", due])):
        say(f"  ({terms})")


def _laid_out(value: Any) -> str:
    text = as_text(value)
    return (
        text if isinstance(value, str) or len(text) < 100 else json.dumps(value, ensure_ascii=False, indent=2)
    )


def describe_request(request: Request, app: str, store: str) -> None:
    show_request(request)
    example = "true" if request.kind in ("approval", "correction") else "VALUE"
    say(f"  {command_line('answer', app, request.id, example, store=store)}  # {expected(request)}", "dim")


class LiveView:
    """Prints one stretch of one run."""

    def __init__(self, app: str, store: str, label_speakers: bool = False) -> None:
        self.run_id: str | None = None
        self._app = app
        self._store = store
        self._label_speakers = label_speakers
        self._speaking: str | None = None  # the path whose text the cursor is in
        self._spoken = ""

    def on_event(self, event: RunEvent) -> None:
        data = event.data
        if event.kind == "text":
            self._print_text(event.path, data["agent"], data["text"])
        elif (
            "/" not in event.path
            or "~" in event.path
            or data.get("type") in ("finish", "ask", "sleep", "parallel", "check")
        ):
            return
        elif data.get("type") == "model":
            for call in (data["output"] or {}).get("calls", []) if event.kind == "finished" else []:
                self._print_step(
                    event.path, "→ " + one_line(call_text(call["name"], call.get("arguments", {})))
                )
        elif event.kind == "started" and "/turn:" not in event.path:  # code made this call, not a model
            self._print_step(
                event.path, "→ " + one_line(call_text(event.path.rpartition("/")[2], data.get("input")))
            )
        elif event.kind == "failed":
            self._print_step(event.path, f"✗ {one_line(data['error']['text'])}")
        elif event.kind == "finished" and data["type"] == "tool" and data["output"] is not None:
            self._print_step(event.path, f"← {one_line(data['output'])}")

    def conclude(self, result: Result) -> None:
        self._end_text()
        output = "" if result.output is None else as_text(jsonable(result.output, "The output"))
        if output.strip() and output.strip() != self._spoken.strip():
            say(output)
        for request in result.requests:
            if not request.for_user:
                describe_request(request, self._app, self._store)
            elif not self._label_speakers:
                command = command_line(
                    "run", self._app, "--session", result.session, "-m", "TEXT", store=self._store
                )
                say(f"  To reply: {command}", "dim")
        resume = command_line("resume", self._app, result.run_id, store=self._store)
        if result.status == "waiting" and not result.requests:
            say(f"Waiting for a timer. Once it is due: {resume}", "yellow")
        elif result.status == "cancelled":
            complain(f"Run {result.run_id} was cancelled.", "yellow")
        elif result.status in ("stopped", "failed"):
            complain(f"Run {result.run_id} {result.status}: {result.reason}")

    def _print_text(self, path: str, agent: str, text: str) -> None:
        if path != self._speaking:
            self._end_text()
            self._speaking, self._spoken = path, ""
            if self._label_speakers:
                say(f"{agent}> ", "bold cyan", end="")
        self._spoken += text
        say(text, end="")

    def _print_step(self, path: str, text: str) -> None:
        self._end_text()
        depth = sum(not part.startswith("turn:") for part in path.split("/")) - 1
        say("  " * depth + text, "dim")

    def _end_text(self) -> None:
        if self._speaking is not None:
            self._speaking = None
            say()
