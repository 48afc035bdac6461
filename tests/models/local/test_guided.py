"""How a plain agent is led, with scripted words in the place of a model's."""

import json

import pytest

from callboard.models.local.guesses import find_guesses, with_whole_codes
from callboard.models.local.guided import Guide, Withheld, chat_messages, suits
from callboard.models.messages import Message, Prompt, ToolCall, ToolSpec

CALLS = object()  # the model breaks off for a call


def spec(name, *required, optional=(), description=""):
    fields = {field: {} for field in (*required, *optional)}
    return ToolSpec(name, description, {"type": "object", "properties": fields, "required": list(required)})


TOOLS = (
    spec("get_weather", "city"),
    spec("list_orders", "email", optional=["shop_id"]),
    spec("wipe_orders"),
    spec("cancel_order", "order_id"),
)
CANCEL, LIST = ToolCall("cancel_order", {"order_id": "A-17"}), ToolCall("list_orders", {"email": "li@x.cn"})
INVENTED = ToolCall("cancel_order", {"order_id": "12345"})


class Script:
    def __init__(self, *lines):
        self.lines, self.grammars, self.notes = list(lines), [], []

    async def write(self, start, grammar, enough=None):
        self.grammars.append(grammar)
        if isinstance(line := self.lines.pop(0), str):
            return line
        written = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in line)
        return "\n" + "\n</tool_call>\n<tool_call>\n".join(written) + "\n</tool_call>"

    async def speak(self, note, grammar, unless=None, **_):
        self.notes.append(note)
        if (line := self.lines.pop(0)) is CALLS:
            return "", True
        if unless and (found := unless.search(line)):
            raise Withheld(found)
        return line, False


async def answer(said, script, *history, tools=TOOLS):
    message = await Guide(Prompt("", (Message("user", said), *history), tools), script).next_message()
    assert not script.lines
    return message


def made(call, result):
    return Message("assistant", calls=(call,)), Message("tool", result)


@pytest.mark.parametrize(
    ("said", "name", "value", "verdict"),
    [
        ("cancel ord-17", "order_id", "ORD-17", None),
        ("取消订单ＯＲＤ１７吧", "orderId", "ORD17", None),
        ("call 138 0013 8000", "phone", "13800138000", None),
        ("my user id is alice", "user_id", "alice", None),
        ("订两位", "guest_num", 2, None),
        ("for three nights", "nights", 3, None),
        ("write to Tom", "body", "Dear Tom, see ORD-99", None),
        ("cancel my order", "order_id", "12345", "identifier"),
        ("cancel my order", "order_id", "", "identifier"),
        ("cancel my order", "order_id", "order", "identifier"),
        ("cancel my order", "order_id", "ORD-1234", "identifier"),  # the instruction's illustration
        ("cancel ORD-170", "order_id", "ORD-17", "identifier"),
        ("cancel ORD-17", "order_ids", ["ORD-17", "ORD-18"], "identifier"),
        ("book the Maple room", "room_id", "Maple", "identifier"),
        ("查一下订单号", "订单号", "订单号", "identifier"),
        ("my ticket", "ticket", "T-1", "identifier"),
        ("tell Tom", "to", {"address": "tom@example.com"}, "identifier"),
        ("my ticket", "ticket", "my ticket", "doubt"),
        ("明天", "date", "20270102", "doubt"),
        ("订一下R12", "hours", 1, "doubt"),
        ("杭州天气", "city", "Hangzhou", "doubt"),
    ],
)
def test_a_value_is_held_to_what_was_said(said, name, value, verdict):
    prompt = Prompt("Numbers look like ORD-1234.", (Message("user", said),), (spec("act", name),))
    guesses = find_guesses(prompt, ToolCall("act", {name: value}))
    assert ["identifier" if guess.is_identifier else "doubt" for guess in guesses] == [verdict] * bool(
        verdict
    )


