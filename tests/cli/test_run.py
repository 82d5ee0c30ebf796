"""Tests `acsd run`, with small test programs."""

import asyncio
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import wait_until
from tests.support.provider import Provider

MODEL_CALL_SCRIPT = """
import json, os, sys, urllib.request
body = json.dumps({"model": "test-model", "messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
request = urllib.request.Request(url, body, {"authorization": "Bearer sk-own", "content-type": "application/json"})
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], sys.argv[1:])
sys.exit(7)
"""
SIGNAL_LOG_SCRIPT = """
import pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
notes = pathlib.Path(sys.argv[1])
notes.write_text("ready")
while signal.sigwait({signal.SIGINT, signal.SIGTERM}) == signal.SIGINT:
    notes.write_text(notes.read_text() + " interrupted")
sys.exit(5)
"""
# Loads its extension as pi does, then calls two providers and an unrelated service.
FAKE_PI_SCRIPT = """#!/usr/bin/env node
import(process.argv[3]).then(async (extension) => {
  extension.default({ registerMcpServer: (name, server) => console.log(JSON.stringify({ [name]: server })) });
  const [first, second] = process.argv.slice(4);
  const body = JSON.stringify({ model: "test-model", max_tokens: 9, messages: [{ role: "user", content: "Hi" }] });
  const options = (headers) => ({ method: "POST", body, headers });
  await (await fetch(`${first}/chat/completions?v=1`, options({ authorization: "Bearer sk-first" }))).text();
  const headers = { "x-api-key": "sk-second", "anthropic-version": "2023-06-01" };
  await (await fetch(new Request(`${second}/messages`, options(headers)))).text();
  await (await fetch(`${first}/mail/messages`, options({}))).text();
});
"""


async def spawn_acsd_run(daemon, *command, **options):
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", "acsd", "run", "--", *command, env=daemon.environ, start_new_session=True, **options
    )


async def test_run_needs_no_daemon_and_no_configuration(daemon_process, provider):
    del daemon_process.environ["ACS_UPSTREAM_BASE_URL"]
    daemon_process.environ["OPENAI_BASE_URL"] = provider.url
    result = await daemon_process.run_cli(
        "run", sys.executable, "-c", MODEL_CALL_SCRIPT, "--help", "a b", stdin=b"Hello"
    )
    assert (result.code, result.stdout) == (7, b"ok ['--help', 'a b']\n")
    assert provider.last.contains_text("Hello") and provider.last.headers["authorization"] == "Bearer sk-own"
    assert re.match(r"acsd: session \w+: 1 call, ", result.stderr) and "cost $0.0001, saved $0.00" in result.stderr
    assert not any(
        b"sk-own" in path.read_bytes() for path in daemon_process.state_directory.path.iterdir() if path.is_file()
    )


async def test_nested_run_is_metered_once(daemon, provider):
    inner = [sys.executable, "-m", "acsd", "run", "--", sys.executable, "-c", MODEL_CALL_SCRIPT]
    result = await daemon.run_cli("run", "--upstream", provider.url, "--", *inner, stdin=b"Hello")
    assert result.code == 7
    assert len(provider.received) == len(daemon.query_rows("SELECT * FROM calls")) == 1


async def test_run_reports_launch_failures(daemon, tmp_path):
    missing, not_executable, invalid_upstream = await asyncio.gather(
        daemon.run_cli("run", "--", "no-such-agent"),
        daemon.run_cli("run", "--", str(daemon.config)),
        daemon.run_cli("run", "--upstream", "nowhere", "--", "true"),
    )
    assert (missing.code, missing.stderr) == (127, "acsd: no-such-agent: command not found\n")
    assert not_executable.code == 126 and "Permission denied" in not_executable.stderr
    assert invalid_upstream.code == 1 and "must be a preset" in invalid_upstream.stderr


@pytest.mark.parametrize(("name", "code"), [("TERM", 143), ("INT", -signal.SIGINT)])
async def test_run_propagates_fatal_signal_status(daemon, name, code):
    assert (await daemon.run_cli("run", "--", "sh", "-c", f"kill -{name} $$")).code == code


async def test_run_delivers_each_signal_once(daemon, tmp_path):
    signal_log = tmp_path / "notes"
    master_fd, terminal_fd = pty.openpty()
    # The first terminal that a session leader opens becomes its controlling terminal.
    terminal_options = {"preexec_fn": lambda: os.close(os.open(os.ttyname(terminal_fd), os.O_RDWR))}
    process = await spawn_acsd_run(
        daemon, sys.executable, "-c", SIGNAL_LOG_SCRIPT, signal_log, stdin=terminal_fd, **terminal_options
    )
    await wait_until(lambda: signal_log.exists() and signal_log.read_text() == "ready")
    os.write(master_fd, b"\x03")
    await wait_until(lambda: "interrupted" in signal_log.read_text())
    process.terminate()
    assert await process.wait() == 5
    assert signal_log.read_text() == "ready interrupted"
    os.close(master_fd)
    os.close(terminal_fd)


