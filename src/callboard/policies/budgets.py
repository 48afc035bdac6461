"""Keeping a node's budget: counting what is spent inside it, and stopping when its time is up."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.journal.budget import Budget


class Metering(Layer):
    def covers(self, node: Node, step: Step) -> bool:
        return Budget in node.policies

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        outside = step.inherited
        with step.execution.metering(step.path, node.policies[Budget]) as meter:
            step.inherited = dataclasses.replace(outside, meters=(*outside.meters, meter))
            try:
                return await next(node, step, input)
            finally:
                step.inherited = outside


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
