"""What a case is: turns to play, and checks on what happens."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from callboard.base.calendars import read_moment
from callboard.base.errors import CallboardError
from callboard.base.options import closest, seconds
from callboard.base.values import as_text
from callboard.tables.table import folded, is_blank

# A column whose name is only like one of these is no misspelt check.
_LABELS = {"name", "user", "customer", "calls", "starts_at"}
ACTIONS = ("input", "answer", "event", "wait")


def from_cell(value: Any) -> Any:
    """A cell holds a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _structure(value: Any) -> Any:
    if isinstance(value := from_cell(value), str):
        raise ValueError("this must be a list or an object; in a cell, write it as JSON, with double quotes")
    return value


def _listed(value: Any) -> list[Any]:
    return parsed if isinstance(parsed := from_cell(value), list) else [value]


def _phrases(value: Any) -> list[str]:
    if any(map(is_blank, phrases := _listed(value))):
        raise ValueError("an empty text is part of every answer")
    return list(map(as_text, phrases))


def _names(value: Any) -> list[str]:
    if isinstance(from_cell(value), list):
        return _phrases(value)
    return [name.strip() for name in re.split(r"[,;|，；、\n]", as_text(value)) if name.strip()]


def _compiles(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    return patterns


def _as_validator(read: Callable[[Any], Any]) -> BeforeValidator:
    def validate(given: Any) -> Any:
        try:
            return read(given)
        except CallboardError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


Text = Annotated[str | None, BeforeValidator(as_text)]
Phrases = Annotated[list[str], BeforeValidator(_phrases)]
Patterns = Annotated[Phrases, AfterValidator(_compiles)]
Names = Annotated[list[str], BeforeValidator(_names)]
Fields = Annotated[dict[str, Any], BeforeValidator(_structure)]
Status = Annotated[
    Literal["done", "waiting", "stopped", "failed"] | None, BeforeValidator(lambda given: str(given).lower())
]


class Call(BaseModel, extra="forbid"):
    tool: str
    arguments: Fields = {}  # those that are not named may be anything


class Customer(BaseModel, extra="forbid"):
    """Played by a model, after the case's own turns."""

    instruction: str = Field(min_length=1)
    model: Any = None
    max_turns: int = Field(10, ge=1, le=1000)


class Checks(BaseModel):
    expected: Any = None
    contains: Phrases = []
    not_contains: Phrases = []
    matches: Patterns = []
    not_matches: Patterns = []
    fields: Fields = {}
    agent: Text = None
    tools: Names = []
    not_tools: Names = []
    calls: Annotated[list[Call], BeforeValidator(lambda given: _listed(_structure(given)))] = []
    state: Text = None
    status: Status = None
    rubric: Text = None

    @property
    def has_checks(self) -> bool:
        return self.expected is not None or any(getattr(self, name) for name in Checks.model_fields)


class Turn(Checks):
    input: Any = None
    answer: Any = None
    event: Text = None
    data: Fields = {}
    wait: Annotated[float, _as_validator(seconds)] = 0.0
    request: Text = None  # where several are open: the path of the one to answer, or a part of its title
    by: Text = None
    reason: Text = None

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return {"input": given}
        known, other = _sorted_out(given, cls.model_fields, keep_blank=("input", "answer"))
        if other:
            raise ValueError(f"a turn has no key {next(iter(other))!r}; a message goes under 'input'")
        if sum(action in known for action in ACTIONS) != 1:
            raise ValueError(f"a turn needs exactly one of {', '.join(ACTIONS)}")
        return known

    @property
    def action(self) -> str:
        return next(action for action in ACTIONS if action in self.model_fields_set)


class Step(BaseModel, extra="forbid"):
    """Something that a run did, as a recording keeps it."""

    path: str  # "" for how the run ended
    type: str
    run: int = 1  # which of the session's runs
    input: Any = None
    output: Any = None
    reply: str | None = None  # worded by code
    error: dict[str, Any] | None = None
    usage: dict[str, Any] = {}
    truncated: bool = False
    told: dict[str, str] = {}  # digests of a model's instruction and tools


class Case(Checks):
    """Its own checks are made after the last turn; those on calls and `agent` cover all the turns."""

    name: Text = None
    turns: Annotated[list[Turn], BeforeValidator(_structure)]
    customer: Customer | None = None
    answers: Annotated[list[Any], BeforeValidator(_listed)] = []
    user: Text = None
    starts_at: Annotated[str | None, _as_validator(lambda given: read_moment(given, None).isoformat())] = None
    recording: Annotated[list[Step], BeforeValidator(_structure)] = []
    row: dict[str, Any] = Field(exclude=True)  # as it was given, other columns included
    place: str = Field(exclude=True)  # "row 3"
    unused: list[str] = Field(exclude=True)  # the other columns

    @classmethod
    def read(cls, row: Mapping[str, Any], place: str) -> Self:
        known, other = _sorted_out(row, cls.known_keys())
        if misplaced := other.keys() & {"event", "wait"}:
            raise ValueError(f"{misplaced.pop()} belongs in a turn, under turns")
        if "input" in known and "turns" in known:
            raise ValueError("it has both input and turns")
        if "customer" in known:
            known["customer"] = from_cell(known["customer"])
            if not isinstance(known["customer"], Mapping):  # a table's own column, such as a name
                other["customer"] = known.pop("customer")
        turns = known.get("turns", [{"input": known["input"]}] if "input" in known else [])
        return cls.model_validate(known | {"turns": turns, "row": row, "place": place, "unused": [*other]})

    @classmethod
    def known_keys(cls) -> list[str]:
        return ["input", *(name for name, field in cls.model_fields.items() if not field.exclude)]

    @model_validator(mode="after")
    def _starts_a_run(self) -> Self:
        if not (self.turns or self.customer):
            raise ValueError("it has no input")
        if self.turns and self.turns[0].action != "input":
            raise ValueError("its first turn must be an input, which starts the run")
        return self

    @property
    def input(self) -> Any:
        return self.turns[0].input if self.turns else self.customer and self.customer.instruction

    @property
    def all_checks(self) -> list[Checks]:
        return [*self.turns, self]

    @property
    def label(self) -> str:
        return self.name or self.place


def _sorted_out(
    given: Mapping[Any, Any], keys: Iterable[str], keep_blank: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Known keys in their usual spelling, and the others. A misspelt check must not go unmade."""
    by_folded = {folded(key): key for key in keys}
    known: dict[str, Any] = {}
    other: dict[str, Any] = {}
    for name, value in given.items():
        key = by_folded.get(folded(str(name)))
        if is_blank(value) and key not in keep_blank:
            continue
        if key in known:
            raise ValueError(f"it has {key} twice")
        if key is not None:
            known[key] = value
        elif meant := closest(str(name), [by_folded[one] for one in by_folded.keys() - _LABELS], 0.8, folded):
            raise ValueError(f"did you mean {meant!r} for {name!r}? Rename it, or give --column KEY={name}")
        else:
            other[name] = value
    return known, other
