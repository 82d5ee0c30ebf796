"""Refreshes and the choice of TTL, against providers that follow or break the documented cache rules."""

import logging

import pytest
from aiohttp import web

from acsd.proxy import keep_alive
from tests.support.agent import KEY, Agent
from tests.support.apis import APIS
from tests.support.calls import read_ledger
from tests.support.expiring import HOUR, MINUTE, UPSTREAMS, Clock, ExpiringProvider, PausingAgent
from tests.support.messages import make_system_message, make_user_message
from tests.support.runs import end_run, start_run

on_both_apis = pytest.mark.parametrize("api_name", UPSTREAMS)
# Enough calls for the conversation to afford several refreshes.
WARM_UP_CALLS = 25


@pytest.fixture
async def provider(monkeypatch):
    async with ExpiringProvider(monkeypatch) as provider:
        yield provider


@pytest.fixture
def api_name():
    return "messages"


@pytest.fixture
def client(api_name, daemon, provider, http_client, monkeypatch):
    client = PausingAgent(Agent(APIS[api_name], daemon, provider, http_client), Clock(monkeypatch))
    client.configure()
    return client


async def fetch_explanation(client):
    daemon = client.agent.daemon
    options = {"headers": daemon.admin_headers, "params": {"session": client.session}}
    async with client.agent.http_client.get(f"{daemon.url}/admin/explain", **options) as response:
        return await response.json()


async def fetch_stop_reasons(client):
    return {stopped["lever"]: stopped["reason"] for stopped in (await fetch_explanation(client))["stoppedLevers"]}


async def measure_direct_usd(client, monkeypatch, play):
    async with ExpiringProvider(monkeypatch) as provider:
        provider.url = provider.url.removesuffix("/v1")
        await play(PausingAgent(Agent(client.agent.api, provider, provider, client.agent.http_client), client.clock))
        return provider.bill_usd


def sum_saved_usd(daemon):
    return sum(row["saved_usd"] for row in read_ledger(daemon))


async def play_until_upgraded(client):
    """Send calls between pauses until the TTL changes. The machine sleeps through some, so their cache expires."""
    await client.send_turns(WARM_UP_CALLS)
    for number in range(12):
        await client.pause(1.7 * client.ttl_seconds)
        client.clock.offset += number % 3 // 2 * 2 * client.ttl_seconds
        if b'"ttl"' in (await client.send_turns()).raw:
            return
    raise AssertionError("the TTL was never upgraded")


@on_both_apis
async def test_refresh_outlasts_pause_and_is_charged_to_saving(client, daemon, provider, monkeypatch, caplog):
    async def play(agent):
        await agent.send_turns(WARM_UP_CALLS, stream=True)
        await agent.pause(agent.ttl_seconds * 1.5)
        return await agent.send_turns()

    with caplog.at_level(logging.WARNING):
        resumed = await play(client)
    (refresh,) = provider.refreshes
    previous = provider.received[refresh.number - 1]
    assert refresh.messages == previous.messages and "stream" not in refresh.body
    assert resumed.cached == refresh.cached == previous.tokens
    assert caplog.text.count("keep_alive.enabled = false") == 1
    (row,) = [row for row in read_ledger(daemon) if row["purpose"] == "refresh"]
    assert row["cost_usd"] > 0 and row["saved_usd"] == row["saved_refreshes_usd"] == -row["cost_usd"]
    if client.agent.api.name == "messages":  # OpenAI's entries may outlive their TTL, so less is claimed there
        direct_usd = await measure_direct_usd(client, monkeypatch, play)
        assert sum_saved_usd(daemon) == pytest.approx(direct_usd - provider.bill_usd, rel=0.01)
    explanation = await fetch_explanation(client)
    assert (
        explanation["savedByLever"]["refreshes"] == pytest.approx(sum_saved_usd(daemon)) and explanation["savedUsd"] > 0
    )
    assert (explanation["calls"], explanation["refreshCalls"]) == (WARM_UP_CALLS + 1, 1)
    assert not [path for path in daemon.state_directory.path.rglob("*.db*") if KEY.encode() in path.read_bytes()]


@on_both_apis
@pytest.mark.parametrize("call_count", [1, 5, WARM_UP_CALLS])
async def test_conversation_that_never_resumes_loses_little(client, daemon, provider, call_count):
    await client.send_turns(call_count)
    direct_usd = provider.bill_usd
    await client.pause(6 * HOUR)
    assert provider.bill_usd <= 1.06 * direct_usd
    assert sum_saved_usd(daemon) == pytest.approx(direct_usd - provider.bill_usd)


