"""A state that talks: an agent asks the customer, and code checks and keeps what it hands in.

Each handing-in is one move, so the case has its fields as they come. Between moves, `Snapshot.talk` holds:

- `passed`: by state, the values with which the case last left it. Coming back with them, they were refused.
- `left`: by state, the journal's length when the case last left it.
- `heard`: by field, how many messages the customer had sent when it was set. Only a later one corrects it.
- Until the state is left: `entered`, how many messages the customer had sent before it; `advice` for the
  agent's next try; `idle` if its last one brought nothing; `doubted`, fields whose corrections were refused,
  and `too_late`, those of them that can no longer change, as the customer has yet to hear.
"""

import contextlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from callboard.agents.agent import Agent
from callboard.agents.loop import GivenUp
from callboard.agents.team import Team
from callboard.agents.thread import load_message
from callboard.base.text import has_chinese
from callboard.base.values import as_text, dumps
from callboard.core.execution import Execution
from callboard.core.node import Node, perform
from callboard.core.step import Scope, Step
from callboard.core.waits import Ask
from callboard.journal.effects import effects_of
from callboard.journal.views import user_messages
from callboard.sop import fields
from callboard.sop.checks import collected, in_order
from callboard.sop.holding import made_under
from callboard.sop.moves import agent_of, attempt, borrowed
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot
from callboard.tools.quoted import Quoted, Sources

# By field that was given before, the state to which a change takes the case. None if it is too late.
WaysBack = dict[str, str | None]
_PLAIN = Agent("collect")
_MOST_MESSAGES = 30
_GROUPED = re.compile(r"\d+(?:,\d{3})+")
_IDENTIFIER = re.compile(r"(?=.*[\d@])[!-~]+")
_TOO_LATE = "I can no longer change that here, so it stays as it was ({}). Shall I go on with that?"
_TOO_LATE_IN_CHINESE = "这项信息在这里已经无法修改，仍为原来的内容（{}）。要按原来的继续吗？"


def wanted(state: Json, at: Snapshot) -> list[str]:
    """The fields that the customer has yet to give in this state."""
    listed = collected(state)
    missing = [field for field in listed if at.case.get(field) in (None, "")]
    is_refused = at.talk.get("passed", {}).get(at.state) == {field: at.case.get(field) for field in listed}
    return [*(missing or (listed if is_refused else ())), *at.talk.get("doubted", ())]


def on_leaving(state: Json, at: Snapshot) -> Json:
    if "collect" not in state:
        return {}
    passed = at.talk.get("passed", {}) | {at.state: {field: at.case.get(field) for field in collected(state)}}
    return {"talk": at.talk | {"passed": passed, "left": at.talk.get("left", {}) | {at.state: at.seq}}}


class Taken(BaseModel):
    accepted: dict[str, Any]
    problems: dict[str, str]
    heard: int


