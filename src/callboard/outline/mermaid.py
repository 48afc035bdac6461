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


def flowchart(node: Node) -> str:
    chart = _Chart()
    chart.add(node, "", ())
    return "\n".join(["flowchart TD", *chart.lines])


def escape(text: str) -> str:
    return _SIGNS.sub(lambda sign: f"#{ord(sign[0])};", " ".join(text.split())) or " "


class _Chart:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._ids = (f"n{number}" for number in itertools.count())
        self._depth = 1

    def add(self, node: Node, note: str, inside: tuple[Node, ...], name: str = "") -> str:
        """Draw a node with all that it is made of, and return its id."""
        own_id, outline = next(self._ids), outline_of(node)
        is_framed = node not in inside and any(source == START for source, _, _ in outline.arrows)
        notes = [escape(text) for text in (outline.caption, note, *rules_of(node)) if text]
        label = (" · " if is_framed else "<br>").join([escape(name or node.name), *notes])
        if is_framed:
            self._write(f'subgraph {own_id}["{label}"]')
        else:
            self._write(own_id + _SHAPES.get(node.kind, '[["{}"]]').format(label))
        if node in inside:  # it calls itself
            return own_id
        self._depth += is_framed
        ids = {ITSELF: own_id}
        for key, part in outline.parts.items():
            ids[key] = self.add(part, outline.notes.get(key, ""), (*inside, node), outline.names.get(key, ""))
        for source, target, text in outline.arrows:
            for end in (source, target):
                if end not in ids:
                    ids[end] = self._junction(end)
            line = "-.->" if source == ITSELF else "-->"
            words = f'|"{escape(text)}"|' if text else ""
            self._write(f"{ids[source]} {line}{words} {ids[target]}")
        self._depth -= is_framed
        if is_framed:
            self._write("end")
        return own_id

    def _junction(self, name: str) -> str:
        own_id = next(self._ids)
        self._write(own_id + ('(("{}"))' if name in (START, END) else '{{{{"{}"}}}}').format(escape(name)))
        return own_id

    def _write(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)
