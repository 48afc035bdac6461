"""The commands that serve an app until they are stopped: `web`, `worker` and `mcp`."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

from callboard.base.errors import CallboardError, StoreError
from callboard.base.options import require
from callboard.base.values import one_line
from callboard.cli.apps import open_runner
from callboard.cli.desk import model_option, store_option, temporal_option
from callboard.cli.terminal import complain, say
from callboard.runner import Runner, host_of
from callboard.toolbox import serve_mcp

_POSITIVE = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.argument("app")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", help="Any but loopback needs --tokens.")
@click.option("--tokens", metavar="FILE", envvar="CALLBOARD_TOKENS", help="A JSON list of who may call.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name that the server goes by.")
@click.option("--max-body-mb", default=16, type=_POSITIVE, help="For one request.")
@click.option("--requests-per-minute", default=1200, type=_POSITIVE, help="For each token.")
@click.option("--guests", is_flag=True, help="Let any visitor chat, each with an identity of their own.")
@click.option("--guest-messages-per-minute", default=30, type=_POSITIVE, help="For each guest.")
@click.option("--embed", metavar="SITE", multiple=True, help="A site that may show /chat in a frame.")
@model_option
@temporal_option
@click.option("-v", "--verbose", is_flag=True, help="Log each request.")
@store_option
def web(
    app: str, port: int, host: str, tokens: str | None, max_body_mb: int, verbose: bool, **given: Any
) -> None:
    """Serve the console, the HTTP API and the chat protocols. It also fires timers and recovers runs."""
    require("web", "fastapi", "uvicorn")
    from callboard.web import create_app, load_tokens
    from callboard.web.middleware import is_loopback

    if not (tokens or given["guests"] or is_loopback(host)):
        raise CallboardError(
            f"Other machines could reach {host or 'that address'}, so it needs tokens. Pass --tokens FILE, "
            'where FILE holds [{"name": "owner", "secret": "...", "roles": ["admin"]}].'
        )
    known = load_tokens(tokens) if tokens else []
    own = {name: given.pop(name) for name in ("store", "model", "temporal")}
    runner, serve = open_runner(app, **own), not own["temporal"]
    api = create_app(runner, tokens=known, max_body_bytes=max_body_mb * 2**20, serve=serve, **given)
    for name in ("callboard", "uvicorn.access") if verbose else ():
        logging.getLogger(name).setLevel(logging.INFO)
    with _listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_serve(runner, api, listener, host))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise CallboardError(f"Cannot listen on {host}:{port}: {cause}. Try another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def _serve(runner: Runner, api: Any, listener: socket.socket, host: str) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await api.state.service.stop()  # or else open streams would hold it up
            await super().shutdown(sockets)
            await runner.close()  # here, because uvicorn then raises the signal again

    async with runner:
        await host_of(runner).driver.check(runner.app)  # an error now is better than one at the first request
        api.openapi()  # FastAPI prepares its routes lazily, and the first visitor should not wait for that
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        say(f"Serving {runner.app} at {address} (Ctrl-C stops it)")
        if api.state.service.callers.has_guests:
            say(f"Guests chat at {address}chat")
        config = uvicorn.Config(api, log_config=None, ws="none", timeout_graceful_shutdown=5)
        await Server(config).serve([listener])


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
def worker(app: str, concurrency: int, grace: float, **common: Any) -> None:
    """Serve an app's timers, and its queued and crashed runs.

    On SIGTERM or Ctrl-C it starts nothing new, lets the steps in flight finish, and exits.
    """
    asyncio.run(_work(open_runner(app, **common), concurrency, grace))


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
    host_of(runner).driver.on_advance = report
    async with runner:
        await host_of(runner).driver.check(runner.app)
        say(f"Serving {runner.app}, up to {concurrency:,} at once. Ctrl-C stops.", "dim")
        serving = asyncio.create_task(runner.serve(concurrency=concurrency))
        told = asyncio.create_task(stopping.wait())
        await asyncio.wait([serving, told], return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        complain("Finishing the steps in flight. Stop it again to leave them.", "yellow")
        await host_of(runner).driver.close(grace)
        await asyncio.gather(*reports)


async def _report(runner: Runner, run_id: str) -> None:
    with contextlib.suppress(StoreError):
        if run := await host_of(runner).store.run(run_id):
            state = f" in {run.state}" if run.state else ""
            reason = f": {one_line(run.reason, 200)}" if run.reason else ""
            say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {run.id} {run.status}{state}{reason}")


@click.command()
@click.argument("app")
@model_option
@store_option
@click.option("--port", type=click.IntRange(1, 65535), help="Serve HTTP on 127.0.0.1, instead of stdio.")
@click.option("--allow-answers", is_flag=True, help="Let the client answer approvals in a person's place.")
def mcp(app: str, model: str | None, store: str, port: int | None, allow_answers: bool) -> None:
    """Serve an app as a tool for MCP clients."""
    with _stdout_kept_clean():
        runner = open_runner(app, store=store, model=model)

    async def serve() -> None:
        async with runner:
            await serve_mcp(runner, port=port, allow_answers=allow_answers)

    if port is not None:
        complain(f"Serving {runner.app} at http://127.0.0.1:{port}/mcp", style="")
    else:
        # The SDK's read of stdin cannot be cancelled. Ending abruptly loses nothing that is in the journal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if sys.stdin.isatty():
            complain(f"Serving {runner.app} on stdio, for an MCP client.", style="")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Whatever an app prints as it loads would be taken for a message of the protocol."""
    wire = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(wire, 1)
        os.close(wire)
