"""The provider API routes: model calls, token counts, and the paths that are only relayed."""

import time
from collections.abc import AsyncIterator

from aiohttp import ClientResponse, web

from acsd.errors import NO_RETRY_HEADERS, ProxyError, make_bad_request_error
from acsd.proxy.call import ClientRequest
from acsd.proxy.reply_stream import ClientReply, TruncatedReplyError
from acsd.proxy.request_builder import UpstreamRequest
from acsd.server.access import get_access_token, is_other_user
from acsd.server.body import read_body
from acsd.server.paths import API_ROOTS, SCOPE_PREFIXES, get_api_path
from acsd.server.relay import relay_reply
from acsd.server.services import SERVICES
from acsd.upstream import headers
from acsd.upstream.forwarding import CONNECTION_ERRORS
from acsd.upstream.routing import Route, resolve_route
from acsd.wire import codec
from acsd.wire.dialect import Dialect
from acsd.wire.endpoints import Operation, parse_endpoint


def register_routes(app: web.Application) -> None:
    for prefix in SCOPE_PREFIXES:
        for root in API_ROOTS:
            app.router.add_route("*", f"{prefix}/{root}/{{path:.*}}", _handle_api_request)


async def _handle_api_request(request: web.Request) -> web.StreamResponse:
    _check_relayable(request)
    client_request = await _read_client_request(request)
    endpoint = parse_endpoint(client_request.path)
    operation = endpoint.operation if request.method == "POST" else Operation.OTHER
    if operation is Operation.MODEL_CALL and endpoint.dialect:
        return await _handle_model_call(request, client_request, endpoint.dialect)
    if operation is Operation.TOKEN_COUNT and endpoint.dialect:
        return await _handle_token_count(request, client_request, endpoint.dialect)
    if operation is Operation.UNSUPPORTED_CALL:
        raise _make_unsupported_error(
            "acsd cannot meter this model's request format. On Bedrock it supports Claude through InvokeModel, on"
            " Vertex AI it supports Gemini and Claude, and on both it supports the OpenAI-compatible endpoints."
        )
    return await _handle_other_request(request, client_request)


def _check_relayable(request: web.Request) -> None:
    if "websocket" in request.headers.get("upgrade", "").lower():
        # On this status Codex switches to HTTP at once; it retries any other.
        raise ProxyError(426, "websocket_unsupported", "acsd does not relay WebSockets. Use HTTP.")
    if ".." in request.path and ".." in request.path.replace("\\", "/").split("/"):
        raise make_bad_request_error("The path must not have a `..` segment.")
    if request.headers.get("authorization", "").startswith("AWS4-"):
        raise _make_unsupported_error(
            "acsd cannot relay a request with an AWS signature, which covers the host and the body. Use a Bedrock API"
            " key (AWS_BEARER_TOKEN_BEDROCK)."
        )


def _make_unsupported_error(message: str) -> ProxyError:
    return ProxyError(400, "unsupported_api", message, NO_RETRY_HEADERS)


async def _handle_model_call(
    request: web.Request, client_request: ClientRequest, dialect: Dialect
) -> web.StreamResponse:
    async with request.app[SERVICES].select_pipeline(client_request).run_call(dialect, client_request) as reply:
        return await relay_reply(request, reply)


async def _handle_token_count(
    request: web.Request, client_request: ClientRequest, dialect: Dialect
) -> web.StreamResponse:
    """Count the prompt that the same model call would send. A body that is not such a call is relayed unchanged."""
    pipeline = request.app[SERVICES].select_pipeline(client_request)
    try:
        call, upstream_request = await pipeline.build_token_count_request(dialect, client_request)
    except ProxyError:
        return await _handle_other_request(request, client_request)
    return await _forward_unmetered(request, client_request, call.route, call.request.options.model, upstream_request)


async def _handle_other_request(request: web.Request, client_request: ClientRequest) -> web.StreamResponse:
    """Relay a request to the upstream of the model that its body or its path names."""
    body = client_request.body
    fields = codec.parse_object(body) if request.content_type.endswith("json") else {}
    model = codec.get_text(fields, "model") or parse_endpoint(client_request.path).model
    route = resolve_route(model, client_request.config, request.app[SERVICES].sources.environ)
    if route.model != model and "model" in fields:
        body = codec.dumps(fields | {"model": route.model})
    return await _forward_unmetered(request, client_request, route, model, UpstreamRequest(body))


async def _read_client_request(request: web.Request) -> ClientRequest:
    services, received_at = request.app[SERVICES], time.time()
    run_path, has_chatgpt_account = request.match_info.get("run"), "chatgpt-account-id" in request.headers
    run_id, config = await services.run_configs.resolve_config(run_path, has_chatgpt_account)
    run = await services.run_configs.get_run(run_id)
    return ClientRequest(
        config=config,
        received_at=received_at,
        path=get_api_path(request),
        headers=request.headers,
        body=await read_body(request),
        url=request.rel_url,
        method=request.method,
        run_id=run_id,
        is_ephemeral=run.is_ephemeral,
        run_project=run.project,
        is_other_user=is_other_user(request, services),
        access_token=get_access_token(services),
    )


async def _forward_unmetered(
    request: web.Request, client_request: ClientRequest, route: Route, model: str, upstream_request: UpstreamRequest
) -> web.StreamResponse:
    send_request = request.app[SERVICES].upstream_client.send_request
    async with await send_request(
        client_request, route, upstream_request, replaces_model=route.model != model
    ) as response:
        client_headers = headers.build_client_headers(response.headers)
        return await relay_reply(request, ClientReply(response.status, client_headers, _iter_chunks(response)))


async def _iter_chunks(response: ClientResponse) -> AsyncIterator[bytes]:
    try:
        async for chunk in response.content.iter_any():
            yield chunk
    except CONNECTION_ERRORS:
        raise TruncatedReplyError from None
