import contextlib
import json
import re
import signal
import socket

import pytest

from tests.helpers import eventually, lines, python
from tests.web.served import TOKENS, Api, said

APP = """
import asyncio, os
from callboard import Agent, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import append, calls_then_reports, lines

@tool(repeatable=True)
async def look() -> str:
    append("looks", 1)
    await asyncio.sleep(100 if len(lines("looks")) == 1 else 0)
    return "seen"

@tool(approval=True)
def pay() -> str:
    append("paid", 1)
    return "paid"

model = ScriptedModel(calls_then_reports(call("look"), call("pay")))
root_agent = Agent("desk", model=model, tools=[look, pay])
"""


@pytest.fixture
def web(tmp_path):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    tokens = [{"name": token.name, "secret": token.secret, "roles": token.roles} for token in TOKENS]
    (tmp_path / "tokens.json").write_text(json.dumps(tokens), encoding="utf-8")
    started = []

    def start(*words):
        started.append(python("-m", "callboard", "web", "app.py", *words, cwd=tmp_path))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def api_of(process):
    return Api.at(re.search(r"(http://127\.0\.0\.1:\d+)/", process.stdout.readline())[1])


async def test_a_killed_server_recovers_its_run_and_the_next_stops_cleanly(web, tmp_path):
    first = web("--port", "0")
    async with api_of(first) as api:
        run = await api.post("runs", input="go")
        await eventually(lambda: lines(tmp_path / "looks"))
    first.kill()
    first.wait()

    second = web("--port", "0", "--tokens", "tokens.json", "-v")
    await eventually(lambda: len(lines(tmp_path / "looks")) == 2, 60)  # before any request
    async with api_of(second) as anonymous:
        api = anonymous.as_("root")
        assert (await anonymous.send("GET", "inbox")).status_code == 401
        (request,) = (await api.to_rest(run["id"]))[-1]["run"]["requests"]
        await api.as_("李敏").post(f"requests/{request['id']}/answer", value=True)
        assert said(await api.to_rest(run["id"]))[-1] == ("desk", "seen | paid")
        waiting = await api.say("again")
        async with contextlib.aclosing(api.events(waiting["id"], follow=True)) as events:
            await anext(events)
            second.send_signal(signal.SIGINT)
            assert [event async for event in events][-1]["kind"] == "result"
    _, log = second.communicate(timeout=60)
    assert (second.returncode, lines(tmp_path / "paid")) == (0, ["1"])
    assert f"李敏 answered {request['id']}" in log
    assert "Traceback" not in log and "secret-of" not in log


def test_another_address_without_tokens_and_a_taken_port_are_refused(web):
    # The name is refused before it is looked up, and could not be bound if it were not.
    elsewhere = web("--host", "desk.invalid")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = web("--port", taken.getsockname()[1])
        assert "Try another --port" in busy.communicate()[1]
    assert "needs tokens" in elsewhere.communicate()[1]
    assert (elsewhere.returncode, busy.returncode) == (2, 2)
