"""The definition of a procedure, as a node and as a diagram."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from callboard.agents.loop import GivenUp
from callboard.base.calendars import first_unknown_year, unknown_year
from callboard.base.errors import CallboardError
from callboard.base.results import check_keepable
from callboard.base.values import TOO_WIDE, clip, digest, jsonable, refuse_deep, spells_too_many
from callboard.core.node import Node
from callboard.core.step import Step
from callboard.journal.records import Artifact
from callboard.outline.mermaid import escape
from callboard.outline.parts import ITSELF, Composite, Outline
from callboard.outline.rules import rules_of
from callboard.sop import checks, fields
from callboard.sop.actions import by_name, may_set, may_wait
from callboard.sop.checks import Arrow, arrows
from callboard.sop.engine import Engine
from callboard.sop.faults import Faults
from callboard.sop.reading import Json, Reader
from callboard.tools.attachments import with_mentions
from callboard.workflow.checks import refuse

Action = Node | Callable[..., Any]
Actions = Mapping[str, Action] | Sequence[Action] | ModuleType | None
TIME_SCALE = "CALLBOARD_TIME_SCALE"


class SOP(Composite):
    """A standard operating procedure: states, and the only ways between them. It is checked when it is built.

    Its input is a case's fields, and its output is those fields when the case reaches a final state.

    Args:
        states: By name, each with `next`, `judge`, `decide`, `collect`, `events`, timers or `final`.
        case: The types of the case's fields. They validate the input, and let guards be checked.
        actions: The nodes that `do` names. In Python, `do` may also be the node itself.
        events: Those that are legal in every open state.
        calendar: When people work: `zone`, `country`, `hours`, `holidays` and `workdays`.
        message: The field that takes an input of plain text.
        shows: The fields that its requester may read over HTTP, besides those that they give.
        max_moves: How many moves a case may make without waiting.
        time_scale: How many times faster the timers of new cases run; by default CALLBOARD_TIME_SCALE.
    """

    kind = "sop"

    def __init__(
        self,
        name: str,
        *,
        initial: str,
        states: Mapping[str, Any],
        case: Mapping[str, Any] | None = None,
        actions: Actions = None,
        description: str = "",
        message: str | None = None,
        shows: Sequence[str] | None = None,
        max_moves: int | None = None,
        time_scale: float | None = None,
        events: Mapping[str, Any] | None = None,
        calendar: Mapping[str, Any] | None = None,
    ) -> None:
        given: Json = {"name": name, "initial": initial, "states": states, "case": case, "events": events}
        given |= {"description": description or None, "message": message, "shows": shows}
        self._build(given | {"max_moves": max_moves, "calendar": calendar}, Faults(), actions, time_scale)

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], actions: Actions = None, *, time_scale: float | None = None
    ) -> Self:
        """Read a procedure from YAML. Its faults are reported together, each with its line."""
        from callboard.sop.source import load  # yaml is slow to import

        sop = cls.__new__(cls)
        sop._build(*load(Path(path).expanduser()), actions, time_scale)
        return sop

    def _build(self, given: Any, faults: Faults, actions: Actions, time_scale: float | None) -> None:
        reader = Reader(by_name(actions), faults)
        definition = reader.read(given)
        self._known = reader.known.union(*map(may_set, reader.used.values()))
        is_whole = not faults.errors  # or else one slip would be reported as many dead ends
        checks.check_fields(definition, reader, self._known)
        if is_whole:
            waiting = {name for name, action in reader.used.items() if may_wait(action)}
            checks.check_states(definition, waiting, faults)
        ordered = sorted(faults.errors, key=lambda fault: fault[0])
        refuse(definition["name"] or Path(faults.file).name or "This SOP", (text for _, text in ordered))
        definition["unset"] = sorted(self._known.intersection(name for _, name in reader.reads))
        super().__init__(definition["name"], definition.get("description", ""), Any, dict[str, Any])
        self._definition, self._version = definition, digest(definition, length=8)
        self._fields = definition["case"] and definition["case"]["properties"]
        self._actions, self._used, self._warnings = reader.actions, reader.used, faults.warnings
        for action in self._used.values():
            check_keepable(action.output_type, action.name)
        self._notes: list[str] = []  # what `check` says of the years ahead
        calendar, year = definition.get("calendar", {}), time.gmtime().tm_year
        if unknown := first_unknown_year(calendar, year):
            (self._warnings if unknown <= year + 1 else self._notes).append(unknown_year(calendar, unknown))
        self._time_scale = None if time_scale is None else _checked_scale(time_scale, "time_scale")

    def outline(self) -> Outline:
        names, does = {name: name for name in self._used}, [(ITSELF, name, "does") for name in self._used]
        return Outline(dict(self._used), does, names, caption="procedure", warnings=self._warnings)

    @property
    def parameters(self) -> dict[str, Any]:
        return self._definition["case"] or {"type": "object", "properties": {}, "additionalProperties": True}

    # The input is checked as a case opens, not here: a waiting case replays these under later definitions.
    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        return arguments

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return jsonable(super().bind(args, kwargs), f"The input of {self.name}")

    def identity(self, input: Any) -> None:
        return None

    def vet(self, input: Any) -> None:
        self._open(input)
        self._scale()

    def with_files(self, input: Any, files: Sequence[Artifact]) -> Json:
        """A new case's input, with its attachments in its fields for files; or else named in its message."""
        case = self._given(input)
        listed = {name: schema for name, schema in (self._fields or {}).items() if case.get(name) is None}
        if any(fields.holds_files(*field) for field in listed.items()):
            return case | fields.filled_with_files(f"A case of {self.name}", files, listed)
        message = self._definition.get("message", "")
        is_text = isinstance(input, str) and case == {message: input}
        return {message: with_mentions(input, files)} if is_text else case

    def _given(self, input: Any) -> Json:
        message = self._definition.get("message")
        if isinstance(input, str) and input.lstrip().startswith("{"):
            if spells_too_many(input):
                raise CallboardError(f"The input {TOO_WIDE}.")
            with contextlib.suppress(ValueError, RecursionError):
                refuse_deep(given := json.loads(input), "The input")
                input = jsonable(given, "The input")
        case = {message: input} if message and isinstance(input, str) else {} if input is None else input
        if not isinstance(case, dict):
            example = json.dumps(dict.fromkeys(self._fields or ["field"], "…"), ensure_ascii=False)
            raise CallboardError(
                f"{self.name} takes a case's fields, as in {example}, not {clip(repr(case), 60)}."
            )
        return case

    def _open(self, input: Any) -> Json:
        """A new case's fields."""
        case, schema = self._given(input), self._definition["case"]
        if schema is None:
            return case
        case = fields.with_iso_dates(case, schema, self._definition.get("calendar"))
        if problem := fields.misfit(case, schema):
            raise CallboardError(f"This is not a case of {self.name}: {problem}.")
        return fields.defaults(schema) | case

    def _scale(self) -> float:
        return self._time_scale or _checked_scale(os.environ.get(TIME_SCALE) or 1, TIME_SCALE)

    async def execute(self, step: Step, input: Any) -> Any:
        engine, run = Engine(self, step, input), step.execution.run
        try:
            await engine.run()
        except GivenUp:
            if not step.by_model:
                raise
            engine.at = engine.at.but(gave_up=True)
        at = engine.at

        def forget() -> None:
            run.cases = {path: kept for path, kept in run.cases.items() if path != step.path}

        step.state_to_save = None if step.is_root else forget
        if at.gave_up and step.by_model:  # so the caller answers what the customer said last
            step.marks["handed_back"] = True
            return {"state": at.state, "case": at.case, "note": "The user gave this up."}
        return {"state": at.state, "case": at.case} if step.by_model else at.case


