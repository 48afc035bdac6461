"""What many test files share."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

from callboard.runner import host_of

ROOT = Path(__file__).parent.parent


def stored(runner):
    """A runner's store."""
    return host_of(runner).store


async def eventually(check, seconds=20):
    """Wait until `check`, sync or async, gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            value = check()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.01)


def wait_until(check, seconds=30):
    give_up = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return value


def python(*arguments, env=None, **options):
    """Start a real process that can import the tests' own modules."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
        "COLUMNS": "200",
        **(env or {}),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes | options)


def lines(path):
    return Path(path).read_text(encoding="utf-8").splitlines() if Path(path).exists() else []


def append(path, line):
    with open(path, "a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def results_in(prompt):
    """The tool results at the end of a prompt."""
    found = []
    for message in reversed(prompt.messages):
        if message.role != "tool":
            break
        found.insert(0, message.text)
    return found


def calls_then_reports(*calls):
    """A script with no memory, so it suits restarts: make these calls, then say what came back."""
    return lambda prompt: " | ".join(results_in(prompt)) or list(calls)


def assert_paired(prompt):
    owed = 0
    for message in prompt.messages:
        assert (message.role == "tool") == (owed > 0), prompt.messages
        owed = owed - 1 if message.role == "tool" else len(message.calls)
    assert owed == 0, prompt.messages
