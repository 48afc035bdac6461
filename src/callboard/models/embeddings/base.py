"""The seam between Callboard and an embedding model."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from callboard.core.calling import call, in_thread
from callboard.core.errors import CallboardError
from callboard.models.errors import ModelError


class Embedder(ABC):
    """Gives each text a vector. One instance may serve many runs, threads and event loops at once."""

    name: str  # vectors can be compared only with those of the same name

    @abstractmethod
    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """One vector of unit length for each text, in order."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '')}>"


EmbedderSpec: TypeAlias = str | os.PathLike[str] | Embedder | Callable[[list[str]], Any]


class CheckedEmbedder(Embedder):
    """Checks the texts that go in, and checks and scales the vectors that come out."""

    @abstractmethod
    async def _vectors(self, texts: list[str]) -> Any: ...

    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise CallboardError("embed() takes a list of texts, each a str.")
        if len(texts) == 0:
            return []
        vectors = await self._vectors(list(texts))
        scale = partial(self._unit_vectors, vectors, len(texts))
        return scale() if len(texts) == 1 else list(await in_thread(scale))

    def _unit_vectors(self, vectors: Any, count: int) -> list[list[float]]:
        try:
            rows = [[float(value) for value in vector] for vector in vectors]
        except (TypeError, ValueError):
            rows = []
        lengths = [math.hypot(*row) for row in rows]
        if len(rows) != count or len({len(row) for row in rows}) > 1 or not rows[0]:
            raise ModelError(f"{self.name} must give one list of numbers for each text, all of one size.")
        if not all(map(math.isfinite, lengths)):
            raise ModelError(f"{self.name} gave a vector that holds NaN or infinity.")
        # A vector of zeros has no direction, and stays as it is.
        return [[value / (length or 1) for value in row] for row, length in zip(rows, lengths, strict=True)]


class FunctionEmbedder(CheckedEmbedder):
    def __init__(self, function: Callable[[list[str]], Any]) -> None:
        self._function = function
        self.name = getattr(function, "__qualname__", type(function).__qualname__)

    async def _vectors(self, texts: list[str]) -> Any:
        return await call(partial(self._function, texts))