class _Form:
    """The agent's `finish_task`. It takes what it can, and says why it does not take the rest."""

    def __init__(
        self, definition: Json, at: Snapshot, step: Step, opening: str | None, entered: int, back: WaysBack
    ) -> None:
        self._at, self._execution, self._opening, self._entered = at, step.execution, opening, entered
        self._calendar = definition.get("calendar")
        self._fixed = [name for name, to in back.items() if to is None]
        self.rule = rule = definition["states"][at.state]["collect"]
        typed = {n: s for state in definition["states"].values() for n, s in collected(state).items()}
        typed |= (definition["case"] or {}).get("properties", {})
        earlier = {name: typed.get(name, {"type": "string"}) for name in back if name not in rule["fields"]}
        self.types = {n: fields.core_of(s) for n, s in (rule["fields"] | earlier).items()}
        hidden = ("default", "$comment")
        shown = {n: {k: v for k, v in s.items() if k not in hidden} for n, s in self.types.items()}
        self.schema = self.own_schema = {"type": "object", "properties": shown}

    def checked(self, arguments: dict[str, Any], context: Sources) -> Taken:
        said = user_messages(self._execution.conversation)
        taken = Taken(accepted={}, problems={}, heard=len(said))
        for name, value in arguments.items():
            if name in self.types and value not in (None, ""):
                try:
                    taken.accepted |= self._field(name, value, said, context)
                except ValueError as error:
                    taken.problems[name] = f"{error}."
        # Any other value must be an answer: the customer was asked here, and has kept to the subject.
        is_asked = len(said) > self._entered and taken.accepted.keys() <= self.rule["fields"].keys()
        words = Sources(lambda: [([self._opening, *said], None)])
        talk = self._at.talk
        settled = talk.get("doubted", ()) if len(said) > talk.get("messages", 0) else ()
        for name in [] if is_asked else [name for name in taken.accepted if name not in settled]:
            try:
                if not _is_identifier(taken.accepted[name], self.types[name]):
                    words.check(arguments[name], Quoted())
            except ValueError:
                del taken.accepted[name]
                taken.problems[name] = f"The customer has not given {name}. Do not guess it."
        for name in self._fixed:
            if taken.accepted.get(name, self._at.case[name]) != self._at.case[name]:
                del taken.accepted[name]
                taken.problems[name] = f"{name} can no longer be changed."
        case = self._at.case | taken.accepted
        heard = dict.fromkeys(self.types.keys() - self.rule["fields"].keys(), self._entered)
        heard |= dict.fromkeys(self.rule["corrected"], 0) | talk.get("heard", {})
        untouched = self.types.keys() - taken.accepted.keys() - taken.problems.keys()
        for name in sorted(untouched & heard.keys()):
            later = " ".join(said[heard[name] :])
            value = str(case[name]) if _is_identifier(case.get(name), self.types[name]) else None
            if rival := _rival(value, later, case.values()):  # a model may overlook a correction
                noted = f"{name} is noted as {case[name]}"
                taken.problems[name] = f"{noted}, but the customer has since said {rival}."
        return taken

    def _field(self, name: str, value: Any, said: tuple[str, ...], sources: Sources) -> Json:
        schema, at = self.types[name], self._at
        form = fields.form({name: schema})
        readings = [value.strip() if isinstance(value, str) else value, as_text(value)]
        readings += [one for one in schema.get("enum", ()) if _is_same(one, value)]
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            readings.append(json.loads(value, parse_constant=str))
        tidy = [fields.with_iso_dates({name: reading}, form, self._calendar) for reading in readings]
        if (found := next((one for one in tidy if not fields.misfit(one, form)), None)) is None:
            raise ValueError(fields.misfit(tidy[0], form))
        value, since = found[name], at.talk.get("heard", {}).get(name, 0)
        is_known = at.case.get(name) not in (None, "")
        if _is_same(value, refused := at.talk.get("passed", {}).get(at.state, {}).get(name)):
            if len(said) <= since:
                raise ValueError(f"{name}: {dumps(refused)} was not accepted, so ask the customer again")
            return {name: refused}
        if name in at.talk.get("doubted", ()) and _is_same(value, at.case[name]):
            return {name: at.case[name]} if len(said) > at.talk["messages"] else {}
        if is_known and (_is_same(value, at.case[name]) or len(said) <= since):
            return {}
        is_grouped = type(value) is int and f"{value:,}" in _GROUPED.findall(" ".join(said[since:]))
        if _is_identifier(value, schema) and not is_grouped:
            later = Sources(lambda: [(list(said[since:]), None)], "what the customer has said since")
            try:
                (later if is_known and since else sources).check(value, Quoted())
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return found


def _is_identifier(value: Any, schema: Json) -> bool:
    if schema.keys() & {"enum", "format"}:
        return False
    if type(value) is int and schema.get("type") == "integer":  # a short or round one may be said in words
        return len(str(abs(value)).rstrip("0")) >= 4
    return bool(isinstance(value, str) and _IDENTIFIER.fullmatch(value))


def _is_same(one: Any, other: Any) -> bool:
    return other is not None and as_text(one).strip().casefold() == as_text(other).strip().casefold()


def _rival(value: Any, text: str, known: Iterable[Any]) -> str | None:
    """The last identifier in a text that is shaped like this one, and is no value that the case has."""
    if not (isinstance(value, str) and _IDENTIFIER.fullmatch(value)):
        return None
    runs = [list(run) for _, run in itertools.groupby(value, lambda c: (c.isdigit(), c.isalpha()))]
    shape = "".join(
        (r"\d" if run[0].isdigit() else "[a-z]") + f"{{{max(len(run) - 1, 1)},{len(run) + 1}}}"
        if run[0].isalnum()
        else re.escape("".join(run))
        for run in runs
    )
    shape = r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+" if "@" in value else shape
    found = re.findall(rf"(?<![\w@-]){shape}(?![\w@-])", unicodedata.normalize("NFKC", text), re.I | re.A)
    return next((one for one in reversed(found) if not any(_is_same(one, other) for other in known)), None)


