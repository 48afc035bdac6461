"""The `worker` command."""

import asyncio
import contextlib
import os
import signal
from datetime import datetime

import click

from callboard.cli.apps import open_runner
from callboard.cli.terminal import complain, model_option, say, store_option, temporal_option
from callboard.core.errors import StoreError
from callboard.core.values import one_line
from callboard.runner import Runner


@click.command()
@click.argument("app")
@model_option
@store_option
@temporal_option
@click.option("--concurrency", type=click.IntRange(1), default=64, show_default=True, help="Runs at once.")
@click.option(
    "--grace",
    metavar="SECONDS",
    type=click.FloatRange(0),
    default=25,
    show_default=True,
    help="How long steps in flight may take to finish, once told to stop.",
)
def worker(
    app: str, model: str | None, store: str, temporal: str | None, concurrency: int, grace: float
) -> None:
    """Serve an app's timers, and its queued and crashed runs.

    On SIGTERM or Ctrl-C it starts nothing new, lets the steps in flight finish, and exits.
    """
    asyncio.run(_work(open_runner(app, store=store, model=model, temporal=temporal), concurrency, grace))


async def _work(runner: Runner, concurrency: int, grace: float) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        if stopping.is_set():
            os._exit(1)  # like a crash, which the journal is made for
        loop.call_soon_threadsafe(stopping.set)

    reports: set[asyncio.Task[None]] = set()

    def report(run_id: str) -> None:
        reports.add(task := asyncio.create_task(_report(runner, run_id)))
        task.add_done_callback(reports.discard)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    runner._driver.on_advance = report
    async with runner:
        await runner._driver.check(runner.app)
        say(f"Serving {runner.app}, up to {concurrency:,} at once. Ctrl-C stops.", "dim")
        serving = asyncio.create_task(runner.serve(concurrency=concurrency))
        told = asyncio.create_task(stopping.wait())
        await asyncio.wait([serving, told], return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        complain("Finishing the steps in flight. Stop it again to leave them.", "yellow")
        await runner._driver.close(grace)
        await asyncio.gather(*reports)


async def _report(runner: Runner, run_id: str) -> None:
    with contextlib.suppress(StoreError):
        if run := await runner._store.run(run_id):
            state = f" in {run.state}" if run.state else ""
            reason = f": {one_line(run.reason, 200)}" if run.reason else ""
            say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {run.id} {run.status}{state}{reason}")
