"""The checks of `acsd doctor`. They repair nothing, and contact only the configured upstreams."""

import asyncio
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from acsd import __version__
from acsd.cli.daemon_client import DaemonClient
from acsd.config.loading import ConfigSources, get_database_path
from acsd.config.schema import Config, UpstreamSettings
from acsd.config.state_directory import Address, get_connect_host
from acsd.errors import ProxyError, UserError
from acsd.launch.connection import Connection
from acsd.launch.setup_edits import is_acsd_url
from acsd.launch.url_settings import URL_FINDERS
from acsd.server.listener import create_listener
from acsd.store import backups, integrity
from acsd.store.connection import StoreError, mark_suspect, reject_newer_format
from acsd.upstream import forwarding, headers
from acsd.upstream.routing import Route, resolve_route

MIN_FREE_BYTES = 200 << 20
UPSTREAM_TIMEOUT_MS = 10_000


class Finding(NamedTuple):
    """The result of one check. The field names are JSON keys; `mend` is the suggested fix."""

    check: str
    level: Literal["ok", "warning", "fault"]
    detail: str
    mend: str | None = None


def run_checks(offline: bool) -> Iterator[Finding]:
    """Yield the findings of all checks. If `offline` is set, skip the upstream requests."""
    try:
        daemon = DaemonClient()
        is_running = daemon.is_running()
    except UserError as error:
        yield Finding("config", "fault", str(error), "Correct that, then run `acsd doctor` again.")
        return
    upstream = None
    if is_running:
        try:
            upstream = daemon.send_request("GET", "/admin/launch")["upstream"]
            yield from _check_daemon(daemon)
        except UserError as error:
            yield Finding("daemon", "fault", str(error), "Terminate that process, then run `acsd start`.")
    sources = ConfigSources(os.environ, upstream)
    try:
        config = sources.load_config()
    except UserError as error:
        yield Finding("config", "fault", str(error), "Correct that, then run `acsd doctor` again.")
        return
    yield Finding("config", "ok", str(sources.path) if sources.path.exists() else "no file, so the defaults apply")
    if not is_running:
        yield _check_port(config)
    if sys.platform != "win32":
        yield from _check_permissions(daemon.directory.path, sources.path, config)
    yield from _check_database(config)
    routes: dict[str, Route] = {}
    address = daemon.directory.read_running_address() or Address(0, get_connect_host(config.host), config.port)
    yield from _check_clients(config, daemon, address.url)
    yield from _check_keys(config, routes)
    if not offline:
        yield from asyncio.run(_check_upstreams(list(routes.values())))


def _check_daemon(daemon: DaemonClient) -> Iterator[Finding]:
    status = daemon.send_request("GET", "/admin/status")
    yield Finding("daemon", "ok", f"running at {status['url']} (pid {status['pid']})")
    if status["version"] != __version__ or status["needsRestart"]:
        yield Finding("daemon", "warning", "its version, address or directories are out of date", "Run `acsd restart`.")
    if faults := status["faults"]:
        counts = ", ".join(f"{count} in {kind}" for kind, count in faults.items())
        yield Finding("daemon", "warning", f"faults since it started: {counts}", "`acsd logs` shows each.")


def _check_port(config: Config) -> Finding:
    try:
        create_listener(config.host, config.port).close()
    except UserError as error:
        return Finding("port", "fault", f"acsd cannot listen on {config.host}:{config.port}", str(error))
    return Finding("port", "ok", f"{config.host}:{config.port} is free, and acsd is not running")


def _check_permissions(directory: Path, config_file: Path, config: Config) -> Iterator[Finding]:
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK | os.X_OK):
        yield Finding(
            "permissions", "fault", f"cannot write in {existing_path}", "Set ACS_STATE_DIR to a writable path."
        )
        return
    upstreams = (config.upstream, *config.models.providers.values(), *config.models.routes.values())
    has_keys = any(upstream.api_key or upstream.headers for upstream in upstreams)
    private_paths = [directory, *([config_file] if has_keys else [])]
    exposed_paths = [path for path in private_paths if path.exists() and path.stat().st_mode & 0o077]
    for path in exposed_paths:
        yield Finding("permissions", "fault", f"others can open {path}", f"Run: chmod go= {shlex.quote(str(path))}")
    if not exposed_paths:
        yield Finding(
            "permissions", "ok", f"{directory} is private" if directory.exists() else f"{directory} can be created"
        )
    if (free_bytes := shutil.disk_usage(existing_path).free) < MIN_FREE_BYTES:
        yield Finding(
            "disk", "warning", f"{free_bytes >> 20} MB are free", "Free space, or lower [retention] max_megabytes."
        )


def _check_database(config: Config) -> Iterator[Finding]:
    path = get_database_path(config)
    for copy_path in backups.list_corrupt_copies(path):
        yield Finding(
            "database", "warning", f"a corrupt database was set aside as {copy_path}", "Delete it if not needed."
        )
    if not path.exists():
        yield Finding("database", "ok", "none yet")
        return
    try:
        reject_newer_format(path)
        if corruption := integrity.find_corruption(path):
            mark_suspect(path)
            yield Finding("database", "fault", f"{path} is corrupt: {corruption}", "`acsd restart` sets it aside.")
            return
        integrity.check_writable(path)
        unpriced_models = [model for model, is_priced in integrity.list_recent_models(path) if not is_priced]
    except UserError as error:
        yield Finding("database", "fault", f"{path} is too new", str(error))
    except StoreError as error:
        fix = "Close any program that has it open, and check that you have write permission."
        yield Finding("database", "fault", f"cannot use {path}: {error}", fix)
    else:
        yield Finding("database", "ok", f"{path} is intact ({path.stat().st_size / 1e6:,.1f} MB)")
        yield from _check_prices([model for model in unpriced_models if model not in config.prices])


