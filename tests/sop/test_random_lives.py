"""A model that answers at random, random events, clock jumps and crashes, against a table of the rules."""

import asyncio
import contextlib
import random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from callboard import SOP, CallboardError, Context, Runner
from callboard.base.errors import LeaseLost
from callboard.stores import open_store
from callboard.testing import FakeClock, ScriptedModel, call

STATES = {
    "NEW": {"next": [{"when": "amount > 0", "do": "record", "to": "TRIAGE"}, {"do": "ask", "to": "ASKED"}]},
    "ASKED": {"events": {"amend": {"fields": ["amount"], "to": "NEW"}}},
    "TRIAGE": {
        "judge": {
            "choices": {
                "pay": {"when": "amount <= 100", "do": "pay", "to": "PAID"},
                "review": {"do": "refer", "to": "REVIEW"},
            },
            "otherwise": {"do": "refer", "to": "REVIEW"},
        }
    },
    "REVIEW": {
        "decide": {"choices": {"approve": {"do": "pay", "to": "PAID"}, "reject": "ASKED"}},
        "events": {"amend": {"fields": ["amount"], "to": "NEW"}, "comment": {"do": "record"}},
        "every": {"24h": {"do": "remind"}},
        "after": {"100h": {"do": "ask", "to": "ASKED"}},
    },
    "PAID": {
        "events": {
            "dispute": {"do": "record", "to": "NEW"},
            "confirm": {"when": "amount > 100", "to": "CLOSED"},
        },
        "after": {"200h": {"do": "archive", "to": "CLOSED"}},
    },
    "CLOSED": {"final": True},
}
# (from, rule, to): the action that it owes, and what must be true of the amount
LEGAL = {
    ("NEW", "next", "TRIAGE"): ("record", lambda amount: amount > 0),
    ("NEW", "next", "ASKED"): ("ask", lambda amount: amount <= 0),
    ("ASKED", "event amend", "NEW"): (None, None),
    ("TRIAGE", "choice pay", "PAID"): ("pay", lambda amount: amount <= 100),
    ("TRIAGE", "choice review", "REVIEW"): ("refer", None),
    ("TRIAGE", "otherwise", "REVIEW"): ("refer", lambda amount: amount > 100),
    ("REVIEW", "choice approve", "PAID"): ("pay", None),
    ("REVIEW", "choice reject", "ASKED"): (None, None),
    ("REVIEW", "event amend", "NEW"): (None, None),
    ("REVIEW", "event comment", "REVIEW"): ("record", None),
    ("REVIEW", "every 24h", "REVIEW"): ("remind", None),
    ("REVIEW", "after 100h", "ASKED"): ("ask", None),
    ("PAID", "event dispute", "NEW"): ("record", None),
    ("PAID", "event confirm", "CLOSED"): (None, lambda amount: amount > 100),
    ("PAID", "after 200h", "CLOSED"): ("archive", None),
}
REPLIES = [
    *({"choice": choice, "reason": "Why not."} for choice in ("pay", "pay", "review", "review", "CLOSED")),
    {"choice": "pay", "reason": ""},
    "I have paid it and closed the case.",
    call("pay"),
]
AMOUNTS = st.sampled_from([50, 500, 0])
# The commit at which the process dies, and whether that one reached the disk.
CRASHES = st.none() | st.tuples(st.integers(0, 6), st.booleans())


