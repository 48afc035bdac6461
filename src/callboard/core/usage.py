"""What a model call, or a whole run, consumed."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """Counts of calls and tokens. `None` means that a provider did not say; it never stands for zero."""

    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cached_tokens: int = 0  # the part of input_tokens that came from the provider's cache
    reasoning_tokens: int = 0  # the part of output_tokens spent on reasoning
    cost: float | None = 0.0  # US dollars

    def __add__(self, other: "Usage") -> "Usage":
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__slots__)
        return Usage(*(None if a is None or b is None else a + b for a, b in pairs))  # type: ignore[arg-type]
