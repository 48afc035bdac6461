"""Tool calls and typed output for a model that can only chat, held to a JSON schema by a grammar.

With tools, each answer is `{"function": NAME, "arguments": {...}}` or `{"reply": ANSWER}`. The wording is
short because small models read slowly. A reply is not listed among the functions because, listed there,
it draws them away from every real one.

Two things in an instruction are taken further than words can go. Lines like `TEXT -> tool {"x": 1}` become
turns of the conversation, which a small model copies far better than it follows a description. And
`CALLS_ONLY` is enforced by the grammar, for agents whose tools word their own replies.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from callboard.base.values import dumps
from callboard.models.base import OnText
from callboard.models.hosted.schemas import inline, open_root
from callboard.models.mending import read_arguments
from callboard.models.messages import REMINDER, Json, Message, Prompt, Reply, ToolCall, ToolSpec

CALLS_ONLY = "Answer only with a function call."

_EXAMPLE = re.compile(r"^(.+?) -> ([\w-]+) (\{.*\})$\n?", re.MULTILINE)
# An agent that only calls is not shown these. With each new one it would read all its examples again.
_OLD_RESULTS = re.compile(
    r"\n\n(?:Already done in this conversation|What has since become of earlier calls):(?:\n- .*)+"
)
_REPLY_START = re.compile(r'\s*\{\s*"reply"\s*:\s*')
# The whole characters of a JSON string that may be unfinished. Half a surrogate pair is not one.
_STRING_SO_FAR = re.compile(
    r'"(?:[^"\\]|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*'
)


class Exchange(NamedTuple):
    """What the user said, and all that followed until they spoke again."""

    said: list[Message]  # their message, after the application's reminder if there is one
    steps: list[tuple[ToolCall, Message]]  # each call with its result
    replies: list[Message]


def system_text(prompt: Prompt) -> str:
    """The instruction, followed by one line for each tool and the form of an answer."""
    shape = None if prompt.output_schema is None else _shape(_flat(prompt.output_schema))
    instruction = split_examples(prompt)[0]
    parts = [_OLD_RESULTS.sub("", instruction) if _calls_only(prompt) else instruction]
    if prompt.tools:
        parts.append("\n".join(["Functions:", *map(_signature, prompt.tools)]))
        form = 'Answer with one call as JSON: {"function": name, "arguments": {...}}.'
        reply = f' When you have the result, or no function fits: {{"reply": {shape or "text"}}}'
        parts.append(form if _calls_only(prompt) else form + reply)
    elif prompt.output_schema is not None:
        parts.append(answer_form(prompt.output_schema))
    return "\n\n".join(filter(None, parts))


def answer_form(schema: Json) -> str:
    return f"Answer with JSON of this form: {_shape(_flat(schema))}"


def chat_messages(prompt: Prompt) -> list[dict[str, str]]:
    def turn(item: Message | ToolCall) -> tuple[str, str]:
        if isinstance(item, ToolCall):
            return "assistant", spaced_json({"function": item.name, "arguments": item.arguments})
        if item.role == "assistant":
            return "assistant", spaced_json({"reply": item.text}) if prompt.tools else item.text
        return "user", item.text

    return alternating([turn(item) for item in (*split_examples(prompt)[1], *_history(prompt))])


def alternating(said: list[tuple[str, str]]) -> list[dict[str, str]]:
    """Turns that start and end with the user and alternate, as strict templates demand."""
    if not said or said[0][0] != "user":
        said = [("user", "Begin."), *said]
    if said[-1][0] != "user":
        said = [*said, ("user", "Continue.")]
    return [
        {"role": role, "content": "\n\n".join(text for _, text in run)}
        for role, run in groupby(said, key=lambda turn: turn[0])
    ]


def answer_schema(prompt: Prompt) -> Json | None:
    """What the grammar must allow, or None if the answer is free text."""
    if not prompt.tools:
        return None if prompt.output_schema is None else closed(prompt.output_schema)
    tools, may_reply = list(prompt.tools), True
    if _calls_only(prompt):
        # A call that has not ended the turn was handed back, and making it again would only loop.
        steps = exchanges(prompt)[-1].steps
        done = {call.name for call, result in steps if not result.is_error}
        tools = [tool for tool in tools if tool.name not in done]
        may_reply = not tools or bool(steps and steps[-1][1].is_error)
        if tools and may_reply:
            # "Call identify first" shows a way on, which is neither words nor the same call again.
            refused, error = steps[-1]
            others = [tool for tool in tools if tool.name != refused.name]
            if any(re.search(rf"\b[Cc]all {re.escape(tool.name)}\b", error.text) for tool in others):
                tools, may_reply = others, False
    choices = [call_fields(tool, "function") for tool in tools]
    if may_reply:
        choices.append(
            {"reply": {"type": "string"} if prompt.output_schema is None else prompt.output_schema}
        )
    return one_of(choices)


def call_fields(tool: ToolSpec, name_field: str) -> Json:
    return {name_field: {"const": tool.name}, "arguments": {"type": "object", **tool.parameters}}


def one_of(choices: list[Json]) -> Json:
    """The schema of an object that has the fields of one choice."""
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {k: closed(v, f"#/anyOf/{i}/properties/{k}") for k, v in choice.items()},
                "required": list(choice),
                "additionalProperties": False,
            }
            for i, choice in enumerate(choices)
        ]
    }


def read_answer(prompt: Prompt, output: str) -> Message:
    """The message that `output` stands for. A call that was cut short is malformed, never repaired."""
    if not prompt.tools:
        return Message("assistant", output)
    try:
        answer = read_arguments(output)
    except ValueError:
        answer = None
    match answer:
        case {"function": str(name), "arguments": dict(arguments)}:
            return Message("assistant", calls=(ToolCall(name, arguments),))
        case {"reply": reply}:
            is_text = prompt.output_schema is None and isinstance(reply, str)
            return Message("assistant", reply if is_text else dumps(reply))
    if name_so_far := re.match(r'\s*\{\s*"function"\s*:\s*"([^"]*)', output):
        return Message("assistant", calls=(ToolCall(name_so_far[1], malformed=output),))
    return Message("assistant", text_so_far(prompt, output) if _REPLY_START.match(output) else output)


def text_so_far(prompt: Prompt, output: str) -> str:
    """How the message's text begins, judging by an unfinished output. For streaming."""
    if not prompt.tools:
        return output
    start = _REPLY_START.match(output) if prompt.output_schema is None else None
    string = _STRING_SO_FAR.match(output, start.end()) if start else None
    return str(json.loads(string[0] + '"', strict=False)) if string else ""


