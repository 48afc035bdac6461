"""A dict that notices when a part that has changed is set without having been read."""

from collections.abc import Callable
from typing import Any


class Watched(dict[str, Any]):
    def __init__(self, now: dict[str, Any], before: dict[str, Any], on_stale: Callable[[], None]) -> None:
        super().__init__({key: watched(value, before.get(key), on_stale) for key, value in now.items()})
        self._unread = {key for key in now if now[key] != before.get(key)}
        self._on_stale = on_stale

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._unread:
            self._on_stale()
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def watched(now: Any, before: Any, on_stale: Callable[[], None]) -> Any:
    is_changed = isinstance(now, dict) and isinstance(before, dict) and now != before
    return Watched(now, before, on_stale) if is_changed else now
