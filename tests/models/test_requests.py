"""What goes on the wire."""

import asyncio
import base64
import json
import random
from dataclasses import replace

import pytest

from callboard.base.errors import CallboardError
from callboard.models import File, Message, ModelError, Prompt, ToolCall
from tests.models.server import Response, chat, sse
from tests.models.wire import ADD, HI, REPLIES, anthropic, gemini, responses

PNG = File.from_bytes(b"\x89PNG\r\n\x1a\n....")
PDF = File.from_bytes(b"%PDF-1.7 ....", "invoice.pdf")
every_protocol = pytest.mark.parametrize("prefix", REPLIES)


async def sent(server, spec, prompt, **options):
    server.script(REPLIES.get(spec.partition(":")[0], chat)("Hello"))
    await server.model(spec, **options).complete(prompt)
    return server.requests[-1].body


def after(*messages, **fields):
    return Prompt(messages=(*HI.messages, *messages), **fields)


def called(*ids):
    calls = tuple(ToolCall("add", {"a": 1}, id_) for id_ in ids)
    return Message("assistant", calls=calls), *(Message("tool", "2") for _ in ids)


@every_protocol
@pytest.mark.parametrize("streamed", [False, True])
async def test_text_calls_and_usage_come_back(server, prefix, streamed):
    server.script(REPLIES[prefix]("Let me add. 好的", [("add", {"a": 1}), ("add", {"a": 2})]))
    pieces = []
    reply = await server.model(f"{prefix}:m").complete(
        replace(HI, tools=(ADD,)), pieces.append if streamed else None
    )
    assert reply.message.text == "Let me add. 好的"
    assert pieces == (["Let ", "me a", "dd. ", "好的"] if streamed else [])
    assert [call.arguments for call in reply.message.calls] == [{"a": 1}, {"a": 2}]
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.model_calls) == (10, 5, 0)
    assert (reply.message.native, reply.truncated, reply.model) == (None, False, f"{prefix}:m")


@pytest.mark.parametrize(
    ("prefix", "path", "header", "value"),
    [
        ("openai-chat", "/chat/completions", "authorization", "Bearer secret"),
        ("openai", "/responses", "authorization", "Bearer secret"),
        ("anthropic", "/v1/messages", "x-api-key", "secret"),
        ("google", "/v1beta/models/m:streamGenerateContent?alt=sse", "x-goog-api-key", "secret"),
    ],
)
async def test_base_url_means_what_it_does_in_each_sdk(server, prefix, path, header, value):
    await sent(server, f"{prefix}:m", HI, api_key="secret")
    assert (server.requests[0].path, server.requests[0].headers[header]) == (path, value)


@every_protocol
async def test_no_temperature_or_tool_choice_is_sent_unasked(server, prefix):
    await sent(server, f"{prefix}:m", replace(HI, tools=(ADD,), output_schema=ADD.parameters))
    assert not any(word in server.requests[0].raw for word in (b"temperature", b"tool_choice", b"toolConfig"))


@every_protocol
async def test_chinese_is_not_escaped_and_half_a_character_is_replaced(server, prefix):
    call = Message("assistant", calls=(ToolCall("add", {"名": "张三"}),))
    await sent(server, f"{prefix}:m", after(call, Message("tool", "退款"), Message("user", "\ud83d")))
    raw = server.requests[0].raw.decode()
    assert "张三" in raw and "退款" in raw and "\\u" not in raw and raw.count("\ufffd") == 1


async def test_extra_body_joins_replaces_and_removes(server):
    extra = {"generationConfig": {"topK": 3}, "tools": [{"googleSearch": {}}], "systemInstruction": None}
    body = await sent(
        server, "google:m", replace(HI, system="Be brief", tools=(ADD,)), max_tokens=9, extra_body=extra
    )
    assert body["generationConfig"] == {"maxOutputTokens": 9, "topK": 3}
    assert [list(tool) for tool in body["tools"]] == [["functionDeclarations"], ["googleSearch"]]
    assert "systemInstruction" not in body


