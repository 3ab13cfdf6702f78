"""The event loop, and blocking work beside it.

Each system has `new_event_loop`, its fastest, and `new_plain_loop`, which needs only the standard library. Both can
carry the connections of `agent.host.sockets`.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

if sys.platform == "win32":
    from agent.host.windows import threads as _system
else:
    from agent.host.linux import threads as _system

new_event_loop = _system.new_event_loop

_P = ParamSpec("_P")
_T = TypeVar("_T")


def in_thread(work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> asyncio.Future[_T]:
    """Like `asyncio.to_thread`, except that a thread stuck on a dead link holds up neither others nor our exit."""
    return asyncio.wrap_future(start_thread(work, *args, **kwargs))


def run_apart(work: Coroutine[Any, Any, _T]) -> _T:
    """Like `asyncio.run`, but on a thread of its own, since the caller's may have a running loop, as in Jupyter."""
    loop = _system.new_plain_loop()
    task = loop.create_task(work)

    async def finish() -> _T:
        return await task

    def run() -> _T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(finish())

    outcome = start_thread(run)
    try:
        return outcome.result()
    finally:
        # After Ctrl-C, the work must still stop its children.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        wait([outcome])


def start_thread(work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
    """A daemon thread, since an executor's would hold up the exit after Ctrl-C."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
