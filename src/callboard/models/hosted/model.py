"""A model behind an HTTP API: the one place where a request is limited, sent and retried."""

import asyncio
import logging
import math
import random
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

from callboard.base.values import clip
from callboard.models import constrained, losses
from callboard.models.base import Model, ModelError, OnText, RateLimitError
from callboard.models.fallback import Delivery, has_fallback
from callboard.models.hosted import prices
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.failures import Failure
from callboard.models.hosted.limits import Limiter, Sleep, limiter_for
from callboard.models.hosted.output import Shaping
from callboard.models.hosted.parts import pack
from callboard.models.hosted.presets import CONCESSIONS
from callboard.models.hosted.protocols import PROTOCOLS
from callboard.models.hosted.protocols.base import Exchange
from callboard.models.messages import Prompt, Reply
from callboard.models.options import Options, checked

_FIRST_DELAY = 0.25
_MOST_DOUBLINGS = 7
_LONGEST_THROTTLED_DELAY = 48.0
_LONGEST_RETRY_AFTER = 120.0
_NO_FORMAT = (r"response.format|json.(schema|object|mode)|text\.format", "output", "prompt", True)

E = TypeVar("E", bound=Exchange)
log = logging.getLogger("callboard.models")


class HostedModel(Model):
    def __init__(
        self, prefix: str, model: str, options: Mapping[str, Any], *, sleep: Sleep = asyncio.sleep
    ) -> None:
        self.name = f"{prefix}:{model}"
        self._prefix, self._model, self._given = prefix, model, checked(Options, options)
        self._sleep = sleep  # between retries
        self._learnt: dict[str, Any] = {}  # options, from what the endpoint has refused

    @cached_property
    def _endpoint(self) -> Endpoint:
        """Made late, so that the environment may be set after an agent is defined."""
        return Endpoint(self._prefix, self._model, self._given)

    @cached_property
    def _limiter(self) -> Limiter:
        limiter = limiter_for(self._endpoint.host, self._model)
        limiter.tighten(self._endpoint.options.concurrency, self._endpoint.options.requests_per_minute)
        return limiter

    def accepts(self, media_type: str) -> bool:
        options = self._endpoint.options
        return options.pdfs if media_type == "application/pdf" else options.images

    @property
    def priced(self) -> bool:
        return self._endpoint.options.prices is not None or prices.listing(self._endpoint) is not None

    @property
    def context_window(self) -> int | None:
        if window := self._endpoint.options.context_window:
            return window
        listing = prices.listing(self._endpoint)
        return listing[1].context_window if listing else None

    def system_text(self, prompt: Prompt) -> str:
        if self._endpoint.options.tools == "grammar":
            return constrained.system_text(prompt)
        return prompt.system if prompt.output_schema is None else Shaping(prompt, self._endpoint).system

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        if self._endpoint.options.tools == "grammar":
            return await losses.included(constrained.complete(self._complete, prompt, on_text))
        return await losses.included(self._complete(prompt, on_text))

    async def _complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        is_typed = prompt.output_schema is not None and self._endpoint.options.tools != "grammar"
        # A typed answer is tidied at its end, so it cannot be passed on in pieces.
        delivery = Delivery(None if is_typed else on_text)
        exchange = await self._exchange(prompt, delivery)
        message = pack(exchange.shaping.finish(exchange.parts), self._endpoint.issuer)
        if is_typed and on_text and message.text:
            on_text(message.text)
        usage = prices.usage(exchange.tokens, self._endpoint)
        return Reply(message, usage, exchange.truncated, self.name, exchange.tokens.cache_written)

    async def _exchange(self, prompt: Prompt, delivery: Delivery) -> Exchange:
        """Where the endpoint refuses something that we can do without, ask again without it."""
        changes, lasting = dict(self._learnt), dict[str, Any]()
        untried = [each for each in CONCESSIONS if each[1] not in self._given]
        while True:
            endpoint = self._endpoint.changed(changes)
            new_exchange = partial(PROTOCOLS[endpoint.protocol], endpoint, prompt, delivery)
            try:
                exchange = await self._with_retries(new_exchange, delivery)
                break
            except ModelError as error:
                if type(error) is not ModelError or delivery.started:
                    raise
                words = str(error).removeprefix(f"{self.name} at {endpoint.host}")
                offers = [_NO_FORMAT, *untried] if Shaping(prompt, endpoint).asks_twice else untried
                fitting = (c for c in offers if getattr(endpoint.options, c[1]) != c[2])
                found = next((c for c in fitting if re.search(c[0], words, re.IGNORECASE)), None)
                if found is None or (found[1] == "stream" and endpoint.options.stream == "always"):
                    raise
                untried = [each for each in untried if each is not found]
                _, option, value, lasts = found
                changes[option], lasting[option] = value, lasts
                log.info("Asking again with %s=%r. %s", option, value, error)
                losses.before_another_attempt()
        if not exchange.features():  # stripping thinking for good would cost every session its own
            lasting.pop("stale_thinking", None)
        self._learnt |= {option: changes[option] for option, lasts in lasting.items() if lasts}
        return exchange

    async def _with_retries(self, new_exchange: Callable[[], E], delivery: Delivery) -> E:
        spent = 0.0
        while True:
            async with self._limiter.slot() as slot:
                exchange = new_exchange()
                try:
                    await exchange.run()
                except BaseException as error:
                    if lost := prices.usage_so_far(exchange.tokens, self._endpoint):
                        losses.report(lost)
                    if not isinstance(error, Failure):
                        raise
                    failure = error
                    failure.read_as(self._endpoint)
                    crowded = error.kind is RateLimitError and self._limiter.throttled(slot)
                else:
                    self._limiter.succeeded()
                    return exchange
            hopeless = not failure.transient or failure.wait > _LONGEST_RETRY_AFTER
            if hopeless or delivery.started or spent >= self._endpoint.options.retries:
                raise self._error(failure)
            losses.before_another_attempt()
            delay = failure.wait + _backoff(failure, spent)
            log.info("Retrying in %.1f s. %s", delay, self._error(failure))
            await self._sleep(delay)
            # Finding the provider's limit takes a large fan-out several rounds, which should not fail it.
            spent += 0.25 if crowded else 1

    def _error(self, failure: Failure) -> ModelError:
        endpoint = self._endpoint
        cause = clip(endpoint.redact(str(failure)), 400).rstrip(".")
        if failure.wait:
            cause += f". It asks for a wait of {failure.wait:.3g} s"
        return failure.kind(f"{self.name} at {endpoint.host}: {cause}. {failure.advice(endpoint)}")


def _backoff(failure: Failure, spent: float) -> float:
    """Uneven, so that requests that failed together do not return together."""
    if failure.kind is RateLimitError and not failure.wait and not has_fallback.get():
        # 1, 4, 16 and 48 s, which outlast a limit by the minute.
        return min(math.pow(4, min(spent, 3)), _LONGEST_THROTTLED_DELAY) * random.uniform(1, 1.25)
    doublings = 0 if failure.wait else spent + (failure.kind is RateLimitError)
    return _FIRST_DELAY * math.exp2(min(doublings, _MOST_DOUBLINGS)) * random.uniform(0.5, 1)
