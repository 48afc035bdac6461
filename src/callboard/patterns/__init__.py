"""Ready ways to compose nodes. Each returns a node, so they nest freely."""

from callboard.patterns.fanning import fan_out
from callboard.workflow.event import Failure

__all__ = ["Failure", "fan_out"]
