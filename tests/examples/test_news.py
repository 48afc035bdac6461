import pytest

from callboard.examples.news.agent import root_agent
from callboard.testing import ScriptedModel

GOOD = "The Gotthard Base Tunnel opened in 2016. It is 57 km long and took 17 years. Angela Merkel was at it."
NAMES = {"people": ["Angela Merkel", "Ada Lovelace"], "organisations": [], "places": ["Gotthard Base Tunnel"]}


def newsroom(*translations):
    left = iter(translations)

    def script(prompt):
        if prompt.system.startswith("Translate"):
            return next(left)
        return NAMES if prompt.output_schema else "A tunnel opened."

    return ScriptedModel(script)


async def test_a_translation_that_drops_a_number_is_repaired_and_invented_names_are_left_out(runner_for):
    model = newsroom(GOOD.replace("57", "many"), GOOD)
    result = await runner_for(root_agent, model=model).run("gotthard")
    assert "leaves out these numbers: 57" in model.prompts[1].messages[0].text
    assert "People: Angela Merkel\n" in result.output and result.output.endswith(GOOD)


async def test_an_english_file_is_not_translated(runner_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "新闻.txt").write_text(GOOD, encoding="utf-8-sig")
    runner = runner_for(root_agent, model=newsroom())
    assert "never read as a path" in (await runner.run("新闻.txt")).reason
    result = await runner.run("Report on this", files=["新闻.txt"])
    assert result.output.startswith("Summary: A tunnel opened.") and result.usage.model_calls == 2


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("change6", "This is not English"),
        ("hello", "try a sample: change6, gotthard, webb"),
        ("../elsewhere.txt", "never read as a path"),
    ],
)
async def test_what_cannot_be_reported_on_says_why(runner_for, message, reason):
    result = await runner_for(root_agent, model=newsroom("还是中文", "还是中文")).run(message)
    assert result.status == "failed" and reason in result.reason