async def test_long_ttl_is_chosen_after_frequent_pauses_and_survives_restart(client, daemon, provider, monkeypatch):
    async def play(agent):
        await agent.send_turns(WARM_UP_CALLS)
        for minutes in (7, 9, 9, 12, 12, 100, 40, 40, 40):
            await agent.pause(minutes * MINUTE)
            await agent.send_turns(2)
        if agent is client:
            await daemon.restart()
        await agent.pause(30 * MINUTE)
        return await agent.send_turns()

    last = await play(client)
    assert last.ttl_seconds == HOUR and last.written < 0.05 * last.tokens
    direct_usd = await measure_direct_usd(client, monkeypatch, play)
    assert provider.bill_usd < 0.7 * direct_usd
    assert sum_saved_usd(daemon) == pytest.approx(direct_usd - provider.bill_usd, abs=0.01 * direct_usd)
    assert (await fetch_explanation(client))["savedByLever"]["lifetime"] > 0


async def test_long_ttl_reaches_every_marker_of_the_client(client):
    await play_until_upgraded(client)
    body = client.agent.api.build_request(client.history, model=client.model)
    marker = {"cache_control": {"type": "ephemeral"}}
    body["system"] = [{"type": "text", "text": client.history[0]["content"], **marker}]
    body["messages"][-1]["content"][-1] |= marker
    received = await client.agent.send_request(body)
    assert len(received.markers) >= 2 and {marker["ttl"] for _, marker in received.markers} == {"1h"}


async def test_ignored_ttl_is_not_requested_again(client, provider):
    provider.ignores_ttl = True
    await play_until_upgraded(client)
    client.clock.offset += HOUR
    await client.send_turns(2)
    assert sum(b'"1h"' in received.raw for received in provider.received) == 1
    assert await fetch_stop_reasons(client) == {"lifetime": "ignored"}


async def test_long_ttl_stops_when_its_entries_vanish_early(client, provider):
    await play_until_upgraded(client)
    provider.max_lifetime_seconds = 5 * MINUTE
    await client.send_turns()
    await client.pause(20 * MINUTE)
    assert not (await client.send_turns()).cached
    assert (await client.send_turns()).ttl_seconds == 5 * MINUTE
    assert (await fetch_stop_reasons(client))["lifetime"] == "vanished"


@on_both_apis
@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("bills_refresh_as_write", True, "wrote"),
        ("max_lifetime_seconds", 100, "wrote"),
        ("refresh_status", 400, "refused"),
    ],
)
async def test_failed_refresh_stops_refreshes_for_that_traffic(client, daemon, provider, attribute, value, reason):
    setattr(provider, attribute, value)
    for agent in (client, client, PausingAgent(client.agent, client.clock, "two")):
        await agent.send_turns(WARM_UP_CALLS)
        await agent.pause(2 * client.ttl_seconds)
    assert len(provider.refreshes) == 1
    assert await fetch_stop_reasons(client) == await fetch_stop_reasons(agent) == {"refreshes": reason}
    assert sum(row["cost_usd"] for row in read_ledger(daemon)) == pytest.approx(provider.bill_usd)


async def test_overloaded_provider_ends_only_the_current_pause(client, provider):
    for provider.refresh_status in (529, 200):
        await client.send_turns(WARM_UP_CALLS)
        await client.pause(6 * MINUTE)
    assert [bool(refresh.cached) for refresh in provider.refreshes] == [False, True]


@on_both_apis
async def test_no_refresh_after_sleep_outlasts_entry(client, provider):
    await client.send_turns(WARM_UP_CALLS)
    client.clock.offset += client.ttl_seconds
    await client.pause(HOUR)
    assert not provider.refreshes


