"""Votes, withdrawals, deadlines and kills race. There is one outcome, and the trail explains it."""

import asyncio
import contextlib
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import SOP, CallboardError, Context, Runner, tool
from callboard.base.errors import LeaseLost
from callboard.stores import open_store
from callboard.testing import FakeClock

PEOPLE = ["li", "wu", "qi", "he"]


class Office:
    def __init__(self, seed):
        self.random, self.clock, self.store = random.Random(seed), FakeClock(), open_store("memory")
        self.books, self.acknowledged, self.commits_left = {}, [], None
        self.need = self.random.choice([1, 2, 2, 3])
        decide = {"assignee": ["a", "b", "c"], "need": self.need, "deadline": "1 working day"}
        reserve = tool(self.booking("reserve"), name="reserve", repeatable=True, undo=self.action("release"))
        states = {
            "VOTE": {
                "decide": decide | {"choices": {"approve": {"do": reserve, "to": "DUE"}, "reject": "NO"}}
            },
            "DUE": {"after": {"1d": {"do": self.action("pay"), "to": "PAID"}}},
            **{name: {"final": True} for name in ("PAID", "NO", "OFF")},
        }
        events = {"withdraw": {"undo": True, "to": "OFF"}}
        self.sop = SOP("claim", initial="VOTE", states=states, events=events, calendar={"zone": "UTC"})
        commit, answer = self.store.commit, self.store.answer

        async def dying(lease, *changes):
            """A killed process writes nothing more, though its last commit may have reached the disk."""
            await self.dawdle()
            if self.commits_left is not None:
                self.commits_left -= 1
                if self.commits_left == -1 and self.random.random() < 0.5:
                    await commit(lease, *changes)
                if self.commits_left < 0:
                    raise LeaseLost("The process died.")
            return await commit(lease, *changes)

        async def racing(request_id, given, key=None):
            await self.dawdle()
            if (is_stored := await answer(request_id, given, key)) and isinstance(given.value, bool):
                self.acknowledged.append((given.by, given.value))
            return is_stored

        self.store.commit, self.store.answer = dying, racing

    async def dawdle(self):
        for _ in range(self.random.choice([0, 0, 1, 3])):
            await self.store.runs(limit=1)

    def booking(self, name):
        async def book(ctx: Context) -> None:
            self.books[ctx.idempotency_key] = name

        return book

    def action(self, name):
        return tool(self.booking(name), name=name, repeatable=True)

    def runner(self):
        return Runner(self.sop, store=self.store, clock=self.clock)

    async def act(self, case, requests):
        pick, runner = self.random.choice, self.runner()
        with contextlib.suppress(CallboardError):
            match (
                pick(["vote"] * 8 + ["pass on", "withdraw", "wait"])
                if requests
                else pick(["withdraw", "wait"])
            ):
                case "vote":
                    await runner.answer(pick(requests).id, pick([True, True, False]), by=pick(PEOPLE))
                case "pass on":
                    await runner.reassign(pick(requests).id, pick(PEOPLE))
                case "withdraw":
                    await runner.send(case, "withdraw", by="ann")
                case "wait":
                    self.clock.advance(hours=pick([2, 30]))
                    await runner.run_due()

    async def live(self):
        runner = self.runner()
        case = (await runner.run({})).run_id
        for _ in range(4):
            self.commits_left, requests = (
                self.random.choice([None, self.random.randrange(8)]),
                await runner.inbox(),
            )
            await asyncio.gather(*(self.act(case, requests) for _ in range(self.random.randint(1, 4))))
        self.commits_left = None
        for _ in range(3):
            await runner.resume(case)
            self.clock.advance(days=5)
        result, trail = await runner.get(case), await runner.audit(case)
        assert (result.status, await runner.inbox()) == ("done", [])
        await runner.close()
        return result.state, trail


def test_there_is_one_outcome_and_the_trail_explains_it():
    seen = set()

    @settings(max_examples=70, deadline=None, derandomize=True, database=None)
    @given(st.integers(0, 10**6))
    def check(seed):
        state, trail = asyncio.run((office := Office(seed)).live())
        moves = [row.rule for row in trail if row.is_move and row.rule != "start"]
        assert (state, moves, list(office.books.values())) in [
            ("PAID", ["choice approve", "after 1d"], ["reserve", "pay"]),
            ("OFF", ["choice approve", "event withdraw"], ["reserve", "release"]),
            ("OFF", ["event withdraw"], []),
            ("NO", ["choice reject"], []),
        ]
        votes = [(row.actor, row.rule == "approved") for row in trail if row.rule in ("approved", "rejected")]
        uncounted = [(row.actor, row.values["answer"]) for row in trail if row.rule == "uncounted"]
        assert sorted(votes + uncounted) == sorted(office.acknowledged)
        assert len(dict(votes)) == len(votes)
        ayes, lapsed = sum(dict(votes).values()), sum(row.rule == "expired" for row in trail)
        if moves[0] == "choice approve":
            assert ayes == office.need
        elif moves[0] == "choice reject":
            noes = len(votes) - ayes
            assert ayes < office.need and (noes >= office.need or 3 - noes - lapsed < office.need)
        seen.update([tuple(moves), *(row.rule for row in trail)])

    check()
    assert len([one for one in seen if isinstance(one, tuple)]) == 4
    assert {"uncounted", "expired", "reassigned", "withdrawn", "undone"} <= seen
