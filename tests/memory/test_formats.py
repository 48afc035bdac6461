"""Word, PowerPoint, Excel and CSV files in a folder of documents, and what is left out of it."""

import io
import json
import os
import unicodedata
import zipfile

import docx
import openpyxl
import pptx
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from callboard import Agent, CallboardError
from callboard.memory import Documents
from callboard.memory.chunks import chunks
from callboard.memory.formats import read_document
from callboard.testing import ScriptedModel, call
from callboard.toolbox import file_tools
from tests.helpers import calls_then_reports
from tests.toolbox.pdfs import pdf

PRICES = [("Part", "批发价", "Retail"), *((f"Part{n:03}", n + 10, n + 30) for n in range(90))]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def read(folder):
    return lambda name, page=1, **options: file_tools(folder, **options)[1](name, None, page)


def sheet_of(rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    return book


def word_table(document, rows):
    table = document.add_table(len(rows), len(rows[0]))
    for row, values in zip(table.rows, rows, strict=True):
        for cell, value in zip(row.cells, values, strict=True):
            cell.text = str(value)
    return table


def save_prices(path):
    def joined(between, rows=PRICES):
        return "".join(between.join(map(str, row)) + "\r\n" for row in rows)

    if path.suffix == ".xlsx":
        sheet_of([("Prices",), (), *PRICES], "A1:C1").save(path)
    elif path.suffix == ".docx":
        word_table(document := docx.Document(), PRICES)
        document.save(path)
    else:
        texts = {
            ".csv": "Prices, in yuan\r\n\r\n" + joined(";"),
            ".tsv": joined("\t"),
            ".md": joined(" | ", [PRICES[0], ["---"] * 3, *PRICES[1:]]),
            ".xls": "<table><tr><td>" + joined("<td>").replace("\r\n", "<tr><td>"),  # as many systems export
        }
        path.write_bytes(texts[path.suffix].encode("utf-16" if path.suffix == ".tsv" else "utf-8-sig"))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.md", "a.xls", "a.xlsx", "a.docx"])
async def test_each_passage_and_page_of_a_long_table_has_its_header(folder, runner_for, read, name):
    save_prices(folder / name)
    (passage,) = await Documents(folder).search(runner_for(abs), "Part077")
    assert "Part | 批发价 | Retail" in passage.text and "Part077 | 87 | 107" in passage.text
    page = read(name, 3, page_size=500)
    assert page["text"].lstrip("| ").startswith("Part | 批发价 | Retail") and len(page["text"]) <= 500


def test_a_word_file_keeps_its_headings_and_merged_cells(folder, read):
    document = docx.Document()
    document.add_heading("售后", 0)
    document.add_paragraph("Refunds take ").add_run("five <days>.").bold = True
    table = word_table(document, [("Area", "City"), ("East", "杭州"), ("", "上海")])
    table.cell(1, 0).merge(table.cell(2, 0))
    document.save(folder / "renamed.bin")
    rows = "| Area | City |\n| --- | --- |\n| East | 杭州 |\n| East | 上海 |"
    assert read("renamed.bin")["text"] == f"# 售后\n\nRefunds take five <days>.\n\n{rows}"


def test_a_word_file_keeps_its_margins_fields_and_annotated_text(folder, read):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Valid until 2030"
    document.sections[0].footer.paragraphs[0].text = "- 1 -"
    pay, guide, base = (f"<w:r><w:t>{text}</w:t></w:r>" for text in ("Pay", "tuì", "退"))
    parts = [
        f'<w:fldSimple w:instr="MERGEFIELD verb">{pay}</w:fldSimple>',
        f"<w:r><w:ruby><w:rt>{guide}</w:rt><w:rubyBase>{base}</w:rubyBase></w:ruby></w:r>",
        "<m:oMathPara><m:oMath><m:r><m:t>x</m:t></m:r></m:oMath></m:oMathPara>",
    ]
    names = docx.oxml.ns.nsdecls("w", "m")
    document.element.body.insert(0, docx.oxml.parse_xml(f"<w:p {names}>{''.join(parts)}</w:p>"))
    document.save(folder / "a.docx")
    assert read("a.docx")["text"] == "Valid until 2030\n\nPay退[equation]"


def test_a_slide_is_a_page_with_its_groups_tables_charts_and_notes(folder, read):
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[6])
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "销量"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    table = slide.shapes.add_table(2, 2, 0, 0, 9, 9).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(0, 0).text, table.cell(1, 1).text = "East", "7"
    figures = CategoryChartData()
    figures.categories = ["Q1"]
    figures.add_series("Cups", [12])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, figures)
    slide.notes_slide.notes_text_frame.text = "Say hello."
    deck.save(folder / "a.pptx")
    text = read("a.pptx", 2)["text"]
    assert text.startswith("# 销量\n\nGrouped") and text.endswith("| Q1 | 12 |\n\nSay hello.")
    assert "| East | 7 |" in text and "Cups" in text


