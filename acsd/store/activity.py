"""Read-only queries on the ledger and the albums, for reports."""

import json
from collections.abc import Sequence
from sqlite3 import Row
from typing import Any, NamedTuple

from acsd.store import rollups, sessions
from acsd.store.connection import Connection
from acsd.store.ledger import LAST_CALL_ID
from acsd.store.rollups import CALL_SUMS, MEMBER_KEY, SUMS, CallFilter
from acsd.store.sessions import Selection
from acsd.store.usage import parse_sums

Stats = dict[str, Any]

MAX_SCANNED_CALLS = 20_000
SUMMARY_SUMS = ("calls", "costUsd", "savedUsd", "wouldSaveUsd", "unpricedCalls")


class CallRow(NamedTuple):
    """The columns of `calls` that reports read."""

    id: int
    started_at: float
    seconds: float
    model: str
    upstream: str
    status: int
    lane: str
    session_key: str
    album: str | None
    step: int
    observed: bool
    estimated: bool
    input_tokens: int
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int
    cost_usd: float | None
    saved_usd: float | None
    reply_cache: str
    purpose: str = ""
    cache_ttl_seconds: float | None = None
    credential: str = ""
    member: str = ""  # the key that `session_members` maps to its session


class AlbumRow(NamedTuple):
    """The columns of `albums` that reports read."""

    id: str
    api: str
    lane: str
    session_key: str
    task_id: str
    retired: bool
    head: int | None
    is_observed: bool | None
    tokens_per_count: float
    state: Stats


_SELECT_CALLS = f"SELECT {', '.join(CallRow._fields[:-1])}, {MEMBER_KEY} FROM calls"
_ALBUM_COLUMNS = """id, api, lane, session_key, task_id, retired, json_extract(facts, '$.head'),
                    json_extract(facts, '$.is_observed'), coalesce(json_extract(facts, '$.tokens_per_count'), 1),
                    state"""


def get_last_call_id(db: Connection) -> int:
    return int(db.execute(f"SELECT {LAST_CALL_ID}").fetchone()[0])


def list_latest_calls(db: Connection, limit: int) -> list[CallRow]:
    """Return the last `limit` calls, newest first."""
    return list(map(CallRow._make, db.execute(f"{_SELECT_CALLS} ORDER BY id DESC LIMIT ?", (limit,))))


def list_latest_failures(db: Connection, since: float, limit: int) -> list[CallRow]:
    """Return the last `limit` failed calls since `since`, newest first, among the last MAX_SCANNED_CALLS calls."""
    query = f"""{_SELECT_CALLS} WHERE id > {LAST_CALL_ID} - ? AND {rollups.IS_FAILED} AND +started_at >= ?
                ORDER BY id DESC LIMIT ?"""
    return list(map(CallRow._make, db.execute(query, (MAX_SCANNED_CALLS, since, limit))))


def list_album_calls(db: Connection, album_ids: Sequence[str], limit: int) -> list[CallRow]:
    """Return the last `limit` calls of `album_ids`, oldest first."""
    query = f"{_SELECT_CALLS} WHERE album IN (SELECT value FROM json_each(?)) ORDER BY started_at DESC LIMIT ?"
    return list(map(CallRow._make, db.execute(query, (json.dumps(album_ids), limit))))[::-1]


def find_last_billed_call(db: Connection, album_id: str) -> CallRow | None:
    """Return the album's latest call that renewed the provider's cache. It may be a refresh."""
    query = f"{_SELECT_CALLS} WHERE album = ? AND input_tokens > 0 ORDER BY started_at DESC LIMIT 1"
    row = db.execute(query, (album_id,)).fetchone()
    return CallRow._make(row) if row else None


def get_album_totals(db: Connection, album_id: str) -> Stats:
    query = f"SELECT {CALL_SUMS}, max(task_name) AS taskName FROM calls WHERE album = ?"
    return parse_sums(db.execute(query, (album_id,)).fetchone())


def get_first_call_time(db: Connection) -> float | None:
    started_at: float | None = db.execute("SELECT min(started_at) FROM calls").fetchone()[0]
    return started_at


