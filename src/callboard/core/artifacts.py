"""Files that are stored once with a run, and passed around by reference."""

import hashlib
import mimetypes
from pathlib import Path

from callboard.base.errors import CallboardError
from callboard.core.execution import Execution
from callboard.journal.records import Artifact, Run
from callboard.journal.store import Journals

MOST_BYTES = 100 * 2**20
# An id has no digits, so that no redaction takes a part of it for a phone number.
_LETTERS = str.maketrans("0123456789", "ghjkmnpqrs")
_TYPES = {".md": "text/markdown", ".webp": "image/webp", ".jsonl": "application/jsonl"}


def describe(name: str, content: bytes | str, media_type: str | None = None) -> tuple[Artifact, bytes]:
    """The same name and content always get the same id, so saving again is harmless."""
    if not isinstance(content, bytes | str):
        raise CallboardError(f"An artifact holds bytes or text, not a {type(content).__name__}.")
    if not isinstance(name, str) or not name.strip(". ") or not name.isprintable() or set(name) & set("/\\"):
        raise CallboardError(f"{name!r} cannot name an artifact. Use a file name without a folder.")
    data = content.encode(errors="replace") if isinstance(content, str) else content
    check_size(name, len(data))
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


async def find(store: Journals, run: Run, artifact: Artifact | str) -> tuple[Artifact, bytes]:
    wanted = artifact.id if isinstance(artifact, Artifact) else str(artifact)
    found = await store.artifact(run.app, run.session, wanted)
    if found is None:
        raise CallboardError(f"There is no artifact {wanted!r} in this session.")
    return found


def check_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise CallboardError(
            f"{name} has {size / 2**20:.0f} MB, and an artifact at most {MOST_BYTES // 2**20}. "
            "Keep the file elsewhere, and pass its address."
        )
