import asyncio
from pathlib import Path

import pytest
from pydantic import BaseModel

from callboard import Agent, Budget, CallboardError, Context, Runner, node, tool
from callboard.guardrails import Block, Blocked, Guardrail, Rewrite, block_pattern, max_size, policy, redact
from callboard.limits import Fallback, LastAnswer
from callboard.models import Message, Reply
from callboard.testing import ScriptedModel, call
from callboard.trace import trace
from tests.helpers import calls_then_reports, results_in, stored


def echoing(**options):
    return Agent("a", model=ScriptedModel(lambda prompt: f"Re: {prompt.messages[-1].text}"), **options)


async def streamed(runner, text, **options):
    events = [event async for event in runner.stream(text, **options)]
    return "".join(e.data["text"] for e in events if "text" in e.kind), events


@pytest.mark.parametrize(
    ("check", "status", "words"),
    [
        (lambda text: None, "done", "Re: hi"),
        (lambda text: Rewrite(text.upper()), "done", "Re: HI"),
        (lambda text, ctx: ctx.user == "u1", "done", "Re: hi"),
        (lambda text: False, "stopped", "blocked the input"),
        (lambda text: Block("太短"), "stopped", "太短"),
        (lambda text: 1 / 0, "stopped", "the check failed (ZeroDivisionError"),
        (lambda text: "fine", "stopped", "returned a str"),
    ],
)
async def test_an_input_is_allowed_rewritten_or_blocked_and_the_verdict_is_journaled(
    runner_for, check, status, words
):
    agent = echoing(guardrails=[check], on_stop=LastAnswer())
    runner = runner_for(agent)
    result = await runner.run("hi", user="u1")
    assert (result.status, words in (result.reason or result.output)) == (status, True)
    assert len(agent.model.prompts) == (status == "done")
    verdict = (await trace(stored(runner), await stored(runner).run(result.run_id)))[0]
    assert (verdict.data["output"]["verdict"] == "block") == (status == "stopped")


@pytest.mark.parametrize("allowed", [False, True])
async def test_a_parallel_check_holds_tools_and_text_until_its_verdict(runner_for, allowed):
    order, asked = [], asyncio.Event()

    async def slow(text):
        if text == "first":
            await asked.wait()  # it would wait for ever if the model did not run beside it
            await asyncio.sleep(0.1)
            order.append("verdict")
            return allowed

    def script(prompt):
        asked.set()
        calls = (call("write"),) if prompt.messages[-1].text == "first" else ()
        return Reply(Message("assistant", "Sure. ", calls))

    write = tool(lambda: order.append("tool"), name="write")
    agent = Agent(
        "a", model=ScriptedModel(script), tools=[write], guardrails=[Guardrail(slow, parallel=True)]
    )
    async for event in runner_for(agent).stream("first", session="s"):
        order += ["text"] * (event.kind == "text")
    assert order == (["verdict", "text", "tool", "text"] if allowed else ["verdict"])
    await runner_for(agent).run("second", session="s")
    assert ("first" in str(agent.model.prompts[-1])) == allowed


async def test_a_blocked_message_is_forgotten_even_when_a_fallback_answers_it(runner_for):
    check = Guardrail(lambda text: text != "bad", parallel=True)
    agent = echoing(guardrails=[check], on_stop=Fallback(lambda: "No."))
    assert [(await runner_for(agent).run(text, session="s")).output for text in ("bad", "ok")] == [
        "No.",
        "Re: ok",
    ]
    assert len(agent.model.prompts[-1].messages) == 1


async def test_a_parallel_check_holds_the_steps_of_any_node(runner_for):
    ran = []

    async def slow(value):
        await asyncio.sleep(0.05)
        return False

    @node
    async def flow(ctx):
        await ctx.parallel(ctx.call(ran.append, 1), ctx.ask("Well?"))

    runner = runner_for(flow, guardrails=[Guardrail(slow, parallel=True)])
    assert ((await runner.run()).status, ran, await runner.inbox()) == ("stopped", [], [])


