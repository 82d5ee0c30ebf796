"""Tests of /metrics and of the routes that the dashboard and `acsd watch` use."""

import asyncio
import re
import threading

import pytest

from acsd.store import activity
from tests.support.messages import (
    MODEL,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_output,
    make_tool_result,
    make_user_message,
)

FIXED_TRIM_CONFIG = '[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 16000\n'
LONG_SESSION = make_session("Port the build.", count=30, tokens=600)


async def scrape_metrics(daemon, http_client):
    async with http_client.get(f"{daemon.url}/metrics") as response:
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        lines = (await response.text()).splitlines()
    samples = [
        re.fullmatch(r'(\w+(?:\{(?:\w+="(?:[^"\\]|\\[\\"n])*",?)+\})?) (\S+)', line) for line in lines if line[0] != "#"
    ]
    return {sample[1]: float(sample[2]) for sample in samples}


async def test_overview_matches_ledger_within_period(chat, daemon, get_admin_json, backdate_calls):
    await chat.send_conversation(make_session("Earlier work.", "e", 2), "earlier")
    backdate_calls(3 * 86_400)
    await chat.send_conversation(make_session("Port the build.", count=3))
    hour, week = await get_admin_json("overview", period="1h"), await get_admin_json("overview", period="7d")
    [ledger] = daemon.query_rows("SELECT sum(cost_usd) AS cost FROM calls")
    assert (hour["totals"]["calls"], week["totals"]["calls"]) == (4, 7)
    assert week["totals"]["costUsd"] == pytest.approx(ledger["cost"]) == week["models"][0]["costUsd"]
    assert [bucket["calls"] for bucket in week["buckets"] if bucket["calls"]] == [3, 4]
    assert [session["session"] for session in hour["sessions"]] == ["one"]
    assert [session["session"] for session in week["sessions"]] == ["one", "earlier"]


async def test_overview_groups_sub_agents_by_session(agent, get_admin_json):
    await agent.send_request(
        [make_system_message(), make_user_message("<reminder>Be brief.</reminder>\nPort the\nbuild.")]
    )
    await agent.send_request(
        make_session("Survey.", "s", 1), headers={"x-acs-task-id": "t1", "x-acs-task-name": "survey"}
    )
    await agent.send_request(make_session("Known by its content.", "k", 1), None)
    unnamed, named = (await get_admin_json("overview"))["sessions"]
    assert [(row["lane"], row["title"], row["taskName"]) for row in named["agents"]] == [
        ("main", "Port the build.", ""),
        ("sub", "Survey.", "survey"),
    ]
    assert unnamed["session"] == unnamed["agents"][0]["album"]


async def test_overview_titles_fork_by_its_task(agent, get_admin_json):
    messages = make_session("Port the build.", count=2)
    await agent.send_conversation(messages)
    await agent.send_request([*messages, make_user_message("Count the targets.")], headers={"x-acs-task-id": "t1"})
    [session] = (await get_admin_json("overview"))["sessions"]
    assert [agent["title"] for agent in session["agents"]] == ["Port the build.", "Count the targets."]


async def test_album_detail_reports_trims_stubs_and_originals(agent, daemon, provider, get_admin_json):
    daemon.configure(FIXED_TRIM_CONFIG)
    last_request = await agent.send_conversation(LONG_SESSION)
    state = await agent.get_state()
    detail, stubs = (
        await get_admin_json(f"albums/{state['album']}"),
        (await get_admin_json(f"albums/{state['album']}/stubs"))["stubs"],
    )

    assert [call["inputTokens"] for call in detail["calls"]] == [
        upstream_request.tokens for upstream_request in provider.received
    ]
    assert sum(bool(call["trim"]) for call in detail["calls"]) == state["trimCount"] > 0
    prompt_size = detail["tank"]
    assert (
        prompt_size["prefixTokens"] + prompt_size["archiveTokens"] + prompt_size["recentTokens"]
        == state["waterTotalTokens"]
    )
    assert prompt_size["triggerTokens"] == 16000
    assert stubs
    assert all(last_request.contains_text(stub["text"]) for stub in stubs)
    archived_ids = [message_id for stub in stubs for message_id in stub["members"].values() or [stub["original"]]]
    originals = {(await get_admin_json(f"messages/{message_id}"))["text"] for message_id in archived_ids}
    outputs = {make_tool_output("a", number, 600) for number in range(30)}
    assert outputs & originals == {text for text in outputs if not last_request.contains_text(text)}

    daemon.configure('mode = "observe"')
    direct_request = await agent.send_request(LONG_SESSION, "direct")
    assert detail["calls"][-1]["otherTokens"] == pytest.approx(direct_request.tokens, rel=0.1)


async def test_stub_list_counts_recall_in_regrets(chat, daemon, get_admin_json):
    daemon.configure(FIXED_TRIM_CONFIG)
    await chat.send_conversation(LONG_SESSION)
    path = f"albums/{(await chat.get_state())['album']}/stubs"
    assert (await get_admin_json(path))["regrets"] == 0
    await chat.send_request(
        [
            *LONG_SESSION,
            make_tool_call("r", arguments='{"command":"acsd recall 0123456789"}'),
            make_tool_result("r", "The original."),
        ]
    )
    assert (await get_admin_json(path))["regrets"] == 1


async def test_overview_omits_deleted_text_but_keeps_spending(chat, daemon, get_admin_json):
    await chat.send_conversation(make_session("A private matter.", count=2))
    album = (await chat.get_state())["album"]
    assert (await daemon.run_cli("forget", "--session", "one", "--yes")).code == 0
    overview = await get_admin_json("overview")
    assert overview["totals"]["calls"] == 3
    assert "private" not in str(overview)
    await get_admin_json(f"albums/{album}", 404)


