"""The shop's CSV files: what each row holds, and how to read them as spreadsheets save them."""

import codecs
import csv
import io
import re
import unicodedata
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from callboard import CallboardError

NUMBER = r"[A-Za-z_-]*[0-9][A-Za-z0-9_-]*"  # of an order or a parcel

_CHINESE = {"待发货": "preparing", "已发货": "shipped", "已签收": "delivered"}
_CHINESE |= {"未拆封": "unopened", "完好": "intact", "破损": "damaged"}


def _word(text: str) -> str:
    return _CHINESE.get(text, text.lower())


def _money(text: str) -> str:
    figure = re.sub(r"[\s'¥元]|CNY|RMB", "", unicodedata.normalize("NFKC", text))
    if re.fullmatch(r"\d{1,3}(\.\d{3})+,\d\d?|\d+,\d\d?", figure):  # a decimal comma
        return figure.replace(".", "").replace(",", ".")
    if re.fullmatch(r"(\d{1,3}(,\d{3})+|\d+)(\.\d\d?)?", figure):
        return figure.replace(",", "")
    raise ValueError("write an amount in yuan, like 1899.00")


def _day(text: str) -> date:
    if ago := re.fullmatch(r"today-(\d{1,4})", text.lower()):  # keeps sample orders fresh
        return date.today() - timedelta(days=int(ago[1]))
    if parts := re.fullmatch(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?([ T]\d.*)?", text):
        return date(*map(int, parts.groups()[:3]))
    raise ValueError("write a date with the year first, like 2026-09-06")


Number = Annotated[str, Field(pattern=f"^{NUMBER}$"), BeforeValidator(str.upper)]
Category = Annotated[str, BeforeValidator(str.lower)]
Condition = Annotated[Literal["unopened", "intact", "damaged"], BeforeValidator(_word)]


class Order(BaseModel):
    order_id: Number
    item: str
    item_zh: str = ""
    category: Category
    amount: Annotated[Decimal, BeforeValidator(_money)]
    status: Annotated[Literal["preparing", "shipped", "delivered"], BeforeValidator(_word)]
    carrier: str = ""
    carrier_zh: str = ""
    tracking_no: Number | None = None
    delivered_on: Annotated[date, BeforeValidator(_day)] | None = None
    condition: Condition | None = None

    @model_validator(mode="after")
    def _has_what_its_status_needs(self) -> "Order":
        if self.status == "delivered" and not (self.delivered_on and self.condition):
            raise ValueError("a delivered order needs delivered_on and condition")
        if self.status == "shipped" and not self.tracking_no:
            raise ValueError("a shipped order needs a tracking_no")
        return self


class ParcelEvent(BaseModel):
    tracking_no: Number
    event: str
    event_zh: str = ""


class Policy(BaseModel):
    category: Category
    name: str
    name_zh: str = ""
    days: Annotated[int, Field(ge=0)]
    condition: Annotated[Literal["unopened", "intact"], BeforeValidator(_word)]
    examples: str = ""

    def is_named_in(self, message: str) -> bool:
        names = filter(None, map(str.strip, [self.name, self.name_zh, *re.split("[,，、]", self.examples)]))
        return any(re.search(rf"(?<![a-z]){re.escape(name)}", message, re.IGNORECASE) for name in names)


Row = TypeVar("Row", bound=BaseModel)


def read_table(path: Path, kind: type[Row], unique: str = "") -> list[Row]:
    """The rows of a file, or an error that names the line and the cause."""
    header, lines = _find_table(path, [name for name, f in kind.model_fields.items() if f.is_required()])
    rows: dict[object, Row] = {}
    for number, cells in lines:
        place = f"{path}, line {number}"
        if any(cells[len(header) :]):
            raise CallboardError(f"{place}: more cells than columns. Put quotes around a cell with a comma.")
        try:
            row = kind.model_validate({name: cell for name, cell in zip(header, cells, strict=False) if cell})
        except ValidationError as error:
            problem = error.errors()[0]
            cell = f" is {problem['input']!r}" if isinstance(problem["input"], str) else ""
            cause = problem["msg"].removeprefix("Value error, ")
            raise CallboardError(f"{place}: {(problem['loc'] or ['row'])[0]}{cell}: {cause}.") from None
        key = getattr(row, unique, number)
        if rows.setdefault(key, row) != row:
            raise CallboardError(f"{place}: {key} is listed twice, with different details. Keep one row.")
    return list(rows.values())


def _find_table(path: Path, required: list[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header is the first line that names every required column, whichever delimiter it uses."""
    text = _decode(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise CallboardError(f"{path}, line {reader.line_num}: {error}.") from None
        for index, (_, cells) in enumerate(lines):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            if set(required) <= set(header):
                return header, [line for line in lines[index + 1 :] if any(line[1]) and line[1] != cells]
    raise CallboardError(f"{path} has no header line with the columns {', '.join(required)}.")


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CallboardError(f"Cannot read {path}: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "gb18030"]:
        try:
            return unicodedata.normalize("NFC", data.decode(encoding))
        except UnicodeDecodeError:
            continue
    raise CallboardError(f"{path} is neither UTF-8 nor GBK text. Save it as CSV UTF-8.")
