import json

import httpx2
import pytest
from fastapi import FastAPI

from callboard import Agent, CallboardError
from callboard.core.requests import Assign
from callboard.testing import FakeClock, ScriptedModel
from callboard.web import Token, create_app, load_tokens
from tests.helpers import eventually
from tests.web.served import TOKENS, Api, desk, said, serving

CALLERS = [None, "ann", "bob", "李敏", "root"]  # nobody, the run's owner, another user, an approver, an admin
OPEN, OWN, STAFF = [401, 200, 200, 200, 200], [401, 200, 404, 200, 200], [401, 403, 403, 200, 200]
ROUTES = {
    "GET health": [200] * 5,
    "GET me": OPEN,
    "POST runs": [401, 202, 404, 403, 202],
    "GET runs": OPEN,
    "GET sessions": OPEN,
    "GET history": OPEN,
    "GET runs/{run_id}": OWN,
    "GET runs/{run_id}/stream": OWN,
    "GET runs/{run_id}/artifacts": OWN,
    "GET runs/{run_id}/artifacts/{artifact_id}": OWN,
    "POST runs/{run_id}/cancel": [401, 200, 404, 403, 200],
    "GET runs/{run_id}/artifacts/{artifact_id}/preview": OWN,
    "POST runs/{run_id}/retry": [401, 409, 404, 403, 409],  # allowed, but it has not failed
    "GET inbox": STAFF,
    "GET requests/{request_id}": STAFF,
    "GET runs/{run_id}/fork": [401, 403, 403, 403, 200],
    "POST requests/{request_id}/answer": [401, 403, 403, 202, 202],
    "POST requests/{request_id}/say": [401, 403, 403, 400, 400],  # allowed, but it is no hand-over
    "POST requests/{request_id}/reassign": [401, 403, 403, 200, 200],
    "GET stats": STAFF,
    "GET states": STAFF,
    "GET cases": STAFF,
    "GET cases/{run_id}": OWN,
    "POST runs/{run_id}/events": [401, 400, 404, 400, 400],  # allowed, but this run is no case
    "GET runs/{run_id}/steps": STAFF,
    "GET runs/{run_id}/step": STAFF,
    "GET costs": STAFF,
    "GET graph": STAFF,
    "POST runs/{run_id}/fork": [401, 403, 403, 403, 200],
    "POST runs/{run_id}/resume": [401, 403, 403, 403, 202],
}


async def test_every_route_for_each_role(api_for):
    api = await api_for(desk(), tokens=True)
    described = (await api.http.get(f"{api.url}/openapi.json")).json()["paths"]
    assert {f"{m.upper()} {path[5:]}" for path, methods in described.items() for m in methods} == set(ROUTES)
    found, run = {}, None
    for route in ROUTES:
        method, template = route.split()
        for name in CALLERS:
            if run is None or method == "POST":
                session = (await api.runner.run("report", user="ann")).session
                saved = (await api.as_("root").get("runs", session=session))["items"][0]["id"]
                (artifact,) = await api.runner.artifacts(saved)
                run = await api.runner.run("refund", user="ann", session=session)
            path = template.format(run_id=run.run_id, request_id=run.requests[0].id, artifact_id=artifact.id)
            body = {
                "runs": {"input": "hi", "session": run.session},
                "answer": {"value": True},
                "say": {"text": "hello"},
                "reassign": {"assignee": "finance"},
                "events": {"event": "resolved"},
                "fork": {"path": "desk"},
            }.get(path.rpartition("/")[2])
            params = {"session": run.session, "path": "desk"}
            reply = await (api.as_(name) if name else api).send(method, path, json=body, params=params)
            found.setdefault(route, []).append(reply.status_code)
            assert name != "bob" or not reply.is_success or run.session not in reply.text
    assert found == ROUTES


