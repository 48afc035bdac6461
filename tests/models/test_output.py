"""Typed output, the direct call, and each endpoint's subset of JSON Schema."""

import json
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from callboard.base.errors import CallboardError
from callboard.models import Message, ModelError, ToolSpec
from callboard.models.hosted import schemas
from tests.models.server import chat, error
from tests.models.wire import ADD, HI, REPLIES


class City(BaseModel):
    name: str
    people: int = Field(0, ge=0)


class Tree(BaseModel):
    title: str
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Form(BaseModel):
    title: str = Field(pattern="^a")
    home: City = Field(description="Where they live")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    weight: float | None = Field(None, gt=0)


FORM = {"title": "a", "home": {"name": "x", "people": 1}, "pet": {"kind": "cat"}, "weight": None}
CITY = City.model_json_schema()
PARIS = '{"name": "Paris"}'
TYPED = replace(HI, system="Be brief.", output_schema=CITY)


def means(body):
    text = json.dumps(body)
    marks = {
        "schema": '"json_schema"' in text or "responseJsonSchema" in text,
        "json": "json_object" in text,
        "tool": "final_answer" in text,
        "prompt": "JSON Schema" in text,
    }
    return "+".join(name for name, present in marks.items() if present)


@pytest.mark.parametrize(
    ("spec", "alone", "with_tools"),
    [
        ("openai:gpt-5", "schema", "schema"),
        ("openai:deepseek-v4", "schema+prompt", "tool"),
        ("openai-chat:gpt-4o", "schema", "tool"),
        ("openai-chat:llama", "schema+prompt", "tool"),
        ("anthropic:claude-sonnet-4-5", "schema", "schema"),
        ("anthropic:claude-sonnet-4-20250514", "tool", "tool"),
        ("google:gemini-2.5-flash", "schema", "tool"),
        ("google:gemini-3-flash", "schema", "schema"),
        ("deepseek:deepseek-flash", "json+prompt", "tool"),
        ("qwen:qwen3-max", "tool", "tool"),
        ("vllm:m", "schema+prompt", "tool"),
    ],
)
async def test_each_endpoint_is_asked_by_its_best_means(server, spec, alone, with_tools):
    server.script(REPLIES.get(spec.partition(":")[0], chat)(PARIS))
    model = server.model(spec)
    for prompt in (TYPED, replace(TYPED, tools=(ADD,))):
        assert (await model.complete(prompt)).message.text == PARIS
        assert json.dumps(model.system_text(prompt)) in server.requests[-1].raw.decode()
    assert [means(body) for body in server.bodies] == [alone, with_tools]


async def test_a_server_that_enforces_a_schema_from_the_first_token_still_calls_tools(server):
    def respond(body):
        if "response_format" in body:
            return chat('{"name": "Invented"}')
        answered = body["messages"][-1]["role"] == "tool"
        return chat("Done.", [("final_answer", PARIS)]) if answered else chat(calls=[("add", {"a": 1})])

    server.script(respond)
    model, prompt, pieces = server.model(), replace(TYPED, tools=(ADD,)), []
    first = (await model.complete(prompt)).message
    prompt = replace(prompt, messages=(*prompt.messages, first, Message("tool", "2")))
    second = (await model.complete(prompt, pieces.append)).message
    assert (first.calls[0].name, second.calls, second.text, pieces) == ("add", (), PARIS, [PARIS])


async def test_the_answer_tool_never_takes_a_users_name_and_waits_for_other_calls(server):
    server.script(chat(calls=[("final_answer_", PARIS), ("final_answer", {"a": 1})]))
    reply = await server.model().complete(replace(TYPED, tools=(replace(ADD, name="final_answer"),)))
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == [
        "final_answer",
        "final_answer_",
    ]
    assert [(call.name, call.arguments) for call in reply.message.calls] == [("final_answer", {"a": 1})]


@pytest.mark.parametrize(
    "text", [f"```json\n{PARIS}\n```", f"Here:\n```\n{PARIS}\n```\nBye", f"Sure! {PARIS}"]
)
async def test_fences_and_words_around_the_json_are_dropped(server, text):
    server.script(chat(text))
    assert (await server.model().complete(TYPED)).message.text == PARIS


@pytest.mark.parametrize(
    ("annotation", "written", "value"),
    [
        (list[City], '{"result": [{"name": "杭州"}]}', [City(name="杭州")]),
        (list[City], '[{"name": "杭州"}]', [City(name="杭州")]),
        (list[City], 'Here it is: [{"name": "杭州"}]', [City(name="杭州")]),
        (Literal["yes", "no"], '{"result": "no"}', "no"),
        (int | None, '{"result": null}', None),
        (Tree, '{"title": "```a```"}', Tree(title="```a```")),
        (dict[str, int], '{"result": 1}', {"result": 1}),
    ],
)
async def test_any_type_is_asked_for_as_an_object(server, annotation, written, value):
    server.script(chat(written))
    assert await server.model().generate("Hi", output_schema=annotation) == value
    assert server.bodies[0]["response_format"]["json_schema"]["schema"]["type"] == "object"


async def test_claude_answers_by_tool_where_its_grammar_cannot_hold_the_type(server):
    server.script(REPLIES["anthropic"](calls=[("final_answer", {"title": "a"})]))
    assert await server.model("claude-sonnet-4-5").generate("Hi", output_schema=Tree) == Tree(title="a")
    assert means(server.bodies[0]) == "tool"


