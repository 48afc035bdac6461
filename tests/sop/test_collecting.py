"""A procedure that talks: what its agent is shown, and what code accepts from it."""

import pytest
from pydantic import BaseModel

from callboard import SOP, Agent, CallboardError, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import assert_paired


def finish(**fields):
    return call("finish_task", **fields)


@pytest.fixture
def done():
    return []


@pytest.fixture
def refund(done):
    def look_up(order_id: str) -> dict:
        done.append(f"checked {order_id}")
        return {"found": order_id != "A9"}

    def pay(order_id: str, method: str) -> None:
        done.append(f"refunded {order_id} by {method}")

    faq = tool(lambda: "Five days.", name="faq", repeatable=True)
    how = {"fields": ["method", "on"], "tools": [faq], "corrected": {"order_id": "CHECK"}, "gave_up": "OFF"}
    states = {
        "WHICH": {"collect": {"fields": ["order_id"]}, "next": "CHECK"},
        "CHECK": {"next": {"do": look_up, "to": "CHECKED"}},
        "CHECKED": {"next": [{"when": "found", "to": "HOW"}, "WHICH"]},
        "HOW": {"collect": how, "next": {"do": pay, "to": "DONE"}, "after": {"1d": "OFF"}},
        "DONE": {"final": True},
        "OFF": {"final": True},
    }
    case = {"text": "str = ''", "order_id": str, "method": ["card", "credit"], "on": "date = '2030-01-01'"}
    return SOP("refund", description="Refunds", initial="WHICH", message="text", case=case, states=states)


async def talk(runner_for, root, script, *messages):
    """Each message comes to a new process."""
    model = ScriptedModel(script)
    results = [await runner_for(root, model=model).run(text, session="s") for text in messages]
    for prompt in model.prompts:
        assert_paired(prompt)
    return results, model


async def test_a_correction_goes_back_to_where_it_was_verified(runner_for, refund, done):
    script = [
        *(finish(order_id="A1"), "Card or credit?"),
        *(call("faq"), "Five days. Card or credit?"),
        *(finish(order_id="A2"), finish(order_id="A1"), "Card or credit?"),  # it repeats itself, to no effect
        finish(method="Card", on="2031/1/2"),
    ]
    said = "Refund A1", "How long does it take?", "It is A2, not A1", "card"
    results, model = await talk(runner_for, refund, script, *said)
    assert done == ["checked A1", "checked A2", "refunded A2 by card"]
    assert [result.output for result in results[:2]] == ["Card or credit?", "Five days. Card or credit?"]
    assert [m.text for m in model.prompts[5].messages if m.role == "user"] == list(said[:3])
    assert "You need from the customer: method (card or credit)." in model.prompts[1].system
    trail = await runner_for(refund).audit(results[0].run_id)
    assert [row.fields for row in trail if row.rule == "corrected order_id"] == [{"order_id": "A2"}]
    assert results[-1].output["on"] == "2031-01-02"


async def test_code_refuses_what_was_invented_or_does_not_fit(runner_for, refund, done):
    script = [
        finish(order_id="A7"),
        "Which order?",
        finish(order_id="A1"),
        finish(method="cash"),
        "Card or credit?",
    ]
    results, model = await talk(runner_for, refund, script, "A refund, please", "A1, in cash")
    assert "'A7' does not appear" in model.prompts[1].messages[-1].text
    assert "'cash' is not one of" in model.prompts[-1].messages[-1].text
    assert (results[-1].state, done) == ("HOW", ["checked A1"])


async def test_a_correction_that_is_refused_holds_the_case(runner_for, refund, done):
    script = [
        finish(order_id="A1"),
        "How?",
        finish(order_id="B22", method="card"),
        "Which order?",
        finish(order_id="B2"),
    ]
    await talk(runner_for, refund, script, "Refund A1", "card, but for my other order", "B2")
    assert done == ["checked A1", "checked B2", "refunded B2 by card"]


async def test_a_value_that_failed_its_check_is_asked_again_whatever_the_model_does(runner_for, refund, done):
    script = [*[finish(order_id="A9")] * 3, "Is there another number?", finish(order_id="A1"), "How?"]
    results, _ = await talk(runner_for, refund, script, "Refund A9", "Oh, A1")
    assert ([r.output for r in results], done) == (
        ["Is there another number?", "How?"],
        ["checked A9", "checked A1"],
    )


