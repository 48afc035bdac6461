"""One user's long-term memories, as code reads and writes them."""

import secrets
from collections.abc import Callable

from callboard.core.checks import check_count
from callboard.core.errors import CallboardError
from callboard.core.records import Lease
from callboard.core.shelves import Passage
from callboard.core.values import digest
from callboard.memory.index import Index, new_passage, valid_text

MAX_LENGTH = 2000


class Memories:
    """Get one from `LongTerm.of`. Each memory is a `Passage`, with an `id`, its `text` and a time, `at`."""

    def __init__(
        self, index: Index, clock: Callable[[], float], lease: Lease | None = None, key: str | None = None
    ) -> None:
        """Inside a run, `lease` stops a deleted or superseded run from writing, and `key` names the step."""
        self._index = index
        self._store, self._shelf = index.store, index.shelf
        self._clock = clock
        self._lease = lease
        self._key = key

    async def remember(self, *texts: str) -> list[Passage]:
        """Keep each text as a memory, in one transaction. A text that is there already is not kept twice."""
        key, now = self._key or secrets.token_hex(16), self._clock()
        new = [new_passage(digest(key, text, length=12), text, now) for text in map(_checked, texts)]
        return await self._store.add_passages(self._shelf, new, self._lease)

    async def recall(self, query: str = "", *, limit: int = 5) -> list[Passage]:
        """The best matches first; with no query, the newest first."""
        check_count(limit, "the limit")
        return await (self._index.search(query, limit) if query.strip() else self._index.newest(limit))

    async def all(self) -> list[Passage]:
        """Newest first."""
        return await self._index.newest(await self._store.shelf_size(self._shelf))

    async def update(self, id: str, text: str) -> bool:
        """Replace a memory's text. False if this user has no such memory."""
        new = new_passage(_checked(id, "id"), _checked(text), self._clock())
        return await self._store.replace_passage(self._shelf, new.id, new, self._lease)

    async def forget(self, id: str) -> bool:
        """False if this user has no such memory."""
        return await self._store.replace_passage(self._shelf, _checked(id, "id"), None, self._lease)


def _checked(value: str, what: str = "text") -> str:
    text = valid_text(value).strip() if isinstance(value, str) else ""
    if not text:
        raise CallboardError(f"A memory's {what} must be text that is not empty, not {value!r}.")
    if len(text) > MAX_LENGTH:
        raise CallboardError(
            f"A memory's {what} can have {MAX_LENGTH:,} characters, and this has {len(text):,}. "
            "Shorten it, or split it into separate facts."
        )
    return text