async def test_an_end_user_sees_their_own_words_and_no_internals(api_for):
    api = await api_for(desk(), tokens=True)
    ann, bob, root = api.as_("ann"), api.as_("bob"), api.as_("root")
    run = await ann.say("refund")
    assert (run["status"], run["user"], run["requests"], run["usage"]) == ("waiting", "ann", [], None)
    (request,) = (await root.get("inbox"))["items"]
    await ann.say("true", session=run["session"])  # a message never approves
    assert (await root.get("inbox"))["items"] == [request | {"said_since": ["true"]}]
    await root.post(f"requests/{request['id']}/answer", value=True)
    events = await ann.to_rest(run["id"])
    assert said(events) == [("user", "refund"), ("desk", "Result: 已退款 9")]
    everything = json.dumps([events, await ann.get("history", session=run["session"])])
    assert not any(word in everything for word in ("SECRET", "turn:", "amount", '"step"'))

    await root.post(f"runs/{run['id']}/fork", path="desk", input="a trial")
    assert [session["id"] for session in (await ann.get("sessions"))["items"]] == [run["session"]]
    for route in ("runs", "sessions", "history"):
        assert (await bob.get(route, user="ann", session=run["session"]))["items"] == []
    assert (await bob.send("POST", "runs", json={"input": "x", "user": "ann"})).status_code == 403


async def test_an_end_user_is_not_told_why_a_run_failed(api_for):
    api = await api_for(Agent("desk", model=ScriptedModel([RuntimeError("db password")])), tokens=True)
    run = await api.as_("ann").say("hi")
    assert (run["status"], run["reason"]) == ("failed", None)
    assert "db password" in (await api.as_("李敏").get(f"runs/{run['id']}"))["reason"]


@pytest.mark.parametrize(("assignee", "who"), [("finance", "fay"), ("fay", "fay"), ("finance", "root")])
async def test_an_assigned_request_takes_only_its_assignees_answer(api_for, assignee, who):
    paid = []
    api = await api_for(desk(paid, approval=Assign(assignee)), tokens=True)
    run = await api.as_("ann").say("refund")
    (request,) = (await api.as_("李敏").get("inbox"))["items"]
    route = f"requests/{request['id']}/answer"
    assert not request["can_answer"]
    assert (await api.as_("李敏").send("POST", route, json={"value": True})).status_code == 403
    assert (await api.as_(who).send("POST", route, json={"value": "maybe"})).status_code == 400
    assert (await api.as_(who).send("POST", route, json={"value": True, "by": "boss"})).status_code == 422
    await api.as_(who).post(route, value=True, reason="checked")
    assert (await api.as_("root").send("POST", route, json={"value": False})).status_code == 409
    await api.as_("ann").to_rest(run["id"])
    step = await api.as_("root").get(f"runs/{run['id']}/step", path=request["path"])
    assert {"by": who, "reason": "checked"}.items() <= step["requests"][0]["answer"].items()
    assert paid == [9]


async def test_a_request_that_is_due_to_escalate_is_no_longer_the_first_assignees(api_for):
    clock = FakeClock()
    root = desk(approval=Assign("fay", deadline="1h", then=Assign("boss")))
    api = await api_for(root, tokens=True, serve=False, runner={"clock": clock})
    (request,) = (await api.runner.run("refund")).requests
    clock.advance(hours=2)
    reply = await api.as_("fay").send("POST", f"requests/{request.id}/answer", json={"value": True})
    assert reply.status_code == 403 and "boss" in reply.text


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example"},
        {"host": "localhost.rebound.example:80"},
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"x-forwarded-for": "127.0.0.1"},
    ],
)
async def test_another_site_cannot_drive_it(api_for, headers):
    api = await api_for(desk())
    assert (await api.send("POST", "runs", headers, json={"input": "hi"})).status_code == 403
    assert (await api.send("GET", "runs", headers)).status_code == 403
    assert (await api.send("GET", "runs", {"origin": api.url})).json()["items"] == []


async def test_listed_hosts_and_origins_are_allowed(api_for):
    api = (await api_for(desk(), tokens=True, hosts=["Desk.example"], origins=["https://shop.example"])).as_(
        "ann"
    )
    allowed = {"host": "desk.example:443", "origin": "https://shop.example"}
    reply = await api.send("GET", "me", allowed)
    assert (reply.json()["name"], reply.headers["access-control-allow-origin"]) == ("ann", allowed["origin"])
    assert (await api.send("GET", "me", {"host": "other.example"})).status_code == 403


