"""Seeded random workflows, a plain evaluation of each, and a program that runs them under kill -9.

A shape is a tuple: its kind, its name, and its parts. `evaluate` reads shapes directly, and shares nothing
with the scheduler.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import sys
import threading
import traceback
import zlib
from collections import Counter

from pydantic import BaseModel

from callboard import Context, Event, Join, Runner, Tool, Workflow
from callboard.patterns import Failure
from tests.helpers import append, lines

LAPS = 3


class Box(BaseModel):
    n: int


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


def chosen(name, n, count):
    return [index for index in range(count) if mix(name, n, index) % 3]


def random_shape(seed):
    rng, names = random.Random(seed), (f"s{number}" for number in itertools.count())

    def shape(depth):
        name = next(names)
        kinds = ["chain", "chain", "split", "route", "loop", "nested", "tangle"]
        kind = rng.choice(kinds if depth else ["step", "step", "flaky", "fails"])
        if kind == "tangle":  # any acyclic graph: for each node, what it is and which earlier ones feed it
            sorts = rng.choices(["step", "router", "join"], k=rng.randint(3, 7))
            feeds = [rng.sample(range(at + 1), min(at + 1, rng.randint(1, 3))) for at in range(len(sorts))]
            return kind, name, list(zip(sorts, feeds, strict=True))
        count = {"chain": 2, "split": rng.randint(2, 4), "route": 2, "loop": 1, "nested": 1}.get(kind, 0)
        return kind, name, [shape(rng.randrange(depth)) for _ in range(count)]

    return "chain", "top", [shape(3), shape(3)]


def evaluate(shape, n, calls, visits):
    """The shape's last step and its result. `calls` gets the name and input of each function call."""
    kind, name, parts = shape

    def step(name, n):
        calls.append(f"{name} {n}")
        return name, mix(name, n)

    def joined(name, results):
        return step(name, mix(sorted(results.items())))

    if kind in ("step", "flaky"):
        return step(name, n)
    if kind == "fails":
        step(name, n)
        return step(f"{name}_mend", n)
    if kind == "chain":
        return evaluate(parts[1], evaluate(parts[0], n, calls, visits)[1], calls, visits)
    if kind == "nested":
        return name, evaluate(parts[0], n, calls, Counter())[1]
    if kind == "route":
        _, n = step(name, n)
        return evaluate(parts[n % 2], n, calls, visits)
    if kind == "split":  # the first branch always runs, and the others may be skipped
        _, n = step(name, n)
        taken = [0, *(index + 1 for index in chosen(name, n, len(parts) - 1))]
        return joined(f"{name}_sum", dict(evaluate(parts[index], n, calls, visits) for index in taken))
    if kind == "loop":
        while True:
            _, n = evaluate(parts[0], step(name, n)[1], calls, visits)
            visits[name] += 1
            if visits[name] > LAPS:
                return step(f"{name}_spent", n) if visits[name] == LAPS + 1 else sys.exit("stopped")
            _, n = step(f"{name}_check", n)
            if n % 3 == 0:
                return step(f"{name}_done", n)
    sent = [[step(f"{name}_0", n)[1]]]
    for at, (sort, feeds) in enumerate(parts, 1):
        got = [
            (f"{name}_{feed}", value)
            for feed in feeds
            for value in sent[feed]
            if not (feed and parts[feed - 1][0] == "router") or at in chosen(f"{name}_{feed}", value, 9)
        ]
        if sort == "join":
            sent.append([joined(f"{name}_{at}", dict(got))[1]] if got else [])
        else:
            sent.append([step(f"{name}_{at}", value)[1] for _, value in got])
    return joined(f"{name}_sum", {f"{name}_{at}": values[-1] for at, values in enumerate(sent) if values})


def expected(seed):
    """The result, or None if a loop runs out of visits for good; and the calls made on the way."""
    calls = []
    try:
        return evaluate(random_shape(seed), seed, calls, Counter())[1], calls
    except SystemExit:
        return None, calls


