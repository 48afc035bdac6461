"""Who holds a lease, and whether they are known to be dead. In doubt, the lease has to expire."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_in_use: set[str] = set()


@contextlib.contextmanager
def new_owner() -> Iterator[str]:
    """A name for one stretch of work in this process. It counts as dead once the block is left."""
    pid = os.getpid()
    owner = f"{_machine()} {pid} {_own_start(pid)} {secrets.token_hex(4)}"
    _in_use.add(owner)
    try:
        yield owner
    finally:
        _in_use.discard(owner)


def is_dead(owner: str) -> bool:
    machine, pid_text, start, _ = owner.rsplit(" ", 3)
    pid = int(pid_text)
    if machine != _machine():
        return False
    if pid == os.getpid():
        return owner not in _in_use
    if os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return _start(pid) not in (start, "unknown")


@cache
def _machine() -> str:
    """Equal only where a process id means the same process: one boot, one pid namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
        return f"{boot}:{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start(pid: int) -> str:
    """When a process began, which tells it from a later one with the same id."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return "unknown"
    return "zombie" if fields[0] in (b"Z", b"X") else fields[19].decode()


_own_start = cache(_start)
