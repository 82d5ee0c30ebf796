"""Another user of the machine needs the token to spend a configured key, or to use /state and /reset."""

import os
import socket
import sys

import aiohttp
import pytest

from acsd.server import peer
from tests.support.agent import Agent
from tests.support.messages import make_user_message

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the user of a TCP peer")

OTHER_UID = 65534
HELLO = [make_user_message("Hello.")]


@pytest.fixture
def create_foreign_socket(monkeypatch):
    """Return a function that creates a socket of a user other than the daemon's."""
    is_root = os.geteuid() == 0
    if not is_root:
        monkeypatch.setattr(os, "geteuid", lambda: OTHER_UID)

    def create_socket(family=socket.AF_INET):
        new_socket = socket.socket(family)
        if is_root:
            os.fchown(new_socket.fileno(), OTHER_UID, -1)
        return new_socket

    return create_socket


@pytest.fixture
async def other_user(chat, create_foreign_socket):
    connector = aiohttp.TCPConnector(socket_factory=lambda _: create_foreign_socket())
    async with aiohttp.ClientSession(connector=connector) as session:
        yield Agent(chat.api, chat.daemon, chat.provider, session)


@pytest.mark.parametrize("setting", ['api_key = "sk-configured"', 'headers = {x-key = "sk-configured"}'])
async def test_other_user_needs_token_for_configured_credentials(other_user, setting):
    daemon, provider = other_user.daemon, other_user.provider
    daemon.configure(f"[upstream]\n{setting}")
    await other_user.send_request(HELLO, temperature=0, headers=daemon.admin_headers)
    async with other_user.post(HELLO, temperature=0) as response:
        assert response.status == 401
    for method, path in (("GET", "/v1/models"), ("GET", "/state"), ("POST", "/reset")):
        async with other_user.http_client.request(method, daemon.url + path) as response:
            assert response.status == 401
    assert len(provider.received) == 1 and not provider.relayed


async def test_other_user_may_use_own_key_and_token_is_not_forwarded(other_user):
    await other_user.send_request(HELLO)
    token = other_user.daemon.state_directory.read_token()
    assert token not in str((await other_user.send_request(HELLO, key=token)).headers)
    url = f"{other_user.daemon.url}/state"
    async with other_user.http_client.get(url, headers=other_user.daemon.admin_headers) as response:
        assert response.status == 200


@pytest.mark.parametrize("has_netlink", [True, False])
@pytest.mark.parametrize(
    ("server_host", "client_host"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_peer_is_identified_and_closed_socket_is_not_taken_for_root(
    request, monkeypatch, has_netlink, server_host, client_host
):
    server_family, client_family = (
        socket.AF_INET6 if ":" in host else socket.AF_INET for host in (server_host, client_host)
    )
    if not has_netlink:
        monkeypatch.setattr(peer, "_query_netlink", lambda *_: None)
    try:
        listener = socket.create_server((server_host, 0), family=server_family)
    except OSError:
        pytest.skip("IPv6 is disabled")

    def check_peer(client):
        """Return the result while `client` is open, and after it has closed."""
        client.connect((client_host, listener.getsockname()[1]))
        connection, peer_address = listener.accept()
        with connection:
            with client:
                result_while_open = peer.is_other_user(connection.getsockname(), peer_address)
            return result_while_open, peer.is_other_user(connection.getsockname(), peer_address)

    with listener:
        assert check_peer(socket.socket(client_family)) == (False, True)
        assert check_peer(request.getfixturevalue("create_foreign_socket")(client_family)) == (True, True)
