"""The host's side of the sandbox: what is mounted in it, and the limits that are kept from outside.

With no second process, one limit on address space bounds all of the code's memory. A limit on the number of
processes would not do: the kernel does not apply it to root, which is who runs most containers.
"""

import asyncio
import base64
import contextlib
import errno
import json
import os
import platform
import shutil
import site
import struct
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pydantic import Base64Bytes, BaseModel, Field, ValidationError

from callboard.memory.index import valid_text
from callboard.toolbox.sandbox.job import (
    MAX_FILE_BYTES,
    MAX_FILES,
    MAX_PRINTED,
    TOO_MUCH_OUTPUT,
    Job,
    Outcome,
)

_DISK = 128 << 20  # for each of the two folders that it can write to, both in memory
_MAX_THREADS = 64
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo")
_FONT_FOLDERS = ("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts")
_CJK_FONTS = (
    *("notosanscjk", "notosanssc", "sourcehansans", "wqy", "msyh", "simhei", "droidsansfallback"),
    *("notoserifcjk", "sourcehanserif", "simsun", "uming", "ukai"),
)
_ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "MPLBACKEND": "Agg",
    # Left alone, these reserve address space by the number of cores.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


class _Report(BaseModel):
    """The code could have written this itself, so nothing in it is trusted."""

    error: str | None
    files: dict[str, Base64Bytes] = Field(max_length=MAX_FILES)


class _Stop(Exception):
    pass


def obstacle() -> str | None:
    """Why the sandbox cannot be used on this machine, if it cannot."""
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        return "the bubblewrap sandbox needs Linux on x86-64 or ARM64"
    bwrap = shutil.which("bwrap")
    return _try(bwrap) if bwrap else "bubblewrap is not installed"


@cache
def _try(bwrap: str) -> str | None:
    try:
        with _command(bwrap, [], "-c", "pass") as (command, rules):
            done = subprocess.run(
                command, pass_fds=[rules], env={}, input=b"", capture_output=True, timeout=60
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"bubblewrap does not start here ({type(error).__name__})"
    said = done.stderr.decode(errors="replace").strip()[-200:]
    return f"bubblewrap 0.8 or later does not work here ({said})" if done.returncode else None


@contextlib.contextmanager
def _command(bwrap: str, options: list[str], *arguments: str) -> Iterator[tuple[list[str], int]]:
    """The command, and the descriptor that it must inherit."""
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    libraries = [str(Path(python).parent.parent / name) for name in ("lib", "lib64")]
    mounts = {path: path for path in (*_SYSTEM, *libraries, python)}
    mounts |= {package: f"/packages/{number}" for number, package in enumerate(_packages())}
    mounts[str(Path(__file__).with_name("inside.py"))] = "/inside.py"
    if font := _cjk_font():
        mounts[str(font)] = f"/font/cjk{font.suffix}"
    rules, writer = os.pipe()
    os.write(writer, program(platform.machine()))
    os.close(writer)
    command = [bwrap, "--unshare-all", "--unshare-user"]
    command += ["--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"]
    command += ["--hostname", "sandbox", "--as-pid-1", "--new-session", "--die-with-parent", *options]
    command += ["--seccomp", str(rules), "--size", str(_DISK), "--tmpfs", "/tmp"]
    command += ["--size", str(_DISK), "--tmpfs", "/work", "--chdir", "/work"]
    for source, target in mounts.items():
        command += ["--ro-bind-try", source, target]
    # No /proc and no real devices: to those, a sandbox that root started would still be their owner.
    command += ["--symlink", "/tmp/null", "/dev/null", "--remount-ro", "/"]
    # Wheels find their libraries beside them, but conda's packages look in their environment.
    for name, value in (_ENVIRONMENT | {"LD_LIBRARY_PATH": libraries[0]}).items():
        command += ["--setenv", name, value]
    try:
        yield [*command, python, "-I", "-S", "-u", "-X", "utf8", *arguments], rules
    finally:
        os.close(rules)


def _packages() -> list[str]:
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [path for path in sys.path if path in (*own, *site.getsitepackages())]


@cache
def _cjk_font() -> Path | None:
    found = [
        (rank, "regular" not in file.name.lower(), len(file.name), file)
        for folder in _FONT_FOLDERS
        for file in Path(os.path.expanduser(folder)).rglob("*.[oOtT][tT][cCfF]")
        for rank, start in enumerate(_CJK_FONTS)
        if file.name.lower().startswith(start)
    ]
    return min(found)[-1] if found else None


async def run(job: Job) -> Outcome:
    news, writer = os.pipe()
    os.set_blocking(news, False)
    try:
        options, pipe = ["--info-fd", str(writer)], subprocess.PIPE
        with _command(shutil.which("bwrap") or "bwrap", options, "/inside.py") as (command, rules):
            process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=[rules, writer], env={}
            )
        return await _attend(process, job, news)
    finally:
        os.close(news)
        os.close(writer)


