"""An asynchronous database connection that runs transactions on its own thread."""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

import aiosqlite

from acsd.store.connection import (
    BUSY_TIMEOUT_SECONDS,
    Connection,
    connect,
    get_error_code,
    mark_if_corrupt,
    run_checkpoint,
)

P = ParamSpec("P")
T = TypeVar("T")

# All calls queue for one thread. While another process holds the lock, full busy timeouts would add up.
CONTENDED_BUSY_TIMEOUT_SECONDS = 0.005
# Maximum delay of a background write, for batching.
WRITE_BATCH_DELAY_SECONDS = 0.005

WriteFunction = Callable[[Connection], object]
Connector = Callable[[type[Connection]], Connection]  # takes the `factory` for `sqlite3.connect`
_Job = Callable[[Connection], object]


class _Write(NamedTuple):
    function: WriteFunction
    on_error: Callable[[Exception], object]  # called on the database's thread


class _JobConnection(Connection):
    """A connection whose `commit` runs the next queued job.

    aiosqlite has no public method that runs a function on its thread, but it does call `commit` there. `Database`
    queues exactly one job for each such call.
    """

    jobs: deque[_Job]
    _is_running_job = False

    def commit(self) -> None:
        if self._is_running_job:
            super().commit()
            return
        self._is_running_job = True
        try:
            self.jobs.popleft()(self)
        finally:
            self._is_running_job = False


class Database:
    """Writes commit in submission order, and before any operation that is submitted later.

    Open it with `async with`, or with `await` and a later `close`.
    """

    def __init__(self, path: Path | None, connector: Connector | None = None) -> None:
        """Use the main database at `path`, or in memory if it is None. `connector` opens another kind of database."""
        self._path = path
        self._connector = connector or partial(connect, path)
        self._connection = aiosqlite.Connection(self._connect, iter_chunk_size=64)
        self._jobs: deque[_Job] = deque()
        self._is_open = False
        self._is_contended = False
        self._checkpointed_changes = 0
        self._pending_writes: deque[_Write] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._flush_tasks: set[asyncio.Task[None]] = set()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._connection
        self._is_open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run(self, function: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function` in one transaction and one thread hop. A hop per statement would cost more than the SQL."""
        results: list[T] = []

        def run_after_writes(db: Connection) -> None:
            self._flush_writes(db)
            results.append(self._run_transaction(db, lambda: function(db, *args, **kwargs)))

        await self._submit_job(run_after_writes)
        return results[0]

    async def write(self, function: WriteFunction) -> None:
        """Run `function` in a batch with the other pending writes. It must be safe to retry after a rollback."""
        errors: list[Exception] = []
        self._pending_writes.append(_Write(function, errors.append))
        await self._submit_job(self._flush_writes)
        if errors:
            raise errors[0]

    def schedule_write(self, function: WriteFunction, on_error: Callable[[Exception], None]) -> None:
        """Like `write`, but return immediately. `on_error` is called on the event loop if the write fails."""
        loop = asyncio.get_running_loop()
        self._pending_writes.append(_Write(function, lambda error: loop.call_soon_threadsafe(on_error, error)))
        self._timer = self._timer or loop.call_later(WRITE_BATCH_DELAY_SECONDS, self._flush_in_background)

    async def run_checkpoint(self, min_changed_rows: int = 0) -> None:
        """Checkpoint the WAL, unless fewer than `min_changed_rows` have changed since this method last did."""

        def checkpoint_if_due(db: Connection) -> None:
            if db.total_changes - self._checkpointed_changes >= min_changed_rows:
                self._checkpointed_changes = db.total_changes
                run_checkpoint(db)

        await self.run(checkpoint_if_due)

    async def close(self) -> None:
        """Commit the pending writes and close the connection."""
        if self._pending_writes or self._flush_tasks or self._timer:
            await asyncio.gather(self._submit_job(self._flush_writes), *self._flush_tasks)
        self._is_open = False
        await self._connection.close()

    def _connect(self) -> Connection:
        connection = self._connector(_JobConnection)
        assert isinstance(connection, _JobConnection)
        connection.jobs = self._jobs
        return connection

    async def _submit_job(self, job: _Job) -> None:
        """Run `job` on the database's thread. It runs even if the caller is canceled while waiting."""
        if self._timer:
            self._timer.cancel()  # every job flushes the pending writes
            self._timer = None
        if not self._is_open:
            raise ValueError("the database is not open")
        # `commit` is queued before the next suspension point, so jobs and commits stay in the same order.
        self._jobs.append(job)
        await self._connection.commit()

    def _flush_in_background(self) -> None:
        task = asyncio.create_task(self._submit_job(self._flush_writes))
        self._flush_tasks.add(task)
        task.add_done_callback(self._flush_tasks.discard)

    def _flush_writes(self, db: Connection) -> None:
        if writes := [self._pending_writes.popleft() for _ in range(len(self._pending_writes))]:
            self._write_batch(db, writes)

    def _write_batch(self, db: Connection, writes: list[_Write]) -> None:
        try:
            self._run_transaction(db, lambda: [write.function(db) for write in writes])
        except Exception as error:
            if len(writes) == 1:
                writes[0].on_error(error)
                return
            for write in writes:  # retry separately, because only one of them may have failed
                self._write_batch(db, [write])

    def _run_transaction(self, db: Connection, function: Callable[[], T]) -> T:
        change_count = db.total_changes
        try:
            with db:
                result = function()
        except sqlite3.Error as error:
            mark_if_corrupt(self._path, error)
            if get_error_code(error) == sqlite3.SQLITE_BUSY:
                self._set_contended(db, True)
            raise
        if self._is_contended and db.total_changes != change_count:
            self._set_contended(db, False)
        return result

    def _set_contended(self, db: Connection, is_contended: bool) -> None:
        self._is_contended = is_contended
        timeout_seconds = CONTENDED_BUSY_TIMEOUT_SECONDS if is_contended else BUSY_TIMEOUT_SECONDS
        db.execute(f"PRAGMA busy_timeout = {1000 * timeout_seconds:.0f}")
