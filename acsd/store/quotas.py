"""The latest reading of each quota window."""

from collections.abc import Sequence

from acsd.spending.quotas import QuotaReading
from acsd.store.connection import Connection

_COLUMNS = ", ".join(QuotaReading._fields)


def save_readings(db: Connection, readings: Sequence[QuotaReading]) -> None:
    """Store each of `readings` unless a newer one is stored. A grant lasts until its window resets.

    A stored reading from over a minute later was taken before the clock was set back, and is replaced.
    """
    db.executemany(
        f"""INSERT INTO quotas ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (credential, window) DO UPDATE
            SET (used_percent, resets_at, observed_at, model, granted_percent) = (
                excluded.used_percent, excluded.resets_at, excluded.observed_at, excluded.model,
                granted_percent * coalesce(resets_at > excluded.observed_at, used_percent <= excluded.used_percent)
            ) WHERE excluded.observed_at >= observed_at OR observed_at > excluded.observed_at + 60""",
        readings,
    )


def list_readings(db: Connection, now: float, credential: str | None = None) -> list[QuotaReading]:
    """Return the unexpired readings of `credential`, or of all credentials if it is None."""
    query = f"SELECT {_COLUMNS} FROM quotas WHERE ?1 IS NULL OR credential = ?1 ORDER BY plan, credential, window"
    readings = map(QuotaReading._make, db.execute(query, (credential,)))
    return [reading for reading in readings if not reading.has_expired(now)]


def grant_percent(db: Connection, readings: Sequence[QuotaReading], percent: float) -> None:
    db.executemany(
        "UPDATE quotas SET granted_percent = granted_percent + ? WHERE credential = ? AND window = ?",
        [(percent, reading.credential, reading.window) for reading in readings],
    )
