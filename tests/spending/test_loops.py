from itertools import count

import pytest

from acsd.spending.loops import count_repeats
from tests.support.calls import try_request
from tests.support.messages import (
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)

STOP_CONFIG = "[loop_breaker]\nstop_after = 3\n"
INITIAL_MESSAGES = [make_system_message(), make_user_message("Make the build pass.")]


def make_rounds(*outputs, arguments='{"command":"make"}'):
    pairs = (
        (make_tool_call(f"c{n}", arguments=arguments), make_tool_result(f"c{n}", text))
        for n, text in enumerate(outputs)
    )
    return [message for pair in pairs for message in pair]


@pytest.mark.parametrize(
    ("newest_first", "expected"),
    [("", 0), ("a", 1), ("aaab", 3), ("baaa", 1), ("abababc", 3), ("aabaabaab", 3), ("abcde" * 3, 1), ("a" * 50, 9)],
)
def test_count_repeats_starts_from_newest_round(newest_first, expected):
    assert count_repeats(newest_first, limit=9) == expected


def test_count_repeats_stops_early_without_loop():
    infinite_rounds = count()
    assert count_repeats(infinite_rounds, limit=1000) == 1 and next(infinite_rounds) == 5


async def test_loop_breaker_only_warns_by_default(agent, caplog):
    outcomes = [await try_request(agent, INITIAL_MESSAGES + make_rounds(*["Error 2"] * n)) for n in (4, 5, 6, 40)]
    assert [outcome.status for outcome in outcomes] == [200] * 4
    assert ["x-acs-warning" in outcome.headers for outcome in outcomes] == [False, True, True, True]
    assert caplog.text.count("'bash' 5 times in a row") == 1


async def test_warn_after_sets_warning_threshold(chat, daemon):
    daemon.configure("[loop_breaker]\nwarn_after = 2\n")
    assert "x-acs-warning" in (await try_request(chat, INITIAL_MESSAGES + make_rounds("Error 2", "Error 2"))).headers


async def test_loop_breaker_blocks_until_next_user_message(agent, daemon, provider):
    daemon.configure(STOP_CONFIG)
    await agent.send_request(INITIAL_MESSAGES + make_rounds("Error 2", "Error 2"))
    looping_history = INITIAL_MESSAGES + make_rounds("Error 2", "Error 2", "Error 2")
    error = await try_request(agent, looping_history)
    assert error.is_rejected and "'bash' 3 times" in error.message and len(provider.received) == 1
    await agent.send_request([*looping_history, make_user_message("Read the Makefile first.")])


async def test_loop_breaker_ignores_timings_in_results(agent, daemon):
    daemon.configure(STOP_CONFIG)
    outputs = [f"Chunk ID: {n}f3a\nWall time: 0.0{n} seconds\nOutput:\n1 failed in 2.{n}s" for n in range(3)]
    assert (await try_request(agent, INITIAL_MESSAGES + make_rounds(*outputs))).is_rejected


async def test_loop_breaker_detects_cycle_of_two_calls(agent, daemon):
    daemon.configure(STOP_CONFIG)
    assert (await try_request(agent, INITIAL_MESSAGES + make_rounds(*["Edited.", "Error 2"] * 3))).is_rejected


@pytest.mark.parametrize(
    "history",
    [
        make_rounds("10% done", "40% done", "70% done", "95% done"),
        [
            m
            for n in range(4)
            for m in (make_tool_call(f"c{n}", arguments=f'{{"command":"touch {n}"}}'), make_tool_result(f"c{n}", "ok"))
        ],
        [make_assistant_message("HEARTBEAT_OK"), make_user_message("Anything to do?")] * 4,
        make_rounds(*["[Old tool result content cleared]"] * 4),
    ],
    ids=["results differ", "calls differ", "heartbeat", "blanked"],
)
async def test_loop_breaker_allows_progress(agent, daemon, history):
    daemon.configure(STOP_CONFIG)
    await agent.send_request(INITIAL_MESSAGES + history)
