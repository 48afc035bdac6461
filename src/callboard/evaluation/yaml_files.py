"""Cases in YAML. Values are typed as in JSON, so that `no`, `007` and `12:30` stay the text that they are."""

from typing import Any

import yaml

from callboard.core.nesting import DEEPEST
from callboard.core.yaml_values import BadYaml, Place, documents, line_of, plain, value_of
from callboard.tables.table import Unreadable, folded

MOST_BYTES = 64_000_000
_AS_WRITTEN = {"contains", "notcontains", "matches", "notmatches"}  # 89.00 is not 89.0 there


def read_yaml(text: str) -> list[tuple[int, Any]]:
    """Each case, with the line where it starts."""
    try:
        found = documents(text, deepest=DEEPEST, most_values=2_000_000, most_characters=MOST_BYTES)
        cases = [case for document in found for case in _cases_in(document)]
        return [(line_of(case), value_of(case, stays_text=_is_pattern, bare_keys=False)) for case in cases]
    except BadYaml as bad:
        raise Unreadable(f"{bad.problem} in line {bad.line}. {bad.fix}") from None


def _cases_in(document: yaml.Node) -> list[yaml.Node]:
    if isinstance(document, yaml.MappingNode):
        document = next((value for key, value in document.value if key.value == "cases"), document)
    if isinstance(document, yaml.SequenceNode):
        return list(document.value)
    return [document] if document.value else []


def _is_pattern(place: Place) -> bool:
    """Whether a value is under a key, of its case or its turn, that is compared with text."""
    keys = (folded(part) for part in place if isinstance(part, str))
    return next((key for key in keys if key != "turns"), None) in _AS_WRITTEN


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # their names would clash with those of the file that this is added to

    def represent_text(self, text: str) -> yaml.Node:
        is_plain = plain(text) is text and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(case: dict[str, Any]) -> str:
    return yaml.dump([case], Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=110)
