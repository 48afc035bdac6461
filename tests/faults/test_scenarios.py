"""Faults known from other frameworks, in forms that the tests of single features leave out."""

import asyncio
import enum
import json
import random
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

from callboard import Agent, Runner, node, tool
from callboard.base.errors import StoreError
from callboard.testing import ScriptedModel, call
from callboard.toolbox import mcp_tools
from tests.helpers import ROOT, append, assert_paired, calls_then_reports, eventually, lines, python, stored
from tests.models.server import ModelServer, chat


def elsewhere(root, store, then):
    """Another process, with a runner for one of this file's apps."""
    start = f"from tests.faults.test_scenarios import *\nrunner = Runner({root}, store={store!r})\n"
    return python("-c", start + then)


def printed(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.strip()


def sending(sent):
    @tool(approval=True)
    def send() -> str:
        sent.append("mail")
        return "sent"

    return Agent("member", mode="task", model=ScriptedModel([call("send")]), tools=[send])


async def test_an_approval_for_a_member_that_is_gone_is_not_reported_as_success(runner_for):
    sent = []
    leader = Agent("lead", model=ScriptedModel([call("member", request="mail")]), sub_agents=[sending(sent)])
    waiting = await runner_for(leader).run("go")
    alone = Agent("lead", model=ScriptedModel(["It was sent."]))
    result = await runner_for(alone).answer(waiting.requests[0].id, True)
    assert (result.run_id, [request.kind for request in result.requests]) == (waiting.run_id, ["diverged"])
    assert not sent and not alone.model.prompts


async def test_a_failed_write_after_an_approved_tool_leaves_one_history(runner_for):
    paid = []

    @tool(approval=True)
    def pay() -> str:
        paid.append(5)
        return "paid 5"

    agent = Agent("a", model=ScriptedModel([call("pay"), "Paid.", "You did."]), tools=[pay])
    runner = runner_for(agent)
    waiting, commit, failures = (
        await runner.run("Pay", session="s"),
        stored(runner).commit,
        [StoreError("No.")],
    )

    async def failing_once(*arguments):
        if paid and failures:
            raise failures.pop()
        return await commit(*arguments)

    stored(runner).commit = failing_once
    assert (await runner.answer(waiting.requests[0].id, True)).output == "Paid."
    await runner_for(agent).run("Did I pay?", session="s")
    assert_paired(last := agent.model.prompts[-1])
    assert [message.text for message in last.messages] == ["Pay", "", "paid 5", "Paid.", "Did I pay?"]
    assert (paid, failures) == ([5], [])


async def test_a_malformed_call_does_not_spoil_later_messages(runner_for):
    ran = []

    def find(city: str) -> None:
        ran.append(city)

    with ModelServer(chat(calls=[("find", '{"city": "杭州"')]), chat("Sorry."), chat("Hello.")) as server:
        agent = Agent("a", model=server.model(), tools=[find])
        await runner_for(agent).run("Find it", session="s")
        assert (await runner_for(agent).run("Hello?", session="s")).output == "Hello."
    asked, told = (m for m in server.bodies[-1]["messages"] if m.get("tool_calls") or m["role"] == "tool")
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {}
    assert '{"city": "杭州"' in told["content"] and not ran


class Tier(enum.Enum):
    GOLD = "金"


class Invoice(BaseModel):
    tiers: dict[str, list[Tier]]
    issued: datetime
    total: Decimal


INVOICE = Invoice(tiers={"a": [Tier.GOLD]}, issued=datetime(2030, 1, 2, tzinfo=UTC), total=Decimal("0.10"))


def billing(invoice):
    def issue() -> Invoice:
        return invoice

    @node
    async def bill(ctx) -> str:
        issued = await ctx.call(issue)
        await ctx.ask("Send it?", bool)
        return repr([issued.tiers, issued.issued.isoformat(), issued.total])

    return bill


async def test_typed_values_come_back_in_another_process_as_they_do_in_memory(runner_for, store):
    request = (await runner_for(billing(INVOICE)).run()).requests[0]
    there = elsewhere(
        "billing(None)", store, f"print(asyncio.run(runner.answer({request.id!r}, True)).output)"
    )
    runner = runner_for(billing(INVOICE), store="memory")
    here = await runner.answer((await runner.run()).requests[0].id, True)
    expected = "[{'a': [<Tier.GOLD: '金'>]}, '2030-01-02T00:00:00+00:00', Decimal('0.10')]"
    assert printed(there) == here.output == expected


def echoing():
    async def slowly(prompt):
        await asyncio.sleep(0.02)
        return f"re {prompt.messages[-1].text}"

    return Agent("a", model=ScriptedModel(slowly))


async def talk(runner, name, ready):
    append(ready, name)
    await eventually(lambda: len(lines(ready)) == 2, 90)
    for number in range(5):
        assert (await runner.run(f"{name}{number}", session="s")).output == f"re {name}{number}"


async def test_two_processes_that_send_to_one_session_take_turns(runner_for, store, tmp_path):
    ready = str(tmp_path / "ready")
    for process in [
        elsewhere("echoing()", store, f"asyncio.run(talk(runner, {n!r}, {ready!r}))") for n in "ab"
    ]:
        printed(process)
    await runner_for(agent := echoing()).run("last", session="s")
    texts = [message.text for message in agent.model.prompts[0].messages]
    assert sorted(texts[:-1:2]) == [f"{name}{number}" for name in "ab" for number in range(5)]
    assert texts[1::2] == [f"re {text}" for text in texts[:-1:2]]


async def test_usage_counts_each_call_once_across_pauses_and_runs(runner_for):
    @tool(approval=True, once=False)
    def pay() -> str:
        return "paid"

    delegation = [chat(calls=[("child", {"request": "pay"})]), chat(calls=[("pay", {})]), chat("paid")]
    with ModelServer(*delegation, *delegation, chat("done")) as server:
        child = Agent("child", mode="single_turn", tools=[pay])
        desk = Agent("desk", model=server.model(stream="always"), sub_agents=[child])
        result = await runner_for(desk).run("go", session="s")
        for _ in range(2):
            result = await runner_for(desk).answer(result.requests[0].id, True)
        second = await runner_for(desk).run("again", session="s")
    counts = [(r.usage.model_calls, r.usage.input_tokens, r.usage.output_tokens) for r in (result, second)]
    assert counts == [(7, 70, 35), (1, 10, 5)] and len(server.requests) == 8


async def test_a_childs_chinese_result_reaches_the_server_unescaped(runner_for):
    child = Agent("child", mode="single_turn", output_schema=dict[str, str])
    replies = chat(calls=[("child", {"request": "查订单"})]), chat(json.dumps({"城市": "杭州"})), chat("好")
    with ModelServer(*replies) as server:
        assert (
            await runner_for(Agent("desk", model=server.model(), sub_agents=[child])).run("去")
        ).output == "好"
    assert server.bodies[-1]["messages"][-1]["content"] == '{"城市":"杭州"}'
    assert not any(rb"\u" in request.raw for request in server.requests)


class LoopWithoutProcesses(asyncio.SelectorEventLoop):
    """As the selector loop is on Windows."""

    async def subprocess_exec(self, *_, **__):
        raise NotImplementedError


def test_an_mcp_server_starts_under_a_loop_that_cannot_start_processes(tmp_path):
    async def buy():
        with pytest.raises(NotImplementedError):
            await asyncio.create_subprocess_exec(sys.executable, "-V")
        shop = mcp_tools([sys.executable, ROOT / "tests/toolbox/shop_server.py", tmp_path / "log"])
        agent = Agent("buyer", model=ScriptedModel(calls_then_reports(call("pay", amount=3))), tools=[shop])
        async with shop, Runner(agent, store="memory") as runner:
            return await runner.run("buy")

    with asyncio.Runner(loop_factory=LoopWithoutProcesses) as loop:
        assert loop.run(buy()).output == "3"


def test_chinese_yaml_is_read_and_shown_whatever_the_locale(tmp_path, store):
    flow = "name: 工单\ninitial: 新建\nstates:\n  完成: {final: true}\n"
    flow += "  新建: {next: [{set: {说明: 好😀}, to: 完成}]}\n"
    (tmp_path / "flow.yaml").write_text(flow, encoding="utf-8")
    app = "from callboard import SOP\nroot_agent = SOP.from_file('flow.yaml')\n"
    (tmp_path / "app.py").write_text(app, encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "cp936"}
    command = "-m", "callboard", "run", "app.py", "-m", "{}", "--store", store
    shown = printed(python(*command, env=locale, cwd=tmp_path, encoding="cp936"))
    assert "说明" in shown and "好?" in shown


def branching(log, stalls):
    @tool(repeatable=True)
    async def work(label: str) -> str:
        await asyncio.sleep(random.Random(f"{label} {stalls}").random() / 20)
        if stalls and label in ("1a", "4b", "5a", "8b"):
            await asyncio.Event().wait()
        append(log, label)
        return f"{label} by {'first' if stalls else 'second'}"

    @node
    async def branch(ctx, number: int):
        return [await ctx.call(work, f"{number}a"), await ctx.call(work, f"{number}b")]

    @node
    async def flow(ctx):
        return await ctx.map(branch, range(10), concurrency=10)

    return flow


async def test_ten_branches_that_are_killed_halfway_keep_their_own_results(runner_for, store, tmp_path):
    log = str(tmp_path / "log")
    runner = runner_for(branching(log, False))
    with elsewhere(f"branching({log!r}, True)", store, "runner.run_sync(key='k')") as process:
        try:
            await eventually(lambda: len(lines(log)) == 14, 90)
        finally:
            process.kill()
    output = (await runner.run(key="k")).output
    assert [[text[:2] for text in pair] for pair in output] == [[f"{n}a", f"{n}b"] for n in range(10)]
    assert output[4] == ["4a by first", "4b by second"]
    replayed = [text[:2] for pair in output for text in pair if text.endswith("first")]
    assert all(lines(log).count(label) == 1 for label in replayed)
