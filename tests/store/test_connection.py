import sqlite3
from contextlib import closing

import pytest

from acsd.store.connection import connect, list_migrations, open_transaction


def read_database_files(path):
    return {file.name: file.read_bytes() for file in path.parent.glob(f"{path.name}*")}


def test_connect_applies_each_migration_once(tmp_path):
    for _ in range(2):
        with closing(connect(tmp_path / "acsd.db")) as db:
            assert db.execute("PRAGMA user_version").fetchone()[0] == len(list_migrations())
            assert db.execute("PRAGMA journal_mode").fetchone()[0] == "wal"


def test_open_transaction_does_not_create_missing_database(tmp_path):
    with open_transaction(tmp_path / "acsd.db") as db:
        assert db.execute("SELECT count(*) FROM calls").fetchone()[0] == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("journal", ["wal", "delete"])
async def test_newer_format_is_rejected_and_unmodified(daemon_process, journal):
    daemon_process.state_directory.ensure_exists()
    path = daemon_process.state_directory.path / "acsd.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE future (x); PRAGMA user_version = 999")
    original_files = read_database_files(path)
    for command in ("start", "state"):
        result = await daemon_process.run_cli(command)
        assert result.code == 1 and "written by a newer acsd" in result.text
    assert read_database_files(path) == original_files