async def test_a_caller_on_another_machine_needs_a_token(runner_for):
    async def status(tokens, headers):
        app = create_app(runner_for(desk()), tokens=tokens, serve=False)
        transport = httpx2.ASGITransport(app, client=("192.0.2.7", 1))  # in memory: no socket is opened
        async with httpx2.AsyncClient(transport=transport) as http:
            return (await http.get("http://localhost/api/me", headers=headers)).status_code

    assert await status((), {}) == 403
    assert await status(TOKENS, {"authorization": "Bearer wrong"}) == 401
    assert await status(TOKENS, {"authorization": f"bearer {TOKENS[0].secret}"}) == 200


async def test_a_large_body_and_a_flood_are_refused(api_for):
    api = await api_for(desk(), tokens=True, max_body_bytes=100, requests_per_minute=2)
    ann = api.as_("ann")

    async def chunks():
        for _ in range(3):
            yield b" " * 60

    assert (await ann.send("POST", "runs", json={"input": "x" * 100})).status_code == 413
    assert (await ann.send("POST", "runs", content=chunks())).status_code == 413
    refused = await ann.send("GET", "me")
    assert refused.status_code == 429 and 0 < int(refused.headers["retry-after"]) <= 30
    assert (await api.as_("root").get("runs"))["items"] == []


async def test_mounted_under_a_prefix_it_is_guarded_and_serves_timers(runner_for):
    clock, outer = FakeClock(), FastAPI()
    runner = runner_for(desk(approval=Assign(deadline="1h")), clock=clock)
    outer.mount("/agents/desk", create_app(runner, tokens=TOKENS))
    async with serving(outer) as url, Api.at(f"{url}/agents/desk") as api:
        assert (await api.send("GET", "runs")).status_code == 401
        page = await api.http.get(api.url, follow_redirects=True)
        assert (
            str(page.url) == f"{api.url}/" and "script-src 'self'" in page.headers["content-security-policy"]
        )
        script = await api.http.get(f"{api.url}/static/js/main.js")
        assert script.headers["content-type"].startswith("text/javascript")
        assert (await api.http.get(f"{api.url}/docs")).status_code == 401
        assert (await api.http.get(f"{api.url}/openapi.json")).json()["servers"] == [{"url": "/agents/desk"}]
        run = await api.as_("ann").say("refund")
        clock.advance(hours=2)

        async def is_done():
            return (await runner.get(run["id"])).status == "done"

        await eventually(is_done)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[]", "list of tokens"),
        ("{", "not JSON"),
        ('[{"name": "a", "secret": "0123456789abcdef", "role": "admin"}]', "list of tokens"),
        ('[{"name": "a", "secret": "tiny"}]', "16 or more"),
        ('[{"name": "a", "secret": "0123456789abcdef", "roles": "admin"}]', "must be a list"),
        ('[{"name": "a", "secret": "0123456789abcdef", "roles": ["finance"]}]', "at least one of"),
    ],
)
def test_a_wrong_token_file_is_explained_without_its_secrets(tmp_path, text, problem):
    (tmp_path / "tokens.json").write_text(text, encoding="utf-8")
    with pytest.raises(CallboardError, match=problem) as caught:
        load_tokens(tmp_path / "tokens.json")
    assert "tiny" not in str(caught.value) and "0123" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "t.json").write_text(
        '[{"name": "李敏", "secret": "0123456789abcdef"}]\r\n', encoding=encoding
    )
    (token,) = load_tokens(tmp_path / "t.json")
    assert token == Token("李敏", "0123456789abcdef") and "0123" not in repr(token)


@pytest.mark.parametrize(
    "options", [{"tokens": Token("李敏", "0123456789abcdef")}, {"hosts": None}, {"requests_per_minute": "60"}]
)
async def test_a_wrong_option_is_named(runner_for, options):
    with pytest.raises(CallboardError, match=next(iter(options))):
        create_app(runner_for(abs), **options)
