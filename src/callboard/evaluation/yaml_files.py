"""Cases in YAML. Values are typed as in JSON, so that `no`, `007` and `12:30` stay the text that they are."""

import json
import math
import re
from typing import Any

import yaml

from callboard.core.nesting import DEEPEST, TOO_DEEP
from callboard.tables.table import Unreadable, folded

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # only that one takes {input: Why?}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,100})(\.[0-9]+)?([eE][-+][0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_AS_WRITTEN = {"contains", "notcontains", "matches", "notmatches"}  # 89.00 is not 89.0 there
MOST_BYTES = 64_000_000
_MOST_VALUES = 2_000_000


def read_yaml(text: str) -> list[tuple[int, Any]]:
    """Each case, with the line where it starts."""
    found: list[yaml.Node] = []
    try:
        _check_size(text)
        for document in yaml.compose_all(text, _LOADER):
            found += _cases_in(document)
        return [(node.start_mark.line + 1, _value(node)) for node in found]
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Unreadable(
            f"is not valid YAML{line} ({error.problem}). Indent with spaces, and quote text that has ': '."
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Unreadable(f"is not valid YAML ({' '.join(str(error).split())}).") from None


def _check_size(text: str) -> None:
    """Before anything is built, since building recurses in C. An alias counts as all that it stands for."""
    values = characters = 0
    opened: list[tuple[str | None, int, int]] = []  # each with its anchor, and the counts before it
    heights = [0]
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in yaml.parse(text, _LOADER):
        size, line = (0, 0, 0), event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (0, 0, DEEPEST + 1)  # what an alias inside it would come to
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
        if len(opened) + size[2] > DEEPEST:
            raise Unreadable(f"{TOO_DEEP} in line {line}. Does an alias refer to itself?")
        if values > _MOST_VALUES or characters > MOST_BYTES:
            raise Unreadable(f"is too large by line {line}, with its aliases written out. Split it.")


def _cases_in(document: yaml.Node) -> list[yaml.Node]:
    if isinstance(document, yaml.MappingNode):
        document = next((value for key, value in document.value if key.value == "cases"), document)
    if isinstance(document, yaml.SequenceNode):
        return list(document.value)
    return [document] if document.value else []


def _value(node: yaml.Node, under: str = "turns") -> Any:
    """`under` is the key, of a case or a turn, that it belongs to."""
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style or (under in _AS_WRITTEN and node.value) else _plain(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, under) for item in node.value]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise Unreadable(f"has a key that is not text in line {line}. Quote text that starts with '{{'.")
        if key.value in own:
            raise Unreadable(f"has {key.value!r} twice in line {line}. Start each case and turn with '- '.")
        if getattr(node, "flow_style", False) and item.value == "" and not item.style:
            raise Unreadable(
                f"has {key.value!r} without a value in line {line}. Quote text that has a comma."
            )
        value = _value(item, folded(key.value) if under == "turns" and key.value != "<<" else under)
        if key.tag.endswith(":merge") and isinstance(value, dict):
            merged |= value
        else:
            own[key.value] = value
    return merged | own


def _plain(text: str) -> Any:
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return json.loads(text)
    return _WORDS.get(text.lower(), text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # their names would clash with those of the file that this is added to

    def represent_text(self, text: str) -> yaml.Node:
        is_plain = _plain(text) is text and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(case: dict[str, Any]) -> str:
    return yaml.dump([case], Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=110)
