"""Regression tests for bugs reported against other agents and proxies. Each docstring links to the report."""

import json

from aiohttp import web

from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    INSTRUCTIONS,
    SUMMARY_PREFIX,
    get_message_text,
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

CLAUDE = "claude-sonnet-4-6"


def extends_request(later, earlier):
    """Return whether the messages of `earlier` are a prefix of those of `later`."""
    return later.messages[: len(earlier.messages)] == earlier.messages


async def test_changing_billing_line_keeps_prefix(claude):
    """github.com/anthropics/claude-code/issues/68900"""
    upstream_requests = [
        await claude.send_request(
            [make_system_message(f"x-anthropic-billing-header: cch={n};"), *make_session("Go.", count=n)]
        )
        for n in (0, 1)
    ]
    assert extends_request(upstream_requests[1], upstream_requests[0])


async def test_message_id_in_system_text_keeps_prefix(agent):
    """github.com/openclaw/openclaw/issues/20894"""
    history = make_session("Chat.", count=3)[1:]
    upstream_requests = [
        await agent.send_request(
            [make_system_message(f'{{"message_id": "m{n}"}}\n{INSTRUCTIONS}'), *history[: 2 * n + 1]]
        )
        for n in (1, 2, 3)
    ]
    assert extends_request(upstream_requests[2], upstream_requests[1]) and upstream_requests[2].contains_text(
        "message_id: m3"
    )


async def test_block_removed_from_user_message_keeps_prefix(agent):
    """github.com/Kilo-Org/kilocode/issues/12942"""
    parts = [{"type": "text", "text": text} for text in ("Fix it.", "<environment_details>09:00</environment_details>")]
    before = await agent.send_request([make_user_message(parts)])
    assert extends_request(
        await agent.send_request(
            [make_user_message("Fix it."), make_assistant_message("Fixed."), make_user_message("Thanks.")]
        ),
        before,
    )


async def test_chat_metadata_removed_from_user_message_keeps_prefix(agent):
    """github.com/openclaw/openclaw/issues/100271"""
    before = await agent.send_request(
        [make_user_message('Sender (untrusted metadata):\n```json\n{"chat": 7}\n```\n\nWater the plants.')]
    )
    assert extends_request(
        await agent.send_request(
            [make_user_message("Water the plants."), make_assistant_message("Done."), make_user_message("Thanks.")]
        ),
        before,
    )
    assert not (
        await agent.send_request(
            [make_user_message("Feed the cat."), make_assistant_message("Done."), make_user_message("Thanks.")]
        )
    ).contains_text("plants")


async def test_result_cleared_by_client_keeps_prefix(agent):
    """github.com/anomalyco/opencode/issues/32515"""
    before = await agent.send_request(history := make_session("Build.", count=3))
    history[3] = make_tool_result("a0", "[Old tool result content cleared]")
    assert extends_request(await agent.send_request([*history, *make_tool_turns("b", 1)]), before)


async def test_unchanged_body_is_not_reserialized(agent):
    """github.com/headroomlabs-ai/headroom/issues/1042"""
    raw = json.dumps(agent.api.build_request(make_session("Café.", count=2)), indent=1).encode()
    assert (await agent.send_request(raw)).raw == raw
    assert agent.daemon.query_rows("SELECT saved_usd FROM calls") == [{"saved_usd": 0}]


async def test_prefix_changes_only_with_recorded_trim(agent):
    """github.com/headroomlabs-ai/headroom/issues/3379"""
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    await agent.send_conversation(make_session("Build.", count=50))
    upstream_requests = agent.provider.received
    change_count = sum(
        not extends_request(upstream_requests[n + 1], upstream_requests[n]) for n in range(len(upstream_requests) - 1)
    )
    assert change_count == (await agent.get_state())["trimCount"] > 0


async def test_marker_ttl_survives_repair(claude):
    """github.com/headroomlabs-ai/headroom/pull/2651"""
    marker = {"type": "ephemeral", "ttl": "1h"}
    body = claude.api.build_request(
        [
            make_user_message("Go."),
            make_tool_call("x"),
            make_tool_result("x", "1"),
            make_tool_call("x"),
            make_tool_result("x", "2"),
        ]
    )
    body["messages"][-1]["content"][0]["cache_control"] = marker
    assert (await claude.send_request(body)).markers == [(4, marker)]


