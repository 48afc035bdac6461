"""Limits shared by a whole process, and one model serving many loops."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing

import pytest

from callboard.models import Prompt
from callboard.models.hosted.limits import Limiter, limiter_for
from tests.models.server import chat, error


class Crowd:
    """A response that notes how many requests are inside the server at once."""

    def __init__(self, company, capacity=1000):
        self.inside = self.most = self.refused = 0
        self._company, self._capacity = company, capacity
        self._changed = threading.Condition()

    def __call__(self, _):
        with self._changed:
            if self.inside >= self._capacity:
                self.refused += 1
                return error(429)
            self.inside += 1
            self.most = max(self.most, self.inside)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.most >= self._company, 30)
            self._changed.wait_for(lambda: False, 0.01)  # lingers, so that one too many would be seen
            self.inside -= 1
        return chat("Hello")


async def many(model, count):
    return await asyncio.gather(*(model.generate("Hi") for _ in range(count)))


def test_concurrency_is_shared_by_threads_loops_and_instances(server):
    server.script(crowd := Crowd(company=3))
    models = [server.model(concurrency=3) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda model: asyncio.run(many(model, 8)), models))
    assert answers == [["Hello"] * 8] * 4 and crowd.most == 3


async def test_a_fan_out_far_above_the_providers_limit_finishes(server):
    server.sleep = lambda seconds: asyncio.sleep(seconds * 0.08)
    server.script(crowd := Crowd(company=4, capacity=4))
    assert await many(server.model(), 150) == ["Hello"] * 150
    assert crowd.refused > 0


async def test_concurrency_halves_once_for_a_burst_of_429s_and_then_recovers():
    limiter = Limiter()
    limiter.tighten(16, None)
    async with AsyncExitStack() as stack:
        for slot in [await stack.enter_async_context(limiter.slot()) for _ in range(16)]:
            limiter.throttled(slot)
    assert limiter.allowed == 8
    for _ in range(120):
        limiter.succeeded()
    assert limiter.allowed == 16


async def test_no_minute_holds_more_requests_than_allowed(server):
    now, starts = [0.0], []

    async def skip(seconds):
        now[0] += seconds

    _held = limiter_for(server.url.removeprefix("http://"), "test", lambda: Limiter(lambda: now[0], skip))
    server.script(lambda _: starts.append(now[0]) or chat("Hello"))
    models = server.model(requests_per_minute=3), server.model()
    for turn in range(7):
        await models[turn % 2].generate("Hi")
    assert starts == [0, 0, 0, 60, 60, 60, 120]


async def test_requests_cancelled_while_they_queue_leave_no_place_taken(server):
    model = server.model(concurrency=2)
    tasks = [asyncio.create_task(model.generate("Hi")) for _ in range(20)]
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    server.script(crowd := Crowd(company=2))
    assert await many(model, 4) == ["Hello"] * 4 and crowd.most >= 2


async def test_a_connection_is_reused(server):
    model = server.model()
    for listener in (None, print, None):
        await model.complete(Prompt(), listener)
    assert len({request.port for request in server.requests}) == 1


PROGRAM = """
import asyncio, gc, sys, threading
from callboard.models import load_model

model = load_model("openai-chat:m", base_url=sys.argv[1])

def closed_by_hand():
    loop = asyncio.new_event_loop()
    answer = loop.run_until_complete(model.generate("Hi"))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()
    return answer

def never_stopped():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(model.generate("Hi"), loop).result()

def closed_by_run():
    return asyncio.run(model.generate("Hi"))

for _ in range(3):
    print(globals()[sys.argv[2]]())
    gc.collect()
"""


@pytest.mark.parametrize("way", ["closed_by_run", "closed_by_hand", "never_stopped"])
def test_a_model_outlives_its_loops_without_noise(server, way):
    command = [sys.executable, "-W", "always", "-c", PROGRAM, server.url, way]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stdout.split(), done.stderr) == (["Hello"] * 3, "")


@pytest.mark.skipif(sys.platform != "linux", reason="counts files in /proc")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_loops_that_are_closed_without_a_shutdown_leave_no_pile_of_sockets(server):
    model, before = server.model(), len(os.listdir("/proc/self/fd"))
    for _ in range(30):
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(model.generate("Hi"))
        gc.collect()
    asyncio.run(model.generate("Hi"))
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) < before + 10
