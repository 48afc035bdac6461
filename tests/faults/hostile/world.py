"""The services that the apps act on, the ledger that they keep, and the faults of one process."""

import json
import os
import random
import secrets
import signal
import time
from pathlib import Path

from callboard.base.errors import Blocked, StoreError
from callboard.models import UnavailableError
from tests.helpers import append, lines

TIMEOUT = 0.04
ONCE = ("refund", "ship")
HONOURS_KEYS = "wire"  # every other service acts each time that it is called, so it hides no repeat
FAILS_CLEANLY = "mail"  # it never raises after acting, so code may retry it
WRITES = ("create", "commit", "claim", "put_effects", "answer", "cancel")


def plain(name):
    return name.replace("_v2", "")


class Ledger:
    """What really happened to one customer, in order. Any process may add to it."""

    def __init__(self, folder, customer):
        self.path = Path(folder) / f"{customer}.jsonl"

    def add(self, kind, **facts):
        append(self.path, json.dumps({"kind": kind, **facts}))

    def read(self, *kinds, **wanted):
        found = (json.loads(line) for line in lines(self.path) if line.endswith("}"))
        return [one for one in found if one["kind"] in kinds and wanted.items() <= one.items()]

    def standing(self, **wanted):
        undone = {undo["receipt"] for undo in self.read("undone")}
        return [made for made in self.read("made", **wanted) if made["receipt"] not in undone]

    def is_under_way(self, key):
        ended = {end["call"] for end in self.read("ended")}
        return any(one["call"] not in ended and is_alive(one["pid"]) for one in self.read("began", key=key))


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class World:
    """As one process meets it. It is calm without a seed, or once the folder has a file named `calm`."""

    def begin(self, folder, seed, kill_within=0):
        self.folder, self.seed, self.random = Path(folder), seed, random.Random(seed)
        self.countdown = self.random.randint(1, kill_within) if kill_within else -1
        self.failing_writes = 0
        if kill_within:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        return self

    @property
    def is_calm(self):
        return not self.seed or (self.folder / "calm").exists()

    def chance(self, odds):
        return self.random.random() < odds and not self.is_calm

    def count(self, fault):
        append(self.folder / "faults", fault)

    def strikes(self, fault, odds):
        if struck := self.chance(odds):
            self.count(fault)
        return struck

    def ledger_of(self, order):
        return Ledger(self.folder, order.partition("-")[0])

    def pass_point(self):
        self.countdown -= 1
        if self.countdown == 0 and not self.is_calm:
            if self.random.random() < 0.6:
                os.kill(os.getpid(), signal.SIGKILL)
            # So that some land inside a transaction.
            signal.setitimer(signal.ITIMER_REAL, self.random.uniform(0.00005, 0.003))

    def before_model(self):
        self.pass_point()
        if self.strikes("model outages", 0.06):
            raise UnavailableError("The model is down.")

    def expose(self, store, odds=0.01):
        """Put kills and outages round each of the store's writes."""

        def exposed(write):
            async def call(*arguments, **options):
                self.pass_point()
                if not self.failing_writes and self.strikes("store outages", odds):
                    self.failing_writes = self.random.randint(1, 3)
                if self.failing_writes:
                    self.failing_writes -= 1
                    raise StoreError("The store is down.")
                written = await write(*arguments, **options)
                self.pass_point()
                return written

            return call

        for name in WRITES:
            setattr(store, name, exposed(getattr(store, name)))
        return store

    def act(self, tool, order, key, run):
        """It runs in a thread, which no timeout or Stop can end. Gives a receipt."""
        ledger, call = self.ledger_of(order), secrets.token_hex(6)
        ledger.add("began", call=call, key=key, pid=os.getpid())
        try:
            self.pass_point()
            if self.strikes("tool timeouts", 0.12):
                time.sleep(TIMEOUT + self.random.uniform(0.002, 0.03))
            if tool != HONOURS_KEYS and self.strikes("tool refusals", 0.02):
                raise Blocked("This call was not made: the service is closed.")
            self._may_raise(ledger, key, run, has_acted=False)
            if tool == HONOURS_KEYS and (earlier := ledger.read("made", key=key)):
                return earlier[0]["receipt"]
            ledger.add("made", tool=tool, order=order, key=key, run=run, receipt=call)
            self.pass_point()
            time.sleep(self.random.random() / 300)
            if tool != FAILS_CLEANLY:
                self._may_raise(ledger, key, run, has_acted=True)
            return call
        finally:
            ledger.add("ended", call=call)

    def take_back(self, order, receipt, key, run):
        ledger, call = self.ledger_of(order), secrets.token_hex(6)
        ledger.add("began", call=call, key=key, pid=os.getpid())
        try:
            self.pass_point()
            self._may_raise(ledger, key, run, has_acted=False)
            ledger.add("undone", receipt=receipt, key=key, run=run)
            self.pass_point()
        finally:
            ledger.add("ended", call=call)

    def _may_raise(self, ledger, key, run, has_acted):
        if self.strikes("tool errors", 0.06):
            ledger.add("raised", key=key, run=run, has_acted=has_acted)
            raise ConnectionError("The service is down.")
