"""Without bubblewrap: Monty, an interpreter for part of Python that has no way to reach the host."""

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path

from callboard.base.errors import CallboardError
from callboard.base.options import require
from callboard.toolbox.sandbox.job import MAX_PRINTED, TOO_MUCH_OUTPUT, Job, Outcome


async def run(job: Job, obstacle: str) -> Outcome:
    try:
        require("toolbox", "pydantic_monty")
    except CallboardError as error:
        raise CallboardError(f"The code was not run, because {obstacle}. {error}") from None
    printed, loop = bytearray(), asyncio.get_running_loop()

    def on_print(_stream: str, text: str) -> None:
        if len(printed) <= MAX_PRINTED:
            printed.extend(text.encode(errors="replace"))
            if len(printed) > MAX_PRINTED:
                loop.call_soon_threadsafe(running.cancel)

    with tempfile.TemporaryDirectory() as folder:
        for name, content in job.files.items():
            Path(folder, name).write_bytes(content)
        running = asyncio.create_task(_interpret(job, folder, on_print))
        # Unlike a plain await, this tells its cancellation from that of the whole call.
        (ending,) = await asyncio.gather(running, return_exceptions=True)
    if len(printed) > MAX_PRINTED:
        ending = TOO_MUCH_OUTPUT
    elif isinstance(ending, TimeoutError):
        ending = job.too_slow
    elif isinstance(ending, BaseException):
        raise ending
    return Outcome(printed.decode(errors="replace"), ending)


async def _interpret(job: Job, folder: str, on_print: Callable[[str, str], None]) -> str | None:
    """The code's error, if it had one."""
    import pydantic_monty as monty

    # Its own limit on time does not count sleep, but it holds even if this process dies.
    limits = monty.ResourceLimits(max_memory=job.memory, max_feed_duration_secs=job.seconds + 1)
    try:
        with monty.MountDir(host_path=folder, virtual_path="/work", mode="read-only") as mount:
            async with (
                monty.AsyncMonty(max_processes=1) as pool,
                pool.checkout(limits=limits) as session,
                asyncio.timeout(job.seconds),
            ):
                value = await session.feed_run(job.code, print_callback=on_print, mount=mount, cwd="/work")
    except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
        return error.display()
    except monty.MontyError as error:
        return str(error)
    if value is not None:
        on_print("stdout", f"{value!r}\n")
    return None