class Lives(RuleBasedStateMachine):
    def __init__(self, taken):
        super().__init__()
        self.taken = taken
        self.loop, self.clock, self.store = asyncio.new_event_loop(), FakeClock(), open_store("memory")
        self.effects, self.accepted, self.crash, self.dead = [], set(), None, False
        commit = self.store.commit

        async def dying(*args):
            if self.crash is not None and not self.dead:
                left, is_written = self.crash
                self.crash, self.dead = (left - 1, is_written), left == 0
                if self.dead and is_written:
                    await commit(*args)
            if self.dead:
                raise LeaseLost("The process died.")
            return await commit(*args)

        self.store.commit = dying

    def action(self, name):
        async def act(ctx: Context):
            if self.random.random() < 0.1:
                raise ConnectionError("It did not go through.")
            self.effects.append((name, ctx.idempotency_key))

        return act

    def process(self, work, crash=None):
        """Each call is a new process, which may die. None if it did, or was refused."""
        self.crash, self.dead = crash, False
        runner = Runner(self.sop, store=self.store, model=self.model, clock=self.clock)
        with contextlib.suppress(CallboardError):
            return self.loop.run_until_complete(work(runner))

    @initialize(seed=st.integers(0, 10_000), amount=AMOUNTS, crash=CRASHES)
    def open(self, seed, amount, crash):
        self.random = random.Random(seed)
        self.model = ScriptedModel(lambda _: self.random.choice(REPLIES))
        actions = {name: self.action(name) for name in ("record", "ask", "pay", "refer", "remind", "archive")}
        self.sop = SOP("claim", initial="NEW", case={"amount": int}, states=STATES, actions=actions)
        self.process(lambda runner: runner.run({"amount": amount}), crash)
        self.case = self.loop.run_until_complete(self.store.runs(limit=1))[0].id

    @rule(event=st.sampled_from(["amend", "comment", "dispute", "confirm"]), amount=AMOUNTS, crash=CRASHES)
    def send(self, event, amount, crash):
        fields, id = {"amount": amount} if event == "amend" else {}, f"{event}{self.random.randrange(4)}"
        if self.process(lambda runner: runner.send(self.case, event, fields, id=id), crash):
            self.accepted.add(id)

    @rule(hours=st.sampled_from([1, 24, 30, 99, 250]), serves=st.booleans(), crash=CRASHES)
    def time_passes(self, hours, serves, crash):
        self.clock.advance(hours=hours)
        if serves:
            self.process(lambda runner: runner.run_due(), crash)

    @rule(approves=st.booleans(), crash=CRASHES)
    def person_decides(self, approves, crash):
        for request in self.process(lambda runner: runner.inbox()):
            if request.kind == "approval":
                self.process(lambda runner, r=request: runner.answer(r.id, approves), crash)

    @rule(crash=CRASHES)
    def operator_mends(self, crash):
        """They look up whether a call that was cut off took effect, as `unknown_outcome` asks."""
        result = self.process(lambda runner: runner.resume(self.case), crash)
        for request in result.requests if result else ():
            if request.kind == "unknown_outcome":
                happened = request.payload["idempotency_key"] in [key for _, key in self.effects]
                answer = {"result": None} if happened else "retry"
                self.process(lambda runner, r=request, a=answer: runner.answer(r.id, a))

    @rule()
    def a_busy_week(self):
        """Hypothesis favours short lives of few rules, which seldom get as far as a payment."""
        pick = self.random.choice
        for _ in range(8):
            crash = pick([None, None, (self.random.randrange(7), pick([True, False]))])
            happening, *arguments = pick(
                [
                    (self.send, pick(["amend", "comment"]), pick([50, 500])),
                    (self.send, pick(["dispute", "confirm"]), 0),
                    (self.time_passes, pick([24, 24, 250]), pick([True, False])),
                    (self.person_decides, pick([True, True, False])),
                    (self.operator_mends,),
                ]
            )
            happening(*arguments, crash)
            self.every_move_is_legal_and_its_action_ran_once()

    def owed(self):
        """The actions that the audit trail calls for, provided that each of its moves is legal."""
        trail = self.process(lambda runner: runner.audit(self.case))
        rows = [row for row in trail if row.is_move and row.to is not None]
        state, amount, since, reminded, actions = None, None, 0, -1, []
        for row in rows:
            assert row.from_ == state
            amount = row.fields.get("amount", amount)
            if row.rule != "start":
                action, allows = LEGAL[row.from_, row.rule, row.to]
                assert allows is None or allows(amount)
                assert row.action == action
                self.taken.add((row.from_, row.rule, row.to))
                actions += [action] if action else []
            if row.actor == "timer":
                assert row.time - since >= int(row.rule.split()[1][:-1]) * 3600
            if row.rule == "every 24h":
                assert row.time > reminded
                reminded = row.time
            state, since = row.to, since if row.to == state else row.time
        assert self.process(lambda runner: runner.get(self.case)).state == state
        ids = [row.id for row in rows if row.id]
        assert len(ids) == len(set(ids))
        return actions, set(ids)

    @invariant()
    def every_move_is_legal_and_its_action_ran_once(self):
        owed, _ = self.owed()
        done = [name for name, _ in self.effects]
        assert done[: len(owed)] == owed
        assert len(done) <= len(owed) + 1  # one may be cut off before it is recorded

    def teardown(self):
        try:
            for _ in range(40 if hasattr(self, "case") else 0):
                self.operator_mends(None)
                result = self.process(lambda runner: runner.get(self.case))
                if result.status != "failed" and all(r.kind == "approval" for r in result.requests):
                    owed, ids = self.owed()
                    assert [name for name, _ in self.effects] == owed
                    assert self.accepted <= ids
                    break
            else:
                assert not hasattr(self, "case"), "the case is wedged"
        finally:
            self.loop.run_until_complete(self.store.close())
            self.loop.close()


def test_no_transition_is_illegal_and_no_action_is_skipped_or_repeated():
    taken = set()
    run_state_machine_as_test(
        lambda: Lives(taken), settings=settings(max_examples=60, stateful_step_count=15)
    )
    assert taken == set(LEGAL)
