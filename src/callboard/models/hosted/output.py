"""Typed output: asks by the best means that the endpoint has, and leaves the JSON in the reply's text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from callboard.base.values import dumps
from callboard.models.hosted import schemas
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.parts import Part, as_written
from callboard.models.mending import read_arguments
from callboard.models.messages import Json, Message, Prompt, ToolSpec

_WRAPPER = "result"
_FENCED = re.compile(r"```[A-Za-z]*\s(.*)```", re.DOTALL)


class Shaping:
    """One prompt's system message, tools and response format, as the endpoint is to get them."""

    def __init__(self, prompt: Prompt, endpoint: Endpoint) -> None:
        self._dialect = endpoint.options.schemas
        self._names = endpoint.options.parameter_names
        self._aliases: dict[str, str] = {}  # for parameters whose names the endpoint refuses
        self.system = prompt.system
        self.tools = [self._fitted(tool) for tool in prompt.tools]
        self.schema: Json | None = None  # for the endpoint to enforce
        self.json_mode = False
        self.typed = False  # the reply's text is to be tidied into JSON
        self._answer_tool = ""
        self.asks_twice = False  # in the system text, and with a response format that can be done without
        self._wrapped = False
        self._strict = False
        if endpoint.options.tools == "grammar":
            self.schema = prompt.output_schema  # which the system text has described already
        elif prompt.output_schema is not None:
            self.typed = True
            self._ask_for(prompt.output_schema, endpoint)

    def named_schema(self) -> Json | None:
        return self.schema and {"name": "answer", "schema": self.schema, "strict": self._strict}

    def as_sent(self, messages: Sequence[Message]) -> Sequence[Message]:
        def renamed(message: Message) -> Message:
            calls = (replace(c, arguments=_renamed(c.arguments, self._aliases)) for c in message.calls)
            return replace(message, calls=tuple(calls))

        return tuple(map(renamed, messages) if self._aliases else messages)

    def finish(self, parts: list[Part]) -> list[Part]:
        names = {alias: name for name, alias in self._aliases.items()}
        for part in parts:
            if names and part.kind == "call":
                with suppress(ValueError):
                    part.arguments = _renamed(read_arguments(as_written(part.arguments)), names)
        if not self.typed:
            return parts
        answers = [part for part in parts if part.kind == "call" and part.name == self._answer_tool != ""]
        parts = [part for part in parts if part not in answers]
        if any(part.kind == "call" for part in parts):
            return parts  # an answer given before the tools' results is only a guess
        texts = [part for part in parts if part.kind == "text"]
        # Some models say what they are about to do before they answer.
        final = [part for part in texts if part.native.get("phase") != "commentary"]
        text = as_written(answers[0].arguments) if answers else "".join(part.text for part in final)
        answer = Part("text", self._json_in(text), texts[-1].native if texts else {})
        return [*(part for part in parts if part.kind == "block"), answer]

    def _ask_for(self, schema: Json, endpoint: Endpoint) -> None:
        schema = schemas.open_root(schema)
        self._wrapped = schema.get("type") != "object"
        if self._wrapped:
            schema = schemas.wrap(schema, _WRAPPER)
        options = endpoint.options
        means: str = options.output_with_tools if self.tools else options.output
        if means.startswith("schema"):
            is_claude = endpoint.protocol == "anthropic"
            closed = None if self._dialect == "gemini" else schemas.strict(schema, recursion=not is_claude)
            most = options.max_unions
            is_too_hard = most is not None and (not most or schemas.unions(closed or schema) > most)
            if is_too_hard or (is_claude and closed is None):
                means = "tool"
            else:
                self.schema = closed or schemas.for_endpoint(schema, self._dialect)
                self._strict = closed is not None
        self.json_mode = means == "json"
        if means == "tool":
            self._answer_tool = "final_answer"
            while any(tool.name == self._answer_tool for tool in self.tools):
                self._answer_tool += "_"
            self.tools.append(self._fitted(ToolSpec(self._answer_tool, "Give the final answer.", schema)))
            self._instruct(f"When you have the final answer, give it by calling {self._answer_tool}.")
        elif means != "schema":
            self.asks_twice = means != "prompt"
            self._instruct(
                f"Give your final answer as json alone, matching this JSON Schema:\n{dumps(schema)}"
            )

    def _fitted(self, tool: ToolSpec) -> ToolSpec:
        parameters = schemas.for_endpoint(tool.parameters, self._dialect)
        return replace(tool, parameters=schemas.with_names(parameters, self._names, self._aliases))

    def _instruct(self, text: str) -> None:
        self.system = f"{self.system}\n\n{text}" if self.system else text

    def _json_in(self, text: str) -> str:
        """The JSON in a reply, without its code fence or the words around it; else the reply as it is."""
        fenced = _FENCED.search(text)
        brackets = [("{", "}"), ("[", "]")] if self._wrapped else [("{", "}")]
        spans = sorted((text.find(opening), text.rfind(closing)) for opening, closing in brackets)
        bracketed = next((text[start : end + 1] for start, end in spans if start >= 0), "")
        for candidate in (text, fenced[1] if fenced else "", bracketed):
            try:
                value = json.loads(candidate)
                if self._wrapped and isinstance(value, dict) and list(value) == [_WRAPPER]:
                    return dumps(value[_WRAPPER])
            except (ValueError, RecursionError):
                continue
            return candidate.strip()
        return text


def _renamed(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value
