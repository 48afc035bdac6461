import pytest

from callboard import Runner
from callboard.examples.reviews import root_agent
from callboard.testing import ScriptedModel
from tests.helpers import python


def script(prompt):
    said = prompt.messages[0].text
    if prompt.output_schema is None:
        return f"about {said.splitlines()[0]}"
    return "no JSON" if said == "?" else f'{{"sentiment": "{"negative" if "差" in said else "positive"}"}}'


async def test_a_users_table_is_counted_by_code_and_summed_up(runner_for, tmp_path):
    (tmp_path / "评论.csv").write_bytes("编号;评论\n1;很好用\n2;太差了\n3;?\n".encode("gbk"))
    runner = runner_for(root_agent, model=ScriptedModel(script))
    assert (await runner.run("Sum up", files=[tmp_path / "评论.csv"])).output.splitlines() == [
        "Reviews: 3 (1 positive, 1 negative, 0 neutral, 1 unread).",
        "Praise: about - 很好用",
        "Complaints: about - 太差了",
    ]
    assert (await runner.run("sample")).output.startswith("Sample data. Reviews: 10 (")
    assert (await runner.run("太差了")).output == "negative"
    assert (await runner.run("", files=[("a.csv", b"x,y\n1,2\n")])).reason.startswith("a.csv has no column")


async def test_a_message_is_never_a_path(runner_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hr.csv").write_text("comment\nPRIVATE\n")
    runner = runner_for(root_agent, model=(model := ScriptedModel(script)))
    for path in ("hr.csv", str(tmp_path / "hr.csv"), "missing.csv"):
        assert "never read as a path" in (await runner.run(path)).reason
    assert not model.prompts


def test_the_operator_may_name_a_file(tmp_path):
    (tmp_path / "my table.csv").write_text("review,stars\n,1\n")
    command = python("-m", "callboard", "run", "reviews", "-m", "my table.csv", cwd=tmp_path)
    assert "That table holds no reviews." in command.communicate()[0]


@pytest.mark.local_model
async def test_it_runs_on_the_local_model(tiny_model):
    async with Runner(root_agent, store="memory", model=tiny_model) as runner:
        result = await runner.run("The lid broke after two days. Awful.")
    assert result.status == "done" and result.output in ("positive", "negative", "neutral")
