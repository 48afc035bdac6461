"""Whom a request is for, and what happens if they stay silent."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from callboard.core.durations import Duration, seconds
from callboard.core.errors import CallboardError
from callboard.core.values import jsonable


@dataclass(frozen=True)
class Default:
    """The answer that silence gives. `Default(True)` is the only way for silence to approve."""

    value: Any


@dataclass(frozen=True)
class Assign:
    """Address a request to a person or a role, and say what follows its deadline.

    Args:
        deadline: How long they have: seconds, a timedelta, or text such as "4h".
        then: "reject"; "remind", which repeats after each such period; `Default(answer)`; or another
            `Assign`, to escalate.
    """

    assignee: str | None = None
    _: KW_ONLY
    deadline: Duration | None = None
    then: "Literal['reject', 'remind'] | Default | Assign" = "reject"

    def __post_init__(self) -> None:
        if self.assignee is not None and not (isinstance(self.assignee, str) and self.assignee.strip()):
            raise CallboardError(f"An assignee is a person's name or a role, not {self.assignee!r}.")
        if not isinstance(self.then, Default | Assign) and self.then not in ("reject", "remind"):
            raise CallboardError(
                f'After a deadline comes "reject", "remind", Default(...) or Assign(...), not {self.then!r}.'
            )
        if self.deadline is None and self.then != "reject":
            raise CallboardError('then= says what follows a deadline, so give one, as in deadline="4h".')
        terms_of(self)


def terms_of(assign: Assign) -> dict[str, Any]:
    """The form that the journal keeps, so that a request holds to the terms that it was opened with."""
    if not isinstance(assign, Assign):
        raise CallboardError(f"A request is assigned with Assign(...), not {assign!r}.")
    then: Any = assign.then
    if isinstance(then, Assign):
        then = {"escalate": terms_of(then)}
    elif isinstance(then, Default):
        then = {"default": jsonable(then.value, "The default answer")}
    period = None if assign.deadline is None else seconds(assign.deadline)
    return {"assignee": assign.assignee, "period": period, "then": then}
