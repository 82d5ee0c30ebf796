"""acsd's own routes for commands and scripts. Those under /admin/ require the admin token."""

import json
import math
import os
import time
from datetime import date
from typing import get_args

from aiohttp import web

from acsd import __version__
from acsd.config.loading import get_database_path, get_log_path
from acsd.config.schema import Config
from acsd.config.spending import Scope
from acsd.errors import SessionNotFoundError, UserError, make_bad_request_error
from acsd.reports.explain import MAX_EXPLAINED_CALLS
from acsd.reports.overview import get_midnight
from acsd.reports.session_status import build_session_status
from acsd.server.services import SERVICES
from acsd.store import sessions, usage
from acsd.store.rollups import CallFilter
from acsd.wire import codec

MAX_CALLS_PARAMETER = 1_000_000

routes = web.RouteTableDef()


@routes.get("/health")
async def get_health(request: web.Request) -> web.Response:
    return web.json_response({"ok": True, "name": "acsd", "version": __version__})


@routes.get("/state")
async def get_state(request: web.Request) -> web.Response:
    return await _run_operation(request, "state", session=request.query.get("session"))


@routes.post("/reset")
async def reset_albums(request: web.Request) -> web.Response:
    query = request.query
    return await _run_operation(request, "reset", session=query.get("session"), everything="all" in query)


@routes.get("/admin/status")
async def get_status(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    config, startup_config = services.config.current, services.startup_config
    today = CallFilter(since=get_midnight(date.today()))
    limits = await services.operations.get_budgets()
    return web.json_response(
        {
            "running": True,
            "version": __version__,
            "pid": os.getpid(),
            "url": f"http://{request.host}",
            "uptimeSeconds": round(time.time() - services.started_at),
            "mode": config.mode,
            "upstream": config.upstream.base_url and config.upstream.base_url.partition("?")[0],
            "config": str(services.config.path),
            "configError": services.config.error,
            "needsRestart": _get_startup_settings(config) != _get_startup_settings(startup_config),
            "log": str(get_log_path(startup_config)),
            "database": str(get_database_path(startup_config)),
            "callsInFlight": len(services.calls),
            "albumsInMemory": len(services.repository.list_cached_albums()),
            "faults": services.faults,
            "today": await services.databases.ledger_reader.run(usage.get_totals, today),
            **{name: limits[name] for name in ("budgets", "quotas", "alerts")},
        }
    )


@routes.post("/admin/statusline")
async def get_session_status(request: web.Request) -> web.Response:
    """The JSON body has a "session" name, a "caller" id that may have made no call yet, or a "directory"."""
    services, selector = request.app[SERVICES], codec.parse_object(await request.read())
    name, caller, directory = (codec.get_text(selector, key) for key in ("session", "caller", "directory"))
    try:
        selection = await sessions.resolve_session(services.databases, name or caller, directory, is_exact=not name)
    except UserError as error:
        if name:
            raise make_bad_request_error(str(error)) from None
        selection = None
    settings, reader = services.config.current.budget, services.databases.ledger_reader
    albums = [album for owner in services.all_album_services for album in owner.repository.list_cached_albums()]
    ttls_by_album = {album.id: album.last_call.cache_ttl_seconds for album in albums if album.last_call}
    status = await reader.run(build_session_status, selection, ttls_by_album, settings, time.time())
    return web.json_response({"ok": True, **status})


@routes.post("/admin/reload")
async def reload_config(request: web.Request) -> web.StreamResponse:
    request.app[SERVICES].config.reload()
    return await get_status(request)


@routes.post("/admin/stop")
async def stop_daemon(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    call_count = len(services.calls)
    if "now" in request.query:
        for call in services.calls:
            call.cancel()
    services.stopping.set()
    return web.json_response({"ok": True, "callsInFlight": call_count})


@routes.post("/admin/history/{operation}")
async def run_history_operation(request: web.Request) -> web.Response:
    arguments = json.loads(request.query.get("with", "{}"))
    try:
        return await _run_operation(request, request.match_info["operation"], **arguments)
    except SessionNotFoundError as error:
        raise make_bad_request_error(str(error)) from None


@routes.get("/admin/usage")
async def get_usage(request: web.Request) -> web.Response:
    grouping = request.query.get("by", "day")
    if grouping not in usage.GROUPINGS:
        raise make_bad_request_error(f"`by` must be one of {', '.join(usage.GROUPINGS)}.")
    try:
        since = float(request.query.get("since", 0))
        math.ceil(since)  # rejects infinity and NaN
    except (ValueError, OverflowError):
        raise make_bad_request_error("`since` must be a number of seconds since the epoch.") from None
    return await _run_operation(request, "usage", by=grouping, since=since, session=request.query.get("session"))


@routes.get("/admin/explain")
async def explain_session(request: web.Request) -> web.Response:
    calls = request.query.get("calls", str(MAX_EXPLAINED_CALLS))
    if not (calls.isdecimal() and len(calls) < 10 and 1 <= int(calls) <= MAX_CALLS_PARAMETER):
        raise make_bad_request_error(f"`calls` must be a number from 1 to {MAX_CALLS_PARAMETER}.")
    session, directory = request.query.get("session"), request.query.get("directory", "")
    return await _run_operation(request, "explain", session=session, calls=int(calls), directory=directory)


@routes.get("/admin/budget")
async def get_budgets(request: web.Request) -> web.Response:
    return await _run_operation(request, "budget")


@routes.post("/admin/budget/reset")
async def reset_budgets(request: web.Request) -> web.Response:
    scopes = [scope for scope in get_args(Scope) if scope in request.query.getall("scope", [])]
    if not scopes:
        raise make_bad_request_error(f"`scope` must be one of {', '.join(get_args(Scope))}.")
    return await _run_operation(request, "budget_reset", scope=scopes, session=request.query.get("session"))


@routes.get("/admin/cache")
async def get_cache_stats(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    await services.pipeline.reply_cache.wait_for_pending_hits()
    stats = await services.operations.get_cache_stats()
    return web.json_response(stats | {"semantic": services.semantic_cache.get_status(services.config.current)})


@routes.post("/admin/cache/clear")
async def clear_cache(request: web.Request) -> web.Response:
    await request.app[SERVICES].pipeline.reply_cache.wait_for_pending_hits()
    return await _run_operation(request, "cache_clear")


async def _run_operation(request: web.Request, name: str, /, **arguments: object) -> web.Response:
    """Run an operation to completion, even if the client disconnects. A UserError becomes a 400 response."""
    services = request.app[SERVICES]
    try:
        operation = services.ephemeral_runs.run_operation(name, arguments)
        return web.json_response(await services.tasks.run_shielded(operation))
    except SessionNotFoundError:
        raise
    except UserError as error:
        raise make_bad_request_error(str(error)) from None


def _get_startup_settings(config: Config) -> object:
    """Return the settings that take effect only at start-up."""
    return config.host, config.port, config.runtime, config.state
