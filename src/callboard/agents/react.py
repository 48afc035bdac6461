"""ReAct: tool calls as Thought, Action and Observation in plain text, for any model that can chat."""

import dataclasses
from typing import Any

from callboard.agents.react_text import Action, read_step
from callboard.core.values import as_text, dumps
from callboard.models import Message, Model, Prompt, Reply, ToolCall, ToolSpec
from callboard.models.base import OnText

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
