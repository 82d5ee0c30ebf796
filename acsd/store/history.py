"""Queries for stored messages: by id, by session, and in batches for the search index."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from acsd.shaping.entry import Entry, Role
from acsd.store.connection import Connection
from acsd.store.step_format import ENTRY_IDS_SQL
from acsd.store.steps import MIN_RECALL_ID_CHARS, get_id_range
from acsd.wire import DIALECTS

SELECTED_ALBUM_COLUMNS = "id, session_key, retired, json_extract(facts, '$.project') AS project"
STEP_BATCH_SIZE = 100
MESSAGE_BATCH_SIZE = 200
MAX_BATCH_BYTES = 128 << 10


class AlbumProgress(NamedTuple):
    """An album and its number of stored steps."""

    id: str
    credential: str
    step_count: int


class Caller(NamedTuple):
    """An album or session that made a call, and when its last call ended."""

    album: str | None  # None for pass-through calls
    credential: str
    session_key: str
    project: str
    is_main: bool
    ended_at: float


@dataclass(frozen=True)
class StoredMessage:
    """A row of `messages`. `created_at` is the time of the step that added it, or 0 if not loaded."""

    id: bytes
    api: str
    role: str
    raw: bytes
    created_at: float = 0

    def parse_entry(self) -> Entry:
        return DIALECTS[self.api].restore_entry(Role(self.role), self.raw)


def find_by_id_prefix(db: Connection, recall_id: str) -> list[StoredMessage]:
    """Return up to five messages whose id starts with `recall_id`. More than one means the prefix is ambiguous."""
    if not re.fullmatch(rf"[0-9a-fA-F]{{{MIN_RECALL_ID_CHARS},32}}", recall_id):
        return []
    rows = db.execute(
        "SELECT id, api, role, raw FROM messages WHERE id BETWEEN ? AND ? LIMIT 5", get_id_range(recall_id)
    )
    return [StoredMessage(*row) for row in rows]


def find_albums_containing(db: Connection, recall_id: str) -> set[str]:
    """Return the ids of the albums that contain a message whose id starts with `recall_id`."""
    query = "SELECT album FROM album_messages WHERE message = ?"
    return {row["album"] for message in find_by_id_prefix(db, recall_id) for row in db.execute(query, (message.id,))}


def list_album_progress(
    db: Connection, used_since: float, album_ids: Sequence[str] | None = None
) -> list[AlbumProgress]:
    """Return the step counts of albums used since `used_since`, least recently used first.

    If `album_ids` is not None, include only those albums.
    """
    id_filter = "" if album_ids is None else "AND id IN (SELECT value FROM json_each(:only))"
    rows = db.execute(
        f"""SELECT id, credential, coalesce((SELECT max(number) + 1 FROM steps WHERE album = id), 0)
            FROM albums WHERE used_at >= :since {id_filter} ORDER BY used_at""",
        {"since": used_since, "only": json.dumps(album_ids)},
    )
    return [AlbumProgress(*row) for row in rows]


def list_added_messages(db: Connection, album_id: str, first_step: int) -> list[tuple[bytes, float]]:
    """Return the id and timestamp of each client message added by STEP_BATCH_SIZE steps from `first_step`."""
    rows = db.execute(
        f"SELECT value, made_at FROM steps, {ENTRY_IDS_SQL} WHERE album = ? AND number >= ? AND number < ?",
        (album_id, first_step, first_step + STEP_BATCH_SIZE),
    )
    return [(bytes.fromhex(message_id), created_at) for message_id, created_at in rows]


def read_message_batch(db: Connection, album_id: str, pending: Sequence[tuple[bytes, float]]) -> list[StoredMessage]:
    """Load a prefix of `pending`, limited by MESSAGE_BATCH_SIZE and MAX_BATCH_BYTES.

    Return an empty list if the album was deleted.
    """
    batch: list[StoredMessage] = []
    remaining_bytes = MAX_BATCH_BYTES
    for message_id, created_at in pending[:MESSAGE_BATCH_SIZE]:
        row = db.execute(
            "SELECT messages.id, messages.api, role, raw FROM messages, albums WHERE messages.id = ? AND albums.id = ?",
            (message_id, album_id),
        ).fetchone()
        if row is None or remaining_bytes <= 0:
            break
        batch.append(StoredMessage(row["id"], row["api"], row["role"], row["raw"], created_at))
        remaining_bytes -= len(row["raw"])
    return batch


def iter_original_messages(db: Connection, album_ids: Sequence[str]) -> Iterator[StoredMessage]:
    """Yield each message that a client sent in `album_ids` once, in no particular order."""
    rows = db.execute(
        """SELECT id, api, role, raw FROM messages WHERE id IN (
               SELECT message FROM album_messages WHERE is_original AND album IN (SELECT value FROM json_each(?))
           )""",
        (json.dumps(album_ids),),
    )
    return (StoredMessage(*row) for row in rows)


def get_member_keys(db: Connection, album_ids: Iterable[str]) -> dict[str, str]:
    """Return the session key, or else the id, of each of `album_ids` that exists."""
    query = "SELECT id, iif(session_key = '', id, session_key) FROM albums WHERE id IN (SELECT value FROM json_each(?))"
    return dict(db.execute(query, (json.dumps([*album_ids]),)))


def list_unnamed_main_albums(db: Connection, album_ids: Iterable[str | None]) -> list[str]:
    """Return those of `album_ids` that are in the main lane and whose key, if any, covers many conversations."""
    query = """SELECT id FROM albums
               WHERE id IN (SELECT value FROM json_each(?)) AND lane = 'main' AND NOT names_one_conversation"""
    return [row["id"] for row in db.execute(query, (json.dumps([*album_ids]),))]


def list_callers(db: Connection, run_id: str, since: float) -> list[Caller]:
    """Return the callers since `since`, most recently answered first. Filter by `run_id` unless it is empty."""
    rows = db.execute(
        """SELECT album, credential, session_key, project, lane = 'main', max(started_at + seconds) AS ended_at
           FROM calls WHERE started_at >= ?1 AND ?2 IN ('', run_id) AND purpose = ''
           GROUP BY +album, credential, session_key, project ORDER BY ended_at DESC""",
        (since, run_id),
    )
    return [Caller(*row) for row in rows]