async def test_a_blocked_output_is_never_released_or_remembered(runner_for):
    child = Agent("child", model=ScriptedModel(["the 密码 is 7"]), mode="single_turn")
    model = ScriptedModel([call("child", request="x"), "Well, the 密码 is 7", "ok"])
    runner = runner_for(
        Agent("a", model=model, sub_agents=[child], guardrails=[block_pattern("密码", on="output")])
    )
    _, events = await streamed(runner, "Tell me", session="s")
    assert (events[-1].result.status, events[-1].result.output) == ("stopped", None)
    assert "密码" not in str(events)
    assert (await streamed(runner, "Never mind", session="s"))[0] == "ok"
    assert "Well" not in str(model.prompts[-1])


async def test_a_rewritten_output_is_what_the_user_and_the_history_get(runner_for):
    agent = echoing(guardrails=[redact(on="output")])
    text, events = await streamed(runner_for(agent), "a@example.com", session="s")
    assert text == events[-1].result.output == "Re: [email]"
    await runner_for(agent).run("next", session="s")
    assert [message.text for message in agent.model.prompts[-1].messages[1:]] == ["Re: [email]", "next"]


async def test_a_specialists_question_and_the_users_reply_pass_the_guardrails(runner_for):
    def build():
        task = Agent("task", model=ScriptedModel(["Is it a@example.com?"]), mode="task")
        guardrails = [redact(on="output"), max_size(9)]
        return runner_for(
            Agent(
                "a",
                model=ScriptedModel([call("task", request="x")]),
                sub_agents=[task],
                guardrails=guardrails,
            )
        )

    text, events = await streamed(build(), "Hi", session="s")
    assert text == events[-1].result.output == "Is it [email]?"
    assert "the limit is 9" in (await build().run("A reply that is too long", session="s")).reason


class Contact(BaseModel):
    note: str


async def test_typed_values_and_plain_functions_are_guarded_too(runner_for):
    def file(contact: Contact) -> Contact:
        return Contact(note=f"{contact.note}, b@example.com")

    runner = runner_for(file, guardrails=[redact(on=["input", "output"])])
    assert (await runner.run(Contact(note="13812345678"))).output == Contact(note="[phone], [email]")


async def test_a_blocked_input_can_get_a_fixed_reply(runner_for):
    agent = echoing(guardrails=[max_size(3)], on_stop=Fallback(lambda: "Please be brief."))
    text, events = await streamed(runner_for(agent), "Far too long")
    assert (text, events[-1].result.output, agent.model.prompts) == ("Please be brief.",) * 2 + ([],)


async def test_tool_calls_anywhere_below_are_blocked_or_rewritten_before_any_approval(runner_for):
    paid = []

    def cap(call):
        amount = call["arguments"]["amount"]
        return (
            Block("negative")
            if amount < 0
            else Rewrite({"tool": "pay", "arguments": {"amount": min(amount, 50)}})
        )

    @tool(approval=lambda amount: amount < 0 or amount > 20)
    def pay(amount: int):
        paid.append(amount)

    child = Agent(
        "child",
        model=ScriptedModel(calls_then_reports(call("pay", amount=-1), call("pay", amount=900))),
        mode="single_turn",
        tools=[pay],
    )
    desk = Agent(
        "desk",
        model=ScriptedModel(calls_then_reports(call("child", request="x"))),
        sub_agents=[child],
        guardrails=[Guardrail(cap, on="tool")],
    )
    (request,) = (await runner_for(desk).run("go")).requests
    assert request.payload["arguments"] == {"amount": 50}
    assert "blocked the tool call: negative" in (await runner_for(desk).answer(request.id, True)).output
    assert paid == [50]


async def test_a_permission_is_enforced_for_models_and_for_code(runner_for):
    @tool(allow=lambda ctx, account: account == ctx.user)
    def balance(account: str) -> int:
        return 5

    @node
    async def flow(ctx):
        try:
            return await ctx.call(balance, "u2")
        except Blocked:
            return "refused"

    model = ScriptedModel([[call("balance", account="u1"), call("balance", account="u2")], "ok"])
    await runner_for(Agent("a", model=model, tools=[balance])).run("go", user="u1")
    assert results_in(model.prompts[1]) == [
        "5",
        "Error: This call to balance is not permitted, so it was not made.",
    ]
    assert (await runner_for(flow).run(user="u1")).output == "refused"


