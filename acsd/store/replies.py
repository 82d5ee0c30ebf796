"""The reply cache's tables: stored replies, their questions and usage counters."""

from typing import Any, Literal, NamedTuple

from acsd.config.replies import CacheSettings
from acsd.store.connection import Connection
from acsd.store.ledger import CallRecord

ROW_OVERHEAD_BYTES = 200

Tier = Literal["exact", "semantic"]


class StoredReply(NamedTuple):
    """A row of `replies`. The migrations document the columns."""

    key: bytes
    stored_at: float
    is_stream: bool
    body: bytes


class Question(NamedTuple):
    """The question that a reply answers, for semantic matching among requests with the same `context` hash."""

    context: bytes
    text: str
    vector: bytes


class Candidate(NamedTuple):
    """A stored question to compare with a new one, and the key of its reply."""

    key: bytes
    text: str
    vector: bytes


def find_reply(db: Connection, key: bytes) -> StoredReply | None:
    row = db.execute(f"SELECT {', '.join(StoredReply._fields)} FROM replies WHERE key = ?", (key,)).fetchone()
    return StoredReply(*row) if row else None


def list_candidates(db: Connection, context: bytes, since: float, limit: int) -> list[Candidate]:
    """Return up to `limit` questions with `context` that were stored after `since`, newest first."""
    rows = db.execute(
        """SELECT key, text, vector FROM reply_questions JOIN replies ON id = reply
           WHERE context = ? AND stored_at > ? ORDER BY reply DESC LIMIT ?""",
        (context, since, limit),
    )
    return [Candidate(*row) for row in rows]


def save_reply(
    db: Connection, reply: StoredReply, session_key: str, question: Question | None, settings: CacheSettings
) -> list[bytes]:
    """Store `reply`, then prune the cache. Return the keys of the evicted replies."""
    size = ROW_OVERHEAD_BYTES + len(reply.body) + sum(map(len, question or ()))
    db.execute("DELETE FROM replies WHERE key = ?", (reply.key,))
    cursor = db.execute(
        f"INSERT INTO replies ({', '.join(StoredReply._fields)}, session_key, size) VALUES (?, ?, ?, ?, ?, ?)",
        (*reply, session_key, size),
    )
    if question:
        db.execute("INSERT INTO reply_questions VALUES (?, ?, ?, ?)", (cursor.lastrowid, *question))
    return prune_replies(db, settings, reply.stored_at)


def prune_replies(db: Connection, settings: CacheSettings, now: float) -> list[bytes]:
    """Delete expired replies, then the least recently used until within `settings.max_bytes`. Return their keys."""
    deleted_rows = db.execute(
        "DELETE FROM replies WHERE stored_at <= ? RETURNING key", (now - settings.ttl_seconds,)
    ).fetchall()
    while db.execute("SELECT bytes FROM reply_totals").fetchone()[0] > settings.max_bytes:
        deleted_rows += db.execute(
            "DELETE FROM replies WHERE id = (SELECT reply FROM reply_uses ORDER BY used_at LIMIT 1) RETURNING key"
        ).fetchall()
    return [key for (key,) in deleted_rows]


def record_hit(db: Connection, tier: Tier, key: bytes, call: CallRecord, tokens: int) -> None:
    """Count a hit and mark the reply as used. A reply used by a second session loses its session key."""
    db.execute(
        f"""UPDATE reply_totals
            SET {tier}_hits = {tier}_hits + 1, saved_tokens = saved_tokens + ?, saved_usd = saved_usd + ?""",
        (tokens, call.saved_usd or 0),
    )
    db.execute(
        "UPDATE reply_uses SET used_at = ? WHERE reply = (SELECT id FROM replies WHERE key = ?)", (call.started_at, key)
    )
    db.execute(
        "UPDATE replies SET session_key = '' WHERE key = ? AND session_key NOT IN ('', ?)", (key, call.session_key)
    )


def record_miss(db: Connection, would_have_hit: bool) -> None:
    db.execute("UPDATE reply_totals SET misses = misses + 1, shadow_hits = shadow_hits + ?", (would_have_hit,))


def get_stats(db: Connection, settings: CacheSettings, now: float) -> dict[str, Any]:
    totals = db.execute("SELECT * FROM reply_totals").fetchone()
    expired_count, expired_bytes = db.execute(
        "SELECT count(*), total(size) FROM replies WHERE stored_at <= ?", (now - settings.ttl_seconds,)
    ).fetchone()
    hits = totals["exact_hits"] + totals["semantic_hits"]
    return {
        "enabled": settings.enabled,
        "scope": settings.scope,
        "ttlMinutes": settings.ttl_minutes,
        "entries": totals["entries"] - expired_count,
        "bytes": totals["bytes"] - int(expired_bytes),
        "maxBytes": settings.max_bytes,
        "hits": hits,
        "exactHits": totals["exact_hits"],
        "semanticHits": totals["semantic_hits"],
        "shadowHits": totals["shadow_hits"],
        "misses": totals["misses"],
        "hitRate": hits / (hits + totals["misses"]) if hits or totals["misses"] else None,
        "savedTokens": totals["saved_tokens"],
        "savedUsd": totals["saved_usd"],
    }


def clear_cache(db: Connection) -> int:
    """Delete every reply and reset the counters. Return the number of deleted replies."""
    deleted_count = delete_replies(db, None, None)
    db.execute("DELETE FROM reply_totals")
    db.execute("INSERT INTO reply_totals DEFAULT VALUES")
    return deleted_count


def delete_replies(db: Connection, session_key: str | None, before: float | None, limit: int = -1) -> int:
    """Delete the replies stored before `before` that may contain text of `session_key`, and return their number.

    None disables either filter. At most `limit` replies are deleted, unless it is negative.
    """
    return db.execute(
        """DELETE FROM replies WHERE id IN (
               SELECT id FROM replies WHERE (:session IS NULL OR session_key IN ('', :session))
               AND (:before IS NULL OR stored_at < :before) LIMIT :limit
           )""",
        {"session": session_key, "before": before, "limit": limit},
    ).rowcount