def test_a_sheet_with_two_tables_and_a_header_in_two_rows(folder, read):
    top = [("Part", "Price"), (None, "Wholesale", "Retail")]
    book = sheet_of(
        [*top, *PRICES[1:], (), ("Discounts",), ("Who", "Rate"), ("Staff", 0.15)], "A1:A2", "B1:C1"
    )
    book.active["B96"].number_format = "0%"
    secret = book.create_sheet("Costs")
    secret["A1"], secret.sheet_state = "private", "hidden"
    book.save(folder / "a.xlsx")
    whole = read("a.xlsx")
    assert whole["text"].endswith("Discounts\n\n| Who | Rate |\n| --- | --- |\n| Staff | 15% |")
    assert whole["left_out"] == "these sheets are hidden: Costs" and "private" not in whole["text"]
    head = "| Part | Price | Price |\n| --- | --- | --- |\n| Part | Wholesale | Retail |\n"
    assert read("a.xlsx", 3, page_size=500)["text"].startswith(head)


def test_a_short_csv_file_is_read_as_it_stands(folder, read):
    (folder / "a.csv").write_text('id,text\n007,"a, b"\n', encoding="utf-8")
    assert read("a.csv")["text"] == 'id,text\n007,"a, b"\n'


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("big5", "退款說明：收到商品後七天內可以申請退款，運費由我們負擔。"),
        ("cp932", "手順①を確認してください。返金には五日かかります。"),
        ("euc_jp", "手順を確認してください。返金には五日かかります。"),
        ("cp949", "환불은 상품을 받은 후 칠일 이내에 신청할 수 있습니다."),
        ("cp1251", "Возврат денег занимает пять рабочих дней."),
        ("cp1252", "Die Rückerstattung beträgt 5 € – für größere Beträge später."),
    ],
)
def test_text_in_a_common_encoding_is_read_right(folder, read, encoding, text):
    (folder / "a.txt").write_bytes(text.encode(encoding))
    assert read("a.txt")["text"] == text


async def test_what_is_left_out_is_named_to_code_to_the_log_and_to_the_model(folder, runner_for, caplog):
    scanned = pypdf.PdfWriter(io.BytesIO(pdf("Delivery is free")))
    Image.new("L", (9, 9)).save(picture := io.BytesIO(), "PDF")
    scanned.append(picture)
    scanned.write(folder / "mixed.pdf")
    docx.Document().save(folder / "empty.docx")
    (folder / "cut.xlsx").write_bytes(b"PK\x03\x04")
    (folder / "warranty.doc").write_bytes(b"\xd0\xcf\x11\xe0")
    for name in ("logo.png", "~$empty.docx"):
        (folder / name).write_bytes(b"x")
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))
    causes = {"cut.xlsx": "damaged", "empty.docx": "no text", "mixed.pdf": "OCR: 2", "warranty.doc": "docx"}
    causes["logo.png"] = "kind"
    runner = runner_for(abs)
    for documents in (Documents(folder), Documents(folder)):  # the second finds them in the index
        caplog.clear()
        await documents.search(runner, "a")
        left_out = await documents.left_out(runner)
        assert list(left_out) == list(causes) and all(causes[name] in left_out[name] for name in causes)
        assert [caplog.text.count(name) for name in causes] == [1] * 5
    for query, named in [("refunds", 5), ("delivery warranty", 1), ("delivery", 0)]:
        model = ScriptedModel(calls_then_reports(call("search_documents", query=query)))
        told = await runner_for(Agent("desk", model=model, memory=documents), app="abs").run("hi")
        assert told.output.count('"left_out"') == named


