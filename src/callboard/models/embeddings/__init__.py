"""The seam between Callboard and an embedding model, and `load_embedder`, which makes one."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from callboard.base.errors import CallboardError
from callboard.base.threads import call, in_thread
from callboard.models.base import ModelError


class Embedder(ABC):
    """Gives each text a vector. One instance may serve many runs, threads and event loops at once."""

    name: str  # vectors can be compared only with those of the same name

    @abstractmethod
    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """One vector of unit length for each text, in order."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '')}>"


EmbedderSpec: TypeAlias = str | os.PathLike[str] | Embedder | Callable[[list[str]], Any]


class _Checked(Embedder):
    """Checks the texts that go into a function, and checks and scales the vectors that come out."""

    def __init__(self, name: str, function: Callable[[list[str]], Any]) -> None:
        self.name, self._function = name, function

    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise CallboardError("embed() takes a list of texts, each a str.")
        if len(texts) == 0:
            return []
        vectors = await call(partial(self._function, list(texts)))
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


def load_embedder(spec: EmbedderSpec, **options: Any) -> Embedder:
    """The embedder that `spec` names. Nothing is read or contacted until the first call.

    `spec` is a Hugging Face name or a folder with an ONNX model, PREFIX:NAME for an OpenAI-style endpoint
    (which takes the options of `load_model`), a function from a list of texts to their vectors, or an
    `Embedder`.
    """
    if isinstance(spec, str) and (hosted := re.fullmatch(r"([a-z-]{2,}):(.*)", spec.strip())):
        from callboard.models.embeddings.endpoint import EmbeddingsEndpoint

        endpoint = EmbeddingsEndpoint(hosted[1], hosted[2], options)
        return _Checked(endpoint.name, endpoint.vectors)
    if options:
        raise CallboardError(
            f"Only an embeddings endpoint, such as openai:NAME, takes options like {next(iter(options))}."
        )
    if isinstance(spec, Embedder):
        return spec
    if isinstance(spec, str | os.PathLike) and (name := str(spec).strip()):
        from callboard.models.embeddings.onnx import encode

        return _Checked(name, partial(encode, name))
    if callable(spec) and not isinstance(spec, type):
        return _Checked(getattr(spec, "__qualname__", type(spec).__qualname__), spec)
    raise CallboardError(
        "An embedder is a Hugging Face name such as 'Xenova/all-MiniLM-L6-v2', an endpoint such as "
        "'openai:text-embedding-3-small', a function from a list of texts to their vectors, or an Embedder."
    )
