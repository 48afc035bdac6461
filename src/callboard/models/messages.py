"""What goes to a model and what comes back, in a form that belongs to no provider.

A `Message` is stored in the journal as JSON, so a new field needs a default.
"""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from callboard.base.errors import CallboardError
from callboard.journal.budget import Usage

Json = dict[str, Any]

REMINDER = "<context>"  # it opens a user message that the application wrote, and that the next turn will lack
_MEDIA_TYPES = {
    b"%PDF": "application/pdf",
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"WEBP": "image/webp",
}


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's wish to call a tool."""

    name: str
    arguments: Json = field(default_factory=dict)
    id: str = ""  # the provider's; it may be empty, and may recur in a conversation
    malformed: str | None = None  # what the model wrote, if that was not a JSON object


@dataclass(frozen=True, slots=True)
class File:
    """An image or a PDF."""

    media_type: str
    data: str = field(repr=False)  # base64
    name: str = ""

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "") -> "File":
        """The media type comes from the content, because providers refuse a file whose type is wrong."""
        start = content[8:12] if content.startswith(b"RIFF") else content[:4]
        for mark, media_type in _MEDIA_TYPES.items():
            if start.startswith(mark):
                return cls(media_type, base64.b64encode(content).decode(), name)
        raise CallboardError(
            f"{name or 'The content'} is not a PDF, PNG, JPEG, GIF or WebP file. "
            "Convert it, or put its text in the message."
        )

    @classmethod
    def from_path(cls, path: str | Path) -> "File":
        try:
            return cls.from_bytes(Path(path).expanduser().read_bytes(), Path(path).name)
        except OSError as error:
            raise CallboardError(f"Cannot read {path}: {error.strerror}.") from error


@dataclass(frozen=True, slots=True)
class Message:
    """One message. An assistant's calls are followed by one `tool` message each, in the same order."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    files: tuple[File, ...] = ()
    reasoning: str = ""  # readable, for traces
    native: Json | None = None  # signatures and the like, to be returned to their provider
    is_error: bool = False  # for a tool message: the call failed


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: Json


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request to a model."""

    system: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    output_schema: Json | None = None  # a reply without calls must be JSON of this shape
    stop: tuple[str, ...] = ()  # a hint: endpoints without stop sequences ignore it


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's answer to one prompt."""

    message: Message
    usage: Usage = field(default_factory=lambda: Usage(input_tokens=None, output_tokens=None, cost=None))
    truncated: bool = False  # the output limit cut it short, so its calls must not run
    model: str = ""  # which model answered, where there is a choice
    cache_written: int = 0  # how many of the input tokens were written to the provider's cache
