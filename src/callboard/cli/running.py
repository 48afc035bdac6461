"""The commands that advance runs, and so need the app's code."""

import contextlib
import dataclasses
import json
import os
import secrets
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

import click

from callboard.cli.apps import load_app, open_runner
from callboard.cli.live import LiveView
from callboard.cli.terminal import (
    command_line,
    complain,
    json_option,
    print_json,
    say,
    store_option,
    temporal_option,
)
from callboard.core.budget import Budget
from callboard.core.errors import CallboardError
from callboard.core.results import Result
from callboard.core.sync import wait_for
from callboard.stores import open_store


class Desk:
    """An app opened on a store, with the way that this command prints."""

    def __init__(
        self, app: str, store: str, model: str | None, as_json: bool, model_calls: int | None = None
    ) -> None:
        loaded = load_app(app)
        self.budget = None
        if model_calls is not None:
            self.budget = dataclasses.replace(loaded.budget or Budget(), model_calls=model_calls)
        self.store = open_store(store)
        self.runner = open_runner(loaded, store=self.store, model=model, budget=self.budget)
        self.app, self.location, self.as_json = app, store, as_json

    def send(
        self, message: str, session: str | None, user: str | None, chatting: bool, files: Sequence[str] = ()
    ) -> Result:
        """Ctrl-C cancels the run, and keeps what was already said and done."""
        view = LiveView(self.app, self.location, label_speakers=chatting)

        async def follow() -> Result:
            async for event in self.runner.stream(
                self._input(message), session=session, user=user, files=files
            ):
                view.run_id = event.run_id
                if not self.as_json:
                    view.on_event(event)
            assert event.result is not None
            return event.result

        try:
            result = wait_for(follow())
        except KeyboardInterrupt:
            if view.run_id is None:
                raise
            result = wait_for(self.runner.cancel(view.run_id))
        self.report(result, view)
        return result

    def report(self, result: Result, view: LiveView | None = None) -> None:
        if self.as_json:
            print_json(result)
        elif result.state is not None:
            from callboard.cli.trail import report

            report(self, result, seen=-1)
        else:
            (view or LiveView(self.app, self.location)).conclude(result)

    def _input(self, message: str) -> Any:
        """Text, unless the root only takes something else and the message is that, as JSON."""
        try:
            self.runner._root.bind((message,), {})
        except CallboardError:
            with contextlib.suppress(ValueError):
                return json.loads(message)
        return message


@contextlib.contextmanager
def opened(*options: Any) -> Iterator[Desk]:
    desk = Desk(*options)
    try:
        yield desk
    finally:
        wait_for(desk.runner.close())


def app_options(command: Callable[..., None]) -> Callable[..., None]:
    model = click.option(
        "--model", metavar="SPEC", help='For agents without one, as in "local:" or "deepseek:NAME".'
    )
    return click.argument("app")(model(store_option(temporal_option(json_option(command)))))


_model_calls_option = click.option("--model-calls", type=click.IntRange(0), help="Stop a run at this many.")


def exit_for(*results: Result) -> None:
    sys.exit(int(any(result.status in ("stopped", "failed", "cancelled") for result in results)))


@click.command()
@app_options
@click.option("-m", "--message", help="Send one message and exit.")
@click.option("--session", help="The conversation to continue. The default is a new one.")
@click.option("--user", help="Who is speaking; tools see it as ctx.user.")
@click.option("--attach", "files", multiple=True, metavar="FILE", help="Send a file with the first message.")
@click.option(
    "--time-scale",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    help="Run a new case's timers N times faster: 3600 is an hour a second.",
)
@_model_calls_option
def run(
    app: str,
    store: str,
    model: str | None,
    as_json: bool,
    message: str | None,
    session: str | None,
    user: str | None,
    files: tuple[str, ...],
    time_scale: float | None,
    model_calls: int | None,
) -> None:
    """Chat with an app, or send it one message."""
    if message is not None and not message.strip():
        raise CallboardError("The message is empty. Give -m some text, or leave it out to chat.")
    if time_scale:
        os.environ["CALLBOARD_TIME_SCALE"] = str(time_scale)
    with opened(app, store, model, as_json, model_calls) as desk:
        if desk.runner._root.kind == "sop":
            from callboard.cli.following import run_case

            exit_for(run_case(desk, message, session, user, files))
        elif message is None:
            _chat(desk, session or f"ses_{secrets.token_hex(4)}", user, files)
        else:
            exit_for(desk.send(message, session, user, chatting=False, files=files))


