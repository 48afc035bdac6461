"""The same reply in each protocol, so that one test covers all four."""

import json

from callboard.models import Message, Prompt, ToolSpec
from tests.models.server import Response, chat, sse

HI = Prompt(messages=(Message("user", "Hi"),))
ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {"a": {"type": "integer"}}})


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def openai_chat(text="", calls=(), cut=False):
    return chat(text, calls, finish="length" if cut else None)


def responses(text="", calls=(), cut=False):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}] if text else []
    for index, (name, arguments) in enumerate(calls):
        output.append(
            {"type": "function_call", "call_id": f"c{index}", "name": name, "arguments": _json(arguments)}
        )
    status = "incomplete" if cut else "completed"
    whole = {"status": status, "output": output, "usage": {"input_tokens": 10, "output_tokens": 5}}
    stream = sse(
        *({"type": "response.output_text.delta", "output_index": 0, "delta": each} for each in _pieces(text)),
        *(
            {"type": "response.output_item.done", "output_index": i, "item": item}
            for i, item in enumerate(output)
        ),
        {"type": f"response.{status}", "response": whole},
    )
    return lambda body: stream if body.get("stream") else Response(whole)


def anthropic(text="", calls=(), cut=False):
    stop = {"stop_reason": "max_tokens" if cut else "tool_use" if calls else "end_turn"}
    blocks = [{"type": "text", "text": text}] if text else []
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ]
    for each in _pieces(text):
        events.append(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": each}}
        )
    for index, (name, arguments) in enumerate(calls, 1):
        block = {"type": "tool_use", "id": f"t{index}", "name": name, "input": {}}
        blocks.append(block | {"input": arguments})
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        for each in _pieces(_json(arguments)):
            piece = {"type": "input_json_delta", "partial_json": each}
            events.append({"type": "content_block_delta", "index": index, "delta": piece})
    events += [
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]
    whole = {"content": blocks, **stop, "usage": {"input_tokens": 10, "output_tokens": 5}}
    return lambda body: sse(*events) if body.get("stream") else Response(whole)


def gemini(text="", calls=(), cut=False):
    """Always as events, since this protocol's request body does not say whether it is streamed."""
    parts = [{"text": each} for each in _pieces(text)]
    parts += [{"functionCall": {"name": name, "args": arguments}} for name, arguments in calls]
    end = {
        "candidates": [{"finishReason": "MAX_TOKENS" if cut else "STOP"}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
    }
    return lambda _: sse(*({"candidates": [{"content": {"parts": [part]}}]} for part in parts), end)


REPLIES = {"openai-chat": openai_chat, "openai": responses, "anthropic": anthropic, "google": gemini}
