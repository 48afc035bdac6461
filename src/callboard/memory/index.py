"""One shelf of the store, searched by its words and, with an embedder, by meaning."""

import asyncio
import logging
import weakref
from collections import defaultdict
from typing import Any, Protocol

from callboard.core.context import Context
from callboard.core.errors import CallboardError, StoreError
from callboard.core.execution import Services
from callboard.core.shelves import Passage, Shelf, Shelves
from callboard.core.words import words
from callboard.memory.ranking import by_text
from callboard.models import Embedder

log = logging.getLogger("callboard")
_EMBED_AT_ONCE = 64
_FUSION_DEPTH = 20
_FUSION_DAMPING = 60  # the usual constant of reciprocal rank fusion
_locks: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()


class App(Protocol):
    """A Runner, which lies above this layer."""

    app: str
    _services: Services


class Index:
    def __init__(self, store: Shelves, shelf: Shelf, embedder: Embedder | None) -> None:
        self.store = store
        self.shelf = shelf
        self._embedder = embedder

    def catching_up(self) -> asyncio.Lock:
        """Searches that arrive together wait for one of them to bring the shelf up to date."""
        return _locks.setdefault((asyncio.get_running_loop(), id(self.store), self.shelf), asyncio.Lock())

    async def newest(self, limit: int) -> list[Passage]:
        (numbers,) = await self.store.holding(self.shelf, [[]], limit)
        return await self._passages(numbers)

    async def search(self, query: str, limit: int) -> list[Passage]:
        if self._embedder is None or not query.strip():
            return list((await by_text(self.store, self.shelf, query, limit)).values())
        depth = max(limit, _FUSION_DEPTH)
        rankings = (
            await self._by_meaning(self._embedder, valid_text(query), depth),
            list(await by_text(self.store, self.shelf, query, depth)),
        )
        scores: dict[int, float] = defaultdict(float)
        for ranking in rankings:
            for rank, number in enumerate(ranking):
                scores[number] += 1 / (_FUSION_DAMPING + rank)
        return await self._passages(sorted(scores, key=scores.__getitem__, reverse=True)[:limit])

    async def _passages(self, numbers: list[int]) -> list[Passage]:
        found = await self.store.passages(self.shelf, numbers)
        return [found[number] for number in numbers if number in found]

    async def _by_meaning(self, embedder: Embedder, query: str, limit: int) -> list[int]:
        try:
            if not await self.store.shelf_size(self.shelf):
                return []
            (vector,) = await embedder.embed([query])
            space = f"{embedder.name}/{len(vector)}"  # one name can be set to several sizes
            await self._embed_the_rest(embedder, space)
        except StoreError:
            raise
        except Exception as error:
            log.warning("Searching by words alone, because the embedder %s failed: %s", embedder.name, error)
            return []
        return await self.store.nearest(self.shelf, space, vector, limit)

    async def _embed_the_rest(self, embedder: Embedder, space: str) -> None:
        """Done when searching, so that a write never depends on the embedder, and it can be changed."""
        async with self.catching_up():
            numbers = await self.store.unembedded(self.shelf, space)
            for start in range(0, len(numbers), _EMBED_AT_ONCE):
                batch = await self.store.passages(self.shelf, numbers[start : start + _EMBED_AT_ONCE])
                vectors = await embedder.embed([passage.text for passage in batch.values()])
                await self.store.add_vectors(self.shelf, space, dict(zip(batch, vectors, strict=True)))


def new_passage(passage_id: str, text: str, at: float, source: str = "") -> Passage:
    return Passage(passage_id, text, at, source, "".join(f" {term} " for term in words(f"{source}\n{text}")))


def valid_text(text: str) -> str:
    """Without what databases refuse: NUL and lone surrogates."""
    return text.replace("\0", "").encode("utf-8", "replace").decode()


def locate(where: "App | Context[Any]") -> tuple[Services, str]:
    """The services and the app's name."""
    if isinstance(where, Context):
        return where._execution.services, where._execution.run.app
    if not hasattr(where, "_services"):
        raise CallboardError(f"Expected a Runner, or a tool's Context, but got {where!r}.")
    return where._services, where.app
