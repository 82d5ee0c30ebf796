"""The admin routes through which `acsd run` registers a run and ends it."""

from aiohttp import web

from acsd.errors import make_bad_request_error
from acsd.server.services import SERVICES
from acsd.store.runs import Run

routes = web.RouteTableDef()


@routes.post("/admin/runs/{id}")
async def register_run(request: web.Request) -> web.Response:
    """Add the provider `upstream` to a run. `ephemeral` and `project` stay set if a later request omits them."""
    query = request.query
    if (ephemeral := query.get("ephemeral", "0").lower()) not in ("0", "1", "false", "true"):
        raise make_bad_request_error("`ephemeral` must be 0, 1, false or true.")
    run = Run(request.match_info["id"], ephemeral in ("1", "true"), query.get("project", ""))
    path = await request.app[SERVICES].run_configs.register_run(run, query.get("upstream", ""))
    return web.json_response({"ok": True, "path": path})


@routes.post("/admin/runs/{id}/end")
async def end_run(request: web.Request) -> web.Response:
    """Release what the daemon holds for a run whose agent has exited. Its address stays valid for child processes."""
    services = request.app[SERVICES]
    for callback in services.run_end_callbacks:
        await services.tasks.run_shielded(callback(request.match_info["id"]))
    return web.json_response({"ok": True})
