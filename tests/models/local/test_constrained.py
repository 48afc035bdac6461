import json

import jsonschema
import pytest
from pydantic import BaseModel

from callboard.models import constrained
from callboard.models.messages import Message, Prompt, ToolCall, ToolSpec


class Place(BaseModel):
    city: str


class Trip(BaseModel):
    to: Place
    nights: int = 1


class Tree(BaseModel):
    children: list["Tree"]


BOOK = ToolSpec("book", "Book a trip.\nOnly once.", Trip.model_json_schema())
WITH_TOOL = Prompt("Be brief.", (Message("user", "hi"),), (BOOK,))


def test_each_tool_takes_one_line():
    assert "\nbook(to: {city}, nights?: integer): Book a trip. Only once.\n" in constrained.system_text(
        WITH_TOOL
    )


def test_a_plain_prompt_is_left_alone():
    prompt = Prompt("Be brief.", (Message("user", "你好"),))
    assert constrained.system_text(prompt) == "Be brief."
    assert constrained.chat_messages(prompt) == [{"role": "user", "content": "你好"}]
    assert constrained.answer_schema(prompt) is None


def test_history_alternates_and_keeps_calls_to_tools_that_are_gone():
    calls = (ToolCall("gone", {"城市": "杭州"}), ToolCall("book"))
    history = (
        Message("assistant", "Welcome"),
        Message("user", "one"),
        Message("user", "two"),
        Message("assistant", calls=calls),
        Message("tool", "晴"),
        Message("tool", "no room", is_error=True),
        Message("assistant", "Sorry"),
    )
    turns = constrained.chat_messages(Prompt("", history, (BOOK,)))
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * 4 + ["user"]
    assert [turn["content"] for turn in turns[2:8]] == [
        "one\n\ntwo",
        '{"function": "gone", "arguments": {"城市": "杭州"}}',
        "Result of gone: 晴",
        '{"function": "book", "arguments": {}}',
        "Error from book: no room",
        '{"reply": "Sorry"}',
    ]


@pytest.mark.parametrize(
    ("answer", "allowed"),
    [
        ({"function": "book", "arguments": {"to": {"city": "Oslo"}}}, True),
        ({"function": "book", "arguments": {"to": {"city": "Oslo", "extra": 1}}}, False),
        ({"function": "book", "arguments": {"to": "Oslo"}}, False),
        ({"function": "other", "arguments": {}}, False),
        ({"reply": {"children": [{"children": []}]}}, True),
        ({"reply": {"children": [1]}}, False),
        ({"reply": "text"}, False),
    ],
)
def test_the_schema_keeps_the_references_of_tools_and_output_apart(answer, allowed):
    schema = constrained.answer_schema(Prompt("", (), (BOOK,), Tree.model_json_schema()))
    assert jsonschema.Draft202012Validator(schema).is_valid(answer) == allowed


def test_answers_become_messages():
    call = constrained.read_answer(WITH_TOOL, '{"function": "book", "arguments": {"nights": 2}}')
    assert call == Message("assistant", calls=(ToolCall("book", {"nights": 2}),))
    assert constrained.read_answer(WITH_TOOL, '{"reply": "好的"}').text == "好的"
    typed = Prompt("", (), (BOOK,), {"type": "string"})
    assert constrained.read_answer(typed, '{"reply": "好的"}').text == '"好的"'


def test_a_call_that_was_cut_short_is_malformed():
    output = '{"function": "book", "arguments": {"nights": 1'
    assert constrained.read_answer(WITH_TOOL, output).calls == (ToolCall("book", malformed=output),)


@pytest.mark.parametrize("escaped", [True, False])
def test_every_beginning_of_a_reply_streams_a_beginning_of_its_text(escaped):
    text = 'a "quote"\n\\ 退款 😀 end'
    output = json.dumps({"reply": text}, ensure_ascii=escaped)
    seen = [constrained.text_so_far(WITH_TOOL, output[:end]) for end in range(len(output) + 1)]
    assert all(text.startswith(part) for part in seen)
    assert seen == sorted(seen, key=len)
    assert seen[-1] == text


ASK = ToolSpec("ask", "", {"type": "object", "properties": {}})


def choices(prompt):
    options = [option["properties"] for option in constrained.answer_schema(prompt)["anyOf"]]
    return [option["function"]["const"] if "function" in option else "reply" for option in options]


def calling(name, result="done", is_error=False):
    return Message("assistant", calls=(ToolCall(name),)), Message("tool", result, is_error=is_error)


def test_example_lines_become_turns():
    rest = 'Route it.\nin -> out {"not": "a tool"}\nx -> ask {not json}'
    prompt = Prompt(f'{rest}\n\n你好 -> ask {{"n": 1}}\n', (Message("user", "hi"),), (ASK,))
    assert constrained.system_text(prompt).startswith(f"{rest}\n\nFunctions:")
    said = [turn["content"] for turn in constrained.chat_messages(prompt)]
    assert said == ["你好", '{"function": "ask", "arguments": {"n": 1}}', "hi"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ((), ["book", "ask"]),
        ((*calling("book"), *calling("transfer_to_agent")), ["ask"]),
        (calling("book", is_error=True), ["book", "ask", "reply"]),
        (calling("book", "Refused. Call ask first.", is_error=True), ["ask"]),
        ((*calling("book", is_error=True), *calling("ask")), ["book"]),
        ((*calling("book"), *calling("ask")), ["reply"]),
    ],
    ids=["at first", "after a hand-back", "after an error", "told what to call", "then", "with nothing left"],
)
def test_an_agent_told_only_to_call_can_neither_improvise_nor_loop(steps, expected):
    assert choices(Prompt(constrained.CALLS_ONLY, (Message("user", "hi"), *steps), (BOOK, ASK))) == expected


def test_an_agent_told_only_to_call_sees_just_its_own_earlier_choices():
    history = (
        *(Message("user", "one"), *calling("ask", "secret"), Message("assistant", "secret")),
        *(Message("user", "for someone else"), *calling("other"), Message("assistant", "secret")),
        *(Message("user", "two"), *calling("transfer_to_agent")),
    )
    turns = constrained.chat_messages(Prompt(constrained.CALLS_ONLY, history, (ASK,)))
    assert [turn["content"] for turn in turns] == ["one", '{"function": "ask", "arguments": {}}', "two"]
