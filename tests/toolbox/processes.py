import asyncio
import contextlib
import socket
from pathlib import Path

from tests.helpers import eventually, python


def is_alive(pid):
    try:
        return b") Z" not in Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.asynccontextmanager
async def listening(port, *arguments):
    with python(*arguments, stdout=None, stderr=None) as process:
        try:
            await eventually(lambda: process.poll() is not None or is_open(port), 60)
            yield process
        finally:
            process.kill()
            await asyncio.to_thread(process.wait)
