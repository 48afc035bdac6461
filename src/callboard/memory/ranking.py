"""Text search whose cost does not grow with the shelf: gather a few candidates, then rank those by BM25.

Scoring every match would read most of the shelf as soon as a query has one common word.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

from callboard.core.shelves import Passage, Shelf, Shelves
from callboard.core.words import keywords

_MAX_TERMS = 96
_SAMPLES = 8000  # how many matches are read in all, shared between the terms
_CANDIDATES = 100
_NARROWING_TERMS = 12
_FRUITLESS = 20_000  # how many matches may be read for nothing before narrowing gives up
_SATURATION, _LENGTH_BIAS = 1.2, 0.75  # BM25's k1 and b


async def by_text(store: Shelves, shelf: Shelf, query: str, limit: int) -> dict[int, Passage]:
    """The passages that best match a query, best first, by their numbers."""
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
