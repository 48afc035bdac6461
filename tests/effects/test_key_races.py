"""Processes that race on the same `once=` keys: python -m tests.effects.test_key_races KEYS [STORE]."""

import asyncio
import json
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

from callboard import Context, Runner, node, tool
from tests.helpers import append, lines, python

PROCESSES = 8
KEYS_A_HEAT = 50


async def race(number, keys, store, folder, starting_line):
    @tool(once="order")
    async def pay(order: int) -> None:
        append(folder / "ledger", f"{order} {number}")

    @node
    async def pay_all(orders: list[int], ctx: Context) -> None:
        await ctx.map(pay, orders, concurrency=10, on_error="collect")

    async with Runner(pay_all, store=store) as runner:
        for first in range(0, keys, KEYS_A_HEAT):
            starting_line.wait(60)  # or one would get ahead, and the others only find its keys taken
            result = await runner.run(list(range(first, min(first + KEYS_A_HEAT, keys))))
            assert result.status == "done", result.reason
            for effect in result.effects:
                append(folder / "records", effect.status)


def tally_of_race(keys, store=None):
    forking = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = keys, store or folder / "runs.db", folder, forking.Barrier(PROCESSES)
        racers = [forking.Process(target=lambda n=n: asyncio.run(race(n, *shared))) for n in range(PROCESSES)]
        for racer in racers:
            racer.start()
        for racer in racers:
            racer.join()
        assert [racer.exitcode for racer in racers] == [0] * PROCESSES
        paid = [line.split() for line in lines(folder / "ledger")]
        return {
            "effects": len(paid),
            "keys used": len({order for order, _ in paid}),
            "recorded": Counter(lines(folder / "records")),
            "winners": len({racer for _, racer in paid}),
        }


def assert_each_key_is_used_once(keys, store):
    process = python("-m", "tests.effects.test_key_races", keys, store)  # pytest's own is not safe to fork
    out, err = process.communicate()
    assert process.returncode == 0, err
    tally = json.loads(out)
    assert tally["effects"] == tally["keys used"] == keys
    assert tally["recorded"] == {"done": keys, "declined": (PROCESSES - 1) * keys}
    assert tally["winners"] > 1


def test_eight_processes_racing_on_a_thousand_keys_make_a_thousand_effects(store):
    assert_each_key_is_used_once(1000, store)


if __name__ == "__main__":
    print(json.dumps(tally_of_race(int(sys.argv[1]), *sys.argv[2:])))
