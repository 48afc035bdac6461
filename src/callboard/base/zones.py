"""A datetime's time zone, which JSON would lose. It is kept as RFC 9557 has it, in brackets at the end."""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Collection
from datetime import datetime, time
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from pydantic import ValidationError

T = TypeVar("T")
ZONED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.+-]+)\[([\w/+-]+)\]")


def _name(moment: datetime | time) -> str | None:
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)  # the second is pytz's


def same_moment(a: Any, b: Any) -> bool:
    """`==` takes a zone for its present offset, though a day later the two may be an hour apart."""

    def traits(moment: datetime | time) -> tuple[Any, ...]:
        is_fixed = moment.tzinfo is None or moment.tzinfo.utcoffset(None) is not None
        return moment.replace(tzinfo=None), moment.utcoffset(), _name(moment) or is_fixed

    return traits(a) == traits(b)


def with_zones(stored: Any, dumped: Any) -> Any:
    """A value's JSON form, with the zones that its Python dump shows."""
    if isinstance(dumped, datetime) and isinstance(stored, str) and (name := _name(dumped)):
        return f"{dumped.isoformat()}[{name}]"
    if isinstance(dumped, dict) and isinstance(stored, dict) and len(stored) == len(dumped):
        return dict(with_zones(list(stored.items()), list(dumped.items())))
    if isinstance(dumped, list | tuple | set | frozenset | deque) and isinstance(stored, list | tuple):
        return list(map(with_zones, stored, dumped)) if len(stored) == len(dumped) else stored
    return stored


def revalidate(error: ValidationError, stored: Any, validate: Callable[[Any], T]) -> T:
    """Try again with a datetime for each zoned text that was refused. Where text is wanted, it stays text."""
    refused = {
        text
        for problem in error.errors(include_url=False)
        if isinstance(text := problem["input"], str) and ZONED.fullmatch(text)
    }
    if not refused:
        raise error
    return validate(_replaced(stored, refused))


def _replaced(value: Any, texts: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {_replaced(key, texts): _replaced(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, texts) for item in value]
    if isinstance(value, str) and value in texts:
        text, _, name = value[:-1].partition("[")
        with contextlib.suppress(ValueError, OverflowError):
            return _in_zone(datetime.fromisoformat(text), name)
    return value


def _in_zone(moment: datetime, name: str) -> datetime:
    """If this machine lacks the zone, or its rules have changed since, the instant still holds."""
    try:
        zone = ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        return moment
    for fold in (0, 1):  # the offset tells apart the hour that comes twice
        if (local := moment.replace(tzinfo=zone, fold=fold)).utcoffset() == moment.utcoffset():
            return local
    return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)