@pytest.mark.parametrize("first", ["Refund A1", "Refund"])
async def test_a_customer_who_gives_up_is_back_at_the_desk(runner_for, refund, done, first):
    script = [call("refund", text="x"), *[finish(order_id="A1")] * ("A1" in first), "Well?"]
    script += [call("transfer_to_agent"), "At nine."]
    desk = Agent("desk", sub_agents=[refund])
    results, model = await talk(runner_for, desk, script, first, "Forget it. When do you open?")
    assert model.prompts[1].messages[0].text == first
    assert (results[1].status, results[1].output) == ("done", "At nine.")
    assert model.prompts[-1].messages[-1].text == "Forget it. When do you open?"
    assert not any("refunded" in line for line in done)


async def test_a_task_agent_that_is_an_action_can_give_up(runner_for):
    class Order(BaseModel):
        order_id: str

    ask = Agent("ask", mode="task", output_schema=Order)
    states = {"A": {"next": {"do": ask, "to": "END"}}, "END": {"final": True}}
    desk = Agent("desk", sub_agents=[SOP("refund", initial="A", states=states)])
    script = [call("refund"), "Which order?", call("transfer_to_agent"), "At nine."]
    results, model = await talk(runner_for, desk, script, "Refund", "When do you open?")
    assert (results[1].output, model.prompts[-1].messages[-1].text) == ("At nine.", "When do you open?")


async def test_a_timer_ends_a_conversation_that_has_gone_quiet(runner_for, refund, clock):
    runner = runner_for(refund, model=ScriptedModel([finish(order_id="A1"), "How?"]), clock=clock)
    await runner.run("Refund A1")
    clock.advance(days=1)
    assert ([result.state for result in await runner.run_due()], await runner.inbox()) == (["OFF"], [])


def test_the_checker_knows_collect():
    def build(**state):
        first = {"collect": {"fields": "a"}, "next": {"do": tool(lambda: None, name="look_up"), "to": "B"}}
        return SOP(
            "s", initial="A", case={"a": str, "b": str}, states={"A": first, "B": state, "C": {"final": True}}
        )

    assert "cannot change their a" in build(collect={"fields": "b"}, next="C")._warnings[0]
    with pytest.raises(CallboardError, match="left by `next`"):
        build(collect={"fields": "b", "gave_up": "C"})
    with pytest.raises(CallboardError, match="Nothing sets the field z"):
        build(collect={"fields": "z"}, next="C")


@pytest.mark.parametrize(
    ("said", "last", "order"), [("不是A1，是Ａ２", "A2", "A2"), ("B2 came fine", "A1", "A1")]
)
async def test_code_notices_a_correction_that_the_model_overlooked(
    runner_for, refund, done, said, last, order
):
    script = [
        finish(order_id="A1"),
        "How?",
        "Noted. How?",
        finish(method="card"),
        "Which?",
        finish(order_id=last),
    ]
    results, _ = await talk(runner_for, refund, script, "Refund A1", said, "card", last)
    assert (results[2].output, done[-1]) == ("Which?", f"refunded {order} by card")


async def test_a_choice_that_the_customer_was_never_asked_for_is_refused(runner_for, refund, done):
    script = [finish(order_id="A1"), finish(method="card"), "How?", finish(order_id="A2", method="card")]
    script += ["How?", finish(method="credit")]
    await talk(runner_for, refund, script, "Refund A1", "It is A2", "存到余额")
    assert done == ["checked A1", "checked A2", "refunded A2 by credit"]


def two_steps(done, how, kind=str, only_reads=False):
    def look_up(order_id) -> None:
        done.append(f"checked {order_id}")

    def pay(order_id) -> None:
        done.append(f"refunded {order_id}")

    states = {
        "WHICH": {"collect": {"fields": ["order_id"]}, "next": "CHECK"},
        "CHECK": {"next": {"do": tool(look_up, repeatable=only_reads), "to": "HOW"}},
        "HOW": {"collect": how, "next": {"do": pay, "to": "DONE"}},
        "DONE": {"final": True},
    }
    case = {"text": "str = ''", "order_id": kind, "method": ["card", "credit"]}
    return SOP("refund", initial="WHICH", message="text", case=case, states=states)


HOW = {"fields": ["method"], "corrected": {"order_id": "CHECK"}}


