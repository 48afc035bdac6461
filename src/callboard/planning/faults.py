"""What keeps a plan from being carried out, in words that a model or a person can act on."""

import graphlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_origin

from pydantic import BaseModel

from callboard.agents.agent import Agent
from callboard.core.node import Node
from callboard.planning.plan import Plan, Reference, Task
from callboard.workflow.types import members, type_name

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
        graphlib.TopologicalSorter({task.id: task._dependencies for task in plan.tasks}).prepare()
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
        return f"the result of {origin.id} has no fields" if not others and _is_plain(kind) else None
    elif as_list and is_model:
        return f"name one of its fields, as in {origin.id}.{next(iter(kind.model_fields), 'field')}"
    if as_list and not others and kind in (str, int, float, bool):
        return f"it is {type_name(kind)}, not a list"
    return None


def _is_plain(kind: Any) -> bool:
    return (get_origin(kind) or kind) in (str, int, float, bool, list)
