"""What waiting cases cost: a worker's start, memory and idle CPU, waking one, and `--stats`. Linux only.

Run `python benchmarks/cases.py [--cases 100000]`. Every case is opened through the runner, on SQLite with
full sync. It waits for an event, with a timer in China's working days; each tenth waits for an approver too.
"""

import argparse
import asyncio
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from callboard import SOP, Runner


async def notify() -> None:
    pass


IS_PLAIN = bool(os.environ.get("PLAIN"))  # the same cases without a calendar, to compare
SPAN = "14d" if IS_PLAIN else "10 working days"
WAITING = {"events": {"poke": {"do": notify, "to": "OPEN"}}, "after": {SPAN: "CLOSED"}}
root_agent = SOP(
    "waiting",
    initial="OPEN",
    calendar=None if IS_PLAIN else {"zone": "Asia/Shanghai", "country": "CN"},
    states={
        "OPEN": WAITING | {"next": {"when": "number % 10 == 1", "to": "REVIEW"}},
        "REVIEW": WAITING
        | {"decide": {"assignee": "clerk {desk}", "deadline": SPAN, "choices": {"reject": "CLOSED"}}},
        "CLOSED": {"final": True},
    },
)


async def fill(store: str, count: int) -> list[str]:
    began = time.perf_counter()
    async with Runner(root_agent, store=store) as runner:
        ids = [case.run_id for case in await runner.cases()]  # of a store that was kept
        for first in range(kept := len(ids), count, 200):
            opening = (
                runner.run({"number": n, "desk": n % 7}) for n in range(first, min(first + 200, count))
            )
            ids += [result.run_id for result in await asyncio.gather(*opening) if result.status == "waiting"]
    assert len(ids) >= count
    size = os.path.getsize(store) / 2**20
    print(f"Opened {len(ids) - kept:,} in {time.perf_counter() - began:.0f} s; the store has {size:.0f} MB.")
    return ids


async def start_worker(store: str) -> tuple[subprocess.Popen[bytes], float]:
    """A worker, and the time from launching it until it has closed a case that was due."""
    async with Runner(root_agent, store=store, clock=lambda: time.time() - 31 * 86400) as runner:
        due = (await runner.run({"number": 0})).run_id
        began = time.perf_counter()
        command = [sys.executable, "-m", "callboard", "worker", __file__, "--store", store]
        worker = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while (await runner.get(due)).status != "done":
            assert worker.poll() is None, f"The worker exited. To see why, run {command}."
            await asyncio.sleep(0.01)
        return worker, time.perf_counter() - began


def cpu_seconds(pid: int) -> float:
    return (
        sum(int(path.read_text("ascii").split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        / 1e9
    )


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text("utf-8").split("VmHWM:")[1].split()[0]) / 1024


async def measure_worker(store: str, starts: int, idle: float) -> tuple[float, float, float]:
    times = []
    for number in range(starts):
        worker, seconds = await start_worker(store)
        try:
            times.append(seconds)
            if number == 0:
                await asyncio.sleep(1)
                before = cpu_seconds(worker.pid)
                await asyncio.sleep(idle)
                share, memory = (cpu_seconds(worker.pid) - before) / idle, peak_megabytes(worker.pid)
        finally:
            worker.terminate()
            worker.wait()
    return statistics.median(times), memory, share


async def measure_waking(stores: dict[str, list[str]], wakes: int) -> list[float]:
    """The median time of an event that runs an action, taking the stores in turn."""
    runners = {store: Runner(root_agent, store=store) for store in stores}
    times: dict[str, list[float]] = {store: [] for store in stores}
    pick = random.Random(0).choice
    for _ in range(wakes):
        for store, ids in stores.items():
            began = time.perf_counter()
            result = await runners[store].send(pick(ids), "poke")
            times[store].append(time.perf_counter() - began)
            assert result.status == "waiting"
    for runner in runners.values():
        await runner.close()
    return [statistics.median(each) for each in times.values()]


def measure_stats(store: str) -> float:
    """The whole command, with Python's start."""
    times, command = [], [sys.executable, "-m", "callboard", "cases", "--stats", "--store", store]
    for _ in range(3):
        began = time.perf_counter()
        assert b"clerk 1" in subprocess.run(command, capture_output=True, check=True).stdout
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def main(cases: int, starts: int, idle: float, wakes: int, keep: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        none, few, many = (f"{folder}/{name}.db" for name in ("none", "few", "many"))
        many = keep or many
        ids = {few: await fill(few, 100), many: await fill(many, cases)}
        memories = []
        for store, count in ((none, 0), (many, cases)):
            seconds, memory, share = await measure_worker(store, starts, idle)
            memories.append(memory)
            print(
                f"Worker with {count:>7,}: starts in {seconds:.2f} s, {memory:.1f} MB, {share:.2%} of a core"
            )
        print(f"Extra memory: {memories[1] - memories[0]:+.1f} MB")
        small, large = await measure_waking(ids, wakes)
        print(f"Waking one: {small * 1000:.1f} ms among 100, {large * 1000:.1f} ms among {cases:,}", end="")
        print(f" ({large / small:.2f} times)")
        print(f"`cases --stats`: {measure_stats(many):.2f} s over {cases:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--starts", type=int, default=5, help="worker starts to take the median of")
    parser.add_argument("--idle", type=float, default=15, help="seconds over which idle CPU is measured")
    parser.add_argument("--wakes", type=int, default=200)
    parser.add_argument("--keep", metavar="FILE", help="keep the large store here, and use it again")
    asyncio.run(main(**vars(parser.parse_args())))
