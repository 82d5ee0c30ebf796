"""The alerts that calls have raised. Each ends when its caller proceeds, or when it expires."""

from typing import NamedTuple

from acsd.spending.alerts import Alert
from acsd.spending.budgets import Amount
from acsd.store.connection import Connection

BLOCKING_TTL_SECONDS = 12 * 3600
WARNING_TTL_SECONDS = 15 * 60


class Caller(NamedTuple):
    """The agent that an alert concerns."""

    key: str
    budget_session: str


def save_alert(db: Connection, caller: Caller, alert: Alert, now: float) -> None:
    expires_at = now + (BLOCKING_TTL_SECONDS if alert.is_blocking else WARNING_TTL_SECONDS)
    db.execute("DELETE FROM alerts WHERE expires_at <= ?", (now,))
    db.execute(
        "INSERT OR REPLACE INTO alerts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (alert.kind, *caller, expires_at, alert.is_blocking, alert.message, alert.remedy, *alert.required[:2]),
    )


def delete_alerts(db: Connection, caller: Caller, *kinds: str) -> None:
    db.executemany("DELETE FROM alerts WHERE kind = ? AND caller = ?", [(kind, caller.key) for kind in kinds])


def list_alerts(db: Connection, now: float) -> list[tuple[str, Alert]]:
    """Return each unexpired alert with its budget session, newest first."""
    rows = db.execute(
        """SELECT budget_session, kind, message, remedy, is_blocking, required_usd, required_tokens FROM alerts
           WHERE expires_at > ? ORDER BY expires_at DESC""",
        (now,),
    )
    return [(row[0], Alert(row[1], row[2], row[3], bool(row[4]), Amount(row[5], row[6]))) for row in rows]