def test_an_archive_or_a_damaged_word_file_says_what_it_is(folder, read):
    for member, cause in [("a.txt", "an archive"), ("word/document.xml", "damaged Word file")]:
        with zipfile.ZipFile(folder / "a.docx", "w") as archive:
            archive.writestr(member, "<")
        with pytest.raises(CallboardError, match=cause):
            read("a.docx")


@given(st.lists(st.integers(1, 200), min_size=1, max_size=12), st.integers(80, 300))
def test_no_cell_is_lost_or_parted_from_its_column(lengths, size):
    rows = "".join(f"| id{number} | {'字' * length} |\n" for number, length in enumerate(lengths))
    pieces = list(chunks(f"| Key | Note |\n|---|---|\n{rows}", size))
    assert all(len(piece) <= size and "Key" in piece for piece in pieces)
    assert "".join(pieces).count("字") == sum(lengths)


@pytest.mark.parametrize(
    ("name", "content", "passages"),
    [
        ("a.html", "<p>10<sup>3</sup> units on the 1<sup>st</sup></p>", ["10^3 units on the 1st"]),
        (
            "a.html",
            "<header>10</header><footer>20</footer><select><option>3<option>4",
            ["10\n\n20\n\n3\n\n4"],
        ),
        ("a.html", "<h1>Terms</h1><p># of days: 3</p>", ["Terms\n\\# of days: 3"]),
        ("a.txt", "\x1b[32mRefunds\x1b[0m take days", ["Refunds take days"]),
        ("a.csv", 'sep=;\nid;n\n="007";1\n', ["| id | n |\n| --- | --- |\n| 007 | 1 |"]),
        ("a.csv", "```csv\nid,n\n7,1\n```\n", ["| id | n |\n| --- | --- |\n| 7 | 1 |"]),
        (
            "a.csv",
            "# By Ann\nid,n\n7,1\n8,2\n",
            ["\\# By Ann\n\n| id | n |\n| --- | --- |\n| 7 | 1 |\n| 8 | 2 |"],
        ),
    ],
)
def test_markup_changes_no_figure_and_no_heading(name, content, passages):
    assert list(chunks(read_document(content.encode(), name).parts[0], 800)) == passages


def test_a_percentage_reads_as_the_sheet_shows_it(folder, read):
    formats = {"0%_)": 0.2, "0.0%;[Red]-0.0%": 0.2, "0\\%": 20, '0"%"': 20, "0_%": 20}
    book = sheet_of([["Rate", "Note"], *([value, "x"] for value in formats.values())])
    for row, code in enumerate(formats, 2):
        book.active.cell(row, 1).number_format = code
    book.save(folder / "a.xlsx")
    assert read("a.xlsx")["text"].endswith("| 20% | x |\n" * 4 + "| 20 | x |")


def test_what_was_typed_into_a_pdf_form_is_read(folder, read):
    form = pypdf.PdfWriter(io.BytesIO(pdf("Claim")))
    name, text = pypdf.generic.NameObject, pypdf.generic.TextStringObject
    for field, value in [("金额", "1399.50"), ("Empty", "")]:
        widget = {"/Subtype": name("/Widget"), "/T": text(field), "/V": text(value)}
        form.add_annotation(0, pypdf.generic.DictionaryObject({name(k): v for k, v in widget.items()}))
    form.write(folder / "a.pdf")
    assert read("a.pdf")["text"] == "Claim\n金额: 1399.50"


def test_the_xml_of_office_2003_is_named_and_not_run_together(folder, read):
    cells = "<Cell><Data>1</Data></Cell><Cell><Data>20</Data></Cell>"
    (folder / "a.xls").write_text(f'<?xml version="1.0"?><Workbook><Row>{cells}</Row></Workbook>', "utf-8")
    with pytest.raises(CallboardError, match=r"Office 2003's XML.*xlsx"):
        read("a.xls")


def test_a_macs_file_name_is_found_and_escaped_json_is_spelt_out(folder, read):
    (folder / unicodedata.normalize("NFD", "café.json")).write_text(json.dumps({"city": "杭州"}), "utf-8")
    assert read("café.json")["text"] == '{"city": "杭州"}'
