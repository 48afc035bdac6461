import logging

import pytest

from callboard import Agent, tool
from callboard.policies import pipeline
from callboard.policies.approval import AwaitApproval
from callboard.testing import ScriptedModel, call
from tests.helpers import ROOT, calls_then_reports
from tests.manual.test_docs import run_blocks


@pytest.fixture
async def logging_layer():
    """The architecture page's, in the place that it names."""
    layer = (await run_blocks(ROOT / "docs" / "internals" / "architecture.md")).LogCalls()
    pipeline.LAYERS.insert([type(one) for one in pipeline.LAYERS].index(AwaitApproval) + 1, layer)
    yield
    pipeline.LAYERS.remove(layer)


async def test_a_layer_sees_each_call_that_is_made_and_no_replay(runner_for, logging_layer, caplog):
    @tool(approval=True)
    def pay(amount: int) -> int:
        return amount

    caplog.set_level(logging.INFO, "callboard.calls")
    model = ScriptedModel(calls_then_reports(call("abs", x=-1), call("pay", amount=5)))
    runner = runner_for(Agent("desk", model=model, tools=[abs, pay]))
    waiting = await runner.run("Go")
    assert caplog.messages == ["desk/turn:1/abs is called", "desk/turn:1/abs returned"]
    assert (await runner.answer(waiting.requests[0].id, True)).output == "1 | 5"
    assert caplog.messages[2:] == ["desk/turn:1/pay is called", "desk/turn:1/pay returned"]
