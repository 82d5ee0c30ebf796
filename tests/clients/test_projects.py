"""Tests that concurrent agents are reported under their own projects."""

import asyncio
import re

import pytest

from tests.clients.drivers import Claude, Codex
from tests.clients.script import TASK, Script
from tests.clients.test_bill import compute_total_usd
from tests.support.apis import MESSAGES


async def test_concurrent_agents_are_reported_by_project(daemon_process, provider, tmp_path):
    clients = [driver(tmp_path / driver.name, daemon_process, provider.url) for driver in (Claude, Codex)]
    for client in clients:
        client.environ["HOME"], client.script = str(client.home), Script(client)
        client.script.queue_build_calls(range(3))
    provider.reply = lambda request: clients[request.api is not MESSAGES].script(request)
    results = await asyncio.gather(*(client.send_prompt(TASK) for client in clients))

    rows = (await daemon_process.run_cli("usage", "--by", "project", "--json")).json()["rows"]
    sessions = (await daemon_process.run_cli("sessions", "--json")).json()["sessions"]
    assert len(rows) == len(sessions) == 2
    for client, result, agent in zip(clients, results, ("claude-code", "codex"), strict=True):
        project = str(client.work_directory)
        [row], [session] = ([item for item in items if project in item.values()] for items in (rows, sessions))
        assert row["costUsd"] == pytest.approx(compute_total_usd(client.script.main_requests), rel=0.01)
        assert (session["agent"], session["title"]) == (agent, TASK)
        assert re.search(r"acsd: session (\S+): 4 calls", result.stderr)[1] == session["session"]
