"""The source of every sum over the ledger: cached partial sums, plus the calls that they do not cover yet.

A background job extends the cache. Results never depend on how far it has come.
"""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from acsd.store.connection import Connection
from acsd.store.ledger import LAST_CALL_ID
from acsd.wire.reply import CLIENT_CLOSED_REQUEST

BATCH_CALL_COUNT = 1000
# Every time zone's offset is a multiple of this, so no rollup spans a local midnight.
SLOT_SECONDS = 900

MEMBER_KEY = "coalesce(nullif(session_key, ''), album, budget_session)"
IS_FAILED = f"(status >= 400 AND status != {CLIENT_CLOSED_REQUEST})"  # a user's interruption is no failure

_RECORDED_LEVERS = {
    "savedMarkersUsd": "saved_markers_usd",
    "savedLifetimeUsd": "saved_lifetime_usd",
    "savedRefreshesUsd": "saved_refreshes_usd",
    "savedTrimsUsd": "saved_trims_usd",
    "savedCarryUsd": "saved_carry_usd",
}
_REMAINING_SAVING = f"round(coalesce(saved_usd, 0) - {' - '.join(_RECORDED_LEVERS.values())}, 12)"
# One call's contribution to each sum, by JSON key.
SUM_TERMS = {
    "calls": "1",
    "inputTokens": "input_tokens",
    "cacheReadTokens": "cache_read_tokens",
    "cacheWriteTokens": "cache_write_tokens",
    "outputTokens": "output_tokens",
    "costUsd": "cost_usd",
    "savedUsd": "iif(observed, 0, saved_usd)",
    "wouldSaveUsd": "iif(observed, saved_usd, 0)",
    "unpricedCalls": "cost_usd IS NULL",
    "estimatedCalls": "estimated",
    "replyCacheHits": "reply_cache != ''",
    "reportedTokens": "iif(cache_read_tokens IS NULL, 0, input_tokens)",  # the denominator of the cache hit rate
    "failedCalls": IS_FAILED,
    "observedCalls": "observed",
    "refreshCalls": "purpose = 'refresh'",
    "savedPrefixUsd": f"iif(observed OR reply_cache != '', 0, {_REMAINING_SAVING})",
    **{name: f"iif(observed, 0, {column})" for name, column in _RECORDED_LEVERS.items()},
    "savedRepliesUsd": f"iif(observed OR reply_cache = '', 0, {_REMAINING_SAVING})",
}
SUMS = ", ".join(f"total({name}) AS {name}" for name in SUM_TERMS)
CALL_SUMS = ", ".join(f"total({term}) AS {name}" for name, term in SUM_TERMS.items())  # directly over `calls`

_DIMENSIONS = "album, budget_session, lane, task_id, task_name, batch_name, group_name, model, project, agent"
_COLUMNS = f"started_at, last_at, session, member, {_DIMENSIONS}, {', '.join(SUM_TERMS)}"
_SELECT_CALLS = f"""SELECT started_at, iif(purpose = '', started_at, 0) AS last_at, session, member, {_DIMENSIONS},
                           {", ".join(f"{term} AS {name}" for name, term in SUM_TERMS.items())}
                    FROM calls CROSS JOIN session_members ON member = {MEMBER_KEY}"""
_LAST_CACHED_ID = "(SELECT coalesce(max(last_call), 0) FROM call_rollups)"


class CallFilter(NamedTuple):
    """Selects calls. A field with its default value selects all."""

    since: float = 0
    members: Sequence[str] | None = None
    albums: Sequence[str] | None = None
    budget_session: str | None = None


def build_source(call_filter: CallFilter, use_cache: bool = True) -> tuple[str, dict[str, object]]:
    """Return a subquery with the columns of `call_rollups` for the selected calls, and its named parameters.

    Without `use_cache` each row is one call, as intervals shorter than SLOT_SECONDS require.
    """
    conditions = {
        "member IN (SELECT value FROM json_each(:members))": call_filter.members,
        "album IN (SELECT value FROM json_each(:albums))": call_filter.albums,
        "budget_session = :budget_session": call_filter.budget_session,
    }
    condition = " AND ".join([text for text, value in conditions.items() if value is not None] or ["true"])
    parameters: dict[str, object] = {
        "since": call_filter.since,
        "first_slot": float(math.ceil(call_filter.since / SLOT_SECONDS) * SLOT_SECONDS),
        "members": json.dumps(call_filter.members),
        "albums": json.dumps(call_filter.albums),
        "budget_session": call_filter.budget_session,
    }
    if not use_cache:
        return f"({_SELECT_CALLS} WHERE started_at >= :since AND {condition})", parameters
    # A unary plus disables the index on its column. Without a start time, a table scan is faster than that index.
    rollup_time = "started_at" if call_filter.since and call_filter.members is None else "+started_at"
    source = f"""SELECT {_COLUMNS} FROM call_rollups WHERE {rollup_time} >= :first_slot AND {condition}
                 UNION ALL {_SELECT_CALLS}
                 WHERE id > {_LAST_CACHED_ID} AND +started_at >= :first_slot AND +({condition})
                 UNION ALL {_SELECT_CALLS} WHERE started_at >= :since AND started_at < :first_slot AND +({condition})"""
    return f"({source})", parameters


def add_rollup_batch(db: Connection) -> bool:
    """Cache the sums of the next BATCH_CALL_COUNT calls. Return False if there are fewer uncached calls."""
    last_cached_id, last_id = db.execute(f"SELECT {_LAST_CACHED_ID}, {LAST_CALL_ID}").fetchone()
    if last_id - last_cached_id < BATCH_CALL_COUNT:
        return False
    first_id = db.execute("SELECT min(id) FROM calls WHERE id > ?", (last_cached_id,)).fetchone()[0]
    inserted = db.execute(
        f"""INSERT INTO call_rollups (last_call, {_COLUMNS})
            SELECT :last, min(started_at), max(last_at), session, member, {_DIMENSIONS}, {SUMS}
            FROM ({_SELECT_CALLS} WHERE id BETWEEN :first AND :last)
            GROUP BY CAST(started_at / {SLOT_SECONDS} AS INTEGER), member, {_DIMENSIONS}""",
        {"first": first_id, "last": min(last_id, first_id + BATCH_CALL_COUNT - 1)},
    )
    return inserted.rowcount > 0
