import asyncio

import pytest

from callboard import Agent, CallboardError, Context, Workflow, node, tool
from callboard.testing import ScriptedModel, call
from callboard.trace import trace
from tests.helpers import assert_paired, stored
from tests.web.served import desk, tickets

REFUND = "desk/turn:1/refund"


@pytest.fixture
def done():
    return []


@pytest.fixture
def flow(done):
    def reserve(count: int) -> int:
        done.append(f"reserve {count}")
        return count

    @tool(repeatable=True)
    def price(count: int) -> int:
        return count * 10

    def charge(amount: int) -> str:
        done.append(f"charge {amount}")
        return f"charged {amount}"

    return Workflow("order", edges=[("START", reserve, price, charge)])


@pytest.mark.parametrize(
    ("path", "edit", "warned", "effects"),
    [
        ("order", {"input": 3}, ["reserve", "charge"], ["reserve 3", "charge 30"]),
        ("order/price", {}, ["charge"], ["charge 20"]),
        ("order/price", {"input": {"count": 5}}, ["charge"], ["charge 50"]),
        ("order/reserve", {"output": 7}, ["charge"], ["charge 70"]),
        ("order/charge", {"output": "free"}, [], []),
    ],
)
async def test_only_what_it_warned_of_happens_again(runner_for, flow, done, path, edit, warned, effects):
    runner = runner_for(flow)
    original = await runner.run(2)
    done.clear()
    assert [effect["name"] for effect in await runner.repeats(original.run_id, path, **edit)] == warned
    forked = await runner.fork(original.run_id, path, **edit)
    assert (forked.status, done) == ("done", effects)
    assert forked.output == (f"charged {effects[-1].split()[1]}" if effects else "free")
    assert forked.session != original.session and await runner.get(original.run_id) == original


async def test_a_fork_has_the_conversation_as_it_was_and_goes_on_apart(runner_for):
    root = desk(approval=False)
    runner, prompts = runner_for(root), root._model.prompts
    for text in ("one", "refund"):
        middle = await runner.run(text, session="s", user="ann")
    await runner.run("later", session="s", user="ann")
    forked = await runner.fork(middle.run_id, REFUND, input={"amount": 1})
    assert (forked.output, forked.usage.model_calls) == ("Result: 已退款 1", 1)
    assert [m.text for m in prompts[-1].messages] == ["one", "You said one", "refund", "", "已退款 1"]
    assert prompts[-1].messages[3].calls[0].arguments == {"amount": 1}

    again = await runner.fork(forked.run_id, "desk/turn:2/model", output="Mine.")
    assert (again.output, again.usage.model_calls) == ("Mine.", 0)
    await runner.run("more", session=again.session, user="ann")
    assert [m.text for m in prompts[-1].messages] == [
        "one",
        "You said one",
        "refund",
        "",
        "已退款 1",
        "Mine.",
        "more",
    ]
    assert_paired(prompts[-1])
    for run in await stored(runner).runs(limit=100):
        assert await trace(stored(runner), run)


async def test_an_approval_is_asked_for_again_unless_it_is_the_edit(runner_for, done):
    runner = runner_for(desk(done))
    original = await runner.answer((await runner.run("refund")).requests[0].id, True)
    again = await runner.fork(original.run_id, REFUND, input={"amount": 500})
    assert (again.status, again.requests[0].payload["arguments"]) == ("waiting", {"amount": 500})
    refused = await runner.fork(original.run_id, REFUND, answer=False)
    assert "rejected" in refused.output and done == [9]
    assert (await runner.fork(original.run_id, REFUND, output="免了")).output == "Result: 免了"
    assert (await runner.fork(refused.run_id, REFUND, answer=True)).status == "done"
    assert done == [9, 9]


async def test_earlier_answers_files_and_state_come_along(runner_for):
    @node
    async def form(ctx: Context) -> list:
        ctx.state["seen"] = "yes"
        saved = await ctx.call(keep)
        answers = [await ctx.ask("First?"), await ctx.ask("Second?")]
        return [*answers, ctx.state["seen"], (await ctx.read_artifact(saved)).decode()]

    async def keep(ctx: Context) -> str:
        return (await ctx.save_artifact("a.txt", "kept")).id

    runner = runner_for(form)
    result = await runner.run()
    for answer in "ab":
        result = await runner.answer(result.requests[0].id, answer)
    assert (await runner.fork(result.run_id, "form/ask#2", answer="c")).output == ["a", "c", "yes", "kept"]


async def test_a_sibling_that_was_in_flight_is_not_run_again(runner_for, done):
    overtaken = asyncio.Event()

    async def slow() -> str:
        await overtaken.wait()
        done.append("slow")
        return "slow"

    async def quick(text: str) -> str:
        overtaken.set()
        return text

    @node
    async def both(ctx: Context) -> list:
        return await ctx.parallel(ctx.call(slow), ctx.call(quick, "old"))

    runner = runner_for(both)
    forked = await runner.fork((await runner.run()).run_id, "both/parallel/quick", input={"text": "new"})
    assert (forked.output, done) == (["slow", "new"], ["slow"])


async def test_the_speaker_is_whoever_had_the_conversation_then(runner_for):
    sales = Agent(
        "sales", model=ScriptedModel(["a", "b", call("transfer_to_agent", agent_name="desk"), "again"])
    )
    runner = runner_for(Agent("desk", model=ScriptedModel([call("sales"), "back"]), sub_agents=[sales]))
    _, middle, _ = [await runner.run(text, session="s") for text in "123"]
    assert (await runner.fork(middle.run_id, "desk", input="other")).output == "again"


async def test_a_case_forks_from_an_action(runner_for, done):
    runner = runner_for(tickets(done))
    case = await runner.run({"title": "a"})
    await runner.send(case.run_id, "resolved", {"note": "n"})
    await runner.send(case.run_id, "confirmed")
    (effect,) = await runner.repeats(case.run_id, "ticket")
    forked = await runner.fork(case.run_id, effect["path"], output={"surveyed": False})
    assert (forked.status, forked.state, done) == ("waiting", "RESOLVED", ["a"])
    assert (await runner.send(forked.run_id, "confirmed")).output["surveyed"] is False
    assert (await runner.fork(case.run_id, "ticket/0:start")).state == "OPEN"


@pytest.mark.parametrize(
    ("path", "edit", "problem"),
    [
        ("desk/nothing", {}, "has no step"),
        ("desk", {"output": "x"}, "can edit input, and not output"),
        (REFUND, {"input": {}, "answer": True}, "not input and answer"),
        (REFUND, {"imput": {}}, "not imput"),
        (REFUND, {"input": 4}, "as an object"),
        (REFUND, {"answer": "perhaps"}, "does not fit"),
    ],
)
async def test_a_wrong_fork_stores_nothing(runner_for, path, edit, problem):
    runner = runner_for(desk())
    run = await runner.run("refund")
    with pytest.raises(CallboardError, match=problem):
        await runner.fork(run.run_id, path, **edit)
    assert len(await stored(runner).runs(limit=9)) == 1
