"""A team, a workflow, a procedure and a plan. Each has effects, model calls and a wait for a person."""

import asyncio
from typing import Literal

from callboard import SOP, Agent, Context, Join, Workflow, tool
from callboard.patterns import fan_out, orchestrate
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in


class World:
    """What the apps act on. By default nothing goes wrong in it."""

    def __init__(self):
        self.effects = []

    def before_model(self):
        pass

    async def act(self, name, key):
        self.effects.append(name)

    def effect(self, name, **options):
        async def work(ctx: Context) -> str:
            await self.act(name, ctx.idempotency_key)
            return name

        return tool(work, name=name, **options)

    def agent(self, name, script, **options):
        async def reply(prompt):
            self.before_model()
            await asyncio.sleep(0)
            return script(prompt)

        return Agent(name, model=ScriptedModel(reply), **options)

    def caller(self, name, *tools, **options):
        calls = [call(one.name) for one in tools]
        return self.agent(name, lambda prompt: "+".join(results_in(prompt)) or calls, tools=tools, **options)


def team(world):
    def sell(prompt):
        done = [message.text for message in prompt.messages if message.role == "tool"]
        turns = {0: [call("charge"), call("reserve")], 2: call("refund")}
        return turns.get(len(done)) or call("finish_task", result="+".join(done))

    tools = [world.effect("charge"), world.effect("reserve"), world.effect("refund", approval=True)]
    sales = world.agent("sales", sell, mode="task", tools=tools)
    mail = world.caller("mail", world.effect("letter"), world.effect("text"), mode="single_turn")
    calls = [call("sales", request="sell"), call("mail", request="tell")]
    return world.agent("team", lambda p: "|".join(results_in(p)) or calls, sub_agents=[sales, mail])


def workflow(world):
    async def ship(item: str, ctx: Context) -> str:
        await world.act(f"ship {item}", ctx.idempotency_key)
        return "ship"

    def items(text: str) -> list[str]:
        return ["甲", "乙", "丙"]

    start, packed, join = world.effect("open"), tool(items, repeatable=True), Join("ready")
    clerk, pay = world.caller("clerk", world.effect("stamp")), world.effect("pay", approval=True)
    edges = [
        ("START", start, (clerk, pay), join),
        (start, packed, fan_out(ship), join),
        (join, world.effect("close")),
    ]
    return Workflow("workflow", edges)


def procedure(world):
    judge = world.agent("judge", lambda prompt: '"billing"', output_schema=Literal["billing"])
    states = {
        "NEW": {"next": [{"do": world.effect("register"), "to": "SORTED"}]},
        "SORTED": {"next": [{"do": judge, "to": "OPEN"}]},
        "OPEN": {"events": {"resolved": {"do": world.effect("credit", approval=True), "to": "RESOLVED"}}},
        "RESOLVED": {"after": {"72h": {"do": world.effect("survey"), "to": "CLOSED"}}},
        "CLOSED": {"final": True},
    }
    return SOP(name="procedure", initial="NEW", states=states)


def plan(world):
    tasks = [
        {"id": "a", "worker": "buyer", "brief": "Buy.", "confirm": True},
        {"id": "b", "worker": "booker", "brief": "Book."},
        {"id": "c", "worker": "sender", "brief": "Send.", "needs": ["a", "b"]},
    ]
    workers = [
        world.caller(name, world.effect(f"{name}_act"), description=f"The {name}.")
        for name in ("buyer", "booker", "sender")
    ]
    manager = world.agent("manager", lambda prompt: {"tasks": tasks})
    writer = world.agent("writer", lambda prompt: prompt.messages[0].text)
    return orchestrate(manager, workers, writer=writer, approval=True, name="plan")


APPS = {app.__name__: app for app in (team, workflow, procedure, plan)}