def is_step_observed(db: Connection, album_id: str, step: int) -> bool | None:
    """Return whether the last call for `step`, or else for the next step with one, was made in observe mode.

    Return None if there is no such call.
    """
    query = "SELECT observed FROM calls WHERE album = ? AND step >= ? ORDER BY step, id DESC LIMIT 1"
    row = db.execute(query, (album_id, step)).fetchone()
    return bool(row[0]) if row else None


def aggregate_by_time(db: Connection, call_filter: CallFilter, interval_seconds: int) -> list[Stats]:
    """Return sums for each model and each interval of `interval_seconds` since the epoch, which starts "at"."""
    source, parameters = rollups.build_source(call_filter, use_cache=interval_seconds % rollups.SLOT_SECONDS == 0)
    query = f"""SELECT CAST(started_at / :seconds AS INTEGER) * :seconds AS at, model, {SUMS}
                FROM {source} GROUP BY at, model"""
    return list(map(parse_sums, db.execute(query, parameters | {"seconds": interval_seconds})))


def list_session_summaries(db: Connection, call_filter: CallFilter) -> list[Stats]:
    """Return each session's root "key", project, agent, times and SUMMARY_SUMS, most recently used first."""
    source, parameters = rollups.build_source(call_filter)
    # Prefer the main lane's value, then the latest. An 11-digit sort key precedes the value.
    sort_key = "CAST(last_at + iif(lane = 'main', 2e10, 1e10) AS INTEGER)"
    labels = ", ".join(
        f"coalesce(substr(max({sort_key} || nullif({column}, '')), 12), '') AS {column}"
        for column in ("project", "agent")
    )
    query = f"""SELECT session AS key, {labels}, min(started_at) AS firstCallAt,
                       max(max(last_at), min(started_at)) AS lastCallAt,
                       {", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in SUMMARY_SUMS)}
                FROM {source} GROUP BY session ORDER BY lastCallAt DESC"""
    cursor = db.execute(query, parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor]


def aggregate_by_agent(db: Connection, call_filter: CallFilter) -> list[Stats]:
    """Return sums for each conversation and sub-agent, with its session's root "key", most recently used first."""
    source, parameters = rollups.build_source(call_filter)
    query = f"""SELECT session AS key, album, lane, task_id AS taskId, max(task_name) AS taskName,
                       max(max(last_at), min(started_at)) AS lastCallAt, {SUMS}
                FROM {source} GROUP BY +member, album, lane, task_id ORDER BY lastCallAt DESC"""
    return list(map(parse_sums, db.execute(query, parameters)))


def aggregate_calls_after(db: Connection, call_id: int, bounds_seconds: Sequence[float]) -> list[Stats]:
    """Return sums of the calls after `call_id`, by model, lane, status and number of `bounds_seconds` exceeded."""
    bucket_index = " + ".join(f"(seconds > {float(bound)})" for bound in bounds_seconds)
    query = f"""SELECT model, lane, status, {bucket_index} AS bucketIndex, max(id) AS lastId, total(seconds) AS seconds,
                       {CALL_SUMS}
                FROM calls WHERE id > ? GROUP BY model, lane, status, bucketIndex"""
    return list(map(parse_sums, db.execute(query, (call_id,))))


def get_albums_by_id(db: Connection, album_ids: Sequence[str]) -> dict[str, AlbumRow]:
    query = f"SELECT {_ALBUM_COLUMNS} FROM albums WHERE id IN (SELECT value FROM json_each(?))"
    rows = db.execute(query, (json.dumps(album_ids),))
    return {album.id: album for album in map(_parse_album_row, rows)}


def list_selected_albums(db: Connection, selection: Selection) -> list[AlbumRow]:
    """Return the active and retired albums of `selection`, the most relevant first."""
    return list(map(_parse_album_row, sessions.list_selected_albums(db, selection, _ALBUM_COLUMNS)))


def _parse_album_row(row: Row) -> AlbumRow:
    return AlbumRow._make([*row[:-1], json.loads(row[-1])])
