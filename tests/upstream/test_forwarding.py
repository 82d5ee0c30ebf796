"""Upstream connections: proxies, TLS verification, redirects, cookies and pooling."""

import asyncio
import base64
import itertools
import ssl
import struct
from contextlib import suppress
from socket import SO_LINGER, SOL_SOCKET

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import unused_port
from yarl import URL

from acsd.errors import ProxyError
from acsd.upstream import forwarding, pool
from acsd.upstream.tls import CA_VARIABLES
from tests.support.agent import KEY, Agent
from tests.support.apis import CHAT
from tests.support.calls import read_ledger, try_request
from tests.support.daemon import wait_until
from tests.support.messages import make_user_message
from tests.support.provider import Provider

HELLO = [make_user_message("Hello.")]


async def post_request(session, url):
    """Send an empty POST and return its status, once its connection has been released."""
    try:
        async with await forwarding.send_request(session, "POST", URL(url), {}, None, 60_000) as response:
            await response.read()
    except ProxyError as error:
        return error.status
    await asyncio.sleep(0.01)
    return response.status


@pytest.fixture
async def secure_provider(daemon_process, tmp_path):
    """The daemon's upstream, with a TLS certificate that the daemon trusts through SSL_CERT_FILE."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    provider = Provider()
    runner = web.AppRunner(provider.app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    provider.port = runner.addresses[0][1]
    daemon_process.environ["ACS_UPSTREAM_BASE_URL"] = f"https://127.0.0.1:{provider.port}/v1"
    daemon_process.environ["SSL_CERT_FILE"] = str(tmp_path / "authority.pem")
    yield provider
    await daemon_process.kill()
    await runner.cleanup()


@pytest.fixture
async def tunnel(secure_provider):
    """An HTTPS proxy that connects only to the provider. `connect_requests` records each CONNECT request."""

    async def copy_stream(reader, writer):
        with suppress(ConnectionError):
            while chunk := await reader.read(65536):
                writer.write(chunk)
        writer.close()

    async def handle_connection(reader, writer):
        server.connect_requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", secure_provider.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    server.connect_requests, server.address = [], f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield server
    server.close()


async def test_https_proxy_tunnels_request_without_exposing_key(daemon_process, secure_provider, tunnel, http_client):
    daemon_process.environ["HTTPS_PROXY"] = f"http://me:secret@{tunnel.address}"
    await daemon_process.start()
    upstream_request = await Agent(CHAT, daemon_process, secure_provider, http_client).send_request(HELLO, stream=True)
    (connect_request,) = tunnel.connect_requests
    assert connect_request.startswith(f"CONNECT 127.0.0.1:{secure_provider.port} ")
    assert base64.b64encode(b"me:secret").decode() in connect_request and KEY not in connect_request
    assert "proxy-authorization" not in upstream_request.headers


async def test_no_proxy_bypasses_proxy(daemon_process, secure_provider, tunnel, http_client):
    daemon_process.environ |= {"HTTPS_PROXY": tunnel.address, "NO_PROXY": "127.0.0.1"}
    await daemon_process.start()
    await Agent(CHAT, daemon_process, secure_provider, http_client).send_request(HELLO)
    assert tunnel.connect_requests == []


async def test_unreachable_proxy_error_omits_password(daemon_process, secure_provider, http_client):
    daemon_process.environ["HTTPS_PROXY"] = f"http://me:secret@127.0.0.1:{unused_port()}"
    await daemon_process.start()
    outcome = await try_request(Agent(CHAT, daemon_process, secure_provider, http_client), HELLO)
    assert outcome.status == 502 and "proxy" in outcome.message and not secure_provider.received
    assert "secret" not in outcome.message + (daemon_process.state_directory.path / "acsd.log").read_text()


async def test_untrusted_certificate_blocks_request(daemon_process, secure_provider, http_client):
    del daemon_process.environ["SSL_CERT_FILE"]
    await daemon_process.start()
    outcome = await try_request(Agent(CHAT, daemon_process, secure_provider, http_client), HELLO)
    assert outcome.status == 502 and "SSL_CERT_FILE" in outcome.message and not secure_provider.received


async def test_unreachable_upstream_returns_502_at_no_cost(agent, daemon):
    daemon.configure(f'[models.routes]\ngone = {{ base_url = "http://127.0.0.1:{unused_port()}/v1" }}')
    outcome = await try_request(agent, HELLO, model="gone")
    assert outcome.status == 502 and "cannot reach 127.0.0.1" in outcome.message
    assert [(row["status"], row["cost_usd"]) for row in read_ledger(daemon)] == [(502, 0)]


@pytest.mark.parametrize("status", [302, 307, 308])
async def test_redirect_is_not_followed(chat, daemon, provider, http_client, status):
    async def send_redirect(request):
        return web.Response(status=status, headers={"location": f"{provider.url}/elsewhere"})

    provider.override = send_redirect
    async with http_client.post(
        f"{daemon.url}/v1{CHAT.path}", json=CHAT.build_request(HELLO), allow_redirects=False
    ) as response:
        assert response.status == status
    assert provider.relayed == []


async def test_cookies_are_not_shared_between_clients(chat, daemon, provider):
    async def set_cookie(request):
        return web.json_response({}, headers={"set-cookie": "account=first"})

    daemon.configure(f'[models.routes]\nnamed = {{ base_url = "{provider.url.replace("127.0.0.1", "localhost")}" }}')
    provider.override = set_cookie
    await chat.send_request(HELLO, model="named")
    assert "cookie" not in (await chat.send_request(HELLO, model="named", key="sk-another-user")).headers


async def test_connection_pool_has_no_limit(chat, provider):
    release_event = provider.block_responses()
    calls = asyncio.gather(*(try_request(chat, HELLO, f"s{n}") for n in range(110)))
    await wait_until(lambda: len(provider.received) == 110)
    release_event.set()
    assert {outcome.status for outcome in await calls} == {200}


@pytest.mark.parametrize("variable", [name for name in CA_VARIABLES if name != "SSL_CERT_DIR"])
async def test_certificate_authority_from_client_variable_is_trusted(secure_provider, tmp_path, monkeypatch, variable):
    monkeypatch.setenv("DENO_CERT", str(tmp_path / "missing.pem"))
    monkeypatch.setenv(variable, str(tmp_path / "authority.pem"))
    async with forwarding.open_session() as session:
        assert await post_request(session, f"https://127.0.0.1:{secure_provider.port}/") == 200


@pytest.fixture
async def raw_server():
    """An HTTP server that runs `actions[n]` for its nth request: "reply" (the default), "close" or "reset".

    `connection_numbers` has the connection of each request. With `max_requests`, a connection's further requests are
    closed without being read, as by a server that closes just after a reply.
    """

    async def handle_connection(reader, writer):
        number = next(numbers)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n") and server.connection_numbers.count(number) < server.max_requests:
                action = server.actions.get(len(server.connection_numbers), "reply")
                server.connection_numbers.append(number)
                if action == "reset":
                    writer.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
                if action != "reply":
                    break
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    numbers, server = itertools.count(), await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    server.connection_numbers, server.actions, server.max_requests = [], {}, 100
    server.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
    yield server
    server.close()


async def test_connections_are_not_reused_before_server_has_kept_one_open(raw_server, monkeypatch):
    monkeypatch.setattr(pool, "PROBE_SECONDS", 3600)
    raw_server.max_requests = 1
    async with forwarding.open_session() as session:
        assert [await post_request(session, raw_server.url) for _ in range(3)] == [200] * 3


@pytest.mark.parametrize(
    ("actions", "statuses", "connection_numbers"),
    [
        ({}, [200, 200], [0, 0]),
        ({1: "reset"}, [200, 200], [0, 0, 1]),
        ({1: "close"}, [200, 502], [0, 0]),
        ({0: "reset"}, [502, 200], [0, 1]),
    ],
)
async def test_request_is_resent_only_after_idle_connection_is_reset(
    raw_server, monkeypatch, actions, statuses, connection_numbers
):
    monkeypatch.setattr(pool, "PROBE_SECONDS", 0)
    monkeypatch.setattr(forwarding, "MAX_STALE_RESET_SECONDS", 3600)
    raw_server.actions = actions
    async with forwarding.open_session() as session:
        assert [await post_request(session, raw_server.url) for _ in statuses] == statuses
    assert raw_server.connection_numbers == connection_numbers
