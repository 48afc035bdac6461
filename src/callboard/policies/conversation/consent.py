"""`confirm=`: holding a call until the session's own user has said yes to code's words for it."""

import itertools
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from callboard.base.errors import Parked, Rejected
from callboard.base.text import has_chinese
from callboard.base.values import as_text, canonical, clip, dumps, picture
from callboard.core.node import Layer, Next, Node
from callboard.core.requests import Asking, history
from callboard.core.state import RESERVED
from callboard.core.step import Step
from callboard.journal.effects import is_under
from callboard.journal.entries import Entry, Note
from callboard.journal.records import Answer, Request, Run
from callboard.journal.store import Store
from callboard.policies.approval import clock_time, will_wait
from callboard.policies.arguments import as_shown, complete
from callboard.policies.conversation import talk
from callboard.policies.conversation.assent import is_no, is_yes
from callboard.policies.conversation.hand_over import wait_for_hand_back
from callboard.policies.guardrails import screen_sent
from callboard.policies.rules import Vetting, allowed_as_shown

KIND = "confirmation"
OVERTAKEN = "After the question, the user was told: "  # begins the reason of an answer that cannot consent
# In the session's state while a question is open: its id, and the output of the latest run to end since.
_SINCE_ASKED = RESERVED + "since_asked"


@dataclass(frozen=True)
class Confirm:
    question: Callable[[Step, Any], Awaitable[str]]  # of a step and its input. It may raise `Blocked`
    label: str  # for whoever reads the policy


class Unconfirmed(Rejected):
    """The user did not say yes."""


def was_put_to_user(step: Step) -> bool:
    return any(entry.kind == "request" and entry.data["kind"] == KIND for entry in step.entries)


class AwaitConsent(Vetting):
    """A call that an approver edits is put to the user again, in a series of questions of its own."""

    def covers(self, node: Node, step: Step) -> bool:
        return Confirm in node.policies or (bool(step.entries) and was_put_to_user(step))

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        step.memo["edits"], step.memo["consent"] = 0, None
        if step.started is None:
            return await next(node, step, await self.vet(node, step, input))
        asked = (history(step, KIND, [step.fingerprint, 0, number]) for number in itertools.count())
        for events in list(itertools.takewhile(bool, asked))[-1:]:
            input = as_shown(node, input, events[0]["payload"]["arguments"])
        return await next(node, step, input)

    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        if step.started is not None:
            return input
        input = await _Questions(node, step, input).consented()
        caution = step.memo.get("caution")
        if caution and "repeat" in caution.payload and not await will_wait(node, step, input):
            del step.memo["caution"]  # the user has agreed to the repeat, so staff need not
        return input


class _Questions:
    def __init__(self, node: Node, step: Step, input: Any) -> None:
        self._node, self._step, self._input, self._edits = node, step, input, step.memo.get("edits", 0)

    async def consented(self) -> Any:
        """The input that the user has agreed to. Otherwise it parks or raises."""
        node, step = self._node, self._step
        for number in itertools.count():
            if not self._asked(number):
                if (now := await self._now(number)) == step.memo.get("consent"):
                    break  # an edit has changed nothing that the user saw
                await self._put(number, *now)
            first = self._asked(number)[0]
            shown = first["title"], first["payload"]["arguments"]
            self._input = await allowed_as_shown(node, step, self._input, shown[1])
            answer = self._asking(number, *shown).answer()
            if not await self._is_consent(number, answer, shown[0]) or self._asked(number + 1):
                continue
            if self._asked(0, self._edits + 1) or await self._now(number + 1) == shown:
                step.memo["consent"] = shown
                break
        return self._input

    def _asked(self, number: int, edits: int | None = None) -> list[Any]:
        return history(self._step, KIND, [self._step.fingerprint, edits or self._edits, number])

    def _asking(self, number: int, title: str, arguments: Any) -> Asking:
        step, payload = self._step, {"tool": self._node.name, "arguments": arguments}
        key = [step.fingerprint, self._edits, number]
        return Asking(step, KIND, title, {"type": "string"}, payload, key, True, canonical(self._input))

    async def _now(self, number: int) -> tuple[str, Any]:
        """The question and the arguments, as they would be shown now."""
        node, step = self._node, self._step
        if confirm := node.policy(Confirm):
            text = await confirm.question(step, self._input)
            if (caution := step.memo.get("caution")) and "repeat" in caution.payload:
                text = _as_repeat(text, caution.payload["repeat"])
            text = await talk.screened(step, text)
        else:  # the code has lost its question, but the user has been asked
            text = next(e.data["title"] for e in reversed(step.entries) if e.data.get("kind") == KIND)
        return text, complete(node, self._input)

    async def _put(self, number: int, title: str, arguments: Any) -> None:
        """A session shows one question at a time."""
        step, execution, run = self._step, self._step.execution, self._step.execution.run
        await wait_for_hand_back(step)
        await execution.journal.committed()
        questions = [r for r in await execution.store.inbox(app=run.app, session=run.session) if r.for_user]
        # Branches that ask at the same moment have yet to commit, so the execution knows more than the store.
        own = await _still_wanted(execution.store, [r for r in questions if r.run_id == run.id])
        own += execution.memo.setdefault(KIND, [])
        if ahead := [request_id for request_id in own if request_id not in execution.arrived]:
            raise Parked(ahead[:1])
        if step.by_model and (other := next((r for r in questions if r.run_id != run.id), None)):
            step.marks["earlier"] = ""
            raise Unconfirmed(
                f"This call was not made. The user has yet to answer another question: {other.title}"
            )
        asking = self._asking(number, title, arguments)
        execution.memo[KIND].append(asking.id)
        data: Note = {"role": "assistant", "output": title, "asks": asking.id}
        if run.parent is None:
            execution.write_state({_SINCE_ASKED: dumps([asking.id, None])})
        message = talk.note(step, f"question:{asking.id}", data)
        asking.open("request", None)
        await talk.show(message)

    async def _is_consent(self, number: int, answer: Answer, title: str) -> bool:
        """False if the question is to be put again. A model hears of anything but a yes, and code of a no."""
        step, unmade = self._step, f"this call to {self._node.name}, so it was not made."
        request_id = self._asked(number)[0]["id"]
        if _since_asked(step.execution.state)[0] == request_id:
            step.execution.write_state({_SINCE_ASKED: None})
        if answer.expired:
            raise Unconfirmed(f"A colleague took the conversation over before the user confirmed {unmade}")
        reply = await screen_sent(step.inherited.guardrails, step, answer.value)
        told = answer.reason if (answer.reason or "").startswith(OVERTAKEN) else None
        text = reply if isinstance(reply, str) and not told else ""
        agrees = is_yes(text, title)
        talk.note(step, f"heard:{request_id}", talk.heard(reply) | {"aside": agrees})
        step.marks["user_spoke"] = True
        if agrees:  # a yes that a fork has inherited was for the original's call
            seq = next(e.seq for e in step.entries if e.kind == "answer" and e.data["id"] == request_id)
            return seq > step.execution.run.facts.get("forked_at", 0)
        if step.by_model:
            step.marks["interrupted"] = True
            advice = f"Deal with their reply. {told or ''}".strip()
            raise Unconfirmed(f"The user did not confirm {unmade} {advice}")
        if is_no(text, title):
            raise Unconfirmed(f"The user declined {unmade}")
        return False


