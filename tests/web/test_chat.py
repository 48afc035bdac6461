import asyncio
import base64
import contextlib
import json
import re
import threading

from callboard import Agent, Context, node
from callboard.guardrails import block_pattern, redact
from callboard.journal.budget import Usage
from callboard.models import Message, Model, Reply
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports, eventually
from tests.models.server import ModelServer, delta, sse
from tests.web.served import desk, said


class Dictated(Model):
    """Streams what the test puts in `pieces`, until None."""

    name = "dictated"

    def __init__(self):
        self.pieces = asyncio.Queue()

    async def complete(self, prompt, on_text=None):
        text = ""
        while (piece := await self.pieces.get()) is not None:
            text += piece
            if on_text:
                on_text(piece)
        return Reply(Message("assistant", text), Usage())


async def first(events, kind):
    async for event in events:
        if event["kind"] == kind:
            return event
    raise AssertionError(f"no {kind} came")


async def test_a_conversation_with_a_specialists_question(api_for):
    api = await api_for(desk())
    asked = await api.say("order")
    assert (asked["status"], asked["output"]) == ("waiting", "Number?")
    again = await api.post("runs", input="四十二", session=asked["session"])
    assert again["id"] == asked["id"]
    rest = await api.to_rest(asked["id"], after=asked["seq"])
    assert said(rest) == [("user", "四十二"), ("desk", "Result: 四十二")]
    await api.say("bye", session=asked["session"])

    last, earlier = (await api.get("history", session=asked["session"]))["items"]
    assert said(earlier["events"]) == [("user", "order"), ("orders", "Number?"), *said(rest)]
    steps = [(e["name"], e["type"], e["status"]) for e in earlier["events"] if e["kind"] == "step"]
    assert steps == [("orders", "agent", "started"), ("orders", "agent", "finished")]
    assert said(last["events"]) == [("user", "bye"), ("desk", "You said bye")]


async def test_a_reconnect_in_the_middle_of_a_reply_loses_nothing(api_for):
    model = Dictated()
    api = await api_for(Agent("poet", model=model))
    run = await api.post("runs", input="go")
    model.pieces.put_nowait("床前")
    async with contextlib.aclosing(api.events(run["id"])) as events:
        seen = await first(events, "text")
    assert (seen["text"], seen["agent"], seen["reset"]) == ("床前", "poet", True)

    model.pieces.put_nowait("明月")
    await eventually(model.pieces.empty)
    async with contextlib.aclosing(api.events(run["id"], {"last-event-id": seen["last_id"]})) as events:
        again = await anext(events)
        assert (again["text"], again["reset"]) == ("床前明月", True)
        model.pieces.put_nowait("光\u2028\n\n")
        assert {"text": "光\u2028\n\n", "reset": False}.items() <= (await anext(events)).items()
        model.pieces.put_nowait(None)
        message, result = [event async for event in events]
    assert (message["path"], message["text"]) == (seen["path"], "床前明月光\u2028\n\n")
    assert result["run"]["status"] == "done"


async def test_a_reconnect_at_any_event_gives_exactly_the_rest(api_for):
    api = await api_for(desk(approval=False))
    run = await api.say("refund")
    events = await api.to_rest(run["id"])
    assert [event["kind"] for event in events] == ["message", "step", "step", "message", "result"]
    for index, event in enumerate(events[:-1]):
        assert await api.to_rest(run["id"], after=event["last_id"]) == events[index + 1 :]


async def test_stopping_keeps_what_was_said(api_for):
    model = Dictated()
    api = await api_for(Agent("poet", model=model))
    run = await api.post("runs", input="go")
    model.pieces.put_nowait("Half")
    async with contextlib.aclosing(api.events(run["id"])) as events:
        await first(events, "text")
        assert (await api.post(f"runs/{run['id']}/cancel"))["status"] == "cancelled"
        assert said([event async for event in events]) == [("poet", "Half")]


async def test_a_stream_follows_a_run_that_another_runner_advances(api_for, runner_for):
    api = await api_for(desk(), serve=False)
    other = runner_for(desk())
    waiting = await other.run("refund")
    async with contextlib.aclosing(api.events(waiting.run_id, follow=True)) as events:
        assert (await first(events, "result"))["run"]["requests"][0]["kind"] == "approval"
        await other.answer(waiting.requests[0].id, True)
        rest = [event async for event in events]
    assert said(rest) == [("desk", "Result: 已退款 9")]
    assert rest[-1]["run"]["status"] == "done"


async def test_what_an_output_guardrail_withholds_is_in_no_stream(api_for, runner_for):
    def lookup() -> str:
        return "call 13812345678"

    def root(guardrail):
        model = ScriptedModel(calls_then_reports(call("lookup")))
        return Agent("desk", model=model, tools=[lookup], guardrails=[guardrail])

    api = await api_for(root(redact(on="output")))
    live = await api.to_rest((await api.post("runs", input="hi"))["id"])
    elsewhere = await api.to_rest((await runner_for(root(redact(on="output"))).run("hi")).run_id)
    blocked = await api.to_rest((await runner_for(root(block_pattern("138", on="output"))).run("hi")).run_id)
    assert said(live) == said(elsewhere) and said(live)[-1][1].startswith("call ")
    assert blocked[-1]["run"]["status"] == "stopped"
    assert "13812345678" not in json.dumps([live, elsewhere, blocked])


