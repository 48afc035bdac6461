import json
import os

import pytest

from callboard import Agent
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports
from tests.toolbox.site import Site


@pytest.fixture
def use(runner_for):
    """Has an agent's model call a tool. Gives what the model was then shown, parsed if it is JSON."""

    async def use(tools, name, /, attach=(), **arguments):
        model = ScriptedModel(calls_then_reports(call(name, **arguments)))
        use.runner = runner_for(
            Agent("user", model=model, tools=tools if isinstance(tools, list) else [tools])
        )
        use.result = await use.runner.run("go", files=attach)
        assert use.result.status == "done", use.result
        try:
            return json.loads(use.result.output)
        except ValueError:
            return use.result.output

    return use


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def site():
    with Site() as site:
        yield site
