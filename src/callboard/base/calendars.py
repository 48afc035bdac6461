"""Time as an office counts it: dates as people write them, and working days and hours.

A calendar is plain JSON, since cases and requests keep theirs.
"""

import contextlib
import itertools
import logging
import re
import unicodedata
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache, lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from callboard.base.errors import CallboardError
from callboard.base.options import closest, require, seconds
from callboard.base.values import clip, dumps, loads

log = logging.getLogger("callboard")
Calendar = Mapping[str, Any]
KEYS = ("zone", "country", "hours", "holidays", "workdays")
CLOCK_SLACK = 3600.0  # a time recorded further ahead than this came from a clock that was wrong
_WORKING = re.compile(r"(\d+(?:\.\d+)?) ?(?:(?:working|business) (day|hour|minute)s?|个?工作(日|小时))")
_UNITS = {"day": 86400, "日": 86400, "hour": 3600, "小时": 3600, "minute": 60}
_DATE = re.compile(r"(\d{4}) ?[-/.年] ?(\d\d?) ?[-/.月] ?(\d\d?) ?[日号]?")
_HOURS = re.compile(r"(\d\d?):([0-5]\d) ?[-–~] ?(\d\d?):([0-5]\d)")
_WEEK = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MOST_DAYS = 3660


def _tidy(given: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(given)).split())


def read_date(given: Any) -> date:
    with contextlib.suppress(ValueError):
        if found := _DATE.fullmatch(_tidy(given)):
            return date(*map(int, found.groups()))
    raise CallboardError(
        f"{clip(repr(given), 60)} is not a date. Write year, month and day, as in 2027-01-31"
    )


def read_moment(given: Any, calendar: Calendar | None) -> datetime:
    """A date begins at midnight. Without an offset, a time is in the calendar's zone, or else in UTC."""
    text = _tidy(given).partition("[")[0]
    with contextlib.suppress(ValueError, OverflowError, CallboardError):
        if found := _DATE.match(text):
            clock = re.sub(r"^(?=\d:)", "0", text[found.end() :].lstrip(" Tt").upper()) or "00:00"
            moment = datetime.combine(read_date(found[0].strip()), time.fromisoformat(clock.replace(" ", "")))
            moment = moment if moment.tzinfo else moment.replace(tzinfo=_zone(calendar))
            moment.astimezone(UTC)
            return moment
    raise CallboardError(f"{clip(repr(given), 60)} is not a time. Write it as in 2027-01-31 14:30")


def _zone(calendar: Calendar | None) -> tzinfo:
    return ZoneInfo(calendar["zone"]) if calendar else UTC


def read_calendar(given: Any) -> dict[str, Any]:
    """From what an author wrote."""
    if not isinstance(given, Mapping) or not given.get("zone"):
        raise CallboardError("A calendar needs its time zone, as in {zone: Asia/Shanghai, country: CN}.")
    for key in given.keys() - set(KEYS):
        hint = (
            f"Did you mean {match}?" if (match := closest(str(key), KEYS)) else f"It has {', '.join(KEYS)}."
        )
        raise CallboardError(f"A calendar has no `{key}`. {hint}")
    calendar: dict[str, Any] = {
        "zone": str(given["zone"]),
        "hours": _hours(given.get("hours") or "09:00-17:00"),
    }
    try:
        _zone(calendar)
    except (LookupError, ValueError, OSError):
        raise CallboardError(
            f"There is no time zone {calendar['zone']}. Write one such as Asia/Shanghai."
        ) from None
    if given.get("country"):
        calendar["country"] = str(given["country"]).strip().upper()
        _official(calendar["country"])
    for key in ("holidays", "workdays"):
        if days := sorted({day for item in _listed(given.get(key)) for day in _days(item)}):
            calendar[key] = days
    if both := set(calendar.get("holidays", ())) & set(calendar.get("workdays", ())):
        raise CallboardError(f"{min(both)} is among both the holidays and the workdays. Keep one.")
    return calendar


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | set) else [] if given is None else [given]


def _hours(given: Any) -> list[list[int]]:
    """In minutes from midnight."""
    spans = []
    for item in _listed(given):
        found = _HOURS.fullmatch(_tidy(item))
        start, end = (int(found[i]) * 60 + int(found[i + 1]) if found else 0 for i in (1, 3))
        if not start < end <= 1440:
            raise CallboardError(
                f'{item} is not a stretch of one day. Write "09:00-12:00", and split a night at 24:00.'
            )
        spans.append([start, end])
    spans.sort()
    if any(one[1] > other[0] for one, other in itertools.pairwise(spans)):
        raise CallboardError("The calendar's hours overlap. Give each stretch once.")
    return spans


