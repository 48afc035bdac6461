import pytest

from callboard import Agent, Blocked, CallboardError, tool
from callboard.evaluation import evaluate
from callboard.people import Assign, ask_user, hand_over
from callboard.testing import ScriptedModel, call


@tool(confirm="Cancel {order}?")
def cancel(order: str, reason: str = "unwanted") -> str:
    if order == "GONE":
        raise Blocked("It has shipped.")
    return "Cancelled."


def reply(prompt):
    last = prompt.messages[-1]
    if last.role == "user" and last.text.startswith("Cancel "):
        return call("cancel", order=last.text.split()[1])
    return "Which order?" if last.text == "Help" else "Anything else?"


DESK = Agent("desk", model=ScriptedModel(reply), tools=[cancel])
A1 = [{"tool": "cancel", "arguments": {"order": "A1", "reason": "unwanted"}}]


async def failures(*cases):
    return [attempt.error or attempt.failures for attempt in (await evaluate(DESK, cases)).attempts]


async def test_calls_are_checked_with_their_arguments_and_only_if_they_were_made():
    missing = 'did not call cancel with {"order": "A1", "reason": "unwanted"}'
    found = await failures(
        {"turns": ["Cancel A1", "yes"], "calls": A1},
        {"input": "Cancel A1", "answers": [True], "calls": A1},
        {"turns": ["Cancel GONE", "yes"], "not_tools": "cancel"},
        {"turns": ["Cancel A1", "no"], "calls": A1},
        {"turns": ["Cancel A1", "yes"], "calls": A1 * 2},
        {"turns": ["Cancel A2", "yes"], "calls": A1},
    )
    assert found[:3] == [[], [], []]
    assert [text.replace(" ", "").split(",but")[0] for [text] in found[3:]] == [missing.replace(" ", "")] * 3
    assert "but with" in found[5][0] and "A2" in found[5][0]


async def test_a_model_plays_the_customer_until_it_is_done():
    actor = ScriptedModel(["Help", "Cancel A1", "Yes [DONE]"])
    assert await failures({"customer": {"instruction": "Cancel {A1}.", "model": actor}, "calls": A1}) == [[]]
    assert "Cancel {A1}." in actor.prompts[0].system
    heard = [message.text for message in actor.prompts[-1].messages if message.role == "user"]
    assert heard[1:] == ["Which order?", "Cancel A1?"]


async def test_the_customer_follows_the_cases_own_turns_and_stops_at_max_turns():
    actor = ScriptedModel(lambda prompt: "Help")
    customer = {"instruction": "Be vague.", "model": actor, "max_turns": 3}
    assert await failures({"input": "Hello", "customer": customer, "contains": "Which order"}) == [[]]
    assert len(actor.prompts) == 3 and "Hello" in actor.prompts[0].messages[0].text


async def test_a_customer_without_a_model_is_refused_before_anything_runs():
    with pytest.raises(CallboardError, match="its customer needs a model"):
        await evaluate(reply, [{"customer": {"instruction": "Ask."}, "contains": "x"}])


async def test_a_column_of_customers_names_is_only_a_column():
    assert await failures({"input": "Help", "customer": "Acme", "contains": "Which"}) == [[]]


async def test_a_hand_over_counts_as_a_call_once():
    model = ScriptedModel(lambda seen: "Back." if seen.messages[1:] else call("hand_over", summary="Upset"))
    desk = Agent("desk", model=model, tools=[hand_over(Assign("support"))])
    made = [{"tool": "hand_over", "arguments": {"summary": "Upset"}}]
    cases = [
        {"input": "A person!", "calls": made, "status": "waiting"},
        {"input": "A person!", "answers": ["Sorted."], "calls": made, "expected": "Back."},
        {"input": "A person!", "not_tools": "hand_over"},
        {"input": "A person!", "answers": ["Sorted."], "calls": made * 2},
    ]
    assert [one.passed for one in (await evaluate(desk, cases)).attempts] == [True, True, False, False]


async def test_a_question_of_a_ready_made_tool_counts_as_a_call():
    desk = Agent("desk", model=ScriptedModel(call("ask_user", question="Which?")), tools=[ask_user])
    (attempt,) = (await evaluate(desk, [{"input": "Help", "not_tools": "ask_user"}])).attempts
    assert attempt.failures == ["called ask_user"]
