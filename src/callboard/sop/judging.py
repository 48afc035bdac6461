"""A state that hands a judgement to an agent. The agent names a choice; code decides what follows from it."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, create_model

from callboard.agents.agent import Agent
from callboard.core import failures
from callboard.core.calling import Callback
from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.function import as_node
from callboard.core.step import Scope, Step
from callboard.core.values import dumps
from callboard.sop.moves import ask_about_missing, attempt
from callboard.sop.reading import Json

_PLAIN = Agent("judge")


async def judge(
    rule: Json, case: Json, holds: Callable[[Json, Json], bool], actions: Json, move: Step, scope: Scope
) -> tuple[Json, Json]:
    """The transition to take, and what the audit row says of it.

    A choice that its guard refuses leads to `otherwise`; without that, the agent chooses among the rest.
    """
    for name in (rule.get("agent"), *rule["tools"]):
        if name is not None and name not in actions:
            ask_about_missing(name, scope)
    base = actions.get(rule.get("agent", ""), _PLAIN)
    tools = [as_node(actions[name]) for name in rule["tools"] if name in actions]
    choices, refused, row = dict(rule["choices"]), list[str](), {"actor": base.name}
    try:
        while choices:
            agent = _agent(base, rule.get("instruction", ""), choices, tools)
            verdict = await attempt(agent, base.name, _question(rule, case), move, scope)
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
        if "on_error" not in rule:
            raise
        return {"to": rule["on_error"]}, row | {"error": failures.describe(error)}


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
    own = base._instruction

    async def both(ctx: Context) -> str:
        assert isinstance(own, Callback)
        return f"{await own({}, ctx=ctx)}\n{task}"

    return dataclasses.replace(
        base,
        instruction=f"{own}\n{task}".strip() if isinstance(own, str) else both,
        tools=tools,
        sub_agents=(),
        router=None,
        reply=None,
        mode="single_turn",
        input_schema=None,
        output_schema=_verdict(tuple(choices)),
    )


@lru_cache(maxsize=256)
def _verdict(labels: tuple[str, ...]) -> Any:
    # The reason comes first, so that a model writes it before it has committed to a choice.
    fields: Json = {"reason": Annotated[str, AfterValidator(_not_blank)], "choice": Literal[labels]}
    return create_model("Verdict", **fields)


def _not_blank(reason: str) -> str:
    if not reason.strip():
        raise ValueError("give the reason for your choice")
    return reason.strip()
