import json
from dataclasses import dataclass

import pytest

from tests.helpers import python

APP = """
import asyncio, pathlib
from callboard import Agent, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import append, results_in

@tool(approval=True)
def refund(amount: int) -> str:
    append("paid", amount)
    return f"已退款 {amount}"

async def hang():
    append("hanging", 1)
    await asyncio.sleep(60)

def desk(prompt):
    said = prompt.messages[-1].text
    if results_in(prompt):
        return f"Result: {said}"
    calls = {"refund": call("refund", amount=9), "order": call("orders", request="find")}
    return call("hang") if said == "hang" else calls.get(said, f"You said {said}")

def orders(prompt):
    return call("finish_task", result=prompt.messages[-1].text) if prompt.messages[1:] else "Number?"

root_agent = Agent(
    "desk", model=ScriptedModel(desk), instruction="你是前台。", tools=[refund, hang],
    sub_agents=[Agent("orders", mode="task", model=ScriptedModel(orders))],
)
"""


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Terminal:
    """Runs the real command in a folder that holds app.py."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, *words, **options):
        return python("-m", "callboard", *words, cwd=self.folder, **{"stdin": -1, **options})

    def __call__(self, *words, typed="", **options):
        process = self.start(*words, **options)
        out, err = process.communicate(typed)
        assert "Traceback" not in err, err
        return Finished(process.returncode, out, err)


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    return Terminal(tmp_path)
