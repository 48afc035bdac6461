"""Why a model gave no answer."""

from callboard.core.errors import RunFault


class ModelError(RunFault):
    """A model call failed. Subclasses take one argument, the message, so that replay can rebuild them."""
