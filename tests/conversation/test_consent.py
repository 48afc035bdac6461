import asyncio

import pytest

from callboard import SOP, Agent, CallboardError, Context, Rejected, Workflow, node, tool
from callboard.guardrails import block_pattern
from callboard.journal.budget import Usage
from callboard.models import Message, Reply
from callboard.people import ask_user
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import assert_paired, results_in, stored

A1, B2 = call("cancel", order_id="A1"), call("cancel", order_id="B2")


async def test_a_yes_makes_the_call_and_joins_the_conversation(shop):
    runner = shop.desk([A1, "Done."])
    asked = await runner.run("Cancel A1", session="s", user="ann")
    [request] = asked.requests
    assert (asked.status, asked.output, request.kind) == ("waiting", "Cancel order A1?", "confirmation")
    assert [effect.status for effect in asked.effects] == ["waiting"] and shop.cancelled == []
    done = await runner.run("没问题", session="s", user="ann")
    assert (done.run_id, done.output, shop.cancelled) == (asked.run_id, "Done.", ["A1"])
    assert [text for _, text in shop.seen] == ["Cancel A1", "Cancel order A1?", "没问题", "Cancelled A1."]


@pytest.mark.parametrize("reply", ["no", "yes, the other one", "yes?", "Yes, B2"])
async def test_anything_else_reaches_the_model_as_the_users_message(shop, reply):
    runner = shop.desk([[A1, B2], "As you wish."], shop.cancel(approval=True, rejected="Staff said no."))
    await runner.run("Cancel both", session="s")
    result = await runner.run(reply, session="s")
    assert (result.output, shop.cancelled, shop.seen[-1]) == ("As you wish.", [], ("user", reply))
    assert result.effects[0].status == "declined"
    assert_paired(shop.model.prompts[-1])


async def test_a_yes_typed_twice_answers_one_question(shop):
    def script(prompt):
        return [A1, B2] if len(prompt.messages) == 1 else "Anything else?"

    runner = shop.desk(script)
    assert len((await runner.run("Cancel both", session="s")).requests) == 1
    await asyncio.gather(runner.run("yes", session="s"), runner.run("yes", session="s"))
    [second] = await runner.inbox()
    assert (shop.cancelled, second.title) == (["A1"], "Cancel order B2?")
    await runner.run("yes", session="s", reply_to=second.id)
    assert shop.cancelled == ["A1", "B2"]
    with pytest.raises(CallboardError, match="not an open question"):
        await runner.run("yes", session="s", reply_to=second.id)


@pytest.mark.parametrize("asks", ["confirmation", "question"])
async def test_a_message_sent_before_the_question_neither_answers_nor_closes_it(shop, asks):
    early = []

    async def look() -> None:
        early.append(asyncio.create_task(runner.run("yes", session="s")))
        await asyncio.sleep(0.05)

    second = A1 if asks == "confirmation" else call("ask_user", question="Sure?")
    runner = shop.desk([call("look"), second, "Hello."], look, shop.cancel(), ask_user)
    asked = await runner.run("Cancel A1", session="s")
    assert (await early[0]).output == "Hello." and shop.cancelled == []
    assert [request.id for request in await runner.inbox()] == [asked.requests[0].id]


@pytest.mark.parametrize("root", ["agent", "node"])
async def test_a_yes_to_something_said_later_is_no_consent(shop, root):
    refund, cancel = tool(lambda: "paid", name="refund", approval=True), shop.cancel()

    @node
    async def flow(ctx: Context, text: str) -> str:
        await (ctx.call(refund) if text == "Refund" else ctx.call(cancel, "A1"))
        return "Refunded. Want a coupon?"

    script = [call("refund"), A1, "Refunded. Want a coupon?", "Here it is."]
    runner = (
        shop.desk(script, refund, cancel) if root == "agent" else shop.runner_for(flow, clock=lambda: 0.0)
    )
    [approval] = (await runner.run("Refund", session="s")).requests
    await runner.run("Cancel A1", session="s")
    await runner.answer(approval.id, True)
    result = await runner.run("yes", session="s")
    assert shop.cancelled == []
    if root == "agent":
        assert result.output == "Here it is." and "Want a coupon?" in str(shop.seen)
    else:
        assert result.output == "Cancel order A1?"
        assert (await runner.run("yes", session="s")).status == "done" and shop.cancelled == ["A1"]


async def test_only_the_sessions_own_user_consents(shop):
    runner = shop.desk([A1, "Done."])
    [request] = (await runner.run("Cancel A1", session="s", user="ann")).requests
    for attempt in (
        runner.answer(request.id, "yes", by="ann"),
        runner.answer(request.id, True),
        runner.run("yes", session="s", user="bob"),
        runner.run("yes", session="s"),
        runner.run("yes", user="bob", reply_to=request.id),
    ):
        with pytest.raises(CallboardError):
            await attempt
    forked = await runner.fork(request.run_id, request.path, answer="yes")
    assert (forked.output, shop.cancelled) == ("Cancel order A1?", [])


