"""A fork is a new run that begins as a copy of another's journal, up to one step.

`prefix` chooses and edits the entries, `fork` stores them, and `family` tells what related runs have done.
"""
