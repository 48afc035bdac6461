"""Ready ways to compose nodes. Each returns a node, so they nest freely."""

from callboard.patterns.chaining import chain, gate
from callboard.patterns.fanning import fan_out
from callboard.patterns.feedback import Verdict
from callboard.patterns.refining import Refined, refine
from callboard.patterns.routes import route
from callboard.patterns.sections import parallel
from callboard.patterns.voting import Voted, vote
from callboard.workflow.event import Failure

__all__ = [
    "Failure",
    "Refined",
    "Verdict",
    "Voted",
    "chain",
    "fan_out",
    "gate",
    "parallel",
    "refine",
    "route",
    "vote",
]
