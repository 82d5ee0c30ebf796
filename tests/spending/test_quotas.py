"""Plan quota headers, the quota budget and alerts."""

import time

import pytest

from tests.support.calls import make_unique_prompt, try_request
from tests.support.messages import MODEL, make_tool_call, make_tool_result, make_user_message
from tests.support.provider import Provider

HOUR = 3600
QUOTA_CONFIG = "[budget.quota]\npercent = 90\n"


def make_claude_headers(window, fraction, reset_seconds=2 * HOUR):
    prefix = f"anthropic-ratelimit-unified-{window}"
    return {f"{prefix}-utilization": str(fraction), f"{prefix}-reset": str(int(time.time() + reset_seconds))}


@pytest.fixture
def quota_headers():
    """Return the headers that the provider adds to each response."""
    return {}


@pytest.fixture
async def provider(quota_headers):
    async def add_headers(_, response):
        response.headers.update(quota_headers)

    provider = Provider()
    provider.app.on_response_prepare.append(add_headers)
    async with provider:
        yield provider


async def get_report(daemon):
    return await daemon.services.operations.run_operation("budget", {})


async def test_windows_of_both_plans_survive_restart(claude, codex, daemon, quota_headers):
    quota_headers |= make_claude_headers("5h", 0.29) | make_claude_headers("7d_oi", 0.5)
    quota_headers |= make_claude_headers("7d", "nan") | make_claude_headers("1h", 0.9, -1)
    await claude.send_request(make_unique_prompt(1), stream=True)
    quota_headers.clear()
    for prefix, percent, minutes in (
        ("codex-primary", 41, 10080),
        ("codex-secondary", 0, 0),
        ("codex-spark-primary", 7, 300),
    ):
        quota_headers |= {f"x-{prefix}-used-percent": str(percent), f"x-{prefix}-window-minutes": str(minutes)}
        quota_headers[f"x-{prefix}-reset-after-seconds"] = str(2 * HOUR)
    await codex.send_request(make_unique_prompt(2), key="another-key")
    await daemon.restart()
    quotas = (await get_report(daemon))["quotas"]
    assert [(quota["plan"], quota["window"], quota["usedPercent"]) for quota in quotas] == [
        ("chatgpt", "5h_spark", 7),
        ("chatgpt", "7d", 41),
        ("claude", "5h", 29),
        ("claude", "7d_oi", 50),
    ]
    assert [quota["resetsAt"] for quota in quotas] == pytest.approx([time.time() + 2 * HOUR] * 4, abs=600)
    assert "29%" in (await daemon.run_cli("budget")).text


async def test_quota_budget_warns_then_blocks_one_credential_until_grant(agent, daemon, quota_headers):
    daemon.configure(QUOTA_CONFIG)
    quota_headers |= make_claude_headers("5h", 0.8)
    await agent.send_request(make_unique_prompt(1))
    quota_headers |= make_claude_headers("5h", 0.9)
    assert "80% of the plan's 5h quota" in (await try_request(agent, make_unique_prompt(2))).headers["x-acs-warning"]
    error = await try_request(agent, make_unique_prompt(3))
    assert error.is_rejected and "`acsd budget add 10 --quota`" in error.message
    assert [(alert["kind"], alert["blocking"]) for alert in (await get_report(daemon))["alerts"]] == [("quota", True)]
    await agent.send_request(make_unique_prompt(4), key="another-key")
    await daemon.services.operations.run_operation("budget_add", {"amount": {"percent": 5}, "scope": []})
    for number in (5, 6):
        await agent.send_request(make_unique_prompt(number))


async def test_quota_warn_action_admits_calls(chat, daemon, quota_headers):
    daemon.configure(f'{QUOTA_CONFIG}action = "warn"\n')
    quota_headers |= make_claude_headers("7d", 0.95)
    await chat.send_request(make_unique_prompt(1))
    result = await try_request(chat, make_unique_prompt(2))
    assert result.status == 200 and "95%" in result.headers["x-acs-warning"]


@pytest.mark.parametrize(("reset_seconds", "elapsed_seconds"), [(600, 601), (100 * HOUR, HOUR + 1), (1e12, HOUR + 1)])
async def test_expired_or_old_reading_admits_a_call(
    chat, daemon, quota_headers, monkeypatch, reset_seconds, elapsed_seconds
):
    daemon.configure(QUOTA_CONFIG)
    quota_headers |= make_claude_headers("7d", 1, reset_seconds)
    await chat.send_request(make_unique_prompt(1))
    assert (await try_request(chat, make_unique_prompt(2))).is_rejected
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + elapsed_seconds)
    await chat.send_request(make_unique_prompt(2))


@pytest.mark.parametrize(
    ("window", "blocked_models"), [("7d_opus", ["claude-opus-5-6"]), ("7d_oi", [MODEL]), ("overage", [])]
)
async def test_window_limits_only_its_own_models(claude, daemon, quota_headers, window, blocked_models):
    daemon.configure(QUOTA_CONFIG)
    quota_headers |= make_claude_headers(window, 1)
    await claude.send_request(make_unique_prompt(1))
    quota_headers.clear()
    models = (MODEL, "claude-opus-5-6")
    assert [
        m for m in models if (await try_request(claude, make_unique_prompt(2), model=m)).is_rejected
    ] == blocked_models


async def test_loop_alert_survives_restart_and_ends_with_new_message(chat, daemon):
    daemon.configure("[loop_breaker]\nwarn_after = 2\nstop_after = 3\n")
    history = [make_user_message("Build it.")]
    for number, expected in enumerate(([], [False], [True])):
        history += [make_tool_call(f"c{number}"), make_tool_result(f"c{number}", "It failed.")]
        await try_request(chat, history)
        assert [alert["blocking"] for alert in (await get_report(daemon))["alerts"]] == expected
    await daemon.restart()
    await chat.send_request([make_user_message("Write a title.")])
    (alert,) = (await get_report(daemon))["alerts"]
    assert (alert["kind"], alert["session"]) == ("loop", "one") and "new message" in alert["remedy"]
    await chat.send_request([*history, make_user_message("Try something else.")])
    assert (await get_report(daemon))["alerts"] == []


@pytest.mark.parametrize(
    ("kind", "fields"), [("budget", {"max_tokens": 500_000}), ("price", {"model": "gpt-9-unlisted"})]
)
async def test_rejected_call_is_an_alert_until_it_would_be_admitted(chat, daemon, kind, fields):
    daemon.configure("[budget.daily]\nusd = 1\n")
    assert (await try_request(chat, make_unique_prompt(1), **fields)).is_rejected
    await chat.send_request(make_unique_prompt(2), "two")
    report = await get_report(daemon)
    assert [(alert["kind"], alert["session"]) for alert in report["alerts"]] == [(kind, "one")]
    assert not report["budgets"][0]["tripped"]
    daemon.configure('[budget.daily]\nusd = 5\n[prices."gpt-9-unlisted"]\ninput = 1\noutput = 1\n')
    await chat.send_request(make_unique_prompt(1), **fields)
    assert (await get_report(daemon))["alerts"] == []