async def test_a_permission_is_asked_again_after_an_approval(runner_for):
    rights, paid = {"pay": True}, []

    @tool(approval=True, allow=lambda ctx: ctx.deps["pay"])
    def pay(ctx: Context):
        paid.append(1)

    runner = runner_for(pay, deps=rights)
    waiting = await runner.run()
    rights["pay"] = False
    assert "not permitted" in (await runner.answer(waiting.requests[0].id, True)).reason and paid == []


@pytest.mark.parametrize(
    ("judgements", "status"),
    [
        ([{"reason": "", "allowed": True}, "Hello"], "done"),
        ([{"reason": "Medical", "allowed": False}], "stopped"),
        (["?"] * 3, "stopped"),
        ([], "stopped"),
    ],
)
async def test_a_policy_is_judged_by_the_agents_model_within_the_budget(runner_for, judgements, status):
    agent = Agent("a", model=ScriptedModel(judgements), guardrails=[policy("No medical advice.")])
    result = await runner_for(agent, budget=Budget(model_calls=9)).run("Hi")
    assert (result.status, result.usage.model_calls) == (status, max(1, len(judgements)))
    assert "No medical advice." in agent.model.prompts[0].system


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("邮箱li.si+1@mail.example.cn谢谢", "邮箱[email]谢谢"),
        ("手机13812345678，或+86 138-1234-5678", "手机[phone]，或[phone]"),
        ("１３８１２３４５６７８。", "[phone]。"),
        ("座机010-12345678 or (415) 555-0132, tel13812345678.", "座机[phone] or [phone], tel[phone]."),
        ("+44 20 7946 0958", "[phone]"),
        ("卡号4111 1111 1111 1111和4111111111111111", "卡号[card]和[card]"),
        ("身份证11010519491231002X。", "身份证[china_id]。"),
        ("ORD-20260901-001 SF1234567890 YT13812345678 2026-09-01 ¥1299.00 1234567890123", None),
    ],
)
def test_redaction_finds_personal_data_and_leaves_order_numbers(text, redacted):
    assert Runner(lambda given: given, store="memory", guardrails=[redact()]).run_sync(text).output == (
        redacted or text
    )


async def test_redacted_input_never_reaches_the_store_by_any_door(runner_for, store):
    def script(prompt):
        return (
            "And?"
            if len(prompt.messages) < 5
            else call("finish_task", result=str([m.text for m in prompt.messages]))
        )

    task = Agent("task", model=ScriptedModel(script), mode="task", reply="{result}")
    desk = Agent(
        "desk",
        model=ScriptedModel([call("task", request="x")]),
        sub_agents=[task],
        guardrails=[redact()],
    )
    runner = runner_for(desk)
    await runner.run("I am 13800000001", session="s")
    waiting = await runner.run("or 13800000002", session="s")
    await runner.instruct(waiting.run_id, "try 13800000003")
    result = await runner.answer(waiting.requests[0].id, "or 13800000004")
    assert result.output.count("[phone]") == 3
    assert not any(b"1380000000" in file.read_bytes() for file in Path(store).parent.iterdir())
    assert (await trace(stored(runner), await stored(runner).run(result.run_id)))[
        0
    ].name == "redact:before storing"


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Guardrail(bool, on="reply"), 'must be on "input"'),
        (lambda: Guardrail(Agent("a"), before_storing=True), "must be a function"),
        (lambda: Agent("a", guardrails=redact()), "must be a list"),
        (lambda: redact("name"), "Choose from email"),
        (lambda: block_pattern("("), "not a valid regular expression"),
    ],
)
def test_a_faulty_guardrail_is_refused_when_built(build, words):
    with pytest.raises(CallboardError, match=words):
        build()


@pytest.mark.parametrize(
    ("make", "given", "complaint"),
    [
        (block_pattern, ["退款", "refund"], "one regular expression"),
        (block_pattern, "", "one regular expression"),
        (policy, None, "rules as text"),
        (redact, ["email"], "each as its own argument"),
    ],
)
def test_a_ready_guardrail_that_could_not_work_is_refused_at_once(make, given, complaint):
    with pytest.raises(CallboardError, match=complaint):
        make(given)
