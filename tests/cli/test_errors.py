"""Each of these gets a short message that names the cause."""

import contextlib
import os
import resource
import socket
import sqlite3
import tempfile
from pathlib import Path

import pytest

from tests.helpers import python


def refused(finished, words, code=2):
    assert (finished.code, words in finished.err) == (code, True), finished
    assert len(finished.err.splitlines()) <= 2


def send(cli, text="hi", **options):
    return cli("run", "app.py", "-m", text, "--store", "s.db", **options)


def test_a_locked_store(cli):
    send(cli)
    with contextlib.closing(sqlite3.connect(cli.folder / "s.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        refused(send(cli), "is locked by another program")
        assert len(cli("runs", "--store", "s.db", "--json").json) == 1


def test_a_read_only_store():
    # Root may write anywhere, so the process gives that up once it has made the store.
    script = """
import os, sys
from callboard import CallboardError, Runner
from callboard.base.threads import wait_for
runner = Runner(abs, store=sys.argv[1])
runner.run_sync(1), wait_for(runner.close())
os.chmod(sys.argv[1], 0o444)
os.geteuid() or os.setuid(65534)
try:
    runner.run_sync(1)
except CallboardError as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        out, err = python("-c", script, Path(folder) / "s.db").communicate()
    assert "is read-only" in out, err


def test_a_full_disk_loses_nothing(cli):
    send(cli)

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    refused(send(cli, "x" * 120_000, preexec_fn=little_room), "disk may be full")
    assert send(cli).code == 0
    assert [run["status"] for run in cli("runs", "--store", "s.db", "--json").json] == ["done", "done"]


@pytest.mark.parametrize("keep", [0, 200])
def test_a_corrupt_store_is_left_as_it_is(cli, keep):
    send(cli)
    file = cli.folder / "s.db"
    damaged = file.read_bytes()[:keep].ljust(file.stat().st_size, b"x")
    file.write_bytes(damaged)
    refused(send(cli), "is corrupt")
    assert file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("PRAGMA user_version = 99", "from a newer Callboard"),
        ("PRAGMA application_id = 0", "not a Callboard store"),
    ],
)
def test_a_newer_or_foreign_store_is_left_as_it_is(cli, sql, words):
    send(cli)
    with contextlib.closing(sqlite3.connect(cli.folder / "s.db")) as db:
        db.execute(sql)
    before = (cli.folder / "s.db").read_bytes()
    refused(send(cli), words)
    assert (cli.folder / "s.db").read_bytes() == before


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1\nimport no_such_thing", "No module named 'no_such_thing' ("),
        ("def f(:", "broken.py, line 1"),
        ("from callboard import Agent\n\nAgent('a', mode='x')", "broken.py, line 3"),
        ("from callboard import Agent\ndesk = Agent('a')", "write broken.py:desk"),
    ],
)
def test_an_app_that_fails_to_load(cli, source, words):
    (cli.folder / "broken.py").write_text(source, encoding="utf-8")
    refused(cli("run", "broken.py", "-m", "hi"), words)


def test_a_reader_that_leaves_does_not_hang_the_run(cli):
    process = cli.start("run", "app.py", "-m", "order")
    process.stdout.close()
    assert process.wait(60) == 0
    process.stdin.close(), process.stderr.close()
    assert [run["status"] for run in cli("runs", "--json").json] == ["waiting"]


def test_names_that_lead_nowhere(cli):
    refused(cli("run", "suport"), "bundled example (")
    refused(cli("show", "run_x"), "There is no store at")
    refused(cli("run", "app.py", "-m", "hi", "--store", "."), "cannot be opened")
    url = cli("run", "app.py", "-m", "hi", "--store", "mysql://me:hunter2@localhost/db")
    refused(url, "mysql:// URL")
    assert "hunter2" not in url.err and not (cli.folder / ".callboard").exists()


def test_an_unreachable_model(cli):
    with socket.socket() as reserved:  # bound, and not listening
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        source = f"""
from callboard import Agent
from callboard.models import load_model
root_agent = Agent("a", model=load_model("openai-chat:m", base_url="http://{address}/v1"))
"""
        (cli.folder / "down.py").write_text(source, encoding="utf-8")
        refused(cli("run", "down.py", "-m", "hi"), address, code=1)


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--scorer", "app.py", "as FILE.py:NAME"),
        ("--setup", "fakes.py:reset", "There is no file fakes.py"),
        ("--column", "inptu=text", "Did you mean 'input'?"),
    ],
)
def test_a_slip_in_an_option_of_eval(cli, option, value, words):
    refused(cli("eval", "app.py", "cases.csv", option, value), words)


def test_a_new_project_runs_whatever_its_folder_is_called(cli):
    created = cli("new", "shop~1", env={"CALLBOARD_STORE": "s.db"})
    assert "--store" not in created.out and cli("check", "shop~1").code == 0
