"""Tables, and files of evaluation cases."""

import io
import zipfile
from functools import cache

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from callboard import CallboardError
from callboard.evaluation.reading import read_cases
from callboard.tables import read_table
from callboard.tables.reading import _read_delimited, _read_jsonl
from callboard.tables.table import Unreadable
from tests.fuzz.inputs import (
    DEPTHS,
    JSON_TEXT,
    YAML_MARKS,
    alias_bomb,
    fuzz,
    long_aliases,
    mutated,
    nested,
    soup,
)

SHEET = "xl/worksheets/sheet1.xml"
HEADER = '<row r="1"><c r="A1" t="inlineStr"><is><t>input</t></is></c></row>'


@cache
def parts():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["input", "n"], ["好", 1.5], ["=A2", True]):
        book.active.append(row)
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def zipped(changes):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in (parts() | changes).items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def workbook(rows, doctype=""):
    space = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    return zipped(
        {SHEET: f'{doctype}<worksheet xmlns="{space}"><sheetData>{HEADER}{rows}</sheetData></worksheet>'}
    )


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


CSV = soup("input", "input\n", ",", ";", "\t", "，", '"', "\n", "\r", " ", "\0", "\ufeff", "好", "\x1f")
ENCODINGS = st.sampled_from(["utf-8", "utf-16", "utf-16-be", "gb18030", "cp1252"])
XML = st.sampled_from(["", "0", "-1", "99999999999", "XFD", "<", '"', ' t="s"', ' t="d"', ' s="9"', "<c/>"])
TABLES = st.one_of(
    st.builds(str.encode, CSV | mutated('input,n\n"a,b",1\n好,2\n', CSV), ENCODINGS, st.just("replace")),
    mutated("input,n\n好,1\n".encode(), st.binary(max_size=4)),
    mutated('{"input": "a", "n": [1]}\n{"input": 2}\n', JSON_TEXT | CSV),
    st.deferred(lambda: mutated(parts()[SHEET], XML).map(lambda text: zipped({SHEET: text}))),
    st.deferred(lambda: mutated(zipped({}), st.binary(max_size=4))),
)


@fuzz
@given(content=TABLES)
def test_any_file_gives_a_table_or_an_error_that_names_it(tmp_path, content):
    try:
        table = read_table(saved(tmp_path, "t.csv", content), "input")
    except CallboardError as error:
        assert "t.csv" in str(error)
    else:
        assert all("input" in row and len(dict(row)) == len(row) for row in table)


def far_right(cell):
    return workbook("".join(f'<row r="{n}"><c r="XFD{n}">{cell}</c></row>' for n in range(2, 20_000)))


def one_cell(place):
    return workbook(f'<row><c r="{place}"><v>1</v></c></row>')


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
OVERSIZED = {
    "zip bomb": (lambda: workbook(" " * 20_000_000), "200 times its size"),
    "XML entities": (
        lambda: workbook(
            '<row><c t="str"><v>&e12;</v></c></row>', f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]>'
        ),
        "is damaged",
    ),
    "a row far down": (lambda: workbook('<row r="99999999999"><c><v>1</v></c></row>'), "where sheets end"),
    "cells far right": (lambda: far_right("<v>1</v>"), "2,000 columns"),
    "the last cell": (lambda: one_cell("XFD1048576"), "50,000,000 cells"),
    "a far cell that would fill the memory": (lambda: one_cell("CA1048576"), "50,000,000 cells"),
    "a row just too low": (lambda: one_cell("A1048577"), "where sheets end"),
    "a column just too far": (lambda: one_cell("BXY2"), "2,000 columns"),
    "wide CSV": (lambda: "input" + ",a" * 100_000 + "\n1\n", "2,000 columns"),
    "empty CSV cells": (lambda: "input,n\n" + ("1" + "," * 1_000_000 + "\n") * 51, "50,000,000 cells"),
    "new keys in each line": (
        lambda: "".join(f'{{"input":1,"{n}":1}}\n' for n in range(99_999)),
        "2,000 col",
    ),
    **{
        f"JSON {n} deep": (lambda n=n: f'{{"input": {nested(n)}}}', "100 levels deep in line 1")
        for n in DEPTHS
    },
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_a_table_past_a_limit_is_refused(tmp_path, kind):
    make, cause = OVERSIZED[kind]
    with pytest.raises(CallboardError, match=cause):
        read_table(saved(tmp_path, "table", make()), "input")


