"""Upstream selection by model name, and the API key that each upstream receives."""

import pytest

from acsd.config.loading import ConfigSources
from acsd.config.presets import PRESETS
from acsd.upstream.routing import resolve_route
from tests.support.agent import KEY
from tests.support.messages import make_user_message
from tests.support.provider import Provider

ROUTES = """
[models.providers.zhipu]
base_url = "http://127.0.0.1:1/short"
[models.providers.zhipu-coding]
base_url = "http://127.0.0.1:1/long"
[models.routes]
"fast" = "zhipu"
"zhipu/old" = { provider = "zhipu-coding", model = "glm-4.5" }
"local" = { base_url = "http://127.0.0.1:1/inline", model = "qwen" }
"alias" = { model = "real" }
"""


def load_route(tmp_path, model, toml="", upstream=None, **environ):
    (tmp_path / "c.toml").write_text(toml)
    environ["ACS_CONFIG"] = str(tmp_path / "c.toml")
    return resolve_route(model, ConfigSources(environ, upstream).load_config(), environ)


@pytest.mark.parametrize(
    ("model", "path", "sent_model"),
    [
        ("zhipu", "/short", "zhipu"),
        ("zhipu/glm", "/short", "zhipu/glm"),
        ("zhipu:glm", "/short", "zhipu:glm"),
        ("zhipu-coding-max", "/long", "zhipu-coding-max"),
        ("zhipuish", "/default", "zhipuish"),
        ("fast", "/short", "fast"),
        ("zhipu/old", "/long", "glm-4.5"),
        ("local", "/inline", "qwen"),
        ("alias", "/default", "real"),
    ],
)
def test_route_precedence_is_exact_then_longest_prefix_then_default(tmp_path, model, path, sent_model):
    route = load_route(tmp_path, model, ROUTES, "http://127.0.0.1:1/default")
    assert (route.base_url.path, route.model) == (path, sent_model)


@pytest.mark.parametrize("name", PRESETS)
def test_preset_supplies_url_and_key_variable(tmp_path, name):
    route = load_route(tmp_path, "m", upstream=name, **{f"{name.upper()}_API_KEY": "k"})
    assert str(route.build_url("/chat/completions")) == f"{PRESETS[name].base_url}/chat/completions"
    assert route.api_key == (None if name == "ollama" else "k")


@pytest.mark.parametrize(
    ("base", "url"),
    [
        ("https://api.anthropic.com", "https://api.anthropic.com/v1/messages?beta=true"),
        ("deepseek", "https://api.deepseek.com/anthropic/v1/messages?beta=true"),
        ("https://api.z.ai/api/anthropic", "https://api.z.ai/api/anthropic/v1/messages?beta=true"),
        ("http://127.0.0.1:1/v1/chat/completions?tenant=a", "http://127.0.0.1:1/v1/messages?tenant=a&beta=true"),
    ],
)
def test_messages_url_uses_provider_base_path(tmp_path, base, url):
    assert str(load_route(tmp_path, "m", upstream=base).build_url("/messages", "beta=true")) == url


def test_configured_key_is_not_used_for_overridden_upstream(tmp_path):
    toml = "[upstream]\nbase_url = 'https://api.deepseek.com/v1'\napi_key = 'file'"
    assert [load_route(tmp_path, "m", toml, name).api_key for name in ("deepseek", "openai")] == ["file", None]
    assert load_route(tmp_path, "m", toml, ACS_UPSTREAM_API_KEY="env").api_key == "file"
    assert load_route(tmp_path, "m", "", "openai", ACS_UPSTREAM_API_KEY="env").api_key == "env"


@pytest.mark.parametrize(
    ("settings", "key"), [("", None), ("forward_client_key = true", KEY), ("api_key = 'sk-own'", "sk-own")]
)
async def test_client_key_is_forwarded_only_when_allowed(agent, settings, key):
    async with Provider() as other_provider:
        agent.daemon.configure(
            f"[models.providers.other]\nbase_url = '{other_provider.url}'\nheaders = {{ x-team = 'a' }}\n{settings}"
        )
        body = agent.api.build_request([make_user_message("Hi.")], model="other-m")
        async with agent.post(body, headers={"cookie": KEY}, path=f"{agent.api.get_path(body)}?key={KEY}") as response:
            assert response.status == 200
    received_text = f"{other_provider.last.headers} {other_provider.last.path}"
    assert {candidate for candidate in (KEY, "sk-own") if candidate in received_text} == ({key} if key else set())
    assert other_provider.last.headers["x-team"] == "a"
    if key:
        assert agent.api.build_auth_headers(key).items() <= other_provider.last.headers.items()


async def test_oauth_headers_reach_default_upstream_unchanged(agent):
    headers = {"authorization": "Bearer eyJtoken", "chatgpt-account-id": "account", "session-id": "s"}
    assert headers.items() <= (await agent.send_request([make_user_message("Hi.")], headers=headers)).headers.items()


async def test_model_alias_changes_only_model_field(agent):
    agent.daemon.configure("[models.routes]\nalias = { model = 'real' }")
    upstream_request = await agent.send_request([make_user_message("Hi.")], model="alias", seed=2**70)
    assert upstream_request.body == agent.api.build_request([make_user_message("Hi.")], model="real", seed=2**70)


async def test_missing_upstream_or_key_returns_actionable_error(agent):
    del agent.daemon.environ["ACS_UPSTREAM_BASE_URL"]
    agent.daemon.configure("[models.providers.other]\nbase_url = 'http://127.0.0.1:1'\napi_key_env = 'OTHER_KEY'")
    for model, status, expected_text in (("any", 400, "--upstream"), ("other/m", 401, "OTHER_KEY")):
        async with agent.post([make_user_message("Hi.")], model=model) as response:
            assert response.status == status
            assert expected_text in (await response.json())["error"]["message"]
    assert not agent.daemon.query_rows("SELECT id FROM albums")


async def test_connected_client_needs_no_default_upstream(daemon, provider, http_client):
    del daemon.environ["ACS_UPSTREAM_BASE_URL"]
    daemon.configure(f'[clients]\ncodex = "{provider.url}"')
    calls = [("GET", "/models", None), ("GET", "/files", None), ("POST", "/responses", {"model": "o3", "input": "Hi."})]
    for method, path, body in calls:
        async with http_client.request(method, f"{daemon.url}/run/codex/v1{path}", json=body) as response:
            assert response.status == 200
    assert [request.path for request, _ in provider.relayed] == ["/v1/models", "/v1/files"]
    assert provider.last.model == "o3"
