"""An app opened on a store: what every command that advances runs works with."""

import dataclasses
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

import click

from callboard.base.threads import wait_for
from callboard.cli.apps import load_app, open_runner
from callboard.cli.display import LiveView, age, describe_request, print_effects, print_trail, usage
from callboard.cli.terminal import (
    command_line,
    complain,
    json_option,
    model_option,
    print_json,
    say,
    store_option,
    temporal_option,
)
from callboard.journal.budget import Budget
from callboard.journal.records import Run
from callboard.journal.views import Result, find_run
from callboard.sop.cases import audit_trail, legal_events
from callboard.stores import open_store

T = TypeVar("T")


def desk_options(command: Callable[..., None]) -> Callable[..., None]:
    """A command takes these as `**options`, and passes them on to `Desk`."""
    return click.argument("app")(model_option(store_option(temporal_option(json_option(command)))))


class Desk:
    """It also knows how the command prints: as JSON, or for a person, with the commands to type next."""

    def __init__(
        self,
        app: str,
        store: str,
        *,
        model: str | None = None,
        temporal: str | None = None,
        as_json: bool = False,
        limits: dict[str, Any] | None = None,
    ) -> None:
        self.loaded = loaded = load_app(app)
        budget = dataclasses.replace(loaded.budget or Budget(), **limits) if limits else None
        self.store = open_store(store)
        self.runner = open_runner(loaded, store=self.store, model=model, temporal=temporal, budget=budget)
        self.app, self.location, self.as_json = app, store, as_json

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait_for(self.runner.close())

    def command(self, name: str, *words: str) -> str:
        """A command on this app and store, for the user to copy."""
        return command_line(name, self.app, *words, store=self.location)

    def advance(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return wait_for(work)
        except KeyboardInterrupt:
            self.say_interrupted()
            sys.exit(1)

    def say_interrupted(self) -> None:
        complain(f"Interrupted. To go on: {self.command('resume')}", "yellow")

    def view(self, chatting: bool = False) -> LiveView:
        return LiveView(self.app, self.location, label_speakers=chatting)

    def report(self, result: Result, view: LiveView | None = None) -> None:
        if self.as_json:
            print_json(result)
        elif result.state is not None:
            self.report_case(result, seen=-1)
        else:
            view = view or self.view()
            view.user = wait_for(find_run(self.store, result.run_id)).user
            view.conclude(result)

    def report_all(self, results: list[Result]) -> None:
        if self.as_json:
            return print_json(results)
        for result in results:
            say(f"Run {result.run_id}: {result.status}", "dim")
            self.report(result)

    def report_case(self, result: Result, seen: int) -> None:
        """The moves after the first `seen` (-1 gives the last), and what can happen next."""
        if self.as_json:
            return print_json(result)
        run = wait_for(find_run(self.store, result.run_id))
        print_trail(wait_for(audit_trail(self.store, run))[seen:])
        events = wait_for(legal_events(self.store, run))
        if run.state is None and not events:
            return self.view().conclude(result)
        self.say_standing(run, result)
        for name, schema in events.items():
            say(f"  {self.command('send', run.id, name)} {usage(schema)}".rstrip(), "dim")
        if run.status == "waiting" and run.due_at is not None:
            say(f"  {self.command('worker')}  # fires its timers", "dim")

    def say_standing(self, run: Run, result: Result) -> None:
        where = f"Case {run.id}" + (f" in {run.state}" if run.state else "")
        if result.status in ("failed", "stopped"):
            complain(f"{where} {result.status}: {result.reason}")
            print_effects(result)
            complain(f"  {self.command('resume', run.id)}  # tries again", "dim")
            complain(f"  {self.command('cancel', run.id)} --undo  # gives it up, and undoes it", "dim")
        elif result.status == "waiting":
            wait = None if run.due_at is None else age(run.due_at - time.time())
            say(f"{where} is waiting.{f' Its next timer is in {wait}.' if wait else ''}", "yellow")
        else:
            say(f"{where} is {result.status}.", "green" if result.status == "done" else "yellow")
        for before, request in zip([None, *result.requests], result.requests, strict=False):
            describe_request(request, self.app, self.location, before)


def exit_for(*results: Result) -> None:
    sys.exit(int(any(result.status in ("stopped", "failed", "cancelled") for result in results)))
