"""From a file or a list to cases, with every fault named by its row."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from callboard.base.errors import CallboardError
from callboard.base.text import NotText, decode_yaml
from callboard.base.values import DEEPEST, explain, jsonable
from callboard.base.yaml import BadYaml, Place, documents, line_of, plain, value_of
from callboard.evaluation.app import suggestion
from callboard.evaluation.cases import Case
from callboard.tables import read_table
from callboard.tables.table import Unreadable, folded, places_of

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Rows = list[tuple[str, Any]]
YAML_SUFFIXES = (".yaml", ".yml")
_SHOWN = 10


def read_cases(
    source: Source,
    check: Callable[[Case], None],
    notes: list[str],
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> list[Case]:
    """`check` raises a ValueError for a case that does not suit the app. `columns` maps keys to headers."""
    columns = columns or {}
    if unknown := columns.keys() - Case.known_keys():
        key = unknown.pop()
        raise CallboardError(
            f"A case has no key {key!r} to take from a column. {suggestion(key, Case.known_keys())}"
        )
    if isinstance(source, str | os.PathLike):
        title, found = os.fspath(source), list[str]()
        rows = _rows_of(Path(source), columns, sheet, encoding, found)
        notes += [f"{title}: {note}" for note in found]
    else:
        title = "The list of cases"
        rows = [(f"case {number}", _as_row(row, number)) for number, row in enumerate(source, 1)]
    if not rows:
        raise CallboardError(f"{title} has no cases.")
    cases: list[Case] = []
    faults: dict[str, list[str]] = {}
    for place, row in rows:
        try:
            if not isinstance(row, Mapping):
                raise ValueError("a case is a mapping, with keys such as input and expected")
            cases.append(Case.read(_renamed(row, columns), place))
            check(cases[-1])
        except ValueError as error:
            problem = _explained(error) if isinstance(error, ValidationError) else str(error)
            faults.setdefault(problem.rstrip("."), []).append(place)
    if faults:
        raise CallboardError(_listing(title, faults))
    return cases


def _as_row(row: Any, number: int) -> Any:
    """JSON, but for the customer's model, which may be an object."""
    customer = row.get("customer") if isinstance(row, Mapping) else None
    if not isinstance(customer, Mapping):
        return jsonable(row, f"Case {number}")
    return jsonable({**row, "customer": None}, f"Case {number}") | {"customer": dict(customer)}


def _rows_of(
    path: Path, columns: Mapping[str, str], sheet: str | None, encoding: str | None, notes: list[str]
) -> Rows:
    if path.suffix.lower() in YAML_SUFFIXES:
        try:
            with path.open("rb") as file:
                data = file.read(MOST_BYTES + 1)
            if len(data) > MOST_BYTES:
                raise Unreadable(f"is larger than {MOST_BYTES // 10**6} MB. Split it, or write it as JSONL.")
            found = read_yaml(decode_yaml(data, encoding))
        except OSError as error:
            raise CallboardError(f"Cannot read {path}: {error.strerror}.") from None
        except NotText as error:
            raise CallboardError(f"{path} {error}. Save it as UTF-8, or give its encoding.") from None
        except Unreadable as error:
            raise CallboardError(f"{path} {error}") from None
        return [(f"line {line}", case) for line, case in found]
    errors = []
    for start in ("input", "turns"):
        try:
            wanted = ({start: start} | dict(columns)).values()
            table = read_table(path, *wanted, sheet=sheet, encoding=encoding)
        except CallboardError as error:
            errors.append(error)
            continue
        for name in Case.known_keys():
            if len(places_of(name, table.columns)) > 1 and name in table.columns:
                raise CallboardError(f"{path} has two columns named {name!r}. Use one, with a JSON list.")
        notes += table.notes
        return [(f"row {row.number}", dict(row)) for row in table]
    lacks_input = "has no column" in str(errors[0])
    if lacks_input and "has no column" not in str(errors[1]):
        raise errors[1]
    hint = " To take a key from another column, give --column input=NAME." * (lacks_input and not columns)
    raise CallboardError(f"{errors[0]}{hint}")


def _renamed(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    keys = {folded(header): key for key, header in columns.items()}
    displaced = set(map(folded, columns)) - keys.keys()
    return {keys.get(folded(name), name): cell for name, cell in row.items() if folded(name) not in displaced}


def _explained(error: ValidationError) -> str:
    """People count turns from 1."""
    first = error.errors()[0]
    match first["loc"]:
        case ("turns", int(index), *rest):
            message = first["msg"].removeprefix("Value error, ")
            return ": ".join([f"turn {index + 1}", *map(str, rest), message])
    return explain(error)


def _listing(title: str, faults: dict[str, list[str]]) -> str:
    total = sum(map(len, faults.values()))
    lines = [f"{title} has {total:,} faulty case{'s' * (total > 1)}, so nothing was run."]
    for problem, places in list(faults.items())[:_SHOWN]:
        more = f" and {len(places) - 5:,} more" if len(places) > 5 else ""
        lines.append(f"  {', '.join(places[:5])}{more}: {problem}.")
    if len(faults) > _SHOWN:
        lines.append(f"  There are {len(faults) - _SHOWN:,} other kinds of fault.")
    return "\n".join(lines)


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
