"""Behavior specific to the Anthropic Messages API."""

import json

import pytest

from acsd.spending.prices import Usage
from acsd.wire import DIALECTS
from acsd.wire.content import drop_keys
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    SUMMARY_PREFIX,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)


async def test_tool_results_and_adjacent_text_stay_in_one_message(claude):
    claude.daemon.configure(LOW_TRIGGER_CONFIG)
    history = [
        *make_session("Build.", count=60),
        make_tool_call("x", "y"),
        make_tool_result("x", "1"),
        make_tool_result("y", "2"),
        make_user_message("A reminder."),
    ]
    upstream_request = await claude.send_request(history)
    assert upstream_request.contains_text("acsd recall")
    assert upstream_request.body["messages"][-2:] == claude.api.build_request(history)["messages"][-2:]


async def test_text_before_tool_result_is_moved_after_it(claude):
    body = claude.api.build_request(
        [make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "built"), make_user_message("Hurry.")]
    )
    body["messages"][-1]["content"].reverse()
    assert [block["type"] for block in (await claude.send_request(body)).body["messages"][-1]["content"]] == [
        "tool_result",
        "text",
    ]


async def test_string_content_matches_single_text_block(claude):
    first = claude.api.build_request([make_user_message([{"type": "text", "text": "Go."}])]) | {"system": "Work."}
    await claude.send_request(first)
    second = claude.api.build_request(
        [make_system_message("Work."), make_user_message("Go."), *make_tool_turns("a", 1)]
    )
    second["system"][0]["cache_control"] = {"type": "ephemeral"}
    upstream_request = await claude.send_request(second)
    assert (upstream_request.body["messages"][0], upstream_request.body["system"]) == (
        first["messages"][0],
        second["system"],
    )


async def test_system_message_in_history_follows_user_turn_after_compaction(claude):
    history = [*make_session("Port it.", count=3), make_system_message("The date has changed.")]
    await claude.send_conversation(history)
    upstream_request = await claude.send_request(
        [make_system_message(), make_user_message(f"{SUMMARY_PREFIX}\nHalf done."), make_system_message("Environment.")]
    )
    assert [turn["role"] for turn in upstream_request.body["messages"][-3:]] == ["user", "system", "system"]
    assert upstream_request.contains_text("The date has changed.")


async def test_count_tokens_shapes_prompt_without_storing_state(claude):
    claude.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session("Build.", count=60)
    count_request = await claude.send_request(history, path="/messages/count_tokens?beta=true")
    assert json.loads(claude.response_body) == {"input_tokens": count_request.tokens}
    assert not claude.daemon.query_rows("SELECT 1 FROM albums UNION SELECT 1 FROM steps UNION SELECT 1 FROM calls")
    assert (await claude.send_request(history)).messages == count_request.messages != history


@pytest.mark.parametrize(
    "fields",
    [
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        {"thread": {"id": "t"}},
    ],
    ids=str,
)
async def test_provider_managed_history_is_metered_but_not_shaped(claude, fields):
    claude.daemon.configure(LOW_TRIGGER_CONFIG)
    raw = json.dumps(claude.api.build_request(make_session("Build.", count=60), **fields)).encode()
    assert (await claude.send_request(raw)).raw == raw
    assert claude.daemon.query_rows("SELECT album, input_tokens FROM calls") == [
        {"album": None, "input_tokens": claude.provider.last.tokens}
    ]


async def test_compaction_block_is_never_archived(claude):
    claude.daemon.configure(LOW_TRIGGER_CONFIG)
    block = {"type": "compaction", "content": "What happened. " * 50}
    upstream_request = await claude.send_request(
        [make_system_message(), make_assistant_message([block]), make_user_message("Go."), *make_tool_turns("a", 60)]
    )
    assert upstream_request.contains_text("acsd recall")
    assert upstream_request.body["messages"][0]["content"] == [block]


def test_tool_reference_is_not_replaced_by_stub():
    dialect = DIALECTS["messages"]
    block = {"type": "tool_result", "tool_use_id": "x", "content": [{"type": "tool_reference", "tool_name": "t"}]}
    entry = dialect.read_entry(json.dumps(make_user_message([block])).encode())
    assert dialect.replace_text(entry, "stub") is entry


def test_usage_includes_cached_tokens_and_all_iterations():
    iteration = {
        "input_tokens": 1,
        "cache_read_input_tokens": 20,
        "cache_creation_input_tokens": 300,
        "output_tokens": 4,
    }
    usage = iteration | {"cache_creation": {"ephemeral_1h_input_tokens": 200}}
    assert DIALECTS["messages"].read_usage({"usage": usage}) == Usage(321, 4, 20, 300, 200)
    total = DIALECTS["messages"].read_usage({"usage": usage | {"iterations": [iteration, iteration]}})
    assert total == Usage(642, 8, 40, 600, 200, extra_passes=(Usage(321, 4, 20, 300),)) and total.prompt_tokens == 321


async def test_block_resent_as_string_records_no_savings(claude):
    history = [make_user_message("Go.")]
    for n in range(4):
        marked_blocks = [{"type": "text", "text": f"{n} turns used.", "cache_control": {"type": "ephemeral"}}]
        await claude.send_request([make_system_message(), *history, make_system_message(marked_blocks)])
        history += [make_system_message(f"{n} turns used."), *make_tool_turns(f"s{n}x", 1)]
    assert claude.daemon.query_rows("SELECT DISTINCT saved_usd FROM calls") == [{"saved_usd": 0}]


async def test_unknown_block_types_pass_through_a_trim_and_a_restart(claude, daemon):
    daemon.configure(LOW_TRIGGER_CONFIG)
    unknown_block = {"type": "future_block", "value": [1]}
    body = claude.api.build_request(make_session("Build.", count=30, tokens=400))
    body["system"].append(unknown_block)
    body["messages"][-1]["content"].append(unknown_block)
    for _ in range(2):
        received = await claude.send_request(body)
        sent_blocks = [received.body["system"][-1], received.body["messages"][-1]["content"][-1]]
        assert [drop_keys(block, "cache_control") for block in sent_blocks] == [unknown_block] * 2
        assert received.contains_text("acsd recall")
        await daemon.restart()
