"""Reads the ledger for `acsd replay`, which must work with no database and must not change one."""

from contextlib import closing, suppress
from pathlib import Path

from acsd.store.connection import StoreError, connect_read_only


def list_shaped_calls(path: Path, earliest: float, latest: float) -> list[tuple[int, float]]:
    """Return the input tokens and start time of each call in that period that was not merely observed."""
    query = "SELECT input_tokens, started_at FROM calls WHERE started_at BETWEEN ? AND ? AND NOT observed"
    with suppress(StoreError), closing(connect_read_only(path)) as db:
        return db.execute(query, (earliest, latest)).fetchall()
    return []
