"""Embeddings from an OpenAI-style endpoint, with the keys, limits and retries of a hosted model."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from callboard.base.errors import CallboardError
from callboard.models.embeddings import CheckedEmbedder
from callboard.models.fallback import Delivery
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.model import HostedModel
from callboard.models.hosted.output import Shaping
from callboard.models.hosted.parts import Json
from callboard.models.hosted.presets import PRESETS
from callboard.models.hosted.protocols.base import Exchange
from callboard.models.messages import Prompt

_PREFIXES = [prefix for prefix, preset in PRESETS.items() if preset.protocol in ("chat", "responses")]
_TEXTS_A_REQUEST = 64
_SMALLER_LIMITS = {"qwen": 10}


class _EmbeddingsExchange(Exchange):
    def __init__(self, endpoint: Endpoint, texts: list[str]) -> None:
        super().__init__(endpoint, Shaping(Prompt("", ()), endpoint), [], (), False, Delivery(None))
        self._texts = texts
        self.vectors: list[Any] = []

    def path(self) -> str:
        return "/embeddings"

    def body(self) -> Json:
        texts = [text or " " for text in self._texts]  # OpenAI refuses an empty one
        return {"model": self.endpoint.model, "input": texts, "encoding_format": "float"}

    def read_whole(self, reply: Json) -> None:
        in_order = sorted(reply["data"], key=lambda item: item.get("index") or 0)
        self.vectors = [item["embedding"] for item in in_order]
        self.complete = True

    def read_event(self, event: Json) -> None:
        self.read_whole(event)


class _Connection(HostedModel):
    async def vectors(self, texts: list[str]) -> list[Any]:
        new_exchange = partial(_EmbeddingsExchange, self._endpoint, texts)
        return cast(_EmbeddingsExchange, await self._with_retries(new_exchange, Delivery(None))).vectors


class EndpointEmbedder(CheckedEmbedder):
    def __init__(self, prefix: str, model: str, options: Mapping[str, Any]) -> None:
        if prefix not in _PREFIXES or not model:
            raise CallboardError(
                f"Write an embeddings endpoint as PREFIX:NAME, with one of {', '.join(_PREFIXES)}. "
                "Its address goes in the option base_url."
            )
        self._connection = _Connection(prefix, model, options)
        self._size = _SMALLER_LIMITS.get(prefix, _TEXTS_A_REQUEST)
        self.name = self._connection.name

    async def _vectors(self, texts: list[str]) -> list[Any]:
        vectors = []
        for start in range(0, len(texts), self._size):
            vectors += await self._connection.vectors(texts[start : start + self._size])
        return vectors
