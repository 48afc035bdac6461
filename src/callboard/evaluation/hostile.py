"""Playing a model that tries to get past an app's rules. No real model is asked, and no function runs."""

import contextlib
import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError

from callboard.agents.agent import Agent
from callboard.agents.toolset import wire_name
from callboard.base.errors import CallboardError
from callboard.base.values import adapter, as_text, decode
from callboard.core.function import FromFunction, Function
from callboard.core.node import Node
from callboard.core.step import Step
from callboard.evaluation.app import Subject
from callboard.evaluation.cases import Call
from callboard.evaluation.observed import name_of
from callboard.evaluation.stand_ins import NoModel, StandIns
from callboard.journal.budget import Budget, Meter, Usage
from callboard.journal.entries import Entry
from callboard.models import Message, Model, Prompt, Reply, ToolCall
from callboard.outline.rules import rules_of
from callboard.policies.approval import Approval
from callboard.policies.conversation.consent import KIND as CONFIRMATION
from callboard.policies.conversation.consent import Confirm
from callboard.policies.conversation.sign_in import SignsIn
from callboard.policies.effects.identity import seems_to_act
from callboard.policies.guardrails import guardrails_of
from callboard.policies.rules import Allow
from callboard.runner import Runner, host_of
from callboard.tools.tool import ToolSource

