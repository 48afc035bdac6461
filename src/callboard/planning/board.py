"""Finished work, which outlives the version of the plan that asked for it."""

import graphlib
from dataclasses import dataclass, field
from typing import Any

from callboard.core.records import Artifact
from callboard.planning.plan import Plan, Task


@dataclass(frozen=True)
class Finished:
    """A task's result as JSON. A large one is an artifact, and `value` is how it begins."""

    value: Any
    artifact: Artifact | None = None


@dataclass
class Progress:
    """What came of one stretch of work on one version of the plan."""

    finished: dict[str, Finished] = field(default_factory=dict)
    items: dict[str, dict[int, Any]] = field(default_factory=dict)  # finished parts of failed fan-outs
    skipped: list[str] = field(default_factory=list)
    news: list[str] = field(default_factory=list)  # why the plan needs another look


@dataclass
class Board:
    plan: Plan = field(default_factory=lambda: Plan(tasks=[]))
    finished: dict[str, Finished] = field(default_factory=dict)
    items: dict[str, dict[int, Any]] = field(default_factory=dict)

    def completed(self, tasks: list[Task]) -> list[Task]:
        """A manager's new tasks, after the finished ones that it left out. None at all changes nothing."""
        if not tasks:
            return self.plan.tasks
        named = {task.id for task in tasks}
        wanted = set(self.finished) - named
        for task in reversed(self._in_order(self.plan)):  # a finished task may rest on a skipped one
            if task.id in wanted:
                wanted |= set(task._dependencies) - named
        return [*(task for task in self.plan.tasks if task.id in wanted), *tasks]

    def adopt(self, plan: Plan) -> None:
        """Work is kept if its task, and all that the task depends on, are as they were."""
        before = {task.id: task.model_dump() for task in self.plan.tasks}
        same: set[str] = set()
        for task in self._in_order(plan):
            if before.get(task.id) == task.model_dump() and same.issuperset(task._dependencies):
                same.add(task.id)
        self.plan = plan
        self.finished = {name: result for name, result in self.finished.items() if name in same}
        self.items = {name: parts for name, parts in self.items.items() if name in same}

    def record(self, progress: Progress) -> None:
        finished = self.finished | progress.finished
        self.finished = {task.id: finished[task.id] for task in self.plan.tasks if task.id in finished}
        self.items = progress.items

    def summary(self) -> dict[str, Any]:
        return {name: result.artifact or result.value for name, result in self.finished.items()}

    @staticmethod
    def _in_order(plan: Plan) -> list[Task]:
        tasks = {task.id: task for task in plan.tasks}
        order = graphlib.TopologicalSorter({task.id: task._dependencies for task in plan.tasks})
        return [tasks[name] for name in order.static_order()]