async def test_openais_reasoning_models_get_only_what_they_take(server):
    prompt = replace(HI, tools=(ADD,), stop=("END",))
    new = await sent(server, "openai-chat:gpt-5.6", prompt, max_tokens=9)
    other = await sent(server, "openai-chat:llama", prompt, max_tokens=9)
    assert (new["max_completion_tokens"], new["reasoning_effort"], "stop" in new) == (9, "none", False)
    assert (other["max_tokens"], other["stop"], "reasoning_effort" in other) == (9, ["END"], False)


async def test_qwen_is_streamed_even_for_a_plain_call(server):
    assert (await sent(server, "qwen:qwen3-max", HI))["stream"] is True


async def test_ids_become_valid_and_unique_and_stay_the_same_as_history_grows(server):
    start = (*called("", "functions.add:0", "ok"), *called("ok", "call00000"))
    short = (await sent(server, "openai-chat:m", after(*start)))["messages"]
    long = (await sent(server, "openai-chat:m", after(*start, *called("ok"))))["messages"]
    ids = [call["id"] for message in long for call in message.get("tool_calls", ())]
    assert len(set(ids)) == 6 and all(each.isalnum() for each in ids) and ids[2] == "ok"
    assert [message["tool_call_id"] for message in long if message["role"] == "tool"] == ids
    assert long[: len(short)] == short


async def test_kimi_keeps_its_own_ids(server):
    body = await sent(server, "kimi:k2", after(*called("functions.add:0")))
    assert body["messages"][-1]["tool_call_id"] == "functions.add:0"


async def test_malformed_arguments_are_kept_aside_and_replayed_as_an_empty_object(server):
    server.script(chat(calls=[("add", '{"a": 1')]))
    message = (await server.model().complete(HI)).message
    assert (message.calls[0].arguments, message.calls[0].malformed) == ({}, '{"a": 1')
    body = await sent(server, "openai-chat:test", after(message, Message("tool", "Bad JSON", is_error=True)))
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_an_untidy_history_becomes_alternating_turns(server):
    messages = (
        Message("assistant", "Welcome."),
        Message("assistant", "How can I help?"),
        Message("user", "One"),
        Message("assistant", ""),
        Message("tool", "Two"),
        Message("assistant", calls=(ToolCall("gone"),)),
        Message("user", "Three"),
        Message("assistant", "Done"),
    )
    body = await sent(server, "openai-chat:m", Prompt("Be brief", messages))
    assert [(each["role"], each["content"]) for each in body["messages"]] == [
        ("system", "Be brief"),
        ("user", "Begin."),
        ("assistant", "Welcome.\n\nHow can I help?"),
        ("user", "One\n\nTwo"),
        ("assistant", None),
        ("tool", "This call has no result."),
        ("user", "Three"),
        ("assistant", "Done"),
        ("user", "Continue."),
    ]


async def test_claude_gets_results_before_text_and_no_empty_block(server):
    call = Message("assistant", " ", (ToolCall("add"), ToolCall("add")))
    results = Message("tool", ""), Message("tool", "", is_error=True)
    body = await sent(server, "anthropic:m", after(call, *results, Message("user", "And?")))
    assert [block["type"] for block in body["messages"][1]["content"]] == ["tool_use", "tool_use"]
    plain, failed, text = body["messages"][2]["content"]
    assert ("content" in plain, failed["is_error"], bool(failed["content"]), text["text"]) == (
        False,
        True,
        True,
        "And?",
    )
    assert ([tool["name"] for tool in body["tools"]], body["tool_choice"]) == (["add"], {"type": "none"})


@pytest.mark.parametrize("spec", ["anthropic:m", "openrouter:anthropic/claude-sonnet-4.5"])
async def test_claude_is_asked_to_cache_the_system_text_and_a_conversation_that_goes_on(server, spec):
    async def marks(prompt, **options):
        return json.dumps(await sent(server, spec, replace(prompt, system="Hi"), **options)).count(
            "cache_control"
        )

    assert await marks(HI) == 1
    assert await marks(after(*called("a"), *called("b"), *called("c"), tools=(ADD,))) == 2
    assert await marks(HI, cache=False) == 0


