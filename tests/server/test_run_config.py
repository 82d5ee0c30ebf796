import pytest

from acsd.server import run_config
from tests.support.agent import KEY
from tests.support.messages import make_user_message
from tests.support.provider import Provider


@pytest.fixture
async def run_provider():
    async with Provider() as run_provider:
        yield run_provider


@pytest.fixture
def register_run(daemon, http_client):
    async def register_run(upstream, run="r1", status=200):
        options = {"params": {"upstream": upstream}, "headers": daemon.admin_headers}
        async with http_client.post(f"{daemon.url}/admin/runs/{run}", **options) as response:
            assert response.status == status
            return (await response.json())["path"] if status == 200 else await response.text()

    return register_run


@pytest.fixture
def send_call(daemon, http_client, api):
    async def send_call(path, headers=None, **fields):
        options = {
            "json": api.build_request([make_user_message("Hello")], **fields),
            "headers": api.build_auth_headers(KEY) | (headers or {}),
        }
        async with http_client.post(f"{daemon.url}{path}/v1{api.get_path(options['json'])}", **options) as response:
            await response.read()
            return response.status

    return send_call


async def test_run_uses_registered_provider_and_client_key(daemon, provider, run_provider, register_run, send_call):
    daemon.configure(
        '[upstream]\napi_key = "sk-configured"\nheaders = {x-team = "sk-header"}\n'
        '[models.routes]\nalias = {model = "test-model", api_key = "sk-routed"}'
    )
    path = await register_run(run_provider.url)
    assert [await send_call(path), await send_call(path, model="alias")] == [200, 200]
    assert not provider.received
    for upstream_request in run_provider.received:
        assert upstream_request.model == "test-model"
        assert [value.removeprefix("Bearer ") for value in upstream_request.headers.values() if "sk-" in value] == [KEY]
    assert daemon.query_rows("SELECT DISTINCT run_id FROM calls") == [{"run_id": "r1"}]


async def test_run_key_is_not_sent_to_configured_providers(daemon, provider, run_provider, register_run, send_call):
    daemon.configure(
        f'[models.providers.test]\nbase_url = "{provider.url}"\nforward_client_key = true\n'
        f'[models.providers.keyed]\nbase_url = "{provider.url}"\napi_key = "sk-configured"\n'
        '[models.routes]\nalias = "test"'
    )
    path = await register_run(run_provider.url)
    for model in ("test-model", "alias", "keyed-model"):
        assert await send_call(path, model=model) == 200
    assert [upstream_request.model for upstream_request in run_provider.received] == ["test-model", "alias"]
    assert provider.last.model == "keyed-model" and KEY not in str(provider.last.headers)


async def test_run_paths_are_per_provider_and_survive_restart(daemon, provider, run_provider, register_run, send_call):
    paths = [await register_run(url) for url in (provider.url, run_provider.url, f"{provider.url}/")]
    assert paths == ["/run/r1", "/run/r1.1", "/run/r1"]
    await daemon.restart()
    assert await send_call(paths[1]) == 200
    assert (len(provider.received), len(run_provider.received)) == (0, 1)
    assert daemon.query_rows("SELECT run_id FROM calls") == [{"run_id": "r1"}]


async def test_config_change_applies_to_existing_run(daemon, run_provider, register_run, send_call):
    path = await register_run(run_provider.url)
    await send_call(path)
    daemon.configure('[models.routes]\ntest-model = {model = "renamed"}')
    await send_call(path)
    assert [upstream_request.model for upstream_request in run_provider.received] == ["test-model", "renamed"]


async def test_unknown_run_is_rejected(provider, register_run, send_call):
    await register_run(provider.url)
    assert [await send_call(f"/run/{run_path}") for run_path in ("r2", "r1.1", "r1.0", "r1.99999999999999999999")] == [
        400
    ] * 4
    assert not provider.received


async def test_daemon_url_as_upstream_resolves_to_final_upstream(
    daemon, provider, run_provider, register_run, send_call
):
    assert await send_call(await register_run(f"{daemon.url}/v1".replace("127.0.0.1", "localhost"))) == 200
    outer_path = await register_run(run_provider.url, "outer")
    assert await send_call(await register_run(f"{daemon.url}{outer_path}/v1", "inner")) == 200
    assert (len(provider.received), len(run_provider.received)) == (1, 1)
    assert daemon.query_rows("SELECT run_id FROM calls") == [{"run_id": "r1"}, {"run_id": "inner"}]


async def test_chatgpt_account_header_selects_chatgpt_upstream(
    monkeypatch, provider, run_provider, register_run, send_call
):
    monkeypatch.setitem(run_config.PRESETS, "openai", run_config.PRESETS["openai"]._replace(base_url=provider.url))
    monkeypatch.setattr(run_config, "CHATGPT_URL", run_provider.url)
    path = await register_run("openai")
    await send_call(path)
    await send_call(path, {"chatgpt-account-id": "account"})
    assert len(provider.received) == 1
    assert [upstream_request.headers["chatgpt-account-id"] for upstream_request in run_provider.received] == ["account"]


async def test_run_registration_requires_admin_token(daemon, provider, http_client):
    async with http_client.post(f"{daemon.url}/admin/runs/r1", params={"upstream": provider.url}) as response:
        assert response.status == 401


@pytest.mark.parametrize(
    "url", ["http://me:sk-secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=sk-secret", "sk-secret", ""]
)
async def test_url_that_may_contain_key_is_neither_stored_nor_quoted(daemon, register_run, url):
    assert "sk-secret" not in await register_run(url, status=400)
    assert daemon.query_rows("SELECT * FROM run_upstreams") == []
