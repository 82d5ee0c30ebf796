"""Header filtering in both directions. A client's key is forwarded only where the configuration allows it."""

from collections.abc import Mapping

from multidict import CIMultiDict
from yarl import URL

from acsd.shaping import clients
from acsd.shaping.identity import CREDENTIAL_HEADERS
from acsd.upstream.routing import Route
from acsd.wire.addressing import list_key_headers

# These apply to a single connection, or to an encoding that aiohttp has already decoded.
_HOP_BY_HOP_HEADERS = frozenset(
    {
        "connection",
        "content-encoding",
        "content-length",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_NOT_FORWARDED = _HOP_BY_HOP_HEADERS | {"host", "accept-encoding", "expect", "origin", "x-session-key", "x-task-id"}
_ACSD_HEADER_PREFIXES = ("x-acs-", "x-openclaw-")
_CLIENT_ACCOUNT_HEADERS = frozenset(
    {*CREDENTIAL_HEADERS, "cookie", "openai-organization", "openai-project", "chatgpt-account-id"}
)


def build_upstream_headers(
    headers: Mapping[str, str],
    route: Route,
    excluded_headers: frozenset[str],
    access_token: str | None,
    url: URL | None = None,
) -> CIMultiDict[str]:
    """Return the client's `headers` without `excluded_headers`, and with the credentials for `route`.

    `access_token` is acsd's token, which a client may send as its API key. It is never forwarded. `url` is the
    upstream URL, and defaults to the base URL of `route`.
    """
    dropped = _NOT_FORWARDED | excluded_headers
    if route.api_key or not route.forwards_client_key:
        dropped |= _CLIENT_ACCOUNT_HEADERS
    forwarded = CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if (lowercase_name := name.lower()) not in dropped
        and not lowercase_name.startswith(_ACSD_HEADER_PREFIXES)
        and not (access_token and value.removeprefix("Bearer ") == access_token)
    )
    if route.api_key:
        for name in list_key_headers(url or route.base_url, headers, route.traits.is_anthropic):
            forwarded[name] = f"Bearer {route.api_key}" if name == "authorization" else route.api_key
    forwarded.update(route.headers)
    return forwarded


def build_upstream_query(url: URL, route: Route, access_token: str | None) -> str:
    """Return the query of `url`, without Google's `key` parameter unless it is a client's key that `route` uses."""
    if "key" in url.query and (route.api_key or not route.forwards_client_key or url.query["key"] == access_token):
        url = url.without_query_params("key")
    return url.raw_query_string


def list_identity_headers(configured_headers: list[str]) -> frozenset[str]:
    """Return the names of all session id headers, for configurations that hide them from the provider."""
    return frozenset([*clients.ID_HEADERS, *clients.PARENT_SESSION_HEADERS, *map(str.lower, configured_headers)])


def build_client_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Return the upstream response `headers` without the hop-by-hop headers."""
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS)
