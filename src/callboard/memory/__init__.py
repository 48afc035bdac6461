"""What agents remember."""

from callboard.core.shelves import Passage
from callboard.memory.documents import Documents
from callboard.memory.long_term import LongTerm

__all__ = ["Documents", "LongTerm", "Passage"]