class _Listening(Node):
    """An agent whose thread begins with the conversation so far."""

    kind = Agent.kind
    is_scope = True

    def __init__(self, agent: Agent, said: list[tuple[str, str]], advice: str) -> None:
        self._agent, self._said, self._advice = agent, said, advice
        self.name, self.output_type, self.policies = agent.name, agent.output_type, agent.policies

    def identity(self, input: Any) -> None:
        return None

    async def execute(self, step: Step, input: str) -> Any:
        if not step.count("started"):
            scope = await step.enter(agent=self.name)
            said = [(role, text, False) for role, text in self._said]
            if self._advice or not said or said[-1][0] != "user":
                nudge = f"(From the system, not the customer: {self._advice or 'Go on.'})"
                said.append(("user", nudge, True))
            for number, (role, text, is_synthetic) in enumerate(said, 1):
                message = scope.step("input" if number == len(said) else f"before:{number}", "message")
                marks: Any = {"role": role, "inner": True} | ({"synthetic": True} if is_synthetic else {})
                message.write("note", output=text, **marks)
        return await self._agent.execute(step, input)


def _conversation(execution: Execution, opening: str | None) -> list[tuple[str, str]]:
    """In words alone. `opening` is the text with which the case was opened, where no agent has heard it."""
    said: list[tuple[str, str]] = []
    for entry in execution.conversation:
        if opening and entry.run_id == execution.run.id:
            said, opening = [*said, ("user", opening)], None
        data, role = entry.data, entry.data.get("role")
        if role in ("user", "assistant") and "output" in data and not data.keys() & {"synthetic", "withheld"}:
            text = load_message(data["output"]).text if isinstance(data["output"], dict) else data["output"]
            said += [(role, text)] if text else []
    said = [*said, *([("user", opening)] if opening else [])][-_MOST_MESSAGES:]
    return said[next((index for index, (role, _) in enumerate(said) if role == "user"), 0) :]


def _task(form: _Form, at: Snapshot, missing: list[str]) -> str:
    def described(name: str) -> str:
        schema = form.types[name]
        hint = " or ".join(map(as_text, filter(None, schema.get("enum", ())))) or schema.get("description")
        return f"{name} ({hint})" if hint else name

    known = {n: at.case[n] for n in form.types if n not in missing and at.case.get(n) is not None}
    lines: list[Any] = [
        fields.filled(form.rule.get("instruction", ""), at.case),
        f"You need from the customer: {', '.join(map(described, missing))}.",
        "If they have already given any of it, call finish_task with it at once. Never guess a value.",
        "Ask in one short sentence, in the customer's language, and only for what is missing.",
        "gave_up" in form.rule and "If they no longer want this, call transfer_to_agent with no arguments.",
        known and f"Noted so far: {dumps(known)}. If they correct that, call finish_task with the new value.",
        form.rule["tools"] and "If they ask something, answer it with your tools, and then ask again.",
    ]
    return "\n".join(filter(None, lines))


