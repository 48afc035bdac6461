"""Runs on many machines. Temporal decides which worker advances a run, and when; the store has all else.

A large map's items are dealt out to child runs. Neither code nor items travel: a child finds both by
replaying its parent up to the map. Only `driver`, `connection`, `worker` and `workflow` need Temporal, so the
embedded driver can finish a run that has children.
"""
