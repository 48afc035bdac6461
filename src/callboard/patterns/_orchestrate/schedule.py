"""Carrying out one version of a plan, and keeping the finished work for the next.

A task starts when its own dependencies have ended. One that fails, or brings news, holds back only those that
depend on it, and all others run to their end. So what the manager hears never depends on timing, and nothing
needs journaling but the steps.
"""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from callboard.base.errors import RunFault, Stopped
from callboard.base.values import as_text, clip, decode, jsonable
from callboard.core import artifacts, recovery
from callboard.core.context import Context
from callboard.core.execution import Execution
from callboard.core.node import Node, perform
from callboard.core.parallel import Branch, Group
from callboard.core.step import Scope, Step
from callboard.journal import failures
from callboard.journal.records import Artifact
from callboard.outline.types import list_of
from callboard.patterns._orchestrate.plan import Brief, Plan, Reference, Task
from callboard.patterns._orchestrate.team import Team, as_taken
from callboard.policies.effects.doubts import must_try_again
from callboard.tools import orchestration
from callboard.workflow.schedule import has_failed

_PREVIEW = 200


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
        for task in reversed(self.plan._in_order()):  # a finished task may rest on a skipped one
            if task.id in wanted:
                wanted |= set(task._dependencies) - named
        return [*(task for task in self.plan.tasks if task.id in wanted), *tasks]

    def adopt(self, plan: Plan) -> None:
        """Work is kept if its task, and all that the task depends on, are as they were."""
        before = {task.id: task.model_dump() for task in self.plan.tasks}
        same: set[str] = set()
        for task in plan._in_order():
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


async def read(execution: Execution, result: Finished) -> Any:
    if result.artifact is None:
        return deepcopy(result.value)
    content = await artifacts.read(execution, result.artifact.id)
    return json.loads(content) if result.artifact.media_type == "application/json" else content.decode()


class Work(Node):
    """Its input is the board. With `give_up`, nobody will replan, so a failure ends there."""

    kind = "work"
    is_scope = True
    output_type = Progress

    def __init__(self, version: int, team: Team, give_up: Callable[[Progress], NoReturn] | None) -> None:
        self.name, self.team, self.give_up = f"work:{version}", team, give_up

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return args[0]

    def identity(self, input: Board) -> Any:
        return input.plan.model_dump()

    async def execute(self, step: Step, input: Board) -> Progress:
        schedule = _Schedule(self, input, await step.enter(), step)
        try:
            progress = await schedule.run()
        except Stopped:
            input.record(schedule.progress())  # the board is the stopped run's output
            raise
        if progress.news and self.give_up:
            self.give_up(progress)  # while this step is unfinished, so that resuming tries the tasks again
        return progress


