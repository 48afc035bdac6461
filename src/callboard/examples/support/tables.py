"""The shop's CSV files: what each row holds, in the spellings that people and spreadsheets use."""

import contextlib
import logging
import re
import unicodedata
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from callboard import CallboardError
from callboard.tables import read_table

NUMBER = r"[A-Za-z_-]*[0-9][A-Za-z0-9_-]*"  # of an order or a parcel

_CHINESE = {"待发货": "preparing", "已发货": "shipped", "已签收": "delivered"}
_CHINESE |= {"未拆封": "unopened", "完好": "intact", "破损": "damaged"}
_CURRENCY = re.compile(r"US\$|[$€£¥元]|CNY|RMB|USD|EUR|GBP", re.IGNORECASE)
_SAME_CURRENCY = {"元": "¥", "CNY": "¥", "RMB": "¥", "USD": "$", "US$": "$", "EUR": "€", "GBP": "£"}
_ORDERS = {
    "": ["%Y %m %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%a %b %d %Y", "%a %d %b %Y"],
    "day first": ["%d %m %Y", "%d %m %y"],
    "month first": ["%m %d %Y", "%m %d %y"],
    "year first": ["%y %m %d"],
}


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
    figure = re.sub(r"[\s']", "", _CURRENCY.sub("", _narrow(text)))
    if re.fullmatch(r"\d{1,3}(\.\d{3})+,\d\d?|\d+,\d\d?", figure):  # a decimal comma
        return figure.replace(".", "").replace(",", ".")
    if re.fullmatch(r"(\d{1,3}(,\d{3})+|\d+)(\.\d\d?)?", figure):
        return figure.replace(",", "")
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", figure) and (exact := Decimal(figure)) == round(exact, 2):
        return f"{exact:.2f}"
    if re.fullmatch(r"\d+\.\d\d(00+|0{6,}\d+|9{6,}\d+)", figure):  # from a database, or a float
        return f"{Decimal(figure):.2f}"
    if re.fullmatch(r"\d{1,3}\.\d{3}", figure):
        raise ValueError("its point may mark thousands or decimals. Write an amount like 1899.00")
    raise ValueError("write an amount that is not negative, with two decimals at most, like 1899.00")


def _currencies(cells: Iterable[str]) -> set[str]:
    signs = {sign.upper() for cell in cells for sign in _CURRENCY.findall(_narrow(cell))}
    return {_SAME_CURRENCY.get(sign, sign) for sign in signs}


def _readings(text: str) -> dict[str, date]:
    """The days that a cell may mean, by the order of its parts, or under "" if that is plain."""
    text = re.sub(r"[ T,]+\d\d?:\d\d.*", "", _narrow(text))  # the time of day
    if ago := re.fullmatch(r"today-(\d{1,4})", text.lower()):  # keeps sample orders fresh
        return {"": date.today() - timedelta(days=int(ago[1]))}
    if re.fullmatch(r"[3-6]\d{4}([.,]\d+)?", text):  # a spreadsheet's count of days
        return {"": date(1899, 12, 30) + timedelta(days=int(text[:5]))}
    parts, found = " ".join(re.findall(r"\d+|(?<![\da-z])[a-z]+", text.lower())), {}
    parts = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", re.sub(r"(?<=[a-z]{3})[a-z]+", "", parts))
    for order, formats in _ORDERS.items():
        for each in formats:
            with contextlib.suppress(ValueError):
                found[order] = datetime.strptime(parts, each).date()
    return {"": found[""]} if "" in found else found


def _day(text: str, info: ValidationInfo) -> date:
    """9/6/2026 is read only if the rest of its column shows which comes first, as 9/16/2026 does."""
    if not (readings := _readings(text)):
        raise ValueError("that is no date. Write one like 2026-09-06")
    shown = (info.context or {}).get("orders", readings)
    days = sorted({day for order, day in readings.items() if order in shown} or set(readings.values()))
    if len(days) > 1:
        raise ValueError(f"write a date with the year first, since it may be {' or '.join(map(str, days))}")
    return days[0]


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
    currency: str = "¥"  # the sign that the file's amounts have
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
    if len(signs := _currencies(str(line.get("amount", "")) for line in table)) > 1:
        raise CallboardError(f"{path} has amounts in {' and '.join(sorted(signs))}. Use one currency.")
    currency = {"currency": signs.pop()} if signs else {}
    days = (_readings(str(line.get("delivered_on", ""))) for line in table)
    context = {"orders": set(_ORDERS).intersection(*(day for day in days if day and "" not in day))}
    for note in table.notes:
        logging.getLogger(__name__).warning("%s: %s", path, note)
    rows: dict[object, Row] = {}
    for line in table:
        place = f"{path}, line {line.number}"
        cells = {name: _tidy(str(line[name])) for name in kind.model_fields if line.get(name)}
        try:
            row = kind.model_validate(cells | currency, context=context)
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
