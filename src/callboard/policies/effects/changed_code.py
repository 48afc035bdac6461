"""Code that has changed while a run waited: no new effect starts until the old ones are accounted for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from callboard.base.values import canonical, digest
from callboard.core import recovery
from callboard.core.function import Function
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Scope, Step
from callboard.journal.effects import is_under
from callboard.journal.records import EffectRecord
from callboard.policies.effects.doubts import error_of, settle
from callboard.policies.effects.identity import identity_of, is_same_function, may_act, plain, seems_to_act
from callboard.policies.effects.ledger import Ledger, key_of
from callboard.policies.effects.making import take_result


@dataclass(frozen=True)
class Steps:
    """The names of a node's steps, where they are known before it runs."""

    names: tuple[str, ...]


class BeganWith(Layer):
    """Notes a node's steps when it begins, so that a process with other code can tell which it lacks."""

    policy = Steps

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        now, note = node.policies[Steps].names, step.aside("steps", "value")
        if note.entries:
            then = note.entries[0].data["output"]
            had, has = set(then), set(now)
            step.memo["missing"] = [name for name in then if name not in has]
            step.memo["added"] = [name for name in now if name not in had]
        elif not step.count("started"):
            note.write("note", output=list(now))
        return await next(node, step, input)


def check_missing(scope: Scope) -> None:
    assert scope.owner is not None
    facts = scope.execution.run.facts
    renamed, displaced = facts.get("renamed", {}).get(scope.path, {}).values(), facts.get("displaced", {})
    lacked = scope.owner.memo.get("missing", ())
    missing = [name for name in lacked if name not in renamed and f"{scope.path}/{name}" not in displaced]
    if missing:
        problem = f"{scope.path} began with these steps, which this code does not have: {', '.join(missing)}."
        name = "missing:" + digest(missing, length=8)
        recovery.diverged_in(scope, name, problem, {"skip": "go on without them"}, {"steps": missing})


def _ways_to(step: Step | None) -> Iterator[tuple[Scope, Step]]:
    """Each scope above a step, nearest first, with the step of its own that leads there."""
    while step is not None and step.scope.owner is not None:
        yield step.scope, step
        step = step.scope.owner


async def _unreplayed(scope: Scope, via: Step) -> dict[str, list[EffectRecord]]:
    """By the names of recorded steps that should have been replayed before this one, their effects."""
    if scope.precedes is None or not scope.unvisited:
        return {}
    name = via.name.partition("~")[0]
    later = {other for other in recovery.left_behind(scope) if scope.precedes(name, other)}
    found: dict[str, list[EffectRecord]] = {}
    for record in await _made(via) if later else ():
        path = home_of(record)[0]
        top = path.removeprefix(f"{scope.path}/").partition("/")[0].partition("~")[0]
        if top in later and is_under(path, scope.path):
            found.setdefault(top, []).append(record)
    return found


class ChangedCode(Layer):
    def covers(self, node: Node, step: Step) -> bool:
        is_new = step.execution.is_replay and step.started is None and not step.inherited.is_helper
        return is_new and isinstance(node, Function) and may_act(node) and "~undo" not in step.name

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        passed_over = await _check_new_effect(node, step)
        record = await _displaced_twin(node, step, input, passed_over)
        if record is None:
            return await next(node, step, input)
        before, known = record.home, record
        record.home = [step.path, step.execution.run.seq + 1]  # so that no other call takes it
        try:
            if record.status != "done":
                afresh = step.count("failed") > 0 and not record.may_retry  # the run has been resumed since
                known = await settle(step, record, node.output_type, afresh)
        except BaseException:
            record.home = before
            raise
        if known.may_retry:
            step.intent["key"] = known.key
            return await next(node, step, input)
        if known.status != "done":
            raise error_of(known)
        step.write("retry")  # for its fingerprint
        step.marks["earlier"] = "It had been made already. This is its result."
        step.marks["moved_from"] = [record.path, record.attempt]
        if record.is_lent:
            step.marks["stands_in"] = True
        return await take_result(node, step, input, known)


async def _check_new_effect(node: Function, step: Step) -> list[EffectRecord]:
    """Ask about whatever the code has lost on the way here. Gives the effects that may yet be replayed."""
    passed_over: list[EffectRecord] = []
    for scope, via in _ways_to(step):
        found = await _unreplayed(scope, via)
        records = [record for records in found.values() for record in records]
        # A repeatable function is an effect only if it reads its key, as the one that it replaces may have.
        if not (seems_to_act(node) or any(record.repeatable for record in records)):
            continue
        if found:
            await _ask_about(scope, via, step, next(iter(found)), records)
            passed_over += records
        check_missing(scope)
    return passed_over


