"""Limits on what a run may consume."""

from dataclasses import dataclass

from callboard.core.errors import CallboardError


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """Limits for one run, across its branches and restarts. A run that reaches one is `stopped`."""

    model_calls: int | None = None  # replaces the default limit on each agent's turns

    def __post_init__(self) -> None:
        if self.model_calls is not None and (type(self.model_calls) is not int or self.model_calls < 0):
            raise CallboardError(f"Budget(model_calls=) must be a whole number, not {self.model_calls!r}.")