def test_a_workbook_that_has_a_cell_in_its_very_last_row_is_read(tmp_path):
    rows = "".join(f'<row r="{n}"><c r="A{n}"><v>1</v></c></row>' for n in [*range(2, 1000), 2**20])
    table = read_table(saved(tmp_path, "table", workbook(rows)), "input")
    assert (len(table), table.rows[-1].number) == (999, 2**20)


def test_empty_cells_far_right_are_no_part_of_the_table(tmp_path):
    table = read_table(saved(tmp_path, "table", far_right("")), "input")
    assert (table.columns, len(table)) == (["input"], 0)


def test_a_merged_range_as_large_as_a_sheet_adds_nothing(tmp_path):
    sheet = parts()[SHEET].replace("<f>A2</f>", "")
    merged = '</sheetData><mergeCells><mergeCell ref="A2:XFD1048576"/></mergeCells>'
    table = read_table(saved(tmp_path, "t", zipped({SHEET: sheet.replace("</sheetData>", merged)})), "input")
    assert [row.cells for row in table] == [("好", "好")] * 2


def test_cells_that_other_programs_write_are_kept(tmp_path):
    cells = "<c><v>123456789012345678</v></c>", '<c t="d"><v>2026-01-05T00:00:00</v></c>'
    cells += '<c t="e"><v>#SPILL!</v></c>', '<c t="str"><f>A2</f><v>a</v></c>', "<c><f>1+1</f><v>2</v></c>"
    table = read_table(saved(tmp_path, "t", workbook("".join(f"<row>{c}</row>" for c in cells))), "input")
    assert [row["input"] for row in table] == ["123456789012345678", "2026-01-05", "#SPILL!", "a", "2"]


def test_too_many_rows_are_refused_before_the_rest_is_read():
    for read, text in (
        (_read_delimited, "input,n\n" + "a,1\n" * 101 + '"unclosed'),
        (_read_jsonl, '{"input": 1}\n' * 101 + "{broken"),
    ):
        with pytest.raises(Unreadable, match="more than 100 rows"):
            read(text, ["input"], [], most_rows=100)


CASES = """\
- &a {name: one, input: 好, expected: {n: 1}, contains: [a], matches: a+, tools: [pay]}
- <<: *a
  name: two
- turns: [hello, {input: more, not_contains: b}]
"""
KEYS = st.sampled_from(["input", "turns", "expected", "contains", "matches", "tools", "name", "status", "<<"])
MARKS = YAML_MARKS | st.sampled_from(["(", "a{99999999999}"])


@fuzz
@given(
    file=st.tuples(st.just("c.yaml"), mutated(CASES, MARKS | JSON_TEXT))
    | st.tuples(
        st.sampled_from(["c.yaml", "c.jsonl"]),
        st.builds('{{"input": "a", "{}": {}}}'.format, KEYS, JSON_TEXT),
    )
    | st.tuples(st.just("c.tsv"), st.builds("input\t{}\na\t{}\n".format, KEYS, JSON_TEXT | MARKS))
)
@example(file=("c.tsv", "input\tmatches\na\ta{99999999999}\n"))
def test_any_file_gives_cases_or_an_error_that_names_it(tmp_path, file):
    try:
        assert read_cases(saved(tmp_path, *file), lambda _: None, [])
    except CallboardError as error:
        assert file[0] in str(error)


OVERSIZED_CASES = {
    "aliases": ("input:\n" + alias_bomb("  "), "with its aliases written out"),
    "aliases of a long text": ("input:\n" + long_aliases("  "), "with its aliases written out"),
    "an alias of itself": ("input: &a [*a, *a]", "100 levels deep in line 1"),
    "aliases in a chain": (
        "- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(999)),
        "100 levels",
    ),
    "nesting": (f"input: {nested(101)}", "100 levels deep"),
    "endless nesting": (f"input: {nested(500_000)}", "100 levels deep|nesting depth"),
}


@pytest.mark.parametrize("kind", OVERSIZED_CASES)
def test_yaml_cases_past_a_limit_are_refused(tmp_path, kind):
    text, cause = OVERSIZED_CASES[kind]
    with pytest.raises(CallboardError, match=cause):
        read_cases(saved(tmp_path, "c.yaml", text), lambda _: None, [])
