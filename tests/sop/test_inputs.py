"""What reaches a case besides its listed fields: notes, files, and changes while a person decides."""

import pytest

from callboard import SOP, Artifact, CallboardError, Context

END = {"final": True}
SHOT = ("屏幕.png", b"pixels")


async def test_any_event_may_carry_a_note_for_the_trail(tickets, runner_for):
    runner = runner_for(tickets.sop())
    case = (await runner.run(tickets.case)).run_id
    with pytest.raises(CallboardError, match="no field 'user_id'"):
        await runner.send(case, "resolved", {"note": "已修复", "user_id": "u2"})
    assert (await runner.send(case, "resolved", {"note": "已修复"})).state == "RESOLVED"
    assert (await runner.audit(case))[-1].reason == "已修复"
    assert "note" not in (await runner.send(case, "confirmed")).output


@pytest.mark.parametrize("input", [{"text": "hi"}, '{"text": "hi"}', "hi"])
async def test_files_fill_a_new_cases_fields(runner_for, input):
    async def look(shot: Artifact, ctx: Context) -> dict:
        return {"seen": (await ctx.read_artifact(shot)).decode()}

    states = {"NEW": {"next": {"do": look, "to": "END"}}, "END": END}
    sop = SOP("s", initial="NEW", message="text", case={"text": str, "shot": "file"}, states=states)
    runner = runner_for(sop)
    output = (await runner.run(input, files=[SHOT])).output
    assert (output["text"], output["shot"]["name"], output["seen"]) == ("hi", "屏幕.png", "pixels")
    with pytest.raises(CallboardError, match=r"no field for b\.txt"):
        await runner.run(input, files=[SHOT, ("b.txt", b"")])


async def test_without_a_field_for_it_a_file_stays_with_the_case(runner_for):
    runner = runner_for(SOP("s", initial="END", message="text", states={"END": END}))
    result = await runner.run('{"text": "hi"}', files=[SHOT])
    assert result.output == {"text": "hi"}
    (artifact,) = await runner.artifacts(result.run_id)
    assert artifact.id in (await runner.run("hi", files=[SHOT])).output["text"]


async def test_a_decision_is_about_the_case_as_a_timer_left_it(runner_for, clock):
    def add_fee(amount: int) -> dict:
        return {"amount": amount + 100}

    decide = {"assignee": "clerk", "deadline": "90m", "then": {"assignee": "cfo", "deadline": "2h"}}
    review = {"decide": decide | {"choices": {"approve": "PAID", "reject": "NO"}}}
    states = {"REVIEW": review | {"every": {"1h": {"do": add_fee}}}, "PAID": END, "NO": END}
    runner = runner_for(SOP("s", initial="REVIEW", states=states), clock=clock)
    (first,) = (await runner.run({"amount": 1})).requests

    async def after(minutes):
        clock.advance(minutes * 60)
        (result,) = await runner.run_due()
        return result

    (second,) = (await after(60)).requests
    assert (second.payload["case"], second.deadline) == ({"amount": 101}, first.deadline)
    with pytest.raises(CallboardError, match="no longer open"):
        await runner.answer(first.id, True)
    await after(30)
    (third,) = (await after(30)).requests
    assert (third.payload["case"], third.assignee) == ({"amount": 201}, "cfo")
    await after(60)
    assert (await after(30)).state == "NO"  # however often it changed, the deadline held
