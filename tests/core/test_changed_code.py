"""Users deploy while runs wait."""

import pytest

from callboard import Agent, node, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports


@pytest.fixture
def version():
    """Builds a flow from (step, argument) pairs and "ask"; `version.ran` records the effects."""

    def make(*steps, name="flow", question="Go on?"):
        @node(name=name)
        async def flow(ctx):
            for step in steps:
                if step == "ask":
                    await ctx.ask(question, bool)
                else:
                    await ctx.call(
                        tool(lambda value, step=step[0]: make.ran.append((step, value)), name=step[0]),
                        step[1],
                    )

        return flow

    make.ran = []
    return make


async def redeploy(runner_for, old, new):
    waiting = await runner_for(old, app="app").run()
    runner = runner_for(new, app="app")
    return runner, await runner.answer(waiting.requests[0].id, True)


async def test_new_steps_wording_and_a_new_root_name_strand_nothing(runner_for, version):
    old = version(("pay", 5), "ask")
    new = version(("pay", 5), ("log", 0), "ask", ("ship", 1), name="renamed", question="Proceed?")
    _, result = await redeploy(runner_for, old, new)
    assert (result.status, version.ran) == ("done", [("pay", 5), ("log", 0), ("ship", 1)])


@pytest.mark.parametrize(
    ("choice", "status", "then"),
    [("keep", "done", [("ship", 1)]), ("retry", "done", [("pay", 6), ("ship", 1)]), ("fail", "failed", [])],
)
async def test_changed_arguments_wait_before_any_effect(runner_for, version, choice, status, then):
    runner, result = await redeploy(
        runner_for, version(("pay", 5), "ask"), version(("pay", 6), "ask", ("ship", 1))
    )
    (request,) = result.requests
    assert (request.kind, request.payload) == ("diverged", {"recorded": {"value": 5}, "now": {"value": 6}})
    assert version.ran == [("pay", 5)]
    assert (await runner.answer(request.id, choice)).status == status
    assert version.ran[1:] == then


async def test_putting_the_old_code_back_clears_the_request(runner_for, version):
    old = version(("pay", 5), "ask")
    runner, result = await redeploy(runner_for, old, version(("pay", 6), "ask"))
    assert (await runner_for(old, app="app").resume(result.run_id)).status == "done"
    assert (await runner.inbox(), version.ran) == ([], [("pay", 5)])


@pytest.mark.parametrize("then", [[], [("ship", 1)]])
async def test_a_removed_step_is_noticed_before_new_work_and_by_the_end(runner_for, version, then):
    runner, result = await redeploy(runner_for, version(("pay", 5), "ask"), version("ask", *then))
    (request,) = result.requests
    assert (request.kind, request.payload, version.ran) == ("diverged", {"steps": ["pay"]}, [("pay", 5)])
    assert (await runner.answer(request.id, "skip")).status == "done"
    assert version.ran[1:] == then


async def test_an_approval_does_not_carry_over_to_other_arguments(runner_for):
    paid = []
    pay = tool(paid.append, name="pay", approval=True)

    def paying(amount):
        @node
        async def flow(ctx):
            await ctx.call(pay, amount)

        return flow

    runner, result = await redeploy(runner_for, paying(5), paying(500))
    assert result.requests[0].kind == "diverged"
    (approval,) = (await runner.answer(result.requests[0].id, "retry")).requests
    assert (approval.kind, paid) == ("approval", [])
    await runner.answer(approval.id, True)
    assert paid == [500]


async def test_changed_items_of_a_finished_map_are_noticed(runner_for):
    def mapping(items):
        @node
        async def flow(ctx):
            await ctx.map(abs, items)
            await ctx.ask("Go on?", bool)

        return flow

    _, result = await redeploy(runner_for, mapping([1, 2]), mapping([1, 3]))
    assert [(r.kind, r.path) for r in result.requests] == [("diverged", "flow/map:abs/abs#2")]


async def test_a_result_that_no_longer_fits_its_type_waits(runner_for):
    def returning(kind, value):
        def fetch() -> kind:
            return value

        @node
        async def flow(ctx):
            return [await ctx.call(fetch), await ctx.ask("Go on?", bool)]

        return flow

    runner, result = await redeploy(runner_for, returning(str, "five"), returning(int, 5))
    assert (await runner.answer(result.requests[0].id, "retry")).output == [5, True]


def desk(instruction, tools):
    return Agent(
        "desk", model=ScriptedModel(calls_then_reports(call("pay"))), instruction=instruction, tools=tools
    )


async def test_editing_an_agents_prompt_or_adding_a_tool_strands_nothing(runner_for):
    pay = tool(lambda: "paid", name="pay", approval=True)
    waiting = await runner_for(desk("Old.", [pay])).run("go")
    new = desk("New.", [abs, pay])
    assert (await runner_for(new).answer(waiting.requests[0].id, True)).output == "paid"
    assert [prompt.system for prompt in new.model.prompts] == ["New."]


async def test_removing_a_tool_that_is_under_way_waits(runner_for):
    waiting = await runner_for(desk("", [tool(lambda: "paid", name="pay", approval=True)])).run("go")
    runner = runner_for(desk("", []))
    (request,) = (await runner.answer(waiting.requests[0].id, True)).requests
    assert request.kind == "diverged"
    assert "no tool named 'pay'" in (await runner.answer(request.id, "skip")).output
