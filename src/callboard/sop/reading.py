"""From what an author wrote to a definition: plain JSON in one fixed form, which cases keep.

Stored cases hold this form for years, so keys may be added to it but never changed. A "way" is a transition.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from callboard.agents.agent import Agent
from callboard.base.calendars import period_of, read_calendar
from callboard.base.errors import CallboardError
from callboard.base.options import seats_of
from callboard.base.values import clip, jsonable
from callboard.core.function import as_node
from callboard.core.node import Node, check_name
from callboard.sop import fields, guards
from callboard.sop.faults import Faults, Place, suggest

Json = dict[str, Any]
Read = Callable[[Any, Place], Any]
_NEEDED = ("name", "initial", "states")
_TOP = (*_NEEDED, "description", "case", "message", "shows", "max_moves", "calendar", "events")
_STATE = ("description", "next", "judge", "decide", "collect", "events", "after", "every", "at", "final")
_WAY = ("when", "do", "input", "into", "set", "to", "on_error", "undo")
_JUDGE = ("agent", "instruction", "tools", "sees", "into", "choices", "otherwise", "on_error")
_ASSIGN = ("assignee", "deadline", "then")
_DECIDE = ("title", "sees", "into", "reason_into", "choices", "need", *_ASSIGN)
_COLLECT = ("fields", "instruction", "agent", "tools", "corrected", "gave_up")
_MISTAKEN = {"on": "events", "if": "when", "guard": "when", "action": "do", "target": "to", "goto": "to"}


class Reader:
    """Reads on after a fault, so that the author hears of them all at once."""

    def __init__(self, actions: dict[str, Any], faults: Faults) -> None:
        self.actions = actions
        self.faults, self._error = faults, faults.error
        self.used: dict[str, Node] = {}
        self.reads: list[tuple[Place, str]] = []  # each use of a field by name
        self.calls: list[tuple[Place, str]] = []  # each action that takes its arguments from the case
        self.known: set[str] = set()  # the fields that the definition itself can set
        self.texts: list[tuple[Place, str]] = []  # each name in braces in a title
        self._states: list[str] = []
        self._declared: dict[str, Json] = {}
        self._everywhere: Json = {}  # the events of every open state
        self._has_calendar = False

    def read(self, given: Any) -> Json:
        top = self._mapping(given, (), _TOP, needs=_NEEDED)
        states = self._mapping(top.get("states"), ("states",))
        self._states = list(states)
        definition: Json = {"name": "", "case": None}
        if "name" in top:
            with self._at(("name",)):
                definition["name"] = check_name(self._text(top["name"], ("name",)))
        if "case" in top:
            self._declared = self._types(top["case"], ("case",))
            definition["case"] = fields.form(self._declared)
        definition |= _read(top, (), initial=self._target, description=self._text, message=self._field)
        definition |= _read(top, (), shows=self._fields)
        most = definition["max_moves"] = top.get("max_moves", 100)
        if type(most) is not int or most < 1:
            self._error(("max_moves",), "max_moves must be a whole number of 1 or more.")
        if "calendar" in top:
            self._has_calendar = True
            with self._at(("calendar",)):
                definition["calendar"] = read_calendar(top["calendar"])
        for name, event in self._mapping(top.get("events"), ("events",)).items():
            self._everywhere[name] = self._event(event, ("events", name)) | {"everywhere": True}
        definition["states"] = {name: self._state(name, state) for name, state in states.items()}
        if schema := definition["case"]:  # what the customer is asked for need not be in the input
            collects = (state["collect"] for state in definition["states"].values() if "collect" in state)
            asked = {name for collect in collects for name in collect["fields"]}
            schema["required"] = [name for name in schema["required"] if name not in asked]
        return definition

    def _state(self, name: str, given: Any) -> Json:
        at: Place = ("states", name)
        with self._at(at):
            check_name(name)
        parts = self._mapping(given, at, _STATE)
        state = _read(parts, at, description=self._text)
        if self._flag(parts.get("final", False), (*at, "final")):
            for key in (key for key in parts if key not in ("description", "final")):
                self._error((*at, key), f"{name} is final, so it cannot have `{key}`. Remove one.")
            return state | {"final": True}
        events = self._mapping(parts.get("events"), (*at, "events"))
        state["events"] = {key: self._event(value, (*at, "events", key)) for key, value in events.items()}
        state["events"] |= {key: event for key, event in self._everywhere.items() if key not in events}
        state["timers"] = dict(self._timers(parts, at))
        state |= _read(parts, at, next=self._exits, judge=self._judge, decide=self._decide)
        return state | _read(parts, at, collect=self._collect)

    def _flag(self, given: Any, at: Place) -> bool:
        if (word := str(given).lower()) not in ("true", "yes", "on", "false", "no", "off"):
            self._error(at, f"{at[-1]} must be true or false.")
        return word in ("true", "yes", "on")

    def _event(self, given: Any, at: Place) -> Json:
        listed: dict[str, Json] = {}
        required: list[str] = []
        senders: Json = {}
        self._text(at[-1], at)  # or nobody could send it
        for place, way in _each(given, at):
            if isinstance(way, Mapping) and "by" in way:
                names = [self._person(name, spot) for spot, name in _each(way["by"], (*place, "by"))]
                if not names or set(senders.setdefault("by", names)) != set(names):
                    self._error((*place, "by"), "List who may send this event, once for all its transitions.")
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
        ways = self._ways({} if given is None else given, at, extra=("fields", "by"))
        return {"fields": schema, "ways": ways} | senders

    def _timers(self, parts: Json, at: Place) -> Iterator[tuple[str, Json]]:
        for kind in ("after", "at", "every"):
            for period, given in self._mapping(parts.get(kind), (*at, kind)).items():
                place = (*at, kind, period)
                ways = self._ways(given, place)
                for way in ways:
                    if kind == "every" and "to" in way:
                        self._error(place, "`every` stays in its state. To leave it, use `after`.")
                    elif not way.keys() & {"to", "do", "set"}:
                        self._error(place, "This timer does nothing. Give it `do` or `to`.")
                when = self._date(period, place) if kind == "at" else self._length(period, place, "seconds")
                yield f"{kind} {period}", when | {"repeats": kind == "every", "ways": ways}

    def _date(self, name: str, at: Place) -> Json:
        schema = fields.core_of(self._declared.get(self._field(name, at), {}))
        if schema and schema.get("format") not in ("date", "date-time"):
            self._error(at, f"`at` takes a date or datetime field. Declare it so, as in `{name}: date`.")
        elif not self._has_calendar and schema.get("format") != "date-time":
            self.faults.warn(at, f"{name} begins at midnight in UTC. Add `calendar: {{zone: YOUR/ZONE}}`.")
        return {"seconds": 0, "field": name}

    def _judge(self, given: Any, at: Place) -> Json:
        parts = self._mapping(given, at, _JUDGE, needs=("choices",))
        judge = self._choosing(parts, at) | self._agent(parts, at, "As a judge")
        return judge | _read(parts, at, otherwise=self._exits, on_error=self._target)

    def _agent(self, parts: Json, at: Place, role: str) -> Json:
        tools = [self._action(tool, spot) for spot, tool in _each(parts.get("tools"), (*at, "tools"))]
        read: Json = {"tools": tools} | _read(parts, at, instruction=self._text, agent=self._action)
        agent = self.used.get(read.get("agent", ""))
        if agent and not isinstance(agent, Agent):
            self._error((*at, "agent"), f"{read['agent']} is not an Agent. Run it with `do`.")
        elif isinstance(agent, Agent) and (agent.tools or agent.sub_agents):
            text = f"{role}, {agent.name} has only this state's `tools`, and no sub-agents."
            self.faults.warn((*at, "agent"), text)
        return read

    def _collect(self, given: Any, at: Place) -> Json:
        parts, place = self._mapping(given, at, _COLLECT, needs=("fields",)), (*at, "fields")
        if isinstance(wanted := parts.get("fields"), Mapping):
            listed = self._types(wanted, place)
        else:
            names = self._fields(wanted, place)
            listed = {name: self._declared.get(name, {"type": "string"}) for name in names}
            self.known.update(() if self._declared else names)
        if "fields" in parts and not listed:
            self._error(place, "List the fields that the customer is asked for.")
        for name in (name for name, schema in listed.items() if fields.holds_files(name, schema)):
            self._error(place, f"{name} is a file, which an agent cannot take down. Use an event.")
        collect = {"fields": listed, "corrected": {}, **self._agent(parts, at, "In `collect`")}
        for name, target in self._mapping(parts.get("corrected"), (*at, "corrected")).items():
            place = (*at, "corrected", name)
            collect["corrected"][self._field(name, place)] = self._target(target, place)
        return collect | _read(parts, at, gave_up=self._target)

    def _decide(self, given: Any, at: Place) -> Json:
        parts = self._mapping(given, at, _DECIDE, needs=("choices",))
        decide = self._choosing(parts, at)
        decide["title"] = self._text(parts.get("title", f"Decide on a case in {at[1]}."), (*at, "title"))
        self.texts += [((*at, "title"), name) for name in fields.placeholders(decide["title"])]
        decide |= _read(parts, at, reason_into=self._new_field)
        assign = self._assign(parts, at, decide["choices"])
        if "need" in parts:
            assign["need"] = need = parts["need"]
            names = [name for _, name in _each(assign.get("assignee"), at)] or ["anyone"]
            kinds = [self._declared.get(n, {}) for name in names for n in fields.placeholders(name)]
            may_be_more = type(need) is int and any(fields.core_of(k).get("type") != "string" for k in kinds)
            with self._at((*at, "need")):
                seats_of(names, min(need, 1) if may_be_more else need)
        return decide | {"assign": assign}

    def _person(self, given: Any, at: Place) -> str:
        if isinstance(given, Mapping):
            self._error(at, 'Put quotes round a field that names someone, as in "{manager}".')
            return "anyone"
        name = self._text(given, at)
        self.reads += [(at, field) for field in fields.placeholders(name)]
        return name or "anyone"

    def _assign(self, parts: Json, at: Place, choices: Json) -> Json:
        assign: Json = {}
        if "assignee" in parts:
            names = [self._person(name, spot) for spot, name in _each(parts["assignee"], (*at, "assignee"))]
            if not names or (len(names) > 1 and at[-1] == "then"):
                self._error((*at, "assignee"), "Name a person or a role; after a deadline, only one.")
            assign["assignee"] = names[0] if len(names) == 1 else names
        then, place = parts.get("then", "reject"), (*at, "then")
        if "deadline" not in parts:
            if "then" in parts:
                self._error(place, "`then` says what happens at the deadline. Give a `deadline` too.")
            return assign
        assign |= self._length(parts["deadline"], (*at, "deadline"), "deadline")
        if isinstance(then, Mapping) and "default" not in then:
            then = self._assign(self._mapping(then, place, _ASSIGN), place, choices)
        elif isinstance(then, Mapping):
            then = {"default": self._text(self._mapping(then, place, ("default",)).get("default"), place)}
            if then["default"] not in choices:
                self._error(place, f"{then['default']} is no choice. {suggest(then['default'], choices)}")
        elif then != "remind" and not (then == "reject" and "reject" in choices):
            forms = "`then: remind`, `then: {default: CHOICE}`, `then: {assignee: NAME}`"
            self._error(place, f"Say what happens at the deadline: {forms}, or a choice named reject.")
        return assign | {"then": then}

    def _choosing(self, parts: Json, at: Place) -> Json:
        choices = self._mapping(parts.get("choices"), (*at, "choices"))
        if "choices" in parts and not choices:
            self._error((*at, "choices"), "List the choices, each with the state that it leads to.")
        ways = {k: self._way(way, (*at, "choices", k), True, ("description",)) for k, way in choices.items()}
        return {"choices": ways} | _read(parts, at, sees=self._fields, into=self._new_field)

    def _exits(self, given: Any, at: Place) -> list[Json]:
        return self._ways(given, at, leaves=True)

    def _ways(self, given: Any, at: Place, leaves: bool = False, extra: tuple[str, ...] = ()) -> list[Json]:
        ways: list[Json] = []
        for place, part in _each(given, at):
            if ways and "when" not in ways[-1]:
                self._error(place, "This is never tried: the transition before it has no `when`.")
            ways.append(self._way(part, place, leaves, extra))
        if not ways:
            self._error(at, "This needs a transition, such as {to: STATE}.")
        return ways

    def _way(self, given: Any, at: Place, leaves: bool, extra: tuple[str, ...]) -> Json:
        given = {"to": given} if isinstance(given, str | int) else given
        parts = self._mapping(given, at, (*extra, *_WAY), needs=("to",) if leaves else ())
        readers = {"when": self._guard, "do": self._action, "input": self._field, "into": self._new_field}
        readers |= {"to": self._target, "on_error": self._target, "description": self._text}
        way: Json = {}
        for key, value in parts.items():
            place = (*at, key)
            if key == "set":
                with self._at(place):
                    way[key] = jsonable(self._mapping(value, place), "This value")
                    self.known.update(way[key])
            elif key == "undo" and self._flag(value, place):
                way[key] = True
                if "to" not in parts:
                    self._error(place, "After `undo` a case starts afresh in some state. Give `to`.")
            elif key == "on_error" and "to" not in parts and at[0] != "events" and at[2] != "events":
                way[key] = value
                if value != "ignore":
                    self._error(place, "A timer that stays in its state can only have `on_error: ignore`.")
            elif key in readers:
                way[key] = readers[key](value, place)
            if key in ("input", "into", "on_error") and "do" not in parts:
                self._error(place, f"`{key}` belongs to an action, and there is no `do` here.")
        if way.get("do") in self.used and "input" not in way:
            self.calls.append((at, way["do"]))
        return way

    def _guard(self, given: Any, at: Place) -> str:
        if callable(given):
            self._error(at, 'A guard is stored with each case, so it must be text: "amount > 100".')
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
            self._error(at, f"There is no state {name}. {suggest(name, self._states)}")
        return name

    def _field(self, given: Any, at: Place) -> str:
        self.reads.append((at, name := self._text(given, at)))
        return name

    def _fields(self, given: Any, at: Place) -> list[str]:
        return [self._field(name, spot) for spot, name in _each(given, at)]

    def _new_field(self, given: Any, at: Place) -> str:
        self.known.add(name := self._text(given, at))
        return name

    def _types(self, given: Any, at: Place) -> dict[str, Json]:
        types: dict[str, Json] = {}
        for name, kind in self._mapping(given, at).items():
            types[name] = {}
            with self._at((*at, name)):
                types[name] = fields.read_type(kind)
        self.known.update(types)
        return types

    def _length(self, given: Any, at: Place, key: str) -> Json:
        with contextlib.suppress(CallboardError):
            if not str(given).replace(".", "").isdigit():
                length = period_of(given)
                if "working" in length and not self._has_calendar:
                    fix = "Add one, such as `calendar: {zone: Asia/Shanghai, country: CN}`."
                    self._error(at, f"{given} needs a calendar, which says when people work. {fix}")
                return {key: length.pop("period"), **length}
        forms = "Write a number and s, m, h or d, as in 72h; or 2 working days, or 4 working hours."
        self._error(at, f"{given} is not a duration. {forms}")
        return {key: 1.0}

    def _text(self, given: Any, at: Place) -> str:
        if type(given) in (int, float, bool):
            return str(given).lower()
        if isinstance(given, str) and given.strip():
            return str.__str__(given).strip()
        self._error(at, f"Expected a name or text here, not {_shown(given)}.")
        return ""

    def _mapping(
        self, given: Any, at: Place, keys: tuple[str, ...] = (), needs: tuple[str, ...] = ()
    ) -> Json:
        if given is not None and not isinstance(given, Mapping):
            wanted = f"keys such as {', '.join(needs or keys[1:5])}" if keys else "`name: value` pairs"
            self._error(at, f"Expected {wanted} here, not {_shown(given)}.")
            return {}
        parts = {str.__str__(k) if isinstance(k, str) else str(k): v for k, v in (given or {}).items()}
        # Keys such as x-shared hold what YAML aliases refer to.
        unknown = [key for key in parts if keys and key not in keys and not (key[:2] == "x-" and not at)]
        for key in unknown:
            meant = _MISTAKEN.get(key, key)
            hint = "Put a space after ':', in ASCII." if {":", "："} & set(key) else suggest(meant, keys)
            if parts[key] is None and "when" in parts and "(" in str(parts["when"]):
                hint = "Put quotes round a guard that holds a comma."
            self._error((*at, key), f"Unknown key `{key}`. {hint}")
        for key in () if unknown else needs:
            if parts.get(key) is None:
                self._error(at, f"`{key}` is missing here.")
        return {key: value for key, value in parts.items() if not keys or (key in keys and value is not None)}

    @contextlib.contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        before = len(self.faults.errors)
        try:
            yield
        except CallboardError as error:
            if len(self.faults.errors) == before:
                self._error(place, str(error))


def _read(parts: Json, at: Place, **readers: Read) -> Json:
    """Those of these optional keys that are there."""
    return {key: read(parts[key], (*at, key)) for key, read in readers.items() if key in parts}


def _each(given: Any, at: Place) -> list[tuple[Place, Any]]:
    """A list, or one item written without it."""
    if isinstance(given, list | tuple):
        return [((*at, index), item) for index, item in enumerate(given)]
    return [] if given is None else [(at, given)]


def _shown(value: Any) -> str:
    return "nothing" if value is None else "a list" if isinstance(value, list) else clip(repr(value), 60)
