"""The one workflow. It knows a run's id, and nothing else of the user's code or data.

Workflows in flight are replayed against this code, so change its commands only behind `workflow.patched`.
"""

import contextlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError

ACTIVITY = "advance"
TASK_TIMEOUT = timedelta(seconds=3)
_HEARTBEAT_TIMEOUT = timedelta(seconds=5)
_LONGEST_WAIT = timedelta(days=7).total_seconds()  # then it looks whether the run is still there
_ROUNDS = 10  # of history, which every workflow task replays


@dataclass
class Rest:
    """How an activity left its run. "busy" means that it is due, but some process holds its lease."""

    standing: Literal["ended", "waiting", "busy", "error"]
    seconds: float | None = None  # until it is due


@workflow.defn(name="CallboardRun", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = self._is_resting = False

    @workflow.signal
    def wake(self) -> None:
        """Something was stored for the run, perhaps too late for the activity that is under way."""
        self._woken = True

    @workflow.signal
    def nudge(self) -> None:
        """A sweep found the run due. It will come again, so an activity under way is enough."""
        self._woken |= self._is_resting

    @workflow.run
    async def run(self, run_id: str, misses: int = 0) -> None:
        for _ in range(_ROUNDS):
            self._woken = self._is_resting = False
            rest = await self._advance(run_id, is_overdue=misses > 0)
            if rest.standing == "ended" and not self._woken:
                return
            misses = misses + 1 if rest.standing in ("busy", "error") else 0
            if misses:
                pause = min(0.1 * 2 ** min(misses, 10), 1 if rest.standing == "busy" else 30)
            else:
                pause = _LONGEST_WAIT if rest.seconds is None else min(rest.seconds, _LONGEST_WAIT)
            if not self._woken:
                self._is_resting = True
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=max(pause, 0.01))
        workflow.continue_as_new(args=[run_id, misses])

    async def _advance(self, run_id: str, is_overdue: bool) -> Rest:
        try:
            rest: Rest = await workflow.execute_activity(
                ACTIVITY,
                run_id,
                result_type=Rest,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=_HEARTBEAT_TIMEOUT,
                # The loop above retries, so that a dead worker's runs go to the front of the queue.
                retry_policy=RetryPolicy(maximum_attempts=1),
                priority=Priority(priority_key=1 if is_overdue else None),
            )
        except ActivityError:
            return Rest("busy")
        return rest
