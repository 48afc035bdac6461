import uuid

import pytest
from ag_ui.core import Event
from pydantic import TypeAdapter

from callboard import Context, node, tool
from tests.doors.shop import approve

EVENT = TypeAdapter(Event)


class Thread:
    def __init__(self, api, name="ann"):
        self.api, self.messages = api.as_(name), []

    async def post(self, **more):
        body = {"threadId": "线程", "runId": uuid.uuid4().hex, "messages": self.messages} | more
        return await self.api.http.post(f"{self.api.url}/ag-ui", json=body, headers=self.api.headers)

    async def run(self, text=None, **more):
        """The new messages and the last event, of a stream that is valid and in order."""
        self.messages += [{"id": uuid.uuid4().hex, "role": "user", "content": text}] * bool(text)
        reply = await self.post(**more)
        assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
        first, *events, last = [
            EVENT.validate_json(x[6:]) for x in reply.text.split("\n") if x[:6] == "data: "
        ]
        assert first.type == "RUN_STARTED" and last.type in ("RUN_FINISHED", "RUN_ERROR")
        known, writing = len(self.messages), None
        for event in events:
            assert not event.model_extra and writing == (None if "START" in event.type else event.message_id)
            writing = None if "END" in event.type else event.message_id
            if "START" in event.type:
                assert writing not in [message["id"] for message in self.messages]
                self.messages.append({"id": writing, "role": "assistant", "content": ""})
            self.messages[-1]["content"] += getattr(event, "delta", "")
        assert writing is None
        return [message["content"] for message in self.messages[known:]], last


def resume(interrupt, payload, status="resolved"):
    return [{"interruptId": getattr(interrupt, "id", interrupt), "status": status, "payload": payload}]


async def test_an_interrupt_is_answered_by_resume_and_an_approval_is_not(api, paid):
    thread = Thread(api)
    assert (await thread.run("hi"))[0] == ["Heard: hi"]
    said, end = await thread.run("refund B2")
    [interrupt] = end.outcome.interrupts
    assert said == [interrupt.message] == ["Refund order B2?"] and interrupt.reason == "confirmation"
    assert (await Thread(api, "bob").post(resume=resume(interrupt, True))).status_code == 404
    said, end = await thread.run(resume=resume(interrupt, True))
    assert "A person must decide" in said[0] and end.metadata["status"] == "waiting"
    assert (await thread.run(resume=resume(interrupt, True)))[0] == []
    assert (await thread.post(resume=resume(interrupt, "no"))).status_code == 409
    [approval] = await api.runner.inbox()
    assert (await thread.post(resume=resume(approval.id, True))).status_code == 403 and paid == []
    await approve(api)
    said, end = await thread.run()
    assert said == [end.result] == ["Result: 已退款 B2"] and paid == ["B2"]


@pytest.mark.parametrize("keeps_history", [True, False])
async def test_a_message_answers_no_question_that_the_client_lacks(api_for, paid, keeps_history):
    @tool(confirm="Pay {number}?")
    def pay(number: int) -> None:
        paid.append(number)

    @node
    async def flow(ctx: Context, text: str) -> str:
        if text == "go" and await ctx.ask("May they?"):
            await ctx.call(pay, 1)
            await ctx.call(pay, 2)
        return "Heard."

    thread = Thread(api := await api_for(flow, tokens=True))
    await thread.run("go")
    await approve(api, "They may.")
    thread.messages *= keeps_history
    said, end = await thread.run("ok")
    assert said == ["Pay 1?", "Heard.", "Pay 1?"] and paid == []
    edit = {"approved": True, "editedArgs": {"number": 0}}
    assert (await thread.post(resume=resume(end.outcome.interrupts[0], edit))).status_code == 400
    assert (await thread.run("yes"))[0] == ["Pay 2?"]
    del thread.messages[-2:]
    assert (await thread.run("yes"))[0][-1] == "Pay 2?" and paid == [1]


async def test_questions_refusals_and_failures(api, paid):
    thread = Thread(api)
    _, end = await thread.run("order")
    _, end = await thread.run(resume=resume(end.outcome.interrupts[0], 7))
    assert (await thread.run("8"))[0] == ["Result: 7 8"]
    for text, outcome in (("refund A1", "success"), ("order", "cancelled")):
        _, end = await thread.run(text)
        _, end = await thread.run(resume=resume(end.outcome.interrupts[0], True, "cancelled"))
        assert end.outcome.type == outcome and paid == []
    _, end = await thread.run("fail")
    assert end.type == "RUN_ERROR" and "INTERNAL" not in end.message
    assert (await thread.post(messages="hi")).status_code == 422
    assert (await Thread(api, "bob").post()).status_code == 400
    assert (await api.http.post(f"{api.url}/ag-ui", json={})).status_code == 401
