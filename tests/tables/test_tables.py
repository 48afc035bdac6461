import csv
import datetime
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import CallboardError
from callboard.tables import read_table
from callboard.tables.writing import write_table

CLEAN = 'id,text\n007,"很好用, 推荐"\n123456789012345678,"two\nlines"\n'
ROWS = [("007", "很好用, 推荐"), ("123456789012345678", "two\nlines")]
SEMICOLONS = 'id;text\n007;很好用, 推荐\n123456789012345678;"two\nlines"\n'


@pytest.fixture
def read(tmp_path):
    def read(content, *columns, **options):
        path = tmp_path / "table"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, *columns or ["text"], **options)

    return read


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "gbk", "utf-16", "utf-16-le", "utf-16-be")),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "Reviews, March\n\n" + CLEAN,
        "Text\n" + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("id,text", " ID , Text ,,").replace("\n123", "\n,\n\n123"),
        CLEAN.replace("\n123", "\nid,text\n123"),
        "\n".join(json.dumps({"id": id, "text": text}) for id, text in ROWS),
        CLEAN.replace("007", '="007"').replace("123456789012345678", '"=""123456789012345678"""'),
        json.dumps({"id": "007", "text": ROWS[0][1]}) + json.dumps({"ID": ROWS[1][0], "Text": ROWS[1][1]}),
        json.dumps([{"id": id, "text": text} for id, text in ROWS], indent=2),
        workbook(["Reviews"], [], ["Id", "TEXT"], ROWS[0], [], ROWS[1]),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(read, content):
    table = read(content)
    assert [(row["id"], row["text"]) for row in table] == ROWS
    assert len(table.columns) == 2


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nGood, and fast\n", ["Good, and fast"]),
        ('id\ttext\n1\t"Great" kettle\n2\t"Bad\n', ['"Great" kettle', '"Bad']),
        ("id,text\r1,a\r2\r", ["a", ""]),
        ("id,text\n1,très bon café\n2,informações\n".encode("cp1252"), ["très bon café", "informações"]),
        ("id,text\n1," + "x" * 200_000, ["x" * 200_000]),
        ('{"id": 1}\n{"text": [1]}\n{"text": NaN}', ["", [1], None]),
        ("| id | text |\n|:---|---|\n| 1 | a |\n| - | - |\n", ["a", "-"]),
        ('{"text": "a", "Text": "b"}', ["a"]),
    ],
    ids=range(8),
)
def test_awkward_cells_are_kept(read, content, texts):
    assert [row["text"] for row in read(content)] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id;txet\n1;a\n", "no column 'text'.*id, txet.*Did you mean 'txet'"),
        ("id,text\n1,a\n2,b, c\n", "3 cells in line 3"),
        ('id,text\n1,"open\n2,b\n3,"c"\n', "quote.*line 2"),
        ("text,text\na,b\n", "2 columns named"),
        ('{"text": "a"}\n\n{"text": \n', "not valid JSON in line 3"),
        (CLEAN.encode() + b"3,\xe5\xa5", "not UTF-8 text at line 5"),
        (CLEAN.encode() + b"3,\xff\n", "not UTF-8 text at line 5"),
        ('[{"text": "a"},\n{"text": "b"},', "breaks off after line 2"),
        ('{"text": "a",}', "no trailing commas"),
        ('{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}', "column by column.*records"),
        ("<html><table><tr><td>text</td></tr></table>", "holds HTML or XML.*xlsx"),
        (bytes(range(256)), "is not text"),
        (b"\xd0\xcf\x11\xe0", "damaged.*password"),
        (b"PK\x03\x04 cut off", "damaged"),
        (workbook(["text"], ["=1+1"]), "formula without its value in row 2"),
    ],
)
def test_what_cannot_be_read_for_sure_gets_its_cause(read, content, message):
    with pytest.raises(CallboardError, match=message):
        read(content)


@pytest.mark.parametrize("rows", [1, 2000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gb18030", "这个水壶很好用，非常推荐𠀀"),
        ("big5", "這個水壺很好用，非常推薦"),
        ("cp932", "手順①を確認してください"),
        ("cp1251", "очень хороший чайник"),
        ("cp1252", "très bon café à 5 €"),
    ],
)
def test_an_encoding_is_detected_and_the_note_shows_what_it_gave(read, encoding, text, rows):
    table = read(("id,text\n" + "".join(f"{n},{text}\n" for n in range(rows))).encode(encoding))
    assert [row["text"] for row in table] == [text] * rows
    assert f"{text[-5:]}' in line 2" in table.notes[0]


@pytest.mark.parametrize("above", [2, 2000])
@pytest.mark.parametrize(("encoding", "text"), [("gbk", "张三"), ("big5", "品質很好"), ("shift_jis", "返品")])
def test_a_few_words_are_read_right_among_much_english(read, encoding, text, above):
    table = read(("id,text\n" + "1,This is a fine product\n" * above + f"2,{text}\n").encode(encoding))
    assert table.rows[-1]["text"] == text


@pytest.mark.parametrize("above", [0, 30_000])
@pytest.mark.parametrize("text", ["é", "好", "😀", "+AGEAYgBj-", "~{<:Ky2;S{#~}", "<meta charset=gbk>很好"])
def test_utf_8_is_never_taken_for_anything_else(read, text, above):
    table = read("id,text\n" + "1,plain words\n" * above + f"2,{text}\n")
    assert (table.rows[-1]["text"], table.notes) == (text, [])