def _check_prices(unpriced_models: list[str]) -> Iterator[Finding]:
    for model in unpriced_models:
        fix = f'Add [prices."{model}"] with input and output, in USD per million tokens.'
        yield Finding("prices", "warning", f"recent calls to {model} had no known price", fix)
    if not unpriced_models:
        yield Finding("prices", "ok", "no recent call lacks a price")


def _check_clients(config: Config, daemon: DaemonClient, url: str) -> Iterator[Finding]:
    """Check each agent whose own settings send its calls to acsd, or did when `acsd connect` edited them."""
    is_any_connected = False
    for client, find_url in URL_FINDERS.items():
        reconnect = f"Run `acsd connect {client} --apply`."
        try:
            connection = Connection(daemon.directory.path, client)
            applied_edits, overridden_edits = connection.list_applied_edits(), connection.list_overridden_edits()
            base_url = find_url(os.environ, connection.read_tree).url
        except UserError as error:
            yield Finding("clients", "warning", f"cannot check {client}: {error}", "Correct that file.")
            continue
        if not is_acsd_url(base_url, url):
            if applied_edits:
                yield Finding("clients", "fault", f"{client} is connected, but does not call {url}", reconnect)
            continue
        is_any_connected, has_own_path = True, urlsplit(base_url).path.startswith(f"/run/{client}")
        if urlsplit(base_url).path.startswith("/run/") and not has_own_path:
            continue  # inherited from an enclosing `acsd run`
        if not (config.clients.get(client) if has_own_path else config.upstream.base_url):
            fix = f"Run `acsd connect {client} --apply --upstream URL_OR_PRESET`."
            yield Finding("clients", "fault", f"{client} calls acsd, which has no provider for it", fix)
        elif overridden_edits:
            edit = overridden_edits[0]
            yield Finding("clients", "warning", f"{'.'.join(edit.path)} in {edit.file} has been changed", reconnect)
        else:
            yield Finding("clients", "ok", f"{client} is connected")
    if is_any_connected and not daemon.is_running():
        fix = "Run `acsd service start`; `acsd service install` keeps it running."
        yield Finding("daemon", "fault", "it is not running, so connected agents fail", fix)


def _check_keys(config: Config, routes: dict[str, Route]) -> Iterator[Finding]:
    """Check the API keys in this process's environment. Add one route to `routes` for each usable upstream."""
    names = [*config.models.providers, *config.models.routes, *([""] if config.upstream.base_url else [])]
    if not config.upstream.base_url:
        yield Finding("upstream", "ok", "no default is set; `acsd run` and connected agents use their own providers")
    for client, base_url in config.clients.items():
        client_config = Config(upstream=UpstreamSettings(base_url=base_url))
        routes[client] = replace(resolve_route("", client_config, os.environ), name=f"the provider of {client}")
    for name in names:
        try:
            route = resolve_route(name, config, os.environ)
        except ProxyError as error:
            yield Finding("keys", "fault", f"calls for {name} would be rejected", error.message)
        else:
            routes.setdefault(route.name, route)
    for route in routes.values():
        key_source = "its own key" if route.api_key else "the client's key" if route.forwards_client_key else "no key"
        yield Finding("keys", "ok", f"{route.name} gets {key_source}")


async def _check_upstreams(routes: list[Route]) -> list[Finding]:
    async with forwarding.open_session() as session:
        return await asyncio.gather(*(_check_upstream(session, route) for route in routes))


async def _check_upstream(session: aiohttp.ClientSession, route: Route) -> Finding:
    """Check that the upstream is reachable and accepts its key, by requesting /models, which is free."""
    client_headers = {"anthropic-version": "2023-06-01"} if route.traits.is_anthropic else {}
    name, url = f"{route.name} ({route.host})", route.build_url("/models")
    upstream_headers = headers.build_upstream_headers(client_headers, route, frozenset(), None, url)
    try:
        async with await forwarding.send_request(
            session, "GET", url, upstream_headers, None, UPSTREAM_TIMEOUT_MS
        ) as reply:
            status, is_html = reply.status, reply.content_type == "text/html"
    except ProxyError as error:
        return Finding("upstream", "fault", f"{route.name}: {error.message}", "Check base_url, and HTTPS_PROXY.")
    if status in (401, 403) and route.api_key:
        return Finding("upstream", "fault", f"{name} rejects its key ({status})", "Renew the key, then `acsd restart`.")
    if is_html or status not in (200, 401, 403):
        description = "a web page" if is_html else status
        fix = "If calls fail too, check base_url, which usually ends in /v1."
        return Finding("upstream", "warning", f"{name} responds to /models with {description}", fix)
    return Finding("upstream", "ok", f"{name} responds")
