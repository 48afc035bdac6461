"""Going on after a fault: trying a failed step again, and asking where only a person can tell how."""

from typing import Any, NoReturn

from callboard.core.asking import Asking
from callboard.core.errors import CallboardError, RunFault, StepError
from callboard.core.signals import Stopped
from callboard.core.step import Scope, Step
from callboard.core.values import digest, jsonable

IN_DOUBT = "It may still have taken effect"  # in the error of a function that was cut off


def unknown_outcome(step: Step, name: str, arguments: Any, result_schema: dict[str, Any]) -> Any:
    """For a function that a crash caught in flight: "retry", or {"result": ...}. "fail" raises."""
    schema: dict[str, Any] = {"$defs": result_schema.pop("$defs")} if "$defs" in result_schema else {}
    supplied = {
        "properties": {"result": result_schema},
        "required": ["result"],
        "additionalProperties": False,
    }
    schema["anyOf"] = [{"enum": ["retry", "fail"]}, {"type": "object", **supplied}]
    answer = Asking(
        step,
        "unknown_outcome",
        f"{name} was interrupted, and may or may not have taken effect. "
        'Answer "retry" to run it again, {"result": ...} if it did finish, or "fail".',
        schema,
        {"tool": name, "arguments": arguments, "idempotency_key": step.idempotency_key},
        key=step.count("retry"),
    ).answer()
    if answer.value == "fail":
        raise StepError(
            f"{name} was interrupted, and a person marked it as failed. {answer.reason or ''}".strip()
        )
    return answer.value


def diverged(step: Step, problem: str, choices: dict[str, str], payload: Any, key: Any) -> str:
    """Ask what to do where the code no longer matches the journal. "fail" raises."""
    options = ", ".join(f'"{choice}" to {meaning}' for choice, meaning in choices.items())
    # The request is about the old arguments as much as the new, so it must not record the new as the step's.
    fingerprint, step.fingerprint = step.fingerprint, None
    try:
        answer = Asking(
            step,
            "diverged",
            f'{problem} Put the old code back and resume, or answer {options}, or "fail".',
            {"enum": [*choices, "fail"]},
            payload,
            key=[key, step.count("retry")],
        ).answer()
    finally:
        step.fingerprint = fingerprint
    if answer.value == "fail":
        raise RunFault(problem)
    return str(answer.value)


def check_arguments(step: Step, arguments: Any) -> None:
    """Before a step is replayed or run: were its recorded entries made for these same arguments?"""
    marked = [entry for entry in step.entries if "fingerprint" in entry.data]
    if not marked or marked[-1].data["fingerprint"] == step.fingerprint:
        return
    choices = {"retry": "run it with the new ones"}
    if step.outcome is not None:
        choices = {"keep": "use the recorded result", **choices}
    recorded = marked[-1].data.get("input", marked[-1].data.get("payload"))
    problem = f"{step.path} is now called with other arguments than the journal records."
    if (
        diverged(step, problem, choices, {"recorded": recorded, "now": arguments}, step.fingerprint)
        == "retry"
    ):
        step.write("retry")


def check_skipped(scope: Scope, remaining: set[str] | None = None) -> None:
    """Has the code passed over a step that the journal records?

    `remaining` names all the steps still to come, where that is known. Otherwise a step counts as skipped
    once the replay has reached a later one.
    """
    skipped = [
        name
        for name, (first, *_) in scope.unvisited.items()
        if first.kind != "note"
        and first.data["type"] not in ("sleep", "check")
        and "~" not in name
        and (first.seq < scope.furthest if remaining is None else name not in remaining)
    ]
    if not skipped:
        return
    name = "skipped:" + digest(skipped, length=8)
    step = Step(scope, name, "check", scope.unvisited.get(name, []))
    problem = f"{scope.path} no longer takes these steps, which the journal records: {', '.join(skipped)}."
    diverged(step, problem, {"skip": "go on without them"}, {"steps": skipped}, None)
    for name in skipped:
        del scope.unvisited[name]


async def reopen(step: Step, *, functions: bool) -> bool:
    """Forget a step's failure, and those inside it on the way to its origin. Finished work stays finished.

    It declines if a person chose the failure, or, without `functions`, if a function would run again.
    A function that was cut off goes back to being in flight, so that a person decides about it.
    """
    assert step.outcome is not None
    error, way = step.outcome.data["error"], [step]
    while way[-1].path != error["origin"]:
        scope = await way[-1].enter()
        rest = f"{error['origin']}/".removeprefix(f"{scope.path}/")
        name = max((name for name in scope.unvisited if rest.startswith(f"{name}/")), key=len, default=None)
        if name is None:
            break
        for part in dict.fromkeys([name.partition("~")[0], name]):  # a fallback fails its owner too
            way.append(scope.step(part, scope.unvisited[part][0].data["type"]))
    is_function = way[-1].kind == "tool"
    if (is_function and not functions) or [e.kind for e in way[-1].entries[-2:]] == ["answer", "failed"]:
        return False
    for ended in way:
        if ended.outcome is not None:
            ended.write("retry")
    if is_function and IN_DOUBT in error["text"]:
        way[-1].write("started")
    return True


def reopen_collected(step: Step) -> None:
    """On resuming: a step that collected its branches' errors finished, yet one of them failed the run."""
    execution, outcome = step.execution, step.outcome
    if outcome and outcome.seq <= execution.resumed_at and execution.fault_path.startswith(f"{step.path}/"):
        step.write("retry")


def stop(step: Step, reason: str, output: Any) -> NoReturn:
    """End a node that cannot go on. Only the root stops the run: any other's caller may have a way round."""
    if not step.is_root:
        raise CallboardError(reason)
    raise Stopped(reason, jsonable(output, "The work so far"), path=step.path)


async def reopen_branch(parent: Step, branch: Step, repeatable: bool) -> None:
    """One outage fails many branches at once, so when their parent is tried again, they all are."""
    outcome = branch.outcome
    if outcome is None or outcome.kind != "failed":
        return
    if any(entry.kind == "retry" and entry.seq > outcome.seq for entry in parent.entries):
        await reopen(branch, functions=repeatable)
