"""What today's providers and gateways demand, and how they depart from their protocols."""

import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

from callboard import Agent, CallboardError, Runner
from callboard.base.values import digest
from callboard.models import Message, ModelError, Prompt, QuotaError, RateLimitError, ToolSpec, load_model
from callboard.testing import ScriptedModel
from tests.models.server import STALL, Response, chat, delta, error, sse
from tests.models.wire import ADD, HI, REPLIES, anthropic

pytestmark = pytest.mark.usefixtures("waits")
every_protocol = pytest.mark.parametrize("prefix", REPLIES)
WITH_TOOL = Prompt("Rules.", HI.messages, (ADD,))


def binding_claude(knows_dropping=True):
    """It signs each thought with all that came before it."""

    def signature(body, count):
        earlier = [
            [b.get("text") for b in m["content"] if b["type"] == "text"] for m in body["messages"][:count]
        ]
        return digest(body["system"][0]["text"], earlier)

    def respond(body):
        drops = "block_binding" in body.get("thinking", {})
        if drops and (not knows_dropping or body["thinking"]["type"] != "adaptive"):
            return error(400, "thinking.block_binding: Extra inputs are not permitted")
        for at, message in enumerate(body["messages"]):
            if not drops and message["content"][0].get("signature") not in (None, signature(body, at)):
                return error(
                    400,
                    "The block is bound to a different conversation.",
                )
        thought = {"type": "thinking", "thinking": "", "signature": signature(body, len(body["messages"]))}
        return Response({"content": [thought, {"type": "text", "text": "Fine."}], "stop_reason": "end_turn"})

    return respond


async def statuses_with_edited_instructions(model):
    async with Runner(
        Agent("a", model=model, instruction=lambda ctx: ctx.user_messages[-1]), store="memory"
    ) as runner:
        return [(await runner.run(text, session="s")).status for text in ("One", "Two", "Three")]


async def test_stale_thinking_is_dropped_by_the_server_and_asked_for_only_once(server):
    server.script(binding_claude())
    model = server.model("anthropic:claude-sonnet-5-6", headers={"Anthropic-Beta": "mine"})
    assert await statuses_with_edited_instructions(model) == ["done"] * 3
    assert ["thinking" in body for body in server.bodies] == [False, False, True, True]
    assert server.requests[-1].headers["anthropic-beta"] == "mine,thinking-binding-controls-2026-08-01"


@pytest.mark.parametrize("thinking", [None, {"type": "enabled", "budget_tokens": 1024}])
async def test_where_the_server_cannot_drop_stale_thinking_it_is_left_out(server, thinking):
    server.script(binding_claude(knows_dropping=False))
    model = server.model("anthropic:claude-sonnet-5-6", extra_body=thinking and {"thinking": thinking})
    assert await statuses_with_edited_instructions(model) == ["done"] * 3
    assert "signature" not in str(server.bodies[-1]) and server.bodies[-1].get("thinking") == thinking


async def test_whoever_asks_for_the_error_gets_it(server):
    server.script(binding_claude())
    model = server.model("anthropic:claude-sonnet-5-6", stale_thinking="error")
    assert await statuses_with_edited_instructions(model) == ["done", "failed", "failed"]