async def complete(
    chat: Callable[[Prompt, OnText | None], Awaitable[Reply]], prompt: Prompt, on_text: OnText | None
) -> Reply:
    """Answer through `chat`: an endpoint that has no tool calls, but can hold its output to a schema."""
    output, shown = "", ""

    def show(text: str) -> None:
        nonlocal shown
        if on_text and len(text) > len(shown):
            on_text(text[len(shown) :])
            shown = text

    def on_output(piece: str) -> None:
        nonlocal output
        output += piece
        show(text_so_far(prompt, output))

    reply = await chat(_without_tools(prompt), on_output if on_text else None)
    message = read_answer(prompt, reply.message.text)
    show(message.text)
    return replace(reply, message=replace(message, reasoning=reply.message.reasoning))


def _without_tools(prompt: Prompt) -> Prompt:
    messages = [
        Message("user" if turn["role"] == "user" else "assistant", turn["content"])
        for turn in chat_messages(prompt)
    ]
    messages[-1] = replace(messages[-1], files=tuple(file for each in prompt.messages for file in each.files))
    return Prompt(system_text(prompt), tuple(messages), (), answer_schema(prompt), prompt.stop)


def _calls_only(prompt: Prompt) -> bool:
    return bool(prompt.tools) and CALLS_ONLY in prompt.system


