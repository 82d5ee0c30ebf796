"""The settings and upstreams of each `acsd run`."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from acsd.store.connection import Connection


class Run(NamedTuple):
    """The defaults describe a call outside any run."""

    id: str = ""
    is_ephemeral: bool = False  # its text is kept in memory only
    project: str = ""  # its working directory


def register_run(db: Connection, run: Run, base_url: str) -> int:
    """Store `run` and return the number of `base_url` within it. A run never stops being ephemeral."""
    db.execute(
        "INSERT INTO runs VALUES (?, ?, ?) ON CONFLICT (run) DO UPDATE"
        " SET is_ephemeral = max(is_ephemeral, excluded.is_ephemeral),"
        " project = coalesce(nullif(project, ''), excluded.project)",
        run,
    )
    return add_upstream(db, run.id, base_url)


def get_run(db: Connection, run_id: str) -> Run:
    """Return the stored settings of `run_id`, or the defaults if it has none."""
    row = db.execute("SELECT is_ephemeral, project FROM runs WHERE run = ?", (run_id,)).fetchone()
    return Run(run_id, bool(row[0]), row[1]) if row else Run(run_id)


def get_runs_by_album(db: Connection, album_ids: Sequence[str]) -> dict[str, set[str]]:
    """Return the ids of the runs that have made a call in each of `album_ids`. An album with no call is omitted."""
    runs_by_album: dict[str, set[str]] = {}
    query = "SELECT DISTINCT album, run_id FROM calls WHERE album IN (SELECT value FROM json_each(?))"
    for album_id, run_id in db.execute(query, (json.dumps(album_ids),)):
        runs_by_album.setdefault(album_id, set()).add(run_id)
    return runs_by_album


def add_upstream(db: Connection, run_id: str, base_url: str) -> int:
    """Register `base_url` for `run_id` and return its number within that run. Idempotent."""
    db.execute(
        "INSERT OR IGNORE INTO run_upstreams SELECT ?, count(*), ? FROM run_upstreams WHERE run = ?",
        (run_id, base_url, run_id),
    )
    number: int = db.execute(
        "SELECT number FROM run_upstreams WHERE run = ? AND base_url = ?", (run_id, base_url)
    ).fetchone()[0]
    return number


def get_upstream(db: Connection, run_id: str, number: int) -> str | None:
    """Return the base URL of upstream `number` in `run_id`, or None."""
    row = db.execute("SELECT base_url FROM run_upstreams WHERE run = ? AND number = ?", (run_id, number)).fetchone()
    return row[0] if row else None
