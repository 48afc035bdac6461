import asyncio
import json
import os
import random
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from callboard import CallboardError, Context, Event, Join, Runner, Tool, Workflow
from tests.helpers import lines, python
from tests.workflow.random_graphs import expected, mix, random_shape

SEEDS = int(os.environ.get("RANDOM_GRAPHS", "20"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each life of a run is a forked process")
@pytest.mark.timeout(20 * SEEDS)
def test_random_graphs_killed_at_random_points_match_a_plain_evaluation(tmp_path):
    _, errors = python("-m", "tests.workflow.random_graphs", tmp_path, SEEDS).communicate()
    assert not errors
    kills = 0
    for seed in range(SEEDS):
        value, calls = expected(seed)
        result = json.loads(lines(tmp_path / f"{seed}.result")[-1])
        kills += result["kills"]
        assert (result["status"], result["n"]) == ("stopped" if value is None else "done", value), seed
        made = Counter(lines(tmp_path / f"{seed}.calls"))
        if value is not None:
            assert Counter(line.split(" ", 1)[1] for line in made) == Counter(calls), seed
        allowed = Counter(lines(tmp_path / f"{seed}.allowed"))
        for line, times in made.items():
            key, name, _ = line.split()
            if mix(name) % 2:  # not repeatable: only a failure or a person's word runs it again
                assert times <= 1 + allowed[key] + (name in _flaky(seed)), (seed, line)
    print(f"{SEEDS} graphs, {kills} kills")
    assert kills > SEEDS


def _flaky(seed):
    shapes = [random_shape(seed)]
    for kind, _, parts in shapes:
        shapes += [] if kind == "tangle" else parts
    return {name for kind, name, _ in shapes if kind == "flaky"}


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.booleans(), st.lists(st.integers(0, 6), min_size=1, max_size=3)), min_size=2, max_size=7
    )
)
def test_any_graph_with_loops_visits_the_same_paths_whatever_the_timing(shape):
    """Unlike the graphs above, these have loops that overlap, or are entered in the middle."""

    async def visits(timing):
        rng, seen = random.Random(timing), []

        def step(at, targets):
            async def work(given, ctx: Context):
                await asyncio.sleep(rng.random() / 300)
                n = mix(at, given, sorted(ctx.outputs.items()))
                seen.append((ctx._step.path, n))
                return Event(route=[to for to in targets if to > at or mix(n, to) % 4 == 0], output=n)

            return Workflow.step(Tool(work, name=f"s{at}"), max_visits=6)

        ways = [
            sorted({to % len(shape) for to in targets} | {(at + 1) % len(shape)})
            for at, (_, targets) in enumerate(shape)
        ]
        steps = [step(at, targets) for at, targets in enumerate(ways)]
        edges = [("START", (steps[0], steps[-1]))]
        for at, targets in enumerate(ways):
            edges.append(
                (steps[at], {to: Join(f"j{to}") if shape[to][0] and to > at else steps[to] for to in targets})
            )
            edges += [(Join(f"j{at}"), steps[at])] if shape[at][0] and at else []
        try:
            flow = Workflow("flow", edges)
        except CallboardError:
            assume(False)
        async with Runner(flow, store="memory") as runner:
            result = await runner.run(0)
        assume(result.status != "stopped")
        assert result.status == "done", result.reason
        return sorted(seen), result.output

    assert asyncio.run(visits(1)) == asyncio.run(visits(2))
