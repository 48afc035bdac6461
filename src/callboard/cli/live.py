"""Showing a run as it happens, and where it stands afterwards."""

from typing import Any

from callboard.cli.terminal import command_line, complain, say
from callboard.core.answers import expected
from callboard.core.records import Request
from callboard.core.results import Result, RunEvent
from callboard.core.values import as_text, clip, dumps, jsonable


def call_text(name: str, arguments: Any) -> str:
    if isinstance(arguments, dict):
        return f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"
    return f"{name}({'' if arguments is None else as_text(arguments)})"


def one_line(value: Any, length: int = 160) -> str:
    return clip(" ".join(as_text(value).split()), length)


def describe_request(request: Request, app: str, store: str) -> None:
    say(request.title, "yellow")
    if request.payload is not None and not (request.kind == "approval" and request.title.endswith(")?")):
        say(f"  {dumps(request.payload)}")
    example = "true" if request.kind == "approval" else "VALUE"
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