THOUGHT = "The user greets me, so adding is clearly called for."
CALL = {"id": "c", "function": {"name": "add", "arguments": "{}"}}
SIGNED = {
    "openai-chat": {
        "choices": [
            {
                "message": {
                    "reasoning_details": [{"type": "reasoning.text", "text": THOUGHT, "signature": "SIGNED"}],
                    "tool_calls": [CALL],
                }
            }
        ]
    },
    "openai": {
        "output": [
            {"type": "reasoning", "id": "rs", "summary": [{"text": THOUGHT}], "encrypted_content": "SIGNED"},
            {"type": "function_call", "id": "fc", "call_id": "c", **CALL["function"]},
        ]
    },
    "anthropic": {
        "content": [
            {"type": "thinking", "thinking": THOUGHT, "signature": "SIGNED"},
            {"type": "tool_use", "id": "c", "name": "add", "input": {}},
        ]
    },
    "google": {
        "candidates": [
            {
                "content": {
                    "parts": [
                        {"text": THOUGHT, "thought": True},
                        {"functionCall": {"name": "add"}, "thoughtSignature": "SIGNED"},
                    ]
                }
            }
        ]
    },
}


async def signed_message(server, prefix):
    server.script(Response(SIGNED[prefix]))
    return (await server.model(f"{prefix}:m").complete(HI)).message


@every_protocol
@pytest.mark.parametrize("issuer", REPLIES)
async def test_a_conversation_moves_between_providers_and_only_the_issuer_gets_its_signatures(
    server, prefix, issuer
):
    message = await signed_message(server, issuer)
    assert message.reasoning == THOUGHT and THOUGHT not in json.dumps(message.native)
    body = json.dumps(await sent(server, f"{prefix}:m", after(message, Message("tool", "the result"))))
    assert "add" in body and "the result" in body
    assert ("SIGNED" in body, THOUGHT in body) == (prefix == issuer, prefix == issuer)


@every_protocol
async def test_a_rewritten_message_is_sent_as_rewritten(server, prefix):
    message = replace(await signed_message(server, prefix), text="Rewritten", calls=(), reasoning="")
    body = json.dumps(await sent(server, f"{prefix}:m", after(message, Message("user", "Go on"))))
    assert "Rewritten" in body and "SIGNED" not in body and '"add"' not in body


async def test_gemini_gets_a_placeholder_signature_on_the_first_of_anothers_calls(server):
    first, second = (await sent(server, "google:m", after(*called("a", "b"))))["contents"][1]["parts"]
    assert base64.b64decode(first["thoughtSignature"]) == b"skip_thought_signature_validator"
    assert "thoughtSignature" not in second


async def test_geminis_signed_parts_are_never_merged(server):
    parts = [{"text": "a"}, {"text": "b"}, {"text": "", "thoughtSignature": "S"}, {"text": "c"}]
    server.script(
        sse(
            *({"candidates": [{"content": {"parts": [p]}}]} for p in parts),
            {"candidates": [{"finishReason": "STOP"}]},
        ),
        gemini(),
    )
    model = server.model("google:m")
    await model.complete(after((await model.complete(HI)).message, Message("user", "More")))
    assert server.bodies[1]["contents"][1]["parts"] == [{"text": "ab"}, *parts[2:]]


async def test_gemini_behind_chat_completions_gets_its_signature_back(server):
    extra = {"google": {"thought_signature": "S"}}
    server.script(Response({"choices": [{"message": {"tool_calls": [CALL | {"extra_content": extra}]}}]}))
    message = (await server.model("openai-chat:gemini-3-flash").complete(HI)).message
    body = await sent(
        server, "openai-chat:gemini-3-flash", after(message, Message("tool", "2"), *called("x"))
    )
    own, foreign = (body["messages"][i]["tool_calls"][0]["extra_content"] for i in (1, 3))
    assert own == extra and foreign["google"]["thought_signature"] not in ("", "S")


async def test_deepseek_gets_a_reasoning_field_on_calls_that_it_did_not_make(server):
    assert (await sent(server, "deepseek:m", after(*called("a"))))["messages"][1]["reasoning_content"] == ""
    assert (
        "reasoning_content" not in (await sent(server, "openai-chat:m", after(*called("a"))))["messages"][1]
    )


