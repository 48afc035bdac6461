"""Offering an app to other agents, as an MCP server."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator

import click

from callboard.cli.apps import open_runner
from callboard.cli.terminal import complain, model_option, store_option
from callboard.toolbox import serve_mcp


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
