import pytest

from callboard import Agent, Artifact, CallboardError, Context, node
from callboard.guardrails import redact
from callboard.testing import ScriptedModel, call
from tests.helpers import stored

PNG = b"\x89PNG" + bytes(range(256)) * 400


async def test_a_file_is_stored_once_and_passed_by_reference(runner_for):
    async def draw(ctx: Context) -> Artifact:
        return await ctx.save_artifact("图.png", PNG)

    @node
    async def report(ctx) -> int:
        chart = await ctx.call(draw)
        await ctx.save_artifact("notes.md", "笔记")
        await ctx.ask("ok?", bool)
        return len(await ctx.read_artifact(chart))

    waiting = await runner_for(report).run()
    runner = runner_for(report)
    assert (await runner.answer(waiting.requests[0].id, True)).output == len(PNG)
    chart, notes = await runner.artifacts(waiting.run_id)
    assert (chart.media_type, notes.media_type, notes.size) == ("image/png", "text/markdown", 6)
    assert await runner.read_artifact(waiting.run_id, chart.id) == PNG
    assert len(str(await stored(runner).entries(waiting.run_id))) < len(PNG) / 10


async def test_another_session_cannot_read_it_and_deletion_takes_it(runner_for):
    async def read(ctx: Context, wanted: str | None = None) -> str:
        return (await ctx.read_artifact(wanted or (await ctx.artifacts())[0])).decode()

    runner = runner_for(read)
    first = await runner.run(session="a", files=[("a.txt", b"private")])
    (file,) = await runner.artifacts(first.run_id)
    assert first.output == (await runner.run(file.id, session="a")).output == "private"
    assert "no artifact" in (await runner.run(file.id, session="b")).reason
    await runner.delete_session("a")
    assert "no artifact" in (await runner.run(file.id, session="a")).reason


@pytest.mark.parametrize("sees", [True, False])
async def test_a_message_carries_files_that_a_model_sees_or_names_to_a_tool(runner_for, tmp_path, sees):
    async def open_file(ctx: Context, artifact: str) -> str:
        return (await ctx.read_artifact(artifact)).decode()

    def script(prompt):
        last = prompt.messages[-1]
        return last.text if last.role == "tool" else call("open_file", artifact=last.text.split()[-1][:-1])

    (tmp_path / "截图.png").write_bytes(PNG)
    model = ScriptedModel(script)
    model.accepts = lambda media_type: sees
    runner = runner_for(Agent("desk", model=model, tools=[open_file], guardrails=[redact()]))
    result = await runner.run("See these", files=[tmp_path / "截图.png", ("log.txt", "崩溃".encode())])
    assert result.output == "崩溃"
    assert [file.name for file in model.prompts[-1].messages[0].files] == ["截图.png"] * sees


async def test_a_reply_to_a_question_carries_files_to_the_waiting_run(runner_for):
    model = ScriptedModel(["A screenshot, please?", call("finish_task", result="seen")])
    runner = runner_for(Agent("clerk", model=model, mode="task"))
    asked = await runner.run("It broke", session="s")
    await runner.run("Here", session="s", files=[("shot.png", PNG)])
    assert [file.name for file in await runner.artifacts(asked.run_id)] == ["shot.png"]
    assert len(model.prompts[-1].messages[-1].files) == 1


@pytest.mark.parametrize("files", [["missing.png"], "one.png", [("../up.txt", b"")], [("a", 5)]])
async def test_a_faulty_attachment_starts_nothing(runner_for, files):
    model = ScriptedModel([])
    with pytest.raises(CallboardError):
        await runner_for(Agent("desk", model=model)).run("hi", files=files)
    assert model.prompts == []
