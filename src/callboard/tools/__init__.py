"""Functions as tools, and the aids that keep a cheap model honest."""
