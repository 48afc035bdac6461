"""An app as an MCP server."""

import asyncio
import contextlib
import os
import socket
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from callboard.agents.toolset import wire_name
from callboard.base.errors import CallboardError
from callboard.base.options import require
from callboard.base.scrubbing import scrub
from callboard.base.signature import schema_problem
from callboard.base.values import TOO_WIDE, dumps, explain, jsonable, refuse_deep, spells_too_many
from callboard.core.function import FromFunction
from callboard.core.node import Node
from callboard.intake import Message
from callboard.journal.views import Result
from callboard.runner import Runner, host_of

_MOST_READ_AHEAD = 16 * 2**20  # the SDK refuses far less than this by its size
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")
_OF_A_REQUEST = ("id", "kind", "title", "payload", "schema")
_UNFINISHED = ("failed", "stopped", "cancelled")
_TEXT = {"type": "string"}
_SESSION = {**_TEXT, "description": "From an earlier result, to go on with that conversation."}


async def serve_mcp(runner: Runner, *, port: int | None = None, allow_answers: bool = False) -> None:
    """Offer an app as a tool: over stdio until the client leaves, or over HTTP until cancelled.

    Args:
        port: Serve http://127.0.0.1:PORT/mcp instead of stdio.
        allow_answers: Let the client answer approvals and confirmations, which otherwise only a person can.
    """
    require("mcp", "mcp")
    if not isinstance(runner, Runner):
        raise CallboardError("serve_mcp takes a Runner, as in serve_mcp(Runner(root_agent)).")
    server = _server(_Offer(runner, allow_answers))
    timers = asyncio.create_task(runner.serve())
    try:
        await (_over_stdio(server) if port is None else _over_http(server, port))
    finally:
        timers.cancel()
        await asyncio.wait([timers])


class _Offer:
    """The tools that a client sees, by name: each a description, a schema and what it does."""

    def __init__(self, runner: Runner, allow_answers: bool) -> None:
        self._runner, self._root, self._allow_answers = runner, host_of(runner).root, allow_answers
        self.name = wire_name(self._root)
        schema = _parameters(self._root)
        self._session = _unused("session", schema["properties"])
        schema["properties"] = {**schema["properties"], self._session: _SESSION}
        self._reply, self._get, self._answer = (
            _unused(name, [self.name]) for name in ("reply", "get_run", "answer_request")
        )
        self.tools: dict[str, tuple[str, dict[str, Any], Callable[..., Awaitable[Result]]]] = {
            self.name: (self._root.description or f"Run {self._root.name}.", schema, self._run),
            self._reply: (
                "Give the user's reply to the question that a waiting run asked.",
                _object(run_id=_TEXT, text=_TEXT),
                self._pass_on,
            ),
            self._get: ("See where a run stands now.", _object(run_id=_TEXT), self._read),
        }
        if allow_answers:
            self.tools[self._answer] = (
                "Pass on a person's answer to a request. true approves and false rejects.",
                _object(request_id=_TEXT, value={}),
                lambda request_id, value: runner.answer(request_id, value, by="mcp"),
            )

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if name not in self.tools:
            raise CallboardError(f"There is no tool {name!r}. There are: {', '.join(self.tools)}.")
        _, schema, work = self.tools[name]
        refuse_deep(arguments, "The call")
        if problem := schema_problem(arguments, schema):
            raise CallboardError(f"Wrong arguments for {name}: {problem}.")
        return await self._report(await work(**arguments))

    async def _run(self, /, **arguments: Any) -> Result:
        session = arguments.pop(self._session, None) or None
        try:
            input = self._root.unbind(self._root.parse(arguments, None))
        except ValueError as error:
            raise CallboardError(f"Wrong arguments for {self.name}: {explain(error)}.") from None
        return await self._send(input, session)

    async def _send(self, input: Any, session: str | None, reply_to: str | None = None) -> Result:
        """The caller is a model, so it consents for the user only if the operator allows it."""
        host = host_of(self._runner)
        run = await host.submit(Message(input, session, reply_to=reply_to, may_consent=self._allow_answers))
        await host.advance(run)
        return await self._runner.get(run.parent or run.id)

    async def _read(self, run_id: str) -> Result:
        if (await host_of(self._runner).own(run_id)).user is not None:  # others may share the store
            raise CallboardError(f"Run {run_id} belongs to a user, and was not started by an MCP client.")
        return await self._runner.get(run_id)

    async def _pass_on(self, run_id: str, text: str) -> Result:
        result = await self._read(run_id)
        for request in result.requests:
            if request.for_user or request.kind == "hand_over":
                return await self._send(text, result.session, request.id if request.for_user else None)
        raise CallboardError(f"Run {run_id} has no question for the user. {self._get} says where it stands.")

    async def _report(self, result: Result) -> dict[str, Any]:
        requests = [{key: getattr(each, key) for key in _OF_A_REQUEST} for each in result.requests]
        report = {"status": result.status, "output": result.output}
        # A client's model that hears only of a failure would try again.
        unfinished = result.effects if result.status in _UNFINISHED else []
        effects = [{"tool": e.tool, "arguments": e.arguments, "status": e.status} for e in unfinished]
        extras = {
            "note": self._note(result),
            "said": result.said,
            "reason": result.reason,
            "state": result.state,
            "requests": requests,
            "effects": effects,
            "artifacts": await self._runner.artifacts(result.run_id),
        }
        report |= {key: value for key, value in extras.items() if value}
        return dict(jsonable({**report, "run_id": result.run_id, "session": result.session}, "The result"))

    def _note(self, result: Result) -> str | None:
        if result.status not in ("waiting", "running"):
            return None
        kinds = {request.kind for request in result.requests}
        if "confirmation" in kinds and not self._allow_answers:
            return f"Not finished: the user must confirm in the app itself. Call {self._get} later."
        if "hand_over" in kinds:
            return f"A person has taken over. Write to them with {self._reply}, and read with {self._get}."
        if any(request.for_user for request in result.requests):
            return f"Not finished: it asks the user a question. Give their answer to {self._reply}."
        if not result.requests:
            return f"Not finished: it is working, or waits for a time or an event. Call {self._get} later."
        if self._allow_answers:
            return f"Not finished: it waits for a person to decide. Give their decision to {self._answer}."
        return (
            "Not finished: it waits for a person to decide, in the app's inbox. "
            f"Do not start it again. Call {self._get} later."
        )


