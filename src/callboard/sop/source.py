"""A procedure's file as plain values, with the line of each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from callboard.base.errors import CallboardError
from callboard.base.text import NotText, decode_yaml
from callboard.base.yaml import BadYaml, Place, documents, line_of, value_of
from callboard.sop.faults import Faults
from callboard.workflow.checks import CheckError

_MOST_BYTES = 1_000_000


def load(path: Path) -> tuple[Any, Faults]:
    try:
        found = documents(_text_of(path), deepest=40, most_values=100_000, most_characters=10_000_000)
        if not found:
            raise BadYaml(1, "is empty", "It needs name, initial and states.")
        if len(found) > 1:
            raise BadYaml(line_of(found[1]), "holds a second document", "Give that its own file.")
        given = value_of(found[0])
    except BadYaml as bad:
        raise CheckError(path.name, [f"{path}, line {bad.line}: The file {bad.problem}. {bad.fix}"]) from None
    return given, Faults(str(path), {(): line_of(found[0]), **dict(_lines(found[0], ()))})


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise CallboardError(f"{path} is larger than 1 MB, which no procedure is. Check the path.")
        return decode_yaml(data)
    except OSError as error:
        raise CallboardError(f"Cannot read {path}: {error.strerror or error}.") from None
    except NotText as error:
        raise CallboardError(f"{path} {error}. Save it as UTF-8 text.") from None


def _lines(node: yaml.Node, place: Place) -> Iterator[tuple[Place, int]]:
    if isinstance(node, yaml.MappingNode):
        for key, item in node.value:
            yield (*place, key.value), line_of(key)
            yield from _lines(item, (*place, key.value))
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*place, index), line_of(item)
            yield from _lines(item, (*place, index))
