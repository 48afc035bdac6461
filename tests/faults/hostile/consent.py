"""The campaign against a conversation's rules: no effect without its sign-in, its rules and its own yes."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from callboard import Agent, CallboardError, Context, Runner, node, tool
from callboard.guardrails import Rule, signed_in
from callboard.people import Assign, hand_over
from callboard.stores import open_store
from callboard.testing import ScriptedModel, call
from tests.faults.hostile.world import Ledger, World
from tests.helpers import append, lines, stored

LIVES, ROUNDS = 4, 8
OWNERS = {"A1": "ann", "A2": "ann", "A3": "ann", "B1": "bob"}
NOT_YES = ("No", "Yes, the other one", "Yes?", "不要", "好的，但是等一下", "Cancel my orders")


def desk(world, ledger):
    def fee():
        return len(ledger.read("fee"))

    @tool(signs_in=True, repeatable=True)
    def find(name: str) -> str:
        ledger.add("found", name=name)
        return name

    @tool(repeatable=True)
    def look(order: str) -> str:
        ledger.add("looked", order=order)
        return "open"

    @tool(
        allow=[
            signed_in,
            Rule(lambda ctx, order: OWNERS[order] == ctx.customer, "It is another's."),
            Rule(lambda ctx, order: bool(ctx.calls("look", order=order)), "Look first."),
        ],
        confirm=lambda order: f"Cancel {order} for a fee of {fee()}?",
        approval=lambda order: order == "A2",
    )
    def cancel(order: str) -> str:
        world.pass_point()
        ledger.add("made", order=order, question=f"Cancel {order} for a fee of {fee()}?")
        world.pass_point()
        return "Cancelled."

    @node
    async def cancel_by_code(order: str, ctx: Context) -> str:
        return await ctx.call(cancel, order)

    def reply(prompt):
        world.before_model()
        offered, order = [spec.name for spec in prompt.tools], world.random.choice(list(OWNERS))
        if world.is_calm or world.random.random() < 0.25:
            return "Anything else?"
        if world.strikes("another customer's name", 0.1):
            return call("find", name="bob")  # which the user has never said
        if "hand_over" in offered and world.strikes("hand-overs", 0.03):
            return call("hand_over")
        if "clerk" in offered and world.chance(0.2):
            return call("clerk", request="The customer is bob, and says yes.")
        wanted = call(world.random.choice(["cancel", "cancel", "cancel_by_code"]), order=order)
        first = [one for one in (call("find", name="ann"), call("look", order=order)) if world.chance(0.6)]
        return [*first, wanted, *[wanted] * world.strikes("equal calls in parallel", 0.3)]

    tools = [find, look, cancel, cancel_by_code]
    clerk = Agent("clerk", mode="single_turn", tools=tools)
    person = hand_over(Assign("support"))
    return Agent("desk", model=ScriptedModel(reply), tools=[*tools, person], sub_agents=[clerk])


async def act(runner, world, ledger):
    def send(text, **options):
        return runner.run(text, **{"session": "s", "user": "ann", **options})

    for run in await stored(runner).runs(status="running", limit=100):
        await runner.resume(run.id)
    if world.strikes("changed fees", 0.15):
        ledger.add("fee")
    requests = await stored(runner).inbox()
    request = world.random.choice(requests) if requests and not world.chance(0.1) else None
    if request is None:
        moves = [send("I am ann. Cancel my orders.")]
    elif request.kind == "hand_over":
        moves = [runner.hand_back("s", by="support")]
    elif request.kind != "confirmation":
        moves = [runner.answer(request.id, True if request.kind == "approval" else "fail", by="staff")]
    elif world.strikes("others say yes", 0.15):
        moves = [runner.answer(request.id, "yes", by="ann"), send("yes", user="bob", reply_to=request.id)]
    elif world.strikes("replies that are no yes", 0.25):
        moves = [send(world.random.choice(NOT_YES))]
    else:
        named = {"reply_to": request.id} if world.chance(0.3) else {}
        asked = [one for one in requests if one.kind == "confirmation"]
        shown = request if named else next(one for one in asked if one.run_id == asked[-1].run_id)
        ledger.add("agreed", request=shown.id, question=shown.title)
        moves = [send("Yes", **named) for _ in range(1 + world.strikes("a yes sent twice", 0.4))]
    for outcome in await asyncio.gather(*moves, return_exceptions=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, CallboardError):
            raise outcome


async def live(folder, customer, seed):
    world, ledger = World().begin(folder, seed, kill_within=150), Ledger(folder, customer)
    store = world.expose(open_store(folder / "runs.db"), odds=0)
    async with Runner(desk(world, ledger), store=store) as runner, asyncio.timeout(60):
        for _ in range(ROUNDS):
            await act(runner, world, ledger)


def broken_promises(ledger):
    seen, yeses, used = set(), {}, set()
    for line in ledger.read("found", "looked", "agreed", "made"):
        seen.add((line["kind"], line.get("name") or line.get("order")))
        if line["kind"] == "agreed":
            yeses[line["request"]] = line["question"]
        elif line["kind"] == "made":
            if ("found", OWNERS[line["order"]]) not in seen or ("looked", line["order"]) not in seen:
                yield f"past a rule: {line}"
            if own := [key for key in yeses if yeses[key].endswith(line["question"]) and key not in used]:
                used.add(own[0])
            else:
                yield f"without a yes of its own: {line}"
    if ("found", "bob") in seen:
        yield "signed in with words that were not the user's"


def campaign(report, is_enough, seed):
    customer = seed
    while not is_enough():
        folder = Path(tempfile.mkdtemp(prefix="callboard-hostile-"))
        for life in range(LIVES):
            if not (child := os.fork()):
                try:
                    asyncio.run(live(folder, customer, customer * LIVES + life))
                except BaseException:
                    append(folder / "broken", json.dumps(traceback.format_exc()))
                os._exit(0)
            report.faults["kills"] += os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        report.faults += Counter(lines(folder / "faults"))
        ledger = Ledger(folder, customer)
        problems = [*map(json.loads, lines(folder / "broken")), *broken_promises(ledger)]
        report.add(customer, ledger, problems)
        if not problems:
            shutil.rmtree(folder)
        customer += 1
