"""What one run must know of its relatives: forks, their originals, and the other branches of a chat."""

from typing import Any

from callboard.base.errors import Stopped
from callboard.core.function import Function
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.journal.effects import effects_of, is_inherited
from callboard.journal.records import EffectRecord, Run
from callboard.journal.store import Store
from callboard.policies.approval import Approval
from callboard.policies.effects.identity import identity_of
from callboard.policies.effects.repeats import repeat_caution


async def family_of(store: Store, run: Run) -> list[Run]:
    """The first original, if it is still stored, and all that descend from it as forks or as copies."""
    first = next(iter(run.forked_from), run.id)
    return list(filter(None, [await store.run(first), *await store.family(first)]))


async def undone_since(store: Store, fork: Run) -> list[EffectRecord]:
    """The effects that a fork has inherited as done, and that the run which made them has taken back."""
    originals = list(filter(None, [await store.run(run_id) for run_id in reversed(fork.forked_from)]))
    if not any("undone" in original.facts for original in originals):
        return []
    heir, undone = fork, []
    records = [record for record in await effects_of(store, fork) if record.status == "done"]
    for original in originals:
        # A fork that was given another result has only pretended to make the call.
        copies = [(r.path, r.attempt, r.result) for r in records if is_inherited(r, heir)]
        heir, records = original, await effects_of(store, original)
        records = [r for r in records if (r.path, r.attempt, r.result) in copies]
        undone += [record for record in records if record.status == "undone"]
    return undone


class StillDone(Layer):
    """A fork does not go on from an effect that has been undone."""

    def covers(self, node: Node, step: Step) -> bool:
        if not step.execution.run.forked_from or "~undo" in step.path:
            return False
        return step.is_root or (not node.is_scope and step.started is None)

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        for record in await undone_since(step.execution.store, step.execution.run):
            raise Stopped(
                f"This fork began with {record.call} as done, but that has since been undone. "
                f"Fork the original again, at {record.path} or earlier.",
                path="",
            )
        return await next(node, step, input)


class Relatives(Layer):
    """An approver in a fork is shown an equal effect that another run of its family has made, or may."""

    def covers(self, node: Node, step: Step) -> bool:
        if not step.execution.run.forked_from:
            return False
        is_new = step.started is None and "caution" not in step.memo
        return is_new and Approval in node.policies and node.kind == "tool"

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        store, run, identity = step.execution.store, step.execution.run, step.memo["effect"].identity
        equal = [
            record
            for other in await family_of(store, run)
            if other.id != run.id
            for record in await effects_of(store, other)
            if record.tool == node.name
            and identity == identity_of(node, record.arguments, recorded=True)
            and record.status not in ("declined", "undone")
            and not (record.unmade or is_inherited(record, other))
        ]
        if equal:  # one that was made says more than one that may be
            shown = min(equal, key=lambda record: record.status == "waiting")
            step.memo["caution"] = repeat_caution(shown, is_binding=False)
        return await next(node, step, input)
