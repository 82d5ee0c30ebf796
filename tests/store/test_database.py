import asyncio
import sqlite3
import threading
from contextlib import closing
from functools import partial

import pytest

from acsd.store import database as database_module
from acsd.store import runs
from acsd.store.database import Database
from tests.support.daemon import wait_until


@pytest.fixture
async def database(tmp_path):
    async with Database(tmp_path / "acsd.db") as database:
        yield database


def make_insert(url):
    return partial(runs.add_upstream, run_id="one", base_url=url)


def insert_then_fail(db):
    make_insert("rolled back")(db)
    raise LookupError("write failed")


def read_stored_urls(tmp_path):
    with closing(sqlite3.connect(tmp_path / "acsd.db")) as db:
        return [url for (url,) in db.execute("SELECT base_url FROM run_upstreams ORDER BY number")]


async def test_scheduled_write_commits_without_later_operation(database, tmp_path):
    database.schedule_write(make_insert("a"), pytest.fail)
    assert await wait_until(lambda: read_stored_urls(tmp_path)) == ["a"]


@pytest.mark.parametrize("operation", ["run", "write", "close"])
async def test_scheduled_write_commits_before_later_operation(database, tmp_path, monkeypatch, operation):
    monkeypatch.setattr(database_module, "WRITE_BATCH_DELAY_SECONDS", 3600)
    database.schedule_write(make_insert("a"), pytest.fail)
    await (database.close() if operation == "close" else getattr(database, operation)(make_insert("b")))
    assert read_stored_urls(tmp_path) == (["a"] if operation == "close" else ["a", "b"])


async def test_failed_write_rolls_back_without_affecting_its_batch(database, tmp_path):
    errors = []
    database.schedule_write(make_insert("a"), errors.append)
    database.schedule_write(insert_then_fail, errors.append)
    outcomes = await asyncio.gather(
        database.write(make_insert("b")), database.write(insert_then_fail), return_exceptions=True
    )
    assert read_stored_urls(tmp_path) == ["a", "b"]
    assert list(map(str, [*errors, *outcomes])) == ["write failed", "None", "write failed"]


async def test_canceled_run_does_not_shift_later_results(database):
    release = threading.Event()
    blocker = asyncio.create_task(database.run(lambda db: release.wait(10)))
    tasks = [asyncio.create_task(database.run(make_insert(url))) for url in "abc"]
    await asyncio.sleep(0)
    tasks[0].cancel()
    release.set()
    assert await asyncio.gather(blocker, *tasks[1:]) == [True, 1, 2]


async def test_commit_inside_function_commits_without_running_next_job(database, tmp_path):
    def commit_then_fail(db):
        make_insert("a")(db)
        db.commit()
        insert_then_fail(db)

    results = await asyncio.gather(
        database.run(commit_then_fail), database.run(make_insert("b")), return_exceptions=True
    )
    assert list(map(str, results)) == ["write failed", "1"]
    assert read_stored_urls(tmp_path) == ["a", "b"]


async def test_run_is_rejected_before_open_and_after_close(tmp_path):
    database = Database(tmp_path / "acsd.db")
    with pytest.raises(ValueError, match="not open"):
        await database.run(make_insert("early"))
    async with database:
        await database.run(make_insert("a"))
    with pytest.raises(ValueError, match="not open"):
        await database.run(make_insert("late"))
    assert read_stored_urls(tmp_path) == ["a"]
