"""Running a model's Python where it can do no harm."""

import asyncio
import dataclasses
import importlib.util
import logging
import os
import re
import weakref
from collections.abc import Sequence
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, check_seconds
from callboard.core import artifacts
from callboard.core.context import Context
from callboard.memory.index import valid_text
from callboard.policies.approval import ApprovalOption
from callboard.toolbox.sandbox import bubblewrap, restricted
from callboard.toolbox.sandbox.job import Job
from callboard.tools.tool import Tool

log = logging.getLogger("callboard")
_DESCRIPTION = (
    "Run Python with pandas and matplotlib, without network. Print what you want to see. "
    "Charts, and files that you write, come back as artifacts. Nothing is kept between calls."
)
_BARE = (
    "Run Python, without pandas or network. Print what you want to see. "
    "Files that you write come back as artifacts. Nothing is kept between calls."
)
_RESTRICTED = (
    "Run Python in a restricted interpreter: no pandas, no charts, and little of the standard library. "
    "Print what you want to see. Nothing is kept between calls."
)
_FENCED = re.compile(r"\s*```\w*\n(.*?)```\s*", re.DOTALL)
# A fan-out must not start a hundred interpreters, each entitled to all of its memory.
_turns: weakref.WeakValueDictionary[Any, asyncio.Semaphore] = weakref.WeakValueDictionary()


def python_sandbox(
    *,
    name: str = "run_python",
    timeout: float = 30,
    memory_mb: int = 1024,
    output_size: int = 4000,
    approval: ApprovalOption = False,
) -> Tool:
    """A tool that runs Python under bubblewrap, or else in a restricted interpreter. Never without either.

    Args:
        timeout: Seconds that one call may run.
        memory_mb: The most address space that it may use. pandas with matplotlib needs about 400.
        output_size: How many characters of what it prints come back.
    """
    check_seconds(timeout, "The timeout of python_sandbox")
    check_count(memory_mb, "the memory_mb of python_sandbox", least=64)
    check_count(output_size, "the output_size of python_sandbox", least=100)
    obstacle = bubblewrap.obstacle()

    async def run_python(code: str, ctx: Context, files: Sequence[str] = ()) -> dict[str, Any]:
        """
        Args:
            files: Ids of artifacts, which the code can then open by their names.
        """
        fenced = _FENCED.fullmatch(code)
        code = valid_text(fenced[1] if fenced else code)
        job = Job(code, await _inputs(ctx, files), timeout, memory_mb << 20)
        async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(os.cpu_count() or 1)):
            outcome = await (restricted.run(job, obstacle) if obstacle else bubblewrap.run(job))
        saved = [await ctx.save_artifact(file, content) for file, content in outcome.files.items()]
        result = {
            "output": _shortened(outcome.output, output_size),
            "artifacts": [dataclasses.asdict(artifact) for artifact in saved],
        }
        if outcome.error:
            result["error"] = _shortened(outcome.error, output_size)
        if obstacle:
            result["note"] = f"Run in a restricted interpreter, without pandas or charts, because {obstacle}."
            if name not in warned:
                warned.add(name)
                log.warning("%s uses a restricted interpreter, because %s.", name, obstacle)
        return result

    warned: set[str] = set()
    has_extra = all(map(importlib.util.find_spec, ("pandas", "matplotlib")))
    description = _RESTRICTED if obstacle else _DESCRIPTION if has_extra else _BARE
    return Tool(
        run_python, name=name, description=description, approval=approval, repeatable=True, once=False
    )


async def _inputs(ctx: Context, ids: Sequence[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for artifact_id in ids:
        artifact, content = await artifacts.find(ctx._execution.store, ctx._execution.run, artifact_id)
        name = re.split(r"[/\\]", artifact.name)[-1].lstrip(".") or artifact.id
        if files.setdefault(name, content) != content:
            raise CallboardError(f"Two of these files are named {name!r}. Pass only one of them.")
    return files


def _shortened(text: str, size: int) -> str:
    """The end stays too, since that is where a result or an error is."""
    if len(text) <= size:
        return text
    return f"{text[: size // 2]}\n[{len(text) - size} characters are left out]\n{text[-size // 2 :]}"
