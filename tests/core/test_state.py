import asyncio
from datetime import datetime
from decimal import Decimal

import pytest

from callboard import Context, node


def read_state(ctx: Context):
    return dict(ctx.state)


def together(*changes):
    """A flow in which every change reads the state before any of them finishes."""
    barrier = asyncio.Barrier(len(changes))

    async def change(index: int, ctx: Context):
        changes[index](ctx.state)
        await barrier.wait()

    @node
    async def flow(ctx):
        await ctx.map(change, range(len(changes)))
        return await ctx.call(read_state)

    return flow


async def test_state_lasts_for_the_session_and_no_further(runner_for):
    def count(ctx: Context):
        ctx.state["次数"] = ctx.state.get("次数", 0) + 1
        return ctx.state["次数"]

    assert [(await runner_for(count).run(session=s)).output for s in ("a", "a", "b", "a")] == [1, 2, 1, 3]


async def test_parallel_appends_and_separate_dict_keys_all_survive(runner_for):
    def change(n):
        return lambda state: (
            state.setdefault("list", []).append(n),
            state.setdefault("by", {}).update({f"k{n}": n}),
        )

    state = (await runner_for(together(*map(change, range(3)))).run()).output
    assert (sorted(state["list"]), state["by"]) == ([0, 1, 2], {"k0": 0, "k1": 1, "k2": 2})


async def test_a_lost_update_is_reported_and_apply_avoids_it(runner_for):
    def by_hand(state):
        state["n"] = state.get("n", 0) + 1

    def atomically(state):
        state.apply("n", lambda n: n + 1, default=0)

    assert "ctx.state.apply('n'" in (await runner_for(together(by_hand, by_hand)).run()).reason
    assert (await runner_for(together(*[atomically] * 5)).run()).output == {"n": 5}


@pytest.mark.parametrize("value", [datetime(2030, 1, 1), Decimal(1), {"nested": (1,)}])
@pytest.mark.parametrize("in_place", [False, True])
async def test_a_value_that_is_not_json_is_refused_by_key(runner_for, value, in_place):
    def write(ctx: Context):
        ctx.state["due"] = [] if in_place else value
        ctx.state["due"].append(value)

    assert "state['due'] cannot be stored" in (await runner_for(write, store="memory").run()).reason


async def test_a_failed_step_writes_nothing_and_a_deletion_is_kept(runner_for):
    def act(how: str, ctx: Context):
        ctx.state[how] = 1
        ctx.state.pop("gone", None) if how == "delete" else None
        assert how != "fail"
        return dict(ctx.state)

    for how in ("gone", "fail", "delete", "last"):
        result = await runner_for(act).run(how, session="s")
    assert result.output == {"delete": 1, "last": 1}


async def test_orchestration_replays_what_it_read_and_writes_only_once(runner_for):
    @node
    async def flow(ctx, name: str):
        guests = ctx.state.setdefault("guests", [])
        place = len(guests)
        guests.append(name)
        await ctx.ask("Seat them?", bool)
        guests.append(f"{name} seated")
        await ctx.sleep(0)
        return [place, ctx.state["guests"]]

    runner = runner_for(flow)
    first, second = [await runner.run(name, session="s") for name in ("a", "b")]
    assert (await runner.answer(first.requests[0].id, True)).output == [0, ["a", "b", "a seated"]]
    assert (await runner.answer(second.requests[0].id, True)).output == [
        1,
        ["a", "b", "a seated", "b seated"],
    ]
