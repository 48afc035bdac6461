"""Ready ways to compose nodes. Each returns a node, so they nest freely."""

from callboard.patterns.chaining import chain, gate
from callboard.patterns.fanning import fan_out
from callboard.patterns.feedback import Verdict
from callboard.patterns.orchestrating import orchestrate
from callboard.patterns.refining import Refined, refine
from callboard.patterns.routes import route
from callboard.patterns.sections import parallel
from callboard.patterns.voting import Voted, vote
from callboard.planning.plan import Brief, Plan, Task
from callboard.workflow.event import Failure

__all__ = [
    "Brief",
    "Failure",
    "Plan",
    "Refined",
    "Task",
    "Verdict",
    "Voted",
    "chain",
    "fan_out",
    "gate",
    "orchestrate",
    "parallel",
    "refine",
    "route",
    "vote",
]
