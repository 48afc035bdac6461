"""Nothing crosses between people: keys, sessions, requests and a customer's chat."""

import asyncio
import contextlib
import glob
from pathlib import Path

import httpx2
import pytest

from callboard import Agent, CallboardError, Context, Workflow, node, tool
from callboard.guardrails import redact
from callboard.people import Assign, ask_user
from callboard.testing import ScriptedModel, call
from callboard.web import Token, create_app
from tests.helpers import eventually

ROLES = {"sam": ["user", "approver"], "ann": ["user"], "intern": ["approver"], "boss": ["admin"]}


@contextlib.asynccontextmanager
async def serving(runner):
    app = create_app(runner, tokens=[Token(n, n * 8, roles) for n, roles in ROLES.items()], serve=False)
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1") as web:

        async def send(who, path, body=None, **headers):
            headers["authorization"] = f"Bearer {who * 8}"
            return await web.request("POST" if body else "GET", f"/api/{path}", json=body, headers=headers)

        yield send


def whose(text: str, ctx: Context) -> str:
    return f"{text} for {ctx.user}"


async def test_a_key_belongs_to_its_user_and_its_input(runner_for):
    runner = runner_for(whose)
    firsts = {user: await runner.run("hi", user=user, key="1") for user in (None, "alice", "bob")}
    assert [result.output for result in firsts.values()] == ["hi for None", "hi for alice", "hi for bob"]
    for user, first in firsts.items():
        assert await runner.run("hi", user=user, key="1") == await runner.run(user=user, key="1") == first
        with pytest.raises(CallboardError, match="another input"):
            await runner.run("bye", user=user, key="1")
        with pytest.raises(CallboardError, match="or session"):
            await runner.run("hi", session="other", user=user, key="1")


async def test_of_two_inputs_sent_at_once_under_one_key_one_is_refused(runner_for):
    runner = runner_for(whose)
    both = await asyncio.gather(*(runner.run(text, key="1") for text in "ab"), return_exceptions=True)
    assert sum(isinstance(one, CallboardError) for one in both) == 1


async def test_the_key_of_an_answer_is_held_to_that_answer(runner_for):
    runner = runner_for(ask_user)
    await runner.run("Name?", session="s", user="alice")
    done = await runner.run("Alice", session="s", user="alice", key="2")
    assert await runner.run("Alice", session="s", user="alice", key="2") == done
    with pytest.raises(CallboardError, match="another input"):
        await runner.run("Eve", session="s", user="alice", key="2")


@pytest.mark.parametrize(("owner", "other"), [("alice", "bob"), ("alice", None), (None, "bob")])
@pytest.mark.parametrize("root", [whose, ask_user])
async def test_a_session_has_one_owner(runner_for, root, owner, other):
    runner = runner_for(root)
    first = await runner.run("mine", session="s", user=owner)
    with pytest.raises(CallboardError, match="session 's' belongs to"):
        await runner.run("yours", session="s", user=other, files=[("a.txt", b"x")])
    with pytest.raises(CallboardError, match="session 's' belongs to"):
        await runner.run("yours", session="s", user=other)
    assert await runner.get(first.run_id) == first


async def test_two_users_who_begin_one_session_at_once_do_not_share_it(runner_for):
    sent = (runner_for(whose).run("hi", session="s", user=user) for user in "abcd")
    assert (
        sum(isinstance(r, CallboardError) for r in await asyncio.gather(*sent, return_exceptions=True)) == 3
    )


async def test_only_an_admin_approves_a_run_that_they_began(runner_for):
    runner = runner_for(tool(whose, approval=True))
    async with serving(runner) as send:
        own, admins = [(await runner.run("x", user=user)).requests[0].id for user in ("sam", "boss")]
        assert [r["can_answer"] for r in (await send("sam", "inbox")).json()["items"]] == [False, True]
        tries = [("sam", own), ("intern", own), ("boss", admins)]
        replies = [await send(who, f"requests/{id}/answer", {"value": True}) for who, id in tries]
        assert [reply.status_code for reply in replies] == [403, 202, 202] and "you began" in replies[0].text


