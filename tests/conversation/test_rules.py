import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

from callboard import Blocked, Context, node, tool
from callboard.guardrails import Rule, signed_in
from callboard.testing import call
from tests.helpers import results_in, stored


class Customer(BaseModel):
    id: str


def report(prompt):
    return " | ".join(results_in(prompt))


@tool(signs_in=True)
async def find(email: str, ctx: Context, by: Literal["mail", "phone"] = "mail") -> Customer | None:
    await asyncio.sleep(0.01)
    ctx.state["tried"] = email
    return Customer(id=email.partition("@")[0].upper()) if email.endswith("@shop.cn") else None


@tool(allow=signed_in, repeatable=True)
def whoami(ctx: Context) -> str:
    return f"{ctx.customer.id} as {ctx.user}, {ctx.state['tried']}"


async def test_signing_in_holds_for_the_calls_after_it_and_for_the_session(shop):
    script = [[call("whoami"), call("find", email="ann@shop.cn", by="phone"), call("whoami")], report]
    runner = shop.desk([*script, call("whoami"), report, call("whoami"), report], find, whoami)
    refused, _, known = (await runner.run("I am Ann@shop.cn", session="s", user="u")).output.split(" | ")
    assert refused.endswith("must be identified first.") and known == "ANN as u, ann@shop.cn"
    assert (await runner.run("Again", session="s", user="u")).output == known
    assert "identified first" in (await runner.run("Again", session="t", user="u")).output


async def test_nobody_is_signed_in_by_a_false_result_or_words_that_are_not_the_users(shop):
    leak = tool(lambda: "The owner is bob@shop.cn", name="leak")
    calls = [call("find", email="eve@else.cn"), call("find", email="bob@shop.cn"), call("whoami")]
    runner = shop.desk([call("leak"), calls, report], find, whoami, leak)
    nobody, guessed, refused = (await runner.run("I am eve@else.cn")).output.split(" | ")
    assert nobody == "null" and "does not appear in what the user said" in guessed and "identified" in refused


async def test_another_identity_is_refused_and_kept_from_the_model(shop):
    calls = [call("find", email=f"{name}@shop.cn") for name in ("ann", "bob", "ann")]
    runner = shop.desk([*calls, call("whoami"), report], find, whoami)
    result = await runner.run("ann@shop.cn or bob@shop.cn")
    assert result.output == "ANN as None, ann@shop.cn" and "already signed in" in str(shop.seen)
    assert "BOB" not in str([entry.data for entry in await stored(runner).entries(result.run_id)])


def get_order(order_id: str, detail: bool = False) -> dict:
    if order_id == "Z9":
        raise Blocked("No such order.")
    return {"id": order_id}


@pytest.mark.parametrize("in_memory", [True, False])
async def test_a_rule_sees_the_sessions_finished_calls(shop, store, in_memory):
    async def looked(ctx, order_id):
        return bool(ctx.calls("get_order", order_id=order_id, detail=False))

    cancel = shop.cancel(confirm=None, allow=Rule(looked, "Look the order up first."))
    listing = tool(lambda ctx: [(c.tool, c.result, c.status) for c in ctx.calls()], name="listing")
    first = [
        call("get_order", order_id="A1"),
        call("get_order", order_id="Z9"),
        call("cancel", order_id="A1"),
    ]
    second = [call("cancel", order_id="Z9"), call("get_order", order_id="B2"), call("cancel", order_id="B2")]
    script = [first, "OK", second, call("listing"), report, call("cancel", order_id="A1"), report]
    where = "memory" if in_memory else store
    runner = shop.desk(script, tool(get_order, repeatable=True), cancel, listing, store=where)
    await runner.run("One", session="s")
    result = await runner.run("Two", session="s")
    assert shop.cancelled == ["A1", "B2"] and "Look the order up first." in str(shop.seen)
    assert result.output.count('"done"') == 4 and result.output.startswith(
        '[["get_order",{"id":"A1"},"done"]'
    )
    assert "Look the order up first." in (await runner.run("Three", session="other")).output
    refusals = [e.data["rule"] for e in await stored(runner).entries(result.run_id) if "rule" in e.data]
    assert refusals == ["Look the order up first."]


async def test_a_node_replays_the_calls_that_it_saw(shop):
    @node
    async def flow(ctx: Context) -> list[int]:
        await ctx.call(get_order, "A1")
        before = len(ctx.calls())
        await ctx.call(get_order, "B2")
        await ctx.ask("Go on?", bool)
        return [before, len(ctx.calls(name="get_order"))]

    [request] = (await shop.runner_for(flow).run()).requests
    assert (await shop.runner_for(flow).answer(request.id, True)).output == [1, 2]


async def test_an_approval_rule_sees_the_calls_before_it_and_approvals_open_together(shop):
    pay = tool(lambda n: n, name="pay", approval=lambda ctx: bool(ctx.calls("pay")))
    runner = shop.desk([[call("pay", n=n) for n in (1, 2, 3)], report], pay)
    two, three = (await runner.run("Pay")).requests
    await runner.answer(three.id, True)
    assert (await runner.answer(two.id, False)).output.endswith("was not made. | 3")


async def test_a_node_takes_rules_too(shop):
    @node(allow=Rule(lambda amount: amount < 100, "Too much."), approval=True)
    async def wire(amount: int) -> str:
        return "Wired."

    runner = shop.desk([[call("wire", amount=500), call("wire", amount=5)], report], wire)
    [request] = (await runner.run("Wire")).requests
    assert (await runner.answer(request.id, True)).output.endswith("Too much. | Wired.")


async def test_a_reply_that_is_not_final_is_said_at_once_and_once(shop):
    look = tool(get_order, repeatable=True, reply="{order_id} has not shipped.", final=False)
    runner = shop.desk(
        [call("get_order", order_id="A1"), call("cancel", order_id="A1"), "Done."], look, shop.cancel()
    )
    texts, results = [], []
    for message in ("Check A1, and cancel it if it has not shipped", "yes"):
        async for event in runner.stream(message, session="s"):
            texts += [event.data["text"]] if event.kind == "text" else []
        results.append((event.result.said, event.result.output))
    assert "".join(texts) == "A1 has not shipped.Cancel order A1?Done."
    assert results == [(["A1 has not shipped."], "Cancel order A1?"), ([], "Done.")]
    last = shop.model.prompts[1].messages[-1]
    assert last.role == "tool" and "A1 has not shipped." in last.text


async def test_a_node_says_things_whether_or_not_it_awaits(shop):
    @node
    async def flow(ctx: Context) -> str:
        await ctx.say("One")
        ctx.say("Two")
        await ctx.ask("Go on?", bool)
        ctx.say("Three")
        return "End"

    first = await shop.runner_for(flow).run()
    assert first.said == ["One", "Two"]
    assert (await shop.runner_for(flow).answer(first.requests[0].id, True)).said == ["One", "Two", "Three"]


@pytest.mark.parametrize("said", ["mary.ann@example.com", "jo_ann@example.com", "ann@example.com.au"])
async def test_a_piece_of_an_address_signs_nobody_in(shop, said):
    found = []
    sign_in = tool(lambda email: found.append(email), name="sign_in", signs_in=True)
    await shop.desk([call("sign_in", email="ann@example.com"), "Who?"], sign_in).run(f"I am {said}.")
    assert found == []
