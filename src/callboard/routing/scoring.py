"""How well a text fits each label. It needs no training and no numerical library."""

import heapq
import math
from collections.abc import Sequence
from operator import mul
from typing import Generic

from callboard.routing.spaces import Space, V

_SHORTLIST = 8  # labels whose examples are compared one by one
_NEIGHBOURS = 20
_NEIGHBOURS_WEIGHT = 0.4
_SHARPNESS = 2.0  # of the kernel
_RIDGE = 0.1
_TINY = 1e-9


class Scorer(Generic[V]):
    """Likeness to the centre of a label's examples, plus a vote of the nearest ones.

    The centre is steady with few examples. The vote separates labels that overlap, or that cover several
    topics. It is a kernel ridge regression, so near-copies among the examples share one vote.
    """

    def __init__(self, space: Space[V], groups: Sequence[Sequence[V]]) -> None:
        self._space, self._groups = space, groups
        self._centres = [self._centre(group) for group in groups]

    def scores(self, query: V) -> list[float]:
        scores = [self._space.likeness(query, centre) / length for centre, length in self._centres]
        shortlist = heapq.nlargest(_SHORTLIST, range(len(scores)), key=scores.__getitem__)
        candidates = [(self._kernel(query, v), label, v) for label in shortlist for v in self._groups[label]]
        near, labels, vectors = zip(*heapq.nlargest(_NEIGHBOURS, candidates, key=lambda c: c[0]), strict=True)
        between = [[*(self._kernel(a, b) for b in vectors[:i]), 1 + _RIDGE] for i, a in enumerate(vectors)]
        for label, vote in zip(labels, _solve(between, near), strict=True):
            scores[label] += _NEIGHBOURS_WEIGHT * vote
        return scores

    def _centre(self, vectors: Sequence[V]) -> tuple[V, float]:
        centre = self._space.mean(vectors)
        squared = self._space.likeness(centre, centre)
        return centre, math.sqrt(squared) if squared > _TINY else math.inf

    def _kernel(self, a: V, b: V) -> float:
        return math.exp(_SHARPNESS * (self._space.likeness(a, b) - 1))


def _solve(lower: list[list[float]], target: Sequence[float]) -> list[float]:
    """Solve a positive definite system, given its lower triangle, by Cholesky's method."""
    factor: list[list[float]] = []
    solution: list[float] = []
    for given, wanted in zip(lower, target, strict=True):
        row: list[float] = []
        for value, above in zip(given, factor, strict=False):
            row.append((value - sum(map(mul, row, above))) / above[-1])
        row.append(math.sqrt(max(given[-1] - sum(map(mul, row, row)), _TINY)))
        factor.append(row)
        solution.append((wanted - sum(map(mul, row, solution))) / row[-1])
    for i in reversed(range(len(factor))):
        solution[i] /= factor[i][i]
        for j in range(i):
            solution[j] -= factor[i][j] * solution[i]
    return solution