async def test_a_changed_text_is_asked_again_also_after_staff_have_approved(shop):
    runner = shop.desk([A1, "Done."], shop.cancel(approval=True))
    await runner.run("Cancel A1", session="s")
    shop.fee = 5
    assert (await runner.run("yes", session="s")).output == "Cancel order A1 for a fee of 5?"
    [approval] = (await runner.run("yes", session="s")).requests
    shop.fee = 50
    assert (await runner.answer(approval.id, True)).output == "Cancel order A1 for a fee of 50?"
    assert shop.cancelled == [] and (await runner.run("yes", session="s")).output == "Done."
    assert shop.cancelled == ["A1"]


async def test_an_approvers_edit_is_put_to_the_user(shop):
    runner = shop.desk([A1, "Done."], shop.cancel(approval=True))
    await runner.run("Cancel A1", session="s")
    [approval] = (await runner.run("yes", session="s")).requests
    assert (await runner.answer(approval.id, {"edit": {"order_id": "B2"}})).output == "Cancel order B2?"
    assert (await runner.run("yes", session="s")).output == "Done." and shop.cancelled == ["B2"]


async def test_a_rule_is_asked_again_after_the_yes(shop):
    runner = shop.desk([A1, lambda prompt: results_in(prompt)[0]], shop.cancel(allow=lambda: not shop.fee))
    await runner.run("Cancel A1", session="s")
    shop.fee = 1
    result = await runner.run("yes", session="s")
    assert "not permitted" in result.output and shop.cancelled == []


async def test_a_repeat_is_put_to_the_user_with_the_earlier_outcome(shop):
    runner = shop.desk([A1, "Done.", A1, "Done again."])
    for text in ("Cancel A1", "yes"):
        await runner.run(text, session="s")
    again = await runner.run("Cancel A1", session="s")
    assert again.output.startswith("This was already done") and "Cancelled A1." in again.output
    assert (await runner.run("yes", session="s")).output == "Done again." and shop.cancelled == ["A1", "A1"]


@pytest.mark.parametrize("mode", ["chat", "task", "single_turn"])
async def test_in_every_team_mode_and_across_a_restart(shop, mode):
    def script(prompt):
        if results := results_in(prompt):
            if "now has" in results[0]:
                return A1
            is_task = any(spec.name == "finish_task" for spec in prompt.tools)
            return call("finish_task", result=results[0]) if is_task else results[0]
        return A1 if any(spec.name == "cancel" for spec in prompt.tools) else call("orders", request="Go")

    def restarted():
        orders = Agent("orders", mode=mode, tools=[shop.cancel()])
        return shop.runner_for(Agent("desk", sub_agents=[orders]), model=ScriptedModel(script))

    assert (await restarted().run("Cancel A1", session="s")).output == "Cancel order A1?"
    assert (await restarted().run("Yes please", session="s")).output == "Cancelled A1."
    assert shop.cancelled == ["A1"]


@pytest.mark.parametrize("kind", ["workflow", "procedure", "node"])
async def test_a_call_by_code_repeats_its_question_until_a_yes_or_a_no(shop, kind):
    cancel = shop.cancel()

    @node(confirm="Cancel order {order_id}?")
    async def whole(order_id: str) -> None:
        shop.cancelled.append(order_id)

    states = {"A": {"next": {"do": cancel, "to": "END"}}, "END": {"final": True}}
    procedure = SOP("p", initial="A", message="order_id", states=states)
    runner = shop.runner_for(
        {"workflow": Workflow("w", edges=[("START", cancel)]), "procedure": procedure}.get(kind, whole)
    )
    for session, last, status in (("s", "不用了，谢谢", "failed"), ("t", "ok", "done")):
        first = await runner.run("A1", session=session)
        again = await runner.run("What does it cost?", session=session)
        assert again.output == first.output == "Cancel order A1?" and again.requests != first.requests
        assert (await runner.run(last, session=session)).status == status
    assert shop.cancelled == ["A1"]


async def test_branches_ask_one_question_at_a_time(shop):
    cancel = shop.cancel()

    @node
    async def each(ctx: Context) -> list[bool]:
        return [
            isinstance(r, Rejected) for r in await ctx.map(cancel, ["A1", "B2", "C3"], on_error="collect")
        ]

    runner, agreed = shop.runner_for(each), []
    result = await runner.run(session="s")
    for reply in ("yes", "no", "yes"):
        [request] = result.requests
        agreed += [request.payload["arguments"]["order_id"]] * (reply == "yes")
        result = await runner.run(reply, session="s")
    assert (sorted(result.output), shop.cancelled) == ([False, False, True], agreed)


@pytest.mark.parametrize("question", [lambda: 1 / 0, lambda: None])
async def test_a_question_that_cannot_be_worded_refuses_the_call(shop, question):
    runner = shop.desk([A1, lambda prompt: results_in(prompt)[0]], shop.cancel(confirm=question))
    assert "its question failed" in (await runner.run("Cancel A1")).output and shop.cancelled == []


@pytest.mark.parametrize("wrong", [True, "", "Cancel {order}?", "{"])
def test_a_faulty_question_is_refused_when_the_tool_is_made(shop, wrong):
    with pytest.raises(CallboardError, match="The confirmation of cancel"):
        shop.cancel(confirm=wrong)


