"""Embeddings from an OpenAI-style endpoint, with the keys, limits and retries of a hosted model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from callboard.base.errors import CallboardError
from callboard.models.fallback import Delivery
from callboard.models.hosted import prices
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.model import HostedModel
from callboard.models.hosted.presets import PRESETS
from callboard.models.hosted.protocols.base import Exchange, openai_tokens
from callboard.models.messages import Json, Prompt
from callboard.policies.budgets import check_extra_spending, spend_extra

_PREFIXES = [prefix for prefix, preset in PRESETS.items() if preset.protocol in ("chat", "responses")]
_TEXTS_A_REQUEST = 64
_SMALLER_LIMITS = {"qwen": 10}


class _EmbeddingsExchange(Exchange):
    writes = False

    def __init__(self, endpoint: Endpoint, texts: list[str]) -> None:
        super().__init__(endpoint, Prompt(), Delivery(None))
        self.stream = False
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

    def read_usage(self, value: Json) -> None:
        if usage := value.get("usage"):
            read = "prompt_tokens" if "prompt_tokens" in usage else "total_tokens"
            self.tokens = openai_tokens(usage, read, "completion_tokens")


class EmbeddingsEndpoint(HostedModel):
    def __init__(self, prefix: str, model: str, options: Mapping[str, Any]) -> None:
        if prefix not in _PREFIXES or not model:
            raise CallboardError(
                f"Write an embeddings endpoint as PREFIX:NAME, with one of {', '.join(_PREFIXES)}. "
                "Its address goes in the option base_url."
            )
        super().__init__(prefix, model, options)

    async def vectors(self, texts: list[str]) -> list[Any]:
        vectors, size = [], _SMALLER_LIMITS.get(self._prefix, _TEXTS_A_REQUEST)
        for start in range(0, len(texts), size):
            check_extra_spending()
            new_exchange = partial(_EmbeddingsExchange, self._endpoint, texts[start : start + size])
            exchange = await self._with_retries(new_exchange, Delivery(None))
            if usage := prices.usage_so_far(exchange.tokens, self._endpoint):
                # Most servers of one's own have no price, which must not make the run's whole cost unknown.
                spend_extra(replace(usage, cost=usage.cost or 0.0))
            vectors += exchange.vectors
        return vectors
