"""Files that are stored once with a run, and passed around by reference."""

import hashlib
import mimetypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

from callboard.core.errors import CallboardError
from callboard.core.execution import Execution
from callboard.core.records import Artifact, Run
from callboard.core.store import Store

Attachment = str | os.PathLike[str] | tuple[str, bytes]
MOST_BYTES = 100 * 2**20
# An id has no digits, so that no redaction takes a part of it for a phone number.
_LETTERS = str.maketrans("0123456789", "ghjkmnpqrs")
_MENTION = re.compile(r"^\[Attached: .*, artifact (art_[a-s]{20})\]$", re.MULTILINE)
_TYPES = {".md": "text/markdown", ".webp": "image/webp", ".jsonl": "application/jsonl"}


def describe(name: str, content: bytes | str, media_type: str | None = None) -> tuple[Artifact, bytes]:
    """The same name and content always get the same id, so saving again is harmless."""
    if not isinstance(content, bytes | str):
        raise CallboardError(f"An artifact holds bytes or text, not a {type(content).__name__}.")
    if not isinstance(name, str) or not name.strip(". ") or not name.isprintable() or set(name) & set("/\\"):
        raise CallboardError(f"{name!r} cannot name an artifact. Use a file name without a folder.")
    data = content.encode(errors="replace") if isinstance(content, str) else content
    _check_size(name, len(data))
    guess = _TYPES.get(Path(name).suffix.lower()) or mimetypes.guess_type(name)[0]
    fallback = "text/plain" if isinstance(content, str) else "application/octet-stream"
    mark = hashlib.sha256(name.encode() + b"\0" + data).hexdigest()[:20].translate(_LETTERS)
    return Artifact(f"art_{mark}", name, media_type or guess or fallback, len(data)), data


async def save(
    execution: Execution, name: str, content: bytes | str, media_type: str | None = None
) -> Artifact:
    artifact, data = describe(name, content, media_type)
    await execution.store.put_artifact(execution.run, artifact, data)
    return artifact


async def read(execution: Execution, artifact: Artifact | str) -> bytes:
    return (await find(execution.store, execution.run, artifact))[1]


async def find(store: Store, run: Run, artifact: Artifact | str) -> tuple[Artifact, bytes]:
    wanted = artifact.id if isinstance(artifact, Artifact) else str(artifact)
    found = await store.artifact(run.app, run.session, wanted)
    if found is None:
        raise CallboardError(f"There is no artifact {wanted!r} in this session.")
    return found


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
        _check_size(path.name, path.expanduser().stat().st_size)
        return describe(path.name, path.expanduser().read_bytes())
    except OSError as error:
        raise CallboardError(f"Cannot attach {path}: {error.strerror}.") from None


def _check_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise CallboardError(
            f"{name} has {size / 2**20:.0f} MB, and an artifact at most {MOST_BYTES // 2**20}. "
            "Keep the file elsewhere, and pass its address."
        )
