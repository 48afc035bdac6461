"""A connection to an MCP server.

One task opens it, holds it and closes it, as the SDK demands. That task lives on the background loop, so the
connection outlasts any one run or loop of the application's, and can start a process whatever kind those are.
"""

import asyncio
import atexit
import contextlib
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from callboard.base.errors import CallboardError
from callboard.base.threads import background_loop
from callboard.base.values import clip
from callboard.journal.effects import IN_DOUBT
from callboard.journal.failures import describe
from callboard.models.connections import transport_for

T = TypeVar("T")
_MAX_PAGES = 100
_owners: dict[asyncio.Task[None], int] = {}  # each with the id of its process


@dataclass(frozen=True, repr=False)
class Target:
    """Any of this may hold a secret, except the name."""

    name: str
    server: str | Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    # The SDK's errors do not tell a refused token from an outage.
    _statuses: deque[int] = field(default_factory=lambda: deque(maxlen=1), init=False, compare=False)

    async def _note_status(self, response: Any) -> None:
        if response.request.method == "POST":
            self._statuses.append(response.status_code)

    def denial(self) -> str | None:
        """If the server's last answer was that we may not use it."""
        status = self._statuses.pop() if self._statuses else None
        if status not in (401, 403):
            return None
        problem = "is missing, wrong or expired" if status == 401 else "does not allow this"
        return (
            f"The MCP server {self.name} refused access (HTTP {status}): the token {problem}. "
            'Give a valid one with headers={"Authorization": "Bearer ..."}.'
        )

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.stdio import stdio_client
        from mcp.client.streamable_http import streamable_http_client

        async with contextlib.AsyncExitStack() as stack:
            transport: Any
            if isinstance(self.server, str):
                http = httpx2.AsyncClient(
                    headers=dict(self.headers),
                    timeout=httpx2.Timeout(10, read=None),
                    transport=transport_for(self.server),
                    event_hooks={"response": [self._note_status]},
                )
                transport = streamable_http_client(
                    self.server,
                    http_client=await stack.enter_async_context(http),
                    keep_open_on_network_error=True,
                )
            else:
                command, *arguments = self.server
                parameters = StdioServerParameters(
                    command=command, args=arguments, env=dict(self.env), cwd=self.cwd
                )
                transport = stdio_client(parameters, sys.__stderr__ or sys.stderr)  # a notebook's is no file
            yield await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = "it did not answer in time" if isinstance(error, TimeoutError) else describe(error)
        for secret in ([self.server] if isinstance(self.server, str) else []) + list(self.headers.values()):
            text = text.replace(secret, "…") if len(secret) > 7 else text
        return clip(text.rstrip("."), 500)


class _Owner:
    """The task that holds one client open until it is cancelled, or the transport fails."""

    def __init__(self, target: Target) -> None:
        self.opened: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold(target))
        _owners[self.task] = os.getpid()
        self.task.add_done_callback(_owners.pop)
        self.task.add_done_callback(lambda _: self._settle(ConnectionError("the connection was closed")))

    async def _hold(self, target: Target) -> None:
        try:
            async with target.client() as client:
                self._settle(client)
                await asyncio.Future()
        except Exception as error:
            self._settle(error)

    def _settle(self, client_or_error: Any) -> None:
        if not self.opened.done():
            self.opened.set_result(client_or_error)


class Connection:
    """Opened on first use, and again whenever it turns out to be dead. Usable from any loop or thread."""

    def __init__(self, target: Target, seconds: float) -> None:
        self._target, self._seconds = target, seconds
        self._owners: dict[int, _Owner] = {}  # by process id, since a fork cannot use its parent's

    async def list_tools(self) -> list[Any]:
        return (await _in_background(self._ready()))[1]

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        return await _in_background(self._call(name, arguments))

    async def close(self) -> None:
        if owner := self._owners.pop(os.getpid(), None):
            await _in_background(_end(owner.task))

    def abandon(self) -> None:
        """`close`, without waiting."""
        if owner := self._owners.pop(os.getpid(), None):
            asyncio.run_coroutine_threadsafe(_end(owner.task), owner.task.get_loop())

    async def _ready(self) -> tuple[Any, list[Any]]:
        """A client that has just answered, and its tools. Asking for those is safe to repeat."""
        for is_second_try in (False, True):
            owner = self._owners.get(os.getpid())
            if owner is None:
                owner = self._owners[os.getpid()] = _Owner(self._target)
            was_open = owner.opened.done()
            try:
                async with asyncio.timeout(self._seconds):
                    if isinstance(client := await asyncio.shield(owner.opened), Exception):
                        raise client
                    return client, await _tools_of(client)
            except Exception as error:
                problem, denial = self._target.explain(error), self._target.denial()
            if self._owners.get(os.getpid()) is owner:
                del self._owners[os.getpid()]
            await _end(owner.task)
            if is_second_try or not was_open:
                break
        raise CallboardError(denial or f"The MCP server {self._target.name} cannot be reached ({problem}).")

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError
        from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

        try:
            client, tools = await self._ready()
        except CallboardError as error:
            raise CallboardError(f"{error} {name} was not called.") from None
        if not any(tool.name == name for tool in tools):
            raise CallboardError(f"The MCP server {self._target.name} has no tool {name!r} now.")
        try:
            async with asyncio.timeout(self._seconds):
                return await client.call_tool(name, arguments)
        except Exception as error:
            problem = self._target.explain(error)
            if denial := self._target.denial():  # it may have been the answer to another call
                problem = denial.rstrip(".")
            if isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                raise CallboardError(f"The MCP server refused the call to {name}: {problem}.") from None
            problem = "the connection was lost" if isinstance(error, ConnectionClosedError) else problem
            raise CallboardError(
                f"The call to {name} got no result ({problem}). {IN_DOUBT}, so do not simply repeat it."
            ) from None


async def _tools_of(client: Any) -> list[Any]:
    tools, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise CallboardError("its list of tools does not end")


async def _end(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        if not task.cancelling():  # a second cancellation would interrupt the stopping of its process
            task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def _in_background(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))


@atexit.register
def _close_all() -> None:
    if tasks := [task for task, process in _owners.copy().items() if process == os.getpid()]:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_end(*tasks), background_loop()).result(15)
