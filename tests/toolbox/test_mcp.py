import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

from callboard import Agent, CallboardError, Runner
from callboard.testing import ScriptedModel, call
from callboard.toolbox import mcp_tools
from tests.helpers import calls_then_reports, eventually, lines, python
from tests.toolbox.processes import free_port, is_alive, listening

SERVER = Path(__file__).with_name("shop_server.py")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
async def shop(log):
    async with contextlib.AsyncExitStack() as stack:

        async def shop(server=(sys.executable, SERVER, log), **options):
            return await stack.enter_async_context(mcp_tools(server, name="shop", **options))

        yield shop


def pids(log):
    return [int(line.split()[1]) for line in lines(log) if line.startswith("started")]


def payments(log):
    return [line for line in lines(log) if line.startswith("paid")]


def buyer(tools, *calls):
    return Agent("buyer", model=ScriptedModel(calls_then_reports(*calls)), tools=[tools])


async def test_tools_are_filtered_and_their_results_are_plain(shop, use, monkeypatch, log, store):
    monkeypatch.setenv("KEPT", "private")
    tools = await shop(include=["get_*"], prefix="shop_", env={"GIVEN": "yes"})
    assert not log.exists()
    assert await use(tools, "shop_get_price", item="咖啡") == {"商品": "咖啡", "价格": 1.1}
    assert "咖啡" in use.result.output
    assert "没有这个商品" in await use(tools, "shop_get_price", item="nothing")
    assert "Wrong arguments" in await use(tools, "shop_get_price", item=1)
    assert "tools are: shop_get_price, shop_get_process, shop_get_photo." in await use(
        tools, "shop_pay", amount=1
    )
    (photo,) = (await use(tools, "shop_get_photo"))["artifacts"]
    assert await use.runner.read_artifact(use.result.run_id, photo["id"]) == b"\x89PNG picture"
    (pid,) = pids(log)
    assert await use(tools, "shop_get_process") == {"pid": str(pid), "given": "yes", "kept": ""}
    await tools.close()
    assert not is_alive(pid)


async def test_approval_and_replay_need_no_server(shop, runner_for, log):
    tools = await shop(approval=lambda name, arguments: name == "pay" and arguments["amount"] > 5)
    runner = runner_for(buyer(tools, call("pay", amount=9)))
    first, second = await runner.run("buy"), await runner.run("buy")
    assert first.requests[0].payload == {"tool": "pay", "arguments": {"amount": 9, "then": "answer"}}
    assert not payments(log)
    gone = runner_for(buyer(await shop([log.parent / "gone"]), call("pay", amount=9)))
    assert "rejected" in (await gone.answer(first.requests[0].id, False)).output
    assert (await runner.answer(second.requests[0].id, True)).output == "9"
    assert (await runner_for(buyer(tools, call("pay", amount=2))).run("buy")).output == "2"
    assert payments(log) == ["paid 9", "paid 2"]


async def test_a_misspelt_name_is_refused(shop, runner_for):
    result = await runner_for(buyer(await shop(approval=["pey"]))).run("buy")
    assert result.status == "failed" and "approval names 'pey'" in result.reason


async def test_a_dead_server_is_started_again_and_no_call_is_sent_twice(shop, runner_for, log):
    def kill_then_pay(_):
        os.kill(pids(log)[0], signal.SIGKILL)
        return call("pay", amount=2)

    script = [
        call("pay", amount=1),
        kill_then_pay,
        call("pay", amount=3, then="die"),
        call("pay", amount=4),
        "ok",
    ]
    model = ScriptedModel(script)
    await runner_for(Agent("buyer", model=model, tools=[await shop()])).run("buy")
    one, two, three, four = (message.text for message in model.prompts[-1].messages if message.role == "tool")
    assert (one, two, four) == ("1", "2", "4") and "may still have taken effect" in three
    assert payments(log) == ["paid 1", "paid 2", "paid 3", "paid 4"]
    assert [is_alive(pid) for pid in pids(log)] == [False, False, True]


