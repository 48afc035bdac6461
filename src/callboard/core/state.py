"""Session state as one step sees it. Its writes commit together with the step's result."""

import bisect
import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from callboard.base.errors import CallboardError, RunFault
from callboard.base.values import dumps, encode
from callboard.base.watched import watched
from callboard.journal.effects import is_under
from callboard.journal.records import Overwrite, Run

Writes = dict[str, str | None]
RESERVED = "callboard:"  # keys that the library keeps for itself
PINNED = RESERVED + "pinned"
CUSTOMER = RESERVED + "customer"
FORKED = (PINNED, CUSTOMER)  # a fork takes these along, as it does the app's own keys
VERSION = RESERVED + "version"  # counts the writes to the keys that a fork takes along
_WRITER = RESERVED + "by:"  # before a key: the run and the step that last wrote it
_ABSENT: Any = object()


class StateConflict(RunFault):
    """Two steps that ran at once changed one value in ways that do not combine."""


@dataclass(slots=True)
class _Slot:
    """One key that the step has touched."""

    value: Any
    base: str | None  # the JSON that it started from
    was_read: bool = True  # a write that depends on no read cannot lose an update
    fresh: bool = True
    is_known: bool = True  # the step has read it at some time, so even a later write may depend on it
    updates: list[Callable[[Any], Any]] = field(default_factory=list)


