"""The attempts that an unfinished evaluation has made, one a line, in a file beside its store."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from callboard.core.errors import CallboardError
from callboard.core.values import adapter, dumps
from callboard.evaluation.report import Attempt


class Progress:
    def __init__(self, store: str | os.PathLike[str], identity: str) -> None:
        name = os.fspath(store)
        if "://" in name:
            raise CallboardError('An evaluation keeps a store of its own. Give a file path, or "memory".')
        is_kept = name not in ("memory", ":memory:")
        self._path = Path(f"{os.path.expanduser(name)}.{identity}.jsonl") if is_kept else None

    def read(self) -> dict[str, Attempt]:
        found: dict[str, Attempt] = {}
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            with contextlib.suppress(ValueError):  # a kill cut it short
                key, attempt = json.loads(line)
                found[key] = adapter(Attempt).validate_python(attempt)
        return found

    def add(self, key: str, attempt: Attempt) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + dumps([key, dataclasses.asdict(attempt)]))
        except OSError as error:
            raise CallboardError(f"Cannot write {self._path}: {error.strerror}.") from None

    def forget(self) -> None:
        if self._path and self._path.exists():
            self._path.unlink(missing_ok=True)
