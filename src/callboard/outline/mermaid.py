"""Any node as a Mermaid flowchart."""

import itertools
import re

from callboard.core.node import Node
from callboard.outline.parts import END, ITSELF, START, outline_of
from callboard.outline.rules import rules_of

_SHAPES = {"agent": '(["{}"])', "tool": '["{}"]'}
# Mermaid reads HTML, Markdown, icons and formulas even inside quotes, so only harmless signs are kept.
# It also takes any line that holds "direction LR" for a command.
_SIGNS = re.compile(r"(?<![^\W_])[_.-]|[_.-](?![^\W_])|[^\w ,_.-]|(?i:(?<=direction) (?=TB|TD|BT|RL|LR))")


def escape(text: str) -> str:
    return _SIGNS.sub(lambda sign: f"#{ord(sign[0])};", " ".join(text.split())) or " "


def flowchart(root: Node) -> str:
    lines, new_ids = ["flowchart TD"], (f"n{number}" for number in itertools.count())

    def add(node: Node, name: str, note: str, above: tuple[Node, ...], indent: str) -> str:
        """Draw a node with all that it is made of, and return its id."""
        own_id, outline = next(new_ids), outline_of(node)
        is_framed = node not in above and any(source == START for source, _, _ in outline.arrows)
        texts = [escape(text) for text in (name or node.name, outline.caption, note, *rules_of(node)) if text]
        if is_framed:
            lines.append(f'{indent}subgraph {own_id}["{" · ".join(texts)}"]')
        else:
            lines.append(indent + own_id + _SHAPES.get(node.kind, '[["{}"]]').format("<br>".join(texts)))
        if node in above:  # it calls itself
            return own_id
        ids, inner = {ITSELF: own_id}, indent + "  " * is_framed
        for key, part in outline.parts.items():
            own_name, own_note = outline.names.get(key, ""), outline.notes.get(key, "")
            ids[key] = add(part, own_name, own_note, (*above, node), inner)
        for source, target, text in outline.arrows:
            for junction in (end for end in (source, target) if end not in ids):
                ids[junction] = next(new_ids)
                shape = '(("{}"))' if junction in (START, END) else '{{{{"{}"}}}}'
                lines.append(inner + ids[junction] + shape.format(escape(junction)))
            line, words = "-.->" if source == ITSELF else "-->", f'|"{escape(text)}"|' if text else ""
            lines.append(f"{inner}{ids[source]} {line}{words} {ids[target]}")
        if is_framed:
            lines.append(f"{indent}end")
        return own_id

    add(root, "", "", (), "  ")
    return "\n".join(lines)
