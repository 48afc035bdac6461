"""The `@node` decorator, with the rules that a call of such a function can be given."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict, Unpack, overload

from callboard.base.errors import CallboardError
from callboard.core.function import Orchestration
from callboard.core.node import Node
from callboard.policies.approval import ApprovalOption, approval_policy
from callboard.policies.arguments import as_given
from callboard.policies.rules import AllowOption, allow_policy
from callboard.tools.wording import Wording, confirm_policy

AsyncFunction = Callable[..., Awaitable[Any]]


class Options(TypedDict, total=False):
    name: str | None
    description: str | None
    allow: AllowOption
    confirm: Wording | None
    approval: ApprovalOption


class _Shown(Orchestration):
    """One whose calls are put to a person. A later price must not reopen a call that they have approved."""

    def identity(self, input: dict[str, Any]) -> Any:
        return as_given(input, super().identity(input))


@overload
def node(function: AsyncFunction, /, **options: Unpack[Options]) -> Node: ...
@overload
def node(**options: Unpack[Options]) -> Callable[[AsyncFunction], Node]: ...
def node(
    function: AsyncFunction | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    allow: AllowOption = None,
    confirm: Wording | None = None,
    approval: ApprovalOption = False,
) -> Any:
    """Mark an async function as orchestration. `allow`, `confirm` and `approval` are as for a tool.

    It runs again from its first line whenever its run resumes, with finished steps returning their recorded
    results. So it must do all its work through `ctx.call`, `ctx.parallel`, `ctx.map`, `ctx.ask`, `ctx.sleep`
    and `ctx.now`.
    """
    if function is None:
        return functools.partial(
            node, name=name, description=description, allow=allow, confirm=confirm, approval=approval
        )
    made = (_Shown if confirm or approval else Orchestration)(function, name, description)
    if not inspect.iscoroutinefunction(function):
        raise CallboardError(
            f"@node needs an async function, and {made.name} is not one. "
            "A function that does its own work needs no decorator."
        )
    about = made._signature.names, made._signature.with_defaults, made.name
    made.policies = (
        allow_policy(allow, *about) | confirm_policy(confirm, *about) | approval_policy(approval, *about)
    )
    return made
