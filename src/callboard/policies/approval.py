"""Holding a call until a person has approved, edited or rejected it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, ValidationError

from callboard.base.errors import CallboardError, Rejected
from callboard.base.values import canonical, clip, dumps, explain
from callboard.core.node import Layer, Next, Node
from callboard.core.requests import Asking, Assign, Expired, asked_again, history, with_edit
from callboard.core.step import Step
from callboard.policies.rules import Rule, rule_of, vet_again

Need = bool | Assign  # whether a call needs approval, and whose
ApprovalOption = Need | Callable[..., Any]


@dataclass(frozen=True)
class Approval:
    rule: Need | Rule
    title: Callable[[Any], str] | None = None  # of the arguments


@dataclass(frozen=True)
class Caution:
    """What an earlier layer, as `step.memo["caution"]`, wants an approver to be shown."""

    text: str
    payload: dict[str, Any]
    key: Any = None  # with one, the call is put to a person whatever its rule says, and again if this changes


def approval_policy(
    option: ApprovalOption, names: list[str], arguments_of: Callable[[Any], dict[str, Any]], owner: str
) -> dict[type, Any]:
    """From a user's `approval=`."""
    if isinstance(option, Need):
        return {Approval: Approval(option)} if option else {}
    if not callable(option):
        raise CallboardError(
            f"The approval of {owner} must be True, False, an Assign, or a function of its arguments."
        )
    return {Approval: Approval(rule_of(option, names, arguments_of, f"The approval rule of {owner}"))}


class AwaitApproval(Layer):
    def covers(self, node: Node, step: Step) -> bool:
        return Approval in node.policies or "caution" in step.memo or (bool(step.entries) and was_asked(step))

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        if step.started is not None:  # a call that may have happened is past approving
            return await next(node, step, await _as_approved(node, step, input))
        early = step.memo.get("approval")
        need = early[1] if early and early[0] is input else await _need(node, step, input)
        if need := need or _binding(step) is not None:
            await step.inherited.cleared()
            input = await _approved(node, step, input, need)
        return await next(node, step, input)


async def _as_approved(node: Node, step: Step, input: Any) -> Any:
    asked = (e.data for e in step.entries if e.kind == "request" and e.data["kind"] == "approval")
    ids = {data["id"] for data in asked if data.get("fingerprint") == step.fingerprint}
    answers = [e.data["value"] for e in step.entries if e.kind == "answer" and e.data["id"] in ids]
    if edit := next((answer for answer in reversed(answers) if isinstance(answer, dict)), None):
        step.marks["edited"] = edit["edit"]
        return await vet_again(node, step, node.parse(edit["edit"], None))
    return input


def _binding(step: Step) -> Any:
    return step.memo["caution"].key if "caution" in step.memo else None


async def will_wait(node: Node, step: Step, input: Any) -> bool:
    """For a caller that orders its calls. The rule is not asked again for the same input."""
    step.memo["approval"] = input, (need := await _need(node, step, input))
    return bool(need)


def was_asked(step: Step) -> bool:
    kinds = (entry.data["kind"] for entry in step.entries if entry.kind == "request")
    return step.kind != "ask" and "approval" in kinds


@dataclass(frozen=True)
class _Edit:
    arguments: Any  # as the person wrote them
    input: Any  # as the node takes them
    asked: list[str | None]  # all whom the request was for


async def _need(node: Node, step: Step, input: Any) -> Need:
    """Whether the call needs approval. Once a person has been asked, a change of code cannot undo that."""
    return was_asked(step) or await _by_rule(node, step, input)


async def _approved(node: Node, step: Step, input: Any, need: Need) -> Any:
    """The input that a person has approved, which may be their own. Otherwise it parks or raises."""
    key: Any = step.fingerprint
    while True:
        shown = _binding(step)
        if not (edit := await _decision(node, step, input, need, key if shown is None else [key, shown])):
            break
        step.marks["edited"] = edit.arguments
        input = await vet_again(node, step, edit.input)  # a person may not do what the rules forbid
        # Nor may an edit take a call past the person whom the rule names for such a call.
        key = ["edited", key]
        binding = _binding(step)
        if history(step, "approval", key if binding is None else [key, binding]):
            need = True
            continue
        need = await _by_rule(node, step, input)
        is_covered = not isinstance(need, Assign) or need.assignee in (None, *edit.asked)
        if is_covered and binding in (None, shown):
            break
    return input


async def _by_rule(node: Node, step: Step, input: Any) -> Need:
    """A call that may have happened is past approving."""
    approval = node.policy(Approval)
    if approval is None or step.started is not None:
        return False
    return approval.rule if isinstance(approval.rule, Need) else await approval.rule(step, input)


async def _decision(node: Node, step: Step, input: Any, need: Need, key: Any) -> _Edit | None:
    """None if the call is approved as it is. An edit that the node refuses is asked for again."""
    arguments, parameters = canonical(input), _editable(node)
    if parameters and not isinstance(arguments, dict):
        arguments = dict.fromkeys(parameters["properties"], arguments)
    schema = with_edit(parameters) if parameters else {"type": "boolean"}
    title = question = _title(node, arguments)
    payload = {"tool": node.name, "arguments": arguments}
    if caution := step.memo.get("caution"):
        title = question = f"{caution.text} {title}"
        payload |= caution.payload
    for refused in itertools.count():
        asking = Asking(step, "approval", title, schema, payload, [key, refused] if refused else key)
        if was_asked(step) and not isinstance(need, Assign) and not history(step, "approval", asking.key):
            # The journal says that it needs approval, but only the rule says whom a further request is for.
            need = await _by_rule(node, step, input)
        try:
            answer = await asking.answer_in_time(need if isinstance(need, Assign) else None)
        except Expired:
            raise Expired(f"Nobody approved this call to {node.name} in time, so it was not made.") from None
        if answer.value is True:
            break
        if answer.value is False:
            reason = f" Their reason: {answer.reason}" if answer.reason else ""
            raise Rejected(f"A person rejected this call to {node.name}, so it was not made.{reason}")
        try:
            edited = node.parse(answer.value["edit"], None)
        except ValueError as error:
            problem = explain(error) if isinstance(error, ValidationError) else str(error)
            title = asked_again(question, problem)
        else:
            asked = [data.get("assignee") for data in history(step, "approval", asking.key)]
            return _Edit(answer.value["edit"], edited, asked)
    return None


def _title(node: Node, arguments: Any) -> str:
    if (approval := node.policy(Approval)) and approval.title:
        return approval.title(arguments)
    pairs = arguments.items() if isinstance(arguments, dict) else None
    shown = dumps(arguments) if pairs is None else ", ".join(f"{k}={dumps(v)}" for k, v in pairs)
    return f"Approve {node.name}({clip(shown, 200)})?"


def _editable(node: Node) -> dict[str, Any] | None:
    try:
        parameters = node.parameters
    except (CallboardError, PydanticUserError):  # its arguments have no JSON form
        return None
    return parameters if node.kind != "transfer" and parameters.get("properties") else None