@pytest.mark.parametrize(
    ("settings", "preset", "options"),
    [
        ("[keep_alive]\nenabled = false", None, {}),
        ('mode = "observe"', None, {}),
        ("", "openrouter", {}),
        ("", None, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        ("", None, {"tool_choice": {"type": "any"}}),
        ("", None, {"headers": {"authorization": "Bearer sk-ant-oat01-test", "x-api-key": ""}}),
        ("[sessions]\nshape_claude_subscriptions = true", None, {"key": "sk-ant-oat01-test"}),
    ],
    ids=["disabled", "observe", "undocumented host", "thinking budget", "forced tool", "sign-in", "shaped sign-in"],
)
async def test_request_is_not_held_when_refreshes_are_ruled_out(client, daemon, provider, settings, preset, options):
    client.configure(settings, preset)
    await client.send_turns(WARM_UP_CALLS, **options)
    assert not daemon.services.pipeline.keep_alive.held_bytes
    await client.pause(10 * MINUTE)
    assert not provider.refreshes


@pytest.mark.parametrize("event", ["exit", "reset", "forget", "disable", "memory"])
async def test_refreshes_stop_during_pause(client, daemon, provider, monkeypatch, event):
    agent = client.agent
    client.agent = await start_run(agent) if event == "exit" else agent
    await client.send_turns(WARM_UP_CALLS)
    client.agent = agent
    assert daemon.services.pipeline.keep_alive.held_bytes
    if event == "exit":
        await end_run(agent)
    elif event == "disable":
        client.configure("[keep_alive]\nenabled = false")
    elif event == "memory":
        monkeypatch.setattr(keep_alive, "MAX_HELD_BYTES", 1000)
        await client.send_turns()
    else:
        result = await daemon.run_cli(event, "--session", "one", *(["--yes"] if event == "forget" else []))
        assert result.code == 0, result.text
    await client.pause(10 * MINUTE)
    assert not provider.refreshes and not daemon.services.pipeline.keep_alive.held_bytes


@pytest.mark.parametrize(("budget_share", "refresh_count"), [(1.4, 0), (20, 1)])
async def test_refresh_needs_room_in_budget(client, daemon, provider, budget_share, refresh_count):
    await client.send_turns(WARM_UP_CALLS)
    client.configure(f"[budget.total]\nusd = {budget_share * provider.bill_usd + 0.005}")
    await client.send_turns(max_tokens=20)
    await client.pause(5 * MINUTE)
    assert len(provider.refreshes) == refresh_count
    assert not daemon.query_rows("SELECT * FROM reservations")
    await client.send_turns(max_tokens=20)  # the budget has not tripped


async def test_client_keep_alive_is_not_doubled(client, provider):
    await client.send_turns(WARM_UP_CALLS)
    await client.pause(3 * MINUTE)
    await client.agent.send_request(client.history[:-2], model=client.model, max_tokens=1, **client.options)
    await client.send_turns()
    await client.pause(10 * MINUTE)
    assert not provider.refreshes
    assert await fetch_stop_reasons(client) == {"refreshes": "clientRefreshes"}


async def test_title_call_does_not_replace_the_held_request(client, provider):
    previous = await client.send_turns(WARM_UP_CALLS)
    await client.agent.send_request(
        [make_system_message("Write a title."), make_user_message("Port.")], model=client.model
    )
    await client.pause(5 * MINUTE)
    assert [refresh.messages for refresh in provider.refreshes] == [previous.messages]


@pytest.mark.parametrize(("ends_turn", "refresh_count"), [(True, 0), (False, 1)])
async def test_sub_agent_is_refreshed_only_while_it_waits_for_a_tool(client, provider, ends_turn, refresh_count):
    await client.send_turns(WARM_UP_CALLS, ends_turn, headers={"x-acs-task-id": "search"})
    await client.pause(5 * MINUTE)
    assert len(provider.refreshes) == refresh_count


async def test_refreshes_stop_for_user_who_never_returns(client, daemon, provider, monkeypatch):
    monkeypatch.setattr("acsd.spending.cache_lifetime.PRIOR_PAUSE_COUNT", 1)
    refresh_counts = []
    for number in range(10):
        await PausingAgent(client.agent, client.clock, f"s{number}").send_turns(2, ends_turn=True)
        await client.pause(5 * MINUTE)
        refresh_counts.append(len(provider.refreshes) - sum(refresh_counts))
        client.clock.offset += 24 * HOUR
    assert (refresh_counts[0], refresh_counts[-1]) == (1, 0)


@pytest.mark.parametrize("api_name", ["responses"])
async def test_long_ttl_is_chosen_on_openai_when_refreshes_are_disabled(client, provider):
    client.configure("[keep_alive]\nenabled = false")
    await client.send_turns(100, prompt_cache_options={"mode": "implicit"})
    for _ in range(30):
        client.clock.offset += 2 * HOUR
        last = await client.send_turns(prompt_cache_options={"mode": "implicit"})
    assert last.body["prompt_cache_options"] == {"mode": "implicit", "ttl": "12h"} and last.cached


async def test_rejected_ttl_is_not_requested_again(client, provider):
    await play_until_upgraded(client)

    async def reject_long_ttl(_):
        error = {"error": {"message": "cache_control.ephemeral.ttl: Extra inputs are not permitted"}}
        return web.json_response(error, status=400) if b'"1h"' in provider.last.raw else None

    provider.override, previous_count = reject_long_ttl, len(provider.received)
    await client.send_turns(2)
    assert [b'"1h"' in received.raw for received in provider.received[previous_count:]] == [True, False, False]


async def test_last_try_after_outage_does_not_stop_the_long_ttl(client, provider):
    await play_until_upgraded(client)

    async def fail_once(_):
        provider.override = None
        return web.json_response({"error": {"message": "Internal error."}}, status=500)

    provider.override = fail_once
    assert (await client.send_turns()).ttl_seconds == 5 * MINUTE
    assert await fetch_stop_reasons(client) == {}


async def test_delayed_refresh_ends_only_the_current_pause(client, provider):
    async def delay_once(_):
        provider.override = None
        client.clock.offset += 2 * MINUTE

    for override in (None, delay_once, None):
        await client.send_turns(WARM_UP_CALLS)
        provider.override = override
        await client.pause(6 * MINUTE)
    assert [bool(refresh.written) for refresh in provider.refreshes] == [False, True, False]
