"""A miss is attributed to a pause only if the cache can have expired."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.messages import make_session

SESSION = make_session("Port the build.", count=6, tokens=1000)


@pytest.mark.parametrize(
    ("purpose", "ttl_seconds", "refresh_age_seconds", "expected"),
    [("refresh", 300, 60, "provider"), ("refresh", 300, 400, "idle"), ("", 3600, 400, "provider")],
)
async def test_pause_counts_from_the_last_renewal(
    chat, daemon, run_command, purpose, ttl_seconds, refresh_age_seconds, expected
):
    for messages in (SESSION[:-2], SESSION[:-2], SESSION):
        await chat.send_request(messages)
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as db, db:
        db.execute("UPDATE calls SET started_at = started_at - 600, cache_ttl_seconds = ? WHERE id < 3", (ttl_seconds,))
        query = "UPDATE calls SET started_at = started_at + 600 - ?, purpose = ? WHERE id = 2"
        db.execute(query, (refresh_age_seconds, purpose))
        db.execute("UPDATE calls SET cache_read_tokens = 0 WHERE id = 3")
    assert [miss["cause"] for miss in (await run_command("explain", "--json"))["misses"]] == [expected]
