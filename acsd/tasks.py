"""Work that runs beside a request handler: shielded tasks, and the threads that parse and shape long prompts.

More threads would only contend for the GIL. Large prompts have their own, so that no trim queues behind one.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

LARGE_PROMPT_BYTES = 1 << 20
# Hashing and tokenizing release the GIL too briefly for the event loop to acquire it, yet each release restarts the
# loop's switch timer. The switch interval must therefore be shorter than the time between two releases.
SHORT_SWITCH_INTERVAL_SECONDS = 0.0001

_default_executor, _large_prompt_executor = ThreadPoolExecutor(1, "shaping"), ThreadPoolExecutor(1, "shaping-large")


class ShieldedTasks:
    """Tasks that run to completion even if their caller is cancelled or the daemon is stopping."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def run_shielded(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Future[T]":
        """Start `coroutine` and return a future whose cancellation does not cancel it."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    async def wait_until_idle(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def defer_cancellation(awaitable: Awaitable[T]) -> T:
    """Await `awaitable` to its end. A cancellation takes effect only then, so the caller's locks stay held."""
    future, cancellation = asyncio.ensure_future(awaitable), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from None if future.cancelled() else future.exception()
    return future.result()


async def run_in_worker(function: Callable[[], T], prompt_bytes: int) -> T:
    """Call `function` on the worker thread for prompts of `prompt_bytes`. A cancellation waits until it returns."""
    if prompt_bytes < LARGE_PROMPT_BYTES:
        future = _default_executor.submit(function)
    else:
        future = _large_prompt_executor.submit(_run_with_short_switch_interval, function)
    return await defer_cancellation(asyncio.wrap_future(future))


def _run_with_short_switch_interval(function: Callable[[], T]) -> T:
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(SHORT_SWITCH_INTERVAL_SECONDS)
    try:
        return function()
    finally:
        sys.setswitchinterval(previous_interval)
