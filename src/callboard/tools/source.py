"""Tools that are known only at run time, such as an MCP server's."""

from abc import abstractmethod
from typing import Any

from callboard.core.function import Function
from callboard.core.node import Node


class ToolSource(Function):
    """Running it lists its tools, as JSON. That is a step like any other, so a replay needs no server."""

    @abstractmethod
    def tools(self, listing: Any) -> list[Node]:
        """The tools that a result of its own describes. This must not touch the world."""
