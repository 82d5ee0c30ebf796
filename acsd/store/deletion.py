"""Album deletion: one transaction marks an album, then short batches delete its rows. A restart resumes them."""

import json
from collections.abc import Collection, Sequence

from acsd.shaping.entry import Role
from acsd.store.connection import Connection

ROW_BATCH_SIZE = 40
MAX_BATCH_BYTES = 256 << 10  # a deletion overwrites every byte
MAX_LISTED_SESSIONS = 10

_SELECTED_IDS = "(SELECT value FROM json_each(?1))"


def list_idle_albums(db: Connection, before: float) -> list[str]:
    """Return the ids of the albums last used before the timestamp `before`, least recently used first."""
    return [row["id"] for row in db.execute("SELECT id FROM albums WHERE used_at < ? ORDER BY used_at", (before,))]


def get_session_keys(db: Connection, album_ids: Sequence[str]) -> set[str]:
    return {
        row[0]
        for row in db.execute(f"SELECT session_key FROM albums WHERE id IN {_SELECTED_IDS}", _bind_ids(album_ids))
    }


def list_side_call_candidates(db: Connection, album_ids: Sequence[str], max_gap_seconds: float) -> list[str]:
    """Return the other albums that no id names and that were used within `max_gap_seconds` of a step of `album_ids`.

    An album in the main lane qualifies only if it has no model turn, which would make it a conversation of its own.
    """
    rows = db.execute(
        f"""WITH period AS MATERIALIZED (
                SELECT min(made_at) - ?2 AS earliest, max(made_at) + ?2 AS latest
                FROM steps WHERE album IN {_SELECTED_IDS}
            )
            SELECT id FROM period, albums
            WHERE used_at BETWEEN earliest AND latest AND NOT names_one_conversation AND id NOT IN {_SELECTED_IDS}
            AND (lane != 'main' OR NOT EXISTS (
                SELECT 1 FROM album_messages JOIN messages ON messages.id = message
                WHERE album = albums.id AND role = ?3
            ))""",
        (*_bind_ids(album_ids), max_gap_seconds, Role.MODEL),
    )
    return [row["id"] for row in rows]


def count_deletable_rows(db: Connection, album_ids: Sequence[str]) -> tuple[int, int, list[str]]:
    """Count the messages that deleting `album_ids` would affect.

    Return the number that would be deleted, the number retained for other sessions, and up to MAX_LISTED_SESSIONS
    member keys of those sessions.
    """
    selected_messages = f"""SELECT DISTINCT message FROM album_messages JOIN messages ON messages.id = message
                 WHERE album IN {_SELECTED_IDS} AND is_original AND role NOT IN ('system', 'tool')"""
    other_links = f"""album_messages JOIN albums ON albums.id = album
                 WHERE message IN ({selected_messages}) AND album NOT IN {_SELECTED_IDS}"""
    parameters = _bind_ids(album_ids)
    total = db.execute(f"SELECT count(*) FROM ({selected_messages})", parameters).fetchone()[0]
    shared = db.execute(f"SELECT count(DISTINCT message) FROM {other_links}", parameters).fetchone()[0]
    names = db.execute(
        f"""SELECT iif(session_key = '', album, session_key) AS name FROM {other_links}
            GROUP BY name ORDER BY count(*) DESC LIMIT {MAX_LISTED_SESSIONS}""",
        parameters,
    )
    return total - shared, shared, [row["name"] for row in names]


def mark_deleted(db: Connection, album_ids: Sequence[str]) -> None:
    """Remove `album_ids` from `albums`, and queue their remaining rows for `delete_batch`."""
    db.execute(f"INSERT INTO condemned SELECT id FROM albums WHERE id IN {_SELECTED_IDS}", _bind_ids(album_ids))
    db.execute(f"DELETE FROM albums WHERE id IN {_SELECTED_IDS}", _bind_ids(album_ids))


def mark_deleted_if_idle(db: Connection, album_id: str, before: float, active_ids: Collection[str]) -> list[str]:
    """Mark `album_id` deleted unless it is in `active_ids` or was used since `before`. Return the marked ids.

    The check is repeated here because the album may have had a call since it was selected.
    """
    is_idle = db.execute("SELECT 1 FROM albums WHERE id = ? AND used_at < ?", (album_id, before)).fetchone()
    marked_ids = [album_id] if is_idle and album_id not in active_ids else []
    mark_deleted(db, marked_ids)
    return marked_ids


def delete_batch(db: Connection) -> bool:
    """Delete one batch of the rows of a marked album. Return False if no album is marked."""
    row = db.execute("SELECT album FROM condemned LIMIT 1").fetchone()
    if row is None:
        return False
    if _delete_message_batch(db, row["album"]):
        return True
    for table, key in (("steps", "number"), ("signs", "sign"), ("summaries", "rowid")):
        deleted_rows = db.execute(
            f"""DELETE FROM {table} WHERE album = ?1 AND {key} IN (SELECT {key} FROM {table} WHERE album = ?1 LIMIT ?2)
                RETURNING {key}""",
            (row["album"], ROW_BATCH_SIZE),
        ).fetchall()
        if len(deleted_rows) == ROW_BATCH_SIZE:
            return True
    db.execute("DELETE FROM condemned WHERE album = ?", (row["album"],))
    return True


def get_used_bytes(db: Connection) -> int:
    """Return the size of the database, excluding free pages."""
    page_count, free_count, page_size = (
        int(db.execute(f"PRAGMA {name}").fetchone()[0]) for name in ("page_count", "freelist_count", "page_size")
    )
    return (page_count - free_count) * page_size


def _delete_message_batch(db: Connection, album_id: str) -> bool:
    """Unlink some messages from `album_id`, and delete those that no album has. Return False if it has none left."""
    rows = db.execute(
        """SELECT message, coalesce(length(raw), 0) FROM album_messages LEFT JOIN messages ON messages.id = message
           WHERE album = ? LIMIT ?""",
        (album_id, ROW_BATCH_SIZE),
    ).fetchall()
    batch_bytes = 0
    for message_id, size in rows:
        db.execute("DELETE FROM album_messages WHERE album = ? AND message = ?", (album_id, message_id))
        db.execute(
            "DELETE FROM messages WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM album_messages WHERE message = ?1)",
            (message_id,),
        )
        if (batch_bytes := batch_bytes + size) >= MAX_BATCH_BYTES:
            break
    return bool(rows)


def _bind_ids(album_ids: Sequence[str]) -> tuple[str]:
    return (json.dumps(album_ids),)
