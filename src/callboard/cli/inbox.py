"""The commands for a person whom runs wait for."""

import contextlib
import getpass
import json
import sys
from typing import Any

import click

from callboard.answers import PROPOSED, expected, find_open
from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.base.values import as_text, count
from callboard.cli.desk import Desk, desk_command, exit_for, json_option, model_option, store_option, using
from callboard.cli.display import describe_requests, minute, show_request
from callboard.cli.terminal import complain, print_json, say
from callboard.cli.typed import ask, json_or_text, read_answer
from callboard.journal.records import Request, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run


@desk_command(context_settings={"ignore_unknown_options": True})  # so that VALUE may be -5
@click.argument("request_id", metavar="REQUEST")
@click.argument("value")
@click.option("--by", help="Who is answering, for the record.")
@click.option("--reason", help="Why. An agent is told the reason for a rejection.")
@click.option("--all", "to_all", is_flag=True, help="Also answer for each run that diverged in the same way.")
def answer(desk: Desk, request_id: str, value: str, to_all: bool, **record: str | None) -> None:
    """Answer a request, and advance its run. VALUE is JSON or plain text."""
    given = read_answer(value, wait_for(find_open(desk.store, request_id)))
    if to_all:
        desk.report_all(results := desk.advance(desk.runner.answer_all(request_id, given, **record)))
    else:
        results = [desk.advance(desk.runner.answer(request_id, given, **record))]
        desk.report(results[0])
    exit_for(*results)


@desk_command()
@click.argument("request_id", metavar="REQUEST")
@click.argument("assignee")
@click.option("--by", help="Who passes it on, for the record.")
@click.option("--reason", help="Why, for the record.")
def reassign(desk: Desk, request_id: str, assignee: str, **record: str | None) -> None:
    """Pass an open request to another person or role. Its deadline stays."""
    result = desk.advance(desk.runner.reassign(request_id, assignee, **record))
    desk.tell(result, f"Request {request_id} is now for {assignee}.")


@desk_command()
@click.argument("run_id", metavar="RUN")
@click.argument("path")
@click.argument("value")
@click.option("--by", help="Who says so, for the record.")
@click.option("--reason", help="How you know, for the record.")
def settle(desk: Desk, run_id: str, path: str, value: str, **record: str | None) -> None:
    """Say what became of an effect that raised or is in doubt: fail, or {"result": ...}."""
    result = desk.advance(desk.runner.settle(run_id, path, given := json_or_text(value), **record))
    fate = "did not happen" if given == "fail" else "happened"
    desk.tell(result, f"Recorded that the call at {path} {fate}.")


@desk_command()
@click.argument("session")
@click.argument("text")
@click.option("--by", help="Your name, which the customer sees. The default is your login name.")
def say_(desk: Desk, session: str, text: str, by: str | None) -> None:
    """Write to the customer of a session that is handed over to a person."""
    result = desk.advance(desk.runner.say(session, text, by=by or getpass.getuser()))
    desk.tell(result, f"Sent. To end: {desk.command('hand-back', session)}", "dim")


@desk_command()
@click.argument("session")
@click.option("--note", help="For the agent.")
@click.option("--by", help="Who hands it back, for the record.")
def hand_back(desk: Desk, session: str, note: str | None, by: str | None) -> None:
    """End a hand-over, and let the agent go on."""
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
def inbox(app: str | None, app_name: str | None, assignee: str | None, by: str | None, **common: Any) -> None:
    """List the requests that wait for a person. With APP, go through them and answer."""
    if app is not None:
        with Desk(app, **common) as desk:
            app_name = desk.runner.app
            if not desk.as_json:
                return _go_through(desk, assignee, by or getpass.getuser())

    async def show(store: Store) -> None:
        requests = [one for one in await store.inbox(app=app_name) if assignee in (None, one.assignee)]
        if common["as_json"]:
            return print_json(requests)
        for request in requests:
            _heading(request, run := await find_run(store, request.run_id))
            describe_requests([request], "APP", common["store"], run.session)
            say()
        hint = "To go through them, name the app: callboard inbox APP"
        say(hint if requests else "Nothing is waiting.", "dim")

    using(common["store"], show, lists=True)


def _heading(request: Request, run: Run) -> None:
    kind = "question to the user" if request.for_user else request.kind.replace("_", " ")
    say(f"{request.id}  {kind}", "bold")
    say(f"{run.app}, session {run.session}, {run.id}, since {minute(request.created_at)}", "dim")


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
    while typed := ask(f"Answer ({menu}; Enter skips): "):
        value = {"edit": _edited(request)} if can_edit and typed == "e" else read_answer(typed, request)
        if is_yes_or_no and isinstance(value, str):  # a slip of the finger must not replace a draft
            complain(f"Type one of these: {menu}.")
            continue
        reason = ask("Reason: ") if value is False and is_yes_or_no else ""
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
            name: _changed(value, ask(f"  {name} [{as_text(value)}]: ")) for name, value in before.items()
        }
    if not sys.stdin.isatty():
        return _changed(before, ask("New version: "))
    is_text = isinstance(before, str)
    shown = before if is_text else json.dumps(before, ensure_ascii=False, indent=2)
    return _changed(before, (click.edit(shown, extension=".md" if is_text else ".json") or "").rstrip("\n"))


def _changed(before: Any, typed: str) -> Any:
    if not typed:
        return before
    return typed if isinstance(before, str) else json_or_text(typed)
