"""Tests of subscription sign-ins, with dummy tokens that only the mock provider receives."""

import base64
import json
from datetime import UTC, datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from acsd.shaping import recap
from tests.clients.script import DONE, RULE, SUMMARY, TASK
from tests.clients.test_sessions import count_trims, find_cache_misses, parametrize_clients
from tests.support.apis import RESPONSES
from tests.support.messages import get_message_text, make_assistant_message


def sign_in_to_chatgpt(client, provider):
    account = {"chatgpt_account_id": "dummy-account", "chatgpt_plan_type": "pro"}
    claims = json.dumps({"exp": 1 << 32, "https://api.openai.com/auth": account}).encode()
    token = f"eyJhbGciOiJub25lIn0.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.dummy"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "dummy-account"}
    now = datetime.now(UTC).isoformat()
    client.merge_settings(".codex/auth.json", {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": now})
    client.use_built_in_provider()
    del client.environ["CODEX_API_KEY"], client.environ["OPENAI_API_KEY"]
    client.add_toml_settings(f'openai_base_url = "{provider.url}"\nchatgpt_base_url = "{provider.url}/account"')
    return token


@parametrize_clients("codex")
async def test_codex_subscription_session_is_trimmed_and_compacted_by_provider(client, provider):
    async def handle_compaction(request):
        if not request.path.endswith("/responses"):
            return web.Response(status=404)
        if provider.last.body["input"][-1]["type"] != "compaction_trigger":
            return None
        compaction_requests.append(provider.last)
        item = {"type": "compaction", "encrypted_content": "sealed-summary"}
        reply = RESPONSES.build_reply(make_assistant_message("unused"), provider.last) | {"output": [item]}
        events = [
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": reply},
        ]
        return web.Response(
            text="".join(f"data: {json.dumps(e)}\n\n" for e in events), content_type="text/event-stream"
        )

    compaction_requests, provider.override = [], handle_compaction
    token = sign_in_to_chatgpt(client, provider)
    client.model = "gpt-5.5"
    client.script.queue_build_calls(range(35))
    await client.send_prompt(TASK)
    assert count_trims(client) >= len(find_cache_misses(client.script.main_requests)) >= 1
    client.set_compaction_threshold(30_000)
    client.script.queue_build_calls([35])
    assert DONE in (await client.send_prompt("Go on.", resume=True)).text

    assert len(compaction_requests) == 1 and compaction_requests[0].contains_text("acsd archived")
    assert provider.last.contains_text("sealed-summary") and not provider.last.contains_text("harbour target 34")
    for upstream_request in provider.received:
        assert (upstream_request.headers["authorization"], upstream_request.headers["chatgpt-account-id"]) == (
            f"Bearer {token}",
            "dummy-account",
        )
        assert not upstream_request.fault
    assert len(client.daemon.query_rows("SELECT * FROM calls")) == len(provider.received)


def sign_in_to_claude(client, provider):
    client.write_file(".claude/settings.json", "{}")
    client.environ |= {
        "ANTHROPIC_BASE_URL": provider.url.removesuffix("/v1"),
        "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat-dummy",
    }


@parametrize_clients("claude")
async def test_claude_subscription_token_is_forwarded(client, provider):
    sign_in_to_claude(client, provider)
    client.script.queue_build_calls(range(2))
    assert DONE in (await client.send_prompt(TASK)).text
    assert provider.last.headers["authorization"] == "Bearer sk-ant-oat-dummy"
    assert "oauth" in provider.last.headers["anthropic-beta"]
    assert "mcp__acsd__recall" in provider.last.api.get_tool_names(provider.last.body)
    assert len(client.daemon.query_rows("SELECT DISTINCT album FROM calls")) == 1


@pytest.mark.parametrize("launch_mode", ["run", "direct"])
@parametrize_clients("claude")
async def test_claude_subscription_body_is_unchanged_and_hook_adds_recap(client, provider, http_client, launch_mode):
    async def record_and_forward(request):
        sent_bodies.append(await request.content.read())
        url = acsd_url + request.path_qs
        async with http_client.request(request.method, url, data=sent_bodies[-1], headers=request.headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    sign_in_to_claude(client, provider)
    user_hook = {"hooks": [{"type": "command", "command": "echo My own hook ran."}]}
    client.merge_settings(".claude/settings.json", {"hooks": {"SessionStart": [user_hook]}})
    client.model, provider.signs_reasoning, sent_bodies = None, True, []
    client.set_compaction_threshold(60_000)
    client.script.queue_build_calls(range(22))
    async with RawTestServer(record_and_forward) as recorder:
        if launch_mode == "direct":
            await client.connect()
            acsd_url = f"{client.daemon.url}/run/claude"
            client.merge_settings(".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": str(recorder.make_url(""))}})
        assert DONE in (await client.send_prompt(f"{TASK} {RULE}", launch_mode=launch_mode)).text
    if launch_mode == "direct":
        assert [body for body in sent_bodies if body] == [request.raw for request in provider.received]
    last_prompt = "\n".join(map(get_message_text, provider.last.messages))
    assert SUMMARY in last_prompt and RULE in last_prompt and "own hook ran" in last_prompt
    assert last_prompt.count(recap.START_TAG) == 1
