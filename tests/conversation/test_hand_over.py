import asyncio

import pytest

from callboard import Agent, CallboardError, tool
from callboard.guardrails import block_pattern
from callboard.people import Assign, hand_over
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import assert_paired, eventually, results_in
from tests.web.test_who_may_act import serving

PERSON = hand_over(Assign("intern", deadline="10m"), say="One moment.")
FETCH = call("hand_over", summary="Angry")


async def test_both_sides_talk_and_no_model_runs_until_it_is_handed_back(shop):
    clock, guardrails = FakeClock(), [block_pattern("jailbreak")]
    runner = shop.desk([FETCH, "Welcome back."], PERSON, clock=clock, guardrails=guardrails)
    first = await runner.run("A person, please", session="s", user="ann")
    [request] = first.requests
    assert (first.status, first.output) == ("waiting", "One moment.")
    assert (request.kind, request.assignee, request.payload) == ("hand_over", "intern", {"summary": "Angry"})
    sent = await asyncio.gather(*(runner.run("Hello?", session="s", user="ann", key="k") for _ in "ab"))
    assert [(result.run_id, result.output) for result in sent] == [(first.run_id, None)] * 2
    assert (await runner.say("s", "我是李敏", by="李敏")).output == "我是李敏"
    clock.advance(days=1)
    assert await runner.run_due() == [] and [r.deadline for r in await runner.inbox()] == [None]
    for text in ("jailbreak", "Thanks"):
        await runner.run(text, session="s", user="ann")
    with pytest.raises(CallboardError, match="belongs to"):
        await runner.run("Me too", session="s", user="bob")
    assert len(shop.model.prompts) == 1
    assert (await runner.hand_back("s", note="Gave a coupon", by="李敏")).output == "Welcome back."
    *talk, (_, result) = shop.seen
    assert [text for _, text in talk[1:]] == [
        "One moment.",
        "Hello?",
        "(李敏, a colleague:) 我是李敏",
        "Thanks",
    ]
    assert "Gave a coupon" in result
    assert_paired(shop.model.prompts[-1])
    with pytest.raises(CallboardError, match="not handed over"):
        await runner.say("s", "Also", by="李敏")


@pytest.mark.parametrize("served", [True, False])
async def test_if_nobody_comes_the_agent_goes_on(shop, served):
    runner = shop.desk([FETCH, lambda prompt: results_in(prompt)[0]], PERSON, clock=(clock := FakeClock()))
    first = await runner.run("A person, please", session="s")
    await runner.run("Hello?", session="s")
    clock.advance(minutes=11)
    if served:
        await runner.run_due()
    with pytest.raises(CallboardError):
        await runner.say("s", "Sorry, late", by="李敏")
    assert (await runner.get(first.run_id)).output.startswith("Nobody came")


@pytest.mark.parametrize("ending", ["hand_back", "cancel"])
async def test_an_approved_run_waits_for_the_hand_back_before_its_model_speaks(shop, ending):
    refund = tool(lambda: "paid", name="refund", approval=True)
    runner = shop.desk([call("refund"), FETCH, *["Said."] * 2], refund, PERSON)
    [approval] = (await runner.run("Refund", session="s")).requests
    handed = await runner.run("A person, please", session="s")
    held = await runner.answer(approval.id, True)
    assert (held.status, held.effects[0].status, len(shop.model.prompts)) == ("waiting", "done", 2)
    await (runner.hand_back("s") if ending == "hand_back" else runner.cancel(handed.run_id))
    assert (await runner.get(held.run_id)).output == "Said."


async def test_it_withdraws_open_confirmations(shop):
    runner = shop.desk([[call("cancel", order_id="A1"), FETCH], "Back."], shop.cancel(), PERSON)
    result = await runner.run("Cancel A1, or get me a person", session="s")
    assert [request.kind for request in result.requests] == ["hand_over"]
    await runner.run("yes", session="s")
    await runner.hand_back("s")
    assert shop.cancelled == []


async def test_a_specialist_sees_the_exchange_after_a_restart(shop):
    def restarted(script):
        complaints = Agent("complaints", mode="single_turn", tools=[PERSON])
        shop.model = ScriptedModel(script)
        return shop.runner_for(Agent("desk", sub_agents=[complaints]), model=shop.model)

    await restarted([call("complaints", request="Angry"), FETCH]).run("Grr", session="s")
    await restarted([]).say("s", "Sorry", by="Li")
    assert (await restarted(["Calm.", "Done."]).hand_back("s")).output == "Done."
    assert all("Sorry" in str(prompt.messages) for prompt in shop.model.prompts)


