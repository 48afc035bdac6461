"""The commands for a person whom runs wait for."""

import contextlib
import getpass
import json
import sys
from datetime import datetime
from typing import Any

import click

from callboard.answers import PROPOSED, expected, find_open
from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.base.values import as_text, count
from callboard.cli.desk import Desk, desk_options, exit_for
from callboard.cli.display import describe_request, show_request
from callboard.cli.inspecting import listing
from callboard.cli.terminal import complain, json_option, model_option, print_json, say, store_option
from callboard.cli.typed import read_answer
from callboard.journal.records import Request, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run


@click.command(context_settings={"ignore_unknown_options": True})  # so that VALUE may be -5
@desk_options
@click.argument("request_id", metavar="REQUEST")
@click.argument("value")
@click.option("--by", help="Who is answering, for the record.")
@click.option("--reason", help="Why. An agent is told the reason for a rejection.")
@click.option("--all", "to_all", is_flag=True, help="Also answer for each run that diverged in the same way.")
def answer(
    request_id: str, value: str, by: str | None, reason: str | None, to_all: bool, **options: Any
) -> None:
    """Answer a request, and advance its run. VALUE is JSON or plain text."""
    with Desk(**options) as desk:
        given = read_answer(value, wait_for(find_open(desk.store, request_id)))
        if to_all:
            results = desk.advance(desk.runner.answer_all(request_id, given, by=by, reason=reason))
            desk.report_all(results)
        else:
            results = [desk.advance(desk.runner.answer(request_id, given, by=by, reason=reason))]
            desk.report(results[0])
        exit_for(*results)


@click.command()
@desk_options
@click.argument("request_id", metavar="REQUEST")
@click.argument("assignee")
@click.option("--by", help="Who passes it on, for the record.")
@click.option("--reason", help="Why, for the record.")
def reassign(request_id: str, assignee: str, by: str | None, reason: str | None, **options: Any) -> None:
    """Pass an open request to another person or role. Its deadline stays."""
    with Desk(**options) as desk:
        result = desk.advance(desk.runner.reassign(request_id, assignee, by=by, reason=reason))
        print_json(result) if desk.as_json else say(f"Request {request_id} is now for {assignee}.")


@click.command()
@desk_options
@click.argument("run_id", metavar="RUN")
@click.argument("path")
@click.argument("value")
@click.option("--by", help="Who says so, for the record.")
@click.option("--reason", help="How you know, for the record.")
def settle(run_id: str, path: str, value: Any, by: str | None, reason: str | None, **options: Any) -> None:
    """Say what became of an effect that raised or is in doubt: fail, or {"result": ...}."""
    with contextlib.suppress(ValueError):
        value = json.loads(value)
    with Desk(**options) as desk:
        result = desk.advance(desk.runner.settle(run_id, path, value, by=by, reason=reason))
        if desk.as_json:
            return print_json(result)
        say(f"Recorded that the call at {path} {'did not happen' if value == 'fail' else 'happened'}.")


@click.command("say")
@desk_options
@click.argument("session")
@click.argument("text")
@click.option("--by", help="Your name, which the customer sees. The default is your login name.")
def say_(session: str, text: str, by: str | None, **options: Any) -> None:
    """Write to the customer of a session that is handed over to a person."""
    with Desk(**options) as desk:
        result = desk.advance(desk.runner.say(session, text, by=by or getpass.getuser()))
        print_json(result) if desk.as_json else say(
            f"Sent. To end: {desk.command('hand-back', session)}", "dim"
        )


@click.command("hand-back")
@desk_options
@click.argument("session")
@click.option("--note", help="For the agent.")
@click.option("--by", help="Who hands it back, for the record.")
def hand_back(session: str, note: str | None, by: str | None, **options: Any) -> None:
    """End a hand-over, and let the agent go on."""
    with Desk(**options) as desk:
        desk.report(result := desk.advance(desk.runner.hand_back(session, note, by=by)))
        exit_for(result)