@pytest.mark.parametrize("spec", ["deepseek:deepseek-flash", "openai-chat:behind-a-gateway"])
async def test_every_assistant_message_gets_reasoning_where_that_is_demanded(server, spec):
    refusal = error(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")
    server.script(lambda body: chat("Bye") if "reasoning_content" in body["messages"][1] else refusal)
    messages = (*HI.messages, Message("assistant", "From a template"), Message("user", "Thanks"))
    assert (await server.model(spec).complete(Prompt("", messages, (ADD,)))).message.text == "Bye"


@pytest.mark.parametrize(
    ("prefix", "message", "code", "kind"),
    [
        ("qwen", "You exceeded your current quota", "insufficient_quota", RateLimitError),
        ("vllm", "See https://models.test/error-code#token-limit", "insufficient_quota", RateLimitError),
        ("qwen", "Free allocated quota exceeded.", "insufficient_quota", QuotaError),
        ("glm", "", "1310", QuotaError),
        ("glm", "", "1302", RateLimitError),
        ("openai", "", "organization_usage_limit_exceeded", QuotaError),
        ("openai", "", "project_spend_limit_exceeded", QuotaError),
        ("openrouter", "Rate limit exceeded: free-models-per-day", 429, QuotaError),
    ],
)
async def test_a_throttle_is_waited_out_for_a_minute_and_a_spent_quota_is_not(
    server, waits, prefix, message, code, kind
):
    server.script(error(429, message, code=code))
    with pytest.raises(kind):
        await server.model(f"{prefix}:m").complete(HI)
    assert 60 < sum(waits) < 90 if kind is RateLimitError else not waits


async def test_a_throttled_model_with_a_fallback_does_not_wait_for_the_minute(server, waits):
    server.script(lambda body: error(429) if body["model"] == "first" else chat("Hello"))
    assert await load_model([server.model("vllm:first"), server.model()]).generate("Hi") == "Hello"
    assert sum(waits) < 8


async def test_an_unknown_model_is_told_where_the_names_are(server):
    server.script(error(400, "Model Not Exist"))
    with pytest.raises(ModelError, match=r"api-docs\.deepseek\.com"):
        await server.model("deepseek:retired").complete(HI)
    with pytest.raises(ModelError, match="GET /models"):
        await server.model("openai-chat:retired").complete(HI)
    with pytest.raises(CallboardError, match=r"deepseek:NAME .* https://api-docs"):
        load_model("deepseek-flash")


async def test_requests_stream_unless_the_server_refuses_and_a_slow_whole_reply_is_not_repeated(server):
    server.script(
        lambda body: error(400, "Unknown field: stream_options") if body.get("stream") else chat("Hi")
    )
    model = server.model(timeout=0.3)
    assert [await model.generate("Hi"), await model.generate("Hi")] == ["Hi", "Hi"]
    server.script(Response((STALL,)))
    with pytest.raises(ModelError, match="silent"):
        await model.generate("Hi")
    assert [body.get("stream") for body in server.bodies] == [True, None, None, None]


def escaped(*events):
    return sse(*map(json.dumps, events))


def streamed(prefix, texts=(), arguments=()):
    if prefix == "openai-chat":
        calls = [
            {"index": 0, "id": "c", "function": {"name": "add", "arguments": each}} for each in arguments
        ]
        return escaped(
            *(delta(content=t) for t in texts), *(delta(tool_calls=[c]) for c in calls), delta("stop")
        )
    if prefix == "google":
        pieces = ({"candidates": [{"content": {"parts": [{"text": text}]}}]} for text in texts)
        return escaped(*pieces, {"candidates": [{"finishReason": "STOP"}]})
    if prefix == "openai":
        call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "".join(arguments)}
        said = {"type": "message", "content": [{"text": "".join(texts)}]}
        return escaped(
            *({"type": "response.output_text.delta", "delta": text} for text in texts),
            *({"type": "response.function_call_arguments.delta", "delta": each} for each in arguments),
            {"type": "response.output_item.done", "item": said if texts else call},
            {"type": "response.completed", "response": {}},
        )
    block = {"type": "text"} if texts else {"type": "tool_use", "id": "c", "name": "add"}
    deltas = [{"type": "text_delta", "text": text} for text in texts]
    deltas += [{"type": "input_json_delta", "partial_json": each} for each in arguments]
    return escaped(
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": each} for each in deltas),
        {"type": "message_stop"},
    )


@pytest.mark.parametrize("prefix", ["openai-chat", "openai", "anthropic"])
@pytest.mark.parametrize(
    ("pieces", "meant"),
    [
        (['{"a":', '{"a":1', '{"a":12}'], {"a": 12}),
        (['{"a":', "12}", '{"a": 12}'], {"a": 12}),
        (['{"a":12}', '{"a":12}'], {"a": 12}),
        (["{}", '{"a":', "12}"], {"a": 12}),
        (['{"a":', '{"a":12}', "}"], {"a": {"a": 12}}),
        (['{"a":"\ud83d', '\ude00\\ud83d"}'], {"a": "😀\ufffd"}),
        (['{"a":1', '{"b":2}'], None),
    ],
)
async def test_arguments_are_read_however_they_are_streamed(server, prefix, pieces, meant):
    server.script(streamed(prefix, arguments=pieces))
    (call,) = (await server.model(f"{prefix}:m").complete(WITH_TOOL)).message.calls
    assert (None if call.malformed else call.arguments) == meant


@every_protocol
async def test_a_character_in_two_events_is_joined_and_half_of_one_is_replaced(server, prefix):
    server.script(streamed(prefix, ["好\ud83d", "\ude00 and \ud83d"]))
    pieces = []
    reply = await server.model(f"{prefix}:m").complete(
        Prompt("\udc00", (Message("user", "\ud83d"),)), pieces.append
    )
    assert reply.message.text == "".join(pieces) == "好😀 and \ufffd"
    assert server.requests[0].raw.decode().count("\ufffd") == 2


async def test_a_characters_bytes_in_two_events_are_joined(server):
    data = "你好".encode()
    events = (
        b'data: {"choices":[{"delta":{"content":"%s"}}]}\n\n' % each
        for each in (data[:4], data[4:5], data[5:])
    )
    server.script(sse(*events, "[DONE]"))
    assert await server.model().generate("Hi") == "你好"


