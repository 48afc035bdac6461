"""Reaching Temporal, and telling it that a run needs a worker."""

import asyncio
import re
from datetime import timedelta
from typing import Any

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from callboard.base.errors import CallboardError
from callboard.base.threads import Forkable
from callboard.cluster.workflow import TASK_TIMEOUT, RunWorkflow

_TIMEOUT = timedelta(seconds=10)
_REFUSALS = (RPCStatusCode.NOT_FOUND, RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED)


class Unreachable(CallboardError):
    """Temporal has answered before and does not now, so this will probably pass."""


class Connection(Forkable):
    def __init__(self, target: Any) -> None:
        self._client = target if isinstance(target, Client) else None
        if self._client is None and not (isinstance(target, str) and re.fullmatch(r"[^\s/@]+:\d+", target)):
            raise CallboardError('Give Temporal as "HOST:PORT", such as "localhost:7233", or as its Client.')
        self._address = target.service_client.config.target_host if self._client else target
        self._connecting: asyncio.Task[Client] | None = None
        self._is_inherited = False
        self.mind_forks()

    def after_fork_in_child(self) -> None:
        self._is_inherited = self._client is not None

    async def client(self) -> Client:
        if self._is_inherited:
            raise CallboardError(
                "Temporal's client does not survive a fork. Connect to it only in the forked process."
            )
        if self._client is None:
            task = self._connecting
            if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
                task = self._connecting = asyncio.create_task(self._connect())
            self._client = await asyncio.shield(task)
        return self._client

    async def wake(self, app: str, run_id: str, signal: str = "wake") -> None:
        """Signal the run's workflow, starting one if there is none."""
        try:
            await (await self.client()).start_workflow(
                RunWorkflow.run,
                args=[run_id, 0],
                id=f"callboard/{run_id}",
                task_queue=queue_of(app),
                task_timeout=TASK_TIMEOUT,
                start_signal=signal,
                rpc_timeout=_TIMEOUT,
            )
        except RPCError as error:
            raise self._problem(error) from None

    async def has_backlog(self, app: str) -> bool:
        """Whether tasks wait for a worker. Raises unless the server lets us use the app's task queue."""
        client = await self.client()
        for kind in (TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY, TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW):
            request = DescribeTaskQueueRequest(
                namespace=client.namespace,
                task_queue=TaskQueue(name=queue_of(app)),
                task_queue_type=kind,
                report_stats=True,
            )
            try:
                queue = await client.workflow_service.describe_task_queue(
                    request, retry=True, timeout=_TIMEOUT
                )
            except RPCError as error:
                raise self._problem(error) from None
            if queue.stats.approximate_backlog_age.seconds:
                return True
        return False

    async def _connect(self) -> Client:
        try:
            # The namespace, TLS and API key come from TEMPORAL_* variables or temporal.toml, as for its CLI.
            settings = ClientConfig.load_client_connect_config()
            settings["target_host"] = self._address
            async with asyncio.timeout(_TIMEOUT.total_seconds()):
                return await Client.connect(**settings)
        except (RuntimeError, ValueError, OSError) as error:
            causes = re.findall(r'"([^"]+)"', str(error))  # the message is a Rust value
            cause = causes[-1] if causes else str(error) or "no answer"
            raise CallboardError(
                f"Cannot connect to Temporal at {self._address} ({cause}). "
                "Check the address, and TEMPORAL_TLS and TEMPORAL_API_KEY if the server needs them."
            ) from None

    def _problem(self, error: RPCError) -> CallboardError:
        if error.status in _REFUSALS:
            return CallboardError(
                f"Temporal at {self._address} refused: {error.message.rstrip('.')}. "
                "Check TEMPORAL_NAMESPACE and TEMPORAL_API_KEY."
            )
        return Unreachable(f"Temporal at {self._address} does not answer ({error.message}).")


def queue_of(app: str) -> str:
    return f"callboard/{app}"