async def test_run_suspends_when_child_suspends_itself(daemon):
    master_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "acsd", "run", "--", "sh", "-c", "kill -STOP $$; exit 4"]
    process = await asyncio.to_thread(subprocess.Popen, command, env=daemon.environ, stdin=terminal_fd, process_group=0)
    _, status = await asyncio.to_thread(os.waitpid, process.pid, os.WUNTRACED)
    assert os.WIFSTOPPED(status)
    os.killpg(process.pid, signal.SIGCONT)
    assert await asyncio.to_thread(process.wait) == 4
    os.close(master_fd)
    os.close(terminal_fd)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
async def test_plugin_reroutes_only_model_calls(daemon, provider, tmp_path):
    program = tmp_path / "pi"
    program.write_text(FAKE_PI_SCRIPT)
    program.chmod(0o700)
    async with Provider() as other_provider:
        result = await daemon.run_cli("run", "--", str(program), provider.url, other_provider.url)
    assert result.code == 0, result.text
    assert (provider.last.path, provider.last.headers["authorization"]) == (
        "/v1/chat/completions?v=1",
        "Bearer sk-first",
    )
    assert other_provider.last.headers["x-api-key"] == "sk-second" and other_provider.last.contains_text("Hi")
    assert [request.path for request, _ in provider.relayed] == ["/v1/mail/messages"]
    run_id = result.json()["acsd"]["env"]["ACS_RUN_ID"]
    assert daemon.query_rows("SELECT run_id FROM calls") == [{"run_id": run_id}] * 2
    assert len(daemon.query_rows("SELECT * FROM run_upstreams")) == 2


async def start_waiting_run(daemon, provider):
    """Start a run whose program makes its model call once stdin is closed. Return when the program is running."""
    daemon.environ["OPENAI_BASE_URL"] = provider.url
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await spawn_acsd_run(daemon, sys.executable, "-c", f"print(flush=True){MODEL_CALL_SCRIPT}", **pipes)
    await process.stdout.readline()
    return process


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
async def test_run_restarts_dead_daemon_at_same_address(daemon_process, provider, signal_number):
    process = await start_waiting_run(daemon_process, provider)
    for _ in range(2):
        os.kill(daemon_process.state_directory.read_address().pid, signal_number)
        assert b"has been restarted" in await process.stderr.readline()
    stdout, stderr = await process.communicate(b"Hello")
    assert (process.returncode, stdout) == (7, b"ok []\n") and b"1 call" in stderr


async def test_run_reports_stopped_daemon_without_restarting_it(daemon_process, provider):
    process = await start_waiting_run(daemon_process, provider)
    await daemon_process.run_cli("stop")
    assert b"until `acsd start`" in await process.stderr.readline()
    await process.communicate(b"Hello")
    assert not daemon_process.state_directory.is_locked() and not provider.received


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        ([], [], False),
        (["--ephemeral"], [], True),
        (["--client", "claude"], ["--no-session-persistence"], True),
        (["--client", "codex"], ["exec", "--ephemeral"], True),
        (["--client", "codex"], ["exec", "--", "--ephemeral"], False),
    ],
)
async def test_run_registers_project_and_ephemeral_flag(daemon, options, arguments, expected):
    await daemon.run_cli("run", *options, "--", "true", *arguments)
    rows = daemon.query_rows("SELECT is_ephemeral, project FROM runs")
    assert rows == [{"is_ephemeral": expected, "project": str(Path.cwd())}]


async def test_run_puts_acsd_with_its_state_directory_on_path(daemon):
    daemon.environ["PATH"] = os.defpath
    result = await daemon.run_cli("run", "--", "sh", "-c", 'cd / && env -i PATH="$PATH" acsd status --json')
    assert result.json()["url"] == daemon.url


async def test_run_meters_azure_sdk(daemon, provider):
    script = (
        "import openai; client = openai.AzureOpenAI(api_key='sk-own', api_version='2024-10-21');"
        "client.chat.completions.create(model='test-model', messages=[{'role': 'user', 'content': 'Hi'}])"
    )
    daemon.environ["AZURE_OPENAI_ENDPOINT"] = provider.url.removesuffix("/v1")
    assert "1 call" in (await daemon.run_cli("run", "--", sys.executable, "-c", script)).stderr
    assert provider.last.path == "/openai/deployments/test-model/chat/completions?api-version=2024-10-21"
    assert provider.last.headers["api-key"] == "sk-own"


@pytest.mark.parametrize(("action", "is_started"), [("warn", True), ("block", False)])
async def test_run_announces_bypass_and_rejects_it_under_blocking_budget(daemon, action, is_started):
    daemon.configure(f"[budget.daily]\nusd = 5\naction = '{action}'")
    daemon.environ["GOOGLE_GENAI_USE_GCA"] = "true"
    result = await daemon.run_cli("run", "--client", "gemini", "--", "echo", "started")
    assert result.stderr.startswith("acsd: model calls will bypass acsd: ")
    assert (result.code == 0) == (result.stdout == b"started\n") == is_started


async def test_closing_line_names_blocking_budget_and_remedy(daemon, provider):
    daemon.configure("[budget.session]\ntokens = 1")
    result = await daemon.run_cli(
        "run", "--upstream", provider.url, "--", sys.executable, "-c", MODEL_CALL_SCRIPT, stdin=b"Hello"
    )
    assert "acsd budget" in result.stderr.splitlines()[-1] and "acsd connect" not in result.stderr
