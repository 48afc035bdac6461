"""The seam by which an evaluation takes the place of functions and models, anywhere in an app."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Protocol

from callboard.core.node import Node
from callboard.core.step import Step


class StandIns(Protocol):
    def function(self, step: Step, node: Node, input: Any, context: Any) -> Callable[[], Any] | None:
        """What to call instead of the node's function, if anything."""

    def complete(self, step: Step, model: Any, prompt: Any) -> Awaitable[Any]:
        """The reply to a model call."""


stand_ins: ContextVar[StandIns | None] = ContextVar("stand_ins", default=None)
