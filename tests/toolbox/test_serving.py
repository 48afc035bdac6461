import asyncio
import contextlib
import signal
import subprocess
import sys

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from pydantic import BaseModel

from callboard import Agent, CallboardError, Context, Workflow, node
from callboard.cli.apps import load_app
from callboard.testing import ScriptedModel
from callboard.toolbox import mcp_tools, serve_mcp
from tests.helpers import eventually, python
from tests.toolbox.processes import free_port, is_open

APP = '''
from callboard import Context, node, tool
print("loading")

@tool(approval=True)
def pay(order: str) -> str:
    print("paying")
    return f"{order} 已退款"

@node(name="refund")
async def root_agent(order: str, ctx: Context) -> str:
    """Refund an order."""
    why = await ctx.ask("为什么？", for_user=True)
    return f"{await ctx.call(pay, order)}：{why}"
'''


@pytest.fixture
def app(tmp_path):
    (tmp_path / "refunds.py").write_text(APP, encoding="utf-8")
    return str(tmp_path / "refunds.py")


@contextlib.asynccontextmanager
async def served(runner, **options):
    port = free_port()
    serving = asyncio.create_task(serve_mcp(runner, port=port, **options))
    try:
        await eventually(lambda: is_open(port), 60)
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        serving.cancel()
        await asyncio.wait([serving])
    assert not is_open(port)


async def ask(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.structured_content or result.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_command_serves_stdio_and_says_that_a_run_waits(
    app, store, runner_for, tmp_path, mode, caplog
):
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "callboard", "mcp", app, "--store", store]
    )
    with (tmp_path / "stderr").open("w", encoding="utf-8") as stderr:
        async with Client(stdio_client(command, stderr), mode=mode) as client:
            tools = (await client.list_tools()).tools
            assert [tool.name for tool in tools] == ["refund", "reply", "get_run"]
            assert tools[0].description == "Refund an order."
            asked = await ask(client, "refund", order="A1")
            assert (asked["status"], asked["output"]) == ("waiting", "为什么？") and "reply" in asked["note"]
            waiting = await ask(client, "reply", run_id=asked["run_id"], text="坏了")
            assert "waits for a person" in waiting["note"]
            (request,) = waiting["requests"]
            assert "no question" in await ask(client, "reply", run_id=asked["run_id"], text="true")
            assert "no tool" in await ask(client, "answer_request", request_id=request["id"], value=True)
            await runner_for(load_app(app).root).answer(request["id"], True)
            done = await client.call_tool("get_run", {"run_id": asked["run_id"]})
    assert '"status":"done","output":"A1 已退款：坏了"' in done.content[0].text
    assert (tmp_path / "stderr").read_text(encoding="utf-8") == "loading\n" and not caplog.records


def test_ctrl_c_ends_it_while_its_input_is_open(app, store):
    with python("-m", "callboard", "mcp", app, "--store", store, stdin=subprocess.PIPE) as server:
        print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.stdin, flush=True)
        assert '"id":1' in server.stdout.readline()
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == -signal.SIGINT


async def test_a_client_may_be_allowed_to_answer(app, runner_for):
    other = await runner_for(abs).run(-1)
    async with served(runner_for(load_app(app).root), allow_answers=True) as url, Client(url) as client:
        assert "Wrong arguments" in await ask(client, "refund", order=1)
        assert "belongs to the app" in await ask(client, "get_run", run_id=other.run_id)
        run_id = (await ask(client, "refund", order="A1"))["run_id"]
        (request,) = (await ask(client, "reply", run_id=run_id, text="坏了"))["requests"]
        assert "does not fit" in await ask(client, "answer_request", request_id=request["id"], value="yes")
        failed = await client.call_tool("answer_request", {"request_id": request["id"], "value": False})
        assert failed.is_error and "rejected" in failed.structured_content["reason"]
        async with httpx2.AsyncClient() as browser:
            assert (
                await browser.post(url, json={}, headers={"Origin": "http://other.test"})
            ).status_code == 403
        with pytest.raises(CallboardError, match="Cannot listen"):
            await serve_mcp(runner_for(abs), port=httpx2.URL(url).port)


async def test_one_app_is_anothers_tool_and_keeps_its_conversation(runner_for, use):
    desk = Agent("客服", model=ScriptedModel(lambda prompt: f"第{len(prompt.messages)}句"))
    async with served(runner_for(desk)) as url, mcp_tools(url) as tools:
        name = (await runner_for(tools).run()).output[0]["name"]
        assert name.isascii()
        first = await use(tools, name, request="你好")
        second = await use(tools, name, request="再见", session=first["session"])
    assert (first["output"], second["output"]) == ("第1句", "第3句")


class Booking(BaseModel):
    session: int
    guests: list["Booking"] = []


def book(booking: Booking) -> int:
    return booking.session


def add(a: int, b: int = 1) -> int:
    return a + b


def multiply(a: int, b: int) -> int:
    return a * b


@node
async def nothing(ctx: Context) -> int:
    await ctx.save_artifact("a.txt", "a")
    return 6


@pytest.mark.parametrize(
    ("root", "arguments"),
    [
        (add, {"a": 5}),
        (multiply, {"a": 2, "b": 3}),
        (nothing, {}),
        (book, {"booking": {"session": 6}}),
        (Workflow(name="flow", edges=[("START", book)]), None),
    ],
    ids=["optional", "several", "none", "model", "workflow"],
)
async def test_any_root_can_be_served(runner_for, root, arguments):
    runner = runner_for(root)
    async with served(runner) as url, Client(url) as client:
        result = await ask(
            client, runner.app, **({"request": {"session": 6}} if arguments is None else arguments)
        )
    assert result["output"] == 6 and ("artifacts" in result) == (root is nothing)


async def test_a_node_in_place_of_its_runner_is_explained():
    with pytest.raises(CallboardError, match="takes a Runner"):
        await serve_mcp(Agent("desk"))


async def test_a_body_with_too_many_values_is_refused(runner_for, app):
    async with served(runner_for(load_app(app).root)) as url, httpx2.AsyncClient() as http:
        reply = await http.post(url, content=b'{"params":[' + b"[]," * 500_000 + b"[]]}")
    assert reply.status_code == 413 and "500,000 values" in reply.json()["error"]["message"]


async def test_only_this_machine_is_served(runner_for, app):
    async with served(runner_for(load_app(app).root)) as url, httpx2.AsyncClient() as http:
        for header, status in (("x-forwarded-for", 403), ("host", 421), ("origin", 403)):
            assert (await http.post(url, json={}, headers={header: "other.test"})).status_code == status
