from datetime import UTC, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

import httpx2 as httpx
import pytest
from pydantic import BaseModel

from callboard import Context, Workflow, node
from callboard.web import create_app

BERLIN, PARIS = ZoneInfo("Europe/Berlin"), ZoneInfo("Europe/Paris")
FRIDAY = datetime(2030, 3, 29, 9, tzinfo=BERLIN)  # the clocks change on Sunday
TWICE = datetime(2030, 10, 27, 2, 30, tzinfo=BERLIN, fold=1)


class Trip(BaseModel, frozen=True, strict=True):
    stops: tuple[datetime, ...]
    label: str = "2031-01-01T09:00:00+01:00[Europe/Berlin]"


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (FRIDAY, datetime),
        (TWICE, datetime | None),
        (datetime(2030, 3, 31, 2, 30, tzinfo=BERLIN), datetime),  # a time that the clocks skip
        (Trip(stops=(FRIDAY, FRIDAY.replace(tzinfo=PARIS), datetime(2030, 1, 1))), Trip),
        ({FRIDAY: [TWICE]}, dict[datetime, list[datetime]]),
        ({FRIDAY}, set[datetime]),
        ("2030-03-29T09:00:00+01:00[Europe/Berlin]", str),
    ],
)
async def test_a_step_gives_its_zone_back_live_and_on_replay(runner_for, value, kind):
    def give() -> kind:
        return value

    @node
    async def root(ctx: Context) -> list[str]:
        got = [await ctx.call(give), *await ctx.parallel(ctx.call(give))]
        seen.extend(map(repr, got))
        await ctx.ask("Go on?")
        return []

    seen = []
    waiting = await runner_for(root).run()
    await runner_for(root).answer(waiting.requests[0].id, "yes")
    assert seen == [repr(value)] * 4


async def test_a_zone_passes_along_a_workflow_and_into_the_result(runner_for):
    def first() -> datetime:
        return FRIDAY

    def later(moment: datetime) -> datetime:
        return moment + timedelta(days=3)

    result = await runner_for(Workflow(name="flow", edges=[("START", first, later)])).run()
    assert (result.output.tzinfo, result.output.astimezone(UTC).hour) == (BERLIN, 7)


class Nameless(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month // 4)

    def dst(self, moment):
        return None


@pytest.mark.parametrize("value", [FRIDAY.replace(tzinfo=Nameless()), time(9, tzinfo=BERLIN)])
async def test_a_zone_that_cannot_be_kept_is_refused(runner_for, value):
    def give() -> type(value):
        return value

    assert "would not come back the same" in (await runner_for(give).run()).reason


async def test_a_fixed_offset_needs_no_name(runner_for):
    def give() -> datetime:
        return FRIDAY.astimezone()

    assert (await runner_for(give).run()).output == FRIDAY


async def test_an_input_and_an_answer_keep_their_zones(runner_for):
    @node
    async def root(trip: list[datetime], ctx: Context) -> list[datetime]:
        return [*trip, await ctx.ask("When?", datetime)]

    waiting = await runner_for(root).run([FRIDAY])
    done = await (runner := runner_for(root)).answer(waiting.requests[0].id, TWICE)
    assert repr(done.output) == repr([FRIDAY, TWICE])
    transport = httpx.ASGITransport(create_app(runner, serve=False))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        assert (await http.get(f"/api/runs/{done.run_id}")).json()["output"][0] == "2030-03-29T09:00:00+01:00"
