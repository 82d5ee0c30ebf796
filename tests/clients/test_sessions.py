import asyncio
import re

import pytest

from tests.clients.drivers import KEY
from tests.clients.script import DONE, SUMMARY, SUMMARY_REQUEST_PATTERN, TASK
from tests.support.messages import get_message_text, make_assistant_message

AGENTS = ["claude", "codex", "gemini", "opencode", "opencode2", "pi", "openclaw"]


def parametrize_clients(*names):
    return pytest.mark.parametrize("client", names, indirect=True)


async def assert_proxied_without_errors(client, provider):
    """Assert that every call passed through acsd with the client's key, with no rejection and no fault."""
    assert [upstream_request.fault for upstream_request in provider.received if upstream_request.fault] == []
    assert all(
        any(KEY in upstream_request.headers.get(name, "") for name in ("authorization", "x-api-key", "x-goog-api-key"))
        for upstream_request in provider.received
    )
    assert len(client.daemon.query_rows("SELECT * FROM calls")) == len(provider.received)
    assert (await client.daemon.run_cli("status", "--json")).json()["faults"] == {}


def find_cache_misses(requests):
    """Return the indexes of the `requests` that read under 95% of the previous prompt from the cache."""
    return [n for n in range(1, len(requests)) if requests[n].cached < 0.95 * requests[n - 1].tokens]


def count_trims(client):
    return len(client.daemon.query_rows("SELECT * FROM steps WHERE event IN ('priced', 'cold', 'waterline', 'window')"))


@parametrize_clients("claude", "codex", "gemini", "opencode", "opencode2", "pi", "qwen", "aider", "mini")
async def test_run_proxies_first_call(client, provider):
    result = await client.send_prompt(TASK)
    assert DONE in result.text
    assert client.script.main_requests[0].contains_text(TASK)
    await assert_proxied_without_errors(client, provider)


@parametrize_clients("qwen", "aider", "mini", "hermes", "cline")
async def test_printed_steps_configure_client(client, provider):
    await client.daemon.start()
    await client.connect()
    assert DONE in (await client.send_prompt(TASK, launch_mode="direct")).text
    await assert_proxied_without_errors(client, provider)


@parametrize_clients(*AGENTS)
async def test_long_session_is_trimmed_survives_restart_and_recalls_stub(client, provider):
    def recall_last_stub(upstream_request):
        ids = re.findall(r"\d+ lines.*?\b([0-9a-f]{10})\b", "\n".join(map(get_message_text, upstream_request.messages)))
        return script.make_call(*client.build_recall_call({"id": ids[-1] if ids else "none"}))

    async def restart_during_pause():
        while not client_task.done() and not (client.work_directory / "paused").exists():
            await asyncio.wait([client_task], timeout=0.1)
        assert (await client.daemon.run_cli("restart")).code == 0
        (client.work_directory / "go-on").touch()
        return len(script.main_requests), count_trims(client)

    script = client.script
    (client.work_directory / "pause").write_text("touch paused; until [ -e go-on ]; do sleep 0.1; done; echo resumed")
    if client.shortens_results:
        client.daemon.configure("[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 55000")
    script.queue_build_calls(range(45))
    script.replies.append(script.make_shell_call("sh pause"))
    script.queue_build_calls(range(45, 47))
    script.replies.append(recall_last_stub)
    client_task = asyncio.create_task(client.send_prompt(TASK))
    restart_index, trims_before_restart = await restart_during_pause()
    assert DONE in (await client_task).text

    await assert_proxied_without_errors(client, provider)
    assert trims_before_restart >= 1
    if not client.shortens_results:
        assert len(find_cache_misses(script.main_requests)) <= count_trims(client), "only a trim may cause a cache miss"
    assert script.main_requests[restart_index].contains_text("acsd archived")
    for number, upstream_request in enumerate(script.main_requests[1:46]):
        assert upstream_request.contains_text(TASK) and upstream_request.contains_text(
            f"harbour target {number} built part 249"
        )
    recalled = [m for m in script.main_requests[-1].messages if m["role"] == "tool"][-1]
    assert "built part 249" in get_message_text(recalled)
    assert len(client.daemon.query_rows("SELECT DISTINCT album FROM calls WHERE input_tokens > 5000")) == 1


@parametrize_clients(*AGENTS)
async def test_sub_agent_does_not_change_main_album(client, provider):
    script = client.script
    if not client.sub_agent_calls:
        pytest.skip(f"{client.name} has no sub-agents")
    script.queue_build_calls(range(1, 4))
    script.replies.extend(script.make_call(*step) for step in client.sub_agent_calls)
    (client.work_directory / "pause").write_text("until [ -e reported ]; do sleep 0.1; done")
    script.replies.append(script.make_shell_call("sh pause"))
    script.queue_build_calls([4])
    async with client.enable_sub_agents():
        await client.send_prompt(TASK)
    await assert_proxied_without_errors(client, provider)
    assert len(script.sub_agent_requests) == 2 and script.sub_agent_requests[1].contains_text(
        "harbour target 0 built part 249"
    )
    assert len(client.daemon.query_rows("SELECT * FROM calls WHERE lane = 'sub'")) == 2
    assert not any(
        upstream_request.contains_text("harbour target 0 built") for upstream_request in script.main_requests
    )
    assert find_cache_misses(script.main_requests) == []


