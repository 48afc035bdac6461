"""How deep a JSON value from outside may be.

Python's own parser gives up at a depth that depends on the caller's stack, and Pydantic's at 200, so a value
that one of them took could still break a later step, or the replay.
"""

from typing import Any

from callboard.core.errors import CallboardError

DEEPEST = 100
TOO_DEEP = f"is nested more than {DEEPEST} levels deep"
_CONTAINERS = (dict, list, tuple)


def too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(DEEPEST):
        if not level:
            return False
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        # By identity, or a value that holds itself twice would double at each level.
        level = list({id(item): item for item in inner if isinstance(item, _CONTAINERS)}.values())
    return bool(level)


def refuse_deep(value: Any, what: str) -> None:
    if too_deep(value):
        raise CallboardError(f"{what} {TOO_DEEP}. Flatten it, or give it as text.")
