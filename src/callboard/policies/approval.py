"""Holding a call until a person has approved, edited or rejected it."""

import dataclasses
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from callboard.base.errors import Blocked, CallboardError, Rejected
from callboard.base.values import canonical, clip, dumps, explain
from callboard.core.node import Layer, Next, Node
from callboard.core.requests import Asking, Assign, Expired, asked_again, history, terms_of, with_edit
from callboard.core.step import Step
from callboard.journal.entries import Data, Terms
from callboard.journal.records import Answer
from callboard.policies.arguments import (
    as_shown,
    complete,
    computed,
    edited,
    parameters_of,
    with_edit_applied,
    with_generated,
)
from callboard.policies.rules import Block, allowed_as_shown, predicate_of, vet_again

Need = bool | Assign  # whether a call needs approval, and whose
ApprovalOption = Need | Callable[..., Any]


@dataclass(frozen=True)
class Approval:
    rule: Need | Callable[[Step, Any], Awaitable[Need]]
    title: Callable[[Any], str] | None = None  # of the arguments


@dataclass(frozen=True)
class Caution:
    """What an earlier layer, as `step.memo["caution"]`, wants an approver to be shown."""

    text: str
    payload: dict[str, Any]
    key: Any = None  # with one, the call is put to a person whatever its rule says, and again if this changes


