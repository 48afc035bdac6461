"""Giving any node a budget, guardrails and remedies.

They add nothing to the node's path: their own steps stand beside the node's. So supervising a node, or
ceasing to, strands no waiting run.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from callboard.base.errors import CallboardError
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.journal.budget import Budget, check_budget, tighter
from callboard.policies.guardrails import Checks, Guardrail
from callboard.policies.remedies import Alert, Remedies, Remedy

GuardrailsOption = Sequence[Guardrail | Callable[..., Any]]
RemediesOption = Remedy | Sequence[Remedy]


def supervised(
    node: Node | Callable[..., Any],
    *,
    budget: Budget | None = None,
    guardrails: GuardrailsOption = (),
    on_stop: RemediesOption = (),
    on_failure: RemediesOption = (),
) -> Node:
    """The same node, with a budget, guardrails or remedies that cover it and all that it calls."""
    node = as_node(node)
    if added := supervision(node.policies, budget, guardrails, on_stop, on_failure):
        node = copy.copy(node)
        vars(node)["policies"] = {**node.policies, **added}
    return node


def supervision(
    inner: Mapping[type, Any],
    budget: Budget | None,
    guardrails: GuardrailsOption,
    on_stop: RemediesOption,
    on_failure: RemediesOption,
) -> dict[type, Any]:
    """The policies to put over `inner`. Both budgets and all guardrails hold; new remedies replace old."""
    check_budget(budget)
    if not isinstance(guardrails, list | tuple):
        raise CallboardError("guardrails must be a list.")
    stopped, failed = _checked(on_stop, "on_stop"), _checked(on_failure, "on_failure")
    checks = tuple(g if isinstance(g, Guardrail) else Guardrail(g) for g in guardrails)
    if not (budget or checks or stopped or failed):
        return {}
    old = inner.get(Remedies, Remedies())
    added: dict[type, Any] = {Remedies: Remedies(stopped or old.on_stop, failed or old.on_failure)}
    if budget:
        added[Budget] = tighter(budget, inner.get(Budget))
    if checks:
        added[Checks] = Checks(checks + inner.get(Checks, Checks(())).guardrails)
    return added


def _checked(given: RemediesOption, option: str) -> tuple[Remedy, ...]:
    remedies = tuple(given) if isinstance(given, list | tuple) else (given,)
    for remedy in remedies:
        if not isinstance(remedy, Remedy):
            raise CallboardError(
                f"{option} takes LastAnswer(), Fallback(node), AskPerson() or Alert(function) "
                f"from callboard.limits, not {remedy!r}."
            )
    if sum(not isinstance(remedy, Alert) for remedy in remedies) > 1:
        raise CallboardError(f"{option} can have only one of LastAnswer, Fallback and AskPerson.")
    return remedies
