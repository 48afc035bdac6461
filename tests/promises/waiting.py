"""A waiting run of each kind. `python -m tests.promises.waiting` stores them in today's format.

Stored runs replay this code, so add to it, but change nothing that is here.
"""

import asyncio
from pathlib import Path

from callboard import Context, Runner, node
from callboard.people import Assign
from callboard.stores.sqlite_schema import MIGRATIONS
from callboard.testing import FakeClock, call
from tests.faults.apps import APPS, World

STORES = Path(__file__).with_name("stores")


def roots(world):
    async def transfer(ctx: Context) -> str:
        await world.act("transfer", ctx.idempotency_key)
        return "transferred"

    @node
    async def crashed(ctx, text: str):
        return await ctx.call(transfer)

    @node
    async def forms(ctx, text: str):
        ctx.state["topic"] = "退款"
        answers = await ctx.parallel(
            ctx.ask("Size?", choices=["S", "L"], assign=Assign("lead", deadline="1d", then="remind")),
            ctx.approve("Offer?", {"discount": 30}),
            ctx.correct("Letter", "草稿"),
            ctx.break_tie("Which?", ["甲", "乙"]),
            ctx.sleep(3600),
        )
        file = await ctx.read_artifact((await ctx.artifacts())[0])
        return [answers[0], answers[1].value, *answers[2:4], file.decode(), ctx.state["topic"]]

    def clerk(prompt):
        said = [message.text for message in prompt.messages if message.role == "user"]
        return call("finish_task", result=said[-1]) if said[1:] else "订单号？"

    def desk(prompt):
        texts = [message.text for message in prompt.messages if message.text]
        return " / ".join(texts) if prompt.messages[-1].role == "tool" else call("clerk", request="find")

    talk = world.agent("talk", desk, sub_agents=[world.agent("clerk", clerk, mode="task")])
    return {root.name: root for root in [crashed, forms, talk, *(build(world) for build in APPS.values())]}


class Hanging(World):
    async def act(self, name, key):
        if name == "transfer":
            await asyncio.sleep(3600)


async def store_them(path):
    for name, root in roots(Hanging()).items():
        async with Runner(root, store=path, clock=FakeClock()) as runner:
            input = {} if name == "procedure" else "你好"
            files = [("附件.txt", "内容".encode())] * (name == "forms")
            if name == "crashed":
                await runner.start(input, session=name, key=name)
                await asyncio.sleep(1)
            else:
                assert (await runner.run(input, session=name, key=name, files=files)).status == "waiting"


if __name__ == "__main__":
    path = STORES / f"format-{len(MIGRATIONS)}.db"
    assert not path.exists(), f"{path} exists, and must never change."
    asyncio.run(store_them(path))
