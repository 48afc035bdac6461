"""A plan, what a worker is told of it, and what keeps it from being carried out."""

import graphlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model

from callboard.agents.agent import Agent
from callboard.base.values import as_text
from callboard.core.node import Node
from callboard.outline.types import members, type_name


class Reference(NamedTuple):
    """A task's result, or one field of it."""

    task: str
    field: str
    negated: bool

    @classmethod
    def parse(cls, text: str | None) -> "Reference | None":
        if not (text := (text or "").strip()):
            return None
        task, _, name = text.removeprefix("not ").strip().partition(".")
        return cls(task, name, text.startswith("not "))


class Task(BaseModel):
    """One piece of work for one worker."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field(description="A short name")
    worker: str
    brief: str = Field(description="What to do. The worker does not see the goal")
    expects: str = Field(default="", description="What it must give back")
    needs: list[str] = Field(default=[], description="Ids of the tasks whose results it needs")
    each: str | None = Field(default=None, description="ID or ID.field: run once for each item of that list")
    when: str | None = Field(default=None, description="ID, ID.field or not ID: run only if that is true")
    confirm: bool = Field(default=False, description="A person confirms the result")

    @property
    def _source(self) -> Reference | None:
        return Reference.parse(self.each)

    @property
    def _condition(self) -> Reference | None:
        return Reference.parse(self.when)

    @property
    def _dependencies(self) -> list[str]:
        referred = [reference.task for reference in (self._source, self._condition) if reference]
        return list(dict.fromkeys([*self.needs, *referred]))


class Plan(BaseModel):
    """Tasks, each of which starts when those that it depends on have ended."""

    model_config = ConfigDict(extra="forbid")

    tasks: list[Task]

    def _in_order(self) -> list[Task]:
        """Each after those that it depends on."""
        tasks = {task.id: task for task in self.tasks}
        order = graphlib.TopologicalSorter({task.id: task._dependencies for task in self.tasks})
        return [tasks[name] for name in order.static_order() if name in tasks]


@dataclass(frozen=True)
class Brief:
    """All that a worker is told. One that takes text gets `str(brief)`."""

    text: str
    expects: str = ""
    item: Any = None  # in a fan-out
    results: dict[str, Any] = field(default_factory=dict)  # of the tasks that it needs, by id, as JSON values

    def __str__(self) -> str:
        parts = [f"Result of {task}:\n{as_text(result)}" for task, result in self.results.items()]
        parts.append(self.text)
        if self.item is not None:
            parts.append(f"Do this for: {as_text(self.item)}")
        if self.expects:
            parts.append(f"Give back: {self.expects}")
        return "\n\n".join(parts)


def plan_type(workers: Iterable[str], max_tasks: int | None = None) -> type[Plan]:
    """A `Plan` whose schema holds a grammar, or a form, to these limits. `faults` is what enforces them."""
    worker = Field(json_schema_extra={"enum": list(workers)})
    task: Any = create_model("Task", __base__=Task, worker=(str, worker))
    tasks = Field(json_schema_extra=None if max_tasks is None else {"maxItems": max_tasks})
    return create_model("Plan", __base__=Plan, tasks=(list[task], tasks))


_ID = re.compile(r"[\w-]{1,60}")


def faults(plan: Plan, workers: Mapping[str, Node]) -> Iterator[str]:
    tasks = {task.id: task for task in plan.tasks}
    if not tasks:
        yield "The plan has no tasks."
    for name, uses in Counter(task.id for task in plan.tasks).items():
        if not _ID.fullmatch(name):
            yield f"The id {name!r} must be up to 60 letters, digits, _ or -."
        if uses > 1:
            yield f"{uses} tasks have the id {name}. Give each its own."
    for task in plan.tasks:
        if task.worker not in workers:
            yield f"{task.id} has the unknown worker {task.worker!r}. Choose from {', '.join(workers)}."
        if not task.brief.strip():
            yield f"{task.id} has no brief."
        for name in task._dependencies:
            if name not in tasks:
                yield f"{task.id} depends on {name!r}, which is no task. The ids are {', '.join(tasks)}."
        if task._source and task._source.negated:
            yield f"{task.id} cannot run for each of {task.each!r}. Leave out the not."
        for reference, as_list in ((task._source, True), (task._condition, False)):
            origin = tasks.get(reference.task) if reference else None
            worker = workers.get(origin.worker) if origin else None
            if reference and origin and worker and (problem := _misfit(reference, origin, worker, as_list)):
                yield f"{task.id} cannot use {task.each if as_list else task.when}: {problem}."
    try:
        plan._in_order()
    except graphlib.CycleError as error:
        yield f"These tasks wait for each other: {' → '.join(error.args[1])}."


def _misfit(reference: Reference, origin: Task, worker: Node, as_list: bool) -> str | None:
    """Only what the worker's type rules out. The rest shows when the result is there."""
    is_prose = isinstance(worker, Agent) and worker.output_schema is None
    if origin._source or is_prose:  # the first gives a list, and the second is asked for what is needed
        return f"the result of {origin.id} has no fields" if reference.field else None
    kind, *others = members(worker.output_type)
    is_model = not others and isinstance(kind, type) and issubclass(kind, BaseModel)
    if reference.field and is_model:
        if reference.field not in kind.model_fields:
            return f"the fields of {origin.id} are {', '.join(kind.model_fields)}"
        kind, *others = members(kind.model_fields[reference.field].annotation)
    elif reference.field:
        is_plain = not others and (get_origin(kind) or kind) in (str, int, float, bool, list)
        return f"the result of {origin.id} has no fields" if is_plain else None
    elif as_list and is_model:
        return f"name one of its fields, as in {origin.id}.{next(iter(kind.model_fields), 'field')}"
    if as_list and not others and kind in (str, int, float, bool):
        return f"it is {type_name(kind)}, not a list"
    return None
