"""The program inside the sandbox. It reads an order from stdin, and reports on stdout.

It runs without Callboard, and nothing depends on its good behaviour once the limits are set.
"""

import ast
import base64
import importlib.machinery
import json
import linecache
import logging
import os
import resource
import site
import sys
import traceback
import types
import warnings
from pathlib import Path
from typing import Any

_WORK = Path("/work")
_NAME = "<code>"
_RESERVE = 8 << 20  # of memory, with which to report that the rest ran out
_saved_figures: list[Any] = []


class _OnImport:
    """Adjusts matplotlib if the code imports it, which is too slow to do for code that does not."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        adjust = {"matplotlib.font_manager": _fall_back_to_cjk, "matplotlib.figure": _note_saving}.get(name)
        spec: Any = adjust and importlib.machinery.PathFinder.find_spec(name, path)
        if adjust and spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), adjust(module))
        return spec


def _fall_back_to_cjk(fonts: Any) -> None:
    """Added to every lookup, and not to the settings, which styles and the code itself overwrite."""
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    for file in Path("/font").glob("*"):
        known = len(fonts.fontManager.ttflist)
        fonts.fontManager.addfont(file)
        faces = fonts.fontManager.ttflist[known:]
        face = next((face for face in faces if face.name.endswith(" SC")), faces[0])
        font = fonts.findfont(fonts.FontProperties(family=[face.name]))
        find = fonts.fontManager._find_fonts_by_props
        fonts.fontManager._find_fonts_by_props = lambda *a, find=find, font=font, **k: [*find(*a, **k), font]


def _note_saving(figures: Any) -> None:
    save = figures.Figure.savefig

    def savefig(figure: Any, target: Any, **options: Any) -> None:
        save(figure, target, **options)
        if isinstance(target, str | Path) and Path(target).resolve().is_relative_to(_WORK):
            _saved_figures.append(figure)

    figures.Figure.savefig = savefig


def _execute(code: str, module: types.ModuleType) -> None:
    """As in a notebook, the value of a last expression is printed."""
    linecache.cache[_NAME] = (len(code), None, code.splitlines(keepends=True), _NAME)
    tree = ast.parse(code, _NAME)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        exec(compile(tree, _NAME, "exec"), vars(module))
        if isinstance(last, ast.Expr):
            sys.displayhook(eval(compile(ast.Expression(last.value), _NAME, "eval"), vars(module)))
    except SystemExit as ending:
        if ending.code:
            raise
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for number in pyplot.get_fignums():
            if (figure := pyplot.figure(number)).axes and figure not in _saved_figures:
                figure.savefig(_WORK / f"figure-{number}.png", bbox_inches="tight")


def _explain(error: BaseException, memory: int) -> str:
    """Only the code's own lines: a model learns nothing from twenty frames of pandas."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"line {frame.lineno}: {frame.line}\n" for frame in frames if frame.filename == _NAME][-5:]
    lines += traceback.format_exception_only(error)
    if isinstance(error, MemoryError) or "failed to map segment" in str(error):
        lines.append(f"The limit on memory is {memory >> 20} MB.")
    elif isinstance(error, PermissionError) and (error.filename is None or frames[-1].name == "_posix_spawn"):
        lines.append("The sandbox has no network, and allows no other process.")
    return "".join(lines).strip().encode(errors="replace").decode()


def _written(given: dict[str, bytes], max_files: int, room: int) -> dict[str, str]:
    files: dict[str, str] = {}
    left_out = 0
    for file in sorted(_WORK.rglob("*")):
        name = os.fsencode(file.relative_to(_WORK)).decode(errors="replace")
        if file.is_symlink() or not file.is_file() or "__pycache__" in name:
            continue
        size = file.stat().st_size
        if name in given and size == len(given[name]) and file.read_bytes() == given[name]:
            continue
        if len(files) == max_files or size > room:
            left_out += 1
            continue
        files[name], room = base64.b64encode(file.read_bytes()).decode(), room - size
    if left_out:
        os.write(2, f"\n[{left_out} of the files were too many or too large to keep]\n".encode())
    return files


def main() -> None:
    os.write(1, b"\n")  # ready
    order = json.load(sys.stdin)
    given = {name: base64.b64decode(content) for name, content in order.pop("files").items()}
    for name, content in given.items():
        (_WORK / name).write_bytes(content)
    report = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    sys.path += [*sorted(map(str, Path("/packages").glob("*"))), str(_WORK)]
    sys.meta_path.insert(0, _OnImport())
    site.setquit()
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    os.nice(5)
    for limit, value in (
        (resource.RLIMIT_AS, order["memory"]),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)
    memory = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (memory - _RESERVE, memory))
    error = None
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        _execute(order["code"], module)
    except BaseException as raised:
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        traceback.clear_frames(raised.__traceback__)
        vars(module).clear()  # it may hold all the memory that there is
        error = _explain(raised, order["memory"])
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    vars(module).clear()  # which closes, and so flushes, files that were left open
    json.dump({"error": error, "files": _written(given, order["max_files"], order["max_bytes"])}, report)
    report.flush()
    os._exit(0)  # without waiting for its threads


if __name__ == "__main__":
    main()
