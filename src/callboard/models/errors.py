"""Why a model gave no answer."""

from callboard.core.errors import CallboardError, RunFault
from callboard.core.extras import require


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


def require_for_model(extra: str, *modules: str) -> None:
    """A missing extra is a `ModelError` here, so that a fallback list goes on to its next model."""
    try:
        require(extra, *modules)
    except CallboardError as error:
        raise ModelError(str(error)) from None