def test_a_named_encoding_is_taken_as_windows_means_it_and_is_checked(read):
    assert read("text\n手順①".encode("cp932"), encoding="shift_jis").rows[0]["text"] == "手順①"
    for name, message in {"utf-8": "not UTF-8 text at line 2", "hex": "no known", "x": "no known"}.items():
        with pytest.raises(CallboardError, match=message):
            read("text\n手順①".encode("cp932"), encoding=name)


def test_an_encoding_and_a_sheet_can_be_named(read):
    assert read("text\n這個水壺".encode("big5"), encoding="big5").rows[0]["text"] == "這個水壺"
    book = workbook(["text"], ["first"])
    for row in (["text"], ["second"]):
        (book["More"] if "More" in book else book.create_sheet("More")).append(row)
    assert "not 'More'" in read(book).notes[0]
    assert read(book, sheet="more").rows[0]["text"] == "second"


def test_a_workbooks_numbers_and_dates_read_as_text_and_stay_typed_in_another(read, tmp_path):
    values = [123, datetime.datetime(2026, 1, 5), 19.9, 123456789012345, True]
    book = workbook(["text", "day", "price", "id", "paid"], values)
    book.active["A2"].number_format = "00000"
    table = read(book)
    assert list(table.rows[0].values()) == ["00123", "2026-01-05", "19.9", "123456789012345", "TRUE"]
    write_table(tmp_path / "out.xlsx", table.columns, [table.rows[0].cells])
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert ([cell.value for cell in cells], cells[0].number_format) == (values, "00000")


def test_errors_are_kept_wherever_the_table_starts(read):
    table = read(workbook([], [None, "text", "n"], [None, "#N/A"], [None, "a", "#DIV/0!"]))
    assert [(row.number, row["text"], row["n"]) for row in table] == [(3, "#N/A", ""), (4, "a", "#DIV/0!")]


def test_merged_cells_read_as_their_value_but_a_merged_title_stays_a_title(read):
    book = workbook(["text"], ["text", "label"], ["a", "refund"], ["b"], ["c", "other"], [])
    for cells in ("A1:B1", "B3:B4", "A5:A6", "B5:B6"):
        book.active.merge_cells(cells)
    assert [row.cells for row in read(book)] == [("a", "refund"), ("b", "refund"), ("c", "other")]


def test_a_workbook_with_its_styles_under_another_name_is_read(read):
    book = workbook(["text"], [7])
    book.active["A2"].number_format = "000"
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(moved := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name.replace("styles.", "looks."), old.read(name).replace(b"styles.", b"looks."))
    assert read(moved.getvalue()).rows[0]["text"] == "007"


@pytest.mark.parametrize("name", ["orders.xls", "orders.ods"])
def test_other_workbooks_are_read_and_their_dates_stay_dates(name, tmp_path):
    table = read_table(Path(__file__).with_name(name), "text")
    assert [dict(row) for row in table] == [{"id": "007", "text": "很好用", "day": "2026-01-05", "n": "19.9"}]
    write_table(tmp_path / "out.xlsx", table.columns, [table.rows[0].cells])
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["C2"].value == datetime.datetime(2026, 1, 5)


@pytest.mark.parametrize("name", ["cells.xls", "cells.ods"])
def test_other_workbooks_keep_errors_leading_zeros_and_merged_cells(name):
    """LibreOffice saved these."""
    assert [row.cells for row in read_table(Path(__file__).with_name(name), "zip")] == [
        ("00123", "#DIV/0!", "north", "0.15"),
        ("00007", "#N/A", "north", "0.15"),
        ("00007", "00007", "00007", "2026-01-05"),
    ]


def test_an_id_that_a_spreadsheet_rounded_is_pointed_out(read):
    assert "Row 2 has 1.23457E+17" in read("text\n1.23457E+17\n").notes[0]


def test_formulas_are_written_as_text(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tA1", "-5", "+1.5e3", "007"]
    for name in ("out.csv", "out.xlsx"):
        write_table(tmp_path / name, ["=title"], [[cell] for cell in cells])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [f"'{c}" for c in ["=title", *cells[:6]]] + cells[6:]
    column = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in column] == [(c, "s") for c in ["=title", *cells]]


def test_a_write_that_fails_leaves_the_old_file_alone(tmp_path):
    def rows():
        yield ["new"]
        raise OSError(28, "No space left on device")

    (tmp_path / "out.csv").write_bytes(b"old")
    with pytest.raises(CallboardError, match="No space"):
        write_table(tmp_path / "out.csv", ["a"], rows())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@given(
    st.lists(st.text('a退 ,;\t"\r\n\x0b\u2028').map("x{}x".format), min_size=1, max_size=5),
    st.sampled_from(["csv", "tsv", "jsonl", "xlsx"]),
)
def test_what_is_written_reads_back_the_same(tmp_path, texts, suffix):
    write_table(tmp_path / f"out.{suffix}", ["id", "text"], [["01", text] for text in texts])
    assert [row.cells for row in read_table(tmp_path / f"out.{suffix}", "text")] == [("01", t) for t in texts]


@pytest.mark.parametrize("stray", ["\x1a", "\0" * 512, "9,a\x01b\n", "9,\x1b[32mOK\x1b[0m\n"], ids=range(4))
@pytest.mark.parametrize("text", ["A fine kettle", "Très bon café, vraiment"])
def test_a_few_control_characters_do_not_make_a_file_binary(read, text, stray):
    table = read(("id,text\n" + f'1,"{text}"\n' * 20 + stray).encode("cp1252"))
    assert table.rows[0]["text"] == text
