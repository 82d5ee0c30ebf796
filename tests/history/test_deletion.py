import asyncio
import json
import random
import sqlite3
from contextlib import closing

import pytest

from acsd.daemon import jobs
from acsd.history import deletion
from acsd.history.deletion import SECONDS_PER_DAY
from acsd.store import search_index
from tests.support.archiving import (
    FILLER,
    LOW_WATERLINE,
    find_files_containing,
    make_session_with_old_output,
    run_operation,
    search_snippets,
)
from tests.support.daemon import wait_until
from tests.support.messages import make_assistant_message, make_session, make_system_message, make_user_message

MARKER = "xylophonist"
TABLES = ("albums", "messages", "album_messages", "steps", "signs", "summaries", "condemned")


def list_session_keys(daemon):
    return sorted(row["session_key"] for row in daemon.query_rows("SELECT session_key FROM albums"))


async def backdate_albums(daemon, **days_by_session):
    """Restart `daemon` with each session's last call time moved back by the given number of days."""
    await daemon.stop()
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as db, db:
        for key, days in days_by_session.items():
            db.execute("UPDATE albums SET used_at = used_at - ? WHERE session_key = ?", (days * SECONDS_PER_DAY, key))
    await daemon.start()


async def test_forget_removes_session_text_from_all_files(agent):
    daemon = agent.daemon
    daemon.configure(LOW_WATERLINE)
    await agent.send_request([make_user_message(f"{MARKER} before the reset")], "gone")
    await run_operation(agent, "reset", session="gone")
    history = make_session_with_old_output(f"{MARKER} in an output\n{FILLER}")
    await agent.send_request(history, "gone")
    retained_request = await agent.send_request(make_session_with_old_output(f"a kept heron\n{FILLER}", "k"), "kept")
    agent.provider.reply = make_assistant_message(f"The summary of the {MARKER}. " * 20)
    await agent.send_request(
        [*history, make_assistant_message("Done."), make_user_message("Summarize this conversation.")], "gone"
    )
    agent.provider.reply = make_assistant_message("ok")
    await agent.send_request([make_user_message(f"{MARKER} in a task")], "gone", headers={"x-task-id": "task"})
    for child, parent in (("child", "gone"), ("grandchild", "child")):
        await agent.send_request(
            [make_user_message(f"{MARKER} {child}")],
            None,
            headers={"x-session-id": child, "x-parent-session-id": parent},
        )
    assert len(await search_snippets(agent, MARKER, session="gone")) == 5
    assert daemon.query_rows("SELECT * FROM summaries")
    ledger = daemon.query_rows("SELECT * FROM calls")

    assert (await run_operation(agent, "forget", session="gone"))["albums"] == 5

    assert find_files_containing(daemon, MARKER[2:]) == []
    assert await search_snippets(agent, MARKER, everything=True) == []
    assert list_session_keys(daemon) == ["kept"] and not daemon.services.repository.summaries
    assert daemon.query_rows("SELECT * FROM calls") == ledger
    assert await search_snippets(agent, "heron")
    await daemon.restart()
    assert (
        await agent.send_request(make_session_with_old_output(f"a kept heron\n{FILLER}", "k"), "kept")
    ).raw == retained_request.raw
    await run_operation(agent, "forget", idle_seconds=0)
    assert [table for table in TABLES if daemon.query_rows(f"SELECT * FROM {table}")] == []


async def test_forget_deletes_cached_replies_from_disk_and_memory(agent):
    agent.daemon.configure("[cache]\nenabled = true")
    agent.provider.reply = make_assistant_message(f"A {MARKER}.")
    await agent.send_request([make_user_message("Who plays?")], temperature=0)
    async with agent.post([make_user_message("Who plays?")], temperature=0) as response:
        assert response.headers["x-acs-cache"] == "exact"
    assert find_files_containing(agent.daemon, MARKER)
    assert (await run_operation(agent, "forget", session="one"))["replies"] == 1
    assert not find_files_containing(agent.daemon, MARKER)
    await agent.send_request([make_user_message("Who plays?")], temperature=0)


async def test_forget_deletes_upgrade_backup_and_reports_other_copies(chat):
    await chat.send_request([make_user_message(MARKER)])
    backup, corrupt_copy = (
        chat.daemon.state_directory.path / f"acsd.db.{kind}" for kind in ("before-upgrade", "damaged-1")
    )
    for copy in (backup, corrupt_copy):
        copy.write_text(MARKER)
    await run_operation(chat, "forget", session="typo")
    assert backup.exists()
    assert f"{corrupt_copy} is a copy" in (await chat.daemon.run_cli("forget", "--session", "one")).text
    assert find_files_containing(chat.daemon, MARKER) == [corrupt_copy.name]


