"""ReAct: tool calls as Thought, Action and Observation in plain text, for any model that can chat."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

from callboard.base.values import as_text, dumps, too_deep
from callboard.models import Message, Model, Prompt, Reply, ToolCall, ToolSpec
from callboard.models.base import OnText


def _label(words: str) -> str:
    # As in "Action:", "Action 2：", "**Action:**" and "### Action:".
    return rf"[*#_ \t]{{0,8}}(?:{words})[ \t]{{0,3}}\d{{0,4}}[*_ \t]{{0,4}}[:：][*_]{{0,2}}"


_THOUGHT = re.compile(rf"\A\s*(?:```\w*\s*)?{_label('thought|思考|想法')}", re.IGNORECASE)
_ACTION_WORDS = "action|行动|动作"
_ACTION = re.compile(rf"^{_label(_ACTION_WORDS)}", re.IGNORECASE | re.MULTILINE)
_ACTION_MID_LINE = re.compile(rf"(?<![A-Za-z]){_label('Action|行动')}")
_BARE_JSON = re.compile(r'[{｛]\s{0,20}["“]tool_name["”]')
_FINAL = re.compile(rf"^{_label('final answer|最终答案')}", re.IGNORECASE | re.MULTILINE)
_OBSERVATION = re.compile(rf"^{_label('observation|观察|观察结果')}", re.IGNORECASE | re.MULTILINE)
_NEXT_LABEL = re.compile(
    rf"^{_label(f'observation|观察|thought|思考|{_ACTION_WORDS}')}", re.IGNORECASE | re.MULTILINE
)
_OPENING = re.compile(r"\s*(?:```\w*\s|`{1,3})?\s*")
_BRACKETS = re.compile(r"([\w.-]{1,80})[ \t]?[\[［【](.*?)[\]］】][ \t`.。]*$", re.DOTALL | re.MULTILINE)
_BRACKETS_TO_THE_END = re.compile(
    r"(finish)[ \t]?[\[［【](.*)[\]］】][ \t`.。]*$", re.DOTALL | re.MULTILINE | re.IGNORECASE
)
# A string in either kind of quotes, or one full-width mark outside strings. A string that is never
# closed matches too, or each escaped quote in it would start another search to the end.
_FULL_WIDTH = re.compile(r'"(?:[^"\\]|\\.)*+"?|“((?:[^“”]|“[^“”]*+”)*+)”|[｛｝［］：，]', re.DOTALL)


@dataclass(frozen=True)
class Action:
    name: str
    arguments: dict[str, Any] | str


def read_step(text: str) -> tuple[str, Action | None, str]:
    """The thought, the first action if it can be read, and the text up to that action's end.

    What follows is dropped: the model made up any Observation there, and all that rests on it.
    """
    made_up = _OBSERVATION.search(text)
    honest = text[: made_up.start()] if made_up else text
    label = _ACTION.search(honest) or _FINAL.search(honest) or _ACTION_MID_LINE.search(honest)
    bare = None if label else _BARE_JSON.search(honest)
    before, after = label.span() if label else (bare.start(),) * 2 if bare else (len(honest),) * 2
    thought = _THOUGHT.sub("", honest[:before]).strip().removesuffix("```json").removesuffix("```").strip()
    if label and label.re is _FINAL:
        return thought, Action("finish", honest[after:].strip()), honest.strip()
    opening = _OPENING.match(text, after)
    start = opening.end() if opening else after
    action, length = _json_action(text[start:]) or _bracket_action(text[start:]) or (None, 0)
    if action is None or start >= len(honest):
        return thought, None, honest.strip()
    written = text[: start + length].strip()
    return thought, action, written + ("\n```" if written.count("```") % 2 else "")


def _json_action(text: str) -> tuple[Action, int] | None:
    if not text.startswith(("{", "｛")):
        return None
    for candidate in (text, _FULL_WIDTH.sub(_half_width, text)):
        try:
            value, length = json.JSONDecoder(strict=False).raw_decode(candidate)
            dumps(value)  # NaN and 1e999 can be read, but not stored
        except (ValueError, RecursionError):
            continue
        name, arguments = value.get("tool_name"), value.get("parameters")
        if isinstance(name, str) and isinstance(arguments, dict | str | None) and not too_deep(arguments):
            return Action(name.strip(), arguments or {}), length
    return None


def _half_width(found: re.Match[str]) -> str:
    if found[1] is not None:
        return '"' + re.sub(r'(?<!\\)"', r'\\"', found[1]) + '"'
    return found[0] if found[0].startswith('"') else chr(ord(found[0]) - 0xFEE0)


def _bracket_action(text: str) -> tuple[Action, int] | None:
    following = _NEXT_LABEL.search(text)
    own = text[: following.start()] if following else text
    found = _BRACKETS_TO_THE_END.match(own) or _BRACKETS.match(own)
    return found and (Action(found[1], found[2].strip()), found.end())


UNREADABLE = "unreadable_action"
_FORM = 'Thought: your reasoning\nAction: {"tool_name": "NAME", "parameters": {...}}'
ADVICE = f"No action could be read in your reply. Write exactly one, in this form:\n{_FORM}"
_STOPS = ("\nObservation", "\n观察：")


class ReAct(Model):
    """Wraps a model, so that the agent loop sees ordinary tool calls and each thought as reasoning."""

    def __init__(self, inner: Model) -> None:
        self._inner = inner
        self.name = inner.name

    def accepts(self, media_type: str) -> bool:
        return self._inner.accepts(media_type)

    @property
    def priced(self) -> bool:
        return self._inner.priced

    @property
    def context_window(self) -> int | None:
        return self._inner.context_window

    def system_text(self, prompt: Prompt) -> str:
        return self._inner.system_text(Prompt(_system(prompt)))

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        reply = await self._inner.complete(Prompt(_system(prompt), _transcript(prompt.messages), stop=_STOPS))
        thought, action, written = read_step(reply.message.text)
        reasoning = "\n\n".join(filter(None, [reply.message.reasoning, thought]))
        message = _message(action, written, prompt)
        message = dataclasses.replace(message, reasoning=reasoning, native={"by": "react", "text": written})
        if on_text is not None and message.text:
            on_text(message.text)
        # What comes after a whole action is discarded, so it does not matter if that was cut off.
        return dataclasses.replace(reply, message=message, truncated=reply.truncated and action is None)


def _finish_task(prompt: Prompt) -> ToolSpec | None:
    return next((spec for spec in reversed(prompt.tools) if spec.name.rstrip("_") == "finish_task"), None)


def _system(prompt: Prompt) -> str:
    tools = [
        f"- {spec.name}: {spec.description} Parameters: {_parameters(spec.parameters)}"
        for spec in prompt.tools
    ]
    if _finish_task(prompt):
        tools.append('- ask_user: Put a question to the user. Parameters: {"question": string}')
    else:
        answer = "string" if prompt.output_schema is None else dumps(prompt.output_schema)
        tools.append(f'- finish: Give the final answer. Parameters: {{"answer": {answer}}}')
    rules = f"Work in steps. In each step write:\n{_FORM}\nThen stop. You will be given the Observation."
    return "\n\n".join(filter(None, [prompt.system, "\n".join(["Tools:", *tools]), rules]))


def _parameters(schema: dict[str, Any]) -> str:
    """Flat parameters are written as an example, which small models follow better than a schema."""
    fields = schema.get("properties", {})
    if set(schema.get("required", ())) != set(fields) or any(
        f.keys() - {"type", "description"} for f in fields.values()
    ):
        return f"JSON that fits {dumps(schema)}"
    described = (
        f'"{name}": {field.get("type", "any")}'
        + (f" ({field['description']})" if "description" in field else "")
        for name, field in fields.items()
    )
    return "{" + ", ".join(described) + "}"


def _transcript(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    plain = []
    for message in messages:
        if message.role == "tool":
            plain.append(Message("user", f"Observation: {message.text}"))
        elif message.role == "user":
            plain.append(message)
        elif message.native and message.native.get("by") == "react":
            plain.append(Message("assistant", message.native["text"] or "(nothing)"))
        else:  # another agent's, or a template's
            calls = message.calls or (ToolCall("finish", {"answer": message.text}),)
            actions = (dumps({"tool_name": call.name, "parameters": call.arguments}) for call in calls)
            plain.append(Message("assistant", "\n".join(f"Action: {action}" for action in actions)))
    return tuple(plain)


def _message(action: Action | None, written: str, prompt: Prompt) -> Message:
    if action is None:
        return Message("assistant", calls=(ToolCall(UNREADABLE, malformed=written),))
    name, given = action.name.casefold(), action.arguments
    matching = [spec for spec in prompt.tools if spec.name.casefold() == name]
    spec = next((spec for spec in matching if spec.name == action.name), matching[0] if matching else None)
    if spec is None and name in ("finish", "ask_user"):
        key = "answer" if name == "finish" else "question"
        value = (
            given.get(key, next(iter(given.values())) if len(given) == 1 else given)
            if isinstance(given, dict)
            else given
        )
        spec = _finish_task(prompt) if name == "finish" else None
        if spec is None:
            return Message("assistant", _answer(value, given, prompt))
        given = value if isinstance(value, dict) else as_text(value)
    if isinstance(given, str):  # the paper's form, which has one argument and no name for it
        schema = spec.parameters if spec else {}
        names = schema.get("required") or list(schema.get("properties", ()))[:1]
        if len(names) > 1:
            return Message("assistant", calls=(ToolCall(UNREADABLE, malformed=written),))
        given = dict.fromkeys(names, given)
    return Message("assistant", calls=(ToolCall(spec.name if spec else action.name, given),))


def _answer(value: Any, given: Any, prompt: Prompt) -> str:
    schema = prompt.output_schema
    if schema is None:
        return as_text(value)
    if isinstance(given, dict) and given.keys() <= schema.get("properties", {}).keys():
        return dumps(given)  # the fields were given as the parameters themselves
    is_json_already = isinstance(value, str) and schema.get("type") != "string"
    return value if is_json_already else dumps(value)