async def _attend(process: asyncio.subprocess.Process, job: Job, news: int) -> Outcome:
    assert process.stdin and process.stdout and process.stderr
    printed, report, error, is_ready = bytearray(), bytearray(), None, False
    try:
        async with asyncio.timeout(job.seconds), asyncio.TaskGroup() as group:
            # Until it is set up, the sandbox would survive bubblewrap's death, so it gets no code.
            is_ready = bool(await process.stdout.read(1))
            process.stdin.write(_order(job))
            process.stdin.close()
            group.create_task(_collect(process.stderr, printed, MAX_PRINTED))
            group.create_task(_collect(process.stdout, report, 2 * MAX_FILE_BYTES))
            watching = group.create_task(_count_threads(news))
            await process.wait()
            watching.cancel()
    except* TimeoutError:
        error = job.too_slow
    except* _Stop as stops:
        error = str(stops.exceptions[0])
    finally:
        process.stdin.close()
        if not is_ready:  # it ends by itself, on finding no order
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 30)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await asyncio.gather(process.stdout.read(), process.stderr.read(), process.wait())
    output = valid_text(printed.decode(errors="replace"))
    if error:
        return Outcome(output, error)
    try:
        parsed = _Report.model_validate_json(report)
    except ValidationError:
        return Outcome(output, f"The interpreter died with code {process.returncode}, perhaps out of memory.")
    return Outcome(output, parsed.error, {_file_name(name): data for name, data in parsed.files.items()})


def _order(job: Job) -> bytes:
    files = {name: base64.b64encode(content).decode() for name, content in job.files.items()}
    limits = {"memory": job.memory, "max_files": MAX_FILES, "max_bytes": MAX_FILE_BYTES}
    return json.dumps({"code": job.code, "files": files, **limits}).encode()


def _file_name(name: str) -> str:
    plain = "".join(c if c.isprintable() and c not in "/\\:" else "_" for c in name)
    return plain.lstrip(". ")[-80:] or "file"


async def _collect(stream: asyncio.StreamReader, kept: bytearray, limit: int) -> None:
    while piece := await stream.read(1 << 16):
        kept += piece
        if len(kept) > limit:
            raise _Stop(TOO_MUCH_OUTPUT)


async def _count_threads(news: int) -> None:
    """`news` is where bubblewrap says which process it started."""
    said = b""
    while True:
        await asyncio.sleep(0.05)
        with contextlib.suppress(BlockingIOError):
            said += os.read(news, 4096)
        with contextlib.suppress(ValueError, OSError):
            if len(os.listdir(f"/proc/{json.loads(said)['child-pid']}/task")) > _MAX_THREADS:
                raise _Stop(f"Stopped: it started more than {_MAX_THREADS} threads.")


ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}  # its id, and its column below
_CLONE, _CLONE3, _CLONE_THREAD = (56, 220), 435, 0x10000
_REFUSED = {
    "fork": (57, None),
    "vfork": (58, None),
    "socket": (41, 198),  # a network namespace does not confine every kind, such as vsock
    # Memory that is not counted as address space.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # Ways to gain privileges, to outlive the host process, or to reach parts of the kernel that are shared.
    "unshare": (272, 97),
    "setns": (308, 268),
    "prctl": (157, 167),
    "ptrace": (101, 117),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL, _X32 = 0x7FFF0000, 0x00050000, 0x40000000


def program(machine: str) -> bytes:
    architecture, column = ARCHITECTURES[machine]
    refuse = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    # Each is an operation, how many to skip if it holds, how many if not, and an operand.
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, 1, number), refuse]
    # The flags of clone3 cannot be inspected. Told that it does not exist, libc uses clone.
    steps += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    steps += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    steps += [(_IF_SET, 1, 0, _CLONE_THREAD), refuse, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("=HBBI", *step) for step in steps)