async def test_a_server_that_refuses_response_formats_is_asked_in_the_prompt_from_then_on(server):
    refusal = error(400, "This response_format type is unavailable now")
    server.script(lambda body: refusal if "response_format" in body else chat(PARIS))
    model = server.model()
    assert [await model.generate("Hi", output_schema=City) for _ in range(2)] == [City(name="Paris")] * 2
    assert [means(body) for body in server.bodies] == ["schema+prompt", "prompt", "prompt"]


async def test_the_direct_call_tells_the_model_what_was_wrong(server):
    server.script(chat('{"name": "Paris", "people": -1}'), chat(PARIS))
    assert await server.model().generate("Hi", output_schema=City) == City(name="Paris")
    assert "people: Input should be greater" in server.bodies[1]["messages"][-1]["content"]


async def test_the_direct_call_gives_up_after_three_invalid_answers(server):
    with pytest.raises(ModelError, match=r"no valid answer in 3 tries.*'Hello'"):
        await server.model().generate("Hi", output_schema=City)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "wrong",
    [
        {"text": 7},
        {"files": ["a.png"]},
        {"output_schema": CITY},
        {"output_schema": Exception},
    ],
)
async def test_the_direct_call_refuses_bad_input(server, wrong):
    with pytest.raises(CallboardError):
        await server.model().generate(**{"text": "Hi", **wrong})
    assert server.requests == []


async def test_an_endpoint_without_tool_calling_gets_tools_through_a_grammar(server):
    outputs = '{"function": "add", "arguments": {"a": 1}}', '{"reply": "It is \\"2\\", 好"}'
    server.script(*map(chat, outputs))
    model, prompt, pieces = server.model(tools="grammar"), replace(HI, tools=(ADD,)), []
    first = (await model.complete(prompt, pieces.append)).message
    prompt = replace(prompt, messages=(*prompt.messages, first, Message("tool", "2")))
    second = (await model.complete(prompt, pieces.append)).message
    assert (first.calls[0].name, first.calls[0].arguments) == ("add", {"a": 1})
    assert "".join(pieces) == second.text == 'It is "2", 好' and len(pieces) > 1
    body = server.bodies[1]
    assert "tools" not in body and body["messages"][0]["content"] == model.system_text(prompt)
    assert [each["role"] for each in body["messages"]] == ["system", "user", "assistant", "user"]
    for output in outputs:
        jsonschema.validate(json.loads(output), body["response_format"]["json_schema"]["schema"])


def test_a_strict_schema_is_closed_and_keeps_its_meaning():
    strict = schemas.strict(Form.model_json_schema())
    jsonschema.validate(FORM, strict)
    assert not any(
        f'"{word}":' in json.dumps(strict) for word in ("default", "oneOf", "$ref", "minimum", "pattern")
    )
    assert strict["required"] == list(FORM) and strict["properties"]["home"]["additionalProperties"] is False
    assert "minimum: 0" in strict["properties"]["home"]["properties"]["people"]["description"]


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object"},
        {"type": "array"},
        {},
        {"type": "object", "additionalProperties": {"type": "string"}},
    ],
)
def test_an_open_type_has_no_strict_form(field):
    assert schemas.strict({"type": "object", "properties": {"a": field}}) is None


@pytest.mark.parametrize(
    ("spec", "absent"),
    [
        ("google:m", ["const", "discriminator", "exclusiveMinimum", "oneOf"]),
        ("qwen:m", ["$ref", "$defs"]),
        ("kimi:m", ["$ref", "oneOf"]),
    ],
)
async def test_a_tools_schema_is_cut_to_the_endpoints_subset(server, spec, absent):
    server.script(REPLIES.get(spec.partition(":")[0], chat)("Hello"))
    await server.model(spec).complete(
        replace(HI, tools=(ToolSpec("fill", "Fill.", Form.model_json_schema()),))
    )
    tool = server.bodies[0]["tools"][0]
    schema = (
        tool["function"]["parameters"]
        if "function" in tool
        else tool["functionDeclarations"][0]["parametersJsonSchema"]
    )
    jsonschema.validate(FORM, schema)
    assert "title" in schema["properties"]
    assert not any(f'"{word}":' in json.dumps(schema) for word in absent)


def test_kimi_gets_no_tuple_and_no_type_beside_a_union():
    properties = {
        "pair": {"type": "array", "prefixItems": [{"type": "integer"}]},
        "code": {"type": "string", "anyOf": [{"minLength": 2}]},
    }
    assert schemas.for_endpoint({"properties": properties}, "kimi")["properties"] == {
        "pair": {"type": "array", "items": {"anyOf": [{"type": "integer"}]}},
        "code": {"anyOf": [{"type": "string", "minLength": 2}]},
    }


@pytest.mark.parametrize("dialect", ["full", "inline", "kimi", "gemini"])
def test_a_recursive_schema_still_checks_every_level(dialect):
    checker = jsonschema.Draft202012Validator(schemas.for_endpoint(Tree.model_json_schema(), dialect))

    def nested(leaf):
        return {"title": "a", "children": [{"title": "b", "children": [{"title": "c", "children": [leaf]}]}]}

    assert checker.is_valid(nested({"title": "d"})) and not checker.is_valid(nested({"title": 4}))


def test_inlining_shared_definitions_stays_small():
    levels = {
        f"L{n}": {"properties": {name: {"$ref": f"#/$defs/L{n + 1}"} for name in "ab"}} for n in range(40)
    }
    schema = {"$ref": "#/$defs/L0", "$defs": {**levels, "L40": {"type": "string"}}}
    assert len(json.dumps(schemas.for_endpoint(schema, "inline"))) < 100_000