async def test_slow_report_query_does_not_block_calls(chat, get_admin_json, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(activity, "aggregate_by_time", lambda *_: [] if entered.set() or released.wait(30) else None)
    overview_task = asyncio.create_task(get_admin_json("overview"))
    await asyncio.to_thread(entered.wait, 30)
    await chat.send_request(make_session("Port the build."))
    assert not overview_task.done()
    released.set()
    await overview_task


@pytest.mark.parametrize("prefix", ["admin", "dashboard/data"])
async def test_report_routes_require_token(daemon, http_client, prefix):
    paths = ["pulse", "overview", "cache", "sessions/x", "albums/x", "albums/x/stubs", "albums/x/trims/1"]
    for path in [*paths, f"messages/{'0' * 32}"]:
        async with http_client.get(f"{daemon.url}/{prefix}/{path}") as response:
            assert response.status == 401


async def test_dashboard_token_only_reads_and_can_be_revoked(daemon, http_client, run_command):
    ticket = (await run_command("dashboard", "--json"))["url"].partition("#ticket=")[2]
    async with http_client.post(f"{daemon.url}/dashboard/enter", headers={"x-acs-ticket": ticket}) as response:
        headers = {"x-acs-token": (await response.json())["token"]}

    async def get_status(method, path):
        async with http_client.request(method, daemon.url + path, headers=headers) as response:
            return response.status

    await daemon.restart()
    assert await get_status("GET", "/dashboard/data/pulse") == 200
    assert await get_status("POST", "/admin/cache/clear") == 401
    token_file = daemon.state_directory.path / "dashboard-tokens"
    assert headers["x-acs-token"] not in token_file.read_text()
    token_file.unlink()
    assert await get_status("GET", "/dashboard/data/pulse") == 401


async def test_dashboard_ticket_is_single_use(daemon, http_client):
    link = (await daemon.run_cli("dashboard", "--no-open")).text.strip()
    assert daemon.state_directory.read_token() not in link
    tokens = []
    for ticket in ("", "guess", *[link.partition("#ticket=")[2]] * 2):
        async with http_client.post(f"{daemon.url}/dashboard/enter", headers={"x-acs-ticket": ticket}) as response:
            tokens.append((await response.json()).get("token"))
    assert list(map(bool, tokens)) == [False, False, True, False]


async def test_dashboard_ticket_expires(daemon, http_client, monkeypatch):
    monkeypatch.setattr("acsd.server.dashboard_access.TICKET_TTL_SECONDS", 0)
    async with http_client.post(f"{daemon.url}/admin/dashboard", headers=daemon.admin_headers) as response:
        ticket = (await response.json())["url"].partition("#ticket=")[2]
    async with http_client.post(f"{daemon.url}/dashboard/enter", headers={"x-acs-ticket": ticket}) as response:
        assert response.status == 401


@pytest.mark.parametrize(
    ("path", "status"), [("", 200), ("/", 200), ("/app.js", 200), ("/no.js", 404), ("/..%2Fprompt_size.py", 404)]
)
async def test_dashboard_serves_only_its_static_files(daemon, http_client, path, status):
    async with http_client.get(f"{daemon.url}/dashboard{path}") as response:
        assert response.status == status
        assert status == 404 or "default-src 'none'" in response.headers["content-security-policy"]


async def test_metrics_match_ledger_across_scrapes_and_restarts(chat, daemon, provider, http_client):
    await chat.send_conversation(make_session("Port the build.", count=2), "a-private-name")
    await scrape_metrics(daemon, http_client)
    await chat.send_request(make_session("Port the build.", count=3), "a-private-name")
    await chat.send_request(make_session("Other work."), model='gpt-9"\nmodel')
    samples, labels = await scrape_metrics(daemon, http_client), f'model="{MODEL}",lane="main"'
    assert samples[f'acsd_calls_total{{{labels},status="200"}}'] == 4
    assert (
        samples[f'acsd_call_seconds_bucket{{{labels},le="300"}}']
        == samples[f"acsd_call_seconds_count{{{labels}}}"]
        == 4
    )
    assert samples[f"acsd_input_tokens_total{{{labels}}}"] == sum(
        upstream_request.tokens for upstream_request in provider.received[:4]
    )
    assert samples[r'acsd_unpriced_calls_total{model="gpt-9\"\\nmodel",lane="main"}'] == 1
    assert "private" not in str(samples)
    await daemon.restart()
    samples_after_restart = await scrape_metrics(daemon, http_client)
    assert {name: samples_after_restart[name] for name in samples if "{" in name} == pytest.approx(
        {name: value for name, value in samples.items() if "{" in name}
    )


async def test_watch_prints_once_without_terminal(chat, daemon):
    daemon.configure("[budget.daily]\nusd = 5")
    await chat.send_conversation(make_session("Port the build.", count=2))
    await chat.send_request(
        [make_user_message("\x1b]0;title\x07 [red]")], headers={"x-acs-task-id": "t", "x-acs-task-name": "[/bold]"}
    )
    result = await daemon.run_cli("watch")
    assert result.code == 0, result.text
    assert re.search(r"Today: 4 calls.*\nBudget daily: \$\S+ of \$5.00, \$\S+ left", result.text)
    assert re.search(r"one +main .*\n *└ \[/bold\] +sub ", result.text)
    assert "\x1b" not in result.text
    assert len((await daemon.run_cli("watch", "--json")).json()["latestCalls"]) == 4


@pytest.mark.parametrize("command", ["watch", "dashboard"])
async def test_live_view_commands_without_daemon_suggest_start(daemon_process, command):
    result = await daemon_process.run_cli(command)
    assert (result.code, result.stderr) == (1, "Error: acsd is not running; `acsd start` starts it\n")
