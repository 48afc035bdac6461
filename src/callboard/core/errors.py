"""Every error that Callboard raises on purpose."""


class CallboardError(Exception):
    """A mistake that the caller can mend. The message names the cause and the fix."""


class StoreError(CallboardError):
    """The store cannot be opened, read or written."""


class LeaseLost(StoreError):
    """Another process took the session over, so this one may no longer write to it."""


class StepError(CallboardError):
    """A step failed with an exception that cannot be rebuilt from the journal."""


class Rejected(CallboardError):
    """A person refused a call that needs approval."""


class RunFault(CallboardError):
    """A failure that no model can mend, so it passes through agents and fails the run."""
