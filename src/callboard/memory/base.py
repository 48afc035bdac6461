"""How a kind of memory plugs into an agent."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from callboard.core.context import Context
from callboard.core.node import Node


class Exchange(Protocol):
    """One invocation of an agent, as its memories see it. A `name` must be used once in an invocation."""

    context: Context[Any]  # for reading: the user, the session, state
    input: str  # what the agent was asked

    async def call(self, name: str, function: Callable[[Context[Any]], Any]) -> Any:
        """Run a function as a repeatable step of the run, and return its JSON result."""

    async def generate(self, name: str, instruction: str, text: str, output_schema: Any = None) -> Any:
        """Call the agent's model as a step of the run, within its budget."""


class Memory:
    """Something that `Agent(memory=...)` takes. It is shared between runs, so it keeps nothing itself."""

    tools: Sequence[Node] = ()

    async def _before(self, exchange: Exchange) -> str:
        """Text to add to the system message, for the whole invocation."""
        return ""

    async def _after(self, exchange: Exchange, said: Sequence[str], answer: str) -> None:
        """Called when the agent has its answer. `said` is what the user said during the invocation."""
