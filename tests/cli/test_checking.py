import re

import pytest

DOUBTFUL = """
from callboard import Agent, Context, Event, Join, Workflow, node
from callboard.patterns import chain, fan_out, gate, parallel, refine, route, vote

def a(x): return x
def b(x): return x
def c(x): return x
def both(b, c): return b
def pick(x): return Event(route="bgu" if x else "bug")

team = Agent("前台", tools=[a], sub_agents=[
    Agent("退款", description="处理客户的订单问题"), Agent("售后", description="处理客户订单问题。"),
    Agent("billing", description="Answers customer questions about billing."),
    Agent("shipping", description="Answers customer questions about shipping."),
    Agent("silent"),
])

@node
async def root_agent(x, ctx: Context):
    await ctx.call(root_agent, x)
    await ctx.map(skipping, x)
    return await ctx.call(flow, x)

flow = Workflow("flow", [("START", (a, b), c, pick, {"bug": team, 'x"]; click n0 <b>`%%`': "END"})])
skipping = Workflow("skipping", [("START", a, {1: b, 2: c}, Join("j"), both)])
writer = Agent("writer")
patterns = chain(
    route(a, [b, c], fallback="ask"), gate(a), parallel([a, b], c), fan_out(a),
    vote(writer, judge=Agent("judge")), refine(writer, Agent("editor")),
)
"""
FAULTY = """
from callboard import Workflow
def a(x) -> str: ...
def b(x: int): ...
def c(x): ...
root_agent = Workflow("flow", [("START", a, b), (c, b)])
"""


@pytest.fixture(autouse=True)
def _apps(tmp_path):
    (tmp_path / "doubtful.py").write_text(DOUBTFUL, encoding="utf-8")
    (tmp_path / "faulty.py").write_text(FAULTY, encoding="utf-8")


def test_check_lists_every_error_and_exits_with_one(cli):
    done = cli("check", "faulty.py")
    assert done.code == 1
    assert "c is unreachable" in done.out and "a gives str, but b takes int" in done.out
    assert cli("check", "missing.py").code == 2


def test_check_warns_about_nodes_at_any_depth(cli):
    done = cli("check", "doubtful.py", "--json")
    assert done.code == 0 and {finding["level"] for finding in done.json} == {"warning"}
    expected = [
        "both needs b, which may be skipped",
        "both needs c, which may be skipped",
        "c runs once for each of a, b",
        "pick names the route 'bgu'",
        "silent has no description",
        "退款 and 售后 have near-identical",
    ]
    assert len(done.json) == len(expected)
    assert all(text in finding["message"] for text, finding in zip(expected, done.json, strict=True))


@pytest.mark.parametrize(
    ("app", "labels"),
    [
        ("doubtful.py", ["flow · workflow", "前台", "退款", "chat", "calls", "bug", "j"]),
        ("doubtful.py:patterns", ["a person", "a<br>gate", "3 times", "editor", "fan_out_a · fan_out"]),
        ("doubtful.py:a", ["a"]),
    ],
)
def test_graph_draws_any_node_and_keeps_its_names_as_text(cli, app, labels):
    first, *lines = map(str.strip, cli("graph", app).out.splitlines())
    text = r'"(?:[\w ,.·-]|#\d+;|<br>)+"'
    shape, arrow = rf"(?:subgraph )?n\d+[\[({{]+{text}[\])}}]+", rf"n\d+ -\.?->(?:\|{text}\|)? n\d+"
    assert first == "flowchart TD"
    assert [line for line in lines if not re.fullmatch(f"{shape}|{arrow}|end", line)] == []
    assert [label for label in labels if not any(f'"{label}"' in line for line in lines)] == []
