"""A procedure as a Mermaid state diagram."""

import re

from callboard.sop.checks import Arrow, arrows
from callboard.sop.procedure import SOP
from callboard.workflow.mermaid import escape

# Names that Mermaid or JavaScript has a use for. After a label that ends in "direction", so is one like TBD.
_RESERVED = re.compile(
    r"s\d+|as|class(def)?|click|default|direction|end|hide|href|note|scale|state(diagram)?|style"
    r"|acc(title|descr)|root(_start|_end)?|constructor|tostring|valueof|(tb|bt|rl|lr).*",
    re.IGNORECASE,
)
_SIGNS = {">=": "≥", "<=": "≤", "!=": "≠", "==": "="}
_HARMLESS = re.compile("|".join(f"#{ord(sign)};" for sign in "'()=≠≤≥"))


def state_diagram(sop: SOP) -> str:
    states = sop._definition["states"]
    ids = {name: name if _is_plain(name) else f"s{number}" for number, name in enumerate(states)}
    lines = [f'state "{escape(name)}" as {own}' for name, own in ids.items() if own != name]
    lines.append(f"[*] --> {ids[sop._definition['initial']]}")
    for name, state in states.items():
        for arrow in arrows(state):
            line = f"{ids[name]} --> {ids[arrow.way.get('to', name)]}"
            lines.append(f"{line}: {label}" if (label := _label(arrow)) else line)
        if state.get("final"):
            lines.append(f"{ids[name]} --> [*]")
    return "\n  ".join(["stateDiagram-v2", *lines])


def _is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not _RESERVED.fullmatch(name)


def _label(arrow: Arrow) -> str:
    guard = re.sub("|".join(_SIGNS), lambda sign: _SIGNS[sign[0]], arrow.way.get("when", ""))
    parts = [escape(arrow.trigger.replace(": ", " ")).strip()]
    if guard:
        parts.append(f"[{_HARMLESS.sub(lambda code: chr(int(code[0][1:-1])), escape(guard))}]")
    if "do" in arrow.way:
        parts.append(f"/ {escape(arrow.way['do'])}")
    return " ".join(filter(None, parts))
