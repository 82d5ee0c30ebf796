"""Deletes stored text, on request or by the retention settings. The ledger is never changed.

Every step on a writing connection is one short transaction, because model calls queue behind it.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from acsd.config.recall import RetentionSettings
from acsd.errors import UserError
from acsd.history import side_calls
from acsd.history.album_repository import AlbumRepository
from acsd.history.reply_storage import ReplyStorage
from acsd.store import deletion, erasure, replies, sessions
from acsd.store.connection import Connection
from acsd.store.database import Database
from acsd.store.sessions import Selection

SECONDS_PER_DAY = 86_400
MIN_RETENTION_DAYS = 7
CHECKPOINT_ATTEMPTS = 50
CHECKPOINT_RETRY_SECONDS = 0.1
BATCHES_PER_CHECKPOINT = 4
# A call makes several database operations in a row. Without an interval, each would wait for another batch.
BATCH_INTERVAL_SECONDS = 0.001
ALBUM_BATCH_SIZE = 200


class TextStore(NamedTuple):
    """A database that may hold conversation text, and the objects that cache it in memory, if there are any."""

    writer: Database
    reader: Database
    repository: AlbumRepository | None = None
    reply_storage: ReplyStorage | None = None


@dataclass(frozen=True)
class DeletionFilter:
    """Selects the albums last used before the timestamp `before`, or if that is None, those of `session`."""

    session: Selection | None
    before: float | None

    def find_album_ids(self, db: Connection) -> list[str]:
        if self.before is not None:
            return deletion.list_idle_albums(db, self.before)
        album_ids = [row["id"] for row in sessions.list_selected_albums(db, self.session, "id")] if self.session else []
        return [*album_ids, *side_calls.find_side_call_albums(db, album_ids)]


@dataclass
class DeletionCounts:
    """What a deletion removes, and what it retains because other sessions sent it too."""

    albums: int = 0
    messages: int = 0
    replies: int = 0
    shared_messages: int = 0
    shared_with: list[str] = field(default_factory=list)  # the member keys of the other sessions

    def add_matching_albums(self, db: Connection, selection: DeletionFilter) -> list[str]:
        """Add the albums and messages that `selection` matches to the counts. Return the album ids."""
        album_ids = selection.find_album_ids(db)
        message_count, shared_count, member_keys = deletion.count_deletable_rows(db, album_ids)
        self.albums += len(album_ids)
        self.messages += message_count
        self.shared_messages += shared_count
        self.shared_with += member_keys
        return album_ids


async def delete_albums(store: TextStore, album_ids: Sequence[str]) -> None:
    """Make `album_ids` unreachable. `purge_deleted_albums` then deletes their rows."""

    def mark_batch(batch: list[str], db: Connection) -> tuple[list[str], None]:
        deletion.mark_deleted(db, batch)
        return batch, None

    for start in range(0, len(album_ids), ALBUM_BATCH_SIZE):
        mark = partial(mark_batch, list(album_ids[start : start + ALBUM_BATCH_SIZE]))
        await (store.repository.remove_albums(mark) if store.repository else store.writer.run(mark))


async def delete_replies(store: TextStore, session_keys: set[str | None], before: float | None = None) -> int:
    """Delete the cached replies that may hold text of `session_keys`, and return their number. None matches any key."""
    deleted_count = 0
    if store.reply_storage:
        store.reply_storage.clear_memory()  # so that a call in flight does not store its reply
    for key in session_keys:
        while batch_count := await store.writer.run(replies.delete_replies, key, before, deletion.ROW_BATCH_SIZE):
            deleted_count += batch_count
    if store.reply_storage:
        store.reply_storage.clear_memory()
    return deleted_count


async def purge_deleted_albums(database: Database) -> None:
    await _run_batches(database, deletion.delete_batch)


async def erase_deleted_text(database: Database) -> None:
    """Remove every trace of deleted text from the files of `database`, and shrink them.

    Raise UserError if another process prevents the WAL from being truncated.
    """
    await purge_deleted_albums(database)
    for table in erasure.TEXT_TABLES:
        last_rowid = await database.run(erasure.get_last_rowid, table)
        await _run_batches(database, partial(erasure.move_row_batch, table=table, last_rowid=last_rowid))
        # The page that held both old and moved rows is now the first one.
        for _ in range(erasure.EXTRA_BATCH_COUNT):
            await database.run(erasure.move_row_batch, table, await database.run(erasure.get_last_rowid, table))
    await database.run(erasure.delete_cached_titles)
    await _run_batches(database, erasure.release_free_pages)
    for _ in range(CHECKPOINT_ATTEMPTS):
        if await database.run(erasure.truncate_wal):
            return
        await asyncio.sleep(CHECKPOINT_RETRY_SECONDS)
    raise UserError(
        "the text is deleted, but another program has the database open, so its write-ahead log still"
        " holds it; close that program and run this command again"
    )


async def apply_retention(
    repository: AlbumRepository, reader: Database, settings: RetentionSettings, now: float
) -> int:
    """Delete the albums that exceed `settings`, least recently used first. Return their number."""
    database, active_since, deleted_count = repository.database, now - MIN_RETENTION_DAYS * SECONDS_PER_DAY, 0
    idle_days = settings.max_idle_days
    expired_before = min(active_since, now - idle_days * SECONDS_PER_DAY) if idle_days else -math.inf

    def mark_if_idle(album_id: str, db: Connection) -> tuple[list[str], int]:
        # An album that a call has just loaded does not have that call's timestamp yet.
        cached_ids = [album.id for album in repository.list_cached_albums()]
        marked_ids = deletion.mark_deleted_if_idle(db, album_id, active_since, cached_ids)
        return marked_ids, len(marked_ids)

    await purge_deleted_albums(database)
    expired_ids = set(await reader.run(deletion.list_idle_albums, expired_before))
    for album_id in await reader.run(deletion.list_idle_albums, active_since):
        is_full = 0 < settings.max_megabytes * 1e6 < await database.run(deletion.get_used_bytes)
        if album_id not in expired_ids and not is_full:
            break
        deleted_count += await repository.remove_albums(partial(mark_if_idle, album_id))
        await purge_deleted_albums(database)
    return deleted_count


async def _run_batches(database: Database, run_batch: Callable[[Connection], bool]) -> None:
    """Call `run_batch` until it returns False. Frequent checkpoints keep each of them short."""
    batch_count = 0
    while await database.run(run_batch):
        if (batch_count := batch_count + 1) % BATCHES_PER_CHECKPOINT == 0:
            await database.run_checkpoint()
        await asyncio.sleep(BATCH_INTERVAL_SECONDS)
