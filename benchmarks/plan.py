"""A plan's wall time against its critical path, with fixed delays, on SQLite with full sync.

Run `python benchmarks/plan.py [--unit SECONDS] [--tasks N] [--repeats N]`. Each task sleeps 1 to 5 units.
The time covers the whole run, planning and summing up included, with a manager that answers at once.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time

from callboard import Agent, Runner, tool
from callboard.patterns import Brief, Plan, Task, orchestrate
from callboard.testing import ScriptedModel

ITEMS = 20


@tool(repeatable=True)
async def sleeper(brief: Brief) -> list[int]:
    await asyncio.sleep(float(brief.text))
    return list(range(ITEMS))


def task(name, seconds, **links):
    return Task(id=name, worker="sleeper", brief=str(seconds), **links)


def uneven(unit):
    """Four short steps beside one long one: rounds in lock step would lose most here."""
    short = [task(f"short{n}", unit, needs=[f"short{n - 1}"] * (n > 0)) for n in range(4)]
    return [*short, task("long", 4 * unit), task("end", unit, needs=["short3", "long"])]


def study(unit):
    questions = [task(f"question{n}", (2 + n) * unit) for n in range(4)]
    fan_out = [task("list", 2 * unit), task("each", 3 * unit, each="list")]
    return [*questions, *fan_out, task("chart", unit, needs=["each"])]


def tangled(unit, size):
    chance = random.Random(0)
    return [
        task(
            f"t{n}", chance.randint(1, 5) * unit, needs=[f"t{m}" for m in chance.sample(range(n), min(n, 2))]
        )
        for n in range(size)
    ]


def bounds(tasks):
    """The critical path, and the time that rounds in lock step would take. Tasks come in order."""
    ends, levels, slowest = {}, {}, {}
    for one in tasks:
        seconds = float(one.brief)
        before = [*one.needs, one.each] if one.each else one.needs
        ends[one.id] = seconds + max((ends[name] for name in before), default=0)
        level = levels[one.id] = 1 + max((levels[name] for name in before), default=0)
        slowest[level] = max(slowest.get(level, 0), seconds)
    return max(ends.values()), sum(slowest.values())


async def measure(title, tasks, repeats):
    times = []
    for _ in range(repeats):
        manager = Agent("manager", model=ScriptedModel([Plan(tasks=tasks), "Done."]))
        team = orchestrate(manager, [sleeper], max_tasks=len(tasks))
        with tempfile.TemporaryDirectory() as folder:
            async with Runner(team, store=f"{folder}/runs.db") as runner:
                start = time.perf_counter()
                result = await runner.run("Sleep.")
                times.append(time.perf_counter() - start)
        assert result.status == "done", result.reason
    wall, (path, lock_step) = statistics.median(times), bounds(tasks)
    print(
        f"{title:<22} critical path {path:5.2f} s   wall {wall:6.3f} s   {wall / path - 1:+6.1%}"
        f"   (worst {max(times) / path - 1:+.1%}; lock step would be {lock_step / path - 1:+.0%})"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unit", type=float, default=0.2)
    parser.add_argument("--tasks", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    await measure("Uneven branches", uneven(options.unit), options.repeats)
    await measure(f"Fan-out over {ITEMS}", study(options.unit), options.repeats)
    await measure(f"{options.tasks} random tasks", tangled(options.unit, options.tasks), options.repeats)


if __name__ == "__main__":
    asyncio.run(main())