def build(seed, on_call):
    """`on_call(text, ctx)` is awaited in every function, and tells whether this is the call's first try."""

    def function(name, route=None, fails=None):
        async def work(given: Box | Failure | dict[str, Box], ctx: Context):
            given = given.input if isinstance(given, Failure) else given
            n = given.n if isinstance(given, Box) else mix(sorted((k, box.n) for k, box in given.items()))
            is_first = await on_call(f"{name} {n}", ctx)
            if fails == "always" or (fails == "once" and is_first):
                raise ConnectionError(name)
            box = Box(n=mix(name, n))
            return box if route is None else Event(route=route(box.n), output=box)

        return Tool(work, name=name, repeatable=mix(name) % 2 == 0)

    def workflow(name, shape):
        edges = []
        first, lasts = wire(shape, edges)
        return Workflow(name, [("START", first), *edges, (lasts, "END")])

    def wire(shape, edges):
        """Add the shape's edges, and return its first step and its possible last ones."""
        kind, name, parts = shape
        if kind == "step":
            only = function(name)
            return only, [only]
        if kind == "flaky":
            only = Workflow.step(function(name, fails="once"), retries=9, backoff=0.001)
            return only, [only]
        if kind == "fails":
            mend = function(f"{name}_mend")
            return Workflow.step(function(name, fails="always"), on_error=mend), [mend]
        if kind == "nested":
            only = workflow(name, parts[0])
            return only, [only]
        if kind == "tangle":
            return tangle(name, parts, edges)
        wired = [wire(part, edges) for part in parts]
        if kind == "chain":
            edges.append((wired[0][1], wired[1][0]))
            return wired[0][0], wired[1][1]
        if kind == "route":
            router = function(name, lambda n: n % 2)
            edges.append((router, {0: wired[0][0], "DEFAULT": wired[1][0]}))
            return router, wired[0][1] + wired[1][1]
        if kind == "split":
            router, total = function(name, lambda n: chosen(name, n, len(parts) - 1)), function(f"{name}_sum")
            edges += [(router, wired[0][0]), (router, {at: first for at, (first, _) in enumerate(wired[1:])})]
            edges.append(([last for _, lasts in wired for last in lasts], Join(f"{name}_join"), total))
            return router, [total]
        head, done, spent = function(name), function(f"{name}_done"), function(f"{name}_spent")
        check = Workflow.step(
            function(f"{name}_check", lambda n: n % 3 == 0), max_visits=LAPS, on_error=spent
        )
        edges += [(head, wired[0][0]), (wired[0][1], check, {True: done, False: head})]
        return head, [done, spent]

    def tangle(name, parts, edges):
        nodes, routers = [function(f"{name}_0")], set()
        for at, (sort, feeds) in enumerate(parts, 1):
            own, targets = f"{name}_{at}", [to for to, part in enumerate(parts, 1) if at in part[1]]
            if sort == "router" and targets:
                routers.add(at)

            def route(n, own=own, targets=targets):
                return [to for to in targets if to in chosen(own, n, 9)]

            nodes.append(function(own, route if at in routers else None))
            entry = Join(f"{own}_join") if sort == "join" else nodes[at]
            edges += [(nodes[feed], {at: entry} if feed in routers else entry) for feed in feeds]
            edges += [(entry, nodes[at])] if sort == "join" else []
        total = function(f"{name}_sum")
        edges.append((nodes, Join(f"{name}_join"), total))
        return nodes[0], [total]

    return workflow("top", random_shape(seed))


async def live_once(seed, life, folder):
    """Advance the seed's run, and die at a random point unless it ends first."""
    rng, log = random.Random(f"{seed} {life}"), f"{folder}/{seed}.calls"
    fuse = rng.randint(1, 40)

    def burn():
        nonlocal fuse
        if (fuse := fuse - 1) == 0:  # at once, or a moment later, which may be in the middle of a commit
            threading.Timer(rng.choice([0, 0.003]) * rng.random(), os.kill, (os.getpid(), 9)).start()

    async def on_call(text, ctx):
        burn()
        await asyncio.sleep(rng.random() / 500)
        line = f"{ctx.idempotency_key} {text}"
        is_first = line not in lines(log)
        append(log, line)
        burn()
        return is_first

    async with Runner(build(seed, on_call), store=f"{folder}/{seed}.db") as runner:
        result = await runner.run({"n": seed}, key="once")
        while result.status == "waiting":
            request = result.requests[0]
            assert request.kind == "unknown_outcome", request
            append(f"{folder}/{seed}.allowed", request.payload["idempotency_key"])
            result = await runner.answer(request.id, "retry")
        return {"status": result.status, "n": result.output.n if result.status == "done" else None}


def main(folder, seeds):
    """Each life is a fork, which costs far less than a new interpreter."""
    for seed, life in ((seed, itertools.count()) for seed in range(int(seeds))):
        while True:
            number = next(life)
            if (child := os.fork()) == 0:
                try:
                    ending = asyncio.run(live_once(seed, number, folder))
                    append(f"{folder}/{seed}.result", json.dumps(ending | {"kills": number}))
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
