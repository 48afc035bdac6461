"""Noticing that an agent is getting nowhere. All counts start again when the user speaks."""

from collections import Counter
from typing import TYPE_CHECKING

from callboard.core.records import Entry
from callboard.core.signals import Stopped
from callboard.core.step import Step
from callboard.core.values import digest
from callboard.models import ToolCall

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

DEFAULT_MAX_TURNS = 25


class Progress:
    def __init__(self, leader: "Agent", step: Step) -> None:
        self._leader = leader
        self._step = step
        self.reset()

    def reset(self) -> None:
        self.turns = 0
        self._repeats = Counter[str]()
        self._trail: list[str] = []
        self._stuck: str | None = None

    def note_calls(self, agent: "Agent", calls: tuple[ToolCall, ...], outcomes: list[Entry]) -> str | None:
        """A warning for the model, if it has begun to repeat itself."""
        limit, warning = agent.max_repeats, None
        marks = {
            digest(agent.name, call.name, call.arguments, call.malformed, _what_came(outcome)): call.name
            for call, outcome in zip(calls, outcomes, strict=True)
        }
        self._repeats.update(marks.keys())
        for mark, name in marks.items():
            count = self._repeats[mark]
            if limit is not None and count >= limit:
                self._get_stuck(
                    outcomes[-1],
                    f"{agent.name} made no progress: it called {name} {count} times "
                    "with the same arguments and the same result.",
                )
            elif limit is not None and count == max(2, limit - 2):
                warning = (
                    f"You have now called {name} {count} times with the same arguments and the same result. "
                    "Do something different, or answer with what you have."
                )
        return warning

    def note_transfer(self, source: str, target: str, outcome: Entry) -> None:
        self._trail = [*(self._trail or [source]), target]
        if len(self._trail) - 1 > self._leader.max_transfers:
            self._get_stuck(
                outcome,
                f"The agents made more than {self._leader.max_transfers} transfers without answering: "
                f"{' → '.join(self._trail)}. Make their descriptions more distinct, or raise max_transfers.",
            )

    def _get_stuck(self, outcome: Entry, reason: str) -> None:
        # Whoever resumes the stopped run has seen this reason, and wants one more try.
        if outcome.seq > self._step.execution.resumed_at:
            self._stuck = reason

    def check(self, agent: "Agent") -> None:
        """Before a model call that is not a replay."""
        if self._stuck is not None:
            raise Stopped(self._stuck, path=self._step.path)
        has_budget = any(meter.budget.model_calls is not None for meter in self._step.inherited.meters)
        limit = agent.max_turns or (None if has_budget else DEFAULT_MAX_TURNS)
        kept_back = bool(self._leader.supervision and self._leader.supervision.keeps_last_call)
        if limit is not None and self.turns + kept_back > limit:
            fix = "Raise its max_turns" if agent.max_turns else "Resume with Budget(model_calls=...)"
            raise Stopped(
                f"{agent.name} reached its limit of {limit} turns. {fix} to go on.", path=self._step.path
            )


def _what_came(outcome: Entry) -> object:
    return outcome.data["error"]["text"] if outcome.kind == "failed" else outcome.data["output"]
