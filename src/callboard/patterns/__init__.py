"""Ready ways to compose nodes. Each returns a node, so they nest freely."""

from callboard.outline.types import Failure
from callboard.patterns._chain import chain, gate
from callboard.patterns._critic import Verdict
from callboard.patterns._orchestrate import orchestrate
from callboard.patterns._orchestrate.plan import Brief, Plan, Task
from callboard.patterns._parallel import fan_out, parallel
from callboard.patterns._refine import Refined, refine
from callboard.patterns._route import route
from callboard.patterns._vote import Voted, vote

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
