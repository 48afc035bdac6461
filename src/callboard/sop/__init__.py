"""Standard operating procedures: state machines that code enforces, one case to a run."""

from callboard.sop.migrating import Migration
from callboard.sop.procedure import SOP
from callboard.sop.views import Case, Transition

__all__ = ["SOP", "Case", "Migration", "Transition"]