@parametrize_clients(*AGENTS)
async def test_album_continues_after_compaction(client, provider):
    script = client.script
    client.set_compaction_threshold(60_000)
    client.daemon.configure("[waterline]\npolicy = 'fixed'")
    script.queue_build_calls(range(22))
    if client.name == "gemini":
        # It sends no session id, so only a kept tail links its summary, and a tail starts at a user message.
        script.replies.insert(-1, make_assistant_message("One log is left."))
        client.set_compaction_threshold(1_000_000)
        await client.send_prompt(TASK)
        await client.send_prompt("Read it.", resume=True)
        client.set_compaction_threshold(60_000)
    else:
        await client.send_prompt(TASK)
    script.queue_build_calls(range(22, 24))
    await client.send_prompt("Go on.", resume=True)
    await assert_proxied_without_errors(client, provider)
    compactions = client.daemon.query_rows("SELECT * FROM steps WHERE event = 'compaction'")
    # One compaction may make several consecutive summary requests.
    summary_positions = {
        sum(main.number < upstream_request.number for main in script.main_requests)
        for upstream_request in script.summary_requests
    }
    assert 1 <= len(compactions) <= len(summary_positions) <= 3, "the client must not compact again immediately"
    compacted_requests = [
        upstream_request for upstream_request in script.main_requests if upstream_request.contains_text(SUMMARY)
    ]
    assert compacted_requests[-1] is script.main_requests[-1] and compacted_requests[-1].contains_text(
        "harbour target 23 built part 249"
    )
    assert all(
        upstream_request.contains_text(TASK) and upstream_request.contains_text("acsd archived")
        for upstream_request in compacted_requests
    )
    assert not any(
        SUMMARY_REQUEST_PATTERN.search(get_message_text(message))
        for upstream_request in compacted_requests
        for message in upstream_request.messages
    )
    assert len(find_cache_misses(compacted_requests)) < len(compactions)


@parametrize_clients("claude", "codex")
async def test_session_with_bound_reasoning_recovers_from_overflow(client, provider):
    """The provider's context window is smaller than the client and acsd assume, which forces a trim."""
    client.model, provider.signs_reasoning, provider.window = None, True, 90_000
    client.environ["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = "8000"
    client.script.queue_build_calls(range(40))
    assert DONE in (await client.send_prompt(TASK)).text
    assert len(client.script.main_requests) == 41 and not client.script.summary_requests
    assert [
        upstream_request.fault for upstream_request in provider.received if "bound" in (upstream_request.fault or "")
    ] == []
    assert count_trims(client) >= 1


@pytest.mark.parametrize("settings", ["", 'auth_token_env = "LOCK"'], ids=["open", "locked"])
@parametrize_clients("codex")
async def test_codex_built_in_provider_falls_back_from_websocket_without_retry(client, provider, settings):
    client.environ["LOCK"] = client.daemon.environ["LOCK"] = "a-long-random-text"
    client.daemon.configure(settings)
    client.use_built_in_provider()
    client.add_toml_settings(f'openai_base_url = "{provider.url}"')
    result = await client.send_prompt(TASK)
    assert DONE in result.text and "Reconnecting" not in result.text
    await assert_proxied_without_errors(client, provider)


@pytest.mark.parametrize("api", ["anthropic-messages", "openai-responses", "google-generative-ai"])
@parametrize_clients("pi")
async def test_pi_plugin_reroutes_each_api(client, provider, api):
    version = {"anthropic-messages": "", "google-generative-ai": "/v1beta"}.get(api, "/v1")
    client.set_base_url(provider.url.removesuffix("/v1") + version, api)
    client.script.queue_build_calls(range(2))
    assert DONE in (await client.send_prompt(TASK)).text
    await assert_proxied_without_errors(client, provider)


@pytest.mark.parametrize("package", ["@ai-sdk/google", "@ai-sdk/openai", "@ai-sdk/anthropic"])
@parametrize_clients("opencode", "opencode2")
async def test_opencode_plugin_reroutes_each_api(client, provider, package):
    options = {"baseURL": provider.url + "beta" * package.endswith("google")}
    client.merge_settings(
        ".config/opencode/opencode.json", {"provider": {"scripted": {"npm": package, "options": options}}}
    )
    assert DONE in (await client.send_prompt(TASK)).text
    await assert_proxied_without_errors(client, provider)


@parametrize_clients("gemini")
async def test_gemini_runs_with_only_api_key_and_leaves_settings_unchanged(client, provider):
    client.write_file(".gemini/settings.json", settings := '{"privacy": {"usageStatisticsEnabled": false}}')
    assert DONE in (await client.send_prompt(TASK)).text
    await assert_proxied_without_errors(client, provider)
    assert (client.home / ".gemini/settings.json").read_text() == settings


@parametrize_clients("claude", "codex", "gemini", "opencode2")
async def test_budget_stops_agent_and_closing_line_says_how_to_continue(client, provider):
    client.daemon.configure("[budget.session]\ntokens = 1")
    result = await client.send_prompt(TASK, expects_success=False)
    assert not provider.received
    assert "acsd budget" in result.stderr.splitlines()[-1] and "acsd connect" not in result.stderr


@parametrize_clients("claude", "codex", "gemini", "opencode", "opencode2", "pi")
async def test_run_supplies_access_token(client, provider):
    client.environ["LOCK"] = client.daemon.environ["LOCK"] = "a-long-random-text"
    client.daemon.configure('auth_token_env = "LOCK"')
    assert DONE in (await client.send_prompt(TASK)).text
    assert "a-long-random-text" not in str(provider.last.headers)
    await assert_proxied_without_errors(client, provider)
