import json

import httpx2 as httpx
import pytest
from fastapi import WebSocket
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, CallboardError, Runner
from callboard.base import values
from callboard.testing import ScriptedModel
from callboard.web import Token, create_app

AS_GUEST = {"Authorization": "Bearer " + "g" * 20}


@pytest.fixture
def runner(runner_for):
    return runner_for(Agent("desk", model=ScriptedModel(lambda _: "OK")))


@pytest.fixture
def app(runner):
    app = create_app(runner, tokens=[Token("guest", "g" * 20, roles=["user"])], serve=False, public=["/in/*"])
    for path in ("/v2/models", "/in/pay", "/inside", "/answer/a/b", "/staticky", "/", "/api/health"):
        app.add_api_route(path, lambda: "mine", methods=["GET", "POST"], include_in_schema=False)
    return app


@pytest.fixture
async def http(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        yield client


async def test_a_route_is_closed_unless_it_is_public(http):
    for path in ("/v2/models", "/inside", "/answer/a/b", "/staticky", "/", "/api/health"):
        assert (await http.post(path)).status_code == 401
        assert (await http.post(path, headers=AS_GUEST)).json() == "mine"
    assert (await http.get("/v2/models", headers=AS_GUEST | {"Origin": "http://x.test"})).status_code == 403
    assert (await http.get("/unknown")).status_code == 401
    for path in ("/", "/static/index.html", "/openapi.json", "/api/health", "/in/pay"):
        assert (await http.get(path)).status_code == 200


@pytest.mark.parametrize(("token", "reply"), [(b"", "close"), (b"g" * 20, "accept")])
async def test_a_websocket_is_closed_too(app, token, reply):
    @app.websocket("/live")
    async def live(socket: WebSocket):
        await socket.accept()

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message["type"])

    sent, headers = [], [(b"host", b"localhost"), (b"authorization", b"Bearer " + token)]
    await app({"type": "websocket", "path": "/live", "headers": headers, "query_string": b""}, receive, send)
    assert sent == [f"websocket.{reply}"]


@pytest.mark.parametrize("path", ["/*", "/api/*", "/api/runs", "ping", "/a*", "/a/{id}", 1])
def test_what_cannot_be_public(path):
    with pytest.raises(CallboardError, match="cannot be public"):
        create_app(Runner(Agent("desk"), store="memory"), public=[path])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_body_with_too_many_values_is_refused_on_every_route(http, encoding):
    body = ('{"input":["丢",' + "[]," * 500_000 + "[]]}").encode(encoding)
    for path in ("/api/runs", "/v2/models", "/in/pay"):
        reply = await http.post(path, content=body, headers=AS_GUEST)
        assert reply.status_code == 413 and "500,000 values" in reply.text
    text = json.dumps({"input": '[],\\"' * 500_001})
    assert (await http.post("/v2/models", content=text, headers=AS_GUEST)).status_code == 200


async def test_python_inputs_have_the_same_limit(runner):
    for value in ([[]] * 500_001, [[0] * 1000] * 1000, {"ids": set(range(500_001))}):
        with pytest.raises(CallboardError, match="more than 500,000 values"):
            await runner.run(value)


TEXTS = st.text('[]{},"\\ a丢', max_size=4)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.recursive(TEXTS | st.none(), lambda x: st.lists(x) | st.dictionaries(TEXTS, x), max_leaves=6)
    ),
    st.integers(1, 12),
)
def test_counting_by_punctuation_agrees_with_counting_the_values(value, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "MOST_VALUES", limit)
        assert values.spells_too_many(json.dumps(value, indent=1).encode()) == values._too_wide(value)
