"""Files that a caller sends with a message, and the lines by which a model can name them to a tool."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from callboard.base.errors import CallboardError
from callboard.core.artifacts import check_size, describe
from callboard.journal.records import Artifact

Attachment = str | os.PathLike[str] | tuple[str, bytes]
_MENTION = re.compile(r"^\[Attached: .*, artifact (art_[a-s]{20})\]$", re.MULTILINE)


def attached(files: Iterable[Attachment]) -> list[tuple[Artifact, bytes]]:
    """Read what a caller attaches: paths, or pairs of a name and its content."""
    if isinstance(files, str | os.PathLike):
        raise CallboardError(f"files= takes a list, as in files=[{os.fspath(files)!r}].")
    return [describe(*file) if isinstance(file, tuple) else _read_file(Path(file)) for file in files]


def with_mentions(text: str, artifacts: Iterable[Artifact]) -> str:
    """A message with a line for each file, by which a model can name it to a tool."""
    lines = (f"[Attached: {one.name}, {one.media_type}, artifact {one.id}]" for one in artifacts)
    return "\n".join([text, *lines])


def mentioned(text: str) -> list[str]:
    return _MENTION.findall(text) if "[Attached: " in text else []


def _read_file(path: Path) -> tuple[Artifact, bytes]:
    try:
        check_size(path.name, path.expanduser().stat().st_size)
        return describe(path.name, path.expanduser().read_bytes())
    except OSError as error:
        raise CallboardError(f"Cannot attach {path}: {error.strerror}.") from None
