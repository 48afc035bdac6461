"""A procedure as a Mermaid state diagram."""

import re

from callboard.sop.checks import Arrow, arrows
from callboard.sop.procedure import SOP
from callboard.workflow.mermaid import draw, escape

_PLAIN = re.compile(
    r"(?!(s\d+|state|note|class|classdef|style|direction|scale|hide|as|end|click|default)$)[a-z]\w*"
)
_SIGNS = {">=": "≥", "<=": "≤", "!=": "≠", "==": "="}


@draw.register
def _(sop: SOP) -> str:
    states = sop._definition["states"]
    ids = {n: n if n.isascii() and _PLAIN.fullmatch(n.lower()) else f"s{i}" for i, n in enumerate(states)}
    lines = [f'state "{escape(name)}" as {own}' for name, own in ids.items() if own != name]
    lines.append(f"[*] --> {ids[sop._definition['initial']]}")
    for name, state in states.items():
        for arrow in arrows(state):
            line = f"{ids[name]} --> {ids[arrow.way.get('to', name)]}"
            lines.append(f"{line}: {label}" if (label := _label(arrow)) else line)
        if state.get("final"):
            lines.append(f"{ids[name]} --> [*]")
    return "\n  ".join(["stateDiagram-v2", *lines])


def _label(arrow: Arrow) -> str:
    guard = re.sub("|".join(_SIGNS), lambda sign: _SIGNS[sign[0]], arrow.way.get("when", ""))
    parts = [escape(arrow.trigger.replace(":", "")).strip()]
    if guard:
        parts.append(
            f"[{re.sub(r'#(39|40|41|61|8800|8804|8805);', lambda m: chr(int(m[1])), escape(guard))}]"
        )
    if "do" in arrow.way:
        parts.append(f"/ {escape(arrow.way['do'])}")
    return " ".join(filter(None, parts))
