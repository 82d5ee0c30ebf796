"""Tests of access control."""

import pytest

from acsd.config.loading import ConfigSources
from acsd.errors import UserError
from tests.support.agent import KEY
from tests.support.messages import make_session, make_user_message

TOKEN = "a-long-random-text"


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://example.com"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "example.com"},
        {"host": "127.0.0.1.example.com"},
        {"host": "192.0.2.1"},
    ],
    ids=str,
)
async def test_foreign_origin_or_host_is_rejected_on_every_route(chat, headers):
    for method, path in (
        ("POST", "/v1/chat/completions"),
        ("GET", "/v1/models"),
        ("POST", "/reset"),
        ("GET", "/health"),
    ):
        async with chat.http_client.request(method, chat.daemon.url + path, headers=headers) as response:
            assert response.status == 403
    assert not chat.provider.received and not chat.provider.relayed


async def test_loopback_names_and_allowed_hosts_are_accepted(chat):
    chat.daemon.configure("allowed_hosts = ['host.docker.internal']")
    for host in ("localhost:1", "[::1]:1", "Host.Docker.Internal"):
        await chat.send_request([make_user_message("Hi.")], headers={"host": host, "origin": f"http://{host}"})


async def test_admin_routes_require_owner_only_token(chat):
    daemon = chat.daemon
    for headers, status in (({}, 401), ({"x-acs-token": "wrong"}, 401), (daemon.admin_headers, 200)):
        async with chat.http_client.get(f"{daemon.url}/admin/status", headers=headers) as response:
            assert response.status == status
    assert [
        path.stat().st_mode & 0o077 for path in (daemon.state_directory.path, daemon.state_directory.path / "token")
    ] == [0, 0]


async def test_access_token_is_required_except_for_health_and_not_forwarded(agent):
    agent.daemon.environ["SECRET"] = TOKEN
    agent.daemon.configure("auth_token_env = 'SECRET'")
    for path, status in (("/health", 200), ("/state", 401), ("/v1/models", 401)):
        async with agent.http_client.get(agent.daemon.url + path) as response:
            assert response.status == status
    async with agent.post([make_user_message("Hi.")]) as response:
        assert response.status == 401
    assert TOKEN not in str((await agent.send_request([make_user_message("Hi.")], key=TOKEN)).headers)
    upstream_headers = str(
        (await agent.send_request([make_user_message("Hi.")], headers={"x-acs-token": TOKEN})).headers
    )
    assert KEY in upstream_headers and TOKEN not in upstream_headers


@pytest.mark.parametrize(
    ("toml", "expected_message"), [("", "needs auth_token_env"), ("auth_token_env = 'UNSET'", "set that variable")]
)
def test_non_loopback_host_requires_access_token(tmp_path, toml, expected_message):
    (tmp_path / "c.toml").write_text(toml)
    with pytest.raises(UserError, match=expected_message):
        ConfigSources({"ACS_CONFIG": str(tmp_path / "c.toml"), "ACS_HOST": "0.0.0.0"}).load_config()


async def test_api_keys_are_never_written_to_disk(agent):
    agent.daemon.configure("[upstream]\napi_key = 'sk-configured'\n[logging]\ndebug_dump_next = true")
    await agent.send_conversation(make_session("Go.", count=2))
    stored_bytes = b"".join(path.read_bytes() for path in agent.daemon.state_directory.path.iterdir() if path.is_file())
    assert b"Go." in stored_bytes and KEY.encode() not in stored_bytes and b"sk-configured" not in stored_bytes
