"""Models that run on this machine, through llama.cpp."""

from callboard.models.local.model import LocalModel

__all__ = ["LocalModel"]
