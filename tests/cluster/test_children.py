"""Large fan-outs, spread over workers as child runs."""

import asyncio
import itertools
from collections import Counter

from callboard import Agent, Budget, Context, Runner, Workflow, node, tool
from callboard.limits import supervised
from callboard.patterns import fan_out
from callboard.stores import open_store
from callboard.testing import ScriptedModel
from tests.cluster import serving
from tests.helpers import eventually

cluster = serving.cluster
ITEMS = list(range(100))


def echo():
    return ScriptedModel(lambda prompt: prompt.messages[-1].text)


async def children_of(store, run_id):
    opened = open_store(store)
    try:
        return await opened.children(run_id)
    finally:
        await opened.close()


async def test_items_spread_over_workers_whose_slots_parents_hold_and_see_what_they_would_have(cluster):
    def prepare(count: int, ctx: Context) -> list[int]:
        ctx.state["unit"] = "件"
        return list(range(count))

    async def price(item: int, ctx: Context) -> tuple[str, str]:
        if item % 2:
            ctx.state["seen"] = [*ctx.state.get("seen", []), item]
        await asyncio.sleep(0.01)
        return f"{item}/{ctx.input} {ctx.state['unit']} {ctx.user} {ctx.session}", ctx.deps

    def report(priced: list[tuple[str, str]], ctx: Context) -> dict:
        return {
            "lines": [p[0] for p in priced],
            "by": [p[1] for p in priced],
            "seen": sorted(ctx.state["seen"]),
        }

    flow = Workflow("flow", edges=[("START", prepare, fan_out(price, concurrency=8), report)])
    runner = cluster(flow, workers=2, concurrency=1)
    results = await asyncio.gather(*(runner.run(100, user="li", session=name) for name in "ab"))
    for result in results:
        assert result.output["lines"] == [f"{item}/100 件 li {result.session}" for item in ITEMS]
        assert result.output["seen"] == ITEMS[1::2]
    assert {by for result in results for by in result.output["by"]} == {"worker 1", "worker 2"}


async def test_a_call_limit_is_spent_exactly_and_a_larger_one_finishes_the_work(cluster, store):
    model = echo()
    runner = cluster(fan_out(Agent("label", model=model)), budget=Budget(model_calls=10))
    stopped = await runner.run([str(item) for item in ITEMS])
    assert (stopped.status, stopped.usage.model_calls, len(model.prompts)) == ("stopped", 10, 10)
    assert "budget of 10 model calls" in stopped.reason
    done = await runner.resume(stopped.run_id, budget=Budget(model_calls=500))
    assert (done.output, done.usage.model_calls, len(model.prompts)) == ([str(n) for n in ITEMS], 100, 100)
    children = await children_of(store, done.run_id)
    assert len(children) == 4
    assert sum(child.usage.model_calls for child in children) == 99  # the parent tries the first item
    assert done.usage.output_tokens == 100


async def test_a_nodes_budget_covers_its_children_and_their_siblings(cluster):
    model = echo()
    label = Agent("label", model=model)

    @node
    async def both(ctx: Context):
        await ctx.parallel(ctx.map(label, map(str, ITEMS)), ctx.map(label, "abcdefgh", concurrency=1))

    @node
    async def root(ctx: Context):
        await ctx.call(supervised(both, budget=Budget(model_calls=12)))

    result = await cluster(root).run()
    assert (result.status, result.usage.model_calls, len(model.prompts)) == ("stopped", 12, 12)
    assert "root/both used its budget" in result.reason


async def test_requests_inside_children_are_the_parents_to_answer(cluster):
    paid = []

    @tool(approval=lambda amount: amount in (3, 77))
    async def pay(amount: int) -> int:
        paid.append(amount)
        return amount

    runner = cluster(fan_out(pay, on_error="collect"))
    waiting = await runner.run(ITEMS)
    assert (waiting.status, len(paid)) == ("waiting", 98)
    asked = {request.payload["arguments"]["amount"]: request.id for request in waiting.requests}
    still = await runner.answer(asked[3], True)
    assert (still.run_id, [request.id for request in still.requests]) == (waiting.run_id, [asked[77]])
    done = await runner.answer(asked[77], False)
    assert done.output[:77] + done.output[78:] == sorted(paid) == ITEMS[:77] + ITEMS[78:]
    assert "rejected" in str(done.output[77])


async def test_a_failure_halts_the_other_children_and_resuming_repeats_only_it(cluster):
    tries, mended = Counter(), []

    @tool(repeatable=True, approval=lambda item: item == 99 and not mended)
    async def check(item: int) -> int:
        tries[item] += 1
        if item == 1 and not mended:
            raise ValueError("not one")
        await asyncio.sleep(0 if mended or item == 0 else 1)
        return item

    runner = cluster(fan_out(check, concurrency=4))
    failed = await runner.run(ITEMS)
    assert (failed.status, failed.reason) == ("failed", "ValueError: not one")
    assert len(tries) < 70
    mended.append(True)
    assert (await runner.resume(failed.run_id)).output == ITEMS
    assert tries == Counter([1, *ITEMS])


async def test_cancelling_a_parent_cancels_its_children(cluster, store):
    begun = []

    @tool(approval=lambda item: 0 < item < 25)
    async def hang(item: int):
        if item:
            begun.append(item)
            await asyncio.sleep(600)

    runner = cluster(fan_out(hang, concurrency=8))
    run_id = await runner.start(ITEMS)
    await eventually(lambda: len(begun) == 6, 60)
    await eventually(runner.inbox, 60)
    assert (await runner.cancel(run_id)).status == "cancelled"

    async def all_cancelled():
        return [child.status for child in await children_of(store, run_id)] == ["cancelled"] * 4

    await eventually(all_cancelled, 60)
    assert (len(begun), await runner.inbox()) == (6, [])


async def test_items_that_differ_on_replay_stop_the_run_and_counters_never_lose_updates(cluster):
    passes = itertools.count()

    async def count(item: int, ctx: Context):
        if item:
            ctx.state.apply("n", lambda n: n + 1, 0)

    @node
    async def root(first: int | None, ctx: Context):
        await ctx.map(count, [first or 0, *ITEMS, next(passes) if first is None else 1])
        return ctx.state["n"]

    varied, kept_here, spread = await asyncio.gather(*map(cluster(root).run, (None, 1, 0)))
    assert (varied.status, "with the same items" in varied.reason) == ("stopped", True)
    assert kept_here.output == 101
    assert (spread.status, "Return the value from each item" in spread.reason) == ("failed", True)


async def test_another_worker_takes_over_a_parent_and_its_children_and_counts_their_usage_once(
    cluster, store, temporal
):
    async def slowly(prompt):
        await asyncio.sleep(0.05)
        return prompt.messages[-1].text

    model, words = ScriptedModel(slowly), [str(item) for item in ITEMS]
    root, budget = fan_out(Agent("label", model=model), concurrency=4), Budget(model_calls=100)
    runner = cluster(root, workers=0, budget=budget)
    async with Runner(root, store=store, temporal=temporal.address, app=runner.app) as first:
        serving = asyncio.create_task(first.serve())
        running = asyncio.create_task(runner.run(words))
        await eventually(lambda: len(model.prompts) > 20, 60)
        serving.cancel()
    assert len(model.prompts) < 100
    cluster(root)
    done = await running
    assert (done.output, done.usage.model_calls, done.usage.output_tokens) == (words, 100, 100)
    assert len(model.prompts) == 100