@pytest.mark.parametrize(
    ("said", "name", "written", "meant"),
    [
        ("查ORD-2041-7吧", "orderId", "2041-7", "ORD-2041-7"),
        ("track SF88.", "tracking_no", "88", "SF88"),
        ("ORD-17 or INV-17", "order_id", "17", "17"),
        ("order 17, for room R17", "order_id", "17", "17"),
        ("my ID17", "user_id", "17", "17"),
        ("ORD-170", "order_id", "17", "17"),
        ("room R2", "hours", "2", "2"),
    ],
)
def test_a_code_gets_its_letters_back_if_there_is_no_doubt(said, name, written, meant):
    call = with_whole_codes(Prompt("", (Message("user", said),)), ToolCall("act", {name: written}))
    assert call.arguments == {name: meant}


def test_the_instruction_and_results_are_sources_but_the_models_own_words_are_not():
    assert not find_guesses(Prompt("The open order is A-17.", (), TOOLS), CANCEL)
    assert not find_guesses(Prompt("", made(LIST, '["A-17"]'), TOOLS), CANCEL)
    assert find_guesses(Prompt("", (Message("assistant", "Is it A-17?"),), TOOLS), CANCEL)
    assert find_guesses(Prompt('Stop A-17 -> cancel_order {"order_id": "A-17"}', (), TOOLS), CANCEL)


def test_an_agent_with_examples_or_without_tools_pays_for_no_thought():
    assert suits(Prompt("Help.", (), TOOLS))
    assert not suits(Prompt("Help."))
    assert not suits(Prompt("Wipe -> wipe_orders {}", (), TOOLS))
    assert not suits(Prompt("Answer only with a function call.", (), TOOLS))


def test_history_is_in_the_models_own_tags():
    history = (Message("user", "hi"), *made(CANCEL, "已取消"))
    assert [turn["content"] for turn in chat_messages(Prompt("", history), "Go on.")] == [
        "hi",
        '<tool_call>\n{"name": "cancel_order", "arguments": {"order_id": "A-17"}}\n</tool_call>',
        "<tool_response>\n已取消\n</tool_response>\n\nGo on.",
    ]


async def test_an_invented_identifier_is_looked_up_with_a_tool_that_only_reads():
    message = await answer("I am li@x.cn. Cancel my order", script := Script(CALLS, [INVENTED], [LIST]))
    assert message.calls == (LIST,)
    assert [tool.name for tool in TOOLS if tool.name in script.grammars[-1]] == ["list_orders"]
    script = Script(" there is one order.", " cancel it.", [CANCEL])
    after = await answer("I am li@x.cn. Cancel my order", script, message, Message("tool", '["A-17"]'))
    assert after.calls == (CANCEL,) and "I have not called cancel_order yet" in after.reasoning


async def test_what_cannot_be_looked_up_is_asked_for():
    message = await answer("取消订单", script := Script(CALLS, [INVENTED], [LIST], "请问订单号？"))
    assert (message.text, message.calls) == ("请问订单号？", ())
    assert "order_id" in script.notes[-1] and "问我" in script.notes[-1]


async def test_calls_are_made_up_to_the_first_that_must_wait_and_without_invented_options():
    with_option = ToolCall("list_orders", LIST.arguments | {"shop_id": "S-1"})
    script = Script(CALLS, [with_option, INVENTED, ToolCall("wipe_orders")])
    assert (await answer("I am li@x.cn", script)).calls == (LIST,)


async def test_another_value_that_was_not_said_is_put_to_the_model():
    call = ToolCall("get_weather", {"city": "Hangzhou"})
    assert (await answer("杭州天气", Script(CALLS, [call], " specified as 杭州"))).calls == (call,)
    assert not (await answer("天气", Script(CALLS, [call], " has not specified", "哪个城市？"))).calls


