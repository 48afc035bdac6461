import asyncio
import random

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Context, node, tool
from callboard.models import UnavailableError
from callboard.patterns import Failure, chain, fan_out, gate
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports


class Row(BaseModel):
    n: int


def double(row: Row) -> Row:
    if row.n == 13:
        raise ValueError("不吉利")
    return Row(n=2 * row.n)


async def test_results_keep_their_order_and_concurrency_is_bounded(runner_for):
    rng, running = random.Random(0), [0]

    async def work(n: int) -> int:
        running.append(running[-1] + 1)
        await asyncio.sleep(rng.random() / 50)
        running.append(running[-1] - 1)
        return -n

    result = await runner_for(fan_out(work, concurrency=4)).run(list(range(40)))
    assert result.output == [-n for n in range(40)] and 1 < max(running) <= 4


async def test_by_default_the_first_failure_stops_new_items(runner_for):
    seen = []

    def work(row: Row) -> Row:
        seen.append(row.n)
        return double(row)

    result = await runner_for(fan_out(work, concurrency=1)).run([Row(n=n) for n in (1, 13, 2)])
    assert (result.status, result.reason, seen) == ("failed", "ValueError: 不吉利", [1, 13])


async def test_collected_failures_stand_in_their_items_places(runner_for):
    result = await runner_for(fan_out(double, on_error="collect")).run([Row(n=1), Row(n=13), "junk"])
    assert result.output[:2] == [Row(n=2), Failure("double", "ValueError: 不吉利", {"n": 13})]
    assert "Wrong arguments" in result.output[2].error


async def test_a_gate_that_stops_one_item_leaves_the_others(runner_for):
    each = chain(double, gate(lambda row: row.n < 5))
    first, second = (await runner_for(fan_out(each, on_error="collect")).run([{"n": 9}, {"n": 1}])).output
    assert "stopped the chain" in first.error and second == Row(n=2)


async def test_batches_are_flattened_and_a_miscount_fails_only_its_batch(runner_for):
    def many(rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.n != 3]

    each = fan_out(many, batch_size=2, on_error="collect")
    output = (await runner_for(each).run([Row(n=n) for n in range(5)])).output
    assert [one.n if isinstance(one, Row) else one.input for one in output] == [0, 1, {"n": 2}, {"n": 3}, 4]
    assert "gave 1 results for a batch of 2" in output[2].error


async def test_a_long_list_resumes_without_repeating_and_notices_lost_items(runner_for):
    calls = []

    @tool(approval=lambda n: n in (5, 2100))
    async def work(n: int) -> int:
        calls.append(n)
        return n

    def root(count):
        @node
        async def root(ctx: Context):
            return await ctx.call(fan_out(work), list(range(count)))

        return runner_for(root)

    first, second = (await root(2200).run()).requests
    assert [r.id for r in (await root(2200).answer(second.id, True)).requests] == [first.id]
    assert (await root(2150).resume(first.run_id)).requests[0].kind == "diverged"
    (first,) = (await root(2200).resume(first.run_id)).requests
    assert (await root(2200).answer(first.id, True)).output == list(range(2200))
    assert sorted(calls) == list(range(2200))


async def test_one_resume_mends_every_item_that_an_outage_failed(runner_for):
    arrived, is_down = asyncio.Barrier(5), True

    async def script(prompt):
        await arrived.wait()
        return UnavailableError("down") if is_down else prompt.messages[0].text

    runner = runner_for(fan_out(Agent("echo", model=ScriptedModel(script))))
    failed = await runner.run(list("abcde"))
    is_down = False
    assert (failed.status, (await runner.resume(failed.run_id)).output) == ("failed", list("abcde"))


async def test_a_spent_budget_is_not_collected_as_a_failure(runner_for):
    each = fan_out(Agent("echo", model=ScriptedModel(lambda prompt: "ok")), on_error="collect")
    runner = runner_for(each, budget=Budget(model_calls=2))
    stopped = await runner.run(list("abc"))
    assert stopped.status == "stopped"
    assert (await runner.resume(stopped.run_id, budget=Budget(model_calls=3))).output == ["ok"] * 3


async def test_a_model_can_call_it(runner_for):
    model = ScriptedModel(calls_then_reports(call("fan_out_double", request=[{"n": 2}])))
    assert (
        await runner_for(Agent("desk", model=model, tools=[fan_out(double)])).run("x")
    ).output == '[{"n":4}]'


async def test_bad_options_and_inputs_are_refused(runner_for):
    for options in ({"concurrency": 0}, {"batch_size": 0}, {"on_error": "skip"}):
        with pytest.raises(CallboardError, match=next(iter(options))):
            fan_out(double, **options)
    with pytest.raises(CallboardError, match="A batch_size gives list, but double takes Row"):
        fan_out(double, batch_size=2)
    runner = runner_for(fan_out(lambda text: text))
    for input, message in (("abc", "valid list"), ({"a", "b"}, "sorted")):
        with pytest.raises(CallboardError, match=message):
            await runner.run(input)
    assert (await runner.run([])).output == []
