"""What a step takes over from the nodes above it."""

import asyncio
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from callboard.core.budget import Meter

if TYPE_CHECKING:
    from callboard.core.guardrail import Guardrail


@dataclass(frozen=True, slots=True)
class Inherited:
    model: Any = None
    meters: tuple[Meter, ...] = ()
    guardrails: tuple["Guardrail", ...] = ()
    verdicts: tuple[asyncio.Task[Any], ...] = ()  # input checks that run beside the work
    request: str = ""  # the arguments with which a model called the nearest node above
    is_helper: bool = False  # a judge or a summariser: it serves the run, not the user

    @property
    def holds_text(self) -> bool:
        """Nothing that is produced here may be shown before an output guardrail has seen it."""
        return any("output" in guardrail.on for guardrail in self.guardrails)

    def for_helper(self) -> "Inherited":
        return dataclasses.replace(self, guardrails=(), verdicts=(), is_helper=True)

    @property
    def is_cleared(self) -> bool:
        return all(task.done() and not task.cancelled() and not task.exception() for task in self.verdicts)

    async def cleared(self) -> None:
        """Wait for the checks that run beside the work. Raises what they raise."""
        for verdict in self.verdicts:
            await asyncio.shield(verdict)
