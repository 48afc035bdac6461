"""Whatever a model calls and people answer, money moves once for each time that someone knowingly agreed."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, Blocked, Runner, tool
from callboard.testing import ScriptedModel, call


@settings(max_examples=60)
@given(st.integers(0, 10**6))
async def test_no_call_is_made_again_unless_a_person_agreed_to_a_repeat(seed):
    pick, paid, agreed = random.Random(seed).choice, Counter(), Counter()

    @tool(approval=lambda order: order == "large")
    def pay(order: str) -> str:
        if (fate := pick(["pays", "pays", "raises", "refuses"])) == "refuses":
            raise Blocked("Not now.")
        paid[order] += 1
        assert fate == "pays"
        return "paid"

    def script(prompt):
        calls = [call("pay", order=pick(["small", "large"])) for _ in range(pick([0, 1, 1, 2]))]
        return calls or "Done."

    async with Runner(Agent("desk", model=ScriptedModel(script), tools=[pay]), store="memory") as runner:
        runs = set()
        for _ in range(8):
            if request := pick([*await runner.inbox(), None]):
                answer = pick([True, True, False])
                agreed[request.payload["arguments"]["order"]] += answer and "repeat" in request.payload
                await runner.answer(request.id, answer)
            else:
                runs.add((await runner.run("Refund", session="s")).run_id)
        effects = [effect for run_id in runs for effect in (await runner.get(run_id)).effects]
    recorded = Counter(e.arguments["order"] for e in effects if e.status in ("done", "failed"))
    assert all(paid[order] <= min(1 + agreed[order], recorded[order]) for order in paid)
