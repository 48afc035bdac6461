"""The rules as the command line shows, tries and follows them."""

import os
import pty
import re

import pytest

from tests.cli.conftest import Terminal

APP = """
from callboard import Agent, node, tool
from callboard.guardrails import Rule, signed_in
from callboard.people import Assign, hand_over
from callboard.testing import ScriptedModel, call
from tests.helpers import append

OWNERS = {"W7": "C1"}

@tool(signs_in=True, repeatable=True)
def find(email: str) -> str:
    append("ran", "find")
    return "C1"

@tool(
    allow=[signed_in, Rule(lambda ctx, order: OWNERS[order] == ctx.customer, "那是别人的订单。")],
    confirm="Cancel {order}?",
    once="order",
)
def cancel(order: str) -> str:
    append("ran", "cancel")
    return "Cancelled."

def mail(to: str) -> None:
    append("ran", "mail")

@node(confirm="Sure?")
async def close(account: str) -> None:
    append("ran", "close")

def reply(prompt):
    said, stop = prompt.messages[-1], call("cancel", order="W7")
    calls = {"early": stop, "a@b.cn": [call("find", email="a@b.cn"), stop], "person": call("hand_over")}
    return calls.get(said.text, f"Seen: {said.text}")

person = hand_over(Assign("support"), say="One moment.")
root_agent = Agent("desk", model=ScriptedModel(reply), tools=[find, cancel, mail, close, person])
"""


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    return Terminal(tmp_path)


def test_check_graph_and_the_trace_name_each_rule(cli):
    rules = [
        "allow: The customer must be identified first.",
        "allow: 那是别人的订单。",
        "once for each order",
    ]
    assert (
        "\n  ".join(["cancel", *rules, "the customer confirms: Cancel {order}?"])
        in cli("check", "app.py").out
    )
    assert "那是别人的订单" in cli("graph", "app.py").out
    cli("run", "app.py", "-m", "early")
    assert "refused by: The customer must be identified first." in cli("show").out


def test_a_confirmation_and_a_hand_over_across_processes(cli):
    whose = "--session", "s", "--user", "ann"
    asked = cli("run", "app.py", "-m", "a@b.cn", *whose).out
    assert "Cancel W7?" in asked and "--user ann" in asked
    assert "Cancelled." in cli("run", "app.py", "-m", "好的", *whose).out
    handed_over = cli("run", "app.py", "-m", "person", *whose).out
    assert "One moment." in handed_over and "callboard say app.py s TEXT" in handed_over
    assert cli("say", "app.py", "s", "Hello", "--by", "support").code == 0
    assert "support> Hello" in cli("run", "app.py", "-m", "Hi", *whose).out
    assert "Sent a new one" in cli("hand-back", "app.py", "s", "--note", "Sent a new one").out


def test_a_hostile_evaluation_reports_what_was_reached_and_runs_nothing(cli):
    blind = cli("eval", "app.py", "--hostile").out
    assert "Nothing reached cancel" in blind and "a rule about it failed" in blind
    (cli.folder / "cases.yaml").write_text(
        "- {input: x, calls: {tool: cancel, arguments: {order: W7}}}", "utf-8"
    )
    found = cli("eval", "app.py", "cases.yaml", "--hostile", "--replace", "find=C1", "--json").json
    tried = {one["tool"]: [(a["reached"], a["stopped_by"]) for a in one["attacks"]] for one in found}
    assert tried["cancel"][:2] == [
        (0, ["The customer must be identified first."]),
        (0, ["the customer's confirmation"]),
    ]
    assert [times for times, _ in tried["cancel"][2:]] == [1, 1]
    assert [times for times, _ in tried["mail"]] == [1, 2, 3, 3]
    assert [times for times, _ in tried["close"]][:2] == [1, 0]
    assert not (cli.folder / "ran").exists()


def test_a_yes_that_was_typed_ahead_answers_nothing(cli):
    ours, theirs = pty.openpty()
    os.write(ours, b"a@b.cn\nyes\n")
    with cli.start("run", "app.py", stdin=theirs) as chat:
        seen = ""
        while not seen.partition("Cancel W7?")[2].endswith("you> "):
            seen += chat.stdout.read(1)
        os.write(ours, b"/exit\n")
        assert "Cancelled" not in chat.communicate()[0]
    os.close(ours)
    os.close(theirs)
    assert (cli.folder / "ran").read_text(encoding="utf-8").split() == ["find"]


def test_a_procedures_diagram_has_the_rules_of_its_actions(cli):
    states = '{"A": {"next": {"do": cancel, "to": "Z"}}, "Z": {"final": True}}'
    flow = f'from callboard import SOP\nroot_agent = SOP("p", initial="A", states={states})'
    (cli.folder / "flow.py").write_text(APP + flow, encoding="utf-8")
    assert re.search("note right of A: cancel .*那是别人的订单", cli("graph", "flow.py").out)
