"""Requests to the engine, with a scripted server in the place of llama.cpp."""

from concurrent.futures import Future
from contextlib import aclosing
from pathlib import Path

import pytest

from callboard.models import ModelError
from callboard.models.local.engine import Engine
from callboard.models.local.source import Source
from tests.models.server import CUT, STALL, Response, error, sse


class Started(Engine):
    def __init__(self, server):
        self.source, self.key, self.port = Source(Path("model.gguf")), "key", Future()
        self.port.set_result(server.server_port)


async def events(server):
    return [event async for event in Started(server).stream("/chat", {})]


async def test_replies_events_and_refusals_are_read(server):
    server.script(Response({"tokens": [1]}), sse({"a": 1}, {"a": 2}, "[DONE]"), error(400, "No"))
    assert await Started(server).post("/tokenize", {"content": "你好"}) == {"tokens": [1]}
    assert server.bodies == [{"content": "你好"}]
    assert server.requests[0].headers["authorization"] == "Bearer key"
    assert await events(server) == [{"a": 1}, {"a": 2}]
    assert await events(server) == [{"error": {"message": "No"}}]


async def test_a_reply_that_breaks_off_is_a_crash(server):
    server.script(sse({"a": 1}, CUT))
    with pytest.raises(ModelError, match=r"llama\.cpp stopped while running model\.gguf"):
        await events(server)


async def test_closing_the_stream_hangs_up(server):
    server.script(sse({"a": 1}, STALL))
    async with aclosing(Started(server).stream("/chat", {})) as stream:
        await anext(stream)
    assert server.hung_up.wait(30)
