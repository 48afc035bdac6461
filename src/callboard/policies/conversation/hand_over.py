"""Handing a conversation to a person. Until they hand it back, no model runs in its session."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from callboard.base.errors import Blocked, CallboardError, Parked, Stopped
from callboard.base.threads import Callback
from callboard.base.values import as_text, dumps
from callboard.core.context import Context
from callboard.core.node import Layer, Next, Node
from callboard.core.requests import Asking, Assign, Expired, history, terms_of
from callboard.core.state import RESERVED
from callboard.core.step import Step
from callboard.journal.entries import Note, Terms
from callboard.journal.records import Answer, Run
from callboard.journal.store import Store
from callboard.journal.views import user_messages
from callboard.policies.conversation import talk
from callboard.policies.guardrails import screen_sent

KIND = "hand_over"
HANDED_OVER = RESERVED + "handed_over"  # in the session's state: the id of the request


class HandOver(Node):
    """Each side's messages reach the run as mail. Models see them once the conversation is handed back."""

    name = "hand_over"
    description = "Pass the conversation to a human colleague, when the user asks for one or you cannot help."
    kind = "ask"
    output_type = str

    def __init__(self, assign: Assign, say: str | Callable[..., str] | None) -> None:
        if "assignees" in terms_of(assign):
            raise CallboardError("A conversation is handed to one person or role, not to a list.")
        self.assign = assign
        self._say = Callback(say, (), "ctx", "The say of hand_over") if callable(say) else say

    @property
    def parameters(self) -> dict[str, Any]:
        summary = {"type": "string", "description": "What the colleague needs to know."}
        return {"type": "object", "properties": {"summary": summary}}

    def parse(self, arguments: dict[str, Any], context: Any) -> str:
        return as_text(arguments.get("summary") or "")

    def bind(self, args: tuple[Any, ...], kwargs: Any) -> str:
        return self.parse({"summary": args[0]} if args else kwargs, None)

    def identity(self, input: str) -> None:
        return None

    async def execute(self, step: Step, input: str) -> str:
        title = f"A customer needs a person. {input}".strip()
        asking = Asking(step, KIND, title, {"type": "string"}, {"summary": input or None})
        if not history(step, KIND, None):
            await self._open(step, asking)
        staff = await _record(step, asking)
        terms = history(step, KIND, None)[-1]["terms"]
        if staff and terms["period"] is not None:  # the deadline was for their first message
            endless = Terms(assignee=terms["assignee"], period=None, then="reject")
            asking.open("request", endless, quiet=True)
        try:
            answer = await asking.answer_in_time(self.assign)
        except Parked as parked:
            waits = [parked, Parked([f"{asking.id}:{step.memo['recorded'] + 1}"])]
            raise Parked.together(waits) from None
        except Expired:
            answer = Answer("", step.execution.now(), expired="reject")
        await _record(step, asking)
        await self._end(step, asking.id)
        if answer.expired:
            nobody = "Nobody came before the deadline, so you have the conversation again."
            return f"{nobody} {answer.value}".strip()
        note = f" Their note for you: {answer.value}" if answer.value else ""
        return f"{answer.by or 'A colleague'} has handed the conversation back to you.{note}"

    async def _open(self, step: Step, asking: Asking) -> None:
        execution, run = step.execution, step.execution.run
        if step.by_model and run.facts.get("handed_back") == len(user_messages(execution.conversation)):
            raise Blocked("A hand-over has just ended, and the user has said nothing since. Tell them so.")
        text = await self._say({}, ctx=Context(step)) if callable(self._say) else self._say
        text = text and await talk.screened(step, text)
        await wait_for_hand_back(step)
        execution.write_state({HANDED_OVER: dumps(asking.id)})
        if text:
            talk.keep_for_result(step, text)
        message = text and talk.note(step, "say", {"role": "assistant", "output": text})
        asking.open("request", terms_of(self.assign))
        await execution.journal.committed()
        await talk.show(message or None)
        for request in await execution.store.inbox(app=run.app, session=run.session):
            if request.kind == "confirmation":
                await execution.store.answer(request.id, Answer(None, execution.now(), expired="reject"))
        await execution.check_inbox()

    async def _end(self, step: Step, request_id: str) -> None:
        execution = step.execution
        if execution.state.get(HANDED_OVER) == dumps(request_id):
            execution.write_state({HANDED_OVER: None})
        await _share(step)
        step.marks["user_spoke"] = True
        execution.run.learn(handed_back=len(user_messages(execution.conversation)))
        await release_held(execution.store, execution.run, execution.now())