async def collect(
    definition: Json, at: Snapshot, actions: Json, passed_on: Json, move: Step, scope: Scope
) -> tuple[Json, Json]:
    """The transition to take, and what the audit row says of it. `passed_on` is what a desk gave."""
    execution, state = move.execution, definition["states"][at.state]
    messages, opening = user_messages(execution.conversation), at.case.get(definition.get("message", ""))
    if move.inherited.request or not isinstance(opening, str) or opening in messages:
        opening = None
    entered = at.talk.get("entered", scope.note("entered", lambda: len(messages)))
    await execution.journal.committed()
    effects = [one for one in await effects_of(execution.store, execution.run) if one.attempt <= at.seq]
    acted_at = max((one.attempt for one in effects if made_under(move.scope.path, [one])), default=0)
    back = _ways_back(definition, at, acted_at, sorted(passed_on.keys() - {definition.get("message")}))
    form, missing = _Form(definition, at, move, opening, entered, back), wanted(state, at)
    base, tools = agent_of(form.rule, actions, scope, _PLAIN)
    advice, row = at.talk.get("advice", ""), {"actor": execution.run.user}
    if refused := {n: v for n, v in at.talk.get("passed", {}).get(at.state, {}).items() if n in missing}:
        advice = advice or f"{dumps(refused)} was not accepted. Tell the customer so, and ask again."
    if too_late := at.talk.get("too_late"):  # in words of our own, since a model might say that it is done
        values = ", ".join(f"{name}: {as_text(at.case[name])}" for name in too_late)
        is_chinese = has_chinese(" ".join([opening or "", *messages[: at.talk["messages"]]]))
        question = (_TOO_LATE_IN_CHINESE if is_chinese else _TOO_LATE).format(values)
        await perform(Ask(question, Any, for_user=True), scope.step("ask", "ask"), None)
        advice = f"Only if they want to go on, call finish_task with {values}."
    elif at.talk.get("idle"):  # it keeps handing in nothing, so it is left no choice but to ask
        task = f"{fields.filled(form.rule.get('instruction', ''), at.case)}\nWrite one short question."
        asker = borrowed(base, task.strip(), [], mode="single_turn", output_schema=None)
        listening = _Listening(asker, _conversation(execution, opening), advice)
        question = await attempt(listening, "question", "", move, scope, False)
        await perform(Ask(question, Any, for_user=True), scope.step("ask", "ask"), None)
        advice = ""
    agent = borrowed(base, _task(form, at, missing), tools, mode="task", output_schema=Taken)
    vars(agent)["_output"] = form
    vars(agent)["_team"] = Team(agent)
    listening = _Listening(agent, said := _conversation(execution, opening), advice)
    try:
        last = next((text for role, text in reversed(said) if role == "user"), "")
        taken = await attempt(listening, base.name, last, move, scope, "gave_up" in form.rule)
    except GivenUp:
        if "gave_up" not in form.rule:
            raise
        return {"to": form.rule["gave_up"]}, row | {"rule": "gave up", "talk": {}}
    way, said_of_it = _outcome(definition, at, taken, missing, back)
    said_of_it["talk"] |= {"entered": entered, "left": at.talk.get("left", {})}
    return way, row | said_of_it


def _ways_back(definition: Json, at: Snapshot, acted_at: int, passed_on: list[str]) -> WaysBack:
    """Only a definition that says so takes a case back past an effect, which it may then make again.

    `passed_on` names the fields that a desk gave in the customer's name.
    """
    states, order, left = definition["states"], in_order(definition), at.talk.get("left", {})
    rule, before = states[at.state]["collect"], order[: order.index(at.state)]
    given = [name for name in passed_on if _is_identifier(at.case.get(name), {})]
    given += [name for state in left for name in collected(states.get(state, {}))]
    ways: WaysBack = {name: to for name, to in rule["corrected"].items() if name not in rule["fields"]}
    for name in (*rule["fields"], *given):
        if name in ways or at.case.get(name) in (None, ""):
            continue
        asked = next((state for state in before if state in left and name in collected(states[state])), None)
        if name not in rule["fields"]:
            ways[name] = asked if asked and acted_at <= left[asked] else None
        elif to := next((to for to in (rule["corrected"].get(name), asked) if to in before), None):
            ways[name] = to  # listing a field again must not get round its check
    return ways


def _outcome(
    definition: Json, at: Snapshot, taken: Taken, missing: list[str], back: WaysBack
) -> tuple[Json, Json]:
    accepted, problems = taken.accepted, taken.problems
    heard = at.talk.get("heard", {}) | dict.fromkeys(accepted, taken.heard)
    row: Json = {"fields": accepted} | ({"reason": " ".join(problems.values())} if problems else {})
    doubted = [name for name in problems if name not in missing and at.case.get(name) not in (None, "")]
    doubted += [name for name in at.talk.get("doubted", ()) if name not in accepted]
    earlier = {name: to for name, to in back.items() if to}
    if changed := [name for name in earlier if accepted.get(name, at.case.get(name)) != at.case.get(name)]:
        first = min(changed, key=lambda name: in_order(definition).index(earlier[name]))
        return {"to": earlier[first]}, row | {"rule": f"corrected {first}", "talk": {"heard": heard}}
    passed = dict(at.talk.get("passed", {}))
    if any(name in accepted for name in missing):
        passed.pop(at.state, None)
    left = ", ".join(name for name in dict.fromkeys([*missing, *doubted]) if name not in accepted)
    advice = " ".join([*problems.values(), f"Still missing: {left}. Ask the customer." if left else ""])
    talk = {"heard": heard, "passed": passed, "doubted": doubted, "advice": advice.strip()}
    talk |= {"idle": not accepted and "advice" in at.talk, "messages": taken.heard}
    talk["too_late"] = [name for name in problems if name in back and name not in earlier]
    return {}, row | {"talk": talk, "automatic": taken.heard == at.talk.get("messages")}
