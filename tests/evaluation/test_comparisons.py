"""The comparisons of the docs, against a scripted model on loopback."""

import itertools
import re

import pytest

from tests.helpers import ROOT, python
from tests.models.server import ModelServer, chat

SCRIPT = ROOT / "benchmarks" / "comparisons" / "run.py"


def run(server, folder, *words):
    env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "test"}
    process = python(SCRIPT, *words, "--model", "openai-chat:test", cwd=folder, env=env)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "errors" not in out
    return out


def offered(body):
    return [tool["function"]["name"] for tool in body["tools"]]


def test_the_two_desks(tmp_path):
    def look_up(body):
        name = "order_agent" if "order_agent" in offered(body) else "get_order_status"
        number = re.search(r"ORD[\d-]+", body["messages"][-1]["content"])[0]
        return chat(calls=[(name, {"order_id": number})])

    with ModelServer(look_up) as server:
        out = run(server, tmp_path, "support", "--size", "2")
        assert "| support | `one_agent` | 2 of 2 | 1.0 |" in out
        assert "|  | `front_desk` | 2 of 2 | 2.0 |" in out
        assert run(server, tmp_path, "support", "--size", "2") == out
        assert len(server.requests) == 6


@pytest.mark.skipif(not (ROOT.parent / "shared/data/routing").exists(), reason="needs ../shared/data/routing")
def test_the_vote_and_the_routers(tmp_path):
    turn = itertools.count()

    def guess(body):
        return chat(calls=[(offered(body)[next(turn) % 2 if body["temperature"] else 0], {})])

    with ModelServer(guess) as server:
        out = run(server, tmp_path, "vote", "routing", "--size", "4")
    assert "The voters disagreed on 4 of 4 cases." in out
    assert re.search(r"`example_router` \| [34] of 4 \| 0.0 \| 0 \|", out)
