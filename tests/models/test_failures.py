"""Retries, fallback and typed errors, against a server that misbehaves."""

import asyncio
import logging
import random
import socket
import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from callboard.models import (
    AuthenticationError,
    ContextLengthError,
    Message,
    ModelError,
    Prompt,
    QuotaError,
    RateLimitError,
    RefusalError,
    TruncationError,
    UnavailableError,
    load_model,
)
from tests.models.server import CUT, STALL, ModelServer, Response, chat, delta, error, sse
from tests.models.wire import ADD, HI, REPLIES

pytestmark = pytest.mark.usefixtures("waits")
every_protocol = pytest.mark.parametrize("prefix", REPLIES)


def broken_off(reply, chunks, ending=CUT):
    """The first chunks of a streamed reply; with no ending, the server closes it properly."""
    whole = reply({"stream": True})
    return replace(whole, body=(*whole.body[:chunks], *([ending] if ending else [])))


def finished(reason):
    return Response({"choices": [{"message": {"content": "Half"}, "finish_reason": reason}]})


ERRORS = [
    ("openai", error(401, "Incorrect API key provided"), AuthenticationError),
    ("google", error(400, "API key not valid. Please pass a valid API key."), AuthenticationError),
    ("openai", error(429, "You exceeded your current quota", code="insufficient_quota"), QuotaError),
    ("deepseek", error(402, "Insufficient Balance"), QuotaError),
    ("anthropic", error(400, "Your credit balance is too low"), QuotaError),
    ("glm", error(429, "余额不足或无可用资源包", code="1113"), QuotaError),
    (
        "google",
        error(429, "You exceeded your current quota, check your plan and billing details"),
        RateLimitError,
    ),
    ("openai", error(429, "Rate limit reached for tokens per min. Reduce the length"), RateLimitError),
    ("openai-chat", error(400, "Too long", code="context_length_exceeded"), ContextLengthError),
    ("anthropic", error(400, "prompt is too long: 250000 tokens > 200000 maximum"), ContextLengthError),
    (
        "google",
        error(400, "The input token count (9) exceeds the maximum number of tokens"),
        ContextLengthError,
    ),
    (
        "vllm",
        Response({"object": "error", "message": "maximum context length is 4096"}, 400),
        ContextLengthError,
    ),
    ("qwen", error(400, "Inappropriate content", code="data_inspection_failed"), RefusalError),
    ("anthropic", error(529, "Overloaded"), UnavailableError),
    ("openai", Response("<html>Bad gateway</html>", 502), UnavailableError),
    ("openai-chat", error(500, "tools param requires --jinja flag"), ModelError),
    ("openai-chat", Response("", 307, {"location": "/elsewhere"}), ModelError),
    # The rest come inside an HTTP 200.
    ("openai-chat", Response("<html>Welcome</html>"), ModelError),
    ("openai-chat", Response(""), UnavailableError),
    ("openrouter", Response({"error": {"code": 429, "message": "Upstream is busy"}}), RateLimitError),
    ("openrouter", sse({"choices": [{"error": {"code": 402, "message": "Pay"}}]}), QuotaError),
    ("openai-chat", Response({"choices": [{"message": {"refusal": "No"}}]}), RefusalError),
    ("openai-chat", finished("content_filter"), RefusalError),
    ("glm", finished("sensitive"), RefusalError),
    ("glm", finished("network_error"), UnavailableError),
    ("glm", finished("model_context_window_exceeded"), ContextLengthError),
    ("deepseek", finished("insufficient_system_resource"), UnavailableError),
    ("anthropic", sse({"type": "error", "error": {"type": "overloaded_error"}}), UnavailableError),
    ("anthropic", Response({"content": [], "stop_reason": "refusal"}), RefusalError),
    ("anthropic", Response({"content": [], "stop_reason": "schema_enforcement_failed"}), UnavailableError),
    (
        "openai",
        sse({"type": "error", "code": "context_length_exceeded", "message": "Long"}),
        ContextLengthError,
    ),
    (
        "openai",
        sse({"type": "response.failed", "response": {"error": {"code": "server_error"}}}),
        UnavailableError,
    ),
    ("openai", Response({"output": [{"type": "message", "content": [{"refusal": "No"}]}]}), RefusalError),
    ("google", Response({"promptFeedback": {"blockReason": "SAFETY"}}), RefusalError),
    ("google", Response({"candidates": [{"finishReason": "RECITATION"}]}), RefusalError),
    ("google", Response({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}), UnavailableError),
    ("google", Response(('data: {}\n\n{\n "error": {\n "code": 429\n }\n}\n',)), RateLimitError),
]


