"""Stops the daemon without interrupting a reply.

Only one daemon may write albums and record spending, so a successor cannot serve concurrently. During a handover the
daemon serves until the calls in flight have ended. It then releases its port, where new calls queue for the successor,
and finishes the calls that it accepted meanwhile.
"""

import asyncio
import logging
from contextlib import suppress

from aiohttp import web

from acsd.config.state_directory import SERVICE_VARIABLE, Address, StateDirectory
from acsd.errors import UserError
from acsd.server.listener import create_listener
from acsd.server.services import Services

log = logging.getLogger(__name__)

POLL_SECONDS = 0.01


class GracefulShutdown:
    """Handles stop signals and handover requests, and drains the calls in flight."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._handover_task: asyncio.Task[None] | None = None

    def register_routes(self, app: web.Application) -> None:
        app.router.add_get("/admin/launch", self._get_launch_info)
        app.router.add_post("/admin/hand-over", self._start_handover)
        app.on_response_prepare.append(self._disable_keep_alive)

    def handle_signal(self) -> None:
        """Start stopping. A second signal cancels the calls in flight."""
        for call in self._services.calls if self._services.stopping.is_set() else ():
            call.cancel()
        self._services.stopping.set()

    async def drain_calls(
        self, runner: web.AppRunner, site: web.BaseSite, directory: StateDirectory, address: Address
    ) -> None:
        """Stop accepting connections on `site`, and return once no call is in flight."""
        calls = self._services.calls
        log.info("stopping after %d calls in flight", len(calls))
        if calls:
            # `status` and `stop --now` need a control port. If it cannot be recorded, the calls still finish.
            with suppress(UserError):
                control_listener = create_listener("127.0.0.1", 0)
                await web.SockSite(runner, control_listener).start()
                directory.write_address(address.host, address.port, control_listener.getsockname()[1])
        await site.stop()
        # A call that was accepted a moment ago, or that comes on an open connection, is finished too.
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not calls:
                return

    async def _get_launch_info(self, request: web.Request) -> web.Response:
        sources, in_flight = self._services.sources, len(self._services.calls)
        is_service = SERVICE_VARIABLE in sources.environ
        return web.json_response({"upstream": sources.upstream, "isService": is_service, "callsInFlight": in_flight})

    async def _start_handover(self, request: web.Request) -> web.Response:
        self._handover_task = self._handover_task or asyncio.create_task(self._stop_after_current_calls())
        return web.json_response({"ok": True})

    async def _stop_after_current_calls(self) -> None:
        if self._services.calls:
            await asyncio.wait(set(self._services.calls))
        self._services.stopping.set()

    async def _disable_keep_alive(self, request: web.Request, response: web.StreamResponse) -> None:
        """Close each connection while stopping, since a busy agent would otherwise keep the daemon running."""
        if self._handover_task or self._services.stopping.is_set():
            response.force_close()
            response.headers["Connection"] = "close"
