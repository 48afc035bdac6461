"""An MCP server's tools as an agent's."""

import base64
import dataclasses
import logging
import mimetypes
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import urlsplit

from callboard.base.errors import CallboardError
from callboard.base.options import check_seconds, check_url, require
from callboard.base.values import as_text, dumps
from callboard.core.context import Context
from callboard.core.node import Node
from callboard.toolbox.mcp.connection import Connection, Target
from callboard.toolbox.pages import unescaped
from callboard.tools.tool import Tool, ToolSource

log = logging.getLogger("callboard")
Names = bool | Sequence[str]
Rule = Callable[[str, dict[str, Any]], Any]


def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    approval: Names | Rule = False,
    repeatable: Names = False,
    prefix: str = "",
    timeout: float = 60,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    name: str | None = None,
) -> "McpTools":
    """The tools of an MCP server, for `Agent(tools=[...])`. Nothing is contacted until an agent runs.

    Args:
        server: A URL, for Streamable HTTP; or a command as a list, to start and speak to over stdio.
        include, exclude: Tools by the server's names for them, in which `*` matches anything.
        approval: True, such names, or a function of a tool's name and arguments.
        repeatable: True, or the names of tools that may run again unasked after a crash.
        prefix: Put before each name, for an agent with several servers.
        timeout: Seconds to wait for a connection, and for each call.
        env, cwd: For a command. It inherits only PATH, HOME and a few more such variables.
        headers: For a URL.
        name: What traces and errors call the server.
    """
    require("mcp", "mcp")
    if isinstance(server, str):
        check_url(server, 'Unless it is a command as a list, such as ["python", "server.py"], an MCP server')
        place: str | list[str] = server
    elif isinstance(server, list | tuple) and server:
        place = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in server]
    else:
        raise CallboardError('An MCP server is a URL, or a command such as ["python", "server.py"].')
    if (env or cwd) if isinstance(place, str) else headers:
        raise CallboardError("In mcp_tools, env and cwd go with a command, and headers with a URL.")
    for given in (env or {}, headers or {}):
        if not isinstance(given, Mapping) or not all(isinstance(value, str) for value in given.values()):
            raise CallboardError("env and headers are dicts whose values must be text. Is a variable unset?")
    name = name or (str(urlsplit(place).hostname) if isinstance(place, str) else PurePath(place[0]).name)
    headers = {key: value.strip() for key, value in (headers or {}).items()}
    target = Target(name, place, dict(env or {}), None if cwd is None else os.fspath(cwd), headers)
    choice = _Choice(
        _names(True if include is None else include, "include"),
        _names(exclude, "exclude"),
        approval if callable(approval) else _names(approval, "approval"),
        _names(repeatable, "repeatable"),
    )
    check_seconds(timeout, "The timeout of mcp_tools")
    return McpTools(name, Connection(target, timeout), choice, prefix)


@dataclasses.dataclass(frozen=True)
class _Choice:
    include: list[str]
    exclude: list[str]
    approval: list[str] | Rule
    repeatable: list[str]

    def check(self, server: str, names: list[str]) -> None:
        """A misspelt name would quietly leave a tool in reach, or without its approval."""
        for option, patterns in vars(self).items():
            for pattern in () if callable(patterns) else patterns:
                if "*" not in pattern and not any(_matches(name, [pattern]) for name in names):
                    raise CallboardError(
                        f"{option} names {pattern!r}, but the tools of the MCP server {server} are: "
                        f"{', '.join(names) or 'none'}."
                    )

    def offers(self, name: str) -> bool:
        return _matches(name, self.include) and not _matches(name, self.exclude)

    def approval_of(self, name: str) -> Any:
        rule = self.approval
        return (lambda arguments: rule(name, arguments)) if callable(rule) else _matches(name, rule)


class McpTools(ToolSource):
    def __init__(self, name: str, connection: Connection, choice: _Choice, prefix: str) -> None:
        async def list_tools() -> list[dict[str, Any]]:
            tools = await connection.list_tools()
            choice.check(name, [tool.name for tool in tools])
            return [
                {"name": tool.name, "description": tool.description or "", "schema": tool.input_schema}
                | ({"read_only": True} if tool.annotations and tool.annotations.read_only_hint else {})
                for tool in tools
                if choice.offers(tool.name)
            ]

        super().__init__(list_tools, name=name, description=f"The MCP server {name}.", repeatable=True)
        self._connection, self._choice, self._prefix = connection, choice, prefix
        self._built: tuple[Any, list[Node]] = None, []
        weakref.finalize(self, connection.abandon).atexit = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Disconnect, and stop the server's process. A later call connects again."""
        await self._connection.close()

    def tools(self, listing: Any) -> list[Node]:
        built = self._built
        if built[0] != listing:  # checking their schemas is slow
            offered = (self._tool(**one) for one in listing if self._choice.offers(one["name"]))
            built = self._built = listing, [tool for tool in offered if tool]
        return built[1]

    def _tool(
        self, name: str, description: str, schema: dict[str, Any], read_only: bool = False
    ) -> Tool | None:
        connection = self._connection

        async def call(_ctx: Context, **arguments: Any) -> Any:
            return await _value_of(await connection.call(name, arguments), name, _ctx)

        try:
            return Tool.from_schema(
                self._prefix + re.sub("[/#~]", "_", name),
                schema,
                call,
                description=description,
                approval=self._choice.approval_of(name),
                repeatable=read_only or _matches(name, self._choice.repeatable),
            )
        except CallboardError as error:
            log.warning("A tool of the MCP server %s is left out. %s", self.name, error)
            return None


def _names(given: Names, option: str) -> list[str]:
    if isinstance(given, bool):
        return ["*"] * given
    if not isinstance(given, list | tuple | set) or not all(isinstance(name, str) for name in given):
        raise CallboardError(f'The {option} of mcp_tools takes a list of names, such as ["get_*", "search"].')
    return list(given)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


async def _value_of(result: Any, name: str, ctx: Context) -> Any:
    """Images and other files become artifacts, which keeps their bytes out of the prompt."""
    texts: list[str] = []
    files: list[dict[str, Any]] = []
    for block in result.content:
        part = getattr(block, "resource", block)
        if (text := getattr(part, "text", None)) is not None:
            texts.append(unescaped(text))
        elif data := getattr(part, "data", None) or getattr(part, "blob", None):
            stem = re.sub(r"\W", "_", name)
            file = f"{stem}-{len(files) + 1}{mimetypes.guess_extension(part.mime_type or '') or ''}"
            files.append(
                dataclasses.asdict(await ctx.save_artifact(file, base64.b64decode(data), part.mime_type))
            )
        else:
            texts.append(dumps(block.model_dump(mode="json", exclude_none=True)))
    value = result.structured_content
    if result.is_error:
        raise CallboardError("\n".join(texts) or as_text(value or f"{name} failed, and gave no reason."))
    if isinstance(value, dict) and list(value) == ["result"]:  # how SDKs wrap what is not an object
        value = unescaped(value["result"]) if isinstance(value["result"], str) else value["result"]
    elif value is None:
        value = "\n".join(texts)
    return {"result": value, "artifacts": files} if files else value
