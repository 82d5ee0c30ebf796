import sqlite3
from contextlib import closing

import pytest

from acsd.daemon import jobs
from tests.support.messages import make_user_message


def count_checkpointed_calls(daemon):
    uri_ignoring_wal = f"{(daemon.state_directory.path / 'acsd.db').as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri_ignoring_wal, uri=True)) as db:
        return db.execute("SELECT count(*) FROM calls").fetchone()[0]


@pytest.mark.parametrize("stores_albums", ["true", "false"])
async def test_checkpoint_is_periodic_or_follows_many_writes(chat, monkeypatch, stores_albums):
    chat.daemon.configure(f"[state]\nenabled = {stores_albums}")
    await chat.daemon.restart()
    await chat.send_request([make_user_message("Hello.")])
    counts = []
    for job in (jobs.checkpoint_database, jobs.checkpoint_large_wal, jobs.checkpoint_database):
        await job(chat.daemon.services)
        counts.append(count_checkpointed_calls(chat.daemon))
        await chat.send_request([make_user_message(f"Hello after {counts}.")])
    monkeypatch.setattr(jobs, "MAX_UNCHECKPOINTED_ROWS", 1)
    await jobs.checkpoint_large_wal(chat.daemon.services)
    assert [*counts, count_checkpointed_calls(chat.daemon)] == [1, 1, 3, 4]
