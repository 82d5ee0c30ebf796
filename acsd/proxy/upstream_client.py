"""Sends a client's request to a provider."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import aiohttp

from acsd.lru import Lru
from acsd.proxy.call import ClientRequest, ModelCall
from acsd.proxy.call_log import CallLog
from acsd.proxy.request_builder import UpstreamRequest
from acsd.upstream import forwarding, headers
from acsd.upstream.forwarding import UpstreamResponse
from acsd.upstream.routing import Route
from acsd.wire.endpoints import find_dialect
from acsd.wire.surrogates import replace_lone_surrogates

MAX_TRACKED_SESSIONS = 256
# The statuses with which servers reject a body that they cannot decode.
DECODING_ERROR_STATUSES = (400, 422, 500)


class UpstreamClient:
    """Applies the header and key rules of a route, and sends the request on the shared connection pool."""

    def __init__(self, session: aiohttp.ClientSession, call_log: CallLog) -> None:
        self._session, self._call_log = session, call_log
        self._surrogate_rejections: Lru[tuple[str, str], bool] = Lru(MAX_TRACKED_SESSIONS)

    async def send_call(
        self, call: ModelCall, request: UpstreamRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        """Send `request` for `call`, as `send_request` does.

        If the provider rejects a body that has lone surrogates, it is sent again without them. If that succeeds, the
        session's later calls to this model omit them from the start.
        """
        replaces_model = call.route.model != call.request.options.model
        send = partial(
            self.send_request, call.client_request, call.route, on_sent=on_sent, replaces_model=replaces_model
        )
        if call.is_observed or call.is_protected_sign_in:
            return await send(request)
        key = call.model_key, call.budget_session
        if self._surrogate_rejections.get(key):
            return await send(replace(request, body=replace_lone_surrogates(request.body)))
        response = await send(request)
        if (
            response.status in DECODING_ERROR_STATUSES
            and (body := replace_lone_surrogates(request.body)) != request.body
        ):
            response.release()
            response = await send(replace(request, body=body))
            self._surrogate_rejections.put(key, response.status < 300)
        return response

    async def send_request(
        self,
        client_request: ClientRequest,
        route: Route,
        upstream_request: UpstreamRequest,
        on_sent: Callable[[], None] = lambda: None,
        replaces_model: bool = False,
    ) -> UpstreamResponse:
        """Return the response once its headers have arrived. Raise ProxyError if the connection fails.

        `on_sent` is called after the body has been written. With `replaces_model`, the path names `route.model`.
        """
        client_request.check_route_access(route)
        config, body = client_request.config, upstream_request.body
        settings = config.identity
        excluded_headers = (
            frozenset() if settings.forward_session_ids else headers.list_identity_headers(settings.prefer_headers)
        )
        client_headers, path, access_token = client_request.headers, client_request.path, client_request.access_token
        query = headers.build_upstream_query(client_request.url, route, access_token)
        url = route.build_url(path, query, find_dialect(path, client_headers), replaces_model)
        forwarded = headers.build_upstream_headers(client_headers, route, excluded_headers, access_token, url)
        forwarded.update(upstream_request.headers)
        self._call_log.log_request(config, route, body)
        payload = forwarding.Body(body, on_sent) if body else None
        return await forwarding.send_request(
            self._session, client_request.method, url, forwarded, payload, config.request_timeout_ms
        )
