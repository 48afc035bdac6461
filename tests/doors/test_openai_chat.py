import asyncio
import base64
import random

import openai
import pytest
from pydantic import BaseModel

from callboard import Agent, Context, node, tool
from callboard.guardrails import redact
from callboard.testing import FakeClock, ScriptedModel
from tests.doors.clients import Chat
from tests.doors.shop import QUESTION, approve, shop
from tests.web.served import tickets


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_with_questions_and_staff(api, paid, stream):
    chat = Chat(api, stream=stream)
    assert await chat.say("你好 there") == "Heard: 你好 there"
    assert not stream or len(chat.chunks) > 4
    assert [await chat.say(text) for text in ("order", "4", "4")] == ["Number?", "Number?", "Result: 4 4"]
    assert await chat.say("refund B2 请") == "Refund order B2?"
    assert "工作人员" in await chat.say("yes")
    waiting = chat.id
    assert (await chat.say("yes")).startswith("Heard") and paid == []
    await approve(api)
    assert (await chat.say("note x")) == "Result: 已退款 B2\n\nResult: ann: x"
    assert (await chat.say("note y")) == "Result: ann: x y"
    chat.id = waiting
    assert await chat.outcome() == "Result: 已退款 B2" and paid == ["B2"]
    assert len((await api.as_("ann").get("sessions"))["items"]) == 1


async def test_users_of_one_token_are_apart(api, paid):
    chats = [Chat(api, user="甲"), Chat(api, user="乙"), Chat(api, "bob", user="甲"), Chat(api)]
    notes = [await chat.say("note a") for chat in chats]
    assert notes == [f"Result: {user}: a" for user in ("ann/甲", "ann/乙", "bob/甲", "ann")]
    assert await chats[0].say("refund A1") == QUESTION
    for other in chats[1:]:
        other.history = list(chats[0].history)
        assert "The chat so far" in await other.say("yes")
    chats[2].id = chats[0].id
    with pytest.raises(openai.NotFoundError):
        await chats[2].outcome()
    assert paid == []
    assert await chats[0].say("yes") == "Result: 已退款 A1"


async def test_an_edit_has_the_conversation_and_state_of_its_place(api):
    chat = Chat(api)
    for text in ("note a", "note b", "note c"):
        await chat.say(text)
    edited = chat.back(4)
    assert await edited.say("note x") == "Result: ann: a x"
    assert await edited.say("hi") == "Heard: note a / note x / hi"
    assert await edited.back(2).say("ho") == "Heard: note a / note x / ho"
    assert await chat.say("note d") == "Result: ann: a b c d"
    assert await chat.back(2).say("note d") == "Result: ann: a b c d"
    assert await Chat(api).say("note a") == "Result: ann: a"


async def test_an_edited_answer_goes_to_the_same_question(api):
    chat = Chat(api)
    for text in ("order", "1", "2"):
        await chat.say(text)
    assert await chat.back(2).say("3") == "Result: 1 3"
    edited = chat.back(4)
    assert [await edited.say("5"), await edited.say("6")] == ["Number?", "Result: 5 6"]
    assert await edited.back(2).say("7") == "Result: 5 7"


@pytest.mark.parametrize("once", [None, "order"])
async def test_no_branch_repeats_a_confirmed_call(api_for, paid, once):
    chat = Chat(await api_for(shop(paid.append, once=once), tokens=True))
    assert await chat.say("refund A1") == QUESTION
    assert await chat.back(2).say("refund A1") == QUESTION
    chat = chat.back(2)
    assert await chat.say("refund A1 please") == QUESTION
    await chat.say("no")
    chat = chat.back(2)
    assert await chat.say("yes") == "Result: 已退款 A1"
    assert await chat.back(2).say("yes") == "Result: 已退款 A1"
    for again in (await chat.back(2).say("ok"), await chat.back(4).say("refund A1 now")):
        assert ("has been tried" if once else "already done") in again
    assert paid == ["A1"]


async def test_branches_share_what_is_done_later_and_at_once(api_for, paid):
    chat = Chat(await api_for(shop(paid.append, confirm=None, approval=lambda: False), tokens=True))
    await chat.say("hi")
    await chat.say("ho")
    branches = [chat.back(2) for _ in range(4)]
    for number, branch in enumerate(branches):
        await branch.say(f"edit {number}")
    await asyncio.gather(*(branch.say("refund A1") for branch in branches))
    assert "already made" in await chat.say("refund A1") and paid == ["A1"]


