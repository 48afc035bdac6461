"""What the runtime itself costs in a long chain and a wide fan-out, on SQLite with full sync.

Run `python benchmarks/workflow.py [SIZE ...]`, where the sizes are further fan-outs, such as 100000.
"""

import asyncio
import statistics
import sys
import tempfile
import time

from callboard import Runner, Workflow
from callboard.patterns import fan_out


async def add_one(n: int) -> int:
    return n + 1


def add_one_in_a_thread(n: int) -> int:
    return n + 1


async def measure(title, build, input, expected, repeats=3):
    """Print the median times, building included, and return the CPU time."""
    cpu, wall = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            async with Runner(build(), store=f"{folder}/runs.db") as runner:
                result = await runner.run(input)
            cpu.append(time.process_time() - cpu_start)
            wall.append(time.perf_counter() - wall_start)
        assert result.output == expected, result.reason
    print(f"{title:<28} CPU {statistics.median(cpu):6.2f} s   wall {statistics.median(wall):6.2f} s")
    return statistics.median(cpu)


async def measure_fan_out(kind, step, size, repeats=3):
    items = list(range(size + 1))
    return await measure(
        f"fan-out of {size:,}, {kind}", lambda: fan_out(step), items[:-1], items[1:], repeats
    )


def chain_of(step, length):
    return Workflow("chain", [("START", *(Workflow.step(step, name=f"step{n}") for n in range(length)))])


async def main(larger):
    for kind, step in (("async", add_one), ("sync", add_one_in_a_thread)):
        await measure(f"chain of 1,000, {kind}", lambda step=step: chain_of(step, 1000), 0, 1000)
        small, large = [await measure_fan_out(kind, step, size) for size in (1000, 10_000)]
        print(f"  10,000 take {large / small:.1f} times the CPU of 1,000")
    for size in larger:
        await measure_fan_out("async", add_one, size, repeats=1)


if __name__ == "__main__":
    asyncio.run(main([int(size) for size in sys.argv[1:]]))
