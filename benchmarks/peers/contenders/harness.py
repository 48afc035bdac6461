"""What each contender's process does. It checks every result, and prints one measurement as JSON.

A contender gives async context managers. `agent(url, path)` yields a function from a message to the reply;
`chain(size, path)` one from 0 to `size`; `fan_out(size, path)` one from a list to each item plus one.
"""

import asyncio
import json
import random
import sys
import time
from pathlib import Path

INSTRUCTION = "Fetch the pages that the user asks for."
AT_ONCE = 100
_fetched = []


async def fetch(page: int) -> str:
    """Fetch one page."""
    _fetched.append(page)
    return f"PAGE-TEXT {random.Random(page).randbytes(512).hex()}"[:1000]


async def _converse(ask, pages):
    answer = await ask(f"Fetch {pages} pages.")
    assert answer == f"Fetched {pages} pages.", answer


async def _timed(work):
    cpu, wall = time.process_time(), time.perf_counter()
    await work
    return {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}


async def start(contender, url, path, size):
    async with contender["agent"](url, path) as ask:
        await _converse(ask, 0)
        return {"cpu": time.process_time()}


async def loop(contender, url, path, size):
    async with contender["agent"](url, path.with_name("warm-up")) as ask:
        await _converse(ask, 1)
    async with contender["agent"](url, path) as ask:
        times = await _timed(_converse(ask, size))
    assert _fetched == [1, *range(1, size + 1)]
    return times | {"disk": sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))}


async def many(contender, url, path, size):
    waiting = iter(range(size))

    async def client():
        for _ in waiting:
            await _converse(ask, 1)

    async def everyone():
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))

    async with contender["agent"](url, path) as ask:
        await _converse(ask, 1)
        times = await _timed(everyone())
    assert len(_fetched) == size + 1
    return times


async def _graph(build, path, size, given, expected):
    """Building the graph is left out, as an application does it once."""

    async def check(run, size):
        assert await run(given(size)) == expected(size)

    async with build(2, path.with_name("warm-up")) as run:
        await check(run, 2)
    async with build(size, path) as run:
        return await _timed(check(run, size))


async def chain(contender, url, path, size):
    return await _graph(contender["chain"], path, size, lambda size: 0, lambda size: size)


async def fan_out(contender, url, path, size):
    return await _graph(
        contender["fan_out"], path, size, lambda n: list(range(n)), lambda n: list(range(1, n + 1))
    )


def main(**contender):
    work, url, folder, size = sys.argv[1:5]
    print(json.dumps(asyncio.run(globals()[work](contender, url, Path(folder, "store"), int(size)))))


def variant():
    return "".join(sys.argv[5:])