@pytest.mark.parametrize(("prefix", "response", "kind"), ERRORS)
async def test_an_error_has_its_type_and_only_a_passing_one_is_retried(server, prefix, response, kind):
    server.script(response)
    with pytest.raises(ModelError) as caught:
        await server.model(f"{prefix}:m", retries=2).complete(HI)
    assert caught.type is kind
    assert len(server.requests) == (3 if kind in (RateLimitError, UnavailableError) else 1)
    assert str(kind(str(caught.value))).startswith(f"{prefix}:m at 127.0.0.1")


async def test_waits_grow_between_retries(server, waits):
    server.script(*[error(503)] * 4, chat("Hello"))
    assert await server.model().generate("Hi") == "Hello"
    assert len(waits) == 4 and waits == sorted(waits) and sum(waits) < 4


@pytest.mark.parametrize(
    "response",
    [
        error(429, headers={"retry-after": "40"}),
        error(503, headers={"retry-after-ms": "40000", "retry-after": "1"}),
        error(429, details=[{"retryDelay": "40s"}]),
    ],
)
async def test_the_wait_that_the_server_asks_for_is_kept(server, waits, response):
    server.script(response, chat("Hello"))
    await server.model().complete(HI)
    assert 40 <= waits[0] < 41


async def test_retry_after_may_be_a_date_and_a_far_one_is_not_waited_for(server, waits):
    server.script(error(429, headers={"retry-after": formatdate(time.time() + 86400, usegmt=True)}))
    with pytest.raises(RateLimitError, match="asks for a wait"):
        await server.model().complete(HI)
    assert waits == []


@every_protocol
@pytest.mark.parametrize("ending", [CUT, STALL, None])
async def test_a_stream_that_breaks_inside_a_call_is_retried_from_the_start(server, prefix, ending):
    reply = REPLIES[prefix](calls=[("add", {"a": 12345678})])
    server.script(broken_off(reply, {"openai-chat": 2, "anthropic": 5}.get(prefix, 1), ending), reply)
    model = server.model(f"{prefix}:m", timeout=0.3 if ending is STALL else 60)
    assert [call.arguments for call in (await model.complete(HI, print)).message.calls] == [{"a": 12345678}]
    assert len(server.requests) >= 2


@every_protocol
async def test_once_text_was_delivered_there_is_no_retry_and_no_fallback(server, prefix):
    server.script(broken_off(REPLIES[prefix]("One two three four five"), 3), chat("Again"))
    pieces = []
    with pytest.raises(UnavailableError):
        await load_model([server.model(f"{prefix}:m"), server.model()]).complete(HI, pieces.append)
    assert pieces and "One two three".startswith("".join(pieces))
    assert len(server.requests) == 1


async def test_a_reply_that_loses_only_its_token_counts_stands(server):
    server.script(sse(delta("stop", content="Whole"), CUT))
    reply = await server.model().complete(HI, print)
    assert (reply.message.text, reply.usage.output_tokens) == ("Whole", None)


@every_protocol
async def test_truncation_is_reported_as_such(server, prefix):
    server.script(REPLIES[prefix]("Half", [("add", '{"a": 1')], cut=True))
    model = server.model(f"{prefix}:m")
    assert (await model.complete(HI, print)).truncated
    with pytest.raises(TruncationError, match="max_tokens"):
        await model.generate("Hi", output_schema=int)