def _parameters(root: Node) -> dict[str, Any]:
    schema = dict(root.parameters)
    properties = schema.setdefault("properties", {})
    # A run has one input, which is spread over a function's parameters only if it needs several.
    if isinstance(root, FromFunction) and len(schema.get("required", ())) < 2:
        schema["properties"] = dict(list(properties.items())[:1])
    return schema


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _unused(name: str, taken: Any) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _server(offer: _Offer) -> Any:
    from mcp import types
    from mcp.server import Server

    async def list_tools(*_: Any) -> types.ListToolsResult:
        offered = offer.tools.items()
        tools = [types.Tool(name=name, description=text, input_schema=of) for name, (text, of, _) in offered]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            report = await offer.call(call.name, call.arguments or {})
        except CallboardError as error:
            return types.CallToolResult(content=[types.TextContent(text=scrub(str(error)))], is_error=True)
        return types.CallToolResult(
            content=[types.TextContent(text=dumps(report))],
            structured_content=report,
            is_error=report["status"] in _UNFINISHED,
        )

    return Server(offer.name, on_list_tools=list_tools, on_call_tool=call_tool)


async def _over_stdio(server: Any) -> None:
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (reading, writing):
        # The SDK points the descriptor at stderr, but what `print` buffers would come out later.
        with contextlib.redirect_stdout(sys.stderr):
            await server.run(reading, writing, server.create_initialization_options())


def _counting(app: Any) -> Any:
    """Refuse a body with too many values before the SDK parses it, and whatever a proxy has passed on."""
    from starlette.responses import JSONResponse

    def refusal(why: str, status: int) -> Any:
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": why}}, status)

    async def counted(scope: Any, receive: Any, send: Any) -> Any:
        if any(name in _PROXY_HEADERS for name, _ in scope.get("headers", ())):
            why = "MCP takes no token, so it serves only this machine. Serve others with `callboard web`."
            return await refusal(why, 403)(scope, receive, send)
        messages, size, more = deque[Any](), 0, scope["type"] == "http"
        while more and size <= _MOST_READ_AHEAD:
            messages.append(message := await receive())
            size, more = size + len(message.get("body", b"")), message.get("more_body", False)

        async def replay() -> Any:
            return messages.popleft() if messages else await receive()

        if spells_too_many(b"".join(message.get("body", b"") for message in messages)):
            return await refusal(f"The body {TOO_WIDE}.", 413)(scope, receive, send)
        return await app(scope, replay, send)

    return counted


async def _over_http(server: Any, port: int) -> None:
    import uvicorn

    try:
        listening = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        why = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise CallboardError(f"Cannot listen on port {port}: {why}. Choose another.") from None
    app = _counting(server.streamable_http_app(stateless_http=True))  # a run's state is in the store
    http = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2))
    vars(http)["capture_signals"] = contextlib.nullcontext  # signals are the application's business
    with listening:
        serving = asyncio.create_task(http.serve([listening]))
        try:
            await asyncio.shield(serving)
        finally:
            http.should_exit = True
            await asyncio.wait([serving])