class State(MutableMapping[str, Any]):
    """A dict of JSON values that lasts as long as the session."""

    def __init__(
        self, live: Mapping[str, str], note: Callable[[str, Callable[[], Any]], Any], run_id: str, path: str
    ) -> None:
        """`live` is the session's state as JSON text. Reads go through `note`, so a replay sees the same."""
        self._live = live
        self._note = note
        self._run_id, self._path = run_id, path
        self._slots: dict[str, _Slot] = {}
        self._first: dict[str, str | None] = {}  # each key as it first read it, or last wrote it
        self._stale: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        value = self._slot(key).value
        if value is _ABSENT:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise CallboardError(f"State keys must be text, not {key!r}.")
        _text(key, value)
        slot = self._slots.get(key)
        if slot is None or not slot.fresh:
            is_known = slot is not None and slot.is_known
            self._slots[key] = _Slot(value, slot.base if slot else None, was_read=False, is_known=is_known)
        else:
            slot.value, slot.updates = value, []

    def __delitem__(self, key: str) -> None:
        self[key]
        self._slots[key].value, self._slots[key].updates = _ABSENT, []

    def __iter__(self) -> Iterator[str]:
        keys = dict.fromkeys(
            [
                *self._note("state keys", lambda: [key for key in self._live if not key.startswith(_WRITER)]),
                *self._slots,
            ]
        )
        return iter([key for key in keys if not key.startswith(RESERVED) and key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def apply(self, key: str, function: Callable[[Any], Any], default: Any = None) -> None:
        """Replace a value with `function(value)`, without losing what a parallel step did to it.

        The function is called again, on the newer value, if another step changes the key first.
        """
        slot = self._slot(key)
        start = _text(key, default)

        def update(value: Any) -> Any:
            return function(_value(start) if value is _ABSENT else value)

        if slot.updates or (slot.was_read and _text(key, slot.value) == slot.base):
            slot.updates.append(update)
        slot.value = update(slot.value)

    def _slot(self, key: str) -> _Slot:
        slot = self._slots.get(key)
        if slot is None or not (slot.fresh or _text(key, slot.value) != slot.base):
            text = self._note(f"state:{key}", lambda: self._live.get(key))
            # Setting a part of a dict reads the dict afresh, but the new part may come from an earlier read.
            first = self._first.setdefault(key, text)
            value = _value(text)
            value = value if first == text else watched(value, _value(first), lambda: self._stale.add(key))
            slot = self._slots[key] = _Slot(value, text)
        return slot

    def _is_dirty(self) -> bool:
        changed = (not s.was_read or _text(key, s.value) != s.base for key, s in self._slots.items())
        return bool(self._stale) or any(changed)

    def _merge(self) -> dict[str, str | None]:
        """The writes that bring this step's changes into the state as it now stands."""
        changes = {}
        for key, slot in self._slots.items():
            text = _text(key, slot.value)
            if key in self._stale and not slot.updates and self._was_written_by_another(key):
                raise _conflict(key)
            if slot.was_read and text == slot.base:
                continue
            may_be_stale = slot.was_read or (slot.is_known and self._was_written_by_another(key))
            if may_be_stale and self._live.get(key) != slot.base:
                base, theirs = _value(slot.base), _value(self._live.get(key))
                for update in slot.updates:
                    base, theirs = update(base), update(theirs)
                text = _text(key, _combine(key, base, slot.value, theirs))
            changes[key] = text
        return changes

    def _was_written_by_another(self, key: str) -> bool:
        """A step may write over what its own steps have written."""
        run_id, path = json.loads(self._live.get(_WRITER + key, "null")) or (self._run_id, self._path)
        return run_id != self._run_id or not is_under(path, self._path)

    def _mark_saved(self) -> None:
        # Slots are kept, so that a list handed out earlier is still watched for changes.
        self._stale.clear()
        for key, slot in self._slots.items():
            if (text := _text(key, slot.value)) != slot.base:
                self._first[key] = text
            self._slots[key] = _Slot(slot.value, text, fresh=False, is_known=slot.is_known)


def with_history(
    live: Mapping[str, str], changes: Writes, run: Run, path: str
) -> tuple[Writes, list[Overwrite]]:
    """The changes with who made them, and how a fork can take them back."""
    if not (keys := [key for key in changes if key in FORKED or not key.startswith(RESERVED)]):
        return changes, []
    version = int(live.get(VERSION, 0)) + 1
    writers = {_WRITER + key: dumps([run.id, path]) for key in keys}
    patches = {key: _patch(changes[key] or "", live.get(key, "")) for key in keys}
    overwrites = [Overwrite(version, key, run.id, run.seq, path, patch) for key, patch in patches.items()]
    return {**changes, **writers, VERSION: str(version)}, overwrites


def _patch(new: str, old: str) -> str:
    """How much of the new text to keep, and what follows it. A list that grows then costs little."""
    kept = bisect.bisect_left(range(len(old) + 1), True, key=lambda n: not new.startswith(old[:n])) - 1
    return dumps([kept, old[kept:]])


def merged(key: str, base: str | None, ours: str | None, theirs: str | None) -> str | None:
    """Two changes to one value, each as JSON text. Raises `StateConflict`."""
    return _text(key, _combine(key, _value(base), _value(ours), _value(theirs)))


def _combine(key: str, base: Any, ours: Any, theirs: Any) -> Any:
    """Three-way merge: appends to a list and changes to different keys of a dict all survive."""
    if ours == base or theirs == base:
        return theirs if ours == base else ours
    if isinstance(ours, list) and isinstance(theirs, list):
        start = base if isinstance(base, list) else []
        if ours[: len(start)] == start:
            return theirs + ours[len(start) :]
    if isinstance(ours, dict) and isinstance(theirs, dict):
        sides = (base if isinstance(base, dict) else {}, ours, theirs)
        merged = {k: _combine(key, *(side.get(k, _ABSENT) for side in sides)) for k in theirs | ours}
        return {k: value for k, value in merged.items() if value is not _ABSENT}
    if ours == theirs and (isinstance(ours, str | bool) or ours is None or ours is _ABSENT):
        return ours  # but two counters that both went from 1 to 2 have lost an update
    raise _conflict(key)


def _conflict(key: str) -> StateConflict:
    return StateConflict(
        f"Two steps changed state[{key!r}] at the same time, and one update would be lost. "
        f"Use ctx.state.apply({key!r}, function, default) for a value that steps or runs share."
    )


def _text(key: str, value: Any) -> str | None:
    return None if value is _ABSENT else dumps(encode(value, Any, f"state[{key!r}]"))


def _value(text: str | None) -> Any:
    return _ABSENT if text is None else json.loads(text)
