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
from callboard.policies.conversation.consent import KIND, Confirm
from callboard.policies.effects.identity import Once, business_key, identity_of
from callboard.policies.effects.ledger import Ledger, stands
from callboard.policies.effects.repeats import is_branch, repeat_caution

GAVE_WAY = "The user went on in another branch."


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

    policy = Approval

    def covers(self, node: Node, step: Step) -> bool:
        is_new = step.started is None and "caution" not in step.memo
        return bool(step.execution.run.forked_from) and is_new and node.kind == "tool"

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        store, run, identity = step.execution.store, step.execution.run, step.memo["effect"].identity
        equal = [
            record
            for other in await family_of(store, run)
            if other.id != run.id
            for record in await effects_of(store, other)
            if record.tool == node.name and stands(record) and not is_inherited(record, other)
            if identity == identity_of(node, record.arguments, recorded=True)
        ]
        if equal:  # one that was made says more than one that may be
            shown = min(equal, key=lambda record: record.status == "waiting")
            step.memo["caution"] = repeat_caution(shown, is_binding=False)
        return await next(node, step, input)


class LeftOpen(Layer):
    """A confirmation that the user left open in one branch of their chats gives way to the same in another.

    Otherwise the call would be pending for good, since a chat client may never show that branch again.
    """

    policy = Confirm

    def covers(self, node: Node, step: Step) -> bool:
        return node.kind == "tool" and not step.entries and is_branch(step.execution.run)

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        store, run = step.execution.store, step.execution.run
        for other in await Ledger.of(step).find(session=run.session, statuses=["waiting"], guarded_after=0):
            if other.status == "waiting" and other.tool == node.name and isinstance(other.arguments, dict):
                is_rival = other.identity == identity_of(node, input) or (
                    Once in node.policies and business_key(node, other.arguments) == business_key(node, input)
                )
                rival = await store.run(other.run_id) if is_rival else None
                is_elsewhere = rival is not None and rival.session != run.session
                if is_elsewhere and {r.kind for r in await store.open_requests(other.run_id)} == {KIND}:
                    await store.cancel(other.run_id, {"reason": GAVE_WAY})
        return await next(node, step, input)