async def test_forget_retains_and_reports_shared_messages(chat):
    await chat.send_request(
        [
            make_system_message(),
            make_user_message("the same words"),
            make_assistant_message("Yes."),
            make_user_message(MARKER),
        ],
        "gone",
    )
    await chat.send_request([make_system_message(), make_user_message("the same words")], "kept")
    dry_run_counts = await run_operation(chat, "forget", session="gone", dry_run=True)
    assert find_files_containing(chat.daemon, MARKER)
    for counts in (dry_run_counts, await run_operation(chat, "forget", session="gone")):
        assert (counts["messages"], counts["sharedMessages"], counts["sharedWith"]) == (2, 1, ["kept"])
    assert await search_snippets(chat, "same words", session="kept")


async def test_forget_by_album_id_deletes_only_that_album(chat):
    await chat.send_request(make_session(MARKER, "a", 2), None)
    anonymous_album = (await chat.get_state())["album"]
    await chat.send_request(make_session("Another.", "b", 2), None)
    await chat.send_request([make_user_message("Main.")], "named")
    await chat.send_request([make_user_message(f"{MARKER} task")], "named", headers={"x-task-id": "task"})
    [task] = chat.daemon.query_rows("SELECT id FROM albums WHERE lane = 'sub'")
    for album in (anonymous_album, task["id"]):
        assert (await run_operation(chat, "forget", session=album))["albums"] == 1
    assert list_session_keys(chat.daemon) == ["", "named"] and not find_files_containing(chat.daemon, MARKER)


async def test_forget_during_calls_leaves_albums_consistent(chat):
    history = make_session("Go.", count=30, tokens=20)

    async def forget_repeatedly():
        while not conversation_task.done():
            await run_operation(chat, "search", text="built", most=1, everything=True)
            await run_operation(chat, "forget", session="one")

    conversation_task = asyncio.ensure_future(chat.send_conversation(history))
    await asyncio.gather(conversation_task, forget_repeatedly())
    assert set(chat.daemon.services.faults) <= {"shaping", "storage"}  # a call is sent even if its album is deleted
    await chat.daemon.restart()
    assert (await chat.send_request(history)).messages == history
    assert (await chat.get_state("one"))["messages"] == len(history) - 1


