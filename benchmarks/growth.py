"""How CPU grows with the size of one run or conversation: ten times the work, on SQLite with full sync."""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from callboard import Agent, Context, Runner, node, tool
from callboard.memory import Window
from callboard.testing import FakeClock, ScriptedModel, call

TARGET = 13


@tool(approval=True)
async def pay(number: int) -> int:
    return number


async def poll(number: int) -> int:
    return number


@node
async def payroll(count: int, ctx: Context) -> int:
    return len(await ctx.map(pay, range(count)))


@node
async def watch(count: int, ctx: Context) -> int:
    for number in range(count):
        await ctx.call(poll, number)
        await ctx.sleep("1h")
    return count


async def approvals(size, store):
    async with Runner(payroll, store=store) as runner:
        for request in (await runner.run(size)).requests:
            result = await runner.answer(request.id, True)
    assert result.output == len(result.effects) == size


async def sleeping(size, store):
    async with Runner(watch, store=store, clock=(clock := FakeClock())) as runner:
        await runner.run(size)
        for _ in range(size):
            clock.advance(hours=1)
            (result,) = await runner.run_due()
    assert result.output == len(result.effects) == size


async def talk(agent, size, store):
    model = ScriptedModel(lambda prompt: call("intake", request="x") if is_desk(prompt) else "And then?")
    async with Runner(agent, store=store, model=model) as runner:
        for number in range(size):
            assert (await runner.run(f"Message {number}", session="s")).output == "And then?"
            model.prompts.clear()


def is_desk(prompt):
    return any(spec.name == "intake" for spec in prompt.tools)


async def task(size, store):
    intake = Agent("intake", mode="task", description="Takes the details.", memory=Window())
    await talk(Agent("desk", sub_agents=[intake]), size, store)


async def conversation(size, store):
    await talk(Agent("desk", memory=Window()), size, store)


WORK = {
    "approvals": ("Answering every approval of one `ctx.map`", 100),
    "sleeping": ("An `@node` that calls a function and sleeps, in a loop", 100),
    "task": ("The turns of one task agent, under `Window`", 50),
    "conversation": ("The turns of a conversation, under `Window`", 200),
}


async def measure(name, size):
    with tempfile.TemporaryDirectory() as folder:
        await globals()[name](3, f"{folder}/warm-up.db")  # imports would flatter the ratio
        began = time.process_time()
        await globals()[name](size, f"{folder}/store.db")
        return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_fresh_process(name, size):
    done = subprocess.run(
        [sys.executable, __file__, name, "--size", str(size)], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of: {', '.join(WORK)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, help="measure only this size, here")
    options = parser.parse_args()
    if options.size:
        return print(json.dumps(asyncio.run(measure(options.work[0], options.size))))
    print(f"| Work | Size | CPU | Ratio (target: {TARGET}) | Peak memory |\n|---|--:|--:|--:|--:|")
    for name in options.work or WORK:
        title, size = WORK[name]
        pairs = [[in_a_fresh_process(name, n) for n in (size, 10 * size)] for _ in range(options.repeats)]
        (small, least), (large, most) = (
            map(statistics.median, zip(*samples, strict=True)) for samples in zip(*pairs, strict=True)
        )
        ratio = f"{large / small:.1f}{' (missed)' * (large / small > TARGET)}"
        cells = [
            f"{size} to {10 * size:,}",
            f"{small:.2f} to {large:.2f} s",
            ratio,
            f"{least:.0f} to {most:.0f} MB",
        ]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
