"""Tests of `acsd connect --apply` and `acsd disconnect` with each client that they edit."""

from pathlib import Path

from tests.clients.script import DONE, TASK
from tests.clients.test_sessions import AGENTS, assert_proxied_without_errors, parametrize_clients
from tests.support.messages import MODEL

# Claude Code rewrites this file whenever it runs.
CLAUDE_STATE_FILE = ".claude.json"


@parametrize_clients(*AGENTS)
async def test_apply_proxies_calls_and_disconnect_restores_direct_calls(client, provider):
    del client.daemon.environ["ACS_UPSTREAM_BASE_URL"], client.environ["ACS_UPSTREAM_BASE_URL"]
    await client.send_prompt(TASK, launch_mode="direct")  # some clients normalize their files on the first start
    provider.received.clear()
    original_texts = {path: path.read_bytes() for path in client.home.rglob("*") if path.is_file()}
    diff = (await client.run_acsd("connect", client.name, "--apply", "--json")).json()["diff"]
    edited_files = [Path(line[4:]) for line in diff.splitlines() if line.startswith("+++ ")]

    assert DONE in (await client.send_prompt(TASK, launch_mode="direct")).text
    await assert_proxied_without_errors(client, provider)
    assert (await client.run_acsd("doctor", "--offline")).code == 0

    assert (await client.run_acsd("disconnect", client.name)).code == 0
    for file in edited_files:
        if file.name == CLAUDE_STATE_FILE:
            assert '"acsd"' not in file.read_text()
        else:
            assert (file.read_bytes() if file.exists() else None) == original_texts.get(file)
    await client.daemon.kill()
    assert DONE in (await client.send_prompt(TASK, launch_mode="direct")).text


@parametrize_clients("opencode", "opencode2", "pi")
async def test_apply_adds_provider_for_model(client, provider):
    await client.connect("--model", MODEL)
    assert DONE in (await client.send_prompt(TASK, launch_mode="direct")).text
    await assert_proxied_without_errors(client, provider)


@parametrize_clients("claude")
async def test_connected_claude_starts_dead_daemon_and_also_works_under_run(client, provider):
    await client.connect()
    await client.daemon.kill()
    assert DONE in (await client.send_prompt(TASK, launch_mode="direct")).text
    assert DONE in (await client.send_prompt(TASK)).text
    await assert_proxied_without_errors(client, provider)
