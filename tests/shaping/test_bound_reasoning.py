"""Shaping does not cause rejections by providers that bind reasoning to the preceding history."""

import json

import pytest

from acsd.upstream.providers import get_model_family
from tests.support.daemon import PRICES
from tests.support.messages import (
    INSTRUCTIONS,
    SUMMARY_PREFIX,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_output,
    make_tool_result,
    make_user_message,
)

TRIGGER_CONFIG = "[waterline]\ntrim_trigger_tokens = 8000\n"
CLEAR_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


async def run_tool_loop(agent, turn_count, make_system=lambda turn: make_system_message(), history=None, **options):
    """Run `turn_count` tool turns, sending each reply back with its signature. Return the history."""
    agent.provider.signs_reasoning = True
    history = history or [make_user_message("Audit all of it.")]
    for turn in range(len(history), len(history) + turn_count):
        agent.provider.reply = make_tool_call(f"c{turn}")
        await agent.send_request([make_system(turn), *history], **options)
        reply = agent.api.parse_reply(json.loads(agent.response_body))
        history += [reply, make_tool_result(f"c{turn}", make_tool_output("a", turn, 400))]
    return history


def list_rejections(agent):
    return [upstream_request.fault for upstream_request in agent.provider.received if upstream_request.fault]


def count_reasoning_turns(upstream_request):
    return sum("reasoning_details" in message for message in upstream_request.messages)


@pytest.mark.parametrize(("setting", "trim_count"), [("", 1), ("trim_bound_reasoning = false", 0)])
async def test_bound_history_is_trimmed_when_user_speaks(agent, setting, trim_count):
    agent.daemon.configure(f"[waterline]\ntrim_floor_tokens = 4000\n{setting}")
    history = await run_tool_loop(agent, 50)
    assert (await agent.get_state())["trimCount"] == 0
    await run_tool_loop(agent, 4, history=[*history, make_assistant_message("Done."), make_user_message("Go on.")])
    assert (await agent.get_state())["trimCount"] == trim_count
    assert count_reasoning_turns(agent.provider.last) == (3 if trim_count else 53)
    assert not list_rejections(agent)


async def test_user_message_after_tool_results_allows_trim(agent):
    agent.daemon.configure(TRIGGER_CONFIG)
    await run_tool_loop(agent, 3, history=[*await run_tool_loop(agent, 25), make_user_message("Skip the tests.")])
    assert (await agent.get_state())["trimCount"] == 1 and count_reasoning_turns(agent.provider.last) == 2
    assert not list_rejections(agent)


async def test_text_after_skill_call_does_not_end_turn(agent):
    agent.daemon.configure(TRIGGER_CONFIG)
    skill = [make_tool_call("s", name="Skill"), make_tool_result("s", "Launching."), make_user_message("Review it.")]
    await run_tool_loop(agent, 1, history=[*await run_tool_loop(agent, 25), *skill])
    assert count_reasoning_turns(agent.provider.last) == 25


@pytest.mark.parametrize(("window_tokens", "is_trimmed"), [(200_000, False), (52_000, True)])
async def test_profitable_trim_within_turn_needs_client_ceiling_to_be_near(codex, window_tokens, is_trimmed):
    codex.daemon.configure("[waterline]\ntrim_floor_tokens = 4000", PRICES.replace("1000000", str(window_tokens)))
    await run_tool_loop(codex, 75, headers={"user-agent": "codex/1"})
    events = codex.daemon.query_rows("SELECT event FROM steps WHERE event IS NOT NULL")
    assert events == [{"event": "priced"}] * is_trimmed and not list_rejections(codex)


@pytest.mark.parametrize(
    "ending",
    [
        [make_user_message("Base directory for this skill: /skills/audit")],
        [make_assistant_message("Done."), make_user_message("<system-reminder>Tick.</system-reminder>\n" * 2)],
    ],
    ids=["after a result", "reminders"],
)
async def test_client_content_in_user_role_does_not_end_turn(agent, ending):
    agent.daemon.configure(TRIGGER_CONFIG)
    await run_tool_loop(agent, 1, history=[*await run_tool_loop(agent, 25), *ending])
    assert count_reasoning_turns(agent.provider.last) == 25


@pytest.mark.parametrize(
    ("model", "is_bound"),
    [("gpt-6-sol", False), ("openai/gpt-6.1", False), ("gpt-6.2-sol", True), ("gpt-6.10", True), ("gpt-7", True)],
)
def test_openai_reasoning_is_bound_from_gpt_6_2(model, is_bound):
    assert get_model_family(model).binds_reasoning is is_bound


