"""A model behind an HTTP API: the one place where a request is limited, sent and retried."""

import asyncio
import logging
import math
import random
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from callboard.base.values import clip
from callboard.models import constrained, losses
from callboard.models.base import AuthenticationError, Model, ModelError, OnText, RateLimitError
from callboard.models.fallback import Delivery
from callboard.models.hosted import history, prices
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.failures import ADVICE, Failure
from callboard.models.hosted.limits import Limiter, Sleep, limiter_for
from callboard.models.hosted.options import checked
from callboard.models.hosted.output import Shaping
from callboard.models.hosted.parts import pack
from callboard.models.hosted.protocols import PROTOCOLS
from callboard.models.hosted.protocols.base import Exchange
from callboard.models.messages import Prompt, Reply

_FIRST_DELAY = 0.25
_MOST_DOUBLINGS = 7
_LONGEST_RETRY_AFTER = 120.0
_FORMAT_REFUSED = re.compile(r"response.format|json.(schema|object|mode)|text\.format", re.IGNORECASE)

log = logging.getLogger("callboard.models")


class HostedModel(Model):
    def __init__(
        self, prefix: str, model: str, options: Mapping[str, Any], *, sleep: Sleep = asyncio.sleep
    ) -> None:
        self.name = f"{prefix}:{model}"
        self._prefix, self._model, self._given = prefix, model, checked(options)
        self._sleep = sleep  # between retries
        self._refuses_formats = False  # learnt from the endpoint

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
        endpoint = self._endpoint
        shaping = Shaping(prompt, endpoint)
        turns = history.turns(prompt.messages, endpoint)
        stream = {"auto": on_text is not None, "always": True, "never": False}[endpoint.options.stream]
        # A typed answer is tidied at its end, so it cannot be passed on in pieces.
        delivery = Delivery(None if shaping.typed else on_text)
        new_exchange = partial(
            PROTOCOLS[endpoint.protocol], endpoint, shaping, turns, prompt.stop, stream, delivery
        )
        if self._refuses_formats:
            shaping.drop_format()
        try:
            exchange = await self._with_retries(new_exchange, delivery)
        except ModelError as error:
            if not (
                type(error) is ModelError and _FORMAT_REFUSED.search(str(error)) and shaping.drop_format()
            ):
                raise
            exchange = await self._with_retries(new_exchange, delivery)
            self._refuses_formats = True
        message = pack(shaping.finish(exchange.parts), endpoint.issuer)
        if shaping.typed and on_text and message.text:
            on_text(message.text)
        return Reply(message, prices.usage(exchange.tokens, endpoint), exchange.truncated, self.name)

    async def _with_retries(self, new_exchange: Callable[[], Exchange], delivery: Delivery) -> Exchange:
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
        advice = endpoint.key_advice() if failure.kind is AuthenticationError else ADVICE[failure.kind]
        return failure.kind(f"{self.name} at {endpoint.host}: {cause}. {advice}")


def _backoff(failure: Failure, spent: float) -> float:
    """Uneven, so that requests that failed together do not return together."""
    doublings = 0 if failure.wait else spent + (failure.kind is RateLimitError)
    return _FIRST_DELAY * math.exp2(min(doublings, _MOST_DOUBLINGS)) * random.uniform(0.5, 1)
