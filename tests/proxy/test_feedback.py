"""Tests that a session recovers from rejections that acsd caused, and that a rejection affects no other session."""

import pytest

from tests.support.messages import (
    SUMMARY_PREFIX,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)
from tests.support.rejections import reject_requests

CLEARED_RESULT = "[Old tool result content cleared]"


async def test_rejected_retained_history_is_dropped_permanently(agent):
    await agent.send_conversation(
        [
            *make_session("Build.", count=2),
            make_tool_call("x"),
            make_tool_result("x", "FORBIDDEN"),
            *make_tool_turns("b", 1),
        ]
    )
    reject_requests(agent, "The content is not allowed.", lambda received: received.contains_text("FORBIDDEN"))
    compacted = [make_system_message(), make_user_message(f"{SUMMARY_PREFIX}\nBuilding."), *make_tool_turns("b", 1)]
    assert (await agent.send_request(compacted)).messages == compacted
    await agent.daemon.restart()
    count = len(agent.provider.received)
    assert (await agent.send_request([*compacted, *make_tool_turns("c", 1)])).messages == [
        *compacted,
        *make_tool_turns("c", 1),
    ]
    assert len(agent.provider.received) == count + 1


async def test_unrelated_rejection_is_relayed_and_leaves_album_unchanged(agent):
    history = make_session("Build.", count=3)
    before = await agent.send_conversation(history)
    history[3] = make_tool_result("a0", CLEARED_RESULT)
    reject_requests(agent, "The temperature is too high.")
    async with agent.post([*history, *make_tool_turns("b", 1)]) as response:
        assert await response.json() == agent.api.build_error("The temperature is too high.")
    agent.provider.override = None
    assert (await agent.send_request([*history, *make_tool_turns("b", 1)])).messages[:-2] == before.messages


async def test_rejected_unmodified_prompt_is_not_retried(agent):
    await agent.send_conversation(make_session("Build.", count=1))
    reject_requests(agent, "The temperature is too high.")
    async with agent.post(make_session("Build.", count=2)) as response:
        assert (response.status, len(agent.provider.received)) == (400, 3)


async def test_synthetic_turn_gets_reasoning_field_required_by_next_model(chat):
    history = [make_user_message("Go."), make_tool_result("gone", "42 files")]
    await chat.send_request(history)

    def get_assistant_messages(received):
        return [message for message in received.messages if message["role"] == "assistant"]

    reject_requests(
        chat,
        "reasoning_content must be passed back",
        lambda received: "reasoning_content" not in get_assistant_messages(received)[0],
    )
    assert (
        get_assistant_messages(await chat.send_request(history, model="deepseek-chat"))[0]["reasoning_content"] == " "
    )


@pytest.mark.parametrize(("field", "options"), [("stream_options", {"stream": True}), ("cache_control", {})])
async def test_rejected_optional_field_is_not_added_again(chat, field, options):
    chat.daemon.configure("[upstream]\nbehaves_like = 'openrouter'" if field == "cache_control" else "")
    reject_requests(chat, f"Unknown field {field}.", lambda received: field.encode() in received.raw)
    for count in (1, 2):
        await chat.send_request(make_session("Build.", count=count), model="claude-sonnet-4-6", **options)
    assert [field.encode() in received.raw for received in chat.provider.received] == [True, False, False]


async def test_oversized_document_does_not_shrink_windows_of_other_sessions(chat):
    document = {"type": "file", "file": {"file_data": "AAAA"}}
    reject_requests(
        chat, "Your input exceeds the context window of this model.", lambda received: b"AAAA" in received.raw
    )
    await chat.post([make_user_message([document, {"type": "text", "text": "Read it. " * 200}])], "reader")
    history = make_session("Build.", count=20)
    assert (await chat.send_request(history)).messages == history


async def test_error_quoting_conversation_does_not_set_window(chat):
    question = "Why do I get: maximum context length is 1024 tokens?"
    reject_requests(chat, f"Bad tool schema in the request: {question}")
    await chat.post(make_session(question, count=20))
    chat.provider.override = None
    assert (await chat.send_request(make_session(question, count=20))).messages == make_session(question, count=20)


async def test_reasoning_is_stripped_when_client_switches_to_provider_clearing(claude):
    claude.provider.signs_reasoning = True
    signed_call = make_tool_call("x") | {"reasoning_details": [{"text": "Hm.", "signature": "over a trimmed history"}]}
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    received = await claude.send_request(
        [make_user_message("Go."), signed_call, make_tool_result("x", "1")], context_management=edits
    )
    assert received.messages == [make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "1")]


async def test_reasoning_from_another_model_is_stripped_and_does_not_block_trims(claude):
    claude.daemon.configure("[waterline]\ntrim_trigger_tokens = 8000")
    reject_requests(claude, "Invalid `signature` in `thinking` block", lambda received: b"by foreign" in received.raw)
    history = [make_user_message("Go.")]
    for signature in ("foreign", "own"):
        history += [
            make_tool_call(signature) | {"reasoning_details": [{"text": "Hm.", "signature": f"by {signature}"}]}
        ]
        await claude.send_request(history := [*history, make_tool_result(signature, "1")], model="claude-sonnet-4-6")
    assert (await claude.send_request([*history, *make_tool_turns("a", 60)], model="claude-sonnet-4-6")).contains_text(
        "acsd recall"
    )
