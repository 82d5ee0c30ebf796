"""Tests that Codex, in its default sandbox, gets archived text back by the route that a stub names."""

import os
import re

import pytest

from tests.clients import installation
from tests.clients.script import DONE, TASK
from tests.clients.test_sessions import assert_proxied_without_errors, parametrize_clients
from tests.support.messages import get_message_text

SMALL_WATERLINE_CONFIG = "[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 45000\ntrim_bound_reasoning = true"


@pytest.mark.parametrize(
    ("run_options", "model", "uses_tool"),
    [((), None, True), ((), "gpt-5.5", True), (("--ephemeral",), None, True), (("--no-mcp",), None, False)],
    ids=["default", "older-model", "ephemeral", "no-mcp"],
)
@parametrize_clients("codex")
async def test_sandboxed_codex_recalls_stub_by_its_hint(client, provider, run_options, model, uses_tool):
    def follow_hint(upstream_request):
        text = "\n".join(map(get_message_text, upstream_request.messages))
        hints.append(hint := [None, *re.findall(r"intact via (.*?)\.[\] ]", text)][-1] or "`false`")
        if hint.startswith("`"):
            return client.script.make_call("exec_command", {"cmd": hint.strip("`"), "yield_time_ms": 30_000})
        return client.script.make_call(*client.build_recall_call({"id": hint.split('"')[1]}))

    hints, client.run_options, client.model = [], run_options, model
    client.use_default_sandbox()
    client.environ["PATH"] = f"{installation.INSTALL_DIRECTORY}/node/bin:{os.defpath}"
    client.daemon.configure(SMALL_WATERLINE_CONFIG)
    client.script.queue_build_calls(range(18))
    client.script.replies.append(follow_hint)
    assert DONE in (await client.send_prompt(TASK)).text
    await assert_proxied_without_errors(client, provider)
    assert "built part 249" in get_message_text([m for m in provider.last.messages if m["role"] == "tool"][-1])
    assert hints[0].startswith("`acsd recall") != uses_tool
