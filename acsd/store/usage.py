"""Sums over the ledger, for reports."""

from collections.abc import Iterable
from sqlite3 import Row
from typing import Any

from acsd.store import rollups, sessions
from acsd.store.connection import Connection
from acsd.store.rollups import SUM_TERMS, SUMS, CallFilter

GROUPINGS = {
    "day": "date(started_at, 'unixepoch', 'localtime')",
    "model": "model",
    "session": "session",
    "project": "project",
    "agent": "agent",
    "lane": "lane",
    "task": "iif(task_name != '', task_name, task_id)",
    "batch": "batch_name",
    "group": "group_name",
}

Sums = dict[str, Any]

# The keys of "savedByLever", and their columns.
_LEVER_COLUMNS = {
    "prefix": "savedPrefixUsd",
    "markers": "savedMarkersUsd",
    "lifetime": "savedLifetimeUsd",
    "refreshes": "savedRefreshesUsd",
    "trims": "savedTrimsUsd",
    "carry": "savedCarryUsd",
    "replyCache": "savedRepliesUsd",
}
_SUM_NAMES = [name for name in SUM_TERMS if name not in _LEVER_COLUMNS.values()]
_COUNT_NAMES = frozenset(name for name in SUM_TERMS if not name.endswith("Usd"))


def get_totals(db: Connection, call_filter: CallFilter) -> Sums:
    source, parameters = rollups.build_source(call_filter)
    return parse_sums(db.execute(f"SELECT {SUMS} FROM {source}", parameters).fetchone())


def get_usage(db: Connection, by: str, call_filter: CallFilter) -> dict[str, Any]:
    """Return the usage of the selected calls, grouped by `by`, a key of GROUPINGS.

    Days are sorted chronologically, and other groups by descending cost.
    """
    source, parameters = rollups.build_source(call_filter)
    order = "name" if by == "day" else "costUsd DESC, inputTokens DESC, name"
    query = f"SELECT {GROUPINGS[by]} AS name, {SUMS} FROM {source} GROUP BY name ORDER BY {order}"
    rows = list(map(parse_sums, db.execute(query, parameters)))
    total = add_sums(rows)
    for row in rows if by == "session" else ():
        row["name"] = sessions.format_session_name(row["name"])
    for sums in (*rows, total):
        if sums["unpricedCalls"] and not sums["costUsd"]:
            sums["costUsd"] = None
    return {"by": by, "rows": rows, "total": total}


def parse_sums(row: Row) -> Sums:
    """Return `row` as a dict with integer counts. SQLite's `total` always returns a float."""
    sums = dict(row)
    for name in _COUNT_NAMES:
        sums[name] = int(sums[name])
    sums["savedByLever"] = {lever: sums.pop(column) for lever, column in _LEVER_COLUMNS.items()}
    return sums


def add_sums(rows: Iterable[Sums]) -> Sums:
    """Return the total of each sum in `rows`."""
    rows = list(rows)
    sums: Sums = {name: sum([row[name] for row in rows], 0 if name in _COUNT_NAMES else 0.0) for name in _SUM_NAMES}
    sums["savedByLever"] = {lever: sum([row["savedByLever"][lever] for row in rows], 0.0) for lever in _LEVER_COLUMNS}
    return sums
