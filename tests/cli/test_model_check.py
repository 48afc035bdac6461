import json

import pytest
from click.testing import CliRunner

from callboard.cli import cli
from tests.models.server import ModelServer, chat, error


def able(body):
    tools = [tool["function"] for tool in body.get("tools", ())]
    if tools and body["messages"][-1]["role"] == "user":
        return chat(
            calls=[(t["name"], dict.fromkeys(t["parameters"].get("required", ()), "x")) for t in tools]
        )
    return chat('{"city": "Hangzhou", "kilograms": 3}' if "response_format" in body else "你好")


@pytest.fixture
def check(monkeypatch):
    def run(response, *more):
        with ModelServer(response) as server:
            monkeypatch.setenv("DEEPSEEK_BASE_URL", server.url)
            monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-private")
            return CliRunner().invoke(cli, ["check", "--model", "deepseek:deepseek-flash", *more]), server

    return run


def test_a_model_that_works_passes_with_its_cost(check):
    result, server = check(able)
    assert result.exit_code == 0, result.output
    assert (
        f"6 of 6 work. {len(server.requests)} calls, {10 * len(server.requests)} tokens in" in result.output
    )
    assert "$0.0" in result.output


def test_each_fault_comes_with_its_fix(check, capfd):
    result, _ = check(chat("Only words"), "--json")
    fixes = {
        each["name"]: each["fix"]
        for each in json.loads(capfd.readouterr().out)["checks"]
        if each["status"] != "ok"
    }
    assert result.exit_code == 1 and list(fixes) == ["two tools", "typed output", "hand-over"]
    assert 'tools="grammar"' in fixes["two tools"] and 'output="tool"' in fixes["typed output"]


def test_a_wrong_key_costs_one_call_and_is_not_shown(check):
    result, server = check(error(401, "Bad key sk-private"))
    assert (result.exit_code, len(server.requests), result.output.count("skipped")) == (1, 1, 5)
    assert "DEEPSEEK_API_KEY" in result.output and "sk-private" not in result.output


@pytest.mark.parametrize("arguments", [[], ["support", "--model", "vllm:m"]])
def test_it_takes_an_app_or_a_model(arguments):
    result = CliRunner().invoke(cli, ["check", *arguments])
    assert result.exit_code == 2 and "either an APP" in result.output
