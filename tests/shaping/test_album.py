"""Prompts follow the client's history, and messages that were already sent stay unchanged."""

import json

from acsd.shaping.conversation import Conversation, Preamble
from acsd.shaping.entry import Entry, Role
from tests.support.messages import (
    INSTRUCTIONS,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_definition,
    make_tool_output,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)

DECORATION = "<environment_details>\nOpen file: Makefile\n</environment_details>"
CLEARED_RESULT = "[Old tool result content cleared]"


async def test_unchanged_request_is_forwarded_byte_for_byte(agent):
    body = agent.api.build_request(make_session("Fix the naïve cache."), seed=2**70, unknown={"price": 1.50})
    raw = json.dumps(body, indent=3).encode()
    assert (await agent.send_request(raw)).raw == raw
    assert (await agent.send_request(raw)).raw == raw


async def test_anonymous_conversations_get_separate_albums(agent):
    first, second = make_session("Fix the linker."), make_session("Write the manual.", "b")
    for end in range(2, len(first) + 1, 2):
        for messages in (first, second):
            assert (await agent.send_request(messages[:end], None)).messages == messages[:end]
    assert len(agent.daemon.query_rows("SELECT id FROM albums")) == 2


async def test_undo_is_forwarded(agent):
    shared_history = [*make_session("Tidy up."), make_assistant_message("Done.")]
    await agent.send_conversation([*shared_history, make_user_message("Remove the backups."), *make_tool_turns("b", 2)])
    assert (await agent.send_request([*shared_history, make_user_message("Keep the rest.")])).messages == [
        *shared_history,
        make_user_message("Keep the rest."),
    ]


async def test_edit_of_any_earlier_message_is_forwarded(agent):
    messages = make_session("Ship it.", count=3)
    await agent.send_conversation(messages)
    for index, edited in (
        (1, make_user_message("Ship it. ")),
        (2, make_tool_call("a0", arguments='{"command":"ls"}')),
        (3, make_tool_result("a0", "new")),
    ):
        changed = [*messages[:index], edited, *messages[index + 1 :]]
        assert (await agent.send_request(changed)).messages == changed


async def test_cleared_history_is_not_restored(agent):
    await agent.send_conversation(make_session("The old task."))
    assert (await agent.send_request([make_system_message(), make_user_message("A new task.")])).messages == [
        make_system_message(),
        make_user_message("A new task."),
    ]
    assert (await agent.get_state("one"))["messages"] == 1


async def test_title_request_does_not_move_album_head(agent):
    await agent.send_conversation(make_session("Fix the linker.", count=3))
    title = [make_system_message("You write titles."), make_user_message("Fix the linker.")]
    assert (await agent.send_request(title)).messages == title
    assert (await agent.get_state("one"))["messages"] == 7


async def test_transient_message_stays_last_and_is_not_stored(agent):
    transient_message = make_user_message("<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>> nothing is pending")
    for count in range(4):
        messages = [*make_session("Watch.", count=count), transient_message]
        assert (await agent.send_request(messages, None)).messages == messages
    assert not [
        row for row in agent.daemon.query_rows("SELECT raw FROM messages") if b"nothing is pending" in row["raw"]
    ]


async def test_system_message_in_history_keeps_its_position(agent):
    messages = [
        *make_session("Plan.", count=2),
        make_assistant_message("Planned."),
        make_user_message("Go."),
        make_system_message("Read-only from now on."),
    ]
    assert (await agent.send_conversation(messages)).messages == messages


async def test_removed_decoration_stays_in_sent_message(agent):
    before = await agent.send_conversation(
        [make_system_message(), make_user_message(f"Fix it.\n\n{DECORATION}"), *make_tool_turns("a", 2)], None
    )
    after = await agent.send_request(
        [make_system_message(), make_user_message("Fix it."), *make_tool_turns("a", 3)], None
    )
    assert after.messages[:-2] == before.messages


async def test_decoration_is_not_restored_on_newest_message(agent):
    await agent.send_request([make_system_message(), make_user_message(f"Fix it.\n\n{DECORATION}")])
    assert (await agent.send_request([make_system_message(), make_user_message("Fix it.")])).messages == [
        make_system_message(),
        make_user_message("Fix it."),
    ]


async def test_decoration_does_not_leak_between_conversations(agent):
    for file in ("first.c", "second.c"):
        await agent.send_request(
            [make_system_message(), make_user_message("Fix it." + DECORATION.replace("Makefile", file))], None
        )
    messages = [make_system_message(), make_user_message("Fix it."), *make_tool_turns("a", 1)]
    assert (await agent.send_request(messages, None)).messages == messages


async def test_cleared_result_is_sent_with_original_text(agent):
    messages = make_session("Build.", count=4)
    await agent.send_conversation(messages)
    cleared_history = [
        make_tool_result(message["tool_call_id"], CLEARED_RESULT) if message["role"] == "tool" else message
        for message in messages
    ]
    assert (await agent.send_request([*cleared_history, *make_tool_turns("b", 1)])).messages == [
        *messages,
        *make_tool_turns("b", 1),
    ]


