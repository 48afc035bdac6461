"""From what an author wrote to a definition: plain JSON in one fixed form, which cases keep.

Stored cases hold this form for years, so keys may be added to it but never changed. A "way" is a transition.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from callboard.agents.agent import Agent
from callboard.base.errors import CallboardError
from callboard.base.options import seconds
from callboard.base.values import clip, jsonable
from callboard.core.function import as_node
from callboard.core.node import Node, check_name
from callboard.sop import fields, guards
from callboard.sop.faults import Faults, Place, suggest

Json = dict[str, Any]
_TOP = ("name", "description", "initial", "case", "message", "max_moves", "states")
_STATE = ("description", "next", "judge", "decide", "events", "after", "every", "final")
_WAY = ("when", "do", "input", "into", "set", "to", "on_error")
_JUDGE = ("agent", "instruction", "tools", "sees", "into", "choices", "otherwise", "on_error")
_ASSIGN = ("assignee", "deadline", "then")
_MISTAKEN = {"on": "events", "if": "when", "guard": "when", "action": "do", "target": "to", "goto": "to"}


class Reader:
    """Reads on after a fault, so that the author hears of them all at once."""

    def __init__(self, actions: dict[str, Any], faults: Faults) -> None:
        self.actions = actions
        self.faults = faults
        self.used: dict[str, Node] = {}
        self.reads: list[tuple[Place, str]] = []  # each use of a field by name
        self.calls: list[tuple[Place, str]] = []  # each action that takes its arguments from the case
        self.known: set[str] = set()  # the fields that the definition itself can set
        self._states: list[str] = []
        self._declared: dict[str, Json] = {}

    def read(self, given: Any) -> Json:
        top = self._mapping(given, (), _TOP, needs=("name", "initial", "states"))
        states = self._mapping(top.get("states"), ("states",))
        self._states = list(states)
        definition: Json = {"name": "", "case": None}
        if "name" in top:
            with self._at(("name",)):
                definition["name"] = check_name(self._text(top["name"], ("name",)))
        if "case" in top:
            self._declared = self._types(top["case"], ("case",))
            definition["case"] = fields.form(self._declared)
        if "initial" in top:
            definition["initial"] = self._target(top["initial"], ("initial",))
        if "description" in top:
            definition["description"] = self._text(top["description"], ("description",))
        if "message" in top:
            definition["message"] = self._field(top["message"], ("message",))
        most = definition["max_moves"] = top.get("max_moves", 100)
        if type(most) is not int or most < 1:
            self.faults.error(("max_moves",), "max_moves must be a whole number of 1 or more.")
        definition["states"] = {name: self._state(name, state) for name, state in states.items()}
        return definition

    def _state(self, name: str, given: Any) -> Json:
        at: Place = ("states", name)
        with self._at(at):
            check_name(name)
        parts, state = self._mapping(given, at, _STATE), dict[str, Any]()
        if "description" in parts:
            state["description"] = self._text(parts.pop("description"), (*at, "description"))
        final = str(parts.pop("final", False)).lower()
        if final in ("true", "yes", "on"):
            for key in parts:
                self.faults.error((*at, key), f"{name} is final, so it cannot have `{key}`. Remove one.")
            return state | {"final": True}
        if final not in ("false", "no", "off"):
            self.faults.error((*at, "final"), "final must be true or false.")
        events = self._mapping(parts.get("events"), (*at, "events"))
        state["events"] = {key: self._event(value, (*at, "events", key)) for key, value in events.items()}
        state["timers"] = dict(self._timers(parts, at))
        if "next" in parts:
            state["next"] = self._ways(parts["next"], (*at, "next"), leaves=True)
        if "judge" in parts:
            state["judge"] = self._judge(parts["judge"], (*at, "judge"))
        if "decide" in parts:
            state["decide"] = self._decide(parts["decide"], (*at, "decide"), name)
        return state

    def _event(self, given: Any, at: Place) -> Json:
        listed: dict[str, Json] = {}
        required: list[str] = []
        self._text(at[-1], at)  # or nobody could send it
        for place, way in _each(given, at):
            wanted = way.get("fields") if isinstance(way, Mapping) else None
            if isinstance(wanted, Mapping):
                listed |= (typed := self._types(wanted, (*place, "fields")))
                required += fields.form(typed)["required"]
            else:
                names = [self._text(name, spot) for spot, name in _each(wanted, (*place, "fields"))]
                listed |= {name: self._declared.get(name, {}) for name in names}
        self.known.update(listed)
        # A default belongs to a new case: an event that leaves a field out leaves it as it is.
        listed = {name: {k: v for k, v in part.items() if k != "default"} for name, part in listed.items()}
        schema = fields.form(listed) | {"required": list(dict.fromkeys(required))}
        return {"fields": schema, "ways": self._ways({} if given is None else given, at, extra=("fields",))}

    def _timers(self, parts: Json, at: Place) -> Iterator[tuple[str, Json]]:
        for kind in ("after", "every"):
            for period, given in self._mapping(parts.get(kind), (*at, kind)).items():
                place = (*at, kind, period)
                ways = self._ways(given, place)
                for way in ways:
                    if kind == "every" and "to" in way:
                        self.faults.error(place, "`every` stays in its state. To leave it, use `after`.")
                    elif not way.keys() & {"to", "do", "set"}:
                        self.faults.error(place, "This timer does nothing. Give it `do` or `to`.")
                timer = {"seconds": self._seconds(period, place), "repeats": kind == "every", "ways": ways}
                yield f"{kind} {period}", timer

    def _judge(self, given: Any, at: Place) -> Json:
        parts = self._mapping(given, at, _JUDGE, needs=("choices",))
        judge = self._choosing(parts, at)
        judge["tools"] = [
            self._action(tool, spot) for spot, tool in _each(parts.get("tools"), (*at, "tools"))
        ]
        if "instruction" in parts:
            judge["instruction"] = self._text(parts["instruction"], (*at, "instruction"))
        if "agent" in parts:
            judge["agent"] = self._action(parts["agent"], (*at, "agent"))
            agent = self.used.get(judge["agent"])
            if agent and not isinstance(agent, Agent):
                self.faults.error((*at, "agent"), f"{judge['agent']} is not an Agent. Run it with `do`.")
            elif isinstance(agent, Agent) and (agent.tools or agent.sub_agents):
                text = f"As a judge, {agent.name} has only this state's `tools`, and no sub-agents."
                self.faults.warn((*at, "agent"), text)
        if "otherwise" in parts:
            judge["otherwise"] = self._ways(parts["otherwise"], (*at, "otherwise"), leaves=True)
        if "on_error" in parts:
            judge["on_error"] = self._target(parts["on_error"], (*at, "on_error"))
        return judge

    def _decide(self, given: Any, at: Place, state: str) -> Json:
        parts = self._mapping(given, at, ("title", "sees", "into", "choices", *_ASSIGN), needs=("choices",))
        decide = self._choosing(parts, at)
        decide["title"] = self._text(parts.get("title", f"Decide on a case in {state}."), (*at, "title"))
        return decide | {"assign": self._assign(parts, at, decide["choices"])}

    def _assign(self, parts: Json, at: Place, choices: Json) -> Json:
        assign: Json = {}
        if "assignee" in parts:
            assign["assignee"] = self._text(parts["assignee"], (*at, "assignee"))
        then, place = parts.get("then", "reject"), (*at, "then")
        if "deadline" not in parts:
            if "then" in parts:
                self.faults.error(place, "`then` says what happens at the deadline. Give a `deadline` too.")
            return assign
        assign["deadline"] = self._seconds(parts["deadline"], (*at, "deadline"))
        if isinstance(then, Mapping) and "default" not in then:
            then = self._assign(self._mapping(then, place, _ASSIGN), place, choices)
        elif isinstance(then, Mapping):
            then = {"default": self._text(self._mapping(then, place, ("default",)).get("default"), place)}
            if then["default"] not in choices:
                self.faults.error(
                    place, f"{then['default']} is no choice. {suggest(then['default'], choices)}"
                )
        elif then != "remind" and not (then == "reject" and "reject" in choices):
            self.faults.error(
                place,
                "Say what happens at the deadline: `then: remind`, `then: {default: CHOICE}`, "
                "`then: {assignee: NAME}`, or a choice named reject.",
            )
        return assign | {"then": then}

    def _choosing(self, parts: Json, at: Place) -> Json:
        choices = self._mapping(parts.get("choices"), (*at, "choices"))
        if "choices" in parts and not choices:
            self.faults.error((*at, "choices"), "List the choices, each with the state that it leads to.")
        read: Json = {"choices": {}}
        for label, way in choices.items():
            read["choices"][label] = self._way(way, (*at, "choices", label), True, ("description",))
        if "sees" in parts:
            read["sees"] = [self._field(name, spot) for spot, name in _each(parts["sees"], (*at, "sees"))]
        if "into" in parts:
            read["into"] = self._text(parts["into"], (*at, "into"))
            self.known.add(read["into"])
        return read

    def _ways(self, given: Any, at: Place, leaves: bool = False, extra: tuple[str, ...] = ()) -> list[Json]:
        ways: list[Json] = []
        for place, part in _each(given, at):
            if ways and "when" not in ways[-1]:
                self.faults.error(place, "This is never tried: the transition before it has no `when`.")
            ways.append(self._way(part, place, leaves, extra))
        if not ways:
            self.faults.error(at, "This needs a transition, such as {to: STATE}.")
        return ways

    def _way(self, given: Any, at: Place, leaves: bool, extra: tuple[str, ...]) -> Json:
        given = {"to": given} if isinstance(given, str | int) else given
        parts = self._mapping(given, at, (*extra, *_WAY), needs=("to",) if leaves else ())
        readers = {"when": self._guard, "do": self._action, "input": self._field, "to": self._target}
        way: Json = {}
        for key, value in parts.items():
            place = (*at, key)
            if key == "set":
                with self._at(place):
                    way[key] = jsonable(self._mapping(value, place), "This value")
            elif key == "on_error" and "to" not in parts and at[2] != "events":
                way[key] = value
                if value != "ignore":
                    self.faults.error(
                        place, "A timer that stays in its state can only have `on_error: ignore`."
                    )
            elif key != "fields":
                way[key] = (self._target if key == "on_error" else readers.get(key, self._text))(value, place)
            if key in ("input", "into", "on_error") and "do" not in parts:
                self.faults.error(place, f"`{key}` belongs to an action, and there is no `do` here.")
        if way.get("do") in self.used and "input" not in way:
            self.calls.append((at, way["do"]))
        self.known.update(way.get("set", ()), [way["into"]] if "into" in way else ())
        return way

    def _guard(self, given: Any, at: Place) -> str:
        if callable(given):
            self.faults.error(at, 'A guard is stored with each case, so it must be text: "amount > 100".')
            return "true"
        guard = str(given) if isinstance(given, bool) else self._text(given, at)
        with self._at(at):
            self.reads += [(at, name) for name in guards.names_in(guard)]
        return guard

    def _action(self, given: Any, at: Place) -> str:
        name = ""
        with self._at(at):
            if isinstance(given, Node) or callable(given):
                name = as_node(given).name
                if self.actions.setdefault(name, given) != given:
                    raise CallboardError(f"Two different actions are named {name}. Name them in `actions`.")
            elif isinstance(given, list):
                raise CallboardError("This takes one action. For several, use a chain or an @node function.")
            elif (name := self._text(given, at)) not in self.actions:
                fix = "Define it in `actions`, or in an actions.py beside an SOP file that a command names."
                raise CallboardError(f"There is no action {name}. {suggest(name, self.actions, fix)}")
            self.used[check_name(name)] = as_node(self.actions[name])
        return name

    def _target(self, given: Any, at: Place) -> str:
        name = self._text(given, at)
        if name and name not in self._states:
            self.faults.error(at, f"There is no state {name}. {suggest(name, self._states)}")
        return name

    def _field(self, given: Any, at: Place) -> str:
        self.reads.append((at, name := self._text(given, at)))
        return name

    def _types(self, given: Any, at: Place) -> dict[str, Json]:
        types: dict[str, Json] = {}
        for name, kind in self._mapping(given, at).items():
            types[name] = {}
            with self._at((*at, name)):
                types[name] = fields.read_type(kind)
        self.known.update(types)
        return types

    def _seconds(self, given: Any, at: Place) -> float:
        with contextlib.suppress(CallboardError):
            if not str(given).replace(".", "").isdigit() and (span := seconds(given)) > 0:
                return span
        self.faults.error(at, f"{given} is not a duration. Write a number and s, m, h or d, as in 72h.")
        return 1.0

    def _text(self, given: Any, at: Place) -> str:
        if type(given) in (int, float, bool):
            return str(given).lower()
        if isinstance(given, str) and given.strip():
            return str.__str__(given).strip()
        self.faults.error(at, f"Expected a name or text here, not {_shown(given)}.")
        return ""

    def _mapping(
        self, given: Any, at: Place, keys: tuple[str, ...] = (), needs: tuple[str, ...] = ()
    ) -> Json:
        if given is not None and not isinstance(given, Mapping):
            wanted = f"keys such as {', '.join(needs or keys[1:5])}" if keys else "`name: value` pairs"
            self.faults.error(at, f"Expected {wanted} here, not {_shown(given)}.")
            return {}
        parts = {str.__str__(k) if isinstance(k, str) else str(k): v for k, v in (given or {}).items()}
        # Keys such as x-shared hold what YAML aliases refer to.
        unknown = [key for key in parts if keys and key not in keys and not (key[:2] == "x-" and not at)]
        for key in unknown:
            meant = _MISTAKEN.get(key, key)
            hint = "Put a space after ':', in ASCII." if {":", "："} & set(key) else suggest(meant, keys)
            if parts[key] is None and "when" in parts and "(" in str(parts["when"]):
                hint = "Put quotes round a guard that holds a comma."
            self.faults.error((*at, key), f"Unknown key `{key}`. {hint}")
        for key in () if unknown else needs:
            if parts.get(key) is None:
                self.faults.error(at, f"`{key}` is missing here.")
        return {key: value for key, value in parts.items() if not keys or (key in keys and value is not None)}

    @contextlib.contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        before = len(self.faults.errors)
        try:
            yield
        except CallboardError as error:
            if len(self.faults.errors) == before:
                self.faults.error(place, str(error))


def _each(given: Any, at: Place) -> list[tuple[Place, Any]]:
    """A list, or one item written without it."""
    if isinstance(given, list | tuple):
        return [((*at, index), item) for index, item in enumerate(given)]
    return [] if given is None else [(at, given)]


def _shown(value: Any) -> str:
    return "nothing" if value is None else "a list" if isinstance(value, list) else clip(repr(value), 60)