async def test_a_no_holds_although_the_code_has_lost_its_question(shop):
    await shop.desk([A1]).run("Cancel A1", session="s")
    await shop.desk(["Fine."], shop.cancel(confirm=None)).run("no", session="s")
    assert shop.cancelled == []


async def test_the_question_is_output_to_the_guardrails(shop):
    runner = shop.desk([A1], guardrails=[block_pattern("A1", on="output")])
    result = await runner.run("Cancel it", session="s")
    assert (result.status, result.requests) == ("stopped", [])


async def test_an_answer_to_any_question_joins_the_history(shop):
    heard = tool(lambda ctx: list(ctx.user_messages), name="heard", repeatable=True)
    runner = shop.desk([call("ask_user", question="Which?"), call("heard"), "OK"], ask_user, heard)
    await runner.run("Help", session="s")
    await runner.run("A1", session="s")
    assert shop.seen[:3] == [("user", "Help"), ("assistant", "Which?"), ("user", "A1")]
    assert shop.seen[-1] == ("tool", '["Help","A1"]')


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_a_retry_meets_the_rules_and_the_question_as_they_are_now(runner_for, is_allowed):
    now, charged = {"fee": 5, "allowed": True}, []

    @tool(allow=lambda: now["allowed"], confirm=lambda: f"Pay a fee of {now['fee']}?")
    def charge():
        if now["fee"] == 5:
            raise ConnectionError("The bank is down.")
        charged.append(now["fee"])

    runner = runner_for(Workflow("flow", [("START", charge)]))
    await runner.run("go", session="s")
    failed = await runner.run("yes", session="s")
    now.update(fee=500, allowed=is_allowed)
    again = await runner.resume(failed.run_id, retry=True)
    assert (again.output, charged) == ("Pay a fee of 500?" if is_allowed else None, [])
    if is_allowed:
        assert ((await runner.run("yes", session="s")).status, charged) == ("done", [500])


async def test_no_confirmation_cuts_in_while_another_run_has_a_question_open(shop):
    news = Agent("news", mode="task", model=ScriptedModel(["Would you like our newsletter?", "Good."]))
    waive = tool(lambda: "Waived.", name="waive", approval=True)
    model = ScriptedModel([call("waive"), call("news", request="n"), call("cancel", order_id="A1"), "Later."])
    runner = shop.runner_for(Agent("desk", tools=[waive, shop.cancel()], sub_agents=[news]), model=model)
    [request] = (await runner.run("Waive the fee, and cancel", session="s")).requests
    await runner.run("Any offers?", session="s")
    assert (await runner.answer(request.id, True)).output == "Later."
    await runner.run("yes", session="s")
    assert shop.cancelled == []


async def test_a_yes_to_what_an_old_run_has_just_said_is_no_consent(shop):
    cancel, clock = shop.cancel(), FakeClock()

    @node
    async def desk(text: str, ctx: Context):
        if text == "later":
            await ctx.sleep(60)
        return await ctx.call(cancel, text) if text == "A1" else "Shall I send a voucher?"

    runner = shop.runner_for(desk, clock=clock)
    for text in ("later", *["hi"] * 11, "A1"):
        await runner.run(text, session="s")
    clock.advance(100)
    await runner.run_due()
    assert ((await runner.run("yes", session="s")).output, shop.cancelled) == ("Cancel order A1?", [])


async def test_a_confirmation_does_not_read_the_sessions_earlier_runs(shop, monkeypatch):
    runner = shop.desk(["Hi."] * 3 + [A1, "Done."])
    for _ in range(3):
        await runner.run("Hi", session="s")
    monkeypatch.setattr(stored(runner), "runs", None)
    for text in ("Cancel A1", "yes"):
        await runner.run(text, session="s")
    assert shop.cancelled == ["A1"]


async def test_a_case_that_has_moved_on_asks_its_new_question_at_once(shop):
    states = {"A": {"next": [{"do": shop.cancel(), "to": "Z"}]}, "Z": {"final": True}}
    events = {"fix": {"fields": {"order_id": str}, "to": "A"}}
    runner = shop.runner_for(SOP("p", initial="A", case={"order_id": str}, events=events, states=states))
    first = await runner.run({"order_id": "A1"}, session="s")
    assert (await runner.send(first.run_id, "fix", {"order_id": "A2"})).output == "Cancel order A2?"
    await runner.run("yes", session="s")
    assert shop.cancelled == ["A2"]


async def test_what_a_model_says_beside_its_call_reaches_the_user(shop):
    reply = Reply(Message("assistant", "The fee is 5.", calls=(call("cancel", order_id="A1"),)), Usage())
    result = await shop.desk([reply]).run("What is the fee?")
    assert (result.said, result.output) == (["The fee is 5."], "Cancel order A1?")


async def test_a_direct_call_inside_a_run_cannot_skip_the_question(shop):
    cancel = shop.cancel()
    result = await shop.runner_for(tool(lambda order_id: cancel(order_id), name="wrapper")).run("A1")
    assert "ctx.call(cancel" in result.reason and shop.cancelled == []
    assert cancel("A2") == "Cancelled A2."
