"""What a model or its server sends, read by a whole run, since what is read must also be stored."""

import gzip
import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import Agent, Runner
from callboard.agents.react import read_step
from callboard.models import ModelError
from callboard.testing import ScriptedModel
from tests.fuzz.inputs import DEPTHS, JSON_TEXT, ODD_JSON, fuzz, mutated, nested, soup
from tests.models.server import STALL, Response, chat, delta, sse
from tests.models.wire import HI, REPLIES

HOLE = "<hole>"
# What the plain replies lack: reasoning, signatures, and tools that the server runs.
EXTRAS = {
    "openai-chat": [
        delta(reasoning_details=[{"type": "t", "index": 0, "text": "hm"}], extra_content={"a": 1}),
        delta(content=[{"type": "thinking", "thinking": [{"text": "hm"}], "signature": "s"}]),
    ],
    "openai": [
        {
            "type": "response.output_item.done",
            "output_index": 7,
            "item": {"type": "reasoning", "id": "r", "summary": [{"text": "hm"}], "encrypted_content": "e"},
        }
    ],
    "anthropic": [
        {"type": "content_block_start", "index": 7, "content_block": {"type": "thinking", "signature": "s"}},
        {"type": "content_block_delta", "index": 7, "delta": {"type": "thinking_delta", "thinking": "hm"}},
        {"type": "content_block_start", "index": 8, "content_block": {"type": "server_tool_use"}},
        {
            "type": "content_block_delta",
            "index": 8,
            "delta": {"type": "input_json_delta", "partial_json": "{}"},
        },
    ],
    "google": [
        {"candidates": [{"content": {"parts": [{"text": "hm", "thought": True, "thoughtSignature": "s"}]}}]}
    ],
}


def echo(value: Any = None) -> Any:
    return value


async def run(model, **options):
    async with Runner(Agent("a", model=model, tools=[echo], **options), store="memory") as runner:
        return await runner.run("go")


def action(value):
    return f'Action: {{"tool_name": "echo", "parameters": {{"value": {value}}}}}'


STEPS = soup(
    "Action: ",
    "Thought:",
    "Observation:",
    "行动：",
    "Final Answer:",
    "```",
    "echo",
    "Finish",
    *'\n[]{}"\\“”｛，',
)


@fuzz
@given(STEPS | JSON_TEXT.map(action) | mutated(action('["好", {"a": 1}]'), STEPS | JSON_TEXT))
async def test_no_react_step_ends_the_run_badly(text):
    result = await run(ScriptedModel([text, "Action: Finish[ok]"]), protocol="react")
    assert result.status == "done", result.reason