class _Schedule:
    def __init__(self, work: Work, board: Board, scope: Scope, step: Step) -> None:
        self._team, self._is_last = work.team, work.give_up is not None
        self._plan, self._scope, self._step = board.plan, scope, step
        self._group = Group(step.execution, self._team.concurrency)
        self._branches = 0
        self._kept = board.finished
        self._finished = dict(board.finished)
        self._items = deepcopy(board.items)
        self._skipped: set[str] = set()
        self._news: dict[str, dict[int, str]] = {}  # by task, and by item within it
        self._waiting = [task for task in board.plan.tasks if task.id not in board.finished]

    async def run(self) -> Progress:
        self._release()
        await self._group.run()
        return self.progress()

    def progress(self) -> Progress:
        names = [task.id for task in self._plan.tasks]
        new = self._finished.keys() - self._kept
        return Progress(
            {name: self._finished[name] for name in names if name in new},
            {name: dict(sorted(self._items[name].items())) for name in names if self._items.get(name)},
            [name for name in names if name in self._skipped],
            [text for name in names for _, text in sorted(self._news.get(name, {}).items())],
        )

    def _release(self) -> None:
        ended = (self._finished.keys() | self._skipped) - self._news.keys()
        ready = [task for task in self._waiting if ended.issuperset(task._dependencies)]
        self._waiting = [task for task in self._waiting if not ended.issuperset(task._dependencies)]
        for task in ready:
            self._add(partial(self._open, task))

    def _add(self, branch: Branch) -> None:
        self._branches += 1
        self._group.add(self._branches, branch)

    def _tell(self, task: Task, text: str, item: int = 0) -> None:
        self._news.setdefault(task.id, {})[item] = clip(text, 500)

    async def _open(self, task: Task) -> None:
        try:
            items = await self._items_of(task)
        except LookupError as problem:
            return self._tell(task, f"{task.id} could not start: {problem.args[0]}")
        if items is None:
            self._skipped.add(task.id)
            return self._release()
        needed = [name for name in task.needs if name in self._finished]
        results = {name: await read(self._step.execution, self._finished[name]) for name in needed}
        parts = self._items.setdefault(task.id, {})
        to_do = [number for number in range(1, len(items) + 1) if number not in parts]
        for number in to_do:
            brief = Brief(task.brief, task.expects, items[number - 1], results)
            node = self._team.worker(task, self._plan)
            step = self._scope.step(f"{task.id}:{number}" if task._source else task.id, node.kind)
            self._add(partial(self._do, node, step, task, number, len(items), brief))
        if not to_do:
            self._add_closing(task)

    async def _items_of(self, task: Task) -> list[Any] | None:
        """What to run the task for, or None if it is skipped."""
        source, condition = task._source, task._condition
        if any(reference and reference.task in self._skipped for reference in (source, condition)):
            return None
        if task.needs and self._skipped.issuperset(task.needs) and not (source or condition):
            return None
        if condition and bool(await self._look_up(condition)) == condition.negated:
            return None
        items = await self._look_up(source) if source else [None]
        if not isinstance(items, list):
            raise LookupError(f"{task.each} is not a list, but {clip(as_text(items), 80)}")
        if source and len(items) > self._team.max_items:
            raise LookupError(f"{task.each} has {len(items)} items, and the limit is {self._team.max_items}.")
        return items

    async def _look_up(self, reference: Reference) -> Any:
        value = await read(self._step.execution, self._finished[reference.task])
        if reference.field and not (isinstance(value, dict) and reference.field in value):
            raise LookupError(f"the result of {reference.task} has no field {reference.field}.")
        return value[reference.field] if reference.field else value

    async def _do(self, node: Node, step: Step, task: Task, number: int, count: int, brief: Brief) -> None:
        what = f"{task.id} for {clip(as_text(brief.item), 60)}" if task._source else task.id
        result = await self._take(node, step, node.bind((as_taken(node, deepcopy(brief)),), {}))
        if isinstance(result, Exception):
            return self._tell(task, f"{what} failed: {failures.describe(result)}", number)
        if isinstance(result, dict) and result.get("surprise") and not self._is_last:
            self._tell(task, f"{what} met a surprise: {as_text(result['surprise'])}", number)
        self._items[task.id][number] = result
        if len(self._items[task.id]) == count:
            self._add_closing(task)

    def _add_closing(self, task: Task) -> None:
        step = self._scope.step(f"{task.id}:confirm", "node") if task.confirm else None
        self._add(partial(self._close, task, step))

    async def _close(self, task: Task, step: Step | None) -> None:
        parts = self._items[task.id]
        result = [parts[number] for number in sorted(parts)] if task._source else parts[1]
        if step is not None:
            draft, result = result, await self._take(self._checkpoint(task), step, {"draft": result})
            if isinstance(result, Exception):
                del self._items[task.id]
                return self._tell(task, f"{task.id} was not confirmed: {failures.describe(result)}")
            if result != draft and self._team.replan_on_edit and not self._is_last:
                self._tell(task, f"A person edited the result of {task.id}.")
        self._finished[task.id] = await self._keep(task, result)
        del self._items[task.id]
        self._release()

    def _checkpoint(self, task: Task) -> Node:
        kind, assign = self._team.worker(task, self._plan).output_type, self._team.assign
        kind = list_of(kind) if task._source else kind

        async def confirm(draft: Any, ctx: Context) -> Any:
            title = f"Confirm or correct the result of {task.id}: {clip(task.brief, 200)}"
            return jsonable(await ctx.correct(title, decode(draft, kind), kind, assign=assign), "The answer")

        return orchestration.node(confirm)

    async def _take(self, node: Node, step: Step, input: Any) -> Any:
        """The step's result as JSON, or the exception that the manager should hear of."""
        outcome = step.outcome
        if outcome and outcome.kind == "failed" and outcome.seq <= step.execution.resumed_at:
            await recovery.reopen(step, "ask")
        await recovery.reopen_branch(self._step, step, node.repeatable)
        while True:
            try:
                return jsonable(await perform(node, step, input), f"The result of {node.name}")
            except Exception as error:
                if isinstance(error, RunFault) or not has_failed(step):
                    raise
                if not await must_try_again(step, error):  # a new plan would go past it
                    return error

    async def _keep(self, task: Task, result: Any) -> Finished:
        text = as_text(result)
        if len(text) <= self._team.inline_size:
            return Finished(result)
        suffix, kind = ("txt", "text/plain") if isinstance(result, str) else ("json", "application/json")
        saved = await artifacts.save(self._step.execution, f"{task.id}.{suffix}", text, kind)
        return Finished(clip(text, _PREVIEW), saved)
