"""What a command works on: a store, or an app that is opened on one."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

import click

from callboard.base.threads import wait_for
from callboard.cli.apps import load_app, open_runner
from callboard.cli.display import LiveView, age, describe_requests, print_effects, print_trail, usage
from callboard.cli.terminal import command_line, complain, print_json, say
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.journal.views import Result, find_run
from callboard.runner import host_of
from callboard.sop.cases import audit_trail, legal_events
from callboard.stores import DEFAULT_STORE, open_store

T = TypeVar("T")
store_option = click.option(
    "--store", default=DEFAULT_STORE, envvar="CALLBOARD_STORE", show_default=True, help="Where runs are kept."
)
model_option = click.option(
    "--model", metavar="SPEC", help='For agents without one, as in "local:" or "deepseek:NAME".'
)
temporal_option = click.option(
    "--temporal",
    metavar="HOST:PORT",
    envvar="CALLBOARD_TEMPORAL",
    help="Run on a cluster, through Temporal. Also CALLBOARD_TEMPORAL.",
)


def _keep_stdout_for_json(context: click.Context, _option: click.Parameter, wanted: bool) -> bool:
    """Whatever the app's own code prints goes to stderr."""
    if wanted:
        context.with_resource(contextlib.redirect_stdout(sys.stderr))
    return wanted


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON.", callback=_keep_stdout_for_json
)


def desk_command(**settings: Any) -> Callable[[Callable[..., None]], click.Command]:
    """A command that takes APP and the common options. Its function is given a `Desk` in their place."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def command(app: str, store: str, model: str, temporal: str, as_json: bool, **own: Any) -> None:
            with Desk(app, store, model, temporal, as_json) as desk:
                function(desk, **own)

        common = click.argument("app")(model_option(store_option(temporal_option(json_option(command)))))
        name = function.__name__.strip("_").replace("_", "-")
        return click.command(name, click.Command, **settings)(common)

    return decorate


def store_command(lists: bool = False) -> Callable[[Callable[..., Awaitable[None]]], click.Command]:
    """A command that needs no app. Its function is given the open store."""

    def decorate(function: Callable[..., Awaitable[None]]) -> click.Command:
        @functools.wraps(function)
        def command(store: str, **own: Any) -> None:
            using(store, functools.partial(function, **own), lists)

        return click.command()(store_option(json_option(command)))

    return decorate


def using(location: str, work: Callable[[Store], Awaitable[T]], lists: bool = False) -> T:
    """To work that only `lists`, a store that is yet to be made is an empty one."""
    is_file = "://" not in location and location != "memory"
    if lists and is_file and not os.path.exists(os.path.expanduser(location)):
        complain(f"There is no store at {location} yet.", "dim")
        location = "memory"

    async def use() -> T:
        store = open_store(location, create=False)
        try:
            return await work(store)
        finally:
            await store.close()

    return wait_for(use())


class Desk:
    """It also knows how the command prints: as JSON, or for a person, with the commands to type next."""

    def __init__(
        self,
        app: str,
        store: str,
        model: str | None = None,
        temporal: str | None = None,
        as_json: bool = False,
    ) -> None:
        self.loaded = load_app(app)
        self.runner = open_runner(self.loaded, store=store, model=model, temporal=temporal)
        self.host = host_of(self.runner)
        self.store = self.host.store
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

    def tell(self, result: Result, text: str, style: str = "") -> None:
        if self.as_json:
            return print_json(result)
        say(text, style)

    def view(self, chatting: bool = False) -> LiveView:
        return LiveView(self.app, self.location, chatting)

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
        describe_requests(result.requests, self.app, self.location, result.session)


def exit_for(*results: Result) -> None:
    sys.exit(int(any(result.status in ("stopped", "failed", "cancelled") for result in results)))
