"""A real server on loopback, a client for it, and the apps that the tests serve."""

import asyncio
import contextlib
import copy
import json
import socket

import httpx2
import uvicorn

from callboard import Agent, Context, tool
from callboard.sop import SOP
from callboard.testing import ScriptedModel, call
from callboard.web import Token
from tests.helpers import eventually, results_in

ROLES = {
    "ann": ["user"],
    "bob": ["user"],
    "李敏": ["approver"],
    "fay": ["approver", "finance"],
    "root": ["admin"],
}
TOKENS = [
    Token(name, f"secret-of-token-{number}", roles) for number, (name, roles) in enumerate(ROLES.items())
]


def desk(paid=None, approval=True, **options):
    @tool(approval=approval)
    def refund(amount: int) -> str:
        ([] if paid is None else paid).append(amount)
        return f"已退款 {amount}"

    async def report(ctx: Context) -> str:
        await ctx.save_artifact("报告.html", "<script>alert(1)</script>")
        return "saved"

    def front(prompt):
        said = prompt.messages[-1].text
        if results_in(prompt):
            return f"Result: {said}"
        calls = {"refund": call("refund", amount=9), "order": call("orders", request="find")}
        return call("report") if said == "report" else calls.get(said, f"You said {said}")

    def orders(prompt):
        return call("finish_task", result=prompt.messages[-1].text) if prompt.messages[1:] else "Number?"

    specialist = Agent("orders", mode="task", model=ScriptedModel(orders, name="small"))
    return Agent(
        "desk",
        model=ScriptedModel(front),
        instruction="SECRET 你是前台。",
        tools=[refund, report],
        sub_agents=[specialist],
        **options,
    )


def tickets(surveys=None):
    def survey(title: str) -> dict:
        ([] if surveys is None else surveys).append(title)
        return {"surveyed": True}

    states = {
        "OPEN": {
            "events": {"resolved": {"fields": {"note": "str"}, "do": survey, "to": "RESOLVED"}},
            "every": {"24h": {"set": {"late": True}}},
        },
        "RESOLVED": {"events": {"confirmed": {"to": "CLOSED"}}, "after": {"72h": {"to": "CLOSED"}}},
        "CLOSED": {"final": True},
    }
    return SOP("ticket", initial="OPEN", states=states, case={"title": "str"})


@contextlib.asynccontextmanager
async def serving(app):
    class Server(uvicorn.Server):
        capture_signals = staticmethod(contextlib.nullcontext)

    server = Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


class Api:
    def __init__(self, http, url):
        self.http, self.url, self.headers = http, url, {}

    @classmethod
    @contextlib.asynccontextmanager
    async def at(cls, url):
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx2.AsyncClient(timeout=90, limits=limits, trust_env=False, verify=False) as http:
            yield cls(http, url)

    def as_(self, name):
        other = copy.copy(self)
        other.headers = {"authorization": f"Bearer {next(t.secret for t in TOKENS if t.name == name)}"}
        return other

    async def send(self, method, path, headers=None, **options):
        url = f"{self.url}/api/{path}"
        return await self.http.request(method, url, headers=self.headers | (headers or {}), **options)

    async def get(self, route, /, **params):
        return _json(await self.send("GET", route, params=params))

    async def post(self, route, /, **body):
        return _json(await self.send("POST", route, json=body))

    async def events(self, run_id, headers=None, **params):
        url, seq = f"{self.url}/api/runs/{run_id}/stream", None
        async with self.http.stream(
            "GET", url, params=params, headers=self.headers | (headers or {})
        ) as reply:
            assert reply.status_code == 200
            async for line in reply.aiter_lines():
                if line.startswith("id: "):
                    seq = line[4:]
                elif line.startswith("data: "):
                    yield json.loads(line[6:]) | {"last_id": seq}

    async def to_rest(self, run_id, **params):
        return [event async for event in self.events(run_id, **params)]

    async def say(self, input, **body):
        """The run, once it is at rest."""
        return (await self.to_rest((await self.post("runs", input=input, **body))["id"]))[-1]["run"]


def _json(reply):
    assert reply.is_success, reply.text
    return reply.json()


def said(events):
    return [
        (event["agent"] or event["role"], event["text"]) for event in events if event["kind"] == "message"
    ]
