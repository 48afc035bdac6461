"""The commands that start runs and go on with them."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.cli.cases import run_case
from callboard.cli.desk import Desk, desk_command, exit_for, store_option
from callboard.cli.terminal import complain, print_json, say
from callboard.cli.typed import LEAVING, ask, json_or_text
from callboard.journal.budget import Budget
from callboard.journal.views import Result
from callboard.policies.conversation.hand_over import mail_for
from callboard.sop import SOP

_LIMITS = {
    "model_calls": (click.IntRange(0), "Stop a run at this many."),
    "tool_calls": (click.IntRange(0), "Stop a run at this many."),
    "tokens": (click.IntRange(0), "Stop a run at this many, in and out together."),
    "cost": (click.FloatRange(0), "Stop a run at this many US dollars."),
    "seconds": (click.FloatRange(0), "Stop a run after this much work. Waiting does not count."),
}


def _budget_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, text) in reversed(_LIMITS.items()):
        command = click.option(f"--{name.replace('_', '-')}", type=kind, help=text)(command)
    return command


def _changed(budget: Budget, limits: dict[str, Any]) -> Budget:
    """The limits that were not given stay."""
    return dataclasses.replace(budget, **{name: n for name, n in limits.items() if n is not None})


def _scale_time(_: click.Context, __: click.Parameter, scale: float | None) -> None:
    """Before the app is loaded, since a procedure reads it as it is made."""
    if scale:
        os.environ["CALLBOARD_TIME_SCALE"] = str(scale)


@desk_command()
@click.option("-m", "--message", help="Send one message and exit.")
@click.option("--session", help="The conversation to continue. The default is a new one.")
@click.option("--user", help="Who is speaking; tools see it as ctx.user.")
@click.option("--attach", "files", multiple=True, metavar="FILE", help="Send a file with the first message.")
@click.option(
    "--time-scale",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    callback=_scale_time,
    expose_value=False,
    help="Run a new case's timers N times faster: 3600 is an hour a second.",
)
@_budget_options
def run(
    desk: Desk,
    message: str | None,
    session: str | None,
    user: str | None,
    files: Sequence[str],
    **limits: Any,
) -> None:
    """Chat with an app, or send it one message."""
    if message is not None and not message.strip():
        raise CallboardError("The message is empty. Give -m some text, or leave it out to chat.")
    desk.host.budget = _changed(desk.host.budget, limits)
    if isinstance(root := desk.host.root, SOP):
        exit_for(run_case(desk, root, message, session, user, files))
    elif message is None:
        _chat(desk, session or f"ses_{secrets.token_hex(4)}", user, files)
    else:
        _print_staff(desk, session, 0)
        exit_for(_send(desk, message, session, user, files, chatting=False))


def _send(
    desk: Desk, message: str, session: str | None, user: str | None, files: Sequence[str], chatting: bool
) -> Result:
    """Ctrl-C cancels the run, and keeps what was already said and done."""
    view, files = desk.view(chatting), files or desk.loaded.files_named(message)

    async def follow() -> Result:
        input = await _input(desk, message, session)
        async for event in desk.runner.stream(input, session=session, user=user, files=files):
            view.run_id = event.run_id
            if not desk.as_json:
                view.on_event(event)
        assert event.result is not None
        return event.result

    try:
        result = wait_for(follow())
    except KeyboardInterrupt:
        if view.run_id is None:
            raise
        result = wait_for(desk.runner.cancel(view.run_id))
    desk.report(result, view)
    return result


async def _input(desk: Desk, message: str, session: str | None) -> Any:
    """Text, unless it starts a run of a root that only takes something else, and is that as JSON."""
    try:
        desk.host.root.bind((message,), {})
    except CallboardError:
        requests = await desk.store.inbox(app=desk.runner.app, session=session) if session else []
        if not any(request.for_user for request in requests):
            return json_or_text(message)
    return message


def _chat(desk: Desk, session: str, user: str | None, files: Sequence[str]) -> None:
    runner = desk.runner
    unfinished = [
        run
        for status in ("running", "waiting")
        for run in wait_for(desk.store.runs(app=runner.app, session=session, status=status, limit=20))[::-1]
    ]
    if not desk.as_json:
        keys = "Ctrl-C stops a reply, and Ctrl-D leaves."
        say(f"Chatting with {runner.app} in session {session}. {keys}", "dim")
    waiting: dict[str, Result] = {}
    for run in unfinished:
        if run.status == "running":
            complain(f"Run {run.id} was interrupted, and goes on now.", "yellow")
        waiting[run.id] = wait_for(runner.resume(run.id))
        desk.report(waiting[run.id], desk.view(chatting=True))
    last: list[Result] = []
    heard = _print_staff(desk, session, 0)
    for message in _typed_lines(prompt="" if desk.as_json else "you> "):
        heard = _print_staff(desk, session, heard)
        for run_id, before in list(waiting.items()):  # someone may have answered in another terminal
            waiting[run_id] = wait_for(runner.get(run_id))
            if waiting[run_id].status not in ("running", before.status):
                desk.report(waiting[run_id])
        if message.strip():
            last, files = [_send(desk, message, session, user, files, chatting=True)], ()
            waiting[last[0].run_id] = last[0]
            if any(request.kind == "confirmation" for request in last[0].requests):
                _drop_typed_ahead()
        waiting = {key: result for key, result in waiting.items() if result.status in ("waiting", "running")}
    if not desk.as_json:
        whose = ("--user", user) if user else ()
        say(f"\nTo come back: {desk.command('run', '--session', session, *whose)}", "dim")
    exit_for(*([] if sys.stdin.isatty() else last))


def _print_staff(desk: Desk, session: str | None, heard: int) -> int:
    """In a hand-over: what staff have written since the user did, and after the first `heard` messages."""
    requests = wait_for(desk.store.inbox(app=desk.runner.app, session=session)) if session else []
    if desk.as_json or not (request := next((one for one in requests if one.kind == "hand_over"), None)):
        return 0
    mail = wait_for(mail_for(desk.store, request.run_id, request.id))
    for body in reversed(list(itertools.takewhile(lambda body: body["by"], reversed(mail[heard:])))):
        say(f"{body['by']}> ", "bold cyan", end="")
        say(body["text"])
    return len(mail)


def _drop_typed_ahead() -> None:
    """A yes that was typed before a question was shown is no answer to it."""
    if sys.stdin.isatty() and sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _typed_lines(prompt: str) -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() history and editing)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := ask(prompt)) not in LEAVING:
            yield line


@desk_command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--retry", is_flag=True, help="Run again each function that raised. Without RUN, in all runs.")
@_budget_options
@click.option("--by", help="Who resumes it, for the audit trail.")
def resume(desk: Desk, run_id: str | None, retry: bool, by: str | None, **limits: Any) -> None:
    """Go on with a run. Without RUN, with all that crashed or have a timer due."""
    given = [name.replace("_", "-") for name, limit in limits.items() if limit is not None]
    if run_id is not None:
        budget = _changed(wait_for(desk.host.own(run_id)).budget, limits) if given else None
        results = [desk.advance(desk.runner.resume(run_id, budget=budget, retry=retry, by=by))]
    elif given:
        raise CallboardError(f"--{given[0]} raises the budget of one run. Name that run.")
    else:
        results = desk.advance(desk.runner.run_due())
        for failed in wait_for(desk.host.failed_runs()) if retry else ():
            results.append(desk.advance(desk.runner.resume(failed, retry=True, by=by)))
        results = list({result.run_id: result for result in results}.values())
    if desk.as_json:
        print_json(results if run_id is None else results[0])
    elif not results:
        say(f"Nothing to resume: no run of this app has {'failed, ' * retry}crashed or has a timer due.")
    else:
        desk.report_all(results)
    exit_for(*results)


@click.command()
@click.argument("app")
@click.argument("run_id", metavar="RUN")
@click.argument("text")
@store_option
def instruct(app: str, run_id: str, text: str, store: str) -> None:
    """Add an instruction to an unfinished run. Its agents see it before their next turn."""
    with Desk(app, store) as desk:
        wait_for(desk.runner.instruct(run_id, text))
        say(f"Sent to run {run_id}.")