def _as_repeat(question: str, earlier: dict[str, Any]) -> str:
    when, result = clock_time(earlier["time"]), earlier["result"]
    shown = "" if result is None else f" ({clip(as_text(result), 200)})"
    is_done, is_chinese = earlier["status"] == "done", has_chinese(question)
    if earlier["status"] == "waiting" and is_chinese:
        return f"这项操作也在别处等待确认，尚未执行；两处都确认就会做两次。{question}"
    if earlier["status"] == "waiting":
        return f"This also waits for a decision elsewhere. Agreeing to both would do it twice. {question}"
    if is_chinese:
        fate = f"完成{shown}" if is_done else "尝试过，可能已经生效"
        return f"这项操作已于 {when} {fate}，确认后会再做一次。{question}"
    fate = f"done at {when}{shown}" if is_done else f"tried at {when}, and may have taken effect"
    return f"This was already {fate}. Doing it again would be a repeat. {question}"


async def _still_wanted(store: Store, questions: list[Request]) -> list[str]:
    """The ids of one run's questions, but for those inside a step that has been given up."""
    wanted: dict[str, str] = {}
    for entry in await store.entries(questions[0].run_id) if questions else ():
        if entry.kind == "request":
            wanted[entry.data["id"]] = entry.path
        elif entry.kind in ("finished", "failed"):
            wanted = {key: path for key, path in wanted.items() if not is_under(path, entry.path)}
    return [question.id for question in questions if question.id in wanted]


class Overtaking(Layer):
    """A run's output is said to the user too, and is no part of the conversation."""

    def covers(self, node: Node, step: Step) -> bool:
        return _SINCE_ASKED in step.execution.state and step.is_root and step.execution.run.parent is None

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        output = await next(node, step, input)
        request_id, _ = _since_asked(step.execution.state)
        if request_id and (said := picture(output)):
            step.execution.write_state({_SINCE_ASKED: dumps([request_id, clip(as_text(said), 500)])})
        return output


def _since_asked(state: Mapping[str, str]) -> list[str | None]:
    return json.loads(state.get(_SINCE_ASKED, "[null, null]"))  # type: ignore[no-any-return]


async def said_after(store: Store, run: Run, question: Request) -> str | None:
    """What the user was last told, if it came after this question."""
    conversation = await store.conversation(run.app, run.session, run.history or 0)
    put = next((entry for entry in conversation if entry.data.get("asks") == question.id), None)
    if put is None:  # a child run's entries are no part of the conversation
        later = [entry for entry in conversation if entry.at > question.created_at]
    else:
        later = conversation[conversation.index(put) + 1 :]
    if texts := list(filter(None, map(_as_said, later))):
        return clip(texts[-1], 500)
    request_id, output = _since_asked(await store.state(run.app, run.session))
    return output if request_id == question.id else None


def _as_said(entry: Entry) -> str:
    data = entry.data
    is_hidden = entry.kind != "note" and ("withheld" in data or data.get("inner"))
    if data.get("role") != "assistant" or is_hidden:
        return ""
    said = data.get("output", "")
    return str(said.get("text", "") if isinstance(said, dict) else said).strip()