async def test_a_condition_that_is_not_met_ends_the_calls():
    script = Script(" it has shipped.", " not met.", "It has shipped.")
    message = await answer("Cancel A-17 if it has not shipped", script, *made(LIST, "A-17: shipped"))
    assert (message.text, message.calls) == ("It has shipped.", ())


async def test_a_thought_does_not_repeat_a_change():
    script = Script(" it is cancelled.", " cancel it.", [CANCEL], "Done.")
    assert not (await answer("Cancel A-17", script, *made(CANCEL, "ok"))).calls


async def test_a_task_is_finished_where_another_agent_would_answer():
    finish = ToolCall("finish_task", {"result": "done"})
    script, tools = Script(" it is cancelled.", " inform", [finish]), (*TOOLS, spec("finish_task", "result"))
    assert (await answer("Cancel A-17", script, *made(CANCEL, "ok"), tools=tools)).calls == (finish,)


async def test_a_call_that_was_cut_short_is_malformed():
    cut = '{"name": "cancel_order", "arguments": {"order_id": "A-1'
    message = await answer("Cancel A-17", Script(CALLS, f"\n{cut}"))
    assert message.calls == (ToolCall("cancel_order", malformed=cut),)


@pytest.mark.parametrize("evasion", ["Let me do that.", "A-17 has been cancelled.", "好的，已为您取消。"])
async def test_words_in_the_place_of_a_call_are_dropped_and_the_model_chooses_again(evasion):
    message = await answer("Cancel A-17", Script(evasion, CALLS, [CANCEL]))
    assert (message.text, message.calls) == ("", (CANCEL,))
    refusal = await answer("Cancel A-17", Script(evasion, "Sorry, I may not."))
    assert (refusal.text, refusal.calls) == ("Sorry, I may not.", ())


async def test_a_plan_to_notify_is_a_call_where_a_tool_does_that():
    notify, tools = ToolCall("notify_team"), (*TOOLS, spec("notify_team"))
    script = Script(" it is cancelled.", " notify the team.", [notify])
    message = await answer("Cancel A-17 and say so to the team", script, *made(CANCEL, "ok"), tools=tools)
    assert message.calls == (notify,)


async def test_an_agent_that_is_handed_the_conversation_starts_afresh():
    transfer = made(ToolCall("transfer_to_agent", {"agent_name": "orders"}), "Transferred.")
    assert (await answer("Cancel A-17", Script(CALLS, [CANCEL]), *transfer)).calls == (CANCEL,)


async def test_memory_is_a_source_of_identifiers_but_is_not_the_users_request_or_language():
    memory = Message("user", "<context>\nThe user has an order that is called A-17.\n</context>")
    asked = Message("assistant", "请问哪一单？")
    history = asked, memory, Message("user", "1")
    assert (await answer("取消订单", Script(CALLS, [CANCEL]), *history)).calls == (CANCEL,)
    await answer(
        "取消订单", script := Script(" it is done.", " inform", "已取消"), *history, *made(CANCEL, "ok")
    )
    assert script.notes[-1].startswith("My request was: 取消订单 1\nNow answer me in Chinese")


async def test_an_excuse_leads_to_a_lookup_and_a_plain_refusal_stands():
    script = Script("As an AI, I don't have access to orders.", [LIST])
    assert (await answer("I am li@x.cn. Any orders?", script)).calls == (LIST,)
    assert "cancel_order" not in script.grammars[-1]
    assert (
        await answer("Cancel A-17", Script("Sorry, I cannot do that."))
    ).text == "Sorry, I cannot do that."


async def test_a_change_under_a_condition_waits_for_a_lookup_on_its_subject():
    look, tools = ToolCall("get_order", CANCEL.arguments), (*TOOLS, spec("get_order", "order_id"))
    script = Script(CALLS, [CANCEL], [look])
    assert (await answer("A-17 如果没发货就取消", script, tools=tools)).calls == (look,)
    assert [tool.name for tool in tools if tool.name in script.grammars[-1]] == ["get_order"]
