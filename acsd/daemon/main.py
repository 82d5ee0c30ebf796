"""The daemon's life cycle: lock the state directory, listen, serve and shut down."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from aiohttp import web

from acsd import __version__, tokens
from acsd.config.live import LiveFile
from acsd.config.loading import ConfigSources, get_database_path, get_log_path, get_state_dir
from acsd.config.schema import Config
from acsd.config.state_directory import SERVICE_VARIABLE, Predecessor, StateDirectory
from acsd.daemon import recovery
from acsd.daemon.jobs import run_jobs
from acsd.daemon.log_setup import open_log
from acsd.errors import UserError
from acsd.server.app import create_app
from acsd.server.listener import BACKLOG, create_listener, take_over_port
from acsd.server.services import Services, open_services
from acsd.server.shutdown import GracefulShutdown
from acsd.store.connection import StoreError, reject_newer_format
from acsd.upstream import catalog
from acsd.upstream.forwarding import MAX_HEADER_BYTES

log = logging.getLogger(__name__)

MAX_INTEGER_DIGITS = 100_000
# A stream needs two descriptors. macOS allows a process 256 by default, and at most this many.
MAX_OPEN_FILES = 10_240
# Neither a trim on a thread nor a full garbage collection may delay other sessions' streams for long.
SWITCH_INTERVAL_SECONDS = 0.001
GC_THRESHOLDS = (10_000, 1, 5_000)
HANDLER_SHUTDOWN_TIMEOUT_SECONDS = 0.1
M_ARENA_MAX = -8  # from glibc's malloc.h


class RunningDaemon(NamedTuple):
    """A daemon that is serving requests."""

    services: Services
    shutdown: GracefulShutdown
    drain_calls: Callable[[], Awaitable[None]]


def run_daemon(sources: ConfigSources, to_terminal: bool, predecessor: Predecessor | None = None) -> None:
    """Serve until stopped. Every check that can fail runs before `predecessor` is asked to shut down."""
    _configure_process()
    config = LiveFile(sources.path, sources.load_config)
    settings = config.current
    directory = StateDirectory(get_state_dir(settings))
    directory.ensure_exists()
    reject_newer_format(get_database_path(settings))
    with open_log(get_log_path(settings), to_terminal):
        listener = None
        if predecessor:
            recovery.check_corruption(settings)
            _preload_data()
            listener = take_over_port(settings.host, settings.port, predecessor)
        with directory.hold_lock():
            directory.stop_marker_file.unlink(missing_ok=True)
            if directory.pid_file.exists():
                log.warning("the last daemon did not stop cleanly; its pid file is stale and has been removed")
                directory.pid_file.unlink()
            listener = listener or create_listener(settings.host, settings.port)
            directory.write_pointer_file(sources.environ)
            with listener, asyncio.Runner(loop_factory=_create_event_loop) as runner:
                runner.run(_serve_until_stopped(sources, config, directory, listener))


@asynccontextmanager
async def open_daemon(
    sources: ConfigSources, config: LiveFile[Config], directory: StateDirectory, listener: socket.socket
) -> AsyncIterator[RunningDaemon]:
    """Open the services, start the jobs and serve on `listener`. The caller holds the lock of `directory`."""
    async with AsyncExitStack() as stack:
        stack.callback(directory.pid_file.unlink, missing_ok=True)
        services = await _open_services_with_recovery(stack, sources, config, directory.generate_token())
        await stack.enter_async_context(run_jobs(services))
        app, shutdown = create_app(services), GracefulShutdown(services)
        shutdown.register_routes(app)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            shutdown_timeout=HANDLER_SHUTDOWN_TIMEOUT_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        await site.start()
        address = directory.write_address(services.startup_config.host, listener.getsockname()[1])
        log.info("acsd %s is listening on %s", __version__, address.url)
        yield RunningDaemon(services, shutdown, partial(shutdown.drain_calls, runner, site, directory, address))


async def _serve_until_stopped(
    sources: ConfigSources, config: LiveFile[Config], directory: StateDirectory, listener: socket.socket
) -> None:
    received_signals: set[int] = set()

    def handle_stop_signal(number: int) -> None:
        received_signals.add(number)
        daemon.shutdown.handle_signal()

    async with open_daemon(sources, config, directory, listener) as daemon:
        _install_signal_handlers(handle_stop_signal, config.reload)
        await asyncio.to_thread(_preload_data)
        await daemon.services.stopping.wait()
        # Unless a service manager sent it, SIGTERM may come from a memory monitor or a cleanup script.
        if signal.SIGTERM not in received_signals or SERVICE_VARIABLE in sources.environ:
            with suppress(OSError):
                directory.stop_marker_file.touch()
        await daemon.drain_calls()


async def _open_services_with_recovery(
    stack: AsyncExitStack, sources: ConfigSources, config: LiveFile[Config], admin_token: str
) -> Services:
    """Corruption may have been detected by the previous daemon, or only while opening."""
    recovery.quarantine_corrupt_database(config.current)
    while True:
        try:
            return await stack.enter_async_context(open_services(sources, config, admin_token))
        except (UserError, StoreError) as error:
            if not recovery.quarantine_corrupt_database(config.current):
                raise UserError(str(error)) from None


def _configure_process() -> None:
    os.umask(0o077)
    sys.set_int_max_str_digits(MAX_INTEGER_DIGITS)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(*GC_THRESHOLDS)
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        # By default each thread allocates from its own arena, whose free memory no other thread can reuse.
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    if sys.platform != "win32":
        import resource

        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the mask of the thread that spawned the daemon is inherited
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, hard_limit)
        if 0 <= soft_limit < limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))


def _create_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _preload_data() -> None:
    """Load the vocabulary and the price table before a call needs them, and exclude them from garbage collection."""
    tokens.get_encoding()
    catalog.load_price_table()
    gc.freeze()


def _install_signal_handlers(stop: Callable[[int], None], reload: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(stop, number))
    else:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop, number)
        loop.add_signal_handler(signal.SIGHUP, reload)
