"""Album identities, metadata, state, lookup hashes and summaries."""

import json
import secrets
from collections.abc import Iterable, Sequence
from sqlite3 import Row

from acsd.shaping.album import Album, AlbumMetadata
from acsd.shaping.album_state import AlbumState, build_album_state
from acsd.shaping.compaction import Summary
from acsd.shaping.identity import Identity, Lane
from acsd.store import sessions
from acsd.store.connection import Connection
from acsd.wire import codec

AlbumRow = tuple[str | float | None, ...]

# The albums that a request with the parameters of `_bind_identity` may continue.
_IS_PEER = """credential = :credential AND lane = :lane AND session_key = :session_key AND task_id = :task_id
    AND (:session_id = '' OR session_id IN ('', :session_id))
    AND (:project = '' OR coalesce(json_extract(facts, '$.project'), '') IN ('', :project))"""


def create_album(api: str, identity: Identity, now: float, inherits: bool = True) -> Album:
    """Return an empty album with a random id. It is not stored until `save_album`."""
    metadata = AlbumMetadata(created_at=now, used_at=now, inherits=inherits, project=identity.project)
    return Album(secrets.token_hex(6), api, identity, metadata)


def save_album(db: Connection, album: Album, metadata: AlbumMetadata, state: AlbumState | None = None) -> None:
    save_album_row(db, build_album_row(album, metadata, state))


def build_album_row(album: Album, metadata: AlbumMetadata, state: AlbumState | None) -> AlbumRow:
    """Return the values for `save_album_row`. If `state` is None, the stored state is kept."""
    identity = album.identity
    return (
        album.id,
        album.api,
        identity.credential,
        identity.lane,
        identity.session_key,
        identity.session_id,
        identity.task_id,
        identity.identifies_one_conversation,
        metadata.used_at,
        _serialize_json(metadata._asdict()),
        _serialize_json(state) if state else None,
    )


def save_album_row(db: Connection, row: AlbumRow) -> None:
    db.execute(
        """INSERT INTO albums VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, 0, ?9, ?10, coalesce(?11, '{}'))
           ON CONFLICT DO UPDATE SET session_id = ?6, used_at = ?9, facts = ?10, state = coalesce(?11, state)""",
        row,
    )


def load_album(db: Connection, album_id: str) -> Album | None:
    """Return the album without its steps, or None if `album_id` does not exist."""
    row = db.execute("SELECT * FROM albums WHERE id = ?", (album_id,)).fetchone()
    return _parse_album_row(row) if row else None


def find_by_identity(db: Connection, api: str, identity: Identity) -> str | None:
    """Return the id of the most recently used active album for `api` and `identity`, or None."""
    row = db.execute(
        f"SELECT id FROM albums WHERE api = :api AND NOT retired AND {_IS_PEER} ORDER BY used_at DESC",
        _bind_identity(api, identity),
    ).fetchone()
    return row["id"] if row else None


def find_by_session_id(db: Connection, session_id: str) -> str | None:
    """Return the id of the most recently used active main album with the client's `session_id`, or None."""
    query = "SELECT id FROM albums WHERE session_id = ? AND lane = 'main' AND NOT retired ORDER BY used_at DESC"
    row = db.execute(query, (session_id,)).fetchone() if session_id else None
    return row["id"] if row else None


def find_by_lookup_hashes(
    db: Connection, api: str, identity: Identity, hashes: Sequence[bytes], only_peers: bool, limit: int
) -> list[str]:
    """Return the ids of up to `limit` active albums that have one of `hashes`, most likely match first.

    `only_peers` restricts the search to the albums that `identity` may continue.
    """
    hashes_by_name = {f"hash{index}": lookup_hash for index, lookup_hash in enumerate(hashes)}
    rows = db.execute(
        f"""SELECT DISTINCT id FROM signs JOIN albums ON id = album
            WHERE api = :api AND NOT retired AND sign IN ({", ".join(f":{name}" for name in hashes_by_name)})
            AND (NOT :only_peers OR {_IS_PEER})
            ORDER BY credential = :credential DESC, session_key = :session_key DESC, lane = 'main' DESC, used_at DESC
            LIMIT :limit""",
        {**_bind_identity(api, identity), **hashes_by_name, "only_peers": only_peers, "limit": limit},
    )
    return [row["id"] for row in rows]


