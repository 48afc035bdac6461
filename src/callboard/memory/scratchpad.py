"""A plan and notes that an agent keeps outside its messages, where no trimming can lose them."""

from collections.abc import Iterable
from typing import Any

from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.state import RESERVED
from callboard.memory.base import Memory
from callboard.tools.tool import tool

SCRATCHPAD = RESERVED + "scratchpad"
_MOST_CHARACTERS = 1500
_MOST_NOTES = 20


def _write(ctx: Context, change: dict[str, str]) -> str:
    if any(len(text) > _MOST_CHARACTERS for text in change.values()):
        raise CallboardError(
            f"That is too long for the scratchpad. Keep it under {_MOST_CHARACTERS} characters."
        )
    ctx._step.extra["scratchpad"] = change
    if ctx._step.shared:  # in the session's conversation, the pad outlives the run
        ctx.state.apply(SCRATCHPAD, lambda pad: with_changes(pad, [change]), {})
    return "Saved."


@tool(repeatable=True)
def update_plan(plan: str, ctx: Context) -> str:
    """Replace your plan: the steps, and which are done."""
    return _write(ctx, {"plan": plan})


@tool(repeatable=True)
def add_note(note: str, ctx: Context) -> str:
    """Note a finding or a requirement that you must not forget."""
    return _write(ctx, {"note": note})


def with_changes(pad: dict[str, Any], changes: Iterable[dict[str, str]]) -> dict[str, Any]:
    plan, notes = pad.get("plan", ""), list(pad.get("notes", []))
    for change in changes:
        plan = change.get("plan", plan)
        notes += [change["note"]] if "note" in change else []
    return {"plan": plan, "notes": list(dict.fromkeys(notes))[-_MOST_NOTES:]}


class Scratchpad(Memory):
    """Gives the agent `update_plan` and `add_note`, and always shows it its plan and last 20 notes."""

    tools = (update_plan, add_note)