def _days(given: Any) -> list[str]:
    """From a date, FIRST..LAST or a day of the week."""
    text = _tidy(given).lower()
    if names := [name for name in _WEEK if text in (name, name[:3])]:
        return names
    try:
        first, *_, last = [read_date(part) for part in re.split(r"\.\.|~| to |至", text)] * 2
    except CallboardError as error:
        raise CallboardError(f"{error}; or 2027-10-01..2027-10-07, or saturday.") from None
    if not 0 <= (length := (last - first).days) <= 366:
        raise CallboardError(f"{text} must run forward, and for a year at most.")
    return [str(first + timedelta(days)) for days in range(length + 1)]


@cache
def _official(country: str) -> Any:
    require("calendar", "holidays")
    import holidays

    code, _, region = country.partition("-")
    try:
        return holidays.country_holidays(code, subdiv=region or None)
    except NotImplementedError:
        raise CallboardError(
            f"No holidays are known for {country}. Give a code such as CN, US or DE-BY, or list `holidays`."
        ) from None


def first_unknown_year(calendar: Calendar, year: int) -> int | None:
    """From this year on. China and some others decree each year's days off only shortly before it."""
    if "country" not in calendar:
        return None
    official = _official(calendar["country"])
    decreed = max(official.special_public_holidays) if official.has_substituted_holidays else 0
    if decreed < 2025:  # its holidays follow from rules
        return None
    own = {day[:4] for key in ("holidays", "workdays") for day in calendar.get(key, ())}
    return next(later for later in range(max(year, decreed + 1), 10_001) if str(later) not in own)


def unknown_year(calendar: Calendar, year: int) -> str:
    return (
        f"The holidays package has no official dates for {calendar['country']} in {year}, so its moved days "
        "off and worked weekends would be miscounted. Upgrade the package, or list that year's dates in the "
        "calendar's `holidays` and `workdays`."
    )


def period_of(duration: Any, calendar: Any = None) -> dict[str, Any]:
    """A length as the journal keeps it. For working time, `period` only says roughly how long it is."""
    kept = {} if calendar is None else {"calendar": read_calendar(calendar)}
    found = _WORKING.fullmatch(_tidy(duration).lower())
    if found and 0 < (period := float(found[1]) * _UNITS[found[2] or found[3]]) <= _MOST_DAYS * 28800:
        return {"period": period, "working": found[0], **kept}
    return {"period": None if duration is None else seconds(duration)}


def end_of(start: float, length: Mapping[str, Any], calendar: Calendar | None) -> float | None:
    """When a length from `period_of` is over. One of working time uses its own calendar, or else this."""
    if "working" not in length:
        return length["period"] and start + length["period"]  # type: ignore[no-any-return]
    if not (calendar := length.get("calendar") or calendar):
        raise CallboardError(
            f'"{length["working"]}" needs a calendar, as in Assign(..., calendar={{"zone": "Asia/Shanghai", '
            '"country": "CN"}). Inside a procedure, give that a `calendar`.'
        )
    scale: float = calendar.get("scale", 1)
    return start + (_office(dumps(calendar)).after(start, length["working"]) - start) / scale


class _Office:
    def __init__(self, calendar: Calendar) -> None:
        self._calendar, self._zone = calendar, _zone(calendar)
        self._own = dict.fromkeys(calendar.get("holidays", ()), False)
        self._own |= dict.fromkeys(calendar.get("workdays", ()), True)
        self._years: set[int] = set()
        self._stretches = lru_cache(maxsize=2 * _MOST_DAYS)(self._hours_on)

    def after(self, start: float, working: str) -> float:
        found = _WORKING.fullmatch(working)
        assert found is not None
        unit = _UNITS[found[2] or found[3]]
        whole_day = 60 * sum(end - begin for begin, end in self._calendar["hours"])
        left = float(found[1]) * (whole_day if unit == 86400 else unit)
        first = datetime.fromtimestamp(start, self._zone).date()
        for days in range(10 * _MOST_DAYS):
            for opens, closes in self._stretches(first + timedelta(days)):
                if left <= (there := closes - max(opens, start)):
                    return max(opens, start) + left
                left -= max(there, 0)
        raise CallboardError(f"The calendar does not have {working} in a hundred years. Check its holidays.")

    def _hours_on(self, day: date) -> list[tuple[float, float]]:
        midnight = datetime.combine(day, time(), self._zone)
        return [
            (
                (midnight + timedelta(minutes=begin)).timestamp(),
                (midnight + timedelta(minutes=end)).timestamp(),
            )
            for begin, end in (self._calendar["hours"] if self._is_worked(day) else ())
        ]

    def _is_worked(self, day: date) -> bool:
        calendar, weekly = self._calendar, self._own.get(_WEEK[day.weekday()])
        if str(day) in self._own:
            return self._own[str(day)]
        if "country" not in calendar:
            return day.weekday() < 5 if weekly is None else weekly
        if day.year not in self._years and first_unknown_year(calendar, day.year) == day.year:
            log.warning("%s", unknown_year(calendar, day.year))
        self._years.add(day.year)
        official = _official(calendar["country"])
        return bool(official.is_working_day(day) if weekly is None else weekly and day not in official)


@lru_cache(maxsize=64)
def _office(calendar: str) -> _Office:
    return _Office(loads(calendar))
