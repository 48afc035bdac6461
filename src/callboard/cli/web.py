"""Serving the console and the HTTP API."""

import asyncio
import contextlib
import gc
import logging
import socket
from typing import Any

import click

from callboard.cli.apps import open_runner
from callboard.cli.terminal import model_option, say, store_option, temporal_option
from callboard.core.errors import CallboardError
from callboard.core.extras import require
from callboard.runner import Runner

_POSITIVE = click.IntRange(1)


@click.command()
@click.argument("app")
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs --tokens.")
@click.option("--tokens", metavar="FILE", envvar="CALLBOARD_TOKENS", help="A JSON list of who may call.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name that the server goes by.")
@click.option("--max-body-mb", default=16, type=_POSITIVE, show_default=True, help="For one request.")
@click.option(
    "--requests-per-minute", default=1200, type=_POSITIVE, show_default=True, help="For each token."
)
@model_option
@temporal_option
@click.option("-v", "--verbose", is_flag=True, help="Log each request.")
@store_option
def web(
    app: str,
    port: int,
    host: str,
    tokens: str | None,
    hosts: tuple[str, ...],
    max_body_mb: int,
    requests_per_minute: int,
    model: str | None,
    temporal: str | None,
    verbose: bool,
    store: str,
) -> None:
    """Serve the web console and the HTTP API. It also fires timers and recovers crashed runs."""
    require("web", "fastapi", "uvicorn")
    from callboard.web import create_app, load_tokens
    from callboard.web.gate import is_loopback

    if not (tokens or is_loopback(host)):
        raise CallboardError(
            f"Other machines could reach {host or 'that address'}, so it needs tokens. Pass --tokens FILE, "
            'where FILE holds [{"name": "owner", "secret": "...", "roles": ["admin"]}].'
        )
    known = load_tokens(tokens) if tokens else []
    runner = open_runner(app, store=store, model=model, temporal=temporal)
    api = create_app(
        runner,
        tokens=known,
        hosts=hosts,
        max_body_bytes=max_body_mb * 2**20,
        requests_per_minute=requests_per_minute,
        serve=not temporal,
    )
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
        await runner._driver.check(runner.app)  # an error now is better than one at the first request
        api.openapi()  # FastAPI prepares its routes lazily, and the first visitor should not wait for that
        gc.freeze()  # a long run's entries set off collections, which need not walk all that was imported
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        say(f"Serving {runner.app} at {address} (Ctrl-C stops it)")
        config = uvicorn.Config(api, log_config=None, ws="none", timeout_graceful_shutdown=5)
        await Server(config).serve([listener])