def update_lookup_hashes(db: Connection, album_id: str, added: Iterable[bytes], removed: Iterable[bytes]) -> None:
    db.executemany(
        "DELETE FROM signs WHERE sign = ? AND album = ?", [(lookup_hash, album_id) for lookup_hash in removed]
    )
    db.executemany("INSERT OR IGNORE INTO signs VALUES (?, ?)", [(lookup_hash, album_id) for lookup_hash in added])


def get_state(db: Connection, session: str | None) -> AlbumState | None:
    """Return the state of `session`, by default of the latest main album. Return None if `session` does not exist."""
    if row := sessions.find_current_album(db, session):
        return {**json.loads(row["state"]), "album": row["id"]}
    return None if session else {**build_album_state(Identity(), AlbumMetadata(), None, None), "album": None}


def reset_session(
    db: Connection, session: str | None, all_sessions: bool, now: float
) -> tuple[list[str], AlbumState | None]:
    """Replace the albums of `session`, by default the latest session, with empty ones.

    `all_sessions` replaces every active album. Return the retired album ids and the new state, which is None if
    `session` does not exist.
    """
    state = get_state(db, session)
    if state is None or (state["album"] is None and not all_sessions):
        return [], state
    rows = sessions.list_active_albums(db, None if all_sessions else str(state["sessionKey"] or state["album"]))
    for row in rows:
        db.execute("UPDATE albums SET retired = 1 WHERE id = ?", (row["id"],))
        is_selected, identity = row["id"] == state["album"], _parse_album_row(row).identity
        # Without an empty album, a named session's next call would inherit the old sent messages from a fork.
        if is_selected or identity.identifies_one_conversation:
            empty_album = create_album(row["api"], identity, now, inherits=False)
            metadata = empty_album.metadata._replace(used_at=row["used_at"])
            save_album(db, empty_album, metadata, build_album_state(identity, metadata, None, None))
            session = empty_album.id if is_selected else session
    return [row["id"] for row in rows], get_state(db, session)


def add_summary(db: Connection, summary: Summary) -> None:
    text = summary.text.encode(errors="surrogatepass")
    db.execute("INSERT INTO summaries VALUES (?, ?, ?, ?)", (summary.album_id, summary.step, summary.manual, text))


def list_latest_summaries(db: Connection, limit: int) -> list[Summary]:
    """Return the last `limit` summaries of active albums, newest first."""
    rows = db.execute(
        """SELECT credential, album, step, text, manual FROM summaries JOIN albums ON id = album
           WHERE NOT retired ORDER BY summaries.rowid DESC LIMIT ?""",
        (limit,),
    )
    return [Summary(row[0], row[1], row[2], row[3].decode(errors="surrogatepass"), bool(row[4])) for row in rows]


def _bind_identity(api: str, identity: Identity) -> dict[str, str]:
    names = "credential", "lane", "session_key", "task_id", "session_id", "project"
    return {"api": api} | {name: getattr(identity, name) for name in names}


def _serialize_json(value: object) -> str:
    return codec.dumps(value).decode()


def _parse_album_row(row: Row) -> Album:
    metadata = AlbumMetadata(**json.loads(row["facts"]))
    identity = Identity(
        row["credential"],
        Lane(row["lane"]),
        row["session_key"],
        row["session_id"],
        row["task_id"],
        bool(row["names_one_conversation"]),
        project=metadata.project,
    )
    return Album(row["id"], row["api"], identity, metadata)