def clock_time(seconds: float) -> str:
    """For a caution."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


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
    predicate = predicate_of(option, names, arguments_of, f"The approval rule of {owner}")

    async def need(step: Step, input: Any) -> Need:
        verdict = await predicate(step, input)
        if isinstance(verdict, Block):
            step.memo["reason"] = verdict.reason
            raise Blocked(f"This call to {owner} was not made. {verdict.reason}".strip())
        if isinstance(verdict, list | tuple) and any(isinstance(one, Assign) for one in verdict):
            raise Blocked(
                f"This call to {owner} was not made, because its approval rule gave a list. "
                'For several approvers, give Assign(["a", "b"], need=2).'
            )
        return verdict if isinstance(verdict, Assign) else bool(verdict)

    return {Approval: Approval(need)}


class AwaitApproval(Layer):
    def covers(self, node: Node, step: Step) -> bool:
        return Approval in node.policies or "caution" in step.memo or (bool(step.entries) and was_asked(step))

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        if step.started is not None:  # a call that may have happened is past approving
            return await next(node, step, await _as_approved(node, step, input))
        if need := was_asked(step) or await _by_rule(node, step, input) or _binding(step) is not None:
            await step.inherited.cleared()
            input = await _Rounds(node, step, input, need).approved()
        return await next(node, step, input)


async def _as_approved(node: Node, step: Step, input: Any) -> Any:
    opened = (e.data for e in step.entries if e.kind == "request" and e.data["kind"] == "approval")
    asked = {data["id"]: data for data in opened if data.get("fingerprint") == step.fingerprint}
    answers = (e.data for e in step.entries if e.kind == "answer")
    rounds = [(asked[data["id"]], data["value"]) for data in answers if data["id"] in asked]
    if not rounds:
        return input
    shown, answer = rounds[-1][0]["payload"]["arguments"], rounds[-1][1]
    if not any(isinstance(value, dict) for _, value in rounds):
        return as_shown(node, input, shown)
    wanted = edited(shown, answer["edit"], node.parameters) if isinstance(answer, dict) else shown
    step.marks["edited"] = wanted
    input, _ = with_edit_applied(node, input, complete(node, input), wanted)
    return await vet_again(node, step, as_shown(node, input, wanted))


def _binding(step: Step) -> Any:
    return step.memo["caution"].key if "caution" in step.memo else None


def was_asked(step: Step, kind: str = "approval") -> bool:
    """Whether a request of this kind has been opened about a call."""
    return step.kind != "ask" and any(e.kind == "request" and e.data["kind"] == kind for e in step.entries)


async def will_wait(node: Node, step: Step, input: Any) -> bool:
    """Whether the call needs approval. Once a person has been asked, a change of code cannot undo that."""
    return was_asked(step) or bool(await _by_rule(node, step, input))


async def _by_rule(node: Node, step: Step, input: Any) -> Need:
    """A call that may have happened is past approving."""
    approval = node.policy(Approval)
    if approval is None or step.started is not None:
        return False
    return approval.rule if isinstance(approval.rule, Need) else await approval.rule(step, input)


class _Rounds:
    """The requests about one call. Another follows when it is no longer what the last person decided on."""

    def __init__(self, node: Node, step: Step, input: Any, need: Need) -> None:
        self._node, self._step, self._input, self._need = node, step, input, need
        self._key: Any = step.fingerprint
        self._edits: list[dict[str, Any]] = []
        self._remark = ""

    async def approved(self) -> Any:
        """The input that a person has approved, which may be their own. Otherwise it parks or raises."""
        while await self._needs_another_round():
            pass
        return self._input

    async def _needs_another_round(self) -> bool:
        node, step, binding = self._node, self._step, _binding(self._step)
        before = self._input
        asked, answer, is_as_written = await self._decision()
        opened, shown = asked[0], asked[0]["payload"]["arguments"]
        if answer.value is True:
            if "arguments" not in opened:  # format 1 showed only some of them, and those stand
                self._input = await vet_again(node, step, as_shown(node, self._input, shown))
                return False
            self._input = await allowed_as_shown(node, step, self._input, shown)
            self._key, self._remark = ["changed", self._key], "This has changed since it was approved."
            answered_at = next(entry.seq for entry in reversed(step.entries) if entry.kind == "answer")
            is_forks_edit = step.execution.run.facts.get("forked_at", 0) >= answered_at
            caution = step.memo["caution"].text if "caution" in step.memo and not is_forks_edit else ""
            is_same = complete(node, self._input) == shown
            is_same = is_same and all(text in opened["title"] for text in (self._title(shown), caution))
            return self._has_begun() or not is_same
        step.marks["edited"] = wanted = edited(shown, answer.value["edit"], node.parameters)
        changes = {name: value for name, value in wanted.items() if name not in shown or shown[name] != value}
        self._edits.append({"by": answer.by, "at": answer.at, "reason": answer.reason, "changes": changes})
        step.memo["edits"] = len(self._edits)
        if "arguments" in opened:  # what the edit leaves alone must still be what was shown
            now = complete(node, with_generated(node, before, shown))
            is_as_written &= all(shown.get(name) == now[name] for name in now.keys() - changes.keys())
        self._input = await vet_again(node, step, self._input)  # a person may not do what the rules forbid
        self._key = ["edited", self._key]
        self._remark = "" if is_as_written else "Validation changed the edit."
        if self._has_begun():
            return True
        # Nor may an edit take a call past the person whom the rule names for such a call.
        need = await _by_rule(node, step, self._input)
        is_covered = not isinstance(need, Assign) or _is_covered(terms_of(need), asked)
        return not (is_as_written and is_covered and _binding(step) in (None, binding))

    def _title(self, shown: Any) -> str:
        pairs = shown.items() if isinstance(shown, dict) else None
        listed = dumps(shown) if pairs is None else ", ".join(f"{k}={dumps(v)}" for k, v in pairs)
        title = f"Approve {self._node.name}({clip(listed, 200)})?"
        if (approval := self._node.policy(Approval)) and approval.title:
            title = approval.title(shown)
        worked_out = ", ".join(f"{name}={dumps(value)}" for name, value in computed(self._input))
        return title + (worked_out and f" It comes to {worked_out}.")

    def _round_key(self) -> Any:
        return self._key if (binding := _binding(self._step)) is None else [self._key, binding]

    def _has_begun(self) -> bool:
        return bool(history(self._step, "approval", self._round_key()))

    async def _decision(self) -> tuple[list[Data], Answer, bool]:
        """What was asked, its approval or edit, and whether that edit passed validation as it was written."""
        node, step, problem = self._node, self._step, None
        for refused in itertools.count():
            key = [self._round_key(), refused] if refused else self._round_key()
            asked, need = history(step, "approval", key), self._need
            if was_asked(step) and not asked:
                # The journal says that it needs approval, but only the rule says whose.
                need = await _by_rule(node, step, self._input)
            asking = self._asking(key, problem)
            if asked:  # a reminder must not put other words under the same id
                asking = dataclasses.replace(asking, title=asked[0]["title"], payload=asked[0]["payload"])
            try:
                answer = await asking.answer_in_time(need if isinstance(need, Assign) else None)
            except Expired:
                raise Expired(
                    f"Nobody approved this call to {node.name} in time, so it was not made."
                ) from None
            if answer.value is False:
                reason = f" Their reason: {answer.reason}" if answer.reason else ""
                raise Rejected(f"A person rejected this call to {node.name}, so it was not made.{reason}")
            is_as_written = True
            try:
                if answer.value is not True:
                    shown, edit = asking.payload["arguments"], answer.value["edit"]
                    self._input, is_as_written = with_edit_applied(node, self._input, shown, edit)
                break
            except ValueError as error:
                problem = explain(error)
        return history(step, "approval", key), answer, is_as_written

    def _asking(self, key: Any, problem: str | None) -> Asking:
        node, caution = self._node, self._step.memo.get("caution")
        shown, parameters = complete(node, self._input), parameters_of(node)
        payload = {"tool": node.name, "arguments": shown, **(caution.payload if caution else {})}
        editors = ", ".join(dict.fromkeys(edit["by"] or "an approver" for edit in self._edits))
        if self._edits:
            payload["edits"] = list(self._edits)
        parts = (caution and caution.text, editors and f"Edited by {editors}.", self._remark)
        title = " ".join(filter(None, [*parts, self._title(shown)]))
        schema = with_edit(parameters) if parameters else {"type": "boolean"}
        title = title if problem is None else asked_again(title, problem)
        return Asking(self._step, "approval", title, schema, payload, key, arguments=canonical(self._input))


def _is_covered(wanted: Terms, asked: list[Data]) -> bool:
    """Whether whoever answered these requests could also have approved alone on these terms."""
    had = asked[0].get("terms", wanted | {"assignees": []}).get("assignees")
    names = wanted.get("assignees", [wanted["assignee"]])
    is_among = set(had) <= set(names) if had else any(data.get("assignee") in names for data in asked)
    return wanted.get("need", 1) == 1 and (names == [None] or is_among)