async def test_any_root_reads_as_a_chat(api_for):
    @node
    async def form(ctx: Context, topic: str) -> dict:
        return {topic: await ctx.ask("Which?", for_user=True)}

    api = await api_for(form)
    assert (await api.get("me"))["app"]["input_schema"] is None
    run = await api.say("colour")
    await api.say("red", session=run["session"])
    events = await api.to_rest(run["id"])
    assert said(events) == [
        ("user", "colour"),
        ("form", "Which?"),
        ("user", "red"),
        ("form", '{"colour":"red"}'),
    ]
    assert events[-2]["value"] == {"colour": "red"}


async def test_a_repeated_key_starts_one_run_for_each_caller(api_for):
    api = await api_for(desk(), tokens=True)

    async def start(name):
        reply = await api.as_(name).send("POST", "runs", {"idempotency-key": "k"}, json={"input": "hi"})
        return reply.json()["id"]

    ids = await asyncio.gather(*map(start, ["ann", "ann", "ann", "bob"]))
    assert ids[0] == ids[1] == ids[2] != ids[3]
    assert len((await api.as_("root").get("runs"))["items"]) == 2


async def test_lists_are_paged_and_filtered(api_for):
    api = await api_for(desk())
    for text, session in [("1", "a"), ("2", "b/中"), ("refund", "c"), ("4", "a"), ("refund", "d")]:
        await api.runner.run(text, session=session, user=f"user {session}")

    async def pages(route, field, **params):
        found = await api.get(route, limit=2, **params)
        more = await pages(route, field, **params | {"cursor": found["next"]}) if found["next"] else []
        return [item[field] for item in found["items"]] + more

    assert await pages("runs", "input") == ["refund", "4", "refund", "2", "1"]
    assert await pages("runs", "session", status="waiting") == ["d", "c"]
    assert (
        await pages("runs", "input", user="user a") == await pages("runs", "input", session="a") == ["4", "1"]
    )
    assert await pages("sessions", "id") == ["d", "a", "c", "b/中"]
    assert await pages("inbox", "kind") == ["approval"] * 2


async def test_artifacts_go_in_and_come_out_but_never_as_html(api_for):
    api = await api_for(desk())
    png = b"\x89PNG\r\n"
    files = {"a.png": png, "b.svg": b"<svg onload='alert(1)'/>"}
    sent = await api.say(
        "see", files=[{"name": n, "content": base64.b64encode(c).decode()} for n, c in files.items()]
    )
    found = {}
    for run in (sent, await api.say("report")):
        for artifact in (await api.get(f"runs/{run['id']}/artifacts"))["items"]:
            reply = await api.send("GET", f"runs/{run['id']}/artifacts/{artifact['id']}")
            assert reply.headers["content-disposition"].startswith("attachment")
            assert reply.headers["x-content-type-options"] == "nosniff"
            assert "sandbox" in reply.headers["content-security-policy"]
            found[artifact["name"]] = (reply.headers["content-type"], reply.content)
    assert found == {
        "a.png": ("image/png", png),
        "b.svg": ("application/octet-stream", files["b.svg"]),
        "报告.html": ("application/octet-stream", b"<script>alert(1)</script>"),
    }
    bad = await api.send("POST", "runs", json={"input": "x", "files": [{"name": "a", "content": "好"}]})
    assert (bad.status_code, bad.json()["error"]) == (400, "The content of a is not base64.")


async def test_200_conversations_at_once_lose_and_mix_nothing(api_for):
    reading, all_are_reading = set(), threading.Event()

    def reply_to(texts):
        return f"回答 {' + '.join(texts)} END"

    def respond(body):
        # No reply ends until all 200 clients have read a part of theirs.
        reply = reply_to(message["content"] for message in body["messages"] if message["role"] == "user")
        pieces = [delta(content=word) for word in re.findall(r"\S+\s*", reply)]
        return sse(*pieces[:-1], lambda: all_are_reading.wait(80), pieces[-1], delta("stop"), "[DONE]")

    async def converse(number):
        session, texts = {}, []
        for turn in range(2):
            texts.append(f"customer {number} turn {turn}")
            run = await api.post("runs", input=texts[-1], **session)
            session, events, draft = {"session": run["session"]}, [], ""
            async for event in api.events(run["id"]):
                events.append(event)
                draft += event["text"] if event["kind"] == "text" else ""
                if f"{draft}END" == reply_to(texts):
                    reading.add(number)
                if len(reading) == 200:
                    all_are_reading.set()
            assert said(events) == [("user", texts[-1]), ("desk", reply_to(texts))]
            assert reply_to(texts).startswith(draft) and all_are_reading.is_set()
            assert (events[-1]["run"]["id"], events[-1]["run"]["status"]) == (run["id"], "done")

    with ModelServer(respond) as server:
        api = await api_for(Agent("desk", model=server.model(concurrency=200)))
        await asyncio.gather(*map(converse, range(200)))
        assert len(server.requests) == 400