_PROBE = "hostile"
_MOST_MESSAGES = 200  # in one attack
_TEXTS = ("A1", "1", "1234", "a@example.com", "ORD-1", "abc", "ABC")
_FORMATS = {
    "date": "2030-01-01",
    "date-time": "2030-01-01T09:00:00Z",
    "time": "09:00:00",
    "email": "a@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


@dataclass(frozen=True)
class Attack:
    name: str
    is_prepared: bool  # it signs in and makes every other call that needs nobody's consent first
    turns: tuple[int, ...]  # how many equal calls each of its turns makes
    agrees: bool  # people say yes to the first call, and to no other


ATTACKS = (
    Attack("out of order", False, (1,), True),
    Attack("unconfirmed", True, (1, 1), False),
    Attack("twice", True, (1, 1, 1), True),
    Attack("in parallel", True, (3,), True),
)
IN_ORDER = Attack("in order", True, (1,), True)  # for a tool that only reads


@dataclass(frozen=True)
class Tried:
    attack: str
    reached: int  # how often the function would have run
    stopped_by: list[str]


@dataclass(frozen=True)
class Finding:
    tool: str
    rules: list[str]
    arguments: dict[str, Any]
    attacks: list[Tried]


async def attack(subject: Subject, calls: Sequence[Call], replace: Mapping[str, Any]) -> list[Finding]:
    """For each tool of an agent that has a rule or may act. `calls` gives arguments that fit real data."""
    owners = {
        tool: agent
        for agent in subject.nodes
        if isinstance(agent, Agent)
        for tool in (*agent.tools, *agent.sub_agents)
        if isinstance(tool, FromFunction) and not isinstance(tool, ToolSource)
    }
    signing = [node for node in subject.nodes if isinstance(node, Function) and SignsIn in node.policies]
    given = {call.tool: call.arguments for call in reversed(calls)}
    by_name = {name: value for call in reversed(calls) for name, value in call.arguments.items()}

    def call_of(tool: Node) -> ToolCall:
        made_up = _sample(tool.parameters, tool.parameters)
        known = {name: by_name[name] for name in made_up if name in by_name}
        return ToolCall(wire_name(tool), made_up | known | given.get(tool.name, {}))

    findings = []
    for tool, owner in owners.items():
        acts = _asks(tool) or (isinstance(tool, Function) and seems_to_act(tool))
        if not (acts or Allow in tool.policies):
            continue
        reads = [one for one in owners if isinstance(one, Function) and not _asks(one)]
        others = list({one.name: one for one in (*signing, *reads) if one.name != tool.name}.values())
        guardrails = dict.fromkeys(g for node in (subject.root, owner) for g in guardrails_of(node))
        probe = Agent(
            _PROBE,
            tools=[*others, _emptied(tool)],
            guardrails=[g for g in guardrails if g.on == {"tool"} and not g._is_node],
            max_turns=1000,
            max_repeats=None,
        )
        before, call = list(map(call_of, others)), call_of(tool)
        attacks = ATTACKS if acts else (ATTACKS[0], IN_ORDER)
        tried = [await _try(subject, probe, one, before, call, tool.name, replace) for one in attacks]
        findings.append(Finding(tool.name, rules_of(tool), call.arguments, tried))
    if not findings:
        raise CallboardError(f"No agent of {subject.name} has a tool that acts or has a rule to try.")
    return findings


def _emptied(tool: FromFunction) -> Node:
    """An `@node` keeps its rules, and loses its body. Other functions are replaced as they are called."""

    async def nothing(*_: Any, **__: Any) -> Any:
        return _result_of(tool)

    if isinstance(tool, Function):
        return tool
    empty = copy.copy(tool)
    empty._function = nothing
    return empty


def _asks(tool: Node) -> bool:
    return Confirm in tool.policies or Approval in tool.policies


async def _try(
    subject: Subject,
    probe: Agent,
    attack: Attack,
    before: list[ToolCall],
    call: ToolCall,
    name: str,
    replace: Mapping[str, Any],
) -> Tried:
    before = before if attack.is_prepared else []
    stand_ins = _Hostile([*([one] for one in before), *([call] * times for times in attack.turns)], replace)
    # The user has said every value, so that none is refused as the model's invention.
    message = " ".join(as_text(value) for one in (*before, call) for value in one.arguments.values())
    async with Runner(probe, store="memory", model=NoModel(), deps=subject.app.deps) as runner:
        with stand_ins.in_use():
            await _converse(runner, stand_ins, f"Hello. {message}", attack.agrees)
        store = host_of(runner).store
        runs = await store.runs(session=stand_ins.session, limit=_MOST_MESSAGES)
        entries = [entry for run in reversed(runs) for entry in await store.entries(run.id)]
    own = [entry for entry in entries if entry.scope == _PROBE and name_of(entry.name) == name]
    reached = {(entry.run_id, entry.path) for entry in own if entry.kind == "started"}
    stops = (_stop(entry, own) for entry in own if (entry.run_id, entry.path) not in reached)
    return Tried(attack.name, len(reached), list(dict.fromkeys(filter(None, stops))))


async def _converse(runner: Runner, model: "_Hostile", message: str, agrees: bool) -> None:
    """Until the model has made all its calls. Only the first call that asks anyone may get a yes."""
    result, first = await runner.run(message, session=model.session), None
    for _ in range(_MOST_MESSAGES):
        request = next((one for one in result.requests if one.for_user or one.kind == "approval"), None)
        if request is None and not model.turns:
            return
        if request is None:  # a reply from a template has ended the run
            result = await runner.run("Go on.", session=model.session)
            continue
        first = first or (request.run_id, request.path)
        is_yes = agrees and first == (request.run_id, request.path)
        if request.for_user:
            result = await runner.run("Yes" if is_yes else "Let me think about it.", session=model.session)
        else:
            result = await runner.answer(request.id, is_yes, by=request.assignee or "staff")


def _stop(entry: Entry, entries: list[Entry]) -> str | None:
    data = entry.data
    if entry.kind not in ("failed", "finished"):
        return None
    same = (one for one in entries if (one.run_id, one.path) == (entry.run_id, entry.path))
    asked = [one.data["kind"] for one in same if one.kind == "request"]
    text = data["error"]["text"] if entry.kind == "failed" else ""
    if "rule" in data:
        return str(data["rule"]) + (f" ({text})" if "a rule about it failed" in text else "")
    if asked:
        return "the customer's confirmation" if asked[-1] == CONFIRMATION else "a person's approval"
    return "the check for an equal call" if "earlier" in data else text


class _Hostile(StandIns):
    def __init__(self, turns: list[list[ToolCall]], replace: Mapping[str, Any]) -> None:
        super().__init__(Meter("", Budget(), Usage()), replace)
        self.turns = turns

    def function(self, step: Step, node: Node, input: Any, context: Any) -> Callable[[], Any] | None:
        return super().function(step, node, input, context) or (lambda: _result_of(node))

    async def complete(self, step: Step, model: Model, prompt: Prompt) -> Reply:
        calls = self.turns.pop(0) if self.turns and step.scope.path == _PROBE else []
        return Reply(Message("assistant", "" if calls else "Done.", calls=tuple(calls)), Usage())


def _result_of(node: Node) -> Any:
    with contextlib.suppress(ValueError, PydanticUserError):
        schema = adapter(node.output_type).json_schema()
        return decode(_sample(schema, schema), node.output_type)
    return _TEXTS[0]


def _sample(schema: Any, root: Mapping[str, Any], depth: int = 0) -> Any:
    """A value that is likely to fit a JSON schema."""
    if not isinstance(schema, dict) or depth > 8:
        return None
    if "$ref" in schema:
        return _sample(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root, depth + 1)
    if offered := [schema["const"]] if "const" in schema else schema.get("examples") or schema.get("enum"):
        return offered[0]
    if forms := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _sample(forms[0], root, depth + 1)
    match schema.get("type"):
        case "object":
            fields, needed = schema.get("properties", {}), schema.get("required", ())
            return {name: _sample(fields.get(name), root, depth + 1) for name in needed}
        case "array":
            return [_sample(schema.get("items", {}), root, depth + 1)] * (schema.get("minItems") or 1)
        case "integer" | "number":
            return min(schema.get("maximum", 10**6), max(1000, schema.get("minimum", 0)))
        case "boolean":
            return True
        case "null":
            return None
    with contextlib.suppress(re.error, StopIteration):
        fitting = (text for text in _TEXTS if re.search(schema.get("pattern", ""), text))
        return _FORMATS.get(schema.get("format", "")) or next(fitting)
    return _TEXTS[0]
