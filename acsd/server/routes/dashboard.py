"""The routes that report what acsd did: metrics and the dashboard.

The dashboard's static files hold no data. Its statistics and texts come from the report routes, which are served
under /admin/ for the admin token and under /dashboard/data/ for the page's own.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from acsd import __version__
from acsd.config.loading import get_state_dir
from acsd.config.state_directory import TOKEN_HEADER
from acsd.errors import ProxyError, SessionNotFoundError, UserError, make_bad_request_error
from acsd.proxy.rejections import Rejection
from acsd.reports import album, metrics, overview, prompt, session_list
from acsd.reports.metrics import LedgerMetrics, MetricFamily
from acsd.reports.records import ReportSource
from acsd.reports.session_list import SessionQuery
from acsd.resources import get_resource_path
from acsd.server.dashboard_access import DashboardAccess
from acsd.server.routes.admin import get_cache_stats
from acsd.server.services import SERVICES
from acsd.store import activity, sessions
from acsd.store.connection import Connection
from acsd.wire import codec

P = ParamSpec("P")
T = TypeVar("T")

CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}

_LEDGER_METRICS = web.AppKey("ledger_metrics", LedgerMetrics)
_ACCESS = web.AppKey("dashboard_access", DashboardAccess)

routes = web.RouteTableDef()


def register_routes(app: web.Application) -> None:
    app[_LEDGER_METRICS] = LedgerMetrics()
    app[_ACCESS] = DashboardAccess(get_state_dir(app[SERVICES].startup_config))
    app.add_routes(routes)
    report_handlers: dict[str, Handler] = {
        "pulse": get_pulse,
        "overview": get_overview,
        "sessions/{name}": get_session,
        "albums/{album}": get_album,
        "albums/{album}/stubs": list_stubs,
        "albums/{album}/trims/{step:[0-9]{1,9}}": get_trim,
        "messages/{id:[0-9a-f]{32}}": get_message,
    }
    for path, handler in report_handlers.items():
        app.router.add_get(f"/admin/{path}", handler)
    for path, handler in (report_handlers | {"cache": get_cache_stats}).items():
        app.router.add_get(f"/dashboard/data/{path}", partial(_handle_page_request, handler))


async def get_pulse(request: web.Request) -> web.Response:
    """Cheap enough to poll every second. The other reports change only when `lastCall` does."""
    services = request.app[SERVICES]
    limits = await services.operations.get_budgets()
    rejections = [row for owner in services.all_album_services for row in owner.pipeline.rejections.latest]
    return _make_response(
        {
            "version": __version__,
            "mode": services.config.current.mode,
            "configError": services.config.error,
            "uptimeSeconds": round(time.time() - services.started_at),
            "callsInFlight": len(services.calls),
            "faults": services.faults,
            "lastCall": await services.databases.ledger.run(activity.get_last_call_id),
            **{name: limits[name] for name in ("budgets", "quotas", "alerts")},
            "rejectedCalls": await services.databases.ledger.run(_name_rejections, sorted(rejections, reverse=True)),
        }
    )


async def get_overview(request: web.Request) -> web.Response:
    parameters = request.query
    period, sort, offset = parameters.get("period", "1d"), parameters.get("sort", "last"), parameters.get("offset", "0")
    if period not in overview.PERIODS:
        raise make_bad_request_error(f"`period` must be one of {', '.join(overview.PERIODS)}.")
    if sort not in session_list.SORT_KEYS:
        raise make_bad_request_error(f"`sort` must be one of {', '.join(session_list.SORT_KEYS)}.")
    if not (offset.isdecimal() and len(offset) < 10):
        raise make_bad_request_error("`offset` must be a number from 0 to 999,999,999.")
    is_grouped = parameters.get("group") == "project"
    query = SessionQuery(
        sort=sort, search=parameters.get("search", ""), offset=int(offset), group_by_project=is_grouped
    )
    return _make_response(await _run_report(request, overview.build_overview, period, time.time(), query))


async def get_session(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    try:
        selection = await sessions.resolve_session(request.app[SERVICES].databases, name)
    except SessionNotFoundError:
        raise
    except UserError as error:
        raise make_bad_request_error(str(error)) from None
    report = await _run_report(request, session_list.get_session, selection) if selection else None
    return _make_response(report, f"The session {name!r} has no finished call yet.")


async def get_album(request: web.Request) -> web.Response:
    return _make_response(await _run_report(request, album.get_album_detail, request.match_info["album"]))


async def list_stubs(request: web.Request) -> web.Response:
    return _make_response(await _run_report(request, prompt.list_stubs, request.match_info["album"]))


async def get_trim(request: web.Request) -> web.Response:
    album_id, step = request.match_info["album"], int(request.match_info["step"])
    return _make_response(await _run_report(request, prompt.get_trim, album_id, step))


async def get_message(request: web.Request) -> web.Response:
    return _make_response(await _run_report(request, prompt.get_message, request.match_info["id"]))


@routes.get("/metrics")
async def get_metrics(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    album_count = len(services.repository.list_cached_albums())
    gauges = {
        MetricFamily("acsd_start_time_seconds", "gauge", "When the daemon started."): services.started_at,
        MetricFamily("acsd_calls_in_flight", "gauge", "Calls that are being answered."): len(services.calls),
        MetricFamily("acsd_albums_in_memory", "gauge", "Albums that are loaded."): album_count,
    }
    faults = MetricFamily("acsd_faults_total", "counter", "Faults in acsd itself since it started.")
    rejections = MetricFamily("acsd_rejected_calls_total", "counter", "Calls that acsd rejected since it started.")
    rejection_counts = sum((owner.pipeline.rejections.counts for owner in services.all_album_services), Counter[str]())
    sections = [
        *(metrics.format_metric(family, value) for family, value in gauges.items()),
        metrics.format_labeled_metric(faults, "kind", services.faults),
        metrics.format_labeled_metric(rejections, "code", rejection_counts),
        metrics.format_limit_metrics(await services.operations.get_budgets()),
        await _run_report(request, request.app[_LEDGER_METRICS].render_metrics),
    ]
    return web.Response(body="".join(sections).encode(), headers={"content-type": metrics.CONTENT_TYPE})


@routes.post("/admin/dashboard")
async def issue_ticket(request: web.Request) -> web.Response:
    ticket = request.app[_ACCESS].issue_ticket()
    return _make_response({"url": f"http://{request.host}/dashboard#ticket={ticket}"})


@routes.post("/dashboard/enter")
async def redeem_ticket(request: web.Request) -> web.Response:
    if (token := request.app[_ACCESS].redeem_ticket(request.headers.get("x-acs-ticket", ""))) is None:
        raise ProxyError(401, "no_ticket", "This link has been used or has expired. `acsd dashboard` gives a new one.")
    return _make_response({"token": token})


@routes.get("/dashboard")
@routes.get(r"/dashboard/{file:(?:[a-z]+\.(?:css|js|svg))?}")
async def get_static_file(request: web.Request) -> web.Response:
    path = get_resource_path("reports/dashboard") / (request.match_info.get("file") or "index.html")
    try:
        body = await asyncio.to_thread(path.read_bytes)
    except FileNotFoundError:
        raise web.HTTPNotFound from None
    return web.Response(body=body, content_type=CONTENT_TYPES[path.suffix], charset="utf-8", headers=PAGE_HEADERS)


async def _handle_page_request(handler: Handler, request: web.Request) -> web.StreamResponse:
    if not request.app[_ACCESS].is_valid_token(request.headers.get(TOKEN_HEADER, "")):
        raise ProxyError(401, "no_token", "This route needs the token of a link from `acsd dashboard`.")
    return await handler(request)


def _name_rejections(db: Connection, rejections: list[Rejection]) -> list[dict[str, Any]]:
    """Return `rejections` as JSON. One without a session key is named after its budget session."""
    names = sessions.get_budget_session_names(db, {rejection.budget_session for rejection in rejections} - {""})
    names |= sessions.get_session_names(db, {rejection.session_key for rejection in rejections} - {""})
    return [
        {name: getattr(rejection, name) for name in ("at", "status", "code", "message", "model")}
        | {"session": names.get(rejection.session_key or rejection.budget_session)}
        for rejection in rejections
    ]


async def _run_report(
    request: web.Request, report: Callable[Concatenate[ReportSource, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """A thread cannot be cancelled, so the report is shielded from a page that closes meanwhile."""
    services = request.app[SERVICES]
    return await services.tasks.run_shielded(services.operations.run_report(report, *args, **kwargs))


def _make_response(
    fields: dict[str, Any] | None, not_found_message: str = "That text is not stored; it may have been forgotten."
) -> web.Response:
    if fields is None:
        raise ProxyError(404, "not_found", not_found_message)
    body = codec.dumps({"ok": True, **fields})
    return web.Response(body=body, content_type="application/json", headers={"cache-control": "no-store"})