async def _ask_about(scope: Scope, via: Step, step: Step, old: str, records: list[EffectRecord]) -> None:
    first, new = scope.unvisited[old][0], recovery.base_of(via.name)
    paths = list(dict.fromkeys(home_of(record)[0] for record in records))
    problem = (
        f"{via.path} would start a new effect, but {scope.path}/{old}, which made one, has not been replayed."
    )
    choices = {
        "same": f"say that {via.name} is {old} under another name or place",
        "new": "go on with it as a new step",
    }
    run = scope.execution.run
    if via.path not in run.facts.get("inserted", ()):
        run.learn(inserted=[*run.facts.get("inserted", ()), via.path])
    name = "unreplayed:" + digest(via.name, old, length=8)
    payload = {"step": via.path, "effects": paths[:20]}
    assignee = next((record.assignee for record in records if record.assignee), None)
    if recovery.diverged_in(scope, name, problem, choices, payload, [old], assignee) != "same":
        return
    seq = scope.unvisited[name][-1].seq
    is_begun = any(is_under(record.path, via.path) for record in await _made(via))
    if first.data["type"] == via.kind and new != recovery.base_of(old) and not is_begun:
        if via is step:  # should the old name still be called too, it must not run a second time
            recovery.displace(scope, f"{scope.path}/{old}", seq, f"as {new}")
        recovery.rename(scope, {new: recovery.base_of(old)})
    recovery.displace(scope, f"{scope.path}/{old}", seq, step.path)


async def _displaced_twin(
    node: Function, step: Step, input: Any, passed_over: list[EffectRecord]
) -> EffectRecord | None:
    """The earlier effect that this call is: an equal one, or else one that a person has said has moved."""
    execution = step.execution
    displaced = execution.run.facts.get("displaced", {})
    if not (displaced or passed_over):
        return None
    heirs: list[tuple[EffectRecord, str | None]]
    heirs = [(record, None) for record in passed_over if not record.home or record.home[0] != step.path]
    # Older code, put back for a while, may have gone on with a step after it was left behind.
    behind = {f"{scope.path}/{name}" for scope, _ in _ways_to(step) for name in scope.unvisited}
    for record in await _made(step):
        heirs += [(record, None)] * record.is_lent
        path, seq = home_of(record)
        for at in _ancestry(path):
            until, heir = displaced.get(at, (0, None))
            if (seq <= until or (until and at in behind)) and heir != f"as {node.name}":
                heirs.append((record, heir))
    arguments = canonical(input)
    identity = identity_of(node, arguments, recorded=True)
    for record, _ in heirs:
        is_equal = (record.fingerprint or "") == step.fingerprint
        is_equal |= identity == identity_of(node, record.arguments, recorded=True)
        if is_equal and is_same_function(node, record, execution.services.functions):
            record.is_lent = False
            return record
    moved = [(record, heir) for record, heir in heirs if heir and not heir.startswith("as ")]
    alike = (record for record, _ in moved if _values(record.arguments) == _values(arguments))
    named = (record for record, heir in moved if heir == step.path and not step.by_model)
    if stand_in := next(alike, None) or next(named, None):
        stand_in.is_lent = True
    return stand_in


def _values(input: Any) -> list[str]:
    """What is left of a call when its function and parameters have all been renamed."""
    return sorted(digest(plain(value)) for value in (input.values() if isinstance(input, dict) else [input]))


async def _made(step: Step) -> list[EffectRecord]:
    """The run's earlier effects that have happened, may have, or are yet to be retried under their keys."""
    past = await Ledger.of(step).past()
    handed_on = {(record.key, record.attempt) for record in past if record.key}

    def awaits_retry(r: EffectRecord) -> bool:
        return r.may_retry and not any(key == key_of(r) and attempt > r.attempt for key, attempt in handed_on)

    made = (r for r in past if r.tries and r.status not in ("declined", "undone"))
    return [record for record in made if not record.unmade or awaits_retry(record)]


def home_of(record: EffectRecord) -> tuple[str, int]:
    return (record.home[0], record.home[1]) if record.home else (record.path, record.attempt)


def _ancestry(path: str) -> Iterator[str]:
    yield path
    yield from (path[:end] for end, mark in enumerate(path) if mark in "/~")
