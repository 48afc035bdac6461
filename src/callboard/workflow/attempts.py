"""Running one step of a workflow within its time limit, and again if it fails."""

import asyncio
from typing import Any

from callboard.core import failures, recovery
from callboard.core.node import Node, perform
from callboard.core.step import Step
from callboard.core.waits import Sleep
from callboard.workflow.edges import Placed

_BACKOFF = Sleep(stay_up=60.0)  # a caller would rather wait this long than be told to come back


async def try_step(placed: Placed, node: Node, step: Step, input: Any, timers: dict[int, Step]) -> Any:
    """Every try shares the step's path, so what an earlier one finished inside it is not done again."""
    while True:
        failed = step.count("failed")
        if step.outcome is None and 0 < failed <= placed.retries:
            if failed not in timers:
                timers[failed] = step.scope.step(f"{step.name}:backoff:{failed}", _BACKOFF.kind)
            await perform(_BACKOFF, timers[failed], placed.backoff * 2 ** (failed - 1))
        try:
            if placed.timeout is None:
                return await perform(node, step, input)
            return await _in_time(placed.timeout, node, step, input)
        except Exception:
            if not has_failed(step) or step.count("failed") > placed.retries:
                raise
            if not await recovery.reopen(step, functions=True):
                raise


def has_failed(step: Step) -> bool:
    return step.outcome is not None and step.outcome.kind == "failed"


async def _in_time(seconds: float, node: Node, step: Step, input: Any) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await perform(node, step, input)
    except TimeoutError:
        if not limit.expired():
            raise
    if step.outcome is None:
        doubt = "" if node.repeatable else f" {recovery.IN_DOUBT}."
        error = TimeoutError(f"{step.name} timed out after {seconds:g} s.{doubt}")
        step.end("failed", error=failures.record(error, step.path))
    return await perform(node, step, input)
