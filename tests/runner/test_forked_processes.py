"""A runner that was used before a fork, as under gunicorn or Celery."""

import os

import pytest

from tests.helpers import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
PROGRAM = """
import multiprocessing, sys, threading
from callboard import CallboardError, Runner

began, forked = threading.Event(), threading.Event()

def double(number: int) -> int:
    if number == 0:
        began.set(), forked.wait()
    return number * 2

def work(number):
    try:
        return sum(runner.run_sync(n, key=f"k{n}").output for n in range(1, 21))
    except CallboardError as error:
        return str(error)

runner = Runner(double, store=sys.argv[1])
slow = threading.Thread(target=lambda: print(runner.run_sync(0).status))
slow.start(), began.wait()
with multiprocessing.get_context("fork").Pool(2) as pool:
    forked.set(), slow.join()
    children = pool.map_async(work, range(2))
    print(work(0), *set(children.get(60)), sep="\\n")
"""


def forked_with(store, folder):
    out, errors = python("-c", PROGRAM, store, cwd=folder).communicate(timeout=100)
    assert out, errors
    return out.splitlines()


def test_parent_and_children_share_a_file(tmp_path):
    assert forked_with("runs.db", tmp_path) == ["done", "420", "420"]


def test_a_store_in_memory_is_refused_at_once_in_the_child(tmp_path):
    *parent, child = forked_with("memory", tmp_path)
    assert parent == ["done", "420"] and "Make a Runner after the fork" in child