@pytest.mark.parametrize("more", [{}, {"corrected": {"order_id": "CHECK"}}])
async def test_a_field_that_is_listed_again_is_verified_again_when_it_changes(runner_for, done, more):
    sop = two_steps(done, {"fields": ["order_id", "method"]} | more)
    script = [
        finish(order_id="A1"),
        "How?",
        finish(order_id="A2"),
        "How?",
        finish(order_id="A3", method="card"),
    ]
    await talk(runner_for, sop, script, "Refund A1", "No, A2", "Sorry, A3, by card")
    assert done == ["checked A1", "checked A2", "checked A3", "refunded A3"]


async def test_an_overlooked_correction_of_the_states_own_field_holds_the_case(runner_for):
    states = {"ASK": {"collect": {"fields": ["order_id", "method"]}, "next": "DONE"}, "DONE": {"final": True}}
    sop = SOP("refund", initial="ASK", message="text", states=states)
    script = [finish(order_id="A1"), "How?", finish(method="card"), finish(order_id="A2")]
    results, _ = await talk(runner_for, sop, script, "Refund A1", "A2, not A1. By card")
    assert results[-1].output["order_id"] == "A2"


async def test_a_long_whole_number_is_an_identifier(runner_for, done):
    script = [
        *("Which?", finish(order_id=12345), "Which?", finish(order_id=48213), "How?"),
        *(finish(method="card"), finish(order_id=48214)),
    ]
    said = "A refund", "No idea", "48,213", "Sorry, 48214, by card"
    await talk(runner_for, two_steps(done, HOW, int), script, *said)
    assert done == ["checked 48213", "checked 48214", "refunded 48214"]


async def test_a_correction_in_other_words_waits_until_the_customer_has_been_asked(runner_for, done):
    script = [finish(order_id="kettle"), "How?", finish(order_id="sofa"), "The sofa?"]
    sop = two_steps(done, HOW)
    await talk(runner_for, sop, script, "Refund the kettle", "The couch, I mean")
    assert done == ["checked kettle"]
    await talk(runner_for, sop, [finish(order_id="sofa"), "How?"], "Yes")
    assert done == ["checked kettle", "checked sofa"]


@pytest.mark.parametrize("noticed", [True, False])
async def test_without_corrected_a_change_goes_back_to_where_it_was_asked(runner_for, done, noticed):
    script = [finish(order_id="A1"), "How?", *[finish(method="card")] * (not noticed)]
    script += [finish(order_id="A2"), *["How?", finish(method="card")] * noticed]
    said = "Refund A1", "It is A2, not A1. By card", *["card"] * noticed
    await talk(runner_for, two_steps(done, {"fields": ["method"]}, only_reads=True), script, *said)
    assert done == ["checked A1", "checked A2", "refunded A2"]


@pytest.mark.parametrize(
    ("said", "heard", "told"),
    [
        ("It is A2, not A1. By card", {"order_id": "A2"}, "it stays as it was (order_id: A1)"),
        ("不是A1，是A2，card", {}, "仍为原来的内容（order_id: A1）"),
    ],
)
async def test_code_tells_the_customer_that_a_change_comes_too_late(runner_for, done, said, heard, told):
    sop, script = two_steps(done, {"fields": ["method"]}), [finish(order_id="A1"), "How?"]
    script += [finish(method="card", **heard), finish(order_id="A2")]
    results, _ = await talk(runner_for, sop, script, "Refund A1", said, "No, A2")
    assert ([told in result.output for result in results[1:]], done) == ([True, True], ["checked A1"])
    await talk(runner_for, sop, [finish(order_id="A1", method="card")], "Go on, then")
    assert done == ["checked A1", "refunded A1"]


async def test_a_change_of_what_the_desk_passed_on_is_not_ignored(runner_for):
    states = {"HOW": {"collect": {"fields": ["method"]}, "next": "DONE"}, "DONE": {"final": True}}
    sop = SOP("refund", initial="HOW", case={"order_id": str, "method": str}, states=states)
    script = [call("refund", order_id="A1"), "How?", finish(method="card")]
    said = "B7 came fine. Refund A1", "By card, and it is A2"
    results, _ = await talk(runner_for, Agent("desk", sub_agents=[sop]), script, *said)
    assert (results[1].status, "(order_id: A1)" in results[1].output) == ("waiting", True)
