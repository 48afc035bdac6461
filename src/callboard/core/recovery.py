"""Going on after a fault or a change of code: trying again, and asking where only a person can tell."""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from callboard.base.errors import CallboardError, Restart, RunFault, Stopped
from callboard.base.values import digest, jsonable
from callboard.core.requests import Asking, terms_for
from callboard.core.step import Scope, Step
from callboard.journal.effects import fold, is_under, status_of
from callboard.journal.entries import Failure

ADVICE = "Put the old code back and resume, or answer"
RESULT = {"type": "object", "required": ["result"], "additionalProperties": False}  # an answer that gives one


def diverged(
    step: Step,
    problem: str,
    choices: dict[str, str],
    payload: Any,
    key: Any,
    displaces: Sequence[str] = (),
    assignee: str | None = None,
) -> Any:
    """Ask what to do where the code no longer matches the journal. "fail" raises.

    Any other answer leaves the steps at the paths in `displaces` behind: an equal call takes their results.
    """
    shown = {choice: '{"result": ...}' if choice == "result" else f'"{choice}"' for choice in choices}
    options = "".join(f"{shown[choice]} to {meaning}, " for choice, meaning in choices.items())
    schema: dict[str, Any] = {"enum": [*(choice for choice in choices if choice != "result"), "fail"]}
    if "result" in choices:
        schema = {"anyOf": [schema, {**RESULT, "properties": {"result": {}}}]}
    title = f'{problem} {ADVICE} {options}or "fail".'
    # The request is about the old arguments as much as the new, so it must not record the new as the step's.
    fingerprint, step.fingerprint = step.fingerprint, None
    try:
        asking = Asking(step, "diverged", title, schema, payload, key=[key, step.count("retry")])
        answer = asking.answer(terms_for(assignee or step.assignee()))
    finally:
        step.fingerprint = fingerprint
    if answer.value == "fail":
        raise RunFault(problem)
    for path in displaces:
        displace(step.scope, path, max(entry.seq for entry in step.entries if entry.kind == "answer"))
    return answer.value


def diverged_in(
    scope: Scope,
    name: str,
    problem: str,
    choices: dict[str, str],
    payload: Any,
    about: Sequence[str] = (),
    assignee: str | None = None,
) -> str:
    """The same for some of a scope's steps. Several branches may ask, and only a replay tells them all."""
    step = Step(scope, name, "check", scope.unvisited.get(name, []))
    is_fresh = not step.count("answer")
    recorded = (entry.data.get("assignee") for old in about for entry in scope.unvisited.get(old, ()))
    assignee = assignee or next(
        filter(None, recorded), step.assignee(*(f"{scope.path}/{old}" for old in about))
    )
    try:
        answer: str = diverged(step, problem, choices, payload, None, (), assignee)
    finally:
        if step.entries:
            scope.unvisited[name] = step.entries
    if is_fresh:
        raise Restart
    return answer


def displace(scope: Scope, path: str, seq: int, heir: str | None = None) -> None:
    run = scope.execution.run
    displaced = run.facts.get("displaced", {})
    until, earlier_heir = displaced.get(path, (0, None))
    if seq > until:
        run.learn(displaced=displaced | {path: [seq, heir or earlier_heir]})


def rename(scope: Scope, names: dict[str, str]) -> None:
    """From new names to old. The replay begins again, to find the old steps under them."""
    run = scope.execution.run
    renamed = run.facts.get("renamed", {})
    if not names.items() <= renamed.get(scope.path, {}).items():
        run.learn(renamed=renamed | {scope.path: renamed.get(scope.path, {}) | names})
        raise Restart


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
    payload = {"recorded": recorded, "now": arguments}
    if diverged(step, problem, choices, payload, step.fingerprint, [step.path]) == "retry":
        step.write("retry")


def misfit(step: Step, problem: str) -> Any:
    """For a recorded result that no longer fits its type: "retry", or {"result": ...}."""
    effects = [record for record in fold(step.entries) if record.is_effect] if step.kind == "tool" else []
    choices = {"retry": "run it a second time" if effects else "run it again"}
    if effects:
        choices = {**({} if effects[-1].guarded else choices), "result": "give its result in the new form"}
    replaced = sum("earlier" in entry.data for entry in step.entries)
    return diverged(step, problem, choices, None, ["output", replaced] if replaced else "output")


def left_behind(scope: Scope) -> list[str]:
    """The names of the recorded steps that the replay has not reached, and of which nobody has been told."""
    facts = scope.execution.run.facts
    displaced, new_names = facts.get("displaced", {}), facts.get("renamed", {}).get(scope.path, {})
    return [
        name
        for name, entries in scope.unvisited.items()
        if entries[0].kind != "note"
        and entries[0].data["type"] not in ("sleep", "check")
        and "~" not in name
        and entries[-1].seq > displaced.get(f"{scope.path}/{name}", [0])[0]
        and base_of(name) not in new_names
    ]


def base_of(name: str) -> str:
    return name.partition("#")[0]