def split_examples(prompt: Prompt) -> tuple[str, list[Message | ToolCall]]:
    """The instruction without its examples, and those as turns."""
    turns: list[Message | ToolCall] = []

    def take(line: re.Match[str]) -> str:
        with suppress(ValueError):
            if any(tool.name == line[2] for tool in prompt.tools):
                turns.extend([Message("user", line[1]), ToolCall(line[2], json.loads(line[3]))])
                return ""
        return line[0]

    rest = _EXAMPLE.sub(take, prompt.system)
    return re.sub(r"\n{3,}", "\n\n", rest).strip() if turns else rest, turns


def exchanges(prompt: Prompt) -> list[Exchange]:
    found = [Exchange([], [], [])]
    unanswered: list[ToolCall] = []
    for message in prompt.messages:
        said, steps, replies = found[-1]
        if message.role == "user" and said and not (typed(said) or steps or replies):
            said.append(message)
        elif message.role == "user":
            found.append(Exchange([message], [], []))
        elif message.role == "tool":
            call = unanswered.pop(0) if unanswered else ToolCall("unknown")
            label = "Error from" if message.is_error else "Result of"
            steps.append((call, replace(message, text=f"{label} {call.name}: {message.text}")))
        elif message.calls:
            unanswered = list(message.calls)
        else:
            replies.append(message)
    return found


def typed(messages: Iterable[Message]) -> list[str]:
    """The user's own words, without what the application recalls in their turn."""
    return [each.text for each in messages if each.role == "user" and not each.text.startswith(REMINDER)]


def _history(prompt: Prompt) -> list[Message | ToolCall]:
    """Each call comes just before its result, since the model itself makes one at a time."""
    history: list[Message | ToolCall] = []
    names = {tool.name for tool in prompt.tools}
    everything = exchanges(prompt)
    for exchange in everything:
        said, steps, replies = exchange
        if _calls_only(prompt) and steps:
            # Such an agent is not shown old results or other agents' calls, which it would echo.
            own = [step for step in steps if step[0].name in names]
            if exchange is not everything[-1]:
                history += [*said, own[-1][0]] if own else []
                continue
            was_handed_over = steps[-1][0].name not in names
            steps, replies = [] if was_handed_over else own, []
        history += [*said, *(part for step in steps for part in step), *replies]
    return history


def spaced_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # with the spaces that models are used to


def closed(schema: Any, place: str = "#") -> Any:
    """`schema` with its references valid at `place`, and no room for fields that it does not name."""
    if isinstance(schema, list):
        return [closed(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {k: v if k in ("const", "enum") else closed(v, place) for k, v in schema.items() if k != "$id"}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = place + reference[1:]
    if schema.get("type") == "object" and "properties" in schema:
        moved.setdefault("additionalProperties", False)
    return moved


def _flat(schema: Json) -> Json:
    return inline(open_root(schema))


def _signature(tool: ToolSpec) -> str:
    line = f"{tool.name}({_fields(_flat(tool.parameters))})"
    return " ".join(f"{line}: {tool.description}".split()) if tool.description else line


def _fields(schema: Json) -> str:
    """Like `city, days?: integer (how far ahead)`. A string's type goes without saying."""
    fields = []
    for name, field in schema.get("properties", {}).items():
        shape = _shape(field)
        text = name + ("" if name in schema.get("required", ()) else "?")
        text += "" if shape in ("string", "string|null") else f": {shape}"
        note = field.get("description") if isinstance(field, dict) else None
        fields.append(f"{text} ({note})" if note else text)
    return ", ".join(fields)


def _shape(schema: Any) -> str:
    match schema:
        case {"const": value}:
            return dumps(value)
        case {"enum": values}:
            return "|".join(map(dumps, values))
        case {"anyOf": choices} | {"oneOf": choices}:
            return "|".join(map(_shape, choices))
        case {"properties": _}:
            return f"{{{_fields(schema)}}}"
        case {"items": items}:
            return f"[{_shape(items)}]"
        case {"type": kind}:
            return str(schema.get("format", kind)) if isinstance(kind, str) else "|".join(kind)
    return "any"
