"""HTTP connections to providers."""

import asyncio
import errno
import os
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import cast
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from acsd.config.schema import is_loopback
from acsd.errors import ProxyError
from acsd.upstream.pool import ProbingConnector, is_connection_reused
from acsd.upstream.tls import create_ssl_context

CONNECT_TIMEOUT_SECONDS = 30
# A later reset may come from a gateway that has already forwarded the request.
MAX_STALE_RESET_SECONDS = 0.5
MAX_HEADER_BYTES = 65_536
CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
TIMEOUT_ERROR_CODE = "upstream_timeout"


class Body(aiohttp.BytesPayload):
    """A request body that schedules `on_sent` after it has been written."""

    def __init__(self, body: bytes, on_sent: Callable[[], None]) -> None:
        super().__init__(body)
        self._on_sent = on_sent

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        await super().write_with_length(writer, content_length)
        asyncio.get_running_loop().call_soon(self._on_sent)


class UpstreamResponse(aiohttp.ClientResponse):
    """A response that records the read timeout of its request."""

    timeout_ms = 0


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A stream occupies its connection for minutes, so a pool limit would block one agent on another.
        connector=ProbingConnector(limit=0, keepalive_timeout=30, ssl=create_ssl_context(os.environ) or True),
        response_class=UpstreamResponse,
        # The session is shared, so it must not send one client's cookies with another client's requests.
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("user-agent", "content-type"),
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


async def send_request(
    session: aiohttp.ClientSession,
    method: str,
    url: URL,
    headers: Mapping[str, str],
    body: Body | None,
    timeout_ms: int,
) -> UpstreamResponse:
    """Send a request and return when the response headers arrive. Raise ProxyError if the connection fails.

    `timeout_ms` limits the time between reads, not the total duration of the response.
    """
    host, timeout_seconds = url.host or "", timeout_ms / 1000
    proxy = _get_proxy_url(url.scheme, host, url.port)
    timeout = aiohttp.ClientTimeout(sock_connect=_get_connect_timeout_seconds(timeout_ms), sock_read=timeout_seconds)
    while True:
        started_at = time.monotonic()
        try:
            response = await session.request(
                method, url, headers=headers, data=body, allow_redirects=False, proxy=proxy, timeout=timeout
            )
        except CONNECTION_ERRORS as error:
            if is_connection_reused.get():
                cast(ProbingConnector, session.connector).reset_probes()
                if _is_reset(error) and time.monotonic() - started_at < MAX_STALE_RESET_SECONDS:
                    continue  # the peer had discarded the idle connection, so it did not read the request
            raise make_connection_error(host, error, timeout_ms) from None
        upstream_response = cast(UpstreamResponse, response)
        upstream_response.timeout_ms = timeout_ms
        return upstream_response


def make_connection_error(host: str, error: BaseException | None, timeout_ms: int) -> ProxyError:
    """Convert `error` to a ProxyError.

    Its text is omitted, because a URL in it may contain a key or a proxy password.
    """
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        cause = f"the connection attempt timed out after {_get_connect_timeout_seconds(timeout_ms):g} s"
    elif isinstance(error, TimeoutError):
        return ProxyError(
            504,
            TIMEOUT_ERROR_CODE,
            f"Read timeout: {host} was silent for longer than request_timeout_ms ({timeout_ms} ms).",
        )
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = (
            "its TLS certificate is not trusted. For a private certificate authority, set SSL_CERT_FILE or"
            " NODE_EXTRA_CA_CERTS to its PEM file, then run `acsd restart`"
        )
    elif isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        cause = "the connection through the proxy in HTTPS_PROXY or HTTP_PROXY failed"
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error.strerror or type(error.os_error).__name__
    else:
        return ProxyError(502, "upstream_broke", f"The connection to {host} ended before its reply was complete.")
    return ProxyError(502, "upstream_unreachable", f"acsd cannot reach {host}: {cause}.")


def _get_connect_timeout_seconds(timeout_ms: int) -> float:
    return min(CONNECT_TIMEOUT_SECONDS, timeout_ms / 1000)


def _is_reset(error: BaseException) -> bool:
    return isinstance(error, ConnectionResetError) or getattr(error, "errno", None) in (errno.ECONNRESET, errno.EPIPE)


@lru_cache(maxsize=64)
def _get_proxy_url(scheme: str, host: str, port: int | None) -> str | None:
    """Return the proxy URL that the environment sets for this destination, or None.

    aiohttp's `trust_env` would repeat the lookup on every call, and would also send passwords from ~/.netrc.
    """
    if (scheme == "http" and is_loopback(host)) or proxy_bypass(f"{host}:{port}"):
        return None
    proxy = getproxies().get(scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
