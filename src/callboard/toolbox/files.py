"""Listing, reading, writing and searching the files of one folder, and of no other."""

import contextlib
import os
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.core.context import Context
from callboard.memory.documents import DESCRIPTION, MAX_BYTES, Documents, existing_folder, spelled
from callboard.models.embeddings import EmbedderSpec, load_embedder
from callboard.policies.approval import ApprovalOption
from callboard.tables.writing import replacing
from callboard.toolbox.pages import PAGE_SIZE, check_page_size, page_of, pages_of
from callboard.tools.tool import Tool

Place = str | os.PathLike[str]
Folder = Place | Callable[[Context[Any]], Place]
_MAX_LISTED = 200


def file_tools(
    folder: Folder,
    *,
    write: bool = False,
    approval: ApprovalOption = False,
    prefix: str = "",
    page_size: int = PAGE_SIZE,
) -> list[Tool]:
    """`list_files`, `read_file` and, with `write`, `write_file`. No path leads out of the folder.

    Args:
        folder: A path, or a function of the context that gives one for each call.
        approval: For `write_file`: True, or a predicate on `path` and `text`.
        prefix: Put before each name, for an agent with several folders.
    """
    root_for = _root_finder(folder)
    check_page_size(page_size)

    def list_files(ctx: Context, folder: str = "") -> dict[str, Any]:
        """List the files, with their sizes in bytes. Name a subfolder to list only that."""
        root = root_for(ctx)
        if not os.path.isdir(start := _inside(root, folder)):
            raise CallboardError(f"There is no folder {folder!r}. Leave it out to list everything.")
        files = list(_files_under(root, start))
        more = {"more": len(files) - _MAX_LISTED} if len(files) > _MAX_LISTED else {}
        return {"files": files[:_MAX_LISTED], **more}

    def read_file(path: str, ctx: Context, page: int = 1) -> dict[str, Any]:
        """Read one page of a text, HTML, PDF, Word, PowerPoint or spreadsheet file."""
        root = root_for(ctx)
        if not os.path.isfile(file := _inside(root, path)):
            raise CallboardError(f"There is no file {path!r}. {prefix}list_files gives their paths.")
        with _explained(path, "read"), file.open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise CallboardError(f"{path} cannot be read: it is larger than {MAX_BYTES >> 20} MB.")
        source = _name(root, file)
        return page_of(source, pages_of(source, data, page_size), page)

    def write_file(path: str, text: str, ctx: Context) -> dict[str, Any]:
        """Write a text file, replacing any that has this path."""
        root, data = root_for(ctx), text.encode(errors="replace")
        if os.path.isdir(file := _inside(root, path)):
            raise CallboardError(f"{path!r} is a folder. Give the path of a file.")
        with _explained(path, "written"), replacing(file) as opened:
            opened.write(data)
        return {"path": _name(root, file), "size": len(data)}

    tools = [Tool(f, name=prefix + f.__name__, repeatable=True) for f in (list_files, read_file)]
    if write:
        name = f"{prefix}write_file"
        tools.append(Tool(write_file, name=name, approval=approval, repeatable=True, once=False))
    return tools


def folder_search(
    folder: Folder,
    *,
    name: str = "search_documents",
    description: str = DESCRIPTION,
    limit: int = 5,
    chunk_size: int = 800,
    embedder: EmbedderSpec | None = None,
) -> Tool:
    """A tool that searches the files under a folder, as `Documents` does."""
    root_for = _root_finder(folder)
    check_count(limit, "the limit of folder_search")
    check_count(chunk_size, "the chunk_size of folder_search", least=50)
    loaded = None if embedder is None else load_embedder(embedder)

    @lru_cache(maxsize=64)
    def documents(root: Path) -> Documents:
        return Documents(root, limit=limit, chunk_size=chunk_size, embedder=loaded)

    async def search(query: str, ctx: Context) -> list[dict[str, Any]]:
        return await documents(root_for(ctx))._search(query, ctx)

    return Tool(search, name=name, description=description, repeatable=True)


def _root_finder(folder: Folder) -> Callable[[Context[Any]], Path]:
    if callable(folder):
        return lambda ctx: existing_folder(folder(ctx)).resolve()
    root = existing_folder(folder).resolve()
    return lambda _: root


def _inside(root: Path, path: str) -> Path:
    """Where the path really leads, once links are followed."""
    refusal = CallboardError(f"{path!r} is not inside the folder. Give a relative path, such as notes/a.md.")
    if PureWindowsPath(path).anchor:
        raise refusal
    try:
        given = root / path
        if not os.path.lexists(given):
            given = next((other for other in _other_spellings(root, path) if os.path.lexists(other)), given)
        real = Path(os.path.realpath(given))
        # At a loop of links, realpath gives up and leaves the links after it unresolved.
        if not real.is_relative_to(root) or Path(os.path.realpath(real)) != real:
            raise refusal
    except (ValueError, OSError):
        raise refusal from None
    if any(part.startswith(".") for part in real.relative_to(root).parts):
        raise CallboardError(f"{path!r} is hidden, and hidden files are out of reach.")
    return real


def _other_spellings(root: Path, path: str) -> Iterator[Path]:
    yield root / path.replace("\\", "/")
    yield root / unicodedata.normalize("NFD", path)  # as in an archive made on a Mac
    with contextlib.suppress(UnicodeError):
        yield root / os.fsdecode(path.encode("gb18030"))  # the reverse of `spelled`


def _name(root: Path, file: Path) -> str:
    return spelled(file.relative_to(root).as_posix())


def _files_under(root: Path, start: Path) -> Iterator[dict[str, Any]]:
    for parent, folders, names in os.walk(start):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            with contextlib.suppress(CallboardError, OSError):
                if (real := _inside(root, str(file.relative_to(root)))).is_file():
                    yield {"path": _name(root, file), "size": real.stat().st_size}


@contextlib.contextmanager
def _explained(path: str, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # whose own message would tell the model where the folder is
        raise CallboardError(f"{path} cannot be {verb}: {error.strerror}.") from None
