"""One move of a case: an agent's judgement, its action, and its audit row."""

import dataclasses
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, create_model

from callboard.agents.agent import Agent
from callboard.base.errors import Blocked, CallboardError, Unrecorded
from callboard.base.results import beside, reads_back
from callboard.base.threads import Callback
from callboard.base.values import dumps, jsonable
from callboard.core import recovery
from callboard.core.context import Context
from callboard.core.function import as_node
from callboard.core.node import Node, log, perform
from callboard.core.step import Scope, Step
from callboard.journal import failures
from callboard.policies.effects.doubts import must_try_again
from callboard.policies.effects.identity import Once
from callboard.sop.actions import as_action, input_for, kept_to
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot, changes_of

Work = Callable[[Step, Scope], Awaitable[Json]]
AFTER_USED_KEY = (
    "Send the case an event that amends or withdraws it, or cancel it. "
    "To have such cases go on by themselves, give the transition an `on_error`."
)


class Move(Node):
    name = kind = "move"
    is_scope = True

    def __init__(self, doing: Json, work: Work) -> None:
        self._doing, self._work = doing, work

    async def execute(self, step: Step, input: None) -> Json:
        return await self._work(step, await step.enter(doing=self._doing))


async def take(way: Json, row: Json, at: Snapshot, actions: dict[str, Any], move: Step, scope: Scope) -> Json:
    """Complete `row` by taking a transition. The case changes state only once the action has finished."""
    taken = row | ({"to": way["to"]} if "to" in way else {"to": row["from"], "stays": True})
    taken["fields"] = row.get("fields", {}) | way.get("set", {})
    if "do" not in way:
        return taken
    name = taken["action"] = way["do"]
    if name not in actions:
        return taken | {"error": ask_about_missing(name, scope)}
    try:
        action, case = as_action(actions[name]), at.case | taken["fields"]
        input = input_for(action, case, way.get("input"), at.exact)
        action = kept_to(at.still_decided(row, case), action, case, way.get("input"), input)
        result = await attempt(action, name, input, move, scope, "on_error" in way)
    except Exception as error:
        if isinstance(error, Blocked) and "on_error" not in way and Once in as_node(actions[name]).policies:
            raise Blocked(f"{error} {AFTER_USED_KEY}") from error
        if "on_error" not in way or isinstance(error, Unrecorded):
            raise
        failed = row | {"action": name, "error": failures.describe(error)}
        if "timer" not in row:
            return failed | {"to": way["on_error"]}
        log.warning("%s failed in run %s: %s", name, move.execution.run.id, failed["error"])
        return failed | {"to": row["from"], "stays": True}
    taken["result"] = jsonable(result, f"{name} ran, but its result")
    taken |= {"into": way["into"]} if "into" in way else {}
    return taken | ({} if reads_back(result) else {"exact": _exact_fields(result, taken)})


def _exact_fields(result: Any, row: Json) -> Json:
    """Those that hold a model which the next action could not make again from its JSON."""
    values = result if isinstance(result, dict) else getattr(result, "__dict__", {})
    pairs = [
        (name, shown, value)
        for name, shown in changes_of(row | {"fields": {}}).items()
        for value in ([result] if "into" in row else values.values())
    ]
    return {
        name: beside(value, shown)
        for name, shown, value in pairs
        if not reads_back(value) and jsonable(value, name) == shown
    }


async def attempt(node: Node, name: str, input: Any, move: Step, scope: Scope, has_fallback: bool) -> Any:
    """Run a step of a move. If it had failed the run, and someone has resumed that, try it again."""
    while True:
        step = scope.step(scope.unique(name), node.kind)
        step.memo["may_give_up"] = has_fallback
        failed = step.outcome if step.outcome and step.outcome.kind == "failed" else None
        again = failed and any(entry.kind == "retry" and entry.seq > failed.seq for entry in move.entries)
        how: Literal["ask", "run"] = "ask" if failed and failed.seq <= move.execution.resumed_at else "run"
        if again and not await recovery.reopen(step, how) and not node.is_scope:
            continue  # a person's refusal stands at its own step, so asking again takes a new one
        while True:
            try:
                return await perform(node, step, input)
            except Exception as error:
                if not (has_fallback and await must_try_again(step, error)):
                    raise


