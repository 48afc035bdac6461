"""What agents remember. Give one or several as `Agent(memory=...)`."""

from callboard.core.shelves import Passage
from callboard.memory.documents import Documents
from callboard.memory.long_term import LongTerm
from callboard.memory.memories import Memories
from callboard.memory.scratchpad import Scratchpad
from callboard.memory.short_term import Relevant, Summary, Window

__all__ = ["Documents", "LongTerm", "Memories", "Passage", "Relevant", "Scratchpad", "Summary", "Window"]
