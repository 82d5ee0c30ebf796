"""Erases deleted text from the database file in short transactions. VACUUM would block every call until it ended.

`secure_delete` zeroes deleted rows and freed pages. It misses the stale copies that rebalancing a B-tree leaves in the
unused part of a page, so each table that holds text is also moved to new pages.
"""

from contextlib import closing

from acsd.store.connection import Connection, Row

# Each table that holds text, with the tables that share its rowids. Only the order of the rowids matters.
TEXT_TABLES = {"messages": (), "summaries": (), "replies": ("reply_uses", "reply_questions")}
MAX_BATCH_ROWS = 100
MAX_BATCH_BYTES = 128 << 10
EXTRA_BATCH_COUNT = 8
SHRINK_BATCH_PAGES = 32


def get_last_rowid(db: Connection, table: str) -> int:
    return int(db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()[0])


def move_row_batch(db: Connection, table: str, last_rowid: int) -> bool:
    """Move the first rows of `table`, up to `last_rowid`, to its end. Return False if there were none."""
    rowids, batch_bytes = [], 0
    query = f"SELECT rowid, * FROM {table} WHERE rowid <= ? ORDER BY rowid LIMIT {MAX_BATCH_ROWS}"
    with closing(db.execute(query, (last_rowid,))) as cursor:
        while batch_bytes < MAX_BATCH_BYTES and (row := cursor.fetchone()):
            rowids.append(row[0])
            batch_bytes += sum(len(value) for value in row if isinstance(value, bytes))
    if not rowids:
        return False
    offset = max(last_rowid, get_last_rowid(db, table)) + 1 - rowids[0]
    rows_by_table = {name: _read_rows(db, name, rowids[-1]) for name in (table, *TEXT_TABLES[table])}
    db.execute(f"DELETE FROM {table} WHERE rowid <= ?", (rowids[-1],))
    for name, (columns, rows) in rows_by_table.items():
        db.executemany(
            f"REPLACE INTO {name} (rowid, {', '.join(columns)}) VALUES (? + {offset}{', ?' * len(columns)})", rows
        )
    return True


def delete_cached_titles(db: Connection) -> None:
    """Free every page of the title cache, which is rebuilt in the background."""
    db.execute("DELETE FROM album_titles")


def release_free_pages(db: Connection) -> bool:
    """Shrink the file by up to SHRINK_BATCH_PAGES free pages. Return False if it did not shrink."""
    page_count = db.execute("PRAGMA page_count").fetchone()[0]
    db.executescript(f"PRAGMA incremental_vacuum({SHRINK_BATCH_PAGES})")  # `execute` would release a single page
    return bool(db.execute("PRAGMA page_count").fetchone()[0] < page_count)


def truncate_wal(db: Connection) -> bool:
    """Checkpoint and truncate the WAL. Return False at once if another connection is reading its pages."""
    timeout_ms = db.execute("PRAGMA busy_timeout").fetchone()[0]
    db.execute("PRAGMA busy_timeout = 0")
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    finally:
        db.execute(f"PRAGMA busy_timeout = {timeout_ms}")


def _read_rows(db: Connection, table: str, last_rowid: int) -> tuple[list[str], list[Row]]:
    """Return the columns of `table` other than its rowid, and its rows up to `last_rowid`, each led by its rowid."""
    columns = [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?) WHERE NOT pk", (table,))]
    query = f"SELECT rowid, {', '.join(columns)} FROM {table} WHERE rowid <= ? ORDER BY rowid"
    return columns, db.execute(query, (last_rowid,)).fetchall()
