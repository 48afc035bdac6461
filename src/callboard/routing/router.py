"""`ExampleRouter`: scores turned into a label and a confidence."""

import asyncio
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from weakref import WeakValueDictionary

from callboard.base.errors import CallboardError
from callboard.base.text import loosely
from callboard.base.threads import in_thread
from callboard.base.values import clip
from callboard.models.embeddings import EmbedderSpec, load_embedder
from callboard.routing.scoring import PROBES, Dense, Embeddings, NGrams, Scorer

log = logging.getLogger("callboard.routing")
_LONGEST_TEXT = 4000  # characters that are read; a request says early what it is about
_NGRAMS_WEIGHT = 0.2  # beside embeddings
_THRESHOLD_DECLINE = 0.19  # from 0.5 for two labels to 0.31 for 150, where some rival is always near


@dataclass(frozen=True, slots=True)
class Choice:
    label: str | None  # None when the router is unsure
    confidence: float  # from 0 to 1: that the likeliest label is right, and not another or none of them


@dataclass(frozen=True, slots=True)
class _Odds:
    """A softmax over the labels and "none of them". `benchmarks/routing.py --fit` finds the constants."""

    rival_scale: float
    none_scale: float
    none_score: float
    none_growth: float  # among more labels, the best of a stray text's scores is higher

    def confidence(self, scores: Sequence[float]) -> float:
        best = max(scores)
        none = self.none_score + self.none_growth * math.log(len(scores))
        rivals = sum(math.exp((score - best) / self.rival_scale) for score in scores)
        return 1 / (rivals + math.exp(min((none - best) / self.none_scale, 100)))


_NGRAM_ODDS = _Odds(0.06, 0.175, 0.355, 0.02)
_EMBEDDING_ODDS = _Odds(0.095, 0.135, 0.575, 0.005)


class _Learnt:
    """What the examples teach. `vectors` holds their embeddings, if any, and then those of `PROBES`."""

    def __init__(self, groups: list[list[str]], vectors: Sequence[Dense]) -> None:
        self._grams = NGrams(groups)
        self._by_grams = Scorer(self._grams, [[*map(self._grams.vector, group)] for group in groups])
        self.lacks_chinese = False
        if vectors:
            rest = iter(vectors)
            embedded = [list(islice(rest, len(group))) for group in groups]
            space = Embeddings([*chain(*embedded)], list(rest))
            self._by_meaning, self.lacks_chinese = Scorer(space, embedded), space.lacks_chinese

    def scores(self, text: str, vector: Dense | None) -> list[float]:
        scores = self._by_grams.scores(self._grams.vector(text))
        if vector is None:
            return scores
        return [a + _NGRAMS_WEIGHT * b for a, b in zip(self._by_meaning.scores(vector), scores, strict=True)]


class ExampleRouter:
    """Picks the label whose examples a text is most like, or says that it is unsure.

    It compares character n-grams, and embeddings too if `embedder` (see `load_embedder`) is given. It learns
    at its first call, and may be shared between runs, threads and loops. The default `threshold` is 0.5 for
    two labels, and a little lower for more.
    """

    def __init__(
        self,
        examples: Mapping[str, Iterable[str]],
        embedder: EmbedderSpec | None = None,
        threshold: float | None = None,
    ) -> None:
        if not isinstance(examples, Mapping) or not examples:
            raise CallboardError("ExampleRouter needs examples by label, as in {'refund': ['Money back?']}.")
        labels: dict[str, str] = {}
        groups: dict[str, list[str]] = {}
        for label, texts in examples.items():  # "Refund" and "refund" are one label, under its first spelling
            checked = _checked(label, texts)
            groups.setdefault(labels.setdefault(loosely(label), label), []).extend(checked)
        if threshold is None:
            threshold = 1 / (1 + max(1, len(groups) / 2) ** _THRESHOLD_DECLINE)
        elif isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
            raise CallboardError(f"The threshold must be a number from 0 to 1, not {threshold!r}.")
        # A label's name says something too, so it counts as its last example.
        self._groups = [[*texts, _spelt_out(label)] for label, texts in groups.items()]
        self.labels = tuple(groups)
        self._embedder = None if embedder is None else load_embedder(embedder)
        self.threshold = threshold
        self._learnt: _Learnt | None = None
        self._learning: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def choose(self, text: str) -> Choice:
        """The likeliest label, or None if the confidence in it is below the threshold."""
        if not isinstance(text, str):
            raise CallboardError(f"ExampleRouter chooses a label for a str, not for {type(text).__name__}.")
        scores, odds = await self._scores(text.strip()[:_LONGEST_TEXT])
        confidence = odds.confidence(scores) if text.strip() else 0.0
        label = self.labels[scores.index(max(scores))]
        return Choice(label if confidence >= self.threshold else None, confidence)

    async def _scores(self, text: str) -> tuple[list[float], _Odds]:
        learnt = self._learnt or await self._learn()
        vector, odds = None, _NGRAM_ODDS
        if self._embedder and not (learnt.lacks_chinese and _is_chinese(text)):
            [vector], odds = await self._embedder.embed([text]), _EMBEDDING_ODDS
        return await in_thread(partial(learnt.scores, text, vector)), odds

    async def _learn(self) -> _Learnt:
        async with self._learning.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if self._learnt is None:
                texts = [*chain(*self._groups, PROBES)]
                vectors = await self._embedder.embed(texts) if self._embedder else []
                learnt: _Learnt = await in_thread(partial(_Learnt, self._groups, vectors))
                if self._embedder and learnt.lacks_chinese and any(map(_is_chinese, chain(*self._groups))):
                    log.warning(
                        "%s does not know Chinese, so Chinese texts are routed by their characters alone.",
                        self._embedder.name,
                    )
                self._learnt = learnt
            return self._learnt


def _checked(label: object, texts: object) -> list[str]:
    if not isinstance(label, str) or not label.strip():
        raise CallboardError(f"A router's label must be text that is not empty, not {label!r}.")
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else []
    if not listed or not all(isinstance(text, str) and text.strip() for text in listed):
        raise CallboardError(
            f"The label {label!r} needs a list of example texts, none empty, not {clip(repr(texts), 80)}."
        )
    return [text.strip()[:_LONGEST_TEXT] for text in listed]


def _is_chinese(text: str) -> bool:
    return len(re.findall("[\u4e00-\u9fff]", text)) > len(re.findall("[A-Za-z]+", text))


def _spelt_out(label: str) -> str:
    return re.sub(r"[_.-]+|(?<=[a-z])(?=[A-Z])", " ", label)