def _checked_scale(given: Any, what: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise CallboardError(
        f"{what} must be a positive number, such as 3600 for an hour a second, not {given!r}."
    )


# Names that Mermaid or JavaScript has a use for. After a label that ends in "direction", so is one like TBD.
_RESERVED = re.compile(
    r"s\d+|as|class(def)?|click|default|direction|end|hide|href|note|scale|state(diagram)?|style"
    r"|acc(title|descr)|root(_start|_end)?|constructor|tostring|valueof|(tb|bt|rl|lr).*",
    re.IGNORECASE,
)
_SIGNS = {">=": "≥", "<=": "≤", "!=": "≠", "==": "="}
_HARMLESS = re.compile("|".join(f"#{ord(sign)};" for sign in "'()=≠≤≥"))


def state_diagram(sop: SOP) -> str:
    states = sop._definition["states"]
    ids = {name: name if _is_plain(name) else f"s{number}" for number, name in enumerate(states)}
    lines = [f'state "{escape(name)}" as {own}' for name, own in ids.items() if own != name]
    lines.append(f"[*] --> {ids[sop._definition['initial']]}")
    for name, state in states.items():
        for arrow in arrows(state):
            line = f"{ids[name]} --> {ids[arrow.way.get('to', name)]}"
            lines.append(f"{line}: {label}" if (label := _label(arrow, state)) else line)
        if who := _who(state):
            texts = [name, who] if ids[name] == name else [who]
            lines += [f"{ids[name]}: {escape(text)}" for text in texts]
        done = dict.fromkeys(arrow.way.get("do") for arrow in arrows(state))
        ruled = ((action, rules_of(sop._used[action])) for action in done if action in sop._used)
        if rules := [f"{action} - {rule}" for action, own in ruled for rule in own]:
            lines.append(f"note right of {ids[name]}: {'<br>'.join(map(escape, rules))}")
        if state.get("final"):
            lines.append(f"{ids[name]} --> [*]")
    return "\n  ".join(["stateDiagram-v2", *lines])


def _who(state: Json) -> str:
    """Whom a state waits for, where its arrows do not say."""
    assign = state.get("decide", {}).get("assign", {})
    if isinstance(names := assign.get("assignee"), list):
        return f"{assign.get('need', 1)} of {', '.join(names)}"
    return f"asks for {', '.join(state['collect']['fields'])}" if "collect" in state else ""


def _is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not _RESERVED.fullmatch(name)


def _label(arrow: Arrow, state: Json) -> str:
    guard = re.sub("|".join(_SIGNS), lambda sign: _SIGNS[sign[0]], arrow.way.get("when", ""))
    parts = [escape(arrow.trigger.replace(": ", " ")).strip()]
    if senders := state["events"].get(arrow.trigger, {}).get("by"):
        parts.append(escape(f"by {', '.join(senders)}"))
    if guard:
        parts.append(f"[{_HARMLESS.sub(lambda code: chr(int(code[0][1:-1])), escape(guard))}]")
    if done := [name for name in ("undo" in arrow.way and "undo", arrow.way.get("do")) if name]:
        parts.append(f"/ {', '.join(map(escape, done))}")
    return " ".join(filter(None, parts))
