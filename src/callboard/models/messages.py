"""What goes to a model and what comes back, in a form that belongs to no provider.

A `Message` is stored in the journal as JSON, so a new field needs a default.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from callboard.core.usage import Usage


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's wish to call a tool."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""  # the provider's; it may be empty, and may recur in a conversation
    malformed: str | None = None  # what the model wrote, if that was not a JSON object


@dataclass(frozen=True, slots=True)
class File:
    """An image or a PDF."""

    media_type: str
    data: str  # base64
    name: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    """One message. An assistant's calls are followed by one `tool` message each, in the same order."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    files: tuple[File, ...] = ()
    reasoning: str = ""  # readable, for traces
    native: dict[str, Any] | None = None  # signatures and the like, to be returned to their provider
    is_error: bool = False  # for a tool message: the call failed


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request to a model."""

    system: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None  # a reply without calls must be JSON of this shape
    stop: tuple[str, ...] = ()  # a hint: endpoints without stop sequences ignore it


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's answer to one prompt."""

    message: Message
    usage: Usage = field(default_factory=lambda: Usage(input_tokens=None, output_tokens=None, cost=None))
    truncated: bool = False  # the output limit cut it short, so its calls must not run
    model: str = ""  # which model answered, where there is a choice
