"""Access control. Neither a web page nor another user of the machine may spend the user's money or read their work."""

import asyncio
import ipaddress
import secrets
import socket
from functools import lru_cache
from weakref import WeakKeyDictionary

from aiohttp import web
from yarl import URL

from acsd.config.schema import is_loopback
from acsd.config.state_directory import TOKEN_HEADER
from acsd.errors import NO_RETRY_HEADERS, ProxyError
from acsd.server import peer
from acsd.server.services import Services
from acsd.shaping.identity import CREDENTIAL_HEADERS

ADMIN_PREFIX = "/admin/"
OWNER_ONLY_PATHS = ("/state", "/reset")

_is_other_user_by_transport: WeakKeyDictionary[asyncio.Transport, bool] = WeakKeyDictionary()


def check_access(request: web.Request, services: Services) -> None:
    """Raise ProxyError if `request` has a foreign Host or Origin, or lacks a token that its path requires."""
    host = request.headers.get("host", "").lower()
    if not _is_allowed_host(host, services):
        raise ProxyError(
            403, "foreign_host", "acsd does not answer to this Host. To allow it, add it to allowed_hosts."
        )
    origin = request.headers.get("origin")
    is_cross_origin = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_cross_origin or (origin is not None and origin.lower() != f"http://{host}"):
        raise ProxyError(403, "foreign_origin", "acsd does not accept requests from web pages.")
    if request.path.startswith(ADMIN_PREFIX):
        if not _has_token(request, services.admin_token):
            message = f"This route needs the `token` file of the state directory in {TOKEN_HEADER}."
            raise ProxyError(401, "no_token", message)
    elif _get_configured_token(services) and not (_is_public(request.path) or _has_any_token(request, services)):
        raise ProxyError(401, "no_token", f"Send acsd's access token as the API key, or in {TOKEN_HEADER}.")
    elif request.path in OWNER_ONLY_PATHS and is_other_user(request, services):
        message = f"acsd belongs to another user. Send the `token` file of its state directory in {TOKEN_HEADER}."
        raise ProxyError(401, "no_token", message, NO_RETRY_HEADERS)


def is_other_user(request: web.Request, services: Services) -> bool:
    """Return whether `request` has no token and comes from a user other than the daemon's own and root."""
    if (transport := request.transport) is None:
        raise ConnectionResetError
    if (is_other := _is_other_user_by_transport.get(transport)) is None:
        server_address, peer_address = map(transport.get_extra_info, ("sockname", "peername"))
        is_other = not (server_address and peer_address) or peer.is_other_user(server_address, peer_address)
        _is_other_user_by_transport[transport] = is_other
    return is_other and not _has_any_token(request, services)


def get_access_token(services: Services) -> str:
    """Return the token that a client may send as its API key, and that is therefore never forwarded."""
    return _get_configured_token(services) or services.admin_token


def _get_configured_token(services: Services) -> str | None:
    """Return the token of `auth_token_env`. A daemon listening beyond loopback keeps it until it restarts."""
    startup_config = services.startup_config
    is_exposed = not is_loopback(startup_config.host)
    variable = services.config.current.auth_token_env or (startup_config.auth_token_env if is_exposed else None)
    return services.sources.environ[variable] if variable else None


def _is_public(path: str) -> bool:
    """A browser cannot send a token when it opens a page. The dashboard's data routes check their own token."""
    return path in ("/health", "/dashboard") or path.startswith("/dashboard/")


def _has_any_token(request: web.Request, services: Services) -> bool:
    return _has_token(request, get_access_token(services)) or _has_token(request, services.admin_token)


def _has_token(request: web.Request, token: str) -> bool:
    values = [request.headers.get(name, "").removeprefix("Bearer ") for name in (TOKEN_HEADER, *CREDENTIAL_HEADERS)]
    values.append(request.query.get("key", ""))  # where Google's clients may send an API key
    return any(secrets.compare_digest(value.encode(errors="replace"), token.encode()) for value in values)


def _is_allowed_host(host: str, services: Services) -> bool:
    """An attacker can rebind a DNS name to this machine, but not an IP address."""
    hostname, bound_host = _parse_hostname(host), services.startup_config.host
    if hostname is None:
        return False
    if is_loopback(hostname) or hostname in map(str.lower, services.config.current.allowed_hosts):
        return True
    return not is_loopback(bound_host) and (
        hostname in (bound_host.lower(), socket.gethostname().lower()) or _is_ip_address(hostname)
    )


@lru_cache(maxsize=16)
def _parse_hostname(host: str) -> str | None:
    try:
        return URL.build(scheme="http", authority=host).host or ""
    except ValueError:
        return None


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
