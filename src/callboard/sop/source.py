"""A YAML file as plain values, with the line of each.

PyYAML only parses. Its own reading would turn an event called `on` or `no` into a boolean, `12:30` into 750
and a repeated state into the last of them, so the values are built here.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from callboard.core.errors import CallboardError
from callboard.sop.faults import Faults, Place
from callboard.tables.encodings import decode
from callboard.tables.table import Unreadable
from callboard.workflow.checks import CheckError

_MOST_BYTES = 1_000_000
_MOST_VALUES = 100_000  # aliases count each time that they are used
_MOST_CHARACTERS = 10_000_000  # likewise
_DEEPEST = 40
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,17})\.[0-9]+")
_HINTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"(^|:) *[\u00a0\u3000]": "Use plain spaces: one here or just above is full-width or non-breaking.",
    "^```": "Remove the ``` lines: they are Markdown.",
    "[：，｛｝［］“”]": "Outside quotes, use ASCII punctuation such as ':' and ',', not full-width.",
    r"\{.*(\w\[|\?)|when:\s*[^\s\"'].*[\[{:]": "Put quotes round a guard or type that holds [ ] { } , or :.",
}


def load(path: Path) -> tuple[Any, Faults]:
    text, faults = _text_of(path), Faults(str(path))
    try:
        documents = list(yaml.compose_all(text, Loader=yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise CheckError(path.name, [_explain(path, text, error)]) from None
    except (ValueError, OverflowError):
        raise CheckError(
            path.name, [f"{path} has an escape that is no character. Write \\ as \\\\."]
        ) from None
    except RecursionError:
        raise CheckError(path.name, [f"{path} is nested too deeply to be a procedure."]) from None
    documents = [document for document in documents if document.value]
    if len(documents) != 1:
        found = "is empty. It needs name, initial and states"
        if documents:
            found = (
                f"holds a second document at line {documents[1].start_mark.line + 1}. Give it its own file"
            )
        raise CheckError(path.name, [f"{path} {found}."])
    return _Builder(faults).build(documents[0], ()), faults


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise CallboardError(f"{path} is larger than 1 MB, which no procedure is. Check the path.")
        return decode(data, None, [])
    except OSError as error:
        raise CallboardError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Unreadable as error:
        raise CallboardError(f"{path} {str(error).partition('. ')[0]}. Save it as UTF-8 text.") from None


def _explain(path: Path, text: str, error: yaml.YAMLError) -> str:
    lines = text.splitlines() or [""]
    if isinstance(error, yaml.MarkedYAMLError):
        marks = [min(m.line, len(lines) - 1) for m in (error.problem_mark, error.context_mark) if m] or [0]
        problem = error.problem
        if error.context and marks[-1] != marks[0]:
            problem = f"{problem}, {error.context} that begins at line {marks[-1] + 1}"
    else:
        marks = [text.count("\n", 0, getattr(error, "position", 0))]
        problem = "it holds a control character"
    near = [lines[number][:500] for number in (*marks, max(marks[0] - 1, 0))]
    hints = (hint for sign, hint in _HINTS.items() if any(re.search(sign, line) for line in near))
    hint = next(hints, "Check the indentation, brackets and quotes there.")
    return f"{path}, line {marks[0] + 1}: This is not valid YAML ({problem}). {hint}"


class _Builder:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._count = self._characters = 0

    def build(self, node: yaml.Node, place: Place) -> Any:
        self._faults.lines.setdefault(place, node.start_mark.line + 1)
        self._count += 1
        self._characters += len(node.value) + (len(str(place[-1])) if place else 0)
        if self._count > _MOST_VALUES or self._characters > _MOST_CHARACTERS or len(place) > _DEEPEST:
            self._faults.error(place[:2], "This is too large or deep. Does an alias refer to itself?")
            raise CheckError(Path(self._faults.file).name, [self._faults.errors[-1][1]])
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map"):
            self._faults.error(
                place, f"The tag {node.tag} is not supported. If it is text, put it in quotes."
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*place, index)) for index, item in enumerate(node.value)]
        return node.value if getattr(node, "style", None) else _plain(node.value)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            name, line = key.value if isinstance(key, yaml.ScalarNode) else "?", key.start_mark.line + 1
            first, self._faults.lines[(*place, name)] = self._faults.lines.get((*place, name)), line
            if not isinstance(key, yaml.ScalarNode):
                self._faults.error((*place, name), "A key must be a name. Look for doubled brackets.")
            elif name in own:
                self._faults.error((*place, name), f"{name} is already at line {first}. Keep one of them.")
            elif name == "<<":
                given = self.build(value, (*place, name))
                for part in given if isinstance(given, list) else [given]:
                    if isinstance(part, dict):
                        merged = part | merged
                    else:
                        self._faults.error((*place, name), "<< can only merge a mapping.")
            else:
                own[name] = self.build(value, (*place, name))
        return merged | own


def _plain(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _DECIMAL.fullmatch(text) else text
