from functools import partial

import pytest
from aiohttp import web

from tests.support.agent import Agent
from tests.support.apis import MESSAGES
from tests.support.daemon import PRICES
from tests.support.messages import (
    INSTRUCTIONS,
    MODEL,
    SUMMARY_PREFIX,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_definition,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)

HISTORY = make_session("Port the build.", count=8, tokens=900)
NEXT_TURN = make_tool_turns("b", 1, 900)
EXTRA_USD_PER_TOKEN = (1.25 - 0.1) / 1e6
FIXED_TRIM_CONFIG = '[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 30000\n'


@pytest.fixture
def agent(agent):
    """The agent, with `cache_control` added for the Messages API, which does not cache by default."""
    if agent.api is MESSAGES:
        agent.send_request = partial(agent.send_request, cache_control={"type": "ephemeral"})
    return agent


@pytest.fixture
def fetch_misses(get_admin_json):
    async def request_misses(**query):
        return (await get_admin_json("explain", **query))["misses"]

    return request_misses


def list_causes(misses):
    return [miss["cause"] for miss in misses]


def set_reply_usage(provider, **usage):
    reply = {
        "choices": [{"message": make_assistant_message("ok"), "finish_reason": "stop"}],
        "usage": {"completion_tokens": 1, **usage},
    }

    async def handle_request(_):
        return web.json_response(reply)

    provider.override = handle_request


async def test_append_only_conversation_has_no_misses(agent, get_admin_json):
    await agent.send_conversation(make_session("Port the build.", count=5, tokens=4000))
    report = await get_admin_json("explain")
    assert (report["session"], report["calls"], report["misses"], report["causes"]) == ("one", 6, [], [])


async def test_system_text_change_reports_diff_and_cost(agent, get_admin_json):
    first = await agent.send_request(
        [make_system_message(f"Customer: acme-17, tier gold.\n{INSTRUCTIONS}"), *HISTORY[1:]]
    )
    second = await agent.send_request(
        [make_system_message(f"Customer: acme-23, tier gold.\n{INSTRUCTIONS}"), *HISTORY[1:], *NEXT_TURN]
    )
    report = await get_admin_json("explain")
    [miss] = report["misses"]
    assert miss["cause"] == "system"
    assert miss["change"] == {"before": "Customer: acme-", "removed": "17", "added": "23", "after": ", tier gold."}
    assert miss["lostTokens"] == pytest.approx(first.tokens - second.cached, rel=0.02)
    assert miss["costUsd"] == pytest.approx(miss["lostTokens"] * EXTRA_USD_PER_TOKEN) == report["missCostUsd"]
    assert "newest message" in report["causes"][0]["advice"]


async def test_frozen_timestamp_causes_no_miss(agent, fetch_misses):
    for minute in range(3):
        system_message = make_system_message(f"Current time: 2027-01-02T09:0{minute}:00Z\n{INSTRUCTIONS}")
        await agent.send_request([system_message, *HISTORY[1:], *make_tool_turns("b", minute)])
    assert await fetch_misses() == []


async def test_timestamp_change_is_reported_in_observe_mode(chat, daemon, fetch_misses):
    daemon.configure('mode = "observe"')
    for minute in range(2):
        system_message = make_system_message(f"Current time: 2027-01-02T09:0{minute}:00Z\n{INSTRUCTIONS}")
        await chat.send_request([system_message, *HISTORY[1:], *make_tool_turns("b", minute)])
    [miss] = await fetch_misses()
    assert miss["cause"] == "system"
    assert 'mode = "active"' in miss["detail"]


async def test_tool_change_lists_tool_names(agent, fetch_misses):
    edited = make_tool_definition("read")
    edited["function"]["parameters"] = {"type": "object", "description": "by path"}
    await agent.send_request(
        HISTORY, tools=[make_tool_definition("bash"), make_tool_definition("read"), make_tool_definition("fetch")]
    )
    await agent.send_request(
        HISTORY + NEXT_TURN, tools=[make_tool_definition("bash"), edited, make_tool_definition("browse")]
    )
    [miss] = await fetch_misses()
    assert (miss["cause"], miss["detail"]) == ("tools", "The tools changed: added browse; removed fetch; edited read.")
    assert "by path" in miss["change"]["added"]


async def test_edited_message_reports_position_and_diff(agent, fetch_misses):
    await agent.send_conversation(HISTORY)
    rewritten = make_tool_result("a1", HISTORY[5]["content"].replace("part 3 with no", "part 3 with one", 1))
    await agent.send_request([*HISTORY[:5], rewritten, *HISTORY[6:], *NEXT_TURN])
    [miss] = await fetch_misses()
    assert (miss["cause"], miss["detail"]) == ("history", "Message 5 of 17 changed after it was sent.")
    assert (miss["change"]["removed"], miss["change"]["added"]) == ("no", "one")


