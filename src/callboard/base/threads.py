"""Crossing between sync and async code: calling users' functions, and being called by them."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from callboard.base.errors import CallboardError

T = TypeVar("T")
Left = Callable[[Future[Any]], None]
_IDLE_SECONDS = 2.0
_loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}
_starting = threading.Lock()


async def call(function: Callable[[], Any], left: Left | None = None) -> Any:
    """A thread cannot be cancelled, so `left` is then given the future of what it will come to."""
    try:
        result = function() if inspect.iscoroutinefunction(function) else await in_thread(function, left)
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        # Nobody cancelled the run, so this is the function's own failure.
        raise RuntimeError(f"the function ended with {error!r}") from error


async def in_thread(function: Callable[[], Any], left: Left | None = None) -> Any:
    """The standard pool would cap concurrency, and a call that hung in it would block the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(None))

    _threads.start(functools.partial(contextvars.copy_context().run, work))
    try:
        await done
    except asyncio.CancelledError:
        if left is not None:
            left(outcome)
        raise
    if (error := outcome.exception()) is not None:
        raise error
    return outcome.result()


class _Threads:
    """As many daemon threads as there are calls. One that has finished waits a little for the next call."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []

    def start(self, work: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="callboard-call", daemon=True).start()
        inbox.put(work)

    def forget(self) -> None:
        self._idle.clear()

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        inbox.get()()
        while True:
            self._idle.append(inbox)
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                try:
                    return self._idle.remove(inbox)
                except ValueError:  # it has just been chosen
                    inbox.get()()


class Forkable:
    """Has threads, locks or connections, which a forked process must not go on using."""

    def mind_forks(self) -> None:
        """To be called once it is built."""
        with _forking:
            _forkables.add(self)

    def before_fork(self) -> None: ...
    def after_fork_in_parent(self) -> None: ...
    def after_fork_in_child(self) -> None: ...


def _before_fork() -> None:
    _forking.acquire()
    _held.extend(_forkables)
    for each in _held:
        each.before_fork()


def _after_fork(is_child: bool) -> None:
    global _starting
    if is_child:
        _starting = threading.Lock()
        _threads.forget()
    while _held:
        each = _held.pop()
        each.after_fork_in_child() if is_child else each.after_fork_in_parent()
    _forking.release()


_threads = _Threads()
_forking = threading.Lock()
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
_held: list[Forkable] = []  # during a fork
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )


class Callback:
    """A predicate or template that takes, by name, whichever it wants of a call's arguments and `ctx`."""

    def __init__(self, function: Callable[..., Any], names: Iterable[str], whole: str, what: str) -> None:
        """A lone parameter whose name is not on offer receives the value called `whole`."""
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._sources = {p.name: p.name for p in named}
        offered = {*names, "ctx", whole}
        unknown = [p.name for p in named if p.name not in offered and p.default is p.empty]
        if unknown and len(self._sources.keys() - {"ctx"}) > 1:
            raise CallboardError(
                f"{what} takes {unknown[0]!r}, but can only take {', '.join(sorted(offered))}."
            )
        self._sources |= dict.fromkeys(unknown, whole)

    async def __call__(self, arguments: Mapping[str, Any], /, **special: Any) -> Any:
        values = {**arguments, **special}
        chosen = dict(arguments) if self._takes_all else {}
        chosen |= {name: values[source] for name, source in self._sources.items() if source in values}
        return await call(functools.partial(self._function, **chosen))


def background_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop, so that connections outlive a call. It is kept by process id, for forks."""
    with _starting:
        if os.getpid() not in _loops:
            loop: asyncio.AbstractEventLoop
            if sys.platform == "win32":  # where a server's reloader may have chosen a loop without processes
                loop = asyncio.ProactorEventLoop()
            else:
                loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="callboard-sync", daemon=True)
            thread.start()
            _loops[os.getpid()] = loop, thread
    return _loops[os.getpid()][0]


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it on the background loop, from sync code."""
    loop = background_loop()
    if threading.current_thread() is _loops[os.getpid()][1]:
        coroutine.close()
        raise CallboardError(
            "run_sync was called by async code inside run_sync. Use `await runner.run(...)`."
        )
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C
