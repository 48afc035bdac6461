"""Every Python block in the manual runs, and every link in it leads somewhere."""

import ast
import inspect
import json
import re
import sys
import types

import pytest

from callboard.agents import agent
from tests.helpers import ROOT
from tests.models.server import ModelServer, chat

PAGES = sorted([*ROOT.glob("README*.md"), ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")])


def example_of(schema, root):
    """A small value that fits a JSON schema."""
    if "$ref" in schema:
        return example_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return example_of(choices[0], root)
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    return {
        "object": lambda: {
            name: example_of(part, root) for name, part in schema.get("properties", {}).items()
        },
        "array": lambda: [example_of(schema.get("items", {}), root)] * max(1, schema.get("minItems", 1)),
        "boolean": lambda: True,
        "null": lambda: None,
        **dict.fromkeys(
            ["integer", "number"], lambda: schema.get("maximum", max(1, schema.get("minimum", 1)))
        ),
    }.get(schema.get("type"), lambda: "Some text.")()


def answer(body):
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
    return chat("Some text." if schema is None else json.dumps(example_of(schema, schema)))


def blocks_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


async def run_blocks(page, module=None):
    module = module or types.ModuleType("example")
    for block in blocks_in(page):
        code = compile(block, name_of(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if inspect.iscoroutine(running := eval(code, vars(module))):
            await running
    return module


@pytest.mark.parametrize("page", list(filter(blocks_in, PAGES)), ids=name_of)
async def test_the_examples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)
    agent._from_environment.cache_clear()
    with ModelServer(answer) as server:
        monkeypatch.setenv("CALLBOARD_MODEL", "openai-chat:test")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        await run_blocks(page, module)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"
