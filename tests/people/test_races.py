from collections import Counter

from callboard import Context, node, tool
from tests.helpers import append, lines, python

APPROVER = """
import asyncio, sys
from callboard import CallboardError, Runner
from tests.people.test_races import refund

async def main():
    async with Runner(refund, store="runs.db") as runner:
        while request_id := (await asyncio.to_thread(sys.stdin.readline)).strip():
            try:
                print((await runner.answer(request_id, True)).status, flush=True)
            except CallboardError as error:
                print("refused" if "already answered" in str(error) else error, flush=True)

asyncio.run(main())
"""


@tool(approval=True)
def pay(ctx: Context) -> None:
    append("paid", ctx.run_id)


@node
async def refund(ctx):
    await ctx.call(pay)


async def test_in_200_races_of_three_processes_the_approved_action_runs_once(runner_for, tmp_path):
    runner = runner_for(refund)
    requests = [(await runner.run()).requests[0] for _ in range(200)]
    approvers = [python("-c", APPROVER, cwd=tmp_path, stdin=-1) for _ in range(3)]
    try:
        for number, request in enumerate(requests):
            for approver in approvers[number % 3 :] + approvers[: number % 3]:
                print(request.id, file=approver.stdin, flush=True)
            assert sorted(one.stdout.readline().strip() for one in approvers) == [
                "done",
                "refused",
                "refused",
            ]
    finally:
        for approver in approvers:
            approver.communicate()
    assert Counter(lines(tmp_path / "paid")) == {request.run_id: 1 for request in requests}