def ask_about_missing(name: str, scope: Scope) -> str:
    step = scope.step(f"{name}~missing", "check")
    problem = f"{scope.path} needs {name}, which this case's definition names and the code no longer has."
    recovery.diverged(step, problem, {"skip": "go on without it"}, {"action": name}, name)
    by = next(entry.data["by"] for entry in reversed(step.entries) if entry.kind == "answer")
    return f"{name} is no longer in the code, and {by or 'a person'} chose to skip it."


_PLAIN = Agent("judge")


async def judge(
    rule: Json, case: Json, holds: Callable[[Json, Json], bool], actions: Json, move: Step, scope: Scope
) -> tuple[Json, Json]:
    """The transition to take, and what the audit row says of it.

    A choice that its guard refuses leads to `otherwise`; without that, the agent chooses among the rest.
    """
    base, tools = agent_of(rule, actions, scope, _PLAIN)
    choices, refused, row = dict(rule["choices"]), list[str](), {"actor": base.name}
    try:
        while choices:
            agent = _agent(base, rule.get("instruction", ""), choices, tools)
            verdict = await attempt(agent, base.name, _question(rule, case), move, scope, "on_error" in rule)
            label, way = verdict.choice, choices.pop(verdict.choice)
            fields = chosen(rule, label)
            if holds(way, fields):
                reason = " ".join([*refused, verdict.reason])
                return way, row | {"rule": f"choice {label}", "reason": reason, "fields": fields}
            refused.append(f"The guard {way['when']} refused {label} ({verdict.reason}).")
            if other := next((way for way in rule.get("otherwise", ()) if holds(way, {})), None):
                return other, row | {"rule": "otherwise", "reason": " ".join(refused)}
        raise CallboardError(f"No choice is legal. {' '.join(refused)}")
    except Exception as error:
        if "on_error" not in rule or isinstance(error, Unrecorded):
            raise
        return {"to": rule["on_error"]}, row | {"error": failures.describe(error)}


def agent_of(rule: Json, actions: Json, scope: Scope, plain: Agent) -> tuple[Agent, list[Node]]:
    """The one whose model and limits a state borrows, and the state's tools."""
    for name in (rule.get("agent"), *rule["tools"]):
        if name is not None and name not in actions:
            ask_about_missing(name, scope)
    tools = [as_node(actions[name]) for name in rule["tools"] if name in actions]
    return actions.get(rule.get("agent", ""), plain), tools


def chosen(rule: Json, label: str) -> Json:
    """The field that a choice sets, if any."""
    return {rule["into"]: label} if "into" in rule else {}


def seen(rule: Json, case: Json) -> Json:
    return {name: case.get(name) for name in rule["sees"]} if "sees" in rule else case


def _question(rule: Json, case: Json) -> str:
    values = list((shown := seen(rule, case)).values())
    is_text = "sees" in rule and len(values) == 1 and isinstance(values[0], str) and values[0].strip()
    return values[0] if is_text else dumps(shown)


def _agent(base: Agent, instruction: str, choices: Json, tools: list[Any]) -> Agent:
    lines = [
        f"- {': '.join(filter(None, [label, way.get('description')]))}" for label, way in choices.items()
    ]
    task = "\n".join([instruction, "Choose one:", *lines, "Give the reason in one short sentence."]).strip()
    return borrowed(base, task, tools, mode="single_turn", output_schema=_verdict(tuple(choices)))


def borrowed(base: Agent, task: str, tools: list[Any], **changes: Any) -> Agent:
    own = base._instruction

    async def both(ctx: Context) -> str:
        assert isinstance(own, Callback)
        return f"{await own({}, ctx=ctx)}\n{task}"

    instruction = f"{own}\n{task}".strip() if isinstance(own, str) else both
    changes |= {"sub_agents": (), "router": None, "reply": None, "input_schema": None}
    return dataclasses.replace(base, instruction=instruction, tools=tools, **changes)


@lru_cache(maxsize=256)
def _verdict(labels: tuple[str, ...]) -> Any:
    # The reason comes first, so that a model writes it before it has committed to a choice.
    fields: Json = {"reason": Annotated[str, AfterValidator(_not_blank)], "choice": Literal[labels]}
    return create_model("Verdict", **fields)


def _not_blank(reason: str) -> str:
    if not reason.strip():
        raise ValueError("give the reason for your choice")
    return reason.strip()
