"""One shelf of the store, searched by its words and, with an embedder, by meaning."""

import asyncio
import functools
import heapq
import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol, cast

from callboard.base.errors import CallboardError, StoreError
from callboard.base.text import keywords, words
from callboard.core.context import Context
from callboard.core.execution import Services
from callboard.journal.store import Store
from callboard.models import Embedder
from callboard.stores.shelves import Passage, Shelf, Shelves

log = logging.getLogger("callboard")
_EMBED_AT_ONCE = 64
_FUSION_DEPTH = 20
_FUSION_DAMPING = 60  # the usual constant of reciprocal rank fusion
_MAX_TERMS = 96
_SAMPLES = 8000  # how many matches are read in all, shared between the terms
_CANDIDATES = 100
_NARROWING_TERMS = 12
_FRUITLESS = 20_000  # how many matches may be read for nothing before narrowing gives up
_SATURATION, _LENGTH_BIAS = 1.2, 0.75  # BM25's k1 and b
_locks: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()


class App(Protocol):
    """A Runner, which lies above this layer."""

    app: str


class Index:
    def __init__(self, store: Store, shelf: Shelf, embedder: Embedder | None) -> None:
        self.store = cast(Shelves, store)  # every store has them, though the kernel does not ask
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


@functools.singledispatch
def locate(where: "App | Context[Any]") -> tuple[Services, str]:
    """The services and the app's name. `Runner`, which is a layer above, registers itself here."""
    if isinstance(where, Context):
        return where._execution.services, where._execution.run.app
    raise CallboardError(f"Expected a Runner, or a tool's Context, but got {where!r}.")


# Ranking by words


async def by_text(store: Shelves, shelf: Shelf, query: str, limit: int) -> dict[int, Passage]:
    """The passages that best match a query, best first, by their numbers.

    Only candidates are scored: with one common word in the query, most of the shelf would match.
    """
    terms = keywords(query)
    if len(terms) > _MAX_TERMS:  # a long message tends to say what it wants at one end
        terms = terms[: _MAX_TERMS // 2] + terms[-_MAX_TERMS // 2 :]
    wanted = max(_CANDIDATES, limit)
    depth = max(wanted, min(1000, _SAMPLES // (len(terms) + 1)))
    newest, *matches = await store.holding(shelf, [[], *([term] for term in terms)], depth)
    samples = {term: sample for term, sample in zip(terms, matches, strict=True) if sample}
    if not samples:
        return {}
    size = await store.shelf_size(shelf)
    counts = {term: _count(sample, newest, size, depth) for term, sample in samples.items()}
    weights = {term: math.log(1 + (max(size - n, 0) + 0.5) / (n + 0.5)) for term, n in counts.items()}
    votes: dict[int, float] = defaultdict(float)
    for term, sample in samples.items():
        for number in sample:
            votes[number] += weights[term]
    candidates = heapq.nlargest(wanted, votes, key=lambda number: (votes[number], number))
    if any(len(sample) == depth for sample in samples.values()):
        # A sample holds only a common term's newest matches, so the votes can miss an old passage.
        rarest_first = sorted(counts, key=counts.__getitem__)
        for common in {tuple(t for t in rarest_first if counts[t] >= n) for n in (wanted // 4, depth)}:
            candidates += await _narrow(store, shelf, common, counts[common[0]])
    return _best(await store.passages(shelf, candidates), weights, limit)


def _count(sample: Sequence[int], newest: Sequence[int], size: int, depth: int) -> float:
    """How many passages have a term. The further back a full sample reaches, the fewer."""
    if len(sample) < depth:
        return len(sample)
    return max(depth, size * (newest[0] - newest[-1] + 1) / (abs(newest[0] - sample[-1]) + 1))


async def _narrow(store: Shelves, shelf: Shelf, terms: Sequence[str], first_count: float) -> list[int]:
    """Require one term after another, skipping any that would leave nothing, until few passages are left."""
    required, left, wasted = [terms[0]], list[int](), 0.0
    for term in terms[1:_NARROWING_TERMS]:
        (found,) = await store.holding(shelf, [[*required, term]], _CANDIDATES // 2)
        if not found:
            wasted += first_count
        elif found != left:  # a term that changes nothing would only slow the next look-up
            required, left = [*required, term], found
        if 0 < len(found) < _CANDIDATES // 2 or wasted > _FRUITLESS:
            break
    return left


def _best(passages: dict[int, Passage], weights: dict[str, float], limit: int) -> dict[int, Passage]:
    total = sum(passage._terms.count(" ") for passage in passages.values())
    spaced = [(f" {term} ", weight) for term, weight in weights.items()]

    def score(number: int) -> tuple[float, int]:
        terms = passages[number]._terms
        damping = _SATURATION * (1 - _LENGTH_BIAS + _LENGTH_BIAS * terms.count(" ") * len(passages) / total)
        counts = ((terms.count(term), weight) for term, weight in spaced)
        return sum(weight * count / (count + damping) for count, weight in counts), number

    return {number: passages[number] for number in heapq.nlargest(limit, passages, key=score)}