async def test_bound_history_is_not_trimmed_within_turn(agent):
    agent.daemon.configure(TRIGGER_CONFIG)
    history = await run_tool_loop(agent, 30)
    assert agent.provider.last.messages[1:] == history[:-2]
    assert not list_rejections(agent)


async def test_trim_bound_reasoning_setting_trims_and_strips_invalid_reasoning(agent):
    agent.daemon.configure(TRIGGER_CONFIG + "trim_bound_reasoning = true")
    await run_tool_loop(agent, 30)
    assert (await agent.get_state())["trimCount"] > 0
    assert not list_rejections(agent)


async def test_window_trim_keeps_later_reasoning(agent):
    agent.daemon.configure("", PRICES.replace("1000000", "14000"))
    agent.provider.window = 14_000
    await run_tool_loop(agent, 30)
    assert agent.daemon.query_rows("SELECT DISTINCT event FROM steps WHERE event IS NOT NULL") == [{"event": "window"}]
    assert 0 < count_reasoning_turns(agent.provider.last) < 29
    assert not list_rejections(agent)


async def test_timestamp_update_does_not_invalidate_reasoning(agent):
    await run_tool_loop(agent, 6, lambda turn: make_system_message(f"Current time: 09:{turn:02}\n{INSTRUCTIONS}"))
    assert count_reasoning_turns(agent.provider.last) == 5
    assert not list_rejections(agent)


async def test_unknown_binding_model_causes_one_rejection(agent):
    agent.daemon.configure(TRIGGER_CONFIG)
    await run_tool_loop(agent, 45, model="gpt-5.4")
    assert len(list_rejections(agent)) == 1


async def test_reset_after_trim_recovers_after_one_rejection(agent):
    agent.daemon.configure(TRIGGER_CONFIG + "trim_bound_reasoning = true")
    history = await run_tool_loop(agent, 25)
    agent.daemon.configure("")
    await agent.http_client.post(f"{agent.daemon.url}/reset")
    await run_tool_loop(agent, 4, history=history)
    assert len(list_rejections(agent)) == 1
    assert count_reasoning_turns(agent.provider.last) == 3


async def test_late_result_strips_invalidated_reasoning(agent):
    history = await run_tool_loop(
        agent, 3, history=[make_user_message("Go."), make_tool_call("slow"), make_user_message("Meanwhile, build.")]
    )
    await run_tool_loop(
        agent, 2, history=[*history, make_assistant_message("Waiting."), make_tool_result("slow", "finished at last")]
    )
    assert agent.provider.last.contains_text("finished at last")
    assert not list_rejections(agent)


async def test_compaction_of_bound_history_restores_no_turns(agent):
    await run_tool_loop(agent, 4)
    compacted = [make_system_message(), make_user_message(f"{SUMMARY_PREFIX}\nHalf of it is audited.")]
    upstream_request = await agent.send_request(compacted)
    assert len(upstream_request.messages) == 2 and upstream_request.contains_text("Half of it is audited.")


async def test_unbound_reasoning_survives_archiving(chat):
    chat.daemon.configure("[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 30000\nrecent_full_tokens = 0")
    signature = {"extra_content": {"google": {"thought_signature": "sig"}}}
    history = [make_user_message("Write.")]
    for n in range(16):
        turn = make_tool_call(f"c{n}", name="write", arguments=f'{{"content": "{f"line {n} of the file. " * 400}"}}')
        turn["tool_calls"][0] |= signature
        history += [turn | {"reasoning_content": f"Step {n}."}, make_tool_result(f"c{n}", "Written.")]
    upstream_request = await chat.send_request(history, model="gemini-3-pro")
    turns = [message for message in upstream_request.messages if message["role"] == "assistant"]
    assert upstream_request.contains_text("acsd recall")
    assert all(turn.get("reasoning_content") and turn["tool_calls"][0].get("extra_content") for turn in turns[-12:])


async def test_clear_thinking_edit_does_not_disable_trimming(claude):
    claude.daemon.configure(TRIGGER_CONFIG)
    upstream_request = await claude.send_request(
        make_session("Audit.", count=60), context_management={"edits": [CLEAR_THINKING]}
    )
    assert upstream_request.contains_text("acsd recall")
    assert upstream_request.body["context_management"] == {"edits": [CLEAR_THINKING]}