def check_skipped(scope: Scope, remaining: set[str] | None = None, added: Sequence[str] = ()) -> None:
    """Has the code passed over a step that the journal records?

    `remaining` names all the steps still to come, where that is known, and `added` those that may be old ones
    renamed. Otherwise a step counts as skipped once the replay has reached a later one.
    """
    skipped = [
        name
        for name in (left_behind(scope) if scope.unvisited else ())
        if (scope.unvisited[name][0].seq < scope.furthest if remaining is None else name not in remaining)
    ]
    if not skipped:
        return
    problem = f"{scope.path} no longer takes these steps, which the journal records: {', '.join(skipped)}."
    choices = {"skip": "go on without them"}
    if pairs := dict(zip(added, dict.fromkeys(map(base_of, skipped)), strict=False)):
        choices["same"] = "say that " + " and ".join(f"{new} is {old} renamed" for new, old in pairs.items())
    name = "skipped:" + digest(skipped, *pairs.items(), length=8)  # an answer holds only for what was shown
    if diverged_in(scope, name, problem, choices, {"steps": skipped}, skipped) == "same":
        for new, old in pairs.items():  # should the old function still be called too, it must not run again
            if any(entry.data["type"] == "tool" for entry in scope.unvisited.get(old, ())):
                displace(scope, f"{scope.path}/{old}", scope.unvisited[name][-1].seq, f"as {new}")
        rename(scope, pairs)
    for old in skipped:
        displace(scope, f"{scope.path}/{old}", scope.unvisited[name][-1].seq)


def reopen_failure(step: Step) -> None:
    """When a failed run is resumed, forget the failures on the way from its root to the fault."""
    execution, outcome = step.execution, step.outcome
    if not (outcome and outcome.kind == "failed" and outcome.seq <= execution.resumed_at):
        return
    if is_under(execution.fault_path, step.path) and not _is_undone(step):
        if step.kind != "tool" or outcome.data["error"]["origin"] != step.path:
            step.write("retry")
        elif not was_refused(step):
            _reopen_function(step, outcome.data["error"], "ask")


async def reopen(step: Step, functions: Literal["run", "ask", "leave"], error: Failure | None = None) -> bool:
    """Forget a step's failure, and those inside it on the way to its origin. Finished work stays finished.

    `functions` says what to do with one that failed and is not repeatable. One that was cut off never simply
    runs again. It declines if a person chose the failure, or the work has been undone since.
    """
    if error is None:
        assert step.outcome is not None
        error = step.outcome.data["error"]
    way = [step]
    while way[-1].path != error["origin"]:
        scope = await way[-1].enter()
        rest = f"{error['origin']}/".removeprefix(f"{scope.path}/")
        name = max((name for name in scope.unvisited if rest.startswith(f"{name}/")), key=len, default=None)
        if name is None:
            break
        for part in dict.fromkeys([name.partition("~")[0], name]):  # a fallback fails its owner too
            way.append(scope.step(part, scope.unvisited[part][0].data["type"]))
    last = way.pop()
    is_function = last.kind == "tool"
    if (is_function and functions == "leave") or was_refused(last, functions != "ask") or _is_undone(last):
        return False
    for ended in way:
        if ended.outcome is not None:
            ended.write("retry")
    if last.outcome is not None and not is_function:
        last.write("retry")
    elif last.outcome is not None and last.outcome.kind == "failed":
        _reopen_function(last, error, functions)
    return True


def _reopen_function(step: Step, error: Failure, how: str) -> None:
    """Left as started, it is put to a person, who says whether it took effect."""
    started, status = step.started, status_of(error)
    step.write("retry")
    is_risky = started is not None and "repeatable" not in started.data and status != "declined"
    if is_risky and (how == "ask" or status == "in_doubt"):
        step.write("started")


def was_refused(step: Step, even_as_failed: bool = False) -> bool:
    """By a person. One who marked a call as failed may think again, and resume."""
    kinds = [entry.kind for entry in step.entries if entry.kind != "settled"]
    asked = [entry.data["kind"] for entry in step.entries if entry.kind == "request"]
    is_marked = step.started is not None or asked[-1:] == ["unknown_outcome"]
    return kinds[-2:] == ["answer", "failed"] and (even_as_failed or not is_marked)


def _is_undone(step: Step) -> bool:
    undone, outcome = step.execution.run.facts.get("undone", {}), step.outcome
    return any(outcome and outcome.seq < seq and is_under(step.path, path) for path, seq in undone.items())


def reopen_collected(step: Step) -> None:
    """On resuming: a step that collected its branches' errors finished, yet one of them failed the run."""
    execution, outcome = step.execution, step.outcome
    is_at_fault = execution.fault_path.startswith(f"{step.path}/")
    if outcome and outcome.seq <= execution.resumed_at and is_at_fault and not _is_undone(step):
        step.write("retry")


async def reopen_branch(parent: Step, branch: Step, repeatable: bool) -> None:
    """One outage fails many branches at once, so when their parent is tried again, they all are."""
    outcome = branch.outcome
    if outcome is None or outcome.kind != "failed":
        return
    if any(entry.kind == "retry" and entry.seq > outcome.seq for entry in parent.entries):
        is_resumed = outcome.seq <= branch.execution.resumed_at
        await reopen(branch, "ask" if is_resumed else "run" if repeatable else "leave")


def stop(step: Step, reason: str, output: Any) -> NoReturn:
    """End a node that cannot go on. Only the root stops the run: any other's caller may have a way round."""
    if not step.is_root:
        raise CallboardError(reason)
    raise Stopped(reason, jsonable(output, "The work so far"), path=step.path)
