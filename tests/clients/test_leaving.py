"""Tests that a session whose own history has outgrown the context window can continue without acsd."""

import re
import shlex

from tests.clients import installation
from tests.clients.script import DONE, SUMMARY, TASK
from tests.clients.test_sessions import parametrize_clients

WINDOW_TOKENS = 90_000


@parametrize_clients("claude", "codex")
async def test_printed_command_lets_oversized_session_continue_directly(client, provider):
    client.model, provider.signs_reasoning, provider.window = None, True, WINDOW_TOKENS
    client.environ["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = "8000"
    client.script.queue_build_calls(range(50))
    result = await client.send_prompt(TASK)
    [command] = re.findall(r"may not fit .* run: acsd run -- \w+ (.*)", result.stderr)
    assert not client.script.summary_requests
    assert command in (await client.run_acsd("disconnect", client.name)).text

    executable = installation.find_executable(client.name)
    result = await client.run_acsd("run", "--", executable, *shlex.split(command))
    assert result.code == 0 and "may not fit" not in result.stderr, result.text[-3000:]

    await client.daemon.kill()
    provider.received.clear()
    provider.signs_reasoning = client.name == "claude"  # OpenAI drops reasoning after a tool change, with no error
    assert DONE in (await client.send_prompt("Go on.", resume=True, launch_mode="direct")).text
    assert provider.last.contains_text(SUMMARY)
    assert all(upstream_request.tokens < WINDOW_TOKENS for upstream_request in provider.received)
