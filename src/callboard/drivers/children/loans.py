"""A budget shared between processes. What a child may spend is set aside first, so no limit is overshot."""

import dataclasses
from typing import Any

from callboard.core.budget import Budget, Meter, used
from callboard.core.records import Run
from callboard.core.signals import Stopped
from callboard.core.step import Step
from callboard.core.usage import Usage

_KINDS = ("model_calls", "tool_calls", "tokens", "cost")


class Lender:
    """For one map. `loans` is in the run's summary, so it commits together with the usage that it adds."""

    def __init__(self, step: Step, loans: dict[str, Any]) -> None:
        self._step = step
        self._meters = step.inherited.meters
        self._loans = loans

    def count(self, child: Run, is_over: bool) -> None:
        """Add what a child has spent since the last look; if it has ended, take the rest back."""
        if child.id not in self._loans:  # the map had finished, and is entered again
            self.note(child.id, usage=dataclasses.asdict(child.usage))
        loan, usage = self._loans[child.id], dataclasses.asdict(child.usage)
        more = {name: None if n is None else n - (loan["usage"][name] or 0) for name, n in usage.items()}
        for meter in self._meters:
            meter.usage += Usage(**more)  # type: ignore[arg-type]
        self.note(child.id, usage=usage, limits={} if is_over else loan["limits"])

    def lend(self, child_id: str, child: Run | None, among: int) -> Budget:
        """Half of what is free is kept, for the parent's other branches and children that need more."""
        limits: dict[str, Any] = {}
        self.note(child_id, limits={})
        for kind in _KINDS:
            if (free := self._free(kind)) is not None:
                share = free / (2 * among) if kind == "cost" else min(free, max(1, free // (2 * among)))
                limits[kind] = ((used(child.usage, kind) or 0) if child else 0) + share
        self.note(child_id, limits=limits)
        timed = [left for meter in self._meters if (left := self._seconds_left(meter)) is not None]
        return Budget(
            **limits, seconds=(child.seconds if child else 0) + max(0, min(timed)) if timed else None
        )

    def note(self, child_id: str, **facts: Any) -> None:
        fresh = {"path": self._step.path, "limits": {}, "usage": dataclasses.asdict(Usage())}
        loan = self._loans.get(child_id, fresh) | facts
        if loan != self._loans.get(child_id):
            self._loans[child_id] = loan
            self._step.execution.journal.changes  # noqa: B018  (asks for a commit of the summary)

    def can_top_up(self, child: Run) -> bool:
        return any(self._free(kind) != 0 for kind in exhausted(child))

    def out_of_time(self) -> Stopped | None:
        late = (m for m in self._meters if (left := self._seconds_left(m)) is not None and left <= 0)
        return next((meter.out_of_time() for meter in late), None)

    def raise_if_spent(self, child: Run) -> None:
        """In the parent's own words, naming the budget that the user set."""
        for meter in self._meters:
            if exhausted(child) != ["tool_calls"]:
                meter.check_model_call()
            if "tool_calls" in exhausted(child):
                meter.check_tool_call()

    def _free(self, kind: str) -> float | None:
        return min((free for meter in self._meters if (free := meter.free(kind)) is not None), default=None)

    def _seconds_left(self, meter: Meter) -> float | None:
        return meter.seconds_left(self._step.execution.now())


def exhausted(child: Run) -> list[str]:
    limits = {kind: getattr(child.budget, kind) for kind in _KINDS}
    return [k for k, limit in limits.items() if limit is not None and (used(child.usage, k) or 0) >= limit]
