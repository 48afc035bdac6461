"""A run on a cluster's worker: it decides which of its maps to spread."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from callboard.core import recovery
from callboard.core.budget import LOANS, Budget, Meter
from callboard.core.execution import Listener, Services
from callboard.core.parallel import Branches, Map, Spreading
from callboard.core.records import Lease, Run
from callboard.core.signals import Parked
from callboard.core.step import Scope, Step
from callboard.drivers.children.family import Family
from callboard.drivers.relay import Relaying

if TYPE_CHECKING:
    from callboard.drivers.base import Driver

_LARGE = 100  # items
_LEAST_SHARE = 25
_MOST_CHILDREN = 16
_PLAN = "~children:"


class Parent(Relaying, Spreading):
    def __init__(
        self, services: Services, lease: Lease, run: Run, listener: Listener | None, driver: "Driver"
    ) -> None:
        super().__init__(services, lease, run, listener)
        self.driver = driver
        self.is_idle = False  # it has begun to wait for children, which may need its worker's slot
        self.loans: dict[str, Any] = run.meters.get(LOANS, {})
        self.meter.loans = self.loans
        self._state_writes = 0

    def summary(self) -> Run:
        run = super().summary()
        if LOANS in run.meters:
            run.meters[LOANS] = dict(self.loans)  # a commit reads it on another thread
        return run

    @contextlib.contextmanager
    def metering(self, path: str, budget: Budget) -> Iterator[Meter]:
        with super().metering(path, budget) as meter:
            meter.loans = self.loans
            yield meter

    def write_state(self, changes: dict[str, str | None]) -> None:
        self._state_writes += 1
        super().write_state(changes)

    async def run_map(self, node: Map, step: Step, scope: Scope, input: Branches) -> Any:
        name = f"{_PLAN}{step.fingerprint}"
        plans = [other for other in scope.unvisited if other.startswith(_PLAN)]
        if not plans:
            is_large = len(input) >= _LARGE and node.concurrency > 1
            if scope.unvisited or not (is_large and self.driver.is_cluster):
                return await node.run_branches(step, scope, input)
            may_spread = await self._try_first(node, step, scope, input)
            scope = await step.enter()
            if not may_spread:
                return await node.run_branches(step, scope, input)
        elif name not in plans:
            problem = f"{step.path} now has other items than were given to its child runs."
            choices = {"retry": "run every item again"}
            recovery.diverged(step.aside("items"), problem, choices, None, step.fingerprint)
            await self._abandon(step.path)
        first = await node.run_branches(step, scope, input[:1])
        await step.inherited.cleared()
        self.run.meters[LOANS] = self.loans
        shares = scope.note(name, lambda: _shares(len(input), node.concurrency))
        return await Family(self, step, shares).run(first)

    async def _try_first(self, node: Map, step: Step, scope: Scope, input: Branches) -> bool:
        """Items that write the session's state need one process. The first one shows whether these do."""
        writes = self._state_writes
        try:
            await node.run_branches(step, scope, input[:1])
        except Parked:
            return False
        return writes == self._state_writes

    async def _abandon(self, path: str) -> None:
        ids = [child_id for child_id, loan in self.loans.items() if loan["path"] == path]
        await self.driver.cancel_children(ids)
        for child_id in ids:
            del self.loans[child_id]


def _shares(items: int, concurrency: int) -> list[dict[str, int]]:
    """All items but the first. The children's concurrencies add up to the map's."""
    count = max(1, min(_MOST_CHILDREN, concurrency, items // _LEAST_SHARE))
    slots = [concurrency * index // count for index in range(count + 1)]
    cuts = [1 + (items - 1) * slot // concurrency for slot in slots]
    return [
        {"start": cuts[index], "stop": cuts[index + 1], "concurrency": slots[index + 1] - slots[index]}
        for index in range(count)
    ]
