"""What a call cost, from the user's own prices or the list that ships in genai-prices."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from callboard.journal.budget import Usage
from callboard.models.hosted.endpoint import Endpoint

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_CACHE_WRITE_MARKUP = 1.25


@dataclass(slots=True)
class Tokens:
    """As the provider counted them. Input includes the cache's part, and output includes reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0
    charged: float | None = None  # US dollars, where the provider says


def usage(tokens: Tokens, endpoint: Endpoint) -> Usage:
    return Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cached_tokens=tokens.cached,
        reasoning_tokens=tokens.reasoning,
        cost=_cost(tokens, endpoint),
    )


def usage_so_far(tokens: Tokens, endpoint: Endpoint) -> Usage | None:
    """Of an attempt that failed, if the provider had counted anything by then."""
    if not (tokens.input or tokens.output or tokens.charged):
        return None
    return usage(replace(tokens, input=tokens.input or 0, output=tokens.output or 0), endpoint)


def listing(endpoint: Endpoint) -> "tuple[Provider, ModelInfo] | None":
    # Loading the list takes a while, so a server of the user's own does not pay for it.
    if not endpoint.price_list and endpoint.url.scheme != "https":
        return None
    return _look_up(endpoint.model, endpoint.price_list, f"https://{endpoint.host}{endpoint.url.path}")


@cache
def _look_up(model: str, price_list: str, url: str) -> "tuple[Provider, ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    # The address goes first, because a provider's regions and resellers charge differently.
    for provider in dict.fromkeys((None, price_list or None)):
        with suppress(LookupError):
            return get_snapshot().find_provider_model(model, None, provider, url)
    return None


def _cost(tokens: Tokens, endpoint: Endpoint) -> float | None:
    own = endpoint.options.prices
    if own is None and tokens.charged is not None:
        return tokens.charged
    if tokens.input is None or tokens.output is None:
        return None
    if own is not None:
        return (
            (tokens.input - tokens.cached - tokens.cache_written) * own["input"]
            + tokens.cached * own.get("cached", own["input"])
            + tokens.cache_written * own.get("cache_write", own["input"] * _CACHE_WRITE_MARKUP)
            + tokens.output * own["output"]
        ) / 1e6
    if (found := listing(endpoint)) is None:
        return None
    from genai_prices import Usage as Counts

    provider, model = found
    try:
        counts = Counts(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_written,
        )
        return float(model.calc_price(counts, provider).total_price)
    except ValueError:  # the provider's counts contradict each other
        return None
