"""Tests that a long history is written and read in small batches without loss."""

import pytest

from acsd.store import steps
from tests.support.archiving import find_files_containing, run_operation
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import make_session, make_tool_turns, make_user_message
from tests.support.survival import find_dangling_stubs

HISTORY = make_session("Port the xylophone.", count=300, tokens=500)


async def test_long_history_is_stored_completely_in_batches(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    statements = []
    await agent.daemon.services.databases.ledger.run(
        lambda db: db.set_trace_callback(lambda statement: statements.append(statement[:40]))
    )
    first = await agent.send_request(HISTORY)
    transactions = "".join(statements).split("COMMIT")
    assert max(transaction.count("INTO album_messages") for transaction in transactions) == steps.ROW_BATCH_SIZE
    assert first.contains_text("acsd recall") and not find_dangling_stubs(agent.daemon, [first])
    await agent.daemon.restart()
    assert (await agent.send_request(HISTORY + make_tool_turns("b", 1, 10))).messages[:-2] == first.messages


@pytest.mark.parametrize("call_count", [3, 4, 5, 8])
async def test_album_loads_completely_at_any_batch_boundary(chat, monkeypatch, call_count):
    monkeypatch.setattr(steps, "ROW_BATCH_SIZE", 4)
    history = make_session("Port it.", count=call_count - 1)
    await chat.send_conversation(history)
    await chat.daemon.restart()
    await chat.send_request(history)
    assert len(chat.daemon.query_rows("SELECT 1 FROM steps")) == call_count
    assert (await chat.get_state())["messages"] == len(history) - 1


@pytest.mark.parametrize("next_action", ["call", "forget"])
async def test_messages_without_steps_can_be_reused_or_deleted(chat, monkeypatch, next_action):
    chat.daemon.configure(LOW_TRIGGER_CONFIG)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "append_steps", lambda *_: 1 / 0)
        assert (await chat.send_request(HISTORY)).messages == HISTORY
    await chat.daemon.restart()
    assert (await chat.get_state("one"))["messages"] == 0 and find_files_containing(chat.daemon, "xylophone")
    if next_action == "call":
        upstream_request = await chat.send_request(HISTORY)
        assert upstream_request.contains_text("acsd recall") and not find_dangling_stubs(
            chat.daemon, [upstream_request]
        )
    else:
        await run_operation(chat, "forget", session="one")
        assert not find_files_containing(chat.daemon, "xylophone")


@pytest.mark.parametrize("session", ["one", None])
@pytest.mark.parametrize("is_sliding", [True, False], ids=["sliding window", "changing first message"])
async def test_shifted_history_stores_only_new_messages(agent, session, is_sliding):
    for number in range(5):
        task = make_user_message("Port it." if is_sliding else f"Port it. Call {number}.")
        start = number if is_sliding else 0
        history = [task, *make_tool_turns("a", 20 + number - start, start=start)]
        assert (await agent.send_request(history, session)).messages == history
    sizes = [row["size"] for row in agent.daemon.query_rows("SELECT length(change) AS size FROM steps")]
    assert len(agent.daemon.query_rows("SELECT id FROM albums")) == 1 and sorted(sizes)[-2] < 400
    await agent.daemon.restart()
    cleared_history = [*history[:2], history[2] | {"content": "[Old tool result content cleared]"}, *history[3:]]
    assert (await agent.send_request(cleared_history, session)).messages == history


async def test_album_of_sliding_window_is_replaced_and_leaves_memory(chat, monkeypatch):
    monkeypatch.setattr("acsd.history.album_repository.MAX_ALBUM_BYTES", 0)
    for start in range(20):
        await chat.send_request([make_user_message("Port it."), *make_tool_turns("a", 5, start=start)])
    assert len(chat.daemon.query_rows("SELECT id FROM albums")) > 1
    assert len(chat.daemon.services.repository.list_cached_albums()) == 1


async def test_replaced_album_is_no_longer_loaded(chat, monkeypatch):
    """Keep-alive holds, and pays to refresh, an album for as long as it is loaded."""
    monkeypatch.setattr("acsd.history.album_repository.MAX_ALBUM_BYTES", 0)
    repository, albums = chat.daemon.services.repository, set()
    for start in range(20):
        await chat.send_request([make_user_message("Port it."), *make_tool_turns("a", 5, start=start)])
        albums.update(repository.list_cached_albums())
    assert len(albums) > 1 and sum(map(repository.is_loaded, albums)) == 1
