"""What a run, or one part of it, has consumed and may consume."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from callboard.base.errors import CallboardError, Stopped
from callboard.base.values import fields_of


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """Limits that hold across parallel branches and restarts. Reaching one stops the work gracefully."""

    model_calls: int | None = None  # replaces the default limit on each agent's turns
    tool_calls: int | None = None
    tokens: int | None = None  # input and output together
    cost: float | None = None  # US dollars
    seconds: float | None = None  # of work; time spent waiting for a person or a timer does not count

    def __post_init__(self) -> None:
        for name, limit in fields_of(self).items():
            kinds = (int, float) if name in ("cost", "seconds") else (int,)
            if limit is not None and not (type(limit) in kinds and 0 <= limit < float("inf")):
                kind = "a number" if float in kinds else "a whole number"
                raise CallboardError(f"Budget({name}=) must be {kind}, 0 or more, not {limit!r}.")


def check_budget(budget: Budget | None) -> None:
    if budget is not None and not isinstance(budget, Budget):
        raise CallboardError(f"A budget is given as Budget(model_calls=...), not {budget!r}.")


def tighter(one: Budget | None, other: Budget | None) -> Budget | None:
    if one is None or other is None:
        return one or other
    pairs = {name: (limit, getattr(other, name)) for name, limit in fields_of(one).items()}
    return Budget(
        **{name: min((n for n in pair if n is not None), default=None) for name, pair in pairs.items()}
    )


def used(usage: Usage, kind: str) -> float | None:
    """What counts against the limit of this name. None if a model did not say."""
    if kind != "tokens":
        return getattr(usage, kind)  # type: ignore[no-any-return]
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return usage.input_tokens + usage.output_tokens


@dataclass(slots=True)
class Meter:
    """What has been spent against one budget: the run's own (its path is ""), or a node's."""

    path: str
    budget: Budget
    usage: Usage
    seconds: float = 0.0
    since: float | None = None  # when the current stretch of work began
    reserved: int = 0  # model calls kept back for a last answer
    answering: bool = False  # that last answer is being made, so of the model's limits only calls still hold
    overtime: bool = False  # a remedy is at work, and may finish however late it is
    set_aside: Callable[[str, str], float] | None = None  # by path and kind: what others may still spend

    def elapsed(self, now: float) -> float:
        return self.seconds + (0.0 if self.since is None else max(0.0, now - self.since))

    def seconds_left(self, now: float) -> float | None:
        limit = self.budget.seconds
        return None if limit is None or self.overtime else limit - self.elapsed(now)

    def free(self, kind: str) -> float | None:
        """What is neither spent nor set aside. None if there is no such limit."""
        if (limit := getattr(self.budget, kind)) is None:
            return None
        taken = self._taken(kind)
        return 0 if taken is None else max(0, limit - taken - (self.reserved if kind == "model_calls" else 0))

    def check_model_call(self) -> None:
        budget = self.budget
        kept_back = 0 if self.answering else self.reserved
        if (
            budget.model_calls is not None
            and (self._taken("model_calls") or 0) + kept_back >= budget.model_calls
        ):
            raise self.spent(f"{budget.model_calls} model calls")
        if budget.tokens is not None and not self.answering:
            self._check_amount(self._taken("tokens"), budget.tokens, f"{budget.tokens:,} tokens")
        if budget.cost is not None and not self.answering:
            self._check_amount(self._taken("cost"), budget.cost, f"${budget.cost:g}")

    def check_tool_call(self) -> None:
        if self.budget.tool_calls is not None and (self._taken("tool_calls") or 0) >= self.budget.tool_calls:
            raise self.spent(f"{self.budget.tool_calls} tool calls")

    def out_of_time(self) -> Stopped:
        return self.spent(f"{self.budget.seconds:g} s of working time")

    def spent(self, limit: str) -> Stopped:
        fix = "Raise that budget and resume" if self.path else "Resume it with a larger Budget"
        return Stopped(
            f"{self.path or 'The run'} used its budget of {limit}. {fix} to go on.", path=self.path
        )

    def saved(self, now: float) -> dict[str, Any]:
        return {"usage": fields_of(self.usage), "seconds": self.elapsed(now)}

    def _taken(self, kind: str) -> float | None:
        amount = used(self.usage, kind)
        return amount + self.set_aside(self.path, kind) if self.set_aside and amount is not None else amount

    def _check_amount(self, amount: float | None, limit: float, label: str) -> None:
        if amount is None:
            reason = f"A model did not report its usage, so the budget of {label} cannot be kept."
            raise Stopped(reason, path=self.path)
        if amount >= limit:
            raise self.spent(label)
