"""A confirmation that the user left open in one branch of their chats gives way to the same in another."""

from typing import Any

from callboard.core.function import Function
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.journal.records import trunk_of
from callboard.policies.conversation.consent import KIND, Confirm
from callboard.policies.effects.identity import Once, business_key, identity_of
from callboard.policies.effects.ledger import Ledger

GAVE_WAY = "The user went on in another branch."


class LeftOpen(Layer):
    """Otherwise the call would be pending for good, since a chat client may never show that branch again."""

    def covers(self, node: Node, step: Step) -> bool:
        session = step.execution.run.session
        is_new = node.kind == "tool" and not step.entries
        return is_new and Confirm in node.policies and trunk_of(session) != session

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