@pytest.mark.parametrize("start", ["Action: ", 'Action: {"', "Action: {“", "Action: Finish["])
def test_a_model_that_repeats_itself_is_read_in_linear_time(start):
    """At this length, reading in quadratic time would take many minutes."""
    for unit in (" ", "\n", "`", "*", '\\"', "“", "“a”", "{", "] a", "Action "):
        text = start + unit * (200_000 // len(unit))
        assert text.startswith(read_step(text)[2].removesuffix("\n```")) or not start


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("prefix", REPLIES)
@fuzz
@given(chance=st.randoms(use_true_random=True), odd=JSON_TEXT, quoted=st.booleans(), shuffled=st.booleans())
async def test_any_stream_gives_an_answer_or_a_model_error(server, prefix, chance, odd, quoted, shuffled):
    chunks = REPLIES[prefix]("Hi", [("echo", {"value": 1})])({"stream": True}).body
    events = json.loads(json.dumps(EXTRAS[prefix])) + [json.loads(c[6:]) for c in chunks if "[DONE]" not in c]
    holder, key = chance.choice(list(places(events)))
    holder[key] = HOLE
    if shuffled:
        events.insert(chance.randrange(len(events)), chance.choice(events))
    odd = json.dumps(odd) if quoted else odd
    server.script(sse(*(json.dumps(e).replace(f'"{HOLE}"', odd) for e in events)), REPLIES[prefix]("ok"))
    result = await run(server.model(f"{prefix}:m", retries=0))
    assert result.status == "done" or f"{prefix}:m at 127.0.0.1" in result.reason, result.reason


@pytest.mark.parametrize("prefix", REPLIES)
async def test_odd_arguments_go_back_to_the_model_or_are_named(server, prefix):
    for odd in [*ODD_JSON[:7], *map(nested, [90, *DEPTHS[:-1], 3000])]:
        if prefix == "google":  # its arguments are part of the event
            chunks = REPLIES[prefix]("", [("echo", {"value": HOLE})])({}).body
            first = Response(tuple(chunk.replace(f'"{HOLE}"', odd) for chunk in chunks))
        else:
            first = REPLIES[prefix]("", [("echo", f'{{"value": {odd}}}')])({"stream": True})
        server.script(first, REPLIES[prefix]("ok"))
        result = await run(server.model(f"{prefix}:m", retries=0))
        if prefix == "google" and len(odd) > 200:
            assert ("100 levels deep" if odd[0] == "[" else "broke off") in result.reason
        else:
            assert result.output == "ok", (odd[:20], len(odd), result.reason)


async def test_odd_arguments_from_a_server_that_ignores_the_grammar_go_back_to_the_model(server):
    for odd in ["NaN", *map(nested, DEPTHS[:-1]), nested(3000)]:
        server.script(
            chat(f'{{"function": "echo", "arguments": {{"value": {odd}}}}}'), chat('{"reply": "ok"}')
        )
        assert (await run(server.model(retries=0, tools="grammar"))).output == "ok"
        assert "not a valid JSON object" in server.bodies[-1]["messages"][-1]["content"]


BYTES = soup("data:", "event:", "\n", "\r", "\n\n", ":", "[DONE]", "{", "}", "[", '"', "\ufeff", '{"error":')


@fuzz
@given(
    status=st.sampled_from([200, 200, 302, 400, 429, 500]),
    body=BYTES.map(str.encode)
    | st.binary()
    | (JSON_TEXT | JSON_TEXT.map('{{"error": {{"message": {}}}}}'.format)).map(str.encode),
    charset=st.sampled_from(["utf-8", "gbk", "utf-16", "hex", "none"]),
)
async def test_bytes_that_are_no_reply_give_a_model_error(server, status, body, charset):
    server.script(Response((body,), status, {"content-type": f"text/plain; charset={charset}"}))
    try:
        assert (await server.model(retries=0).complete(HI)).message.text == ""
        assert b"[DONE]" in body
    except ModelError as error:
        assert "openai-chat:test at 127.0.0.1" in str(error) and len(str(error)) < 1000


MEGABYTE = b"x" * 2**20
ENDLESS = {
    "line": (Response((b"data: ", *[MEGABYTE] * 200, STALL)), "larger than 128 MB"),
    "event": (Response((*[b"data: %s\n" % MEGABYTE[:2000] * 500] * 200, STALL)), "larger than 128 MB"),
    "error": (Response((*[MEGABYTE] * 200, STALL), 400), "HTTP 400: xxx"),
}


@pytest.mark.parametrize("kind", ENDLESS)
async def test_a_reply_without_an_end_is_given_up(server, kind):
    server.script(ENDLESS[kind][0])
    with pytest.raises(ModelError, match=ENDLESS[kind][1]):
        await server.model(retries=0).complete(HI)


async def test_a_compressed_reply_counts_at_its_full_size(server):
    server.script(Response((gzip.compress(MEGABYTE * 130, 1),), headers={"content-encoding": "gzip"}))
    with pytest.raises(ModelError, match="larger than 128 MB"):
        await server.model(retries=0).complete(HI)


@fuzz
@given(
    text=JSON_TEXT | JSON_TEXT.map('{{"result": {}}}'.format) | soup("```", "json\n", "[", "]", "{", "}", "1")
)
async def test_a_typed_answer_that_is_unreadable_is_asked_for_again(server, text):
    server.script(chat(text), chat('{"result": [1]}'))
    result = await run(server.model(retries=0), output_schema=list[Any])
    assert result.status == "done", result.reason