async def test_staff_cannot_speak_for_the_customer(runner_for):
    heard = []

    def instruction(ctx):
        heard.append(ctx.user_messages)
        return "Help."

    model = ScriptedModel([call("ask_user", question="Which order?"), "Noted.", "Thanks."])
    runner = runner_for(Agent("desk", instruction=instruction, tools=[ask_user]), model=model)
    [question] = (await runner.run("Help me", session="s", user="ann")).requests
    async with serving(runner) as send:
        for who in ("intern", "boss"):
            assert (await send(who, f"requests/{question.id}/answer", {"value": "A1"})).status_code == 403
        run = (await send("boss", "runs", {"input": "It is A1", "session": "s"})).json()
        await eventually(lambda: len(model.prompts) == 2)
        assert run["id"] != question.run_id and [r.id for r in await runner.inbox()] == [question.id]
        assert "boss" in model.prompts[1].messages[-1].text and heard[-1] == ("Help me",)
        latest = (await send("ann", "history?session=s")).json()["items"][0]
        assert (latest["events"][0]["text"], latest["events"][0]["by"]) == ("It is A1", "boss")
        assert (await send("boss", "runs", {"input": "x", "session": "s", "user": "bob"})).status_code == 409
        answered = await send("boss", "runs", {"input": "A2", "session": "s", "user": "ann"})
        assert answered.json()["id"] == question.run_id


@pytest.mark.parametrize("where", ["tool", "agent"])
async def test_a_doubt_goes_to_whoever_was_to_approve_the_call(runner_for, where):
    finance = Assign("clerk", deadline="1h", then=Assign("finance"))

    @tool(approval=finance if where == "tool" else False, timeout=0.01)
    async def pay() -> None:
        await asyncio.sleep(5)

    payer = Agent("payer", tools=[pay], approval=where == "agent" and finance)
    model = ScriptedModel([call("pay"), call("pay")])
    now = [0.0]
    runner = runner_for(payer, model=model, clock=lambda: now[0])
    [request] = (await runner.run("Pay")).requests
    now[0] += 3601
    [doubt] = (await runner.answer(request.id, True)).requests
    assert (doubt.kind, doubt.assignee) == ("unknown_outcome", "finance")


@pytest.mark.parametrize("change", ["arguments", "name", "gone"])
async def test_so_does_a_change_of_code(runner_for, change):
    def version(amount=1, name="pay"):
        pay = tool(lambda amount: "paid", name=name or "pay", approval=Assign("finance"))

        @node
        async def inner(ctx: Context) -> None:
            await ctx.call(pay, amount)

        @node
        async def flow(ctx: Context) -> None:
            if name:
                await (ctx.call(inner) if change == "gone" else ctx.call(pay, amount))
            await ctx.ask("Go on?", bool)

        return runner_for(flow)

    [request] = (await version().run()).requests
    [later] = (await version().answer(request.id, True)).requests
    changed = version(**{"arguments": {"amount": 2}, "name": {"name": "wire"}, "gone": {"name": ""}}[change])
    [diverged] = (await changed.answer(later.id, True)).requests
    assert (diverged.kind, diverged.assignee) == ("diverged", "finance")
    async with serving(changed) as send:
        assert (await send("intern", f"requests/{diverged.id}/answer", {"value": "fail"})).status_code == 403


CARD = "4111 1111 1111 1111"
SPECIALISTS = {"cards": Agent("cards", guardrails=[redact()])}


@node
async def by_name(ctx: Context, text: str) -> str:
    return await ctx.call(SPECIALISTS["cards"], text)


@pytest.mark.parametrize("inner", [by_name, SPECIALISTS["cards"]])
async def test_redact_anywhere_in_an_app_keeps_the_raw_text_out_of_the_store(runner_for, store, inner):
    flow = Workflow("w", edges=[("START", inner, tool(whose, approval=True))])
    runner = runner_for(flow, model=ScriptedModel(["OK"]))
    [request] = (await runner.run(f"My card is {CARD}")).requests
    assert (await runner.answer(request.id, False, reason=f"Not {CARD}")).reason.endswith("Not [card]")
    assert not any(CARD.encode() in Path(file).read_bytes() for file in glob.glob(f"{store}*"))
