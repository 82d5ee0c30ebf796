"""Trimming combined with branches, restarts, provider rejections and internal errors."""

import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from acsd.shaping import draft
from acsd.shaping.trimming import decisions
from tests.support.daemon import LOW_TRIGGER_CONFIG, PRICES
from tests.support.messages import (
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_turns,
    make_user_message,
)

TASK = "Audit all of it."


async def send_until_trimmed(agent, history, **options):
    """Send `history` turn by turn until a trim. Return that call's client messages and upstream request."""
    for end in range(2, len(history) + 1, 2):
        upstream_request = await agent.send_request(history[:end], **options)
        if upstream_request.messages != history[:end]:
            return history[:end], upstream_request
    raise AssertionError(f"no trim occurred within {len(history)} messages")


async def test_branch_before_trim_gets_untrimmed_messages(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history, before = await send_until_trimmed(agent, make_session(TASK, count=60))
    undone_history = [*history[:20], make_user_message("Stop there.")]
    assert (await agent.send_request(undone_history)).messages == undone_history
    assert (await agent.send_request([*history, *make_tool_turns("b", 1)])).messages[:-2] == before.messages


async def test_undo_into_history_trimmed_on_first_call_gets_untrimmed_messages(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session(TASK, count=60)
    await agent.send_request(history)
    assert (await agent.send_request(history[:20])).messages == history[:20]


async def test_trim_persists_with_unrecognized_transient_message(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session(TASK, count=60)
    before = await agent.send_request([*history, make_user_message("Reminder 1.")])
    after = await agent.send_request([*history, *make_tool_turns("b", 1), make_user_message("Reminder 2.")])
    assert after.messages[:-3] == before.messages[:-1]


@pytest.mark.parametrize("options", [{"session": "fork"}, {"session": None}, {"key": "sk-rotated"}], ids=str)
async def test_trim_is_inherited_by_fork_or_new_key(agent, options):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history, before = await send_until_trimmed(agent, make_session(TASK, count=60))
    assert (await agent.send_request([*history, *make_tool_turns("b", 1)], **options)).messages[:-2] == before.messages


async def test_sent_messages_survive_config_change_and_restart(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history, before = await send_until_trimmed(agent, make_session(TASK, count=60))
    agent.daemon.configure("[waterline]\narchived_tool_prefix_chars = 99")
    await agent.daemon.restart()
    assert (await agent.send_request([*history, *make_tool_turns("b", 1)])).messages[:-2] == before.messages


async def test_trim_applies_removed_decorations(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    await agent.send_conversation(
        [
            make_system_message(),
            make_user_message(f"{TASK}<environment_details>tabs</environment_details>"),
            *make_tool_turns("a", 2),
        ]
    )
    assert (await agent.send_request(make_session(TASK, count=60))).messages[1] == make_user_message(TASK)


async def test_reset_starts_empty_album_and_deletes_nothing(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history, _ = await send_until_trimmed(agent, make_session(TASK, count=60))
    await agent.send_request(history, "fork")
    agent.daemon.configure("")
    stored_ids = agent.daemon.query_rows("SELECT id FROM messages")
    async with agent.http_client.post(f"{agent.daemon.url}/reset?session=one") as response:
        state = (await response.json())["state"]
    assert (state["sessionKey"], state["messages"], state["trimCount"]) == ("one", 0, 0)
    assert agent.daemon.query_rows("SELECT id FROM messages") == stored_ids
    assert (await agent.send_request(history)).messages == history
    assert (await agent.get_state("fork"))["messages"] > 0


async def test_window_is_learned_from_one_rejection_and_persisted(agent):
    agent.provider.window = 12_000
    upstream_request = await agent.send_conversation(make_session(TASK, count=40, tokens=500))
    await agent.daemon.restart()
    await agent.send_request(make_session("Audit the rest.", "b", count=40, tokens=500), "two")
    assert upstream_request.contains_text(TASK) and upstream_request.contains_text("a target 39 built part 49")
    assert sum(bool(upstream_request.fault) for upstream_request in agent.provider.received) == 1


async def test_overflow_caused_by_reply_limit_is_not_retried(chat):
    async def reject_request(_):
        message = "This model's maximum context length is 4096 tokens. However, you requested 33500 tokens."
        return web.json_response({"error": {"message": message}}, status=400)

    chat.provider.override = reject_request
    async with chat.post(make_session(TASK, count=2), max_tokens=32_000) as response:
        assert response.status == 400
    assert len(chat.provider.received) == 1


async def test_observe_mode_forwards_request_unchanged(agent):
    agent.daemon.configure("mode = 'observe'\n" + LOW_TRIGGER_CONFIG)
    history = make_session(TASK, count=60)
    assert (await agent.send_request(history)).body == agent.api.build_request(history)
    assert (await agent.get_state())["trimCount"] == 1


@pytest.mark.parametrize(
    "patch_target", [(draft, "repair_tool_calls"), (decisions, "find_trim_reason")], ids=lambda pair: pair[1]
)
async def test_shaping_error_falls_back_to_committed_prompt_plus_new_messages(agent, monkeypatch, patch_target):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history, before = await send_until_trimmed(agent, make_session(TASK, count=60))
    monkeypatch.setattr(*patch_target, lambda *_: 1 / 0)
    assert (await agent.send_request([*history, *make_tool_turns("b", 1)])).messages == [
        *before.messages,
        *make_tool_turns("b", 1),
    ]
    assert agent.daemon.services.faults.pop("shaping") == 1


async def test_stub_is_not_sent_before_original_is_committed(chat):
    chat.daemon.configure(LOW_TRIGGER_CONFIG, PRICES)
    history = make_session(TASK, count=60)
    connection = sqlite3.connect(chat.daemon.state_directory.path / "acsd.db")
    connection.execute("CREATE TRIGGER full BEFORE INSERT ON steps BEGIN SELECT raise(FAIL, 'disk full'); END")
    assert (await chat.send_request(history)).messages == history
    assert chat.daemon.services.faults.pop("shaping") == 1
    connection.execute("DROP TRIGGER full")
    connection.close()
    assert (await chat.send_request(history)).messages != history


async def test_failed_append_is_stored_by_next_call(chat):
    chat.daemon.configure(LOW_TRIGGER_CONFIG)
    history, before = await send_until_trimmed(chat, make_session(TASK, count=60))
    with closing(sqlite3.connect(chat.daemon.state_directory.path / "acsd.db")) as connection:
        connection.execute("CREATE TRIGGER full BEFORE INSERT ON steps BEGIN SELECT raise(FAIL, 'disk full'); END")
        await chat.send_request([*history, *make_tool_turns("b", 1)])
        connection.execute("DROP TRIGGER full")
    assert chat.daemon.services.faults.pop("storage") == 1
    await chat.send_request([*history, *make_tool_turns("b", 2)])
    await chat.daemon.restart()
    assert (await chat.send_request([*history, *make_tool_turns("b", 3)])).messages == [
        *before.messages,
        *make_tool_turns("b", 3),
    ]


@pytest.mark.parametrize("name", ["one", None])
async def test_oversized_album_is_replaced_by_its_live_branch(chat, monkeypatch, name):
    chat.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session(TASK, count=60)
    for tag in "uvwxy":
        await chat.send_request([*history[:4], *make_tool_turns(tag, 60)], name)
    before = await chat.send_request(history, name)
    monkeypatch.setattr("acsd.history.album_repository.MAX_ALBUM_BYTES", 0)
    for count in (1, 2):
        upstream_request = await chat.send_request([*history, *make_tool_turns("b", count)], name)
        assert upstream_request.messages == [*before.messages, *make_tool_turns("b", count)]
        await chat.daemon.restart()
    assert len(chat.daemon.query_rows("SELECT id FROM albums")) == 2


async def test_undoing_newest_message_reverts_its_trim(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history = [*make_session(TASK, count=60), make_assistant_message("Done.")]
    assert (await agent.send_request([*history, make_user_message("Delete it.")])).contains_text("acsd")
    agent.daemon.configure("")
    undone_history = [*history, make_user_message("Keep it.")]
    assert (await agent.send_request(undone_history)).messages == undone_history
    assert (await agent.get_state())["trimCount"] == 0
