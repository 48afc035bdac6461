"""The two ways in which texts are compared: by the pieces of their words, and by their embeddings."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import mul
from statistics import fmean
from typing import Protocol, TypeVar

from callboard.core.words import keywords, words

V = TypeVar("V")
Sparse = dict[str, float]
Dense = Sequence[float]

_GRAM_LENGTHS = (3, 4)
_FILLER_WEIGHT = 0.5
_LEAST_WEIGHT = 0.3  # of a piece that every label uses alike
_HIGHEST_FLOOR = 0.9

# Sentences about nothing that anyone routes, in English and Chinese. They show how alike an embedder finds
# texts that have nothing in common: about 0.05 for some models, and 0.7 for others.
UNRELATED = (
    (
        "Why does moss grow on old stone walls?",
        "The violins came in half a bar late.",
        "I once dreamt of a purple giraffe.",
        "Please name three moons of Saturn.",
    ),
    (
        "老石墙上为什么会长青苔？",
        "小提琴晚了半拍才进来。",
        "我梦见过一只紫色的长颈鹿。",
        "请说出土星的三颗卫星。",
    ),
)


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

    def __init__(self, examples: Sequence[Dense], unrelated: Sequence[Sequence[Dense]]) -> None:
        typical = self.mean(examples)
        floor = max(_dot(typical, self.mean(language)) for language in unrelated)
        self._floor = min(max(floor, 0), _HIGHEST_FLOOR)

    def likeness(self, a: Dense, b: Dense) -> float:
        return (_dot(a, b) - self._floor) / (1 - self._floor)

    def mean(self, vectors: Sequence[Dense]) -> Dense:
        return [fmean(column) for column in zip(*vectors, strict=True)]


def _dot(a: Dense, b: Dense) -> float:
    return sum(map(mul, a, b))