async def test_responses_keeps_phase_and_leaves_out_reasoning_that_was_not_stored(server):
    text = {"type": "message", "id": "m", "phase": "final_answer", "content": [{"text": "Hello"}]}
    server.script(Response({"output": [{"type": "reasoning", "id": "rs", "summary": []}, text]}), responses())
    model = server.model("openai:gpt-5")
    await model.complete(after((await model.complete(HI)).message, Message("user", "More")))
    assert server.bodies[1]["store"] is False
    assert server.bodies[1]["input"][1:-1] == [
        {"role": "assistant", "content": "Hello", "phase": "final_answer"}
    ]


async def test_a_paused_turn_is_continued_with_the_servers_own_tool_blocks(server):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}}
    blocks = [{"type": "text", "text": "Searching. "}, search]
    usage = {"input_tokens": 3, "output_tokens": 2}
    server.script(
        Response({"content": blocks, "stop_reason": "pause_turn", "usage": usage}), anthropic("Found.")
    )
    reply = await server.model("anthropic:m").complete(HI)
    assert (reply.message.text, reply.message.calls) == ("Searching. Found.", ())
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (13, 7)
    assert server.bodies[1]["messages"][-1] == {"role": "assistant", "content": blocks}


@pytest.mark.parametrize(
    ("prefix", "path", "kinds"),
    [
        ("openai-chat", ("messages", "content"), ["image_url", "file", "text"]),
        ("openai", ("input", "content"), ["input_image", "input_file", "input_text"]),
        ("anthropic", ("messages", "content"), ["image", "document", "text"]),
        ("google", ("contents", "parts"), ["inlineData", "inlineData", "text"]),
    ],
)
async def test_images_and_pdfs_are_sent_also_from_a_tool(server, prefix, path, kinds):
    call = Message("assistant", calls=(ToolCall("scan"),))
    prompt = after(call, Message("tool", "Scanned", files=(PNG,)), Message("user", "Read", files=(PDF,)))
    parts = (await sent(server, f"{prefix}:m", prompt))[path[0]][-1][path[1]][-3:]
    assert [part.get("type") or next(iter(part)) for part in parts] == kinds
    assert PNG.data in json.dumps(parts[0]) and PDF.data in json.dumps(parts[1])


@pytest.mark.parametrize(
    ("spec", "file", "advice"),
    [
        ("deepseek:m", PNG, "images=True"),
        ("qwen:m", PDF, "pdfs=True"),
        ("openai:m", File("audio/wav", ""), "image or a PDF"),
    ],
)
async def test_a_file_that_the_endpoint_cannot_take_is_refused_before_sending(server, spec, file, advice):
    with pytest.raises(ModelError, match=advice):
        await server.model(spec).generate("What is this?", files=[file])
    assert server.requests == []


def test_a_files_type_comes_from_its_content(tmp_path):
    (tmp_path / "photo.png").write_bytes(b"\xff\xd8\xff\xe0")
    (tmp_path / "notes.pdf").write_bytes(b"plain words")
    assert File.from_path(tmp_path / "photo.png") == File("image/jpeg", "/9j/4A==", "photo.png")
    with pytest.raises(CallboardError, match=r"notes\.pdf is not a PDF"):
        File.from_path(tmp_path / "notes.pdf")
    with pytest.raises(CallboardError, match="Cannot read"):
        File.from_path(tmp_path / "missing.png")


@every_protocol
async def test_a_request_is_the_same_whatever_was_sent_before_it(server, prefix):
    kinds = [
        *called("a", "a"),
        *called("b"),
        *(Message(role, text) for role in ("user", "assistant") for text in ("One.", "")),
    ]
    model, messages, chance = server.model(f"{prefix}:m", cache=True), (), random.Random(1)
    for _ in range(20):
        kept = len(messages) - (chance.random() < 0.2)
        messages = (*messages[:kept], *chance.choices(kinds, k=chance.randint(1, 2)))
        server.script(REPLIES[prefix]("Hello"))
        await model.complete(Prompt(messages=messages))
        await asyncio.create_task(model.complete(Prompt(messages=messages)))  # which has sent nothing yet
        assert server.requests[-1].body == server.requests[-2].body
