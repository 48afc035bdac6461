"""What agents remember. Give one or several as `Agent(memory=...)`."""

from callboard.memory.documents import Documents
from callboard.memory.kinds import Relevant, Scratchpad, Summary, Window
from callboard.memory.long_term import LongTerm, Memories
from callboard.stores.shelves import Passage

__all__ = ["Documents", "LongTerm", "Memories", "Passage", "Relevant", "Scratchpad", "Summary", "Window"]
