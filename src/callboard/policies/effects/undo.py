"""Undoing a stretch of a run, newest effect first. Each undo is a journalled effect of its own."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from callboard.base.errors import CallboardError, RunFault, Unrecorded
from callboard.base.results import revived
from callboard.base.values import as_json, clip, count, decode, is_exact
from callboard.core import recovery
from callboard.core.execution import Execution
from callboard.core.function import Function
from callboard.core.node import Node, log, perform
from callboard.core.step import Inherited, Scope, Step
from callboard.journal.effects import effects_of, is_inherited, is_under
from callboard.journal.entries import Entry
from callboard.journal.records import EffectRecord
from callboard.policies.effects.changed_code import home_of
from callboard.policies.effects.doubts import settle
from callboard.policies.effects.identity import Undo, function_of
from callboard.policies.effects.ledger import Ledger, key_of
from callboard.policies.effects.relatives import family_of


class Undoing(Node):
    """Its input is the path under which the effects lie. Its output tells of any call that raised."""

    name = "undo"
    kind = "node"
    is_scope = True

    def identity(self, input: str) -> None:
        return None

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return args[0]

    async def execute(self, step: Step, input: str) -> str | None:
        scope, execution = await step.enter(), step.execution
        run, functions = execution.run, execution.services.functions
        assert step.started is not None
        run.learn(undone=run.facts.get("undone", {}) | {input: step.started.seq})
        await execution.journal.committed()
        keys: set[str] = set()  # tries under one key are one effect
        raised = []
        for record in reversed(await effects_of(execution.store, run)):
            is_own = is_under(home_of(record)[0], input) and not is_inherited(record, run)
            if not (is_own and record.tries) or "~undo" in record.path or key_of(record) in keys:
                continue
            node = function_of(record, functions)
            undo = node and node.policy(Undo)
            if not (undo or record.undoable):
                continue
            if record.status in ("done", "running", "in_doubt"):
                await _undo(scope, record, node, undo.function if undo else None)
                keys |= {record.key} - {""}
            elif record.status == "failed" and not (record.unmade or record.is_superseded):
                raised.append(f"{record.call} at {record.path}")
        if not raised:
            return None
        log.warning("Run %s has not undone %s that raised.", run.id, count(len(raised), "call"))
        return (
            f"Not undone, since what raised may or may not have taken effect: {clip('; '.join(raised), 1000)}"
            ". If it did, say so with `settle`, and undo again."
        )


async def _undo(scope: Scope, record: EffectRecord, node: Function | None, undo: Function | None) -> None:
    execution = scope.execution
    name = f"{record.path.removeprefix(f'{record.scope}/')}~undo"
    # Beside the effect, whose scope may have finished long ago.
    await execution.journal.committed()
    recorded = await execution.store.entries(execution.run.id, record.scope)
    beside = Scope(execution, record.scope, [e for e in recorded if e.name.startswith(name)], Inherited())
    if any(e.data["undoes"][1] != record.attempt for e in recorded if e.name == name and "undoes" in e.data):
        name = f"{name}:{record.attempt}"  # changed code made two effects at this path
    if record.status != "done":
        result_type = node.output_type if node else Any
        record = await settle(beside.step(f"{name}:doubt", "check"), record, result_type)
        if record.status != "done":
            return
    if node is None or undo is None:
        problem = f"{record.path} is to be undone, but the code no longer has an undo for {record.tool}."
        return _ask_to_leave(beside.step(f"{name}:missing", "check"), problem)
    step = beside.step(name, "tool")
    if record.assignee:
        step.assign(record.assignee)
    assert scope.owner is not None and scope.owner.started is not None
    if step.outcome and step.outcome.kind == "failed" and step.outcome.seq < scope.owner.started.seq:
        step.write("retry")  # a person gave it up, and has asked again since
    if not await _is_carried_out(undo, step, node, record, recorded):
        return
    known = await Ledger.of(step).stored(record)
    await _tell_forks(execution, key_of(known))
    step.write("settled", effect="done", undoes=[record.path, record.attempt])
    known.status, known.time, known.is_late = "undone", execution.now(), False
    Ledger.of(step).put(known)


async def _tell_forks(execution: Execution, key: str) -> None:
    """Each has a copy of the effect in its index, whose result would answer an equal call."""
    store, run = execution.store, execution.run
    for fork in await family_of(store, run):
        for row in await store.effects(run.app, run_id=fork.id) if run.id in fork.forked_from else ():
            if row.key == key and row.status in ("done", "in_doubt"):
                row.status, row.time, row.is_settled, row.is_late = "undone", execution.now(), True, False
                await store.put_effects([row])


def _input(undo: Function, node: Function, record: EffectRecord, entries: list[Entry]) -> dict[str, Any]:
    """What the call had or gave is not validated again, unless the undo wants it as another type."""
    signature, types = undo._signature, {"result": node.output_type, **node._signature.types}
    values = {"result": as_json(record.result), **node.defaults, **record.arguments}
    given = {key: value for key, value in values.items() if key in signature.names or signature.takes_extra}
    exact = {"result": record.result} if is_exact(record.result) else {}
    for entry in entries:
        if entry.path == record.path and (kept := entry.data.get("exact")):
            exact |= kept if entry.kind == "started" else {"result": kept}
    sound = {}
    for key in given:
        if key in types and signature.types.get(key, Any) in (Any, types[key]):
            if (kept := exact.get(key)) and kept["json"] == given[key]:
                sound[key] = revived(given[key], kept, types[key])
            elif key == "result":
                with contextlib.suppress(Exception):  # a person may have given it
                    sound[key] = decode(given[key], types[key])
    return signature.trusting(sound).bind((), given | sound)


async def _is_carried_out(
    undo: Function, step: Step, node: Function, record: EffectRecord, entries: list[Entry]
) -> bool:
    """One that fails waits for a person, and so do all the older ones."""
    try:
        input = _input(undo, node, record, entries)
    except CallboardError as error:
        _ask_to_leave(step.aside("unfit"), f"{record.path} cannot be undone by this code. {error}")
        return False
    asks = copy.copy(undo)
    asks.repeatable = False  # or one that keeps failing would never be put to a person
    while True:
        try:
            await perform(asks if step.count("failed") else undo, step, input)
            return True
        except Unrecorded:  # it has finished, and nothing needs its result
            return True
        except Exception:
            if step.outcome is None or recovery.was_refused(step, even_as_failed=True):
                return False
            step.write("retry")
            step.write("started")


def _ask_to_leave(step: Step, problem: str) -> None:
    with contextlib.suppress(RunFault):  # "fail" can mean nothing else here
        recovery.diverged(step, problem, {"skip": "leave it done"}, None, None)
