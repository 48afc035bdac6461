"""The one seam between Callboard and a language model: how a call can fail, and `Model` itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

from pydantic import PydanticUserError, ValidationError

from callboard.base.errors import CallboardError, RunFault
from callboard.base.options import require
from callboard.base.values import adapter, clip, explain
from callboard.models.connections import close_connections as close_connections
from callboard.models.mending import mended, whole
from callboard.models.messages import File, Message, Prompt, Reply

OnText = Callable[[str], None]
T = TypeVar("T")

_OUTPUT_ATTEMPTS = 3


class ModelError(RunFault):
    """A model call failed. Subclasses take one argument, the message, so that replay can rebuild them."""


class AuthenticationError(ModelError):
    """The key is missing, wrong, or not allowed to use this model."""


class QuotaError(ModelError):
    """The account is out of credit or quota, so waiting a little does not help."""


class RateLimitError(ModelError):
    """The provider still asked us to slow down after every retry."""


class UnavailableError(ModelError):
    """The server was unreachable, overloaded or silent, or its reply broke off. Later it may work."""


class ContextLengthError(ModelError):
    """The prompt does not fit in the model's context window."""


class RefusalError(ModelError):
    """The model, or its provider's content filter, declined to answer."""


class TruncationError(ModelError):
    """The output limit cut the answer short."""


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

    def accepts(self, media_type: str) -> bool:
        """Whether a message may carry an image or a PDF of this type."""
        return True

    @property
    def priced(self) -> bool:
        """Whether replies say what they cost."""
        return False

    @property
    def context_window(self) -> int | None:
        """How many tokens a prompt and its reply may hold together, if that is known."""
        return None

    @overload
    async def generate(self, text: str, *, instruction: str = "", files: Sequence[File] = ()) -> str: ...

    @overload
    async def generate(
        self, text: str, *, output_schema: type[T], instruction: str = "", files: Sequence[File] = ()
    ) -> T: ...

    @overload
    async def generate(
        self, text: str, *, output_schema: Any, instruction: str = "", files: Sequence[File] = ()
    ) -> Any: ...

    async def generate(
        self, text: str, *, output_schema: Any = str, instruction: str = "", files: Sequence[File] = ()
    ) -> Any:
        """Ask one question, with no agent. The answer is text, or a valid value of `output_schema`."""
        if not isinstance(text, str):
            raise CallboardError(f"generate() takes its question as a str, not {type(text).__name__}.")
        if not isinstance(files, Sequence) or not all(isinstance(file, File) for file in files):
            raise CallboardError("`files` must be a list of File. Make one with File.from_path(path).")
        question = Message("user", whole(text), files=tuple(files))
        prompt = Prompt(instruction, (question,), output_schema=_json_schema(output_schema))
        for _ in range(_OUTPUT_ATTEMPTS):
            reply = await self.complete(prompt)
            reply = replace(reply, message=mended(reply.message, prompt.output_schema))
            if reply.truncated:
                raise TruncationError(
                    f"{self.name} reached its output limit before it finished. "
                    "Raise max_tokens in load_model, or ask for less."
                )
            if output_schema is str:
                return reply.message.text
            try:
                return adapter(output_schema).validate_json(reply.message.text)
            except ValidationError as error:
                problem = explain(error)
            correction = Message("user", f"That answer is not valid ({problem}). Give it again, corrected.")
            prompt = replace(prompt, messages=(*prompt.messages, reply.message, correction))
        raise ModelError(
            f"{self.name} gave no valid answer in {_OUTPUT_ATTEMPTS} tries ({problem}). It last wrote "
            f"{clip(reply.message.text, 200)!r}. Simplify the output type, or use a stronger model."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '')}>"


def _json_schema(annotation: Any) -> dict[str, Any] | None:
    if annotation is str:
        return None
    try:
        if not isinstance(annotation, dict | str):
            return adapter(annotation).json_schema()
    except PydanticUserError:
        pass
    raise CallboardError(
        f"output_schema must be a type that Pydantic can check, such as a BaseModel or list[int], "
        f"not {clip(repr(annotation), 80)}."
    )


def require_for_model(extra: str, *modules: str) -> None:
    """A missing extra is a `ModelError` here, so that a fallback list goes on to its next model."""
    try:
        require(extra, *modules)
    except CallboardError as error:
        raise ModelError(str(error)) from None