async def test_no_walk_of_edits_pays_twice(api, paid):
    chance, chats = random.Random(0), [Chat(api)]
    for _ in range(30):
        chat, same = chance.choice(chats[-3:]), "yes"
        if chat.history and chance.random() < 0.4:
            back = 2 * chance.randint(1, min(3, len(chat.history) // 2))
            same = chat.history[-back]["content"]
            chats.append(chat := chat.back(back))
        text = chance.choice([same, same, "yes", "no", "refund A1", "refund A1", "order"])
        is_repeat = chat.history and "already" in chat.history[-1]["content"]
        assert await chat.say("no" if is_repeat and text == "yes" else text)
    assert paid == ["A1"]


async def test_code_repeats_nothing_in_a_branch_either(api_for, paid):
    class Order(BaseModel):
        number: int

    @tool(approval=lambda: False)
    def pay(number: int) -> None:
        paid.append(number)

    @node(name="shop")
    async def flow(ctx: Context, order: Order) -> dict:
        colour = await ctx.ask("Colour?", for_user=True)
        await ctx.call(pay, order.number)
        return {"colour": colour}

    chat = Chat(await api_for(flow, tokens=True))
    assert await chat.say('{"number": 1}') == "Colour?"
    assert await chat.say("7") == await chat.back(2).say("7") == '{"colour":"7"}'
    assert "A person must decide" in await chat.back(2).say("red") and paid == [1]
    await chat.say('{"number": 2}')
    assert await chat.back(2).say('{"number": 3}') == "Colour?"


async def test_a_yes_answers_only_the_question_before_it(api, paid):
    one, other = Chat(api), Chat(api)
    await one.say("refund A1")
    await other.say("refund C3")
    one.history[-1]["content"] = "Shall I send you a brochure?"
    assert (await one.say("yes")).endswith(QUESTION) and paid == []
    await one.say("yes")
    await other.say("yes")
    assert paid == ["A1", "C3"]


async def test_a_client_may_drop_old_messages_or_send_twice(api, paid):
    chat = Chat(api)
    for text in ("note a", "note b", "refund A1"):
        await chat.say(text)
        chat.history = chat.history[-2:]
    twin = Chat(api, history=chat.history)
    assert await asyncio.gather(chat.say("yes"), twin.say("yes")) == ["Result: 已退款 A1"] * 2
    assert await chat.say("note c") == "Result: ann: a b c" and paid == ["A1"]


async def test_a_new_chat_in_the_same_words_is_not_taken_for_the_old_one(api, api_for, paid):
    for purchases in (1, 2):
        asked = await (chat := Chat(api)).say("refund A1")
        assert ("already done" in asked) == (purchases == 2)
        assert await chat.say("yes") == await chat.back(2).say("yes") and len(paid) == purchases
    clock = FakeClock()
    api = await api_for(shop(paid.append, confirm=None), tokens=True, runner={"clock": clock})
    assert await Chat(api).say("refund C3") == await Chat(api).say("refund C3")
    clock.advance(minutes=20)
    assert "Nothing was done again" in await Chat(api).say("refund C3") and paid.count("C3") == 1


async def test_requests_for_a_title_lose_neither_a_yes_nor_an_outcome(api, paid):
    await (chat := Chat(api)).say("refund B2")
    await Chat(api).say("refund B2 is the chat. Give it a title")
    assert "A person must decide" in await chat.say("yes")
    await Chat(api, history=chat.history).say("Give it a title")
    await chat.say("note a")
    await approve(api)
    assert await chat.say("note b") == "Result: 已退款 B2\n\nResult: ann: a b"
    assert await chat.say("note c") == "Result: ann: a b c" and paid == ["B2"]
    await chat.say("refund A1")
    await api.runner.cancel((await api.runner.inbox())[0].run_id)
    assert (await chat.say("yes")).startswith("Heard") and paid == ["B2"]


async def test_staff_are_heard_in_a_hand_over(api):
    chat = Chat(api)
    assert await chat.say("person") == "One moment."
    [request] = await api.runner.inbox()
    await api.runner.say((await api.runner.get(request.run_id)).session, "I am here.", by="fay")
    assert (
        await chat.say("It leaks") == "I am here.\n\nA colleague has the conversation, and will reply here."
    )


async def test_files_and_typed_outputs(api_for):
    model = ScriptedModel(lambda prompt: '{ "result": [1, 2] }')

    class Sum(BaseModel):
        result: list[int]

    api = await api_for(Agent("shop", model=model, output_schema=Sum), tokens=True)
    url = "data:image/png;base64," + base64.b64encode(b"picture").decode()
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]
    assert Sum.model_validate_json(await Chat(api).say(parts)).result == [1, 2]
    assert "[Attached: file.png" in model.prompts[0].messages[0].text
    parts[1]["image_url"]["url"] = f"{api.url}/picture.png"
    with pytest.raises(openai.BadRequestError, match="not fetched"):
        await Chat(api).say(parts)


async def test_errors_have_the_shape_of_openais(api):
    assert [model.id async for model in Chat(api).client.models.list()] == ["shop"]
    for chat, text, status, code in [
        (Chat(api, "wrong"), "hi", 401, "invalid_api_key"),
        (Chat(api, "fay"), "hi", 403, None),
        (Chat(api, model="gpt"), "hi", 404, "model_not_found"),
        (Chat(api, n=2), "hi", 400, None),
        (Chat(api, user="a\0"), "hi", 400, None),
        (Chat(api), " ", 400, None),
        (Chat(api), [{"type": "text"}], 400, None),
        (Chat(api), "fail", 500, None),
        (Chat(api, stream=True), "fail", None, None),
    ]:
        with pytest.raises(openai.APIError) as caught:
            await chat.say(text)
        assert (getattr(caught.value, "status_code", None), caught.value.code) == (status, code)
        assert caught.value.type and caught.value.body["message"] and "INTERNAL" not in str(caught.value)


async def test_a_stream_shows_nothing_that_a_guardrail_holds_back(api_for):
    model = ScriptedModel(lambda prompt: f"Write to kim@shop.test about {prompt.messages[-1].text}")
    agent = Agent("shop", model=model, guardrails=[redact("email", on=["input", "output"])])
    chat = Chat(await api_for(agent, tokens=True), stream=True)
    for text in ("me, lee@shop.test", "that"):
        assert (said := await chat.say(text)).startswith("Write to") and "@" not in said
    assert len(model.prompts[-1].messages) == 3


async def test_a_procedure_begins_a_case(api_for):
    chat = Chat(await api_for(tickets(), tokens=True), model="ticket")
    with pytest.raises(openai.BadRequestError):
        await chat.say('{"title": []}')
    assert await chat.back(1).say('{"title": "Leak"}') == "This is not finished yet. Check back later."
