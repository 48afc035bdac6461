"""What a campaign did, and what it found."""

import time
from collections import Counter

from tests.faults.hostile.apps import app_of

SEEN = {"made": "effects", "undone": "undos", "agreed": "repeats agreed to", "asked": "requests answered"}


class Report:
    def __init__(self):
        self.faults, self.seen, self.broken = Counter(), Counter(), []
        self.began = time.monotonic()

    @property
    def seconds(self):
        return round(time.monotonic() - self.began)

    def add(self, customer, ledger, problems):
        self.seen.update(["customers", *(SEEN[line["kind"]] for line in ledger.read(*SEEN))])
        where = {"seed": customer, "app": app_of(customer), "ledger": str(ledger.path)}
        self.broken += [where | {"problem": problem} for problem in problems]

    def tally(self):
        faults = {"faults": self.faults.total(), "by kind": dict(sorted(self.faults.items()))}
        return {"seconds": self.seconds, **faults, **self.seen, "broken": self.broken}
