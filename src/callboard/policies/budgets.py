"""Keeping a node's budget: counting what is spent inside it, and stopping when its time is up."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.journal.budget import Budget, Usage

_payer: ContextVar[tuple[Node, Step] | None] = ContextVar("payer", default=None)


class Metering(Layer):
    policy = Budget

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        outside = step.inherited
        with step.execution.metering(step.path, node.policies[Budget]) as meter:
            step.inherited = dataclasses.replace(outside, meters=(*outside.meters, meter))
            try:
                return await next(node, step, input)
            finally:
                step.inherited = outside


class Extras(Layer):
    """Bills a call for what its code spends without a step of its own, as on embeddings."""

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        outer = _payer.get()
        _payer.set((node, step))
        try:
            return await next(node, step, input)
        finally:
            _payer.set(outer)


def check_extra_spending() -> None:
    """Only what is safe to repeat is stopped midway."""
    if (payer := _payer.get()) and (payer[0].repeatable or payer[0].is_scope):
        check_amounts(payer[1])


def spend_extra(usage: Usage) -> None:
    if payer := _payer.get():
        step = payer[1]
        for meter in step.inherited.meters:
            meter.usage += usage
        total = usage + Usage(**step.marks.get("usage", {}))
        step.marks["usage"] = {"input_tokens": total.input_tokens, "cost": total.cost}


def check_amounts(step: Step) -> None:
    """For a request that needs tokens and money, but is not another model call."""
    for meter in step.inherited.meters:
        amounts = dataclasses.replace(meter.budget, model_calls=None)
        dataclasses.replace(meter, budget=amounts).check_model_call()


class TimeLimit(Layer):
    """Only what is safe to repeat is cut off midway. Any other call that has begun may finish."""

    def covers(self, node: Node, step: Step) -> bool:
        return not node.is_scope and any(meter.budget.seconds is not None for meter in step.inherited.meters)

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        async with in_time(step, interrupt=node.repeatable):
            return await next(node, step, input)


@contextlib.asynccontextmanager
async def in_time(step: Step, interrupt: bool) -> AsyncIterator[None]:
    """Stop if a budget's working time is up; with `interrupt`, also in the middle of the block."""
    now = step.execution.now()
    timed = [(left, m) for m in step.inherited.meters if (left := m.seconds_left(now)) is not None]
    if not timed:
        yield
        return
    left, meter = min(timed, key=lambda pair: pair[0])
    if left <= 0:
        raise meter.out_of_time()
    try:
        async with asyncio.timeout(left if interrupt else None) as limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise meter.out_of_time() from None
        raise
