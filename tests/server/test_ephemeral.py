"""An ephemeral run is shaped and metered like any other, and its text never reaches the disk."""

import time

from acsd.daemon import jobs
from acsd.server.ephemeral import MAX_IDLE_SECONDS
from tests.support.archiving import (
    FILLER,
    LOW_WATERLINE,
    find_files_containing,
    get_first_stub_id,
    make_session_with_old_output,
    run_operation,
    search_snippets,
)
from tests.support.messages import make_assistant_message, make_user_message
from tests.support.runs import end_run, start_run

MARKER = "xylophonist"
ORIGINAL = f"the {MARKER} plays\n{FILLER}"


async def list_in_memory_keys(daemon):
    database = daemon.services.ephemeral_runs.in_memory.databases.albums
    return sorted(await database.run(lambda db: [row[0] for row in db.execute("SELECT session_key FROM albums")]))


async def test_ephemeral_text_is_recalled_during_run_and_never_written(agent):
    daemon = agent.daemon
    daemon.configure(f"[logging]\ndebug_dump_next = true\n[cache]\nenabled = true\n{LOW_WATERLINE}")
    run = await start_run(agent, ephemeral=1)
    agent.provider.reply = make_assistant_message(f"A {MARKER}.")
    await run.send_request([make_user_message(f"Who is the {MARKER}?")], temperature=0)
    stub_id = get_first_stub_id(await run.send_request(make_session_with_old_output(ORIGINAL)))

    assert (await run_operation(agent, "recall", recall_id=stub_id))["text"] == ORIGINAL
    assert await search_snippets(agent, "plays", "own_search", run_id="r1")
    assert (await agent.get_state("one"))["trimCount"] == (await agent.get_state())["trimCount"] == 1
    await jobs.update_index(daemon.services)
    await jobs.update_reports(daemon.services)
    assert find_files_containing(daemon, MARKER) == []
    assert [row["cost_usd"] > 0 for row in daemon.query_rows("SELECT cost_usd FROM calls")] == [True, True]

    await end_run(agent)
    assert "nothing is stored" in await run_operation(agent, "recall", 400, recall_id=stub_id)
    assert not await list_in_memory_keys(daemon)
    await run.send_request([make_user_message(f"Who is the {MARKER}?")], temperature=0)


async def test_run_stays_ephemeral_after_restart_and_registration_and_when_nested(chat):
    run = await start_run(chat, ephemeral=1, project="/work")
    await start_run(chat)
    await chat.daemon.restart()
    nested_run = await start_run(chat, "nested", upstream=f"{run.daemon.url}/v1")
    for agent in (run, nested_run):
        await agent.send_request([make_user_message(MARKER)])
    await chat.send_request([make_user_message("a stored heron")], "stored")
    assert not find_files_containing(chat.daemon, MARKER) and find_files_containing(chat.daemon, "heron")
    assert chat.daemon.query_rows("SELECT project FROM calls WHERE run_id = 'r1'") == [{"project": "/work"}]


async def test_ending_one_run_retains_text_of_active_runs(chat):
    for name in ("ended", "idle", "forgotten"):
        await (await start_run(chat, name, ephemeral=1)).send_request([make_user_message(f"{name} {MARKER}")], name)
    await end_run(chat, "ended")
    assert await list_in_memory_keys(chat.daemon) == ["forgotten", "idle"]
    assert (await run_operation(chat, "forget", session="forgotten"))["albums"] == 1
    assert await list_in_memory_keys(chat.daemon) == ["idle"]
    await chat.daemon.services.ephemeral_runs.end_idle_runs(time.time() + MAX_IDLE_SECONDS)
    assert not await list_in_memory_keys(chat.daemon)
