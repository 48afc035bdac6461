"""The one seam between Callboard and a language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from callboard.models.messages import Prompt, Reply

OnText = Callable[[str], None]


class Model(ABC):
    """A language model. One instance may serve many runs, threads and event loops at once."""

    name: str

    @abstractmethod
    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        """Answer one prompt, or raise a `ModelError`.

        With `on_text`, the request is streamed: it is called on the caller's loop with each new piece of
        the reply's text, and the pieces add up to `reply.message.text`.
        """

    def system_text(self, prompt: Prompt) -> str:
        """The system message as it is really sent, with whatever this model adds to it."""
        return prompt.system