async def test_runs_share_a_connection_whichever_ends_first(shop, runner_for, log):
    tools = await shop()
    opener = Runner(buyer(tools, call("pay", amount=1)), store="memory")
    slow = runner_for(buyer(tools, call("pay", amount=2, then="wait")))
    first = asyncio.create_task(
        asyncio.to_thread(asyncio.run, opener.run("buy"))
    )  # on a loop that then closes
    second, cancelled = asyncio.create_task(slow.run("buy")), await slow.start("buy")
    assert (await first).output == "1"
    await opener.close()
    await eventually(lambda: len(payments(log)) == 3, 60)
    await slow.cancel(cancelled)
    Path(f"{log}.go").touch()
    assert (await second).output == "2" and len(pids(log)) == 1


async def test_http_with_a_restart_a_timeout_and_an_outage(shop, use, runner_for, log):
    port = free_port()
    tools = await shop(f"http://127.0.0.1:{port}/mcp?key=hunter2", exclude=["get_photo"])
    runner = runner_for(buyer(tools, call("pay", amount=1)))
    failed = await runner.run("buy")
    assert failed.status == "failed" and "shop cannot be reached" in failed.reason
    assert "hunter2" not in failed.reason
    async with listening(port, SERVER, log, port):
        assert (await runner.resume(failed.run_id)).output == "1"
    async with listening(port, SERVER, log, port):
        assert await use(tools, "pay", amount=2) == 2
        tools._connection._seconds = 3
        assert "did not answer in time). It may still" in await use(tools, "pay", amount=3, then="wait")
        tools._connection._seconds = 60
        assert "may still have taken effect" in await use(tools, "pay", amount=4, then="die")
    assert payments(log) == ["paid 1", "paid 2", "paid 3", "paid 4"]


async def test_a_server_that_never_answers_is_stopped(shop, runner_for, log):
    mute = await shop(["sh", "-c", 'echo started $$ > "$0"; exec sleep 100', log], timeout=2)
    assert "did not answer in time" in (await runner_for(buyer(mute)).run("buy")).reason
    assert not any(map(is_alive, pids(log)))


async def test_a_specialists_outage_does_not_silence_its_team(shop, runner_for, log):
    model = ScriptedModel([call("buyer", request="buy"), "Later, please."])
    desk = Agent("desk", model=model, sub_agents=[Agent("buyer", tools=[await shop([log.parent / "gone"])])])
    assert (await runner_for(desk).run("buy")).output == "Later, please."
    assert "shop are out of service" in model.prompts[1].system


async def test_after_a_crash_a_person_decides_and_no_child_is_left(shop, runner_for, log, store):
    program = f"""
import sys
from callboard import Runner
from callboard.testing import call
from callboard.toolbox import mcp_tools
from tests.toolbox.test_mcp import SERVER, buyer
tools = mcp_tools([sys.executable, SERVER, {str(log)!r}], name="shop")
print(Runner(buyer(tools, call("pay", amount=1, then=sys.argv[1])), store={store!r}).run_sync("buy").output)
"""
    with python("-c", program, "answer") as host:
        assert await asyncio.to_thread(host.communicate) == ("1\n", "")
    assert not is_alive(pids(log)[0])
    with python("-c", program, "wait") as host:
        try:
            await eventually(lambda: len(payments(log)) == 2, 60)
        finally:
            host.kill()
    await eventually(lambda: not is_alive(pids(log)[1]))
    (result,) = await runner_for(buyer(await shop())).run_due()
    assert [request.kind for request in result.requests] == ["unknown_outcome"]
    assert len(payments(log)) == len(pids(log)) == 2


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("python server.py", {}),
        ([], {}),
        (["python"], {"headers": {"a": "b"}}),
        (["python"], {"env": {"TOKEN": None}}),
        (["python"], {"env": ["TOKEN=1"]}),
        (["python"], {"approval": "pay"}),
    ],
)
def test_wrong_options_are_refused_at_once(server, options):
    with pytest.raises(CallboardError):
        mcp_tools(server, **options)


async def test_a_tool_that_the_server_calls_read_only_is_no_effect(runner_for, shop):
    result = await runner_for(buyer(await shop(), call("get_photo"), call("pay", amount=1))).run("Go")
    assert [effect.tool for effect in result.effects] == ["pay"]