async def _share(step: Step) -> None:
    """Add the recorded messages to the conversation, where models will see them."""
    for number in range(1, step.memo["recorded"] + 1):
        if step.aside(f"heard:{number}", "message").entries:
            continue
        message = step.aside(f"said:{number}", "message")
        said = message.entries[0].data
        data: Note = {"role": "user", "output": said["output"], "inner": True}
        with contextlib.suppress(Stopped):  # staff have read what a guardrail blocks, but no model does
            if "by" in said:
                data |= {"role": "assistant", "output": f"({said['by']}, a colleague:) {said['output']}"}
            else:
                data["output"] = await screen_sent(step.inherited.guardrails, message, said["output"])
            talk.note(step, f"heard:{number}", data)


async def mail_for(store: Store, run_id: str, request_id: str) -> list[dict[str, Any]]:
    """What each side has written in a hand-over, oldest first."""
    return [body for body in await store.mail(run_id) if body.get("for") == request_id]


async def _record(step: Step, asking: Asking) -> bool:
    """Write down the messages that have come. Gives whether staff have written."""
    execution = step.execution
    mail = await mail_for(execution.store, execution.run.id, asking.id)
    step.memo["recorded"] = len(mail)
    for number, body in enumerate(mail, 1):
        data: Note = {"output": body["text"], "exchange": True}
        message = talk.note(step, f"said:{number}", data | {"by": body["by"]} if body["by"] else data)
        if message and body["by"]:
            talk.keep_for_result(step, body["text"])
            await talk.show(message)
        elif message:
            execution.run.learn(said=[])
    if not any(guardrail._is_node for guardrail in step.inherited.guardrails):  # which may ask a model
        await _share(step)  # now, in case the run is cancelled
    return any(body["by"] for body in mail)


class PassOn(Layer):
    """A message that was waiting its turn when a hand-over began goes to the person, as later ones do."""

    def covers(self, node: Node, step: Step) -> bool:
        execution = step.execution
        may_be_late = HANDED_OVER in execution.state or bool(execution.run.facts.get("passed_on"))
        return may_be_late and step.is_root and not step.entries and execution.run.parent is None

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        store, run = step.execution.store, step.execution.run
        [first] = await store.entries(run.id, "", limit=1)
        if not run.facts.get("passed_on") and isinstance(text := first.data["input"], str):
            request_id = json.loads(step.execution.state[HANDED_OVER])
            request, _ = await store.request(request_id) or (None, "")
            body = {"for": request_id, "text": text, "by": first.data.get("by")}
            key = dumps({"passed_on": run.id, "for": request_id})  # so that a crash does not send it twice
            if request and (await store.post(request.run_id, body, key) or await store.keyed(run.app, key)):
                run.learn(passed_on=request_id)
        if not run.facts.get("passed_on"):
            return await next(node, step, input)
        await wait_for_hand_back(step)
        _, status = await store.request(run.facts["passed_on"]) or (None, "withdrawn")
        if status == "withdrawn":  # it was cancelled, perhaps before anyone had read the message
            run.learn(passed_on="")
        elif node.output_type in (str, Any):  # any other root owes an output, and has to run
            return ""
        return await next(node, step, input)


async def wait_for_hand_back(step: Step) -> None:
    """Park, if a person has the session. Another run does so on a request that no inbox shows."""
    execution = step.execution
    if not (request_id := json.loads(execution.state.get(HANDED_OVER, "null"))):
        return
    await execution.journal.committed()
    request, status = await execution.store.request(request_id) or (None, "")
    if request is not None and request.run_id == execution.run.id and status == "open":
        raise Parked([request_id])
    if request is not None and status == "open":
        held = Step(step.scope, f"{step.name}~held", "check", [])
        title, payload = "A person has the conversation.", {"held_by": request_id}
        Asking(held, "event", title, {"not": {}}, payload, request_id).answer()


async def release_held(store: Store, run: Run, now: float) -> list[Run]:
    """Wake the session's other runs that waited for a hand-over, and give all of them that are due."""
    released = []
    for other in await store.runs(app=run.app, session=run.session, status="waiting", limit=1000):
        for request in await store.open_requests(other.id) if other.id != run.id else ():
            if request.kind == "event" and "held_by" in request.payload:
                held_by = await store.request(request.payload["held_by"])
                if held_by is None or held_by[1] != "open":
                    await store.answer(request.id, Answer(None, now))
                    other.due_at = 0.0
        released += [other] * (other.id != run.id and other.due_at == 0)
    return released
