"""The ledger: one record for each call, with its tokens and cost."""

import json
from functools import cache
from typing import NamedTuple

from pydantic import TypeAdapter

from acsd.spending.cache_lifetime import MIN_PAUSE_SECONDS, Pause, PauseKind
from acsd.spending.lever_state import LeverState
from acsd.spending.levers import Lever
from acsd.store.connection import Connection

LAST_CALL_ID = "(SELECT coalesce(max(id), 0) FROM calls)"
PAUSE_SCAN_CALL_LIMIT = 10_000


class CallRecord(NamedTuple):
    """A row of `calls`. The migrations document the columns."""

    started_at: float
    seconds: float
    api: str
    model: str
    upstream: str
    status: int
    credential: str
    lane: str
    session_key: str
    task_id: str
    task_name: str
    batch_name: str
    group_name: str
    album: str | None
    step: int | None
    observed: bool
    estimated: bool
    input_tokens: int
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int
    cost_usd: float | None
    saved_usd: float | None
    run_id: str = ""
    budget_session: str = ""
    reply_cache: str = ""
    asked_model: str = ""
    project: str = ""
    agent: str = ""
    purpose: str = ""
    saved_markers_usd: float = 0.0
    saved_lifetime_usd: float = 0.0
    saved_refreshes_usd: float = 0.0
    saved_trims_usd: float = 0.0
    saved_carry_usd: float = 0.0
    client_tokens: int | None = None
    cache_ttl_seconds: float | None = None
    pause_kind: str = ""


_INSERT = f"INSERT INTO calls ({', '.join(CallRecord._fields)}) VALUES ({', '.join('?' * len(CallRecord._fields))})"


def record_call(db: Connection, call: CallRecord) -> None:
    db.execute(_INSERT, call)


def find_last_answered_call(db: Connection, album_id: str) -> tuple[int, float, str] | None:
    """Return the step, start time and model of the album's latest call with status 200."""
    query = (
        "SELECT step, started_at, model FROM calls WHERE album = ? AND status = 200 ORDER BY started_at DESC LIMIT 1"
    )
    row = db.execute(query, (album_id,)).fetchone()
    return (row["step"], row["started_at"], row["model"]) if row else None


def list_recent_pauses(db: Connection, now: float) -> list[tuple[str, Pause]]:
    """Return the agent and the pause of each recent main call that was followed by one, or still is.

    The last pause of an agent that was seen to exit is omitted: it had no refresh, so it says nothing about those.
    """
    rows = db.execute(
        f"""SELECT agent, pause_kind, coalesce(resumed_at, :now) - started_at AS seconds, resumed_at IS NOT NULL FROM (
                SELECT album, agent, pause_kind, started_at,
                    lead(started_at) OVER (PARTITION BY album ORDER BY id) AS resumed_at
                FROM calls WHERE id > {LAST_CALL_ID} - :limit AND pause_kind != ''
            ) AS pauses
            WHERE seconds >= :min_seconds AND (resumed_at IS NOT NULL OR pause_kind = (
                SELECT json_extract(state, '$.entry.pause_kind') FROM lever_states WHERE album = pauses.album
            ))""",
        {"now": now, "limit": PAUSE_SCAN_CALL_LIMIT, "min_seconds": MIN_PAUSE_SECONDS},
    )
    return [(agent, Pause(PauseKind(kind), seconds, bool(has_ended))) for agent, kind, seconds, has_ended in rows]


def sum_saved_by_lever(db: Connection, call_ids: list[int]) -> dict[Lever, float]:
    """Return the net saving of each lever in the calls `call_ids`, without the hypothetical one of observed calls."""
    levers = (Lever.MARKERS, Lever.LIFETIME, Lever.REFRESHES, Lever.TRIMS, Lever.CARRY)
    columns = [f"saved_{lever}_usd" for lever in levers]
    row = db.execute(
        f"""SELECT total(iif(reply_cache = '', round(saved_usd - {" - ".join(columns)}, 12), 0)),
                {", ".join(f"total({column})" for column in columns)}, total(iif(reply_cache = '', 0, saved_usd))
            FROM calls WHERE id IN (SELECT value FROM json_each(?)) AND NOT observed""",
        (json.dumps(call_ids),),
    ).fetchone()
    return dict(zip((Lever.PREFIX, *levers, Lever.REPLY_CACHE), row, strict=True))


def save_lever_states(db: Connection, states: list[tuple[str, str]]) -> None:
    """Store the JSON of each LeverState in `states` under its album id."""
    db.executemany("INSERT INTO lever_states VALUES (?, ?) ON CONFLICT DO UPDATE SET state = excluded.state", states)


def find_lever_state(db: Connection, album_id: str) -> LeverState | None:
    row = db.execute("SELECT state FROM lever_states WHERE album = ?", (album_id,)).fetchone()
    return _get_state_adapter().validate_json(row[0]) if row else None


@cache
def _get_state_adapter() -> TypeAdapter[LeverState]:
    return TypeAdapter(LeverState)
