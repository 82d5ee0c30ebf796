"""Diagnostic checks that do not modify the database."""

import sqlite3
from contextlib import closing
from pathlib import Path

from acsd.store.connection import connect_read_only, is_corruption


def find_corruption(path: Path) -> str | None:
    """Scan the whole file and return a description of its corruption, or None. Raise StoreError if the scan fails."""
    try:
        with closing(connect_read_only(path)) as db:
            result: str = db.execute("PRAGMA integrity_check(1)").fetchone()[0]
    except sqlite3.Error as error:
        if is_corruption(error):
            return str(error)
        raise
    return None if result == "ok" else result.splitlines()[-1]


def check_writable(path: Path) -> None:
    """Raise StoreError if the database is read-only or locked by another process."""
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")


def list_recent_models(path: Path, call_count: int = 1000) -> list[tuple[str, bool]]:
    """Return the models of the last `call_count` calls, each with whether its last call had a price."""
    with closing(connect_read_only(path)) as db:
        rows = db.execute(
            "SELECT model, cost_usd IS NOT NULL, max(id) FROM (SELECT * FROM calls ORDER BY id DESC LIMIT ?)"
            " WHERE input_tokens > 0 GROUP BY model",
            (call_count,),
        )
        return [(model, bool(is_priced)) for model, is_priced, _ in rows]
