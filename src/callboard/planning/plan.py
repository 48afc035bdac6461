"""A plan, and what a worker is told of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, create_model

from callboard.core.values import as_text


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
