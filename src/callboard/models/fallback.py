"""Several models, tried in turn."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

from callboard.models import losses
from callboard.models.base import ContextLengthError, Model, ModelError, OnText
from callboard.models.messages import Prompt, Reply

has_fallback = ContextVar("has_fallback", default=False)  # so a throttle is not worth a minute's wait


class Delivery:
    """Passes text on, and remembers that it did: another attempt would then show the text twice."""

    def __init__(self, on_text: OnText | None) -> None:
        self._on_text = on_text
        self.started = False

    def __call__(self, text: str) -> None:
        if text and self._on_text:
            self.started = True
            self._on_text(text)


class FallbackModel(Model):
    def __init__(self, models: Sequence[Model]) -> None:
        self._models = tuple(models)
        self.name = " | ".join(model.name for model in models)

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        return await losses.included(self._first_reply(prompt, on_text))

    async def _first_reply(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        delivery = Delivery(on_text)
        failures: list[ModelError] = []
        for left, model in zip(reversed(range(len(self._models))), self._models, strict=True):
            losses.before_another_attempt()
            token = has_fallback.set(has_fallback.get() or left > 0)
            try:
                reply = await model.complete(prompt, delivery if on_text else None)
            except ModelError as error:
                if delivery.started:
                    raise
                failures.append(error)
            else:
                return replace(reply, model=reply.model or model.name)
            finally:
                has_fallback.reset(token)
        # A prompt that is too long is the one failure that the caller can mend at once.
        cause = next((each for each in failures if isinstance(each, ContextLengthError)), failures[0])
        raise type(cause)("Every model failed." + "".join(f"\n- {each}" for each in failures)) from cause

    def system_text(self, prompt: Prompt) -> str:
        return self._models[0].system_text(prompt)

    def accepts(self, media_type: str) -> bool:
        return all(model.accepts(media_type) for model in self._models)

    @property
    def priced(self) -> bool:
        return all(model.priced for model in self._models)

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (model.context_window for model in self._models)), default=None)
