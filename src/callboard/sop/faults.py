"""Collecting what is wrong with a definition, each fault with its place."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from callboard.base.options import closest

Place = tuple[str | int, ...]  # as in `base.yaml`, which is slow to import


@dataclass
class Faults:
    file: str = ""
    lines: dict[Place, int] = field(default_factory=dict)
    errors: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def error(self, place: Place, text: str) -> None:
        self.errors.append((self._line(place), self._located(place, text)))

    def warn(self, place: Place, text: str) -> None:
        self.warnings.append(self._located(place, text))

    def _line(self, place: Place) -> int:
        known = (place[:length] for length in range(len(place), -1, -1))
        return next((self.lines[part] for part in known if part in self.lines), 1)

    def _located(self, place: Place, text: str) -> str:
        if self.file:
            return f"{self.file}, line {self._line(place)}: {text}"
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
        return f"{path[1:]}: {text}" if path else text


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    names = sorted(known) if isinstance(known, set) else list(known)
    if match := closest(word, names):
        return f"Did you mean {match}?"
    listed = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    return " ".join(filter(None, [listed and f"Choose from: {listed}.", otherwise]))
