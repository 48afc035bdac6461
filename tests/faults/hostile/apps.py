"""A desk, a workflow, a flow and a procedure, in releases that rename and reorder their steps."""

import asyncio
import random
import re
from typing import NamedTuple

from callboard import SOP, Agent, Context, Workflow, node, tool
from callboard.base.errors import Blocked, Rejected
from callboard.testing import ScriptedModel, call
from tests.faults.hostile.world import TIMEOUT, plain

MOST_TURNS = 4


class Release(NamedTuple):
    suffix: str = ""
    is_reordered: bool = False

    def in_order(self, *steps):
        return steps[::-1] if self.is_reordered else steps


RELEASES = [Release(suffix, is_reordered) for suffix in ("", "_v2") for is_reordered in (False, True)]


def tools_of(world, release):
    """A `once=` tool keeps its name, which is a part of its business key."""

    def refund(order: str, ctx: Context) -> str:
        return world.act("refund", order, ctx.idempotency_key, ctx.run_id)

    def ship(order: str, ctx: Context) -> str:
        return world.act("ship", order, ctx.idempotency_key, ctx.run_id)

    def credit(order: str, ctx: Context) -> str:
        return world.act("credit", order, ctx.idempotency_key, ctx.run_id)

    def reserve(order: str, ctx: Context) -> str:
        return world.act("reserve", order, ctx.idempotency_key, ctx.run_id)

    def mail(order: str, ctx: Context) -> str:
        return world.act("mail", order, ctx.idempotency_key, ctx.run_id)

    def wire(order: str, ctx: Context) -> str:
        return world.act("wire", order, ctx.idempotency_key, ctx.run_id)

    def take_back(order: str, result: str, ctx: Context) -> None:
        world.take_back(order, result, ctx.idempotency_key, ctx.run_id)

    def renamed(function, **options):
        return tool(function, name=function.__name__ + release.suffix, timeout=TIMEOUT, **options)

    return {
        "refund": tool(refund, approval=True, once="order", undo=take_back, timeout=TIMEOUT),
        "ship": tool(ship, once="order", timeout=TIMEOUT),
        "credit": renamed(credit, approval=True),
        "reserve": renamed(reserve, undo=take_back),
        "mail": renamed(mail),
        "wire": renamed(wire, repeatable=True),
    }


def careless_model(world, tools, specialist=None):
    """It repeats itself, retries what failed, and makes equal calls side by side."""

    def fresh_calls(order, wanted):
        name = world.random.choice(wanted)
        direct = call(tools[name].name, order=order)
        delegated = call(specialist, request=f"Order {order}: {name}") if specialist else direct
        if world.strikes("equal calls in parallel", 0.25):
            return world.random.choice([[direct, direct], [direct, delegated], [delegated, delegated]])
        if world.chance(0.2):
            return [direct, call(tools[world.random.choice(wanted)].name, order=order)]
        return [delegated if world.chance(0.3) else direct]

    async def reply(prompt):
        world.before_model()
        await asyncio.sleep(0)
        asked = [
            (at, found)
            for at, message in enumerate(prompt.messages)
            if message.role == "user" and (found := re.search(r"Order (\d+-\w): ([a-z ]+)", message.text))
        ]
        at, (order, wanted) = asked[-1][0], asked[-1][1].groups()
        turns = [message.calls for message in prompt.messages[at:] if message.calls]
        if not turns:
            return fresh_calls(order, wanted.split())
        if len(turns) >= (MOST_TURNS if specialist else MOST_TURNS - 1):
            return "Done."
        names = {plain(spec.name): spec.name for spec in prompt.tools}
        again = [call(names[plain(one.name)], **one.arguments) for one in turns[-1]]
        if prompt.messages[-1].is_error and world.strikes("model retries", 0.7):
            return again
        if world.strikes("model repeats", 0.4):
            return again
        return fresh_calls(order, wanted.split()) if specialist and world.chance(0.7) else "Done."

    return ScriptedModel(reply)


def desk(world, release):
    tools = tools_of(world, release)
    offered, name = list(tools.values()), f"billing{release.suffix}"
    billing = Agent(name, mode="single_turn", model=careless_model(world, tools), tools=offered)
    return Agent("desk", model=careless_model(world, tools, name), tools=offered, sub_agents=[billing])


def workflow(world, release):
    tools = tools_of(world, release)

    def order_of(ctx: Context) -> str:
        return ctx.input

    chain = ["START"]
    for name in (*release.in_order("reserve", "mail", "credit"), *release.in_order("wire", "refund"), "ship"):
        retries = int(name in ("mail", "wire"))
        chain.append(Workflow.step(tool(order_of, repeatable=True), name=f"before_{name}"))
        chain.append(Workflow.step(tools[name], name=name + release.suffix, retries=retries, backoff=0))
    return Workflow("workflow", [tuple(chain)])


def flow(world, release):
    tools = tools_of(world, release)

    @node(name=f"prepare{release.suffix}")
    async def prepare(order: str, ctx: Context) -> None:
        for name in release.in_order("reserve", "credit"):
            await ctx.call(tools[name], order)

    @node(name="flow")
    async def settle(order: str, ctx: Context) -> str:
        try:
            await ctx.call(prepare, order)
            await ctx.parallel(*(ctx.call(tools[name], order) for name in release.in_order("mail", "wire")))
            for name in release.in_order("refund", "ship"):
                await ctx.call(tools[name], order)
        except (Blocked, Rejected):
            await ctx.undo()
            return "taken back"
        return "settled"

    return settle


def procedure(world, release):
    tools = tools_of(world, release)
    states = {
        "NEW": {"next": [{"do": tools["reserve"], "to": "HELD"}]},
        "HELD": {"next": [{"do": tools["credit"], "to": "OPEN"}]},
        "OPEN": {"events": {"resolved": {"do": tools["refund"], "to": "PAID"}}},
        "PAID": {"next": [{"do": tools["mail"], "to": "TOLD"}]},
        "TOLD": {"next": [{"do": tools["ship"], "to": "CLOSED"}]},
        "CLOSED": {"final": True},
    }
    return SOP(name="procedure", initial="NEW", states=states)


def message_of(app, customer, item):
    order = f"{customer}-{item}"
    wanted = random.Random(customer).sample(["refund", "ship", "credit", "reserve", "mail", "wire"], 2)
    return {"desk": f"Order {order}: {' '.join(wanted)}", "procedure": {"order": order}}.get(app, order)


APPS = {app.__name__: app for app in (desk, workflow, flow, procedure)}
ROTA = ("desk", "workflow", "desk", "flow", "desk", "procedure")  # a model has the most ways to go wrong


def app_of(customer):
    return ROTA[customer % len(ROTA)]