@click.command()
@click.argument("app", required=False)
@click.option("--app", "app_name", metavar="NAME", help="Only this app's.")
@click.option("--assignee", help="Only those for this person or role.")
@click.option("--by", help="Who is answering, for the record. The default is your login name.")
@model_option
@store_option
@json_option
def inbox(
    app: str | None,
    app_name: str | None,
    assignee: str | None,
    by: str | None,
    model: str | None,
    store: str,
    as_json: bool,
) -> None:
    """List the requests that wait for a person. With APP, go through them and answer."""

    async def read(opened: Store) -> list[tuple[Request, Run]]:
        requests = [r for r in await opened.inbox(app=app_name) if assignee in (None, r.assignee)]
        return [(request, await find_run(opened, request.run_id)) for request in requests]

    if app is not None:
        with Desk(app, store, model=model) as desk:
            app_name = desk.runner.app
            if not as_json:
                return _go_through(desk, assignee, by or getpass.getuser())
    found = listing(store, read)
    if as_json:
        return print_json([request for request, _ in found])
    for request, run in found:
        _heading(request, run)
        describe_request(request, "APP", store)
        say()
    say("To go through them, name the app: callboard inbox APP" if found else "Nothing is waiting.", "dim")


def _heading(request: Request, run: Run) -> None:
    kind = "question to the user" if request.for_user else request.kind.replace("_", " ")
    since = f"{datetime.fromtimestamp(request.created_at):%Y-%m-%d %H:%M}"
    say(f"{request.id}  {kind}", "bold")
    say(f"{run.app}, session {run.session}, {run.id}, since {since}", "dim")


def _go_through(desk: Desk, assignee: str | None, by: str) -> None:
    """The inbox is read afresh each time, since an answer may open a request and others answer too."""
    skipped: set[str] = set()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while waiting := [
            request
            for request in wait_for(desk.runner.inbox())
            if request.id not in skipped and not request.for_user and assignee in (None, request.assignee)
        ]:
            _heading(waiting[0], wait_for(find_run(desk.store, waiting[0].run_id)))
            show_request(waiting[0])
            if not _settle(desk, waiting[0], by):
                skipped.add(waiting[0].id)
            say()
        say(f"{count(len(skipped), 'request')} skipped." if skipped else "Nothing is waiting.")


def _settle(desk: Desk, request: Request, by: str) -> bool:
    can_edit = request.kind in ("approval", "correction") and "anyOf" in request.schema
    is_yes_or_no = can_edit or request.schema.get("type") == "boolean"
    menu = "y approves, n rejects" + ", e edits" * can_edit if is_yes_or_no else expected(request)
    while typed := _line(f"Answer ({menu}; Enter skips): "):
        value = {"edit": _edited(request)} if can_edit and typed == "e" else read_answer(typed, request)
        if is_yes_or_no and isinstance(value, str):  # a slip of the finger must not replace a draft
            complain(f"Type one of these: {menu}.")
            continue
        reason = _line("Reason: ") if value is False and is_yes_or_no else ""
        try:
            result = desk.advance(desk.runner.answer(request.id, value, by=by, reason=reason or None))
        except CallboardError as error:
            complain(str(error))
            if request not in wait_for(desk.runner.inbox()):
                break
        else:
            say(f"Run {result.run_id}: {result.status}", "dim")
            if not result.requests:
                desk.report(result)
            return True
    return False


def _edited(request: Request) -> Any:
    """Simple fields are asked for one by one. Anything larger opens in the user's editor."""
    before = next(request.payload[key] for key in PROPOSED if key in request.payload)
    if isinstance(before, dict) and not any(isinstance(value, dict | list) for value in before.values()):
        return {
            name: _changed(value, _line(f"  {name} [{as_text(value)}]: ")) for name, value in before.items()
        }
    if not sys.stdin.isatty():
        return _changed(before, _line("New version: "))
    is_text = isinstance(before, str)
    shown = before if is_text else json.dumps(before, ensure_ascii=False, indent=2)
    return _changed(before, (click.edit(shown, extension=".md" if is_text else ".json") or "").rstrip("\n"))


def _changed(before: Any, typed: str) -> Any:
    if typed and not isinstance(before, str):
        with contextlib.suppress(ValueError):
            return json.loads(typed)
    return typed or before


def _line(prompt: str) -> str:
    say(prompt, end="")
    typed = input().strip()
    if not sys.stdin.isatty():
        say(typed)
    return typed
