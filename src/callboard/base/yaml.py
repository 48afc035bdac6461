"""YAML as plain values, typed as in JSON. Import it lazily: `yaml` is slow to import.

PyYAML only parses. Its own reading would turn `on` and `no` into booleans, `12:30` into 750 and a repeated
key into the last of them, so the values are built here.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # only the first takes {input: Why?}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,100})(\.[0-9]+)?([eE][-+][0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_HINTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"(^|:) *[\u00a0\u3000]": "Use plain spaces: one here or just above is full-width or non-breaking.",
    "^```": "Remove the ``` lines: they are Markdown.",
    r"[\[{]{40}": "It is nested too deeply.",
    "[：，｛｝［］“”]": "Quote text that has ': '. Outside quotes, use ASCII punctuation, not full-width.",
    r"\{.*: +[^\s\"'\[{][^,}]*[\[?]": "Put quotes round text that holds [ ] or ? inside { }.",
    r"^[ -]*[^\s:{]+: +[^\s\"'\[{].*: ": "Put quotes round text that holds ': '.",
    r'".*\\': "In double quotes, write \\ as \\\\.",
}


@dataclass
class BadYaml(Exception):
    line: int
    problem: str  # to be put after the file's name
    fix: str


def documents(text: str, *, deepest: int, most_values: int, most_characters: int) -> list[yaml.Node]:
    """The documents that are not empty. Their size is checked first, since composing recurses in C."""
    try:
        _check_size(text, deepest, most_values, most_characters)
        return [document for document in yaml.compose_all(text, _LOADER) if document.value]
    except yaml.MarkedYAMLError as error:
        raise _explained(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise BadYaml(line, "has a control character", "Remove it.") from None
    except (ValueError, OverflowError):  # from the parser in Python, which gives no line for it
        raise BadYaml(1, "has an escape that is no character", "Write \\ as \\\\.") from None


def value_of(
    root: yaml.Node, *, stays_text: Callable[[Place], bool] = lambda _: False, bare_keys: bool = True
) -> Any:
    """Without `bare_keys`, `{a: Hi, there}` is refused, and not read as having the key `there`."""

    def build(node: yaml.Node, place: Place) -> Any:
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map"):
            raise BadYaml(line_of(node), f"has the tag {node.tag}", "If that is text, put it in quotes.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style or (node.value and stays_text(place)) else plain(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*place, index)) for index, item in enumerate(node.value)]
        _check_keys(node, bare_keys)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if key.value != "<<" or key.style:
                own[key.value] = build(item, (*place, key.value))
                continue
            for part in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                if not isinstance(part, yaml.MappingNode):
                    raise BadYaml(line_of(key), "merges what is no mapping", "Write <<: *NAME.")
                merged = build(part, place) | merged
        return merged | own

    return build(root, ())


def plain(text: str) -> Any:
    """What text without quotes stands for."""
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return json.loads(text)
    return _WORDS.get(text.lower(), text)


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _check_keys(mapping: yaml.Node, bare_keys: bool) -> None:
    lines: dict[str, int] = {}
    for key, item in mapping.value:
        line = line_of(key)
        if not isinstance(key, yaml.ScalarNode):
            fix = "Look for doubled brackets, and quote text that starts with '{'."
            raise BadYaml(line, "has a key that is not text", fix)
        if key.value in lines:
            fix = f"It is already at line {lines[key.value]}. Keep one, or start each list item with '- '."
            raise BadYaml(line, f"has {key.value!r} twice", fix)
        if not bare_keys and getattr(mapping, "flow_style", False) and item.value == "" and not item.style:
            raise BadYaml(line, f"has {key.value!r} without a value", "Quote text that has a comma.")
        lines[key.value] = line


def _check_size(text: str, deepest: int, most_values: int, most_characters: int) -> None:
    """An alias counts as all that it stands for."""
    values = characters = 0
    opened: list[tuple[str | None, int, int]] = []  # each with its anchor, and the counts before it
    heights = [0]
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in yaml.parse(text, _LOADER):
        size, line = (0, 0, 0), event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (0, 0, deepest + 1)  # what an alias inside it would come to
            opened.append((event.anchor, values, characters))
            heights.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            size = (0, 0, heights.pop() + 1)
            anchors[anchor] = (values - values_before, characters - characters_before, size[2])
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, size)
        values, characters, heights[-1] = values + size[0], characters + size[1], max(heights[-1], size[2])
        if len(opened) + size[2] > deepest:
            fix = "Does an alias refer to itself?" if isinstance(event, yaml.AliasEvent) else "Flatten it."
            raise BadYaml(line, f"is nested more than {deepest} levels deep", fix)
        if values > most_values or characters > most_characters:
            raise BadYaml(line, "is too large with its aliases written out", "Split it.")


def _explained(error: yaml.MarkedYAMLError, text: str) -> BadYaml:
    lines = text.splitlines() or [""]
    marks = [min(m.line, len(lines) - 1) for m in (error.problem_mark, error.context_mark) if m] or [0]
    said = f"The parser says: {error.problem}"
    if error.context and marks[-1] != marks[0]:
        said += f", {error.context} that begins at line {marks[-1] + 1}"
    near = [lines[number][:500] for number in (*marks, max(marks[0] - 1, 0))]
    hints = (hint for sign, hint in _HINTS.items() if any(re.search(sign, line) for line in near))
    hint = next(hints, "Check the indentation, brackets and quotes there.")
    return BadYaml(marks[0] + 1, "is not valid YAML", f"{hint} {said}.")
