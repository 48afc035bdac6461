from callboard import Context, node
from callboard.web import create_app
from tests.cluster import serving as workers
from tests.helpers import stored
from tests.web.served import Api, desk, said, serving

cluster = workers.cluster


async def test_the_api_starts_follows_answers_and_forks_what_workers_run(cluster):
    paid = []
    async with serving(create_app(cluster(desk(paid)), serve=False)) as url, Api.at(url) as api:
        run = await api.say("refund")
        await api.post(f"requests/{run['requests'][0]['id']}/answer", value=True)
        assert said(await api.to_rest(run["id"], after=run["seq"])) == [("desk", "Result: 已退款 9")]
        forked = await api.post(f"runs/{run['id']}/fork", path="desk/turn:1/refund", output="免了")
        assert said(await api.to_rest(forked["run"]["id"]))[-1] == ("desk", "Result: 免了")
        assert len((await api.get("sessions"))["items"]) == 2
    assert paid == [9]


async def test_a_fork_warns_of_the_effects_in_child_runs(cluster):
    async def mail(number: int) -> int:
        return number

    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    @node
    async def campaign(ctx: Context, count: int) -> int:
        return await ctx.call(total, await ctx.map(mail, range(count), concurrency=50))

    runner = cluster(campaign)
    run = await runner.run(100)
    assert await stored(runner).children(run.run_id)
    before, after = [await runner.repeats(run.run_id, path) for path in ("campaign", "campaign/total")]
    assert (len(before), len(after)) == (101, 1)
    assert (await runner.fork(run.run_id, "campaign/total")).output == run.output
