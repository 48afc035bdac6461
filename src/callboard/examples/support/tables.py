"""The shop's CSV files: what each row holds, in the spellings that people and spreadsheets use."""

import logging
import re
import unicodedata
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from callboard import CallboardError
from callboard.tables import read_table

NUMBER = r"[A-Za-z_-]*[0-9][A-Za-z0-9_-]*"  # of an order or a parcel

_CHINESE = {"待发货": "preparing", "已发货": "shipped", "已签收": "delivered"}
_CHINESE |= {"未拆封": "unopened", "完好": "intact", "破损": "damaged"}


def _narrow(text: str) -> str:
    """A Chinese keyboard may type letters and digits at full width."""
    return unicodedata.normalize("NFKC", text)


def _keyword(text: str) -> str:
    word = _narrow(text).lower().rstrip(".。")
    return _CHINESE.get(word, word)


def _number(text: str) -> str:
    if not re.fullmatch(NUMBER, number := _narrow(text).upper()):
        raise ValueError("write letters, - or _, and at least one digit, like ORD-51")
    return number


def _money(text: str) -> str:
    figure = re.sub(r"[\s'¥元]|CNY|RMB", "", _narrow(text))
    if re.fullmatch(r"\d{1,3}(\.\d{3})+,\d\d?|\d+,\d\d?", figure):  # a decimal comma
        return figure.replace(".", "").replace(",", ".")
    if re.fullmatch(r"(\d{1,3}(,\d{3})+|\d+)(\.\d\d?)?", figure):
        return figure.replace(",", "")
    raise ValueError("write an amount in yuan, like 1899.00")


def _day(text: str) -> date:
    text = _narrow(text)
    if ago := re.fullmatch(r"today-(\d{1,4})", text.lower()):  # keeps sample orders fresh
        return date.today() - timedelta(days=int(ago[1]))
    if parts := re.fullmatch(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?([ T]\d.*)?", text):
        return date(*map(int, parts.groups()[:3]))
    raise ValueError("write a date with the year first, like 2026-09-06")


def _last_four(text: str) -> str:
    """Of a phone number. A spreadsheet drops the zero of 0123."""
    if not re.fullmatch(r"[\d\s()*+-]*", text := _narrow(text)):
        raise ValueError("write a phone number, or its last four digits")
    return digits.zfill(4) if (digits := re.sub(r"\D", "", text)[-4:]) else ""


Number = Annotated[str, BeforeValidator(_number)]
Category = Annotated[str, BeforeValidator(_keyword)]
Condition = Annotated[Literal["unopened", "intact", "damaged"], BeforeValidator(_keyword)]


class Order(BaseModel):
    order_id: Number
    item: str
    item_zh: str = ""
    category: Category
    amount: Annotated[Decimal, BeforeValidator(_money)]
    status: Annotated[Literal["preparing", "shipped", "delivered"], BeforeValidator(_keyword)]
    carrier: str = ""
    carrier_zh: str = ""
    tracking_no: Number | None = None
    delivered_on: Annotated[date, BeforeValidator(_day)] | None = None
    condition: Condition | None = None
    customer: str = ""
    phone: Annotated[str, BeforeValidator(_last_four)] = ""

    @property
    def owner(self) -> str:
        return self.customer or self.order_id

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
    days: Annotated[int, Field(ge=0), BeforeValidator(lambda days: _narrow(str(days)))]
    condition: Annotated[Literal["unopened", "intact"], BeforeValidator(_keyword)]
    examples: str = ""

    def is_named_in(self, message: str) -> bool:
        names = filter(None, map(str.strip, [self.name, self.name_zh, *re.split("[,，、]", self.examples)]))
        return any(re.search(rf"(?<![a-z]){re.escape(name)}", message, re.IGNORECASE) for name in names)


Row = TypeVar("Row", bound=BaseModel)


def read_rows(path: Path, kind: type[Row], unique: str = "") -> list[Row]:
    """The rows of a file, or an error that names the line and the cause."""
    table = read_table(path, *(name for name, field in kind.model_fields.items() if field.is_required()))
    for note in table.notes:
        logging.getLogger(__name__).warning("%s: %s", path, note)
    rows: dict[object, Row] = {}
    for line in table:
        place = f"{path}, line {line.number}"
        cells = {name: _tidy(str(line[name])) for name in kind.model_fields if line.get(name)}
        try:
            row = kind.model_validate(cells)
        except ValidationError as error:
            raise CallboardError(f"{place}: {_fault(error, cells)}.") from None
        key = getattr(row, unique, line.number)
        if rows.setdefault(key, row) != row:
            raise CallboardError(f"{place}: {key} is listed twice, with different details. Keep one row.")
    return list(rows.values())


def _tidy(cell: str) -> str:
    """Exports leave no-break spaces and NULs in text, which would end up in replies."""
    return " ".join(unicodedata.normalize("NFC", cell).replace("\0", "").split())


def _fault(error: ValidationError, cells: dict[str, str]) -> str:
    problem = error.errors()[0]
    cause = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return cause
    column = str(problem["loc"][0])
    return f"{column} is {cells[column]!r}: {cause}" if column in cells else f"{column} is empty"
