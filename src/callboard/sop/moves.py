"""One move of a case: a scope for its judgement and its action, which ends as a row of the audit trail."""

from collections.abc import Awaitable, Callable
from typing import Any

from callboard.core import failures, recovery
from callboard.core.function import as_node
from callboard.core.node import Node, log, perform
from callboard.core.step import Scope, Step
from callboard.core.values import jsonable
from callboard.sop.actions import input_for
from callboard.sop.reading import Json

Work = Callable[[Step, Scope], Awaitable[Json]]


class Move(Node):
    name = kind = "move"
    is_scope = True

    def __init__(self, doing: Json, work: Work) -> None:
        self._doing, self._work = doing, work

    async def execute(self, step: Step, input: None) -> Json:
        return await self._work(step, await step.enter(doing=self._doing))


async def take(way: Json, row: Json, case: Json, actions: dict[str, Any], move: Step, scope: Scope) -> Json:
    """Complete `row` by taking a transition. The case changes state only once the action has finished."""
    taken = row | ({"to": way["to"]} if "to" in way else {"to": row["from"], "stays": True})
    taken["fields"] = row.get("fields", {}) | way.get("set", {})
    if "do" not in way:
        return taken
    name = taken["action"] = way["do"]
    if name not in actions:
        return taken | {"error": ask_about_missing(name, scope)}
    try:
        action = as_node(actions[name])
        result = await attempt(
            action, name, input_for(action, case | taken["fields"], way.get("input")), move, scope
        )
    except Exception as error:
        if "on_error" not in way:
            raise
        failed = row | {"action": name, "error": failures.describe(error)}
        if "timer" not in row:
            return failed | {"to": way["on_error"]}
        log.warning("%s failed in run %s: %s", name, move.execution.run.id, failed["error"])
        return failed | {"to": row["from"], "stays": True}
    taken["result"] = jsonable(result, f"{name} ran, but its result")
    return taken | ({"into": way["into"]} if "into" in way else {})


async def attempt(node: Node, name: str, input: Any, move: Step, scope: Scope) -> Any:
    """Run a step of a move. If it had failed the run, and someone has resumed that, try it again."""
    while True:
        step = scope.step(scope.unique(name), node.kind)
        failed = step.outcome if step.outcome and step.outcome.kind == "failed" else None
        again = failed and any(entry.kind == "retry" and entry.seq > failed.seq for entry in move.entries)
        if again and not await recovery.reopen(step, functions=True) and not node.is_scope:
            continue  # a person's refusal stands at its own step, so asking again takes a new one
        return await perform(node, step, input)


def ask_about_missing(name: str, scope: Scope) -> str:
    step = scope.step(f"{name}~missing", "check")
    problem = f"{scope.path} needs {name}, which this case's definition names and the code no longer has."
    recovery.diverged(step, problem, {"skip": "go on without it"}, {"action": name}, name)
    by = next(entry.data["by"] for entry in reversed(step.entries) if entry.kind == "answer")
    return f"{name} is no longer in the code, and {by or 'a person'} chose to skip it."
