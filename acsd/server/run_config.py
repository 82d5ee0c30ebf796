"""A process started by `acsd run` calls /run/ID/v1/..., which is routed to the provider that it would have used.

Further providers of a run are at /run/ID.1, /run/ID.2 and so on. Registering a provider requires the admin token.
Keys stay separate: configured keys never go to a run's provider, and the process's key goes nowhere else.
"""

import re
import socket
from typing import NamedTuple

from pydantic import ValidationError
from yarl import URL

from acsd.config.live import LiveFile
from acsd.config.loading import get_state_dir
from acsd.config.presets import CHATGPT_URL, PRESETS
from acsd.config.schema import Config, ModelSettings, RouteSettings, UpstreamSettings, is_loopback
from acsd.config.state_directory import StateDirectory
from acsd.errors import NO_RETRY_HEADERS, ProxyError, make_bad_request_error
from acsd.lru import Lru
from acsd.store import runs
from acsd.store.database import Database
from acsd.store.runs import Run

MAX_CACHED_UPSTREAMS = 256

_RUN_PATH = re.compile(r"(?P<run_id>[A-Za-z0-9_-]{1,64})(?:\.(?P<number>[1-9][0-9]{0,5}))?")


class _RunConfig(NamedTuple):
    run_id: str
    base_config: Config
    config: Config
    chatgpt_config: Config


class RunConfigs:
    """Stores the upstreams of each run, and derives the configuration that applies to its calls."""

    def __init__(self, database: Database, config: LiveFile[Config], startup_config: Config) -> None:
        self._database, self._config, self._startup_config = database, config, startup_config
        self._cache: Lru[str, _RunConfig] = Lru(MAX_CACHED_UPSTREAMS)
        self._runs: Lru[str, Run] = Lru(MAX_CACHED_UPSTREAMS)

    async def resolve_config(self, run_path: str | None, has_chatgpt_account: bool) -> tuple[str, Config]:
        """Return the run id and the configuration for the path segment `run_path`, which is None outside a run.

        Codex can sign in at any time and keeps that state in a keyring, so only `has_chatgpt_account`, from the
        request, tells which OpenAI service it means. Raise ProxyError if the run is unknown.
        """
        base_config = self._config.current
        if run_path is None:
            return "", base_config
        cached = self._cache.get(run_path)
        if cached is None or cached.base_config is not base_config:
            run_id, base_url = await self._find_upstream(run_path)
            config = _disable_text_logging(base_config) if (await self.get_run(run_id)).is_ephemeral else base_config
            chatgpt_url = CHATGPT_URL if base_url == PRESETS["openai"].base_url else base_url
            configs = _override_upstream(config, base_url), _override_upstream(config, chatgpt_url)
            cached = _RunConfig(run_id, base_config, *configs)
            self._cache.put(run_path, cached)
        return cached.run_id, cached.chatgpt_config if has_chatgpt_account else cached.config

    async def get_run(self, run_id: str) -> Run:
        """Return the settings of `run_id`, which is empty outside a run."""
        if not run_id:
            return Run()
        if (run := self._runs.get(run_id)) is None:
            self._runs.put(run_id, run := await self._database.run(runs.get_run, run_id))
        return run

    async def register_run(self, run: Run, upstream: str) -> str:
        """Register the URL or preset `upstream` for `run`. Return its path prefix, which /v1 follows."""
        if "." in run.id or not _RUN_PATH.fullmatch(run.id):
            raise make_bad_request_error("A run id must be 1 to 64 letters, digits, hyphens and underscores.")
        outer_run_id, base_url = await self._resolve_final_upstream(_validate_upstream_url(upstream))
        if (await self.get_run(outer_run_id)).is_ephemeral:
            run = run._replace(is_ephemeral=True)
        number = await self._database.run(runs.register_run, run, base_url)
        self._runs.discard(run.id)
        run_path = f"{run.id}.{number}" if number else run.id
        self._cache.discard(run_path)
        return f"/run/{run_path}"

    async def _find_upstream(self, run_path: str) -> tuple[str, str]:
        if client_url := self._config.current.clients.get(run_path):
            return "", client_url  # an agent that `acsd connect` has set up
        if match := _RUN_PATH.fullmatch(run_path):
            base_url = await self._database.run(runs.get_upstream, match["run_id"], int(match["number"] or 0))
            if base_url is not None:
                return match["run_id"], base_url
        message = (
            "acsd does not know this run or client. Start the program again with `acsd run`,"
            " or repeat `acsd connect --apply`."
        )
        raise ProxyError(400, "no_such_run", message, NO_RETRY_HEADERS)

    async def _resolve_final_upstream(self, url: URL) -> tuple[str, str]:
        """Return the id of the run that `url` belongs to, if any, and the provider's URL. acsd never calls itself."""
        host, address = url.host or "", StateDirectory(get_state_dir(self._startup_config)).read_address()
        own_hosts = ("0.0.0.0", socket.gethostname(), self._startup_config.host, *self._config.current.allowed_hosts)
        if not address or url.port != address.port or not (is_loopback(host) or host in map(str.lower, own_hosts)):
            return "", str(url)
        outer_run = re.match(r"/run/([^/]+)", url.path)
        return await self._find_upstream(outer_run[1]) if outer_run else ("", "")


def _validate_upstream_url(text: str) -> URL:
    """Raise ProxyError if `text` is invalid. The error never quotes it, since it may hold a key."""
    try:
        url = URL(UpstreamSettings(base_url=text).base_url or "")
    except (ValidationError, ValueError):
        raise make_bad_request_error(
            "The provider's address must be a preset, or an http:// or https:// URL with no user name or password."
        ) from None
    if url.query_string:
        raise make_bad_request_error(
            "The provider's address has a query, which may hold a key and so is not stored."
            " Set it as base_url in acsd's configuration, and see `acsd connect`."
        )
    return url


def _disable_text_logging(config: Config) -> Config:
    """Return `config` without the settings that write parts of a request to the log directory."""
    settings = config.logging.model_copy(update={"debug_dump_next": False, "log_tool_chain_repair_details": False})
    return config.model_copy(update={"logging": settings})


def _override_upstream(config: Config, base_url: str) -> Config:
    """Return `config` with `base_url` as its default upstream."""
    if not base_url:
        return config
    # The process's key is for its own provider, so a route stays only if it has a URL and does not forward that key.
    providers = {name: entry for name, entry in config.models.providers.items() if not entry.forward_client_key}
    routes = {
        name: route
        if (route.base_url or route.provider in providers) and not route.forward_client_key
        else RouteSettings(model=route.model)
        for name, route in config.models.routes.items()
    }
    configured_upstreams = (config.upstream, *config.models.providers.values())
    behaves_like = next((entry.behaves_like for entry in configured_upstreams if entry.base_url == base_url), None)
    upstream = UpstreamSettings(base_url=base_url, behaves_like=behaves_like)
    return config.model_copy(update={"upstream": upstream, "models": ModelSettings(providers=providers, routes=routes)})