def _chat(desk: Desk, session: str, user: str | None, files: Sequence[str]) -> None:
    runner = desk.runner
    unfinished = [
        run
        for status in ("running", "waiting")
        for run in wait_for(desk.store.runs(app=runner.app, session=session, status=status, limit=20))[::-1]
    ]
    if not desk.as_json:
        say(
            f"Chatting with {runner.app} in session {session}. Ctrl-C stops a reply, and Ctrl-D leaves.",
            "dim",
        )
    waiting: dict[str, Result] = {}
    for run in unfinished:
        if run.status == "running":
            complain(f"Run {run.id} was interrupted, and goes on now.", "yellow")
        waiting[run.id] = wait_for(runner.resume(run.id))
        desk.report(waiting[run.id], LiveView(desk.app, desk.location, label_speakers=True))
    last: list[Result] = []
    for message in _typed_lines(prompt="" if desk.as_json else "you> "):
        for run_id, before in list(waiting.items()):  # someone may have answered in another terminal
            waiting[run_id] = wait_for(runner.get(run_id))
            if waiting[run_id].status not in ("running", before.status):
                desk.report(waiting[run_id])
        if message.strip():
            last, files = [desk.send(message, session, user, chatting=True, files=files)], ()
            waiting[last[0].run_id] = last[0]
        waiting = {key: result for key, result in waiting.items() if result.status in ("waiting", "running")}
    if not desk.as_json:
        say(
            f"\nTo come back: {command_line('run', desk.app, '--session', session, store=desk.location)}",
            "dim",
        )
    exit_for(*([] if sys.stdin.isatty() else last))


def _typed_lines(prompt: str) -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() history and editing)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input(prompt)).strip() not in ("/exit", "/quit"):
            if prompt and not sys.stdin.isatty():
                say(line)
            yield line


def advance(desk: Desk, work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return wait_for(work)
    except KeyboardInterrupt:
        complain(f"Interrupted. To go on: {command_line('resume', desk.app, store=desk.location)}", "yellow")
        sys.exit(1)


@click.command()
@app_options
@click.argument("run_id", metavar="[RUN]", required=False)
@_model_calls_option
def resume(
    app: str, store: str, model: str | None, as_json: bool, run_id: str | None, model_calls: int | None
) -> None:
    """Go on with a run; without RUN, with all that crashed or have a timer due."""
    if run_id is None and model_calls is not None:
        raise CallboardError("--model-calls raises the budget of one run. Name that run.")
    with opened(app, store, model, as_json, model_calls) as desk:
        if run_id is not None:
            results = [advance(desk, desk.runner.resume(run_id, budget=desk.budget))]
        else:
            results = advance(desk, desk.runner.run_due())
        if as_json:
            print_json(results if run_id is None else results[0])
        elif not results:
            say("Nothing to resume: no run of this app has crashed or has a timer due.")
        for result in [] if as_json else results:
            say(f"Run {result.run_id}: {result.status}", "dim")
            desk.report(result)
        exit_for(*results)


@click.command()
@click.argument("app")
@click.argument("run_id", metavar="RUN")
@click.argument("text")
@store_option
def instruct(app: str, run_id: str, text: str, store: str) -> None:
    """Add an instruction to an unfinished run. Its agents see it before their next turn."""
    with opened(app, store, None, False, None) as desk:
        wait_for(desk.runner.instruct(run_id, text))
        say(f"Sent to run {run_id}.")
