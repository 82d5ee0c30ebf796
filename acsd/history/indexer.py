"""Updates the search index from the albums, in short batches, so that a search can run between them."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Concatenate, ParamSpec, TypeVar

from acsd.store import history, search_index
from acsd.store.connection import Connection, StoreError, is_corruption
from acsd.store.database import Database
from acsd.store.databases import Databases
from acsd.store.history import AlbumProgress

log = logging.getLogger(__name__)

# An album's `used_at` is the start of a call, which precedes the commit of its steps.
COMMIT_LAG_SECONDS = 300

P = ParamSpec("P")
T = TypeVar("T")
Throttle = Callable[[], Awaitable[None]]


class Indexer:
    """Owns the search index, which is opened on first use. It is in memory unless the albums are on disk."""

    def __init__(self, databases: Databases) -> None:
        self._album_database = databases.album_reader
        self._path = search_index.get_index_path(databases.path) if databases.are_albums_on_disk else None
        self._index: Database | None = None
        self._lock = asyncio.Lock()
        self._generation = 0
        self._complete_at = 0.0

    async def run_query(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._open_index() as index:
            return await index.run(query, *args, **kwargs)

    async def update_index(
        self,
        album_ids: Sequence[str] | None = None,
        timeout_seconds: float = math.inf,
        throttle: Throttle | None = None,
    ) -> bool:
        """Index the new messages of `album_ids`, or of all albums. Return False if `timeout_seconds` ran out.

        `throttle` is awaited before each batch.
        """
        deadline = time.monotonic() + timeout_seconds
        while True:
            generation, started_at = self._generation, time.time()
            used_since = self._complete_at - COMMIT_LAG_SECONDS if album_ids is None else -math.inf
            albums = await self._album_database.run(history.list_album_progress, used_since, album_ids)
            try:
                step_counts = (
                    await self.run_query(search_index.get_indexed_step_counts, [album.id for album in albums])
                    if albums
                    else []
                )
                for album, first_step in zip(albums, step_counts, strict=True):
                    if not await self._index_album(album, first_step, generation, deadline, throttle):
                        break
                else:
                    if generation == self._generation:
                        self._complete_at = started_at if album_ids is None else self._complete_at
                        return True
            except StoreError as error:
                if generation or not is_corruption(error):
                    raise
            if time.monotonic() >= deadline:
                return False

    async def prune_index(self) -> None:
        """Delete the documents of albums that no longer exist."""
        self._complete_at = 0  # the next update checks every album, in case the clock was set back
        if self._index is None:
            return
        indexed_ids = await self.run_query(search_index.list_albums)
        existing_ids = await self._album_database.run(history.get_member_keys, indexed_ids)
        for album_id in indexed_ids:
            while album_id not in existing_ids and await self.run_query(search_index.delete_batch, album_id):
                pass

    @asynccontextmanager
    async def delete_and_lock_index(self) -> AsyncIterator[None]:
        """Delete the whole index, and block indexing until exit. Deleted rows would remain in its segments."""
        async with self._lock:
            await self._delete_index()
            yield

    async def aclose(self) -> None:
        index, self._index = self._index, None
        if index:
            await index.close()

    async def _index_album(
        self, album: AlbumProgress, first_step: int, generation: int, deadline: float, throttle: Throttle | None
    ) -> bool:
        step, pending = first_step, list[tuple[bytes, float]]()
        while step < album.step_count:
            pending = pending or await self._album_database.run(history.list_added_messages, album.id, step)
            if throttle:
                await throttle()
            # One lock covers the read and the write, so that deleted text is never indexed again.
            async with self._open_index() as index:
                if generation != self._generation or time.monotonic() >= deadline:
                    return False
                [indexed_count] = await index.run(search_index.get_indexed_step_counts, [album.id])
                if indexed_count > step:  # a concurrent update has passed this one
                    step, pending = indexed_count, []
                    continue
                messages = await self._album_database.run(history.read_message_batch, album.id, pending)
                pending = pending[len(messages) :] if messages else []
                step = step if pending else min(step + history.STEP_BATCH_SIZE, album.step_count)
                await index.run(search_index.add_messages, album, messages, step)
        return True

    @asynccontextmanager
    async def _open_index(self) -> AsyncIterator[Database]:
        async with self._lock:
            try:
                if self._index is None:
                    self._index = await search_index.create_database(self._path)
                yield self._index
            except StoreError as error:
                if is_corruption(error):
                    log.warning("the search index is corrupt (%s) and will be rebuilt", error)
                    await self._delete_index()
                raise

    async def _delete_index(self) -> None:
        self._generation += 1
        self._complete_at = 0
        await self.aclose()
        if self._path:
            await asyncio.to_thread(search_index.delete_files, self._path)
