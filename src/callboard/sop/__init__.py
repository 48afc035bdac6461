"""Standard operating procedures: state machines that code enforces, one case to a run."""

from callboard.sop.cases import Case, Transition
from callboard.sop.migration import Migration
from callboard.sop.procedure import SOP

__all__ = ["SOP", "Case", "Migration", "Transition"]
