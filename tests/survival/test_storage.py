import asyncio
import sqlite3
from contextlib import closing, contextmanager

import pytest

from acsd.errors import UserError
from acsd.store import backups, connection
from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.messages import make_session, make_user_message
from tests.support.survival import SMALL_WATERLINE, find_dangling_stubs, linux_only

BUDGET_CONFIG = "[budget.total]\nusd = 100\n"


@pytest.fixture
def client(daemon_process, provider, http_client):
    return Agent(CHAT, daemon_process, provider, http_client)


@pytest.fixture
def database(daemon_process):
    daemon_process.state_directory.ensure_exists()
    return daemon_process.state_directory.path / "acsd.db"


@contextmanager
def simulate_full_disk(daemon):
    """Make every file write of `daemon` fail, by setting its RLIMIT_FSIZE to 0."""
    import resource

    pid = daemon.state_directory.read_address().pid
    original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)


@contextmanager
def lock_database(daemon):
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.parametrize("block_writes", [pytest.param(simulate_full_disk, marks=linux_only), lock_database])
async def test_write_failure_blocks_calls_only_with_budget(daemon_process, client, provider, block_writes):
    history = make_session("Fix the build.", count=120)
    daemon_process.configure(SMALL_WATERLINE)
    await daemon_process.start()
    before = await client.send_request(history[:100])
    with block_writes(daemon_process):
        during = await client.send_request(history[:220])
        assert during.messages[: len(before.messages)] == before.messages
        await asyncio.gather(*(client.send_request(make_session(f"Task {n}.", f"t{n}", 60), f"s{n}") for n in range(4)))
        assert not find_dangling_stubs(daemon_process, provider.received)
        assert (await daemon_process.run_cli("status", "--json")).json()["faults"]
        daemon_process.configure(SMALL_WATERLINE + BUDGET_CONFIG)
        async with client.post(history) as response:
            assert response.status == 402 and "cannot be checked" in await response.text()
    assert (await client.send_request(history)).tokens < during.tokens
    assert len(daemon_process.query_rows("SELECT id FROM calls WHERE status = 200")) == len(provider.received) == 7


async def test_invalid_database_is_quarantined_unless_budget_is_set(daemon_process, client, database):
    database.write_bytes(invalid_bytes := b"rubbish " * 1000)
    daemon_process.configure(BUDGET_CONFIG)
    failed_start = await daemon_process.run_cli("start")
    assert failed_start.code == 1 and "how much of your budgets is spent" in failed_start.text

    daemon_process.configure("")
    start_result = await daemon_process.start()
    (corrupt_copy,) = backups.list_corrupt_copies(database)
    assert corrupt_copy.read_bytes() == invalid_bytes
    assert str(corrupt_copy) in start_result.text and str(corrupt_copy) in (await daemon_process.run_cli("status")).text
    await client.send_request([make_user_message("hello")])
    assert daemon_process.query_rows("SELECT status FROM calls") == [{"status": 200}]


@pytest.mark.parametrize("table", ["steps", "summaries"])
async def test_corrupt_table_fails_no_call_and_is_quarantined(daemon_process, client, database, table):
    with closing(connection.connect(database)) as db:
        page = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()[0]
        page_size = db.execute("PRAGMA page_size").fetchone()[0]
    with database.open("r+b") as file:
        file.seek((page - 1) * page_size)
        file.write(b"\xff" * page_size)
    await daemon_process.start()
    await client.send_request(make_session("Fix the build."))
    assert (await daemon_process.run_cli("restart")).code == 0
    await client.send_request(make_session("Fix the build."))
    assert len(backups.list_corrupt_copies(database)) == 1
    assert not (await daemon_process.run_cli("status", "--json")).json()["faults"]


def test_failed_migration_is_backed_up_and_rolled_back(database, tmp_path, monkeypatch):
    released, extra = connection.list_migrations(), tmp_path / "9999_next.sql"
    with closing(connection.connect(database)) as db, db:
        db.execute("INSERT INTO windows VALUES ('model', 1000, 0)")
    monkeypatch.setattr(connection, "list_migrations", lambda: [*released, extra])
    extra.write_text("DELETE FROM windows; INSERT INTO nowhere VALUES (1);")
    with pytest.raises(UserError, match="nowhere"):
        connection.connect(database)
    for path in (database, backups.get_backup_path(database)):
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (len(released),)
            assert db.execute("SELECT tokens FROM windows").fetchall() == [(1000,)]

    extra.write_text("DELETE FROM windows; -- and now it works")
    with closing(connection.connect(database)) as db:
        assert db.execute("PRAGMA user_version").fetchone()[0] == len(released) + 1
