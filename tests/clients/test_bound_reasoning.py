"""Tests of Claude Code and Codex on their default models, whose reasoning is bound to the history."""

import asyncio

import pytest

from acsd.shaping import recap
from tests.clients.script import DONE, RULE, SUMMARY, TASK
from tests.clients.test_sessions import assert_proxied_without_errors, count_trims, parametrize_clients
from tests.support.daemon import wait_until

PROVIDERS = {"claude": "anthropic", "codex": "openai"}
REFRESH_DELAY_SECONDS = {"claude": 262, "codex": 1660}
# Loaded by the daemon through PYTHONPATH. It adds the number of seconds in a file to the wall clock.
CLOCK_MODULE = """
import pathlib, time
offset_file, get_real_time = pathlib.Path(__file__).with_name("offset"), time.time
time.time = lambda: get_real_time() + float(offset_file.read_text() or 0)
"""


@pytest.fixture(autouse=True)
def default_model(client, provider):
    client.model, provider.signs_reasoning = None, True
    client.daemon.configure(f'[upstream]\nbehaves_like = "{PROVIDERS[client.name]}"')


async def start_daemon_with_clock(client):
    client.write_file("clock/sitecustomize.py", CLOCK_MODULE)
    client.write_file("clock/offset", "0")
    client.daemon.environ["PYTHONPATH"] = str(client.home / "clock")
    await client.daemon.start()


@parametrize_clients("claude", "codex")
async def test_cache_is_refreshed_while_tool_runs(client, provider):
    await start_daemon_with_clock(client)
    (client.work_directory / "pause").write_text("touch paused; until [ -e go-on ]; do sleep 0.1; done")
    client.script.queue_build_calls(range(28))
    client.script.replies.append(client.script.make_shell_call("sh pause"))
    client_task = asyncio.create_task(client.send_prompt(TASK))
    while not client_task.done() and not (client.work_directory / "paused").exists():
        await asyncio.wait([client_task], timeout=0.1)
    request_count = len(provider.received)
    client.write_file("clock/offset", str(REFRESH_DELAY_SECONDS[client.name]))
    try:
        [refresh] = await wait_until(lambda: client.daemon.query_rows("SELECT * FROM calls WHERE purpose = 'refresh'"))
    finally:
        (client.work_directory / "go-on").touch()
        result = await client_task
    assert DONE in result.text
    assert refresh["status"] == 200 and provider.received[request_count].written == 0
    await assert_proxied_without_errors(client, provider)


@parametrize_clients("claude", "codex")
async def test_history_is_trimmed_only_between_turns(client, provider):
    await start_daemon_with_clock(client)
    client.script.queue_build_calls(range(45))
    await client.send_prompt(TASK)
    assert count_trims(client) == 0
    client.write_file("clock/offset", "90000")
    client.script.queue_build_calls(range(45, 47))
    assert DONE in (await client.send_prompt("Go on.", resume=True)).text
    assert count_trims(client) == 1 and client.script.main_requests[46].contains_text("acsd archived")
    await assert_proxied_without_errors(client, provider)


@parametrize_clients("claude", "codex")
async def test_recap_follows_compaction(client, provider):
    client.set_compaction_threshold(60_000)
    client.script.replies.append(client.script.make_shell_call("cat ./logs/59"))
    client.script.queue_build_calls(range(22))
    assert DONE in (await client.send_prompt(f"{TASK} {RULE}")).text
    assert provider.last.contains_text(SUMMARY) and provider.last.contains_text(RULE)
    assert provider.last.contains_text(recap.START_TAG)
    await assert_proxied_without_errors(client, provider)