async def test_tool_markers_count_toward_limit_of_four(claude):
    """github.com/BerriAI/litellm/issues/38679"""
    body = claude.api.build_request(
        make_session("Build.", count=40, tokens=800), tools=list(map(make_tool_definition, "abcd")), model=CLAUDE
    )
    body["tools"] = [tool | {"cache_control": {"type": "ephemeral"}} for tool in body["tools"]]
    assert len((await claude.send_request(body)).markers) == 4


async def test_system_message_in_history_survives_trim(agent):
    """github.com/lidge-jun/opencodex/issues/4148"""
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    upstream_request = await agent.send_request(
        [*make_session("Build.", count=5), make_system_message("A reminder."), *make_tool_turns("b", 60)]
    )
    assert (
        upstream_request.messages[:2] == make_session("Build.", count=0)
        and make_system_message("A reminder.") in upstream_request.messages[2:]
    )


async def test_history_is_cached_for_client_without_markers(claude):
    """github.com/cline/cline/issues/5067"""
    upstream_request = await claude.send_conversation(make_session("Build.", count=10), model=CLAUDE)
    assert upstream_request.cached == claude.provider.received[-2].tokens


async def test_conversations_with_same_system_text_stay_separate(agent):
    """github.com/headroomlabs-ai/headroom/issues/1808"""
    for count in range(3):
        for tag in "ab":
            messages = make_session("Hello.", tag, count)
            assert (await agent.send_request(messages, None)).messages == messages


async def test_long_running_sub_agent_keeps_prefix(agent):
    """github.com/rynfar/meridian/pull/669"""
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    options = {"headers": {"x-acs-task-id": "long"}}
    before = await agent.send_request(make_session("Search.", count=60), **options)
    assert before.contains_text("acsd recall") and extends_request(
        await agent.send_request(make_session("Search.", count=61), **options), before
    )


async def test_result_of_summarized_call_is_kept(agent):
    """github.com/earendil-works/pi/issues/6832"""
    messages = [
        make_user_message(f"{SUMMARY_PREFIX}\nBuilding."),
        make_tool_result("gone", "exit 2"),
        make_user_message("Go on."),
    ]
    before = await agent.send_request(messages)
    assert before.contains_text("exit 2") and extends_request(
        await agent.send_request([*messages, *make_tool_turns("a", 1)]), before
    )


async def test_real_result_after_summary_replaces_client_placeholder(agent):
    """github.com/earendil-works/pi/issues/8667"""
    upstream_request = await agent.send_request(
        [
            make_user_message("Go."),
            make_tool_call("x"),
            make_tool_result("x", "No result provided"),
            make_user_message("So far."),
            make_tool_result("x", "real"),
        ]
    )
    assert upstream_request.messages == [
        make_user_message("Go."),
        make_tool_call("x"),
        make_tool_result("x", "real"),
        make_user_message("So far."),
    ]


async def test_call_without_result_after_compaction_gets_recorded_result(agent):
    """github.com/anomalyco/opencode/issues/17065"""
    history = make_session("Build.", count=3)
    await agent.send_conversation(history)
    upstream_request = await agent.send_request(
        [
            make_system_message(),
            make_user_message(f"{SUMMARY_PREFIX}\nBuilding."),
            history[-2],
            make_user_message("Go on."),
        ]
    )
    assert upstream_request.messages[: len(history)] == history


async def test_call_id_reused_in_every_turn_keeps_all_results(agent):
    """github.com/NousResearch/hermes-agent/issues/70724"""
    upstream_request = await agent.send_conversation(
        [
            make_user_message("Go."),
            *(
                message
                for n in range(5)
                for message in (make_tool_call("call_0"), make_tool_result("call_0", f"run {n}"))
            ),
        ]
    )
    assert all(upstream_request.contains_text(f"run {n}") for n in range(5))


async def test_reasoning_stays_on_every_turn_after_trim(chat):
    """github.com/anomalyco/opencode/issues/24722"""
    chat.daemon.configure(LOW_TRIGGER_CONFIG)
    history = [
        message | {"reasoning_content": "Next."} if message["role"] == "assistant" else message
        for message in make_session("Go.", count=60)
    ]
    upstream_request = await chat.send_request(history, model="deepseek-v4-pro")
    assert upstream_request.contains_text("acsd recall") and all(
        message["reasoning_content"] for message in upstream_request.messages if message["role"] == "assistant"
    )


