"""Try to make an effect happen twice, or go unrecorded: python -m tests.faults.hostile FAULTS [SEED].

Kills and outages are mixed with a careless model, a customer who sends twice, racing approvers, timeouts,
Stop, forks and changed code. Then the faults end, and the outside ledger must show that:

- no guarded effect happened twice unless a person was shown the repeat, and no `once=` key did at all;
- every effect is in some run's `Result.effects`, with a status that does not deny it;
- every run has come to an end.

With --consent it is a conversation, and no effect may lack its sign-in, its rules or a yes of its own.

It prints a tally, and exits with 1 if a promise is broken. The ledger and store of such a customer are kept.
A seed fixes the dice, but not how threads and processes interleave, so a failure may take a few tries.
"""

import argparse
import asyncio
import json
import logging
import math
import sys

from tests.faults.hostile import consent, embedded
from tests.faults.hostile.report import Report

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("faults", type=int)
parser.add_argument("seed", type=int, nargs="?", default=1)
parser.add_argument("--cluster", action="store_true", help="on a PostgreSQL and a Temporal of its own")
parser.add_argument("--consent", action="store_true", help="against the rules of a conversation")
parser.add_argument("--seconds", type=float, default=math.inf, help="take no new customer after this long")
options, report = parser.parse_args(), Report()


def is_enough():
    return report.faults.total() >= options.faults or report.seconds >= options.seconds


logging.disable(logging.CRITICAL)
if options.cluster:
    from tests.faults.hostile import cluster

    asyncio.run(cluster.on_own_servers(report, is_enough, options.seed))
else:
    (consent if options.consent else embedded).campaign(report, is_enough, options.seed)
print(json.dumps(report.tally()))
sys.exit(bool(report.broken))