@every_protocol
async def test_a_conversation_survives_a_run_of_mixed_faults(server, prefix):
    chance = random.Random(prefix)
    model = server.model(f"{prefix}:m", timeout=0.3, retries=9)
    messages, broke = HI.messages, 0
    for turn in range(30):
        text = f"Step {turn} of thirty."
        good = REPLIES[prefix](text, [("add", {"a": turn})])
        cuts = [broken_off(good, chance.randrange(6), ending) for ending in (CUT, CUT, None, None, STALL)]
        cut_short = REPLIES[prefix](text, [("add", '{"a": ')], cut=True)
        faults = chance.choices([error(429), error(500), error(529), error(429), cut_short, *cuts], k=2)
        server.script(*faults, good)
        while True:
            pieces = []
            try:
                reply = await model.complete(Prompt(messages=messages, tools=(ADD,)), pieces.append)
            except UnavailableError:
                broke += 1
                assert pieces and text.startswith("".join(pieces))
                continue
            assert "".join(pieces) == reply.message.text == text
            if not reply.truncated:
                break
        assert [(call.arguments, call.malformed) for call in reply.message.calls] == [({"a": turn}, None)]
        messages += (reply.message, Message("tool", f"result {turn};"))
    sent = server.requests[-1].raw.decode()
    assert broke and all(sent.count(f"Step {n} of") == sent.count(f"result {n};") == 1 for n in range(29))


async def test_an_error_in_the_listener_is_the_listeners_own(server):
    with pytest.raises(KeyError):
        await server.model().complete(HI, {}.__getitem__)
    assert len(server.requests) == 1


async def test_cancelling_closes_the_stream_and_frees_its_place(server):
    server.script(sse(delta(content="Hel"), STALL), chat("Hello"))
    model, started = server.model(concurrency=1), asyncio.Event()
    task = asyncio.create_task(model.complete(HI, lambda _: started.set()))
    await started.wait()
    task.cancel()
    assert await asyncio.to_thread(server.hung_up.wait, 30)
    assert task.cancelled() and await model.generate("Hi") == "Hello"


async def test_an_unreachable_server_is_named_with_the_cause(server, waits):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"{host}: Cannot connect: connection refused") as caught:
            await server.model(base_url=f"http://me:hunter22@{host}/v1").complete(HI)
    assert "hunter22" not in str(caught.value) and len(str(caught.value)) < 200 and sum(waits) < 4


async def test_no_secret_reaches_a_message_a_log_or_a_repr(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.script(error(500, "Saw sk-private, hunter22 and Token-private"))
    url = server.url.replace("//", "//me:hunter22@")
    model = server.model(base_url=url, api_key="sk-private", headers={"X-Auth": "Token-private"})
    with pytest.raises(UnavailableError, match=r"Saw \*\*\*") as caught:
        await model.complete(HI)
    shown = f"{caught.value} {caught.value.__context__} {model!r} {caplog.text}"
    assert "Retrying" in shown and "private" not in shown and "hunter22" not in shown
    assert server.requests[0].headers["authorization"].startswith("Basic ")


async def test_a_fallback_answers_when_the_first_model_cannot(server):
    with ModelServer(error(503)) as down:
        model = load_model([down.model("anthropic:first", retries=1), server.model("openai-chat:second")])
        reply = await model.complete(HI)
    assert (reply.message.text, reply.model, len(down.requests)) == ("Hello", "openai-chat:second", 2)


async def test_when_every_model_fails_the_error_names_each_and_a_long_prompt_decides_its_type(server):
    server.script(error(402, "No credit"), error(400, "prompt is too long"))
    with pytest.raises(ContextLengthError, match=r"(?s)vllm:a.*No credit.*vllm:b.*too long"):
        await load_model(["vllm:a", "vllm:b"], base_url=server.url).complete(HI)