async def test_half_a_character_from_anyone_leaves_the_session_able_to_go_on(server):
    def look(a: str) -> dict:
        return {"text": "Cut \ud83d"}

    def fail() -> str:
        raise ValueError("Cut \ud83d")

    calls = chat("Cut \ud83d", [("look", {"a": "\ud83d"}), ("fail", {})])({})
    server.script(calls, chat("Cut \ud83d")({}))
    async with Runner(Agent("a", model=server.model(), tools=[look, fail]), store="memory") as runner:
        assert [(await runner.run(text, session="s")).output for text in ("\ud83d", "Hi")] == [
            "Cut \ufffd"
        ] * 2
    json.dumps(server.bodies, ensure_ascii=False).encode()


@pytest.mark.parametrize("first", ["forbidden", "look"])
async def test_text_that_a_filter_refuses_does_not_fail_later_turns(server, first):
    def respond(body):
        if "forbidden" in str(body):
            return error(400, "Content Exists Risk")
        return chat(calls=[("look", {})]) if body["messages"][-1]["content"] == "look" else chat("Fine")

    def look() -> str:
        return "forbidden"

    server.script(respond)
    async with Runner(Agent("a", model=server.model(), tools=[look]), store="memory") as runner:
        results = [await runner.run(text, session="s") for text in ("Before", first, "After", "Later")]
    assert [result.status for result in results] == ["done", "failed", "done", "done"]
    assert all(text in str(server.bodies[-1]) for text in ("Before", "left out", "After"))


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pets: list[Cat | Dog]
    label: str
    rooms: int = 2
    floor: int | None = 1


async def test_a_typed_answer_may_hold_json_as_text_and_null_for_a_default():
    written = {"pets": '[{"kind": "cat", "lives": null}]', "label": "[3]", "rooms": None, "floor": None}
    model, meant = ScriptedModel(lambda _: written), Home(pets=[Cat(kind="cat")], label="[3]", floor=None)
    async with Runner(Agent("a", model=model, output_schema=Home), store="memory") as runner:
        assert (await runner.run("Go")).output == await model.generate("Go", output_schema=Home) == meant
    assert len(model.prompts) == 2


async def test_claude_gets_names_that_it_takes_and_the_tool_gets_its_own(server):
    tool = ToolSpec("find", "", {"properties": {"订单号": {"type": "string"}}, "required": ["订单号"]})
    server.script(
        lambda body: anthropic(calls=[("find", {body["tools"][0]["input_schema"]["required"][0]: "A1"})])
    )
    model = server.model("anthropic:claude-haiku-5-5")
    said = (await model.complete(Prompt("", HI.messages, (tool,)))).message
    await model.complete(Prompt("", (*HI.messages, said, Message("tool", "Sent")), (tool,)))
    ((alias, field),) = server.bodies[1]["tools"][0]["input_schema"]["properties"].items()
    assert re.fullmatch(r"[a-z0-9_]+", alias) and field["description"] == "订单号"
    assert said.calls[0].arguments == {"订单号": "A1"}
    assert server.bodies[1]["messages"][1]["content"][0]["input"] == {alias: "A1"}


@pytest.mark.parametrize(("fields", "requests"), [(17, 1), (3, 2)])
async def test_a_type_that_claude_cannot_enforce_is_asked_for_as_a_tool(server, fields, requests):
    answer = anthropic(calls=[("final_answer", {"f0": "x"})])
    server.script(lambda body: error(400, "The schema is too complex") if "output_config" in body else answer)
    Form = create_model("Form", **{f"f{n}": (str | None, None) for n in range(fields)})
    assert (await server.model("anthropic:claude-haiku-5-5").generate("Go", output_schema=Form)).f0 == "x"
    assert len(server.requests) == requests


async def test_gpt_6_gets_its_instructions_as_input_and_no_effort_that_it_refuses(server):
    server.script(REPLIES["openai"]("Hi"), chat("Hi"))
    for spec in ("openai:gpt-6.2-sol", "openai-chat:gpt-6.2-sol", "openai-chat:gpt-6-luna"):
        await server.model(spec).complete(WITH_TOOL)
    first, *others = server.bodies
    assert "instructions" not in first and first["input"][0] == {"role": "developer", "content": "Rules."}
    assert [body.get("reasoning_effort") for body in others] == [None, "none"]


@pytest.mark.parametrize(("prices", "cost"), [({}, 2.5), ({"cache_write": 4}, 4)])
async def test_writing_to_the_cache_has_its_own_price(server, prices, cost):
    counts = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 10**6}
    server.script(Response({"content": [], "usage": counts}))
    reply = await server.model("anthropic:m", prices={"input": 2, "output": 10, **prices}).complete(HI)
    assert (reply.usage.cost, reply.cache_written) == (cost, 10**6)


def test_a_workspace_host_gets_the_key_and_other_hosts_of_that_cloud_do_not(monkeypatch):
    monkeypatch.setenv("DASHSCOPE_API_KEY", "sk-mine")
    hosts = ("ws-1.cn-beijing.maas.aliyuncs.com", "bucket.oss-cn-beijing.aliyuncs.com")
    assert [load_model("qwen:m", base_url=f"https://{h}/v1")._endpoint.key() for h in hosts] == [
        "sk-mine",
        "",
    ]
