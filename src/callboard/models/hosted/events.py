"""A response's bytes as JSON values, whether they are server-sent events or one document.

The content decides which, because servers answer a streamed request with plain JSON, and the reverse.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from callboard.base.values import TOO_DEEP
from callboard.models.base import ModelError, UnavailableError
from callboard.models.hosted.failures import Failure

DONE = object()
_MOST_BYTES = 128 * 2**20
_EVENT_FIELDS = (b"data:", b"event:", b"id:", b"retry:")
# A character that a string ends in the middle of, and the rest of one that a string begins with.
_CUT = re.compile(rb'(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})(?=")')
_REST = re.compile(rb'(?<=")[\x80-\xbf]')


class Decoder:
    def __init__(self) -> None:
        self.is_stream = False
        self._size = 0
        self._buffer = bytearray()
        self._in_document = False
        self._data = bytearray()
        self._cut = b""

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """The events that `chunk` completes."""
        self._size += len(chunk)
        if self._size > _MOST_BYTES:
            raise Failure(ModelError, f"The reply is larger than {_MOST_BYTES >> 20} MB")
        self._buffer += chunk
        if self._in_document or not (b"\n" in chunk or b"\r" in chunk):
            return
        lines = self._buffer.splitlines(keepends=True)
        # A final CR may be half of a CRLF.
        self._buffer = bytearray() if lines[-1].endswith(b"\n") else lines.pop()
        for index, raw in enumerate(lines):
            line = bytes(raw).removeprefix(b"\xef\xbb\xbf").strip()
            self.is_stream = self.is_stream or line.startswith(_EVENT_FIELDS)
            if self.is_stream:
                yield from self._read_line(line)
            elif line and not line.startswith(b":"):
                self._in_document = True
                self._buffer = bytearray().join([*lines[index:], self._buffer])
                return

    def finish(self) -> Iterator[Any]:
        """The last event, or the document."""
        yield from self.feed(b"\n\n")
        if not self.is_stream:
            yield _parse(bytes(self._buffer).strip())

    def _rejoined(self, data: bytes) -> bytes:
        """A server that streams tokens as bytes can split one character between two events."""
        if data.isascii():
            return data
        if self._cut and (rest := _REST.search(data)):
            data = data[: rest.start()] + self._cut + data[rest.start() :]
        cut = _CUT.search(data)
        self._cut = cut[0] if cut else b""
        return data[: cut.start()] + data[cut.end() :] if cut else data

    def _read_line(self, line: bytes) -> Iterator[Any]:
        if line.startswith(b"data:"):
            starts_event = not self._data
            self._data += self._rejoined(line[5:].strip())
            if self._data == b"[DONE]":
                self._data.clear()
                yield DONE
            elif starts_event and self._data.endswith(b"}"):
                # Not waiting for the blank line, which some servers leave out.
                try:
                    event = json.loads(self._data.decode(errors="replace"))
                except (ValueError, RecursionError):
                    return
                self._data.clear()
                yield event
        elif line and not line.startswith((b":", *_EVENT_FIELDS)):
            if self._data or line.startswith((b"{", b"[")):
                self._data += line  # an error, written into the stream as bare JSON
        elif not line and self._data:
            data, self._data = bytes(self._data), bytearray()
            yield _parse(data)


def _parse(data: bytes) -> Any:
    text = data.decode("utf-8-sig", errors="replace")
    try:
        return json.loads(text)
    except RecursionError:
        raise Failure(ModelError, f"The reply {TOO_DEEP}") from None
    except ValueError:
        if not text or text[0] in "{[":
            raise Failure(UnavailableError, "The reply broke off before its end") from None
        raise Failure(
            ModelError, f"The reply is not JSON, so is the address right? {text[:4000]!r}"
        ) from None
