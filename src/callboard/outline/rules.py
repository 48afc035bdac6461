"""What code enforces about a call, in words for whoever owns the policy."""

from callboard.core.node import Node
from callboard.core.requests import Assign
from callboard.policies.approval import Approval
from callboard.policies.conversation.consent import Confirm
from callboard.policies.conversation.sign_in import SignsIn
from callboard.policies.effects.identity import Once, Undo
from callboard.policies.rules import Allow


def rules_of(node: Node) -> list[str]:
    """In the order in which a call meets them."""
    rules = [f"allow: {check.label}" for check in allow.checks] if (allow := node.policy(Allow)) else []
    if SignsIn in node.policies:
        rules.append("signs the customer in")
    if once := node.policy(Once):
        rules.append(f"once for each {', '.join(once.names or ['set of arguments'])}")
    if confirm := node.policy(Confirm):
        rules.append(f"the customer confirms: {confirm.label}")
    if approval := node.policy(Approval):
        whom = approval.rule.assignee if isinstance(approval.rule, Assign) else None
        whom = whom if isinstance(whom, str | None) else ", ".join(whom)
        rules.append(f"approved by {whom or 'staff'}{', where its rule says so' * callable(approval.rule)}")
    if undo := node.policy(Undo):
        rules.append(f"undone by {undo.function.name}")
    return rules
