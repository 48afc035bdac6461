"""How well a text fits each label, by the pieces of its words or by its embedding. It needs no training."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import mul
from statistics import fmean
from typing import Generic, Protocol, TypeVar

from callboard.base.text import keywords, words

V = TypeVar("V")
Sparse = dict[str, float]
Dense = Sequence[float]

_GRAM_LENGTHS = (3, 4)
_FILLER_WEIGHT = 0.5
_LEAST_WEIGHT = 0.3  # of a piece that every label uses alike
_HIGHEST_FLOOR = 0.9
_CLEAR_INSIGHT = 0.15

# Pairs that say one thing in different words, about nothing that anyone routes. They show how alike an
# embedder finds unrelated texts (0.05 for some models, 0.7 for others), and whether it knows Chinese.
_ENGLISH = (
    *("Why does moss grow on old stone walls?", "What makes lichen cover ancient rocks?"),
    *("The violins came in half a bar late.", "An orchestra's strings missed their cue."),
    *("I once dreamt of a purple giraffe.", "A violet zebra appeared in my sleep."),
    *("Please name three moons of Saturn.", "Which satellites orbit Jupiter?"),
)
_CHINESE = (
    *("老石墙上为什么会长青苔？", "古旧岩壁布满地衣是何原因"),
    *("小提琴晚了半拍才进来。", "乐团的弦乐声部没跟上节奏"),
    *("我梦见过一只紫色的长颈鹿。", "睡觉时眼前出现了蓝斑马"),
    *("请说出土星的三颗卫星。", "哪些天体绕着太阳运行"),
)
PROBES = _ENGLISH + _CHINESE


class Space(Protocol[V]):
    def likeness(self, a: V, b: V) -> float:
        """An inner product: 1 for a text and itself, and about 0 for unrelated texts."""

    def mean(self, vectors: Sequence[V]) -> V: ...


class NGrams:
    """Character n-grams, each weighted by how well it tells the labels apart."""

    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        uses: dict[str, Counter[int]] = defaultdict(Counter)
        for label, texts in enumerate(groups):
            for text in texts:
                for gram in _grams(text):
                    uses[gram][label] += 1
        self._labels = len(groups)
        self._weights = {gram: self._weight(list(counts.values())) for gram, counts in uses.items()}
        self._unseen = self._weight([1])

    def vector(self, text: str) -> Sparse:
        raw = {gram: share * self._weights.get(gram, self._unseen) for gram, share in _grams(text).items()}
        length = math.hypot(*raw.values())
        return {gram: value / length for gram, value in raw.items()}

    def likeness(self, a: Sparse, b: Sparse) -> float:
        return math.fsum([a[gram] * b[gram] for gram in a.keys() & b.keys()])  # fsum: whatever the order

    def mean(self, vectors: Sequence[Sparse]) -> Sparse:
        total: Sparse = defaultdict(float)
        for vector in vectors:
            for gram, value in vector.items():
                total[gram] += value / len(vectors)
        return dict(total)

    def _weight(self, counts: list[int]) -> float:
        """The information that a gram gives about the label, less where it was seldom seen."""
        total = sum(counts)
        entropy = -sum(count / total * math.log(count / total) for count in counts)
        return (math.log(self._labels) - entropy + _LEAST_WEIGHT) * total / (total + 1)


def _grams(text: str) -> Sparse:
    grams: Sparse = {}
    meaningful = set(keywords(text))
    for word in dict.fromkeys(words(text)):
        padded = f" {word} "
        pieces = [padded]
        if len(word) > 2:  # Chinese comes as single characters and pairs already
            pieces += [padded[i : i + n] for n in _GRAM_LENGTHS for i in range(len(padded) - n + 1)]
        share = (1 if word in meaningful else _FILLER_WEIGHT) / math.sqrt(len(pieces))
        for piece in pieces:
            grams[piece] = max(share, grams.get(piece, 0))
    return grams


class Embeddings:
    """Cosines, rescaled so that one threshold suits every embedder."""

    def __init__(self, examples: Sequence[Dense], probes: Sequence[Dense]) -> None:
        english, chinese = probes[: len(_ENGLISH)], probes[len(_ENGLISH) :]
        self.lacks_chinese = _insight(english) > max(_CLEAR_INSIGHT, 3 * _insight(chinese))
        typical = self.mean(examples)
        languages = [english] if self.lacks_chinese else [english, chinese]
        floor = max(_dot(typical, self.mean(language)) for language in languages)
        self._floor = min(max(floor, 0), _HIGHEST_FLOOR)

    def likeness(self, a: Dense, b: Dense) -> float:
        return (_dot(a, b) - self._floor) / (1 - self._floor)

    def mean(self, vectors: Sequence[Dense]) -> Dense:
        return [fmean(column) for column in zip(*vectors, strict=True)]


def _insight(probes: Sequence[Dense]) -> float:
    """How much more alike two sentences are when they mean the same."""
    firsts, seconds = probes[::2], probes[1::2]
    return fmean(map(_dot, firsts, seconds)) - fmean(_dot(a, b) for a in firsts for b in seconds)


def _dot(a: Dense, b: Dense) -> float:
    return float(sum(map(mul, a, b)))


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
