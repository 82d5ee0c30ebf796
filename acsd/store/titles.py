"""The cache of album titles. A trigger deletes a title with its album."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from acsd.store.connection import Connection

_SELECT_TITLES = """SELECT id, iif(session_key = '', id, session_key), lane, albums.used_at, title
                    FROM albums LEFT JOIN album_titles AS cached
                    ON album = id AND (title != '' OR cached.used_at = albums.used_at)"""


class AlbumTitle(NamedTuple):
    """An album, its member key and its title."""

    album_id: str
    member: str
    lane: str
    used_at: float
    title: str | None  # None if it is not cached


def list_titles(db: Connection, members: Sequence[str] | None) -> list[AlbumTitle]:
    """Return the albums of `members`, or all albums if it is None, oldest first."""
    condition = "?1 = 'null'" if members is None else "session_key IN members AND session_key != '' OR id IN members"
    query = f"""WITH members AS (SELECT value FROM json_each(?1))
                {_SELECT_TITLES} WHERE {condition} ORDER BY +albums.rowid"""
    return list(map(AlbumTitle._make, db.execute(query, (json.dumps(members),))))


def list_uncached_titles(db: Connection) -> list[AlbumTitle]:
    return list(map(AlbumTitle._make, db.execute(f"{_SELECT_TITLES} WHERE title IS NULL")))


def save_titles(db: Connection, titles: Iterable[AlbumTitle]) -> None:
    """Cache `titles`, except those whose album has since been deleted."""
    db.executemany(
        "INSERT OR REPLACE INTO album_titles SELECT id, ?, ? FROM albums WHERE id = ?",
        [(row.title, row.used_at, row.album_id) for row in titles],
    )