async def test_undo_followed_by_new_messages_is_not_a_miss(agent, fetch_misses):
    await agent.send_conversation(HISTORY)
    await agent.send_request([*HISTORY[:10], *make_tool_turns("c", 1, 5000)])
    assert await fetch_misses() == []


async def test_model_switch_is_reported_at_new_model_price(agent, daemon, fetch_misses):
    daemon.configure(PRICES.replace(MODEL, "other-model").replace("1.25", "2.1"))
    await agent.send_request(HISTORY)
    await agent.send_request(HISTORY + NEXT_TURN, model="other-model")
    [miss] = await fetch_misses()
    assert (miss["cause"], miss["detail"]) == ("model", f"The model changed from {MODEL} to other-model.")
    assert miss["costUsd"] == pytest.approx(miss["lostTokens"] * 2 / 1e6)


@pytest.mark.parametrize(("pause", "cause"), [(1500, "idle"), (0, "provider")])
async def test_evicted_cache_is_attributed_to_idle_only_after_pause(
    agent, provider, fetch_misses, backdate_calls, pause, cause
):
    await agent.send_request(HISTORY)
    backdate_calls(pause)
    provider._cache.clear()
    await agent.send_request(HISTORY + NEXT_TURN)
    [miss] = await fetch_misses()
    assert miss["cause"] == cause
    assert ("25 minutes" in miss["detail"]) == bool(pause)


async def test_history_change_is_reported_if_cache_survived_pause(chat, fetch_misses, backdate_calls):
    await chat.send_request(HISTORY)
    backdate_calls(1500)
    await chat.send_request([*HISTORY[:9], make_tool_result("a3", "[pruned]"), *HISTORY[10:], *NEXT_TURN])
    assert list_causes(await fetch_misses()) == ["history"]


async def test_each_trim_is_reported_as_a_miss(agent, daemon, fetch_misses):
    daemon.configure(FIXED_TRIM_CONFIG)
    await agent.send_conversation(make_session("Port the build.", count=45, tokens=900))
    trim_count = (await agent.get_state())["trimCount"]
    assert trim_count
    assert list_causes(await fetch_misses()) == ["trim"] * trim_count


async def test_rewind_past_trim_is_not_reported_as_edit(chat, daemon, provider, fetch_misses):
    daemon.configure(FIXED_TRIM_CONFIG)
    messages = make_session("Port the build.", count=34, tokens=900)
    await chat.send_conversation(messages)
    provider._cache.clear()
    await chat.send_request([*messages[:40], make_user_message("Try another way.")])
    last_miss = (await fetch_misses())[-1]
    assert (last_miss["cause"], last_miss["change"]) == ("history", None)
    assert "went back to before a trim" in last_miss["detail"]


async def test_simulated_trim_in_observe_mode_is_not_a_miss(chat, daemon, fetch_misses):
    daemon.configure(f'mode = "observe"\n{FIXED_TRIM_CONFIG}')
    await chat.send_conversation(make_session("Port the build.", count=40, tokens=900))
    assert (await chat.get_state())["trimCount"]
    assert await fetch_misses() == []


async def test_client_compaction_is_reported(chat, daemon, fetch_misses):
    daemon.configure("[sessions]\nkeep_after_compaction = false")
    await chat.send_request(HISTORY)
    await chat.send_request(
        [make_system_message(), make_user_message(f"{SUMMARY_PREFIX}\nHalf is ported."), *HISTORY[8:], *NEXT_TURN]
    )
    assert list_causes(await fetch_misses()) == ["compaction"]


async def test_constant_cache_reads_are_reported_as_flat(daemon, provider, http_client, get_admin_json):
    """The client sets a cache marker only on the system text, so the history is never written to the cache."""
    marked_message = make_system_message(
        [{"type": "text", "text": INSTRUCTIONS, "cache_control": {"type": "ephemeral"}}]
    )
    await Agent(MESSAGES, daemon, provider, http_client).send_conversation([marked_message, *HISTORY[1:]])
    [cause] = (report := await get_admin_json("explain"))["causes"]
    assert cause["cause"] == "flat"
    assert "on the last message" in cause["advice"]
    assert f"stayed at {provider.last.cached:,} tokens" in report["misses"][-1]["detail"]
    # Nothing was written, so the extra cost is the input price minus the cache read price.
    assert cause["costUsd"] == pytest.approx(cause["lostTokens"] * 0.9 / 1e6)


async def test_misses_separated_by_hits_are_not_flat(chat, provider, fetch_misses):
    for count in range(7):
        if count % 2:
            provider._cache.clear()
        await chat.send_request(HISTORY + make_tool_turns("b", count))
    assert list_causes(await fetch_misses()) == ["provider"] * 3


