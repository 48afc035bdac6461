"""Separates a leading <think> block from the answer, however the tags are split across chunks."""

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"


class ThinkSplitter:
    def __init__(self, starts_thinking: bool) -> None:
        self.thought = ""
        self._starts_thinking = starts_thinking
        self._state: Literal["start", "thinking", "after", "answer"] = "start"
        self._held = ""

    def expect_no_thought(self) -> None:
        """The server separates reasoning itself, so the text does not start inside it."""
        self._starts_thinking = False

    def feed(self, text: str) -> str:
        """The part of the answer that `text` makes certain."""
        if self._state == "answer":
            return text
        text, self._held = self._held + text, ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._state = start.removeprefix(OPEN), "thinking"
            elif OPEN.startswith(start):
                self._held = text
                return ""
            else:
                self._state = "thinking" if self._starts_thinking else "answer"
        if self._state == "thinking":
            thought, closed, text = text.partition(CLOSE)
            if not closed:
                thought, self._held = thought[: -len(CLOSE)], thought[-len(CLOSE) :]
            self.thought += thought
            self._state = "after" if closed else "thinking"
        if self._state == "after" and (text := text.lstrip()):
            self._state = "answer"
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        if self._state == "thinking":
            self.thought += held
            return ""
        return held
