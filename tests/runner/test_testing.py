import pytest

from callboard import Agent
from callboard.testing import ScriptedModel, call


def quote(item: str) -> int:
    return 60


@pytest.mark.parametrize(("reply", "output"), [("Hello", "Hello"), ({"price": 60}, '{"price":60}')])
async def test_one_reply_is_a_whole_script(runner_for, reply, output):
    assert (await runner_for(Agent("shop"), model=ScriptedModel(reply)).run("Hi")).output == output


async def test_one_call_is_a_whole_script(runner_for):
    model = ScriptedModel(call("quote", item="kettle"))
    result = await runner_for(Agent("shop", tools=[quote]), model=model).run("How much?")
    assert result.usage.tool_calls == 1 and "no reply for call 2" in result.reason