async def test_stripping_only_reasoning_block_keeps_turn(claude):
    """github.com/router-for-me/CLIProxyAPI/pull/5422"""
    claude.provider.signs_reasoning = True
    reasoning_turn = make_assistant_message(None) | {
        "reasoning_details": [{"text": "Hm.", "signature": "of another history"}]
    }
    upstream_request = await claude.send_request(
        [make_user_message("Go."), make_system_message("Be brief."), reasoning_turn, make_user_message("Well?")]
    )
    assert [turn["role"] for turn in upstream_request.body["messages"]] == ["user", "system", "assistant", "user"]


async def test_compaction_trigger_and_item_are_relayed(codex):
    """github.com/router-for-me/CLIProxyAPI/issues/4848"""
    response_body = {"output": [{"type": "compaction", "encrypted_content": "opaque"}]}

    async def send_compaction(_):
        return web.json_response(response_body)

    codex.provider.override = send_compaction
    body = codex.api.build_request(make_session("Build.", count=2))
    body["input"].append({"type": "compaction_trigger"})
    assert (await codex.send_request(body)).body == body and json.loads(codex.response_body) == response_body


async def test_client_that_never_compacts_fits_window_and_gets_usage(agent):
    """github.com/router-for-me/CLIProxyAPI/issues/363"""
    agent.provider.window = 9_000
    upstream_request = await agent.send_conversation(make_session("Build.", count=60))
    assert json.loads(agent.response_body)[agent.api.usage_field] == agent.api.build_usage(upstream_request)


async def test_failed_summary_call_keeps_earlier_turns(agent):
    """github.com/NousResearch/hermes-agent/issues/29559

    Earlier turns are restored if the client marks a compaction. A shorter history without a marker is sent as is.
    """
    history = make_session("Build.", count=12)
    await agent.send_conversation(history)
    compaction_marker = make_user_message("[CONTEXT COMPACTION — REFERENCE ONLY] No summary could be made.")
    assert (
        await agent.send_request([*history[:4], compaction_marker, *history[-4:], *make_tool_turns("b", 1)])
    ).messages[: len(history)] == history


async def test_task_survives_compaction_and_trims(agent):
    """github.com/NousResearch/hermes-agent/issues/100818"""
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    await agent.send_request(history := make_session("Mail the weekly report.", count=30))
    compacted = [
        make_system_message(),
        make_user_message(f"{SUMMARY_PREFIX}\nCollecting."),
        *history[-2:],
        *make_tool_turns("b", 1),
    ]
    await agent.send_request(compacted)
    assert (await agent.send_request([*compacted, *make_tool_turns("c", 80)])).messages[1] == make_user_message(
        "Mail the weekly report."
    )


async def test_recent_output_is_untrimmed_and_stub_reports_intact_original(agent):
    """github.com/headroomlabs-ai/headroom/issues/3098"""
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session("Build.", count=60)
    upstream_request = await agent.send_request(history)
    assert (
        upstream_request.messages[-20:] == history[-20:]
        and upstream_request.contains_text("intact")
        and upstream_request.contains_text("acsd recall")
    )


async def test_recalled_original_survives_restart_and_is_not_trimmed(chat):
    """github.com/headroomlabs-ai/headroom/issues/1809"""
    chat.daemon.configure("[waterline]\ntrim_floor_tokens = 4000")
    history = make_session("Build.", count=40, tokens=1000)
    stub = next(
        message
        for message in (await chat.send_request(history)).messages[::-1]
        if "acsd recall" in get_message_text(message)
    )
    await chat.daemon.restart()
    recall_id = get_message_text(stub).partition("acsd recall ")[2][:10]
    recalled = (await chat.daemon.run_cli("recall", recall_id)).stdout.decode()
    assert recalled in [make_tool_output("a", number, 1000) for number in range(30)]
    recall_call = make_tool_call("r", arguments=json.dumps({"command": f"acsd recall {recall_id}"}))
    assert (
        await chat.send_request([*history, recall_call, make_tool_result("r", recalled), *make_tool_turns("b", 12)])
    ).contains_text(recalled)
