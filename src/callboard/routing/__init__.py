"""Choosing a label for a text from a few examples, with no call to a language model."""

from callboard.routing.router import Choice, ExampleRouter

__all__ = ["Choice", "ExampleRouter"]
