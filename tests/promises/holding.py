"""A case whose action waited for an approval, before a state's timers and events were live meanwhile.

`python -m tests.promises.holding STORE` stored it with the release of format 1.
"""

import asyncio
import sys

from callboard import SOP, Runner, tool
from callboard.testing import FakeClock


def root(paid):
    @tool(approval=True)
    def pay() -> None:
        paid.append(1)

    waiting = {"events": {"returned": {"do": pay, "to": "PAID"}}, "after": {"3d": "LAPSED"}}
    return SOP(
        "held", initial="OPEN", states={"OPEN": waiting, "PAID": {"final": True}, "LAPSED": {"final": True}}
    )


async def store_it(path):
    async with Runner(root([]), store=path, clock=FakeClock()) as runner:
        assert (await runner.send((await runner.run({})).run_id, "returned")).requests


if __name__ == "__main__":
    asyncio.run(store_it(sys.argv[1]))