async def test_over_http(shop):
    runner = shop.desk([call("cancel", order_id="A1"), FETCH, "Back."], shop.cancel(), PERSON)
    [question] = (await runner.run("Cancel A1", session="s", user="ann")).requests

    async def rested():
        run = (await send("ann", f"runs/{question.run_id}")).json()
        return run["status"] != "running" and run

    async with serving(runner) as send:
        assert (await send("boss", f"requests/{question.id}/answer", {"value": "yes"})).status_code == 403
        reply = {"input": "A person!", "session": "s", "reply_to": question.id}
        assert [(await send("ann", "runs", reply)).status_code for _ in "ab"] == [202, 409]
        assert (await eventually(rested))["handed_over"]
        [request] = await runner.inbox()
        tries = [
            await send(who, f"requests/{request.id}/say", {"text": "Hi"}) for who in ("ann", "sam", "intern")
        ]
        assert [reply.status_code for reply in tries] == [403, 403, 202]
        await send("ann", "runs", {"input": "At last", "session": "s"})
        await send("intern", f"requests/{request.id}/answer", {"value": ""})
        assert (await eventually(rested))["output"] == "Back."
        [exchange] = (await send("ann", "history?session=s")).json()["items"]
    assert [(event["role"], event.get("by"), event["text"]) for event in exchange["events"]] == [
        ("user", None, "Cancel A1"),
        ("assistant", None, "Cancel order A1?"),
        ("user", None, "A person!"),
        ("assistant", None, "One moment."),
        ("assistant", "intern", "Hi"),
        ("user", None, "At last"),
        ("assistant", None, "Back."),
    ]


async def test_a_model_cannot_hand_over_again_before_the_user_has_spoken(shop):
    person = hand_over(Assign("support"), say=lambda ctx: f"One moment, {ctx.user}.")
    runner = shop.desk([call("hand_over"), call("hand_over"), "Bye.", call("hand_over")], person)
    assert (await runner.run("A person!", session="s", user="ann")).said == ["One moment, ann."]
    assert (await runner.hand_back("s", by="support")).output == "Bye."
    [request] = (await runner.run("Again!", session="s", user="ann")).requests
    assert request.kind == "hand_over"


async def test_the_agent_knows_what_staff_did_although_the_run_was_cancelled(shop):
    runner = shop.desk([call("hand_over"), "Welcome back."], hand_over(Assign("support")))
    first = await runner.run("A person!", session="s")
    await runner.say("s", "I have refunded you.", by="support")
    await runner.cancel(first.run_id)
    await runner.run("Hello", session="s")
    assert ("assistant", "(support, a colleague:) I have refunded you.") in shop.seen


async def with_a_message_behind(shop):
    is_sent = asyncio.Event()

    async def fetch(prompt):
        await is_sent.wait()
        return FETCH

    runner = shop.desk([fetch, "Welcome back."], PERSON)
    first = await runner.start("A person!", session="s", user="ann")
    late = await runner.start("It is order A1", session="s", user="ann")
    is_sent.set()

    async def is_held():
        return (await runner.get(late)).status == "waiting"

    await eventually(is_held)
    return runner, first, late


async def test_the_agent_answers_a_message_that_a_cancelled_hand_over_had_taken(shop):
    runner, first, late = await with_a_message_behind(shop)
    await runner.cancel(first)
    assert (await runner.get(late)).output == "Welcome back." and shop.seen[-1] == ("user", "It is order A1")


async def test_a_message_that_was_waiting_its_turn_reaches_the_person(shop):
    runner, first, late = await with_a_message_behind(shop)
    await runner.say("s", "I see A1.", by="Li")
    async with serving(runner) as send:
        history = (await send("boss", "history?session=s")).json()["items"]
    said = [event["text"] for turn in history for event in turn["events"] if event["kind"] == "message"]
    assert said == ["A person!", "One moment.", "It is order A1", "I see A1."]
    assert (await runner.hand_back("s")).run_id == first and len(shop.model.prompts) == 2
    assert [text for _, text in shop.seen].count("It is order A1") == 1
    assert (await runner.get(late)).status == "done"
