"""Replies put together from the many forms in which servers stream them."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.models import Message, ModelError, Prompt
from callboard.models.hosted.events import Decoder
from callboard.models.hosted.protocols.chat import ThinkSplitter
from tests.models.server import Response, chat, delta, sse
from tests.models.wire import HI, REPLIES


def piece(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


async def streamed(server, *events, spec="openai-chat:test", **options):
    server.script(sse(*events))
    pieces = []
    reply = await server.model(spec, retries=0, **options).complete(HI, pieces.append)
    assert "".join(pieces) == reply.message.text
    return reply


A, B = '{"a":1}', '{"a":2}'
TWO_CALLS = {
    "interleaved": [
        piece("f", '{"a"', index=0, id="x"),
        piece("f", '{"a"', index=1, id="y"),
        piece(None, ":1}", index=0),
        piece(None, ":2}", index=1),
    ],
    "no index": [piece("f", '{"a"', id="x"), piece(None, ":1}"), piece("f", B, id="y")],
    "all at index 0": [
        piece("f", A, index=0, id="x"),
        piece("f", '{"a"', index=0, id="y"),
        piece(None, ":2}", index=0),
    ],
    "no id": [piece("f", A, index=0), piece("f", B, index=1)],
    "no id or index": [piece("f", A), piece("f", B)],
    "one id for both": [piece("f", A, index=0, id="x"), piece("f", B, index=1, id="x")],
    "empty follow-ups": [
        piece("f", "", index=0, id="x"),
        piece(None, A, index=0, id=""),
        piece("", "", index=5),
        piece("f", B, index=1, id="y"),
    ],
    "repeated head": [
        piece("f", '{"a"', index=0, id="x"),
        piece("f", ":1}", index=0, id="x"),
        piece("f", "", index=0, id="x"),
        piece("f", B, index=1),
    ],
    "resent whole": [
        piece("f", A, index=0, id="x"),
        piece("f", A, index=0, id="x"),
        piece("f", B, index=1, id="y"),
        piece("f", B, index=2, id="y"),
    ],
    "a new id each delta": [
        piece("f", '{"a"', index=0, id="x"),
        piece(None, ":1}", index=0, id="z"),
        piece("f", B, index=1),
    ],
    "objects": [piece("f", {"a": 1}, index=0, id="x"), piece("f", {"a": 2}, index=1, id="y")],
    "opened with braces": [
        piece("f", "{}", index=0, id="x"),
        piece(None, A, index=0),
        piece("f", B, index=1),
    ],
    "nulls": [
        {"choices": None},
        piece("f", A, index=0),
        {"choices": [{"delta": None}]},
        piece("f", B, index=1),
    ],
}


@pytest.mark.parametrize("form", TWO_CALLS)
async def test_calls_are_assembled(server, form):
    calls = (await streamed(server, *TWO_CALLS[form], delta("stop"))).message.calls
    assert [(call.name, call.arguments, call.malformed) for call in calls] == [
        ("f", {"a": n}, None) for n in (1, 2)
    ]


@pytest.mark.parametrize(
    "arguments", ['{"a": 1', '{"a": NaN}', '{"a": 1e999}', "[1]", '{"a":1}{"a":2}', "[" * 5000]
)
async def test_arguments_are_never_repaired(server, arguments):
    (call,) = (await streamed(server, piece("f", arguments, index=0), delta("tool_calls"))).message.calls
    assert (call.arguments, call.malformed) == ({}, arguments)


async def test_running_usage_is_not_summed_and_missing_usage_is_unknown(server):
    running = [
        delta(content="a") | {"usage": {"prompt_tokens": 7, "completion_tokens": n}} for n in (1, 2, 3)
    ]
    usage = (await streamed(server, *running, "[DONE]")).usage
    assert (usage.input_tokens, usage.output_tokens) == (7, 3)
    usage = (await streamed(server, delta("stop", content="a"), prices={"input": 1, "output": 1})).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost) == (None, None, None)


async def test_streamed_reasoning_details_are_joined_and_returned(server):
    kind = {"type": "reasoning.text", "index": 0}
    details = [
        kind | {"text": "Hm"},
        kind | {"text": "m."},
        kind | {"signature": "S"},
        {"type": "reasoning.encrypted", "data": "D"},
    ]
    message = (
        await streamed(server, *(delta(reasoning_details=[d]) for d in details), delta("stop", content="Hi"))
    ).message
    await server.model().complete(Prompt(messages=(*HI.messages, message, Message("user", "More"))))
    assert message.reasoning == "Hmm."
    assert server.bodies[1]["messages"][1]["reasoning_details"] == [
        kind | {"text": "Hmm.", "signature": "S"},
        details[3],
    ]


@pytest.mark.parametrize(
    ("content", "options", "text", "reasoning"),
    [
        ("\n<think>Hmm</think>\n\nHi", {}, "Hi", "Hmm"),
        ("Hmm</think>Hi", {"starts_thinking": True}, "Hi", "Hmm"),
        ("Write <think>x</think> tags", {}, "Write <think>x</think> tags", ""),
        ("<thi", {}, "<thi", ""),
        ("<think>Never finished", {}, "", "Never finished"),
    ],
)
async def test_only_a_leading_think_block_is_reasoning(server, content, options, text, reasoning):
    message = (
        await streamed(server, *(delta(content=each) for each in content), delta("stop"), **options)
    ).message
    assert (message.text, message.reasoning) == (text, reasoning)


async def test_thinking_cut_before_its_signature_is_not_sent_back(server):
    thinking = {"type": "thinking", "thinking": "Hmm", "signature": ""}
    start = {"type": "content_block_start", "index": 0, "content_block": thinking}
    end = {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}
    reply = await streamed(server, start, end, spec="anthropic:m")
    assert (reply.truncated, reply.message.reasoning, reply.message.native) == (True, "Hmm", None)


async def test_a_server_may_ignore_whether_a_stream_was_asked_for(server):
    server.script(chat("Plain")({}), chat("Streamed")({"stream": True}))
    pieces = []
    await server.model().complete(HI, pieces.append)
    assert (pieces, await server.model().generate("Hi")) == (["Plain"], "Streamed")


@pytest.mark.parametrize("prefix", REPLIES)
async def test_an_empty_reply_is_returned_as_it_is(server, prefix):
    server.script(REPLIES[prefix]())
    assert (await server.model(f"{prefix}:m").complete(HI, print)).message == Message("assistant")
    assert len(server.requests) == 1


def split(whole, cuts):
    points = sorted({0, len(whole), *(cut % (len(whole) + 1) for cut in cuts)})
    return [whole[start:end] for start, end in pairwise(points)]


CUTS = st.lists(st.integers(0, 999))


@given(
    st.lists(st.text("a退\u2028\n}"), min_size=1), st.sampled_from(["\n\n", "\r\n\r\n", "\r\r", "\n"]), CUTS
)
def test_events_do_not_depend_on_chunks_or_line_ends(texts, gap, cuts):
    events = [{"text": text} for text in texts]
    raw = f": keep-alive{gap}" + gap.join(f"data: {json.dumps(each, ensure_ascii=False)}" for each in events)
    decoder = Decoder()
    seen = [event for chunk in split(raw.encode(), cuts) for event in decoder.feed(chunk)]
    assert [*seen, *decoder.finish()] == events


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", " ", "a"])), st.booleans(), CUTS)
def test_think_tags_do_not_depend_on_chunks(tokens, starts_thinking, cuts):
    def read(chunks):
        splitter = ThinkSplitter(starts_thinking)
        return "".join(map(splitter.feed, chunks)) + splitter.finish(), splitter.thought

    assert read(split("".join(tokens), cuts)) == read(["".join(tokens)])


def damaged(value):
    """Copies of a JSON value, each with one member gone or of another type."""
    yield from (None, 7, "x", [], {}, [7], True)
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for other in damaged(value[key]):
            copy = value.copy()
            copy[key] = other
            yield copy
        if isinstance(value, dict):
            yield {name: item for name, item in value.items() if name != key}


@pytest.mark.parametrize("prefix", REPLIES)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_damaged_reply_gives_a_sound_message_or_a_model_error(server, prefix, stream):
    body = REPLIES[prefix]("Hi", [("f", {"a": 1})])({"stream": stream}).body
    whole = isinstance(body, dict)
    events = body if whole else [json.loads(each[6:]) for each in body if "[DONE]" not in each]
    model = server.model(f"{prefix}:m", retries=0)
    for variant in damaged(events):
        as_events = not whole and isinstance(variant, list)
        server.script(sse(*map(json.dumps, variant)) if as_events else Response(json.dumps(variant)))
        try:
            message = (await model.complete(HI)).message
        except ModelError:
            continue
        assert isinstance(message.text, str)
        assert all(isinstance(c.name, str) and isinstance(c.arguments, dict) for c in message.calls)
