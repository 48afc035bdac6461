"""`signs_in=True`: a tool whose result says who the customer is, once for the whole session."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError

from callboard.base.errors import Blocked, CallboardError
from callboard.base.results import keep, restore
from callboard.base.values import as_json, dumps, is_exact, jsonable
from callboard.core.context import Context
from callboard.core.node import Layer, Next, Node
from callboard.core.state import CUSTOMER
from callboard.core.step import Step
from callboard.journal.views import user_messages
from callboard.policies.rules import Rule


@dataclass(frozen=True)
class SignsIn:
    check_quoted: Callable[[Any, list[Any]], None]  # of the input and what the user said. Raises `ValueError`


def _is_signed_in(ctx: Context[Any]) -> bool:
    return ctx.customer is not None


signed_in = Rule(_is_signed_in, "The customer must be identified first.")


def customer_in(step: Step, stored: str | None) -> Any:
    """Of the type that its tool returns, where the app still has that tool."""
    tool, value = json.loads(stored or "[null, null]")
    for function in step.execution.services.functions() if stored else ():
        if function.name == tool and SignsIn in function.policies:
            with contextlib.suppress(ValueError, PydanticUserError):
                return restore(value, function.output_type)
    return value


class SignIn(Layer):
    policy = SignsIn

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        execution = step.execution
        if step.started is None and (step.by_model or step.inherited.request):
            await _check_quoted(node, step, input)
        output = await next(node, step, input)
        if not output:
            return output
        value, save = jsonable(output, f"The result of {node.name}"), step.state_to_save
        stored = value
        with contextlib.suppress(CallboardError):  # its type may not read its own JSON back
            stored = kept if is_exact(kept := keep(output, node.output_type, "")) else value

        def refuse_another() -> None:
            if CUSTOMER in execution.state and as_json(json.loads(execution.state[CUSTOMER])[1]) != value:
                step.marks.pop("reply", None)
                step.marks["rule"] = "one customer in a session"
                raise Blocked("Someone else is already signed in. This conversation can serve only them.")

        def sign_in() -> None:
            refuse_another()  # a parallel branch may have got there first
            if save is not None:
                save()
            if CUSTOMER not in execution.state:
                execution.write_state({CUSTOMER: dumps([node.name, stored])}, step.path)

        refuse_another()
        step.state_to_save = sign_in
        return output


async def _check_quoted(node: Node, step: Step, input: Any) -> None:
    execution = step.execution
    [first] = await execution.store.entries(execution.run.id, "", limit=1)
    said = [*user_messages(execution.conversation), None if "by" in first.data else first.data["input"]]
    try:
        node.policies[SignsIn].check_quoted(input, said)
    except ValueError as error:
        step.marks["rule"] = "signing in takes the user's own words"
        raise Blocked(f"This call to {node.name} was not made: {error}.") from None
