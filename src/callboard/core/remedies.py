"""What may follow when a node is stopped or fails."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from callboard.core.node import Node
from callboard.core.step import Step


@dataclass(frozen=True)
class Incident:
    """What an `Alert` is told."""

    run_id: str
    path: str
    status: str  # "stopped" or "failed"
    reason: str
    output: Any  # the work so far


class WrapUp(ABC):
    """A remedy that makes one model call, which the budget keeps back for it."""

    @abstractmethod
    async def _give(self, node: Node, step: Step, input: Any, incident: Incident) -> Any: ...


@dataclass(frozen=True)
class Fallback:
    """Give the same input to another node, and use its output."""

    node: Node | Callable[..., Any]


@dataclass(frozen=True)
class AskPerson:
    """Open a request in the inbox, and use the person's answer as the output."""

    title: str = "Please take over."


@dataclass(frozen=True)
class Alert:
    """Call a function with the `Incident`. It can stand beside one of the others."""

    hook: Callable[[Incident], Any]


Remedy = WrapUp | Fallback | AskPerson | Alert