async def test_forget_reports_reader_blocking_checkpoint_and_succeeds_on_retry(chat, monkeypatch):
    monkeypatch.setattr(deletion, "CHECKPOINT_ATTEMPTS", 1)
    await chat.send_request([make_user_message(MARKER)])
    with closing(sqlite3.connect(chat.daemon.state_directory.path / "acsd.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM albums;")
        assert "run this command again" in await run_operation(chat, "forget", 400, session="one")
    await run_operation(chat, "forget", session="one")
    assert not find_files_containing(chat.daemon, MARKER)


async def test_forget_deletes_in_memory_and_on_disk_albums(chat):
    await chat.send_request([make_user_message(f"{MARKER} on disk")])
    assert await search_snippets(chat, MARKER)
    chat.daemon.configure("[state]\nenabled = false")
    await chat.daemon.restart()
    await chat.send_request([make_user_message(f"{MARKER} in memory")])
    assert (await run_operation(chat, "forget", session="one"))["albums"] == 2
    assert await search_snippets(chat, MARKER, everything=True) == [] and not find_files_containing(chat.daemon, MARKER)


async def test_forget_older_than_uses_last_call_time(chat):
    for key in ("old", "young"):
        await chat.send_request([make_user_message(f"{key} {MARKER}")], key)
    await backdate_albums(chat.daemon, old=31, young=29)
    await run_operation(chat, "forget", idle_seconds=30 * SECONDS_PER_DAY)
    assert list_session_keys(chat.daemon) == ["young"] and not find_files_containing(chat.daemon, f"old {MARKER}")


async def test_retention_deletes_expired_albums_in_background(chat, monkeypatch):
    for key in ("old", "young"):
        await chat.send_request([make_user_message(f"{key} {MARKER}")], key)
    assert len(await search_snippets(chat, MARKER, everything=True)) == 2
    monkeypatch.setattr(jobs, "RETENTION_DELAY_SECONDS", 0)
    await backdate_albums(chat.daemon, old=91, young=89)
    await wait_until(lambda: len(chat.daemon.query_rows("SELECT * FROM messages")) == 1)
    assert await search_snippets(chat, MARKER, everything=True) == [f"young {MARKER}"]
    daemon = chat.daemon
    await jobs.apply_retention(daemon.services)
    assert await daemon.services.indexer.run_query(search_index.list_albums) == [
        (await chat.get_state("young"))["album"]
    ]
    assert (
        len(
            await daemon.services.indexer.run_query(
                lambda db: db.execute("SELECT rowid FROM words(?)", [MARKER]).fetchall()
            )
        )
        == 1
    )


async def test_retention_limits_size_and_retains_active_albums(chat):
    daemon = chat.daemon
    for key in ("oldest", "older", "loaded", "live"):
        await chat.send_request([make_user_message(f"{key} {FILLER * 60}")], key)
    await backdate_albums(daemon, oldest=500, older=20, loaded=10, live=6)
    [loaded] = daemon.query_rows("SELECT id FROM albums WHERE session_key = 'loaded'")
    await daemon.services.repository._load_album(loaded["id"])
    for days, megabytes, expected_keys in (
        (0, 0, ["live", "loaded", "older", "oldest"]),
        (0, 1.35, ["live", "loaded", "older"]),
        (1, 0.001, ["live", "loaded"]),
    ):
        daemon.configure(f"[retention]\nmax_idle_days = {days}\nmax_megabytes = {megabytes}")
        await jobs.apply_retention(daemon.services)
        assert list_session_keys(daemon) == expected_keys


TASK = f'Write to the "{MARKER}" about the concert.\nKeep it short, and name the hall.'


@pytest.mark.parametrize("session", [None, "named"])
@pytest.mark.parametrize(
    "side_call",
    [
        [make_system_message("You are a title generator."), make_user_message("Name this:"), make_user_message(TASK)],
        [make_user_message(f"Suggest a title for {json.dumps(TASK[:45])}...")],
        [make_system_message("Condense it."), make_user_message(f"<chat>[User]: {TASK} [Assistant]: Yes.</chat>")],
    ],
    ids=["same message", "truncated and escaped", "flattened"],
)
async def test_forget_deletes_side_calls_that_quote_session(chat, side_call, session):
    await chat.send_request(side_call, None)
    unrelated = [make_user_message(f"{TASK[:13]} heron about the concert.")]
    await chat.send_request(unrelated, None)
    await chat.send_conversation(
        make_session(f"<system-reminder>Be brief.</system-reminder>\n{TASK}", count=2), session
    )
    await run_operation(chat, "forget", session=(await chat.get_state())["album"])
    assert not find_files_containing(chat.daemon, MARKER)
    assert len(await search_snippets(chat, "heron", everything=True)) == 1


async def test_forget_deletes_request_dump_and_title(chat):
    chat.daemon.configure("[logging]\ndebug_dump_next = true")
    await chat.send_request([make_user_message(MARKER)])
    await jobs.update_reports(chat.daemon.services)
    assert chat.daemon.query_rows("SELECT title FROM album_titles") == [{"title": MARKER}]
    assert find_files_containing(chat.daemon, MARKER, "request-*")
    await run_operation(chat, "forget", session="one")
    assert not find_files_containing(chat.daemon, MARKER)


async def test_forget_leaves_no_stale_copies_and_retains_other_replies(chat):
    """Deleting one session's rows rebalances the pages that they share with other sessions' rows."""
    sizes, names = random.Random(1), [f"bird{number}" for number in range(5)]
    histories = {name: [] for name in names}
    for turn in range(60):
        for name, history in histories.items():
            for make_message in (make_assistant_message, make_user_message):
                history.append(make_message(f"{turn} " + f"<{name}>" * int(sizes.lognormvariate(3.5, 1.2) + 1)))
            await chat.send_request([make_user_message("Go."), *history], name)
    await chat.send_request([make_user_message("Who plays?")], "kept", temperature=0)
    for name in names:
        await run_operation(chat, "forget", session=name)
        assert not find_files_containing(chat.daemon, f"<{name}>")
    assert chat.daemon.query_rows("PRAGMA freelist_count") == [{"freelist_count": 0}]
    async with chat.post([make_user_message("Who plays?")], "kept", temperature=0) as response:
        assert response.headers["x-acs-cache"] == "exact"