async def test_provider_context_editing_is_reported_as_cleared(chat, provider, fetch_misses):
    await chat.send_request(HISTORY)
    set_reply_usage(provider, prompt_tokens=5000, prompt_tokens_details={"cached_tokens": 1000})
    await chat.send_request(HISTORY + NEXT_TURN)
    assert list_causes(await fetch_misses()) == ["cleared"]


async def test_interleaved_title_call_is_ignored(chat, provider, fetch_misses):
    await chat.send_request(HISTORY)
    await chat.send_request(
        [make_system_message("Write a title."), make_user_message("Port the build.")], model="small-model"
    )
    provider._cache.clear()
    await chat.send_request(HISTORY + NEXT_TURN)
    assert list_causes(await fetch_misses()) == ["provider"]


async def test_calls_without_cache_usage_are_counted_as_unreported(chat, provider, get_admin_json):
    set_reply_usage(provider, prompt_tokens=9000)
    await chat.send_request(HISTORY)
    await chat.send_request(HISTORY + NEXT_TURN)
    report = await get_admin_json("explain")
    assert (report["misses"], report["unreportedCalls"]) == ([], 2)
    totals = (await get_admin_json("overview"))["totals"]
    assert (totals["inputTokens"], totals["reportedTokens"]) == (18000, 0)


async def test_unknown_price_is_reported_as_null(chat, get_admin_json):
    await chat.send_request(HISTORY, model="gpt-9-unlisted")
    await chat.send_request(HISTORY + NEXT_TURN, model="gpt-9-unlisted", tools=[make_tool_definition("bash")])
    report = await get_admin_json("explain")
    assert report["costUsd"] is report["missCostUsd"] is report["misses"][0]["costUsd"] is None


async def test_session_report_includes_sub_agents_and_excludes_other_sessions(chat, fetch_misses):
    for tools in ([], [make_tool_definition("bash")]):
        await chat.send_request(make_session("Survey.", "s", 8, 900), headers={"x-acs-task-id": "survey"}, tools=tools)
    await chat.send_request(HISTORY)
    await chat.send_request(make_session("Other work.", "o"), "two")
    assert await fetch_misses() == []
    assert [miss["lane"] for miss in await fetch_misses(session="one")] == ["sub"]


async def test_explain_supports_in_memory_albums(chat, daemon, fetch_misses):
    daemon.configure("[state]\nenabled = false")
    await daemon.restart()
    await chat.send_request(HISTORY)
    await chat.send_request(HISTORY + NEXT_TURN, tools=[make_tool_definition("bash")])
    assert list_causes(await fetch_misses()) == ["tools"]


@pytest.mark.parametrize(("query", "status"), [({"session": "nobody"}, 404), ({"calls": "many"}, 400)])
async def test_explain_route_rejects_invalid_query(get_admin_json, query, status):
    assert next(iter(query)) in (await get_admin_json("explain", status, **query))["error"]["message"]


async def test_explain_command_works_offline_and_escapes_control_characters(chat, daemon):
    for text in ("plain", "\x1b[2J[bold]wiped"):
        await chat.send_request([make_system_message(f"Mode: {text}\n{INSTRUCTIONS}"), *HISTORY[1:]])
    online_result = await daemon.run_cli("explain")
    await daemon.stop()
    offline_result, missing_result = (
        await daemon.run_cli("explain"),
        await daemon.run_cli("explain", "--session", "nobody"),
    )
    await daemon.start()
    assert online_result == offline_result
    assert "- Mode: plain\n" in online_result.text.replace(" " * 2, "").replace(" \n", "\n")
    assert "+ Mode: \\x1b[2J[bold]wiped" in online_result.text
    assert "Move what changes" in online_result.text.partition("What you could change")[2].replace("\n  ", "")
    assert (missing_result.code, missing_result.stderr) == (1, "Error: There is no session 'nobody'.\n")


async def test_explain_command_without_calls_creates_no_files(daemon_process):
    assert (await daemon_process.run_cli("explain")).text == "No call has passed through acsd yet.\n"
    assert not daemon_process.state_directory.path.exists()


async def test_sign_in_reports_what_each_setting_would_have_saved(claude, daemon, get_admin_json):
    daemon.configure("[waterline]\ntrim_floor_tokens = 4000\n")
    options = {"headers": {"authorization": "Bearer sk-ant-oat01-test"}, "cache_control": {"type": "ephemeral"}}
    await claude.send_conversation(
        make_session("Port the build.", count=60, tokens=500), key="sk-ant-oat01-test", **options
    )
    report = await get_admin_json("explain")
    early_compaction, shaping = report["alternatives"]
    assert early_compaction == {"setting": "CLAUDE_CODE_AUTO_COMPACT_WINDOW=250000", "savedUsd": 0}
    assert shaping["savedUsd"] > 0 and not any(report["savedByLever"].values())
    assert "shape_claude_subscriptions = true would have saved" in (await daemon.run_cli("explain")).text
