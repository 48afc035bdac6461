"""What goes into either interpreter, and what comes out."""

from dataclasses import dataclass, field

MAX_PRINTED = 1 << 20  # bytes, after which the code is stopped
MAX_FILES = 20
MAX_FILE_BYTES = 20 << 20  # of all that it gives back
TOO_MUCH_OUTPUT = f"Stopped: it printed more than {MAX_PRINTED >> 20} MB."


@dataclass(frozen=True)
class Job:
    code: str
    files: dict[str, bytes]
    seconds: float
    memory: int

    @property
    def too_slow(self) -> str:
        return f"Stopped: it ran for more than {self.seconds:g} s."


@dataclass(frozen=True)
class Outcome:
    output: str
    error: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
