"""Files that hold users' text, which the machine's other users must not read."""

import contextlib
import os
import threading
from pathlib import Path

_OWN_FOLDER = ".callboard"
# Closing a file drops the whole process's locks on it, so no thread may open it while it is being made.
_making = threading.Lock()


def make_private(path: str | os.PathLike[str]) -> None:
    """Make the file and its missing folders, for their owner alone. What exists is left as it is."""
    file = Path(os.path.realpath(path))
    for folder in reversed(file.parents):
        if not folder.exists():
            folder.mkdir(0o700, exist_ok=True)
    with _making, contextlib.suppress(FileExistsError):
        os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def close_to_others(path: str | os.PathLike[str], *suffixes: str) -> None:
    """For a file of ours, those named like it, and our own folder. Sharing with only a group is a choice."""
    above = Path(os.path.abspath(path)).parents
    folders = [str(folder) for folder in above if folder.name == _OWN_FOLDER and not folder.is_symlink()]
    for each in [*folders, *(os.path.realpath(path) + suffix for suffix in ("", *suffixes))]:
        with contextlib.suppress(OSError):  # it is not there, or is someone else's
            if (mode := os.stat(each).st_mode) & 0o007:
                os.chmod(each, mode & 0o700)
