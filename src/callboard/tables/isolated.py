"""Runs a parser in a process of its own, since a small file can take hours or gigabytes to parse.

That process does not import Callboard, so neither may the parser's module.
"""

import contextlib
import importlib.util
import inspect
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Failed(Exception):
    """With the last words of the process."""


def isolated(function: Callable[..., T], *arguments: Any, memory: int, seconds: float | None = None) -> T:
    order = pickle.dumps((inspect.getfile(function), function.__name__, arguments, memory, seconds))
    command = [sys.executable, "-P", __file__]
    try:
        done = subprocess.run(command, input=order, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Failed(f"extracting its text took more than {seconds:.3g} s") from None
    if done.returncode:
        raise Failed(done.stderr.decode(errors="replace").strip())
    return cast(T, pickle.loads(done.stdout))


def _main() -> None:
    file, name, arguments, memory, seconds = pickle.load(sys.stdin.buffer)
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if seconds:  # should the parent die
            resource.setrlimit(resource.RLIMIT_CPU, (int(seconds) + 2,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    spec: Any = importlib.util.spec_from_file_location("parser", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    pickle.dump(getattr(module, name)(*arguments), sys.stdout.buffer)


if __name__ == "__main__":
    _main()
