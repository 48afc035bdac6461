"""How long the API takes to open a long run, and the lists of a full store.

    python benchmarks/web.py [--steps 10000] [--runs 100000]

It serves each store with the real command, and times whole HTTP requests, parsing included. Each figure is
the slowest of five, the first among them, and is set against the same request at a hundredth of the size.
The long run is really run. The listed runs are written straight into the store.
"""

import argparse
import asyncio
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from callboard import Context, Runner, node
from callboard.journal.entries import Entry
from callboard.journal.records import Run
from callboard.stores import open_store


async def double(number: int) -> dict:
    return {"number": 2 * number, "text": "这是一条示例结果, of about the length that a tool gives. " * 3}


@node
async def root_agent(ctx: Context, steps: int) -> int:
    return len(await ctx.map(double, range(steps), concurrency=200))


async def fill(path: Path, steps: int, runs: int) -> str:
    store = open_store(path)

    def create(number: int):
        status = "failed" if number == 0 else "done"  # so that a filter has to look furthest
        run = Run(f"run_{number}", "root_agent", f"s{number // 4}", "root_agent", number, number)
        run.user, run.status, run.output, run.due_at = f"user{number // 100}", status, 1, None
        return store.create(run, Entry(run.id, 1, "", "", "input", number, {"input": 1}))

    for start in range(0, runs, 1000):
        await asyncio.gather(*map(create, range(start, min(runs, start + 1000))))
    await store.close()
    async with Runner(root_agent, store=path) as runner:
        result = await runner.run(steps)
    assert result.output == steps, result
    return result.run_id


@contextlib.contextmanager
def served(path: Path):
    command = [sys.executable, "-m", "callboard", "web", __file__, "--port", "0", "--store", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            with httpx2.Client(base_url=f"{url}api/", timeout=120, trust_env=False) as http:
                http.get("health").raise_for_status()
                yield http
        finally:
            server.terminate()


def measure(steps: int, runs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        run_id = asyncio.run(fill(path, steps, runs))
        with served(path) as http:
            found = {}

            def time_it(name: str, route: str, **params):
                for _ in range(5):
                    began = time.perf_counter()
                    reply = http.get(route, params=params).raise_for_status().json()
                    found[name] = max(found.get(name, 0.0), time.perf_counter() - began)
                return reply

            tree = time_it("A run's steps", f"runs/{run_id}/steps")["steps"]
            assert sum(step["type"] == "tool" for step in tree) == steps
            time_it("One step", f"runs/{run_id}/step", path=tree[-1]["path"])
            time_it("The graph with its way", "graph", run=run_id)
            assert time_it("Runs, first page", "runs")["items"][0]["id"] == run_id
            assert time_it("Runs, oldest first", "runs", sort="oldest")["items"][0]["id"] == "run_0"
            assert len(time_it("Runs, by a rare status", "runs", status="failed")["items"]) == 1
            time_it("Runs, by user", "runs", user="user0")
            time_it("Sessions", "sessions", cursor=http.get("sessions").json()["next"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=100_000)
    sizes = parser.parse_args()
    small = measure(max(1, sizes.steps // 100), max(2, sizes.runs // 100))
    full = measure(sizes.steps, sizes.runs)
    print(f"{sizes.steps:,} steps, {sizes.runs:,} runs. The target is under 1,000 ms.")
    for name, seconds in full.items():
        print(f"{name:<26}{seconds * 1000:7.0f} ms  {seconds / small[name]:5.1f} times that at a hundredth")
    sys.exit(max(full.values()) >= 1)


if __name__ == "__main__":
    main()
