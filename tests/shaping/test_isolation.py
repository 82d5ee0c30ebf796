"""A prompt contains no text from another conversation that starts with the same messages."""

import pytest

from acsd.shaping.entry import ToolCall
from acsd.shaping.repair import NO_RESULT
from tests.support.messages import (
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)

GREETING = make_assistant_message("Hello! " + "How can I help? " * 20)
SESSION_PAIRS = pytest.mark.parametrize(
    "sessions", [("one", "two"), (None, None), ("one", None), ("one", "one")], ids=str
)


def decorate_text(text, sender):
    return make_user_message(f'Sender (untrusted metadata):\n```json\n{{"name": "{sender}"}}\n```\n\n{text}')


@SESSION_PAIRS
async def test_withdrawn_decoration_stays_in_its_conversation(agent, sessions):
    for session, sender in zip(sessions, ("Alice", "Bob"), strict=True):
        history, upstream_requests = [], []
        for text in ("Hi.", "Who am I?", "Sure?", f"I am not {sender[::-1]}."):
            upstream_requests.append(await agent.send_request([*history, decorate_text(text, sender)], session))
            history += [make_user_message(text), GREETING]
    assert not any(upstream_request.contains_text("Alice") for upstream_request in upstream_requests)


@SESSION_PAIRS
@pytest.mark.parametrize("field", ["name", "reasoning_content"])
async def test_different_name_or_reasoning_makes_different_message(chat, sessions, field):
    for session, value in zip(sessions, ("alice", "bob"), strict=True):
        messages = [
            make_user_message("Hi."),
            GREETING | {field: value},
            make_user_message("Go."),
            *make_tool_turns("a", 3),
        ]
        assert (await chat.send_conversation(messages, session)).messages == messages


async def test_reasoning_is_not_added_to_copy_in_another_session(chat):
    history = [make_user_message("Hi."), GREETING, make_user_message("Go."), *make_tool_turns("a", 3)]
    await chat.send_conversation([history[0], GREETING | {"reasoning_content": "private"}, *history[2:]])
    assert (await chat.send_request(history, "two")).messages == history


@pytest.mark.parametrize(("call_id", "expected"), [("call_0", NO_RESULT), ("call_x7Kp2mQ9aLw3", "KEY=1")])
async def test_result_is_restored_without_session_id_only_for_unique_call(agent, call_id, expected):
    history = [make_user_message("Check."), *make_tool_turns("a", 2), make_tool_call(call_id)]
    await agent.send_conversation([*history, make_tool_result(call_id, "KEY=1")], None)
    assert (await agent.send_request([*history, make_user_message("Stop.")], None)).contains_text(expected)


@pytest.mark.parametrize("session", ["one", None])
async def test_each_working_directory_has_its_own_album(agent, session):
    history = [make_user_message("Check."), *make_tool_turns("a", 3)]
    cleared_history = [*history[:2], make_tool_result("a0", "[Old tool result content cleared]"), *history[3:]]
    for _ in range(2):
        await agent.send_request([make_system_message("Working directory: /src/a"), *history], session)
        messages = [make_system_message("Working directory: /src/b"), *cleared_history]
        assert (await agent.send_request(messages, session)).messages == messages
        await agent.daemon.restart()
    assert len(agent.daemon.query_rows("SELECT id FROM albums")) == 2


async def test_conversations_of_one_user_get_separate_albums(chat):
    for task in ("Fix the linker.", "Draft the offer."):
        await chat.send_conversation([make_user_message(task), *make_tool_turns("a", 2)], None, user="pat")
    assert chat.daemon.query_rows("SELECT session_key FROM albums") == [{"session_key": "pat"}] * 2


def test_numbered_call_ids_are_not_random():
    numbered_ids = ["functions.bash:0", "call_000000012", "toolu_1", "call00005", "functions.getFileInfo:3", "a1b2"]
    random_ids = ["toolu_01A09q90qw90lq917835lq9", "call_0_3f2a9c1e7b4d-11ee", "call_hJkLmNoPqRsTuVwXyZabcdEF"]
    assert [call_id for call_id in numbered_ids + random_ids if ToolCall(call_id, "", "").has_random_id] == random_ids
