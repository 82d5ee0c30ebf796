"""The aiohttp application, and the middleware that admits requests and formats errors."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from acsd.errors import ProxyError, SessionNotFoundError
from acsd.server import access
from acsd.server.body import MAX_BODY_BYTES
from acsd.server.paths import get_api_path, is_api_request
from acsd.server.routes import admin, api, dashboard, runs
from acsd.server.services import SERVICES, Services
from acsd.wire import find_dialect
from acsd.wire.reply import CLIENT_CLOSED_REQUEST


def create_app(services: Services) -> web.Application:
    app = web.Application(middlewares=[_handle_request], client_max_size=MAX_BODY_BYTES)
    app[SERVICES] = services
    api.register_routes(app)
    app.add_routes(runs.routes)
    app.add_routes(admin.routes)
    dashboard.register_routes(app)
    return app


@web.middleware
async def _handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Check access and call `handler`. Any exception becomes an error in the format of the API that was called."""
    services, task = request.app[SERVICES], asyncio.current_task()
    try:
        services.config.get()
        access.check_access(request, services)
        if task and is_api_request(request):
            services.calls.add(task)
        return await handler(request)
    except ProxyError as error:
        return _make_error_response(request, error)
    except SessionNotFoundError as error:
        return _make_error_response(request, ProxyError(404, "no_such_session", str(error)))
    except web.HTTPException as error:
        message = f"acsd has no route {request.method} {request.path}. An OpenAI client's base URL ends in /v1."
        return _make_error_response(request, ProxyError(error.status, "no_such_route", message))
    except ConnectionError:
        return web.Response(status=CLIENT_CLOSED_REQUEST)  # the client has disconnected
    except Exception as error:
        services.faults.record_error("server", error, f"{request.method} {request.rel_url.raw_path} failed")
        if request.writer.output_size:
            raise  # the response has started, and aiohttp will abort it
        message = "acsd failed on this call. `acsd logs` shows why."
        return _make_error_response(request, ProxyError(500, "acsd_fault", message))
    finally:
        if task and task in services.calls:
            services.calls.end_call(task)


def _make_error_response(request: web.Request, error: ProxyError) -> web.Response:
    dialect = find_dialect(get_api_path(request), request.headers)
    status, body = dialect.get_error_status(error), dialect.format_error_body(error)
    return web.Response(status=status, body=body, content_type="application/json", headers=error.headers)
