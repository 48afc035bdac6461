"""Real providers' recorded replies, served from loopback."""

import gzip
import json
from dataclasses import asdict
from pathlib import Path

import pytest

from callboard.base.values import decode, dumps
from callboard.models import Message, ModelError, Prompt, RateLimitError
from tests.models.server import Response
from tests.models.wire import HI

DATA = Path(__file__).parents[3] / "shared" / "data" / "provider-replies.jsonl.gz"
PREFIXES = {"chat": "openai-chat", "responses": "openai", "anthropic": "anthropic", "gemini": "google"}
SIGNATURES = {"signature", "thoughtSignature", "thought_signature", "encrypted_content", "data"}
REASONING = {"reasoning", "reasoning_content", "thinking"}

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the recordings in ../shared/data are absent")


@pytest.fixture(scope="module")
def rows():
    with gzip.open(DATA, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def model_for(row, server):
    return server.model(f"{PREFIXES[row['api']]}:{row['request'].get('model', 'gemini-test')}", retries=0)


async def replay(row, server, prompt=HI):
    server.script(Response(row["body"], row["status"]))
    pieces = []
    reply = await model_for(row, server).complete(prompt, pieces.append if row["stream"] else None)
    assert not row["stream"] or "".join(pieces) == reply.message.text
    return reply


def squeezed(text):
    return "".join(text.split())


async def test_every_reply_gives_its_text_and_calls(rows, server):
    wrong = []
    for row in (row for row in rows if row["expect"]):
        reply = await replay(row, server)
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.message.calls]
        expected = (squeezed(row["expect"]["text"]), row["expect"]["tool_calls"], False)
        if (squeezed(reply.message.text), calls, reply.truncated) != expected:
            wrong.append((row["conversation"], row["turn"], reply))
    assert wrong == []


async def test_every_reply_that_counts_tokens_is_counted(rows, server):
    for row in (row for row in rows if row["expect"] and "okens" in row["body"]):
        usage = (await replay(row, server)).usage
        assert usage.input_tokens >= usage.cached_tokens >= 0, row["conversation"]
        assert usage.output_tokens is not None, row["conversation"]


async def test_every_error_has_its_type_and_the_providers_words(rows, server):
    for row in (row for row in rows if not row["expect"]):
        with pytest.raises(ModelError) as caught:
            await replay(row, server)
        assert caught.type is (RateLimitError if row["status"] == 429 else ModelError)
        assert json.loads(row["body"])["error"]["message"][:40] in str(caught.value)


def private_strings(value, key=""):
    """The reasoning and signatures in a request's history, without white space or base64 dialect."""
    if isinstance(value, dict):
        if value.get("thought") or value.get("type") in ("summary_text", "reasoning_text", "reasoning.text"):
            yield squeezed(value.get("text", ""))
        for name, item in value.items():
            if name not in ("source", "inlineData", "args", "input", "response"):
                yield from private_strings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from private_strings(item, key)
    elif isinstance(value, str):
        if key in SIGNATURES:
            yield value.replace("-", "+").replace("_", "/")
        elif key in REASONING:
            yield squeezed(value)
        elif value.startswith("<think>"):
            yield squeezed(value.removeprefix("<think>").partition("</think>")[0])


def strings(value):
    if isinstance(value, dict | list):
        return "".join(map(strings, value.values() if isinstance(value, dict) else value))
    return squeezed(value) if isinstance(value, str) else ""


def history(request):
    return request.get("messages") or request.get("input") or request.get("contents")


async def test_a_follow_up_returns_the_reasoning_and_signatures_that_the_recorded_one_did(rows, server):
    by_turn = {(row["conversation"], row["turn"]): row for row in rows}
    checked = 0
    for (conversation, turn), row in by_turn.items():
        after = by_turn.get((conversation, turn + 1))
        if not (
            row["expect"] and after and (after["api"], after["provider"]) == (row["api"], row["provider"])
        ):
            continue
        live = (await replay(row, server)).message
        stored = decode(json.loads(dumps(asdict(live))), Message)
        answers = [Message("tool", "ok") for _ in stored.calls] or [Message("user", "Go on")]
        await replay(row, server, Prompt(messages=(*HI.messages, stored, *answers)))

        earlier = set(private_strings(history(row["request"])))
        theirs = set(private_strings(history(after["request"]))) - earlier - {""}
        if not row["stream"]:  # a recorded history may also hold turns that were not recorded
            given = strings(json.loads(row["body"]))
            theirs = {
                each for each in theirs if each in given or each in given.replace("-", "+").replace("_", "/")
            }
        assert theirs <= set(private_strings(history(server.requests[-1].body))), (conversation, turn)
        checked += bool(theirs)
    assert checked > 0
