import asyncio
import threading

import pytest

from acsd.tasks import run_in_worker


async def test_canceled_caller_holds_its_lock_until_the_worker_returns():
    lock, is_started, may_return = asyncio.Lock(), threading.Event(), threading.Event()

    def block_worker():
        is_started.set()
        may_return.wait()

    async def run_with_lock():
        async with lock:
            await run_in_worker(block_worker, 0)

    task = asyncio.create_task(run_with_lock())
    await asyncio.to_thread(is_started.wait)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    was_locked = lock.locked()
    may_return.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (was_locked, lock.locked()) == (True, False)
