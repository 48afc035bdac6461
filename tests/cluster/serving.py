"""Workers inside the test's own process. They share nothing with the client but the two servers."""

import asyncio
import contextlib
import secrets

import pytest

from callboard import Runner


@pytest.fixture
async def cluster(store, temporal):
    """Gives a client of workers whose `deps` are "worker 1", "worker 2" and so on."""
    app, runners, serving = f"应用 {secrets.token_hex(4)}", [], []

    def make(root, *, workers=1, concurrency=8, **options):
        options = {"store": store, "temporal": temporal.address, "app": app, **options}
        for _ in range(workers):
            runners.append(Runner(root, deps=f"worker {len(serving) + 1}", **options))
            serving.append(asyncio.create_task(runners[-1].serve(concurrency=concurrency)))
        runners.append(Runner(root, deps="client", **options))
        return runners[-1]

    yield make
    for task in serving:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    await asyncio.gather(*(runner.close() for runner in runners))