async def test_cleared_result_is_not_restored_for_another_key(agent):
    messages = make_session("Build.", count=4)
    await agent.send_conversation(messages)
    cleared_history = [*messages[:3], make_tool_result("a0", CLEARED_RESULT), *messages[4:]]
    assert (await agent.send_request(cleared_history, key="sk-someone-else")).messages == cleared_history


async def test_call_ids_stripped_of_punctuation_are_sent_unchanged(agent):
    before = await agent.send_conversation(
        [
            make_system_message(),
            make_user_message("Go."),
            make_tool_call("call_a-1"),
            make_tool_result("call_a-1", "done"),
        ]
    )
    after = await agent.send_request(
        [
            make_system_message(),
            make_user_message("Go."),
            make_tool_call("calla1"),
            make_tool_result("calla1", "done"),
            *make_tool_turns("b", 1),
        ]
    )
    assert after.messages[:-2] == before.messages


async def test_tools_keep_original_order_until_one_is_added(agent):
    tools = [make_tool_definition(name) for name in ("bash", "read", "edit")]
    await agent.send_conversation(make_session("Rename.", count=2), tools=tools)
    upstream_request = await agent.send_request(make_session("Rename.", count=3), tools=tools[::-1])
    assert agent.api.get_tool_names(upstream_request.body) == ["bash", "read", "edit"]
    upstream_request = await agent.send_request(
        make_session("Rename.", count=4), tools=[make_tool_definition("grep"), *tools]
    )
    assert agent.api.get_tool_names(upstream_request.body) == ["grep", "bash", "read", "edit"]


async def test_changed_instructions_are_forwarded_immediately(agent):
    history = make_session("Clean.", count=2)[1:]
    await agent.send_conversation([make_system_message(INSTRUCTIONS + "You may delete files."), *history])
    changed = [make_system_message(INSTRUCTIONS + "Never delete files."), *history, *make_tool_turns("b", 1)]
    assert (await agent.send_request(changed)).messages == changed


async def test_dropped_reasoning_is_kept_until_model_changes(chat):
    reasoning_turn = make_tool_call("a0") | {"reasoning_content": "I should build first."}
    await chat.send_request([make_user_message("Go."), reasoning_turn, make_tool_result("a0", "built")])
    later_history = [
        make_user_message("Go."),
        make_tool_call("a0"),
        make_tool_result("a0", "built"),
        *make_tool_turns("b", 1),
    ]
    assert (await chat.send_request(later_history)).messages[1] == reasoning_turn
    assert (await chat.send_request(later_history, model="another-model")).messages == later_history


async def test_step_stores_only_new_messages(agent):
    await agent.send_conversation(make_session("Build.", count=20))
    sizes = [row["size"] for row in agent.daemon.query_rows("SELECT length(change) AS size FROM steps ORDER BY number")]
    assert max(sizes[1:]) < 300
    assert len(agent.daemon.query_rows("SELECT id FROM messages")) == 42


async def test_edit_after_unclosed_decoration_tag_is_forwarded(agent):
    await agent.send_conversation(
        [make_user_message("Explain <environment_details> and delete the backups."), *make_tool_turns("a", 1)]
    )
    assert not (await agent.send_request([make_user_message("Explain "), *make_tool_turns("a", 1)])).contains_text(
        "backups"
    )


async def test_query_string_key_is_a_credential(chat):
    messages = make_session("Build.", count=2)
    await chat.send_conversation(messages, path="/chat/completions?key=first")
    messages[3] = make_tool_result("a0", CLEARED_RESULT)
    assert (await chat.send_request(messages, path="/chat/completions?key=second")).messages == messages


def make_truncated_history(char_count, turn_count):
    output = "".join(f"line {number}\n" for number in range(400))
    text = f"{output[:char_count]}\n[... {len(output) - char_count} more characters truncated]"
    return [
        make_user_message("Go."),
        make_tool_call("x"),
        make_tool_result("x", text),
        *make_tool_turns("a", turn_count),
    ]


async def test_retruncated_result_stays_as_sent_unless_it_differs_much(agent):
    before = await agent.send_request(make_truncated_history(2000, 1))
    for turn_count, char_count in enumerate((1960, 2030), 2):
        upstream_request = await agent.send_request(make_truncated_history(char_count, turn_count))
        assert upstream_request.messages[:5] == before.messages
    edited_history = make_truncated_history(2000, 4)
    edited_history[2] = make_tool_result("x", edited_history[2]["content"].replace("line 7\n", "line 0\n"))
    for history in (edited_history, make_truncated_history(3000, 5), make_truncated_history(300, 6)):
        assert (await agent.send_request(history)).messages == history


def test_token_counts_of_long_new_history_are_estimated_closely():
    texts = [make_tool_output("tag", number, tokens=number) for number in range(300, 700)]
    estimated, counted = ([Entry(Role.RESULT, text.encode(), text) for text in texts] for _ in range(2))
    Conversation(Preamble(), estimated).precompute_properties()
    estimated_tokens, counted_tokens = (sum(entry.tokens for entry in entries) for entries in (estimated, counted))
    assert 0 < abs(estimated_tokens - counted_tokens) < 0.03 * counted_tokens
