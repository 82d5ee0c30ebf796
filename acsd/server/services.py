"""Constructs and closes the daemon's long-lived objects."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from acsd.config.live import LiveFile
from acsd.config.loading import ConfigSources, get_database_path, get_log_path, get_state_dir
from acsd.config.schema import Config
from acsd.faults import Faults
from acsd.history.album_repository import AlbumRepository
from acsd.history.deletion import TextStore
from acsd.history.indexer import Indexer
from acsd.history.queries import HistoryQueries
from acsd.history.reply_storage import ReplyStorage
from acsd.operations import Operations
from acsd.proxy.attempt import AttemptFactory
from acsd.proxy.auto_recall import AutoRecall
from acsd.proxy.cache_planner import CachePlanner
from acsd.proxy.call import ClientRequest
from acsd.proxy.call_log import CallLog
from acsd.proxy.call_parser import CallParser
from acsd.proxy.context_windows import ContextWindows
from acsd.proxy.feedback import ProviderFeedback
from acsd.proxy.keep_alive import KeepAlive
from acsd.proxy.limiter import Limiter
from acsd.proxy.meter import Meter
from acsd.proxy.model_chain import ModelChainFactory
from acsd.proxy.pipeline import Pipeline
from acsd.proxy.reply_cache import ReplyCache
from acsd.proxy.semantic_cache import SemanticCache
from acsd.proxy.shaper import Shaper
from acsd.proxy.upstream_client import UpstreamClient
from acsd.server.album_services import AlbumServices
from acsd.server.ephemeral import EphemeralRuns
from acsd.server.run_config import RunConfigs
from acsd.spending.sessions import BudgetSessions
from acsd.store import accounts
from acsd.store.database import Database
from acsd.store.databases import Databases, open_databases
from acsd.tasks import ShieldedTasks
from acsd.upstream import forwarding
from acsd.upstream.model_resolver import ModelResolver

SEARCH_INDEX_TIMEOUT_SECONDS = 10


class CallsInFlight(set[asyncio.Task[Any]]):
    """The handlers of the API requests in flight."""

    _ended_at = -math.inf

    def end_call(self, handler: asyncio.Task[Any]) -> None:
        self.remove(handler)
        self._ended_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self else time.monotonic() - self._ended_at


@dataclass(frozen=True)
class Services(AlbumServices):
    """The objects that route handlers and jobs use. The inherited ones are those of the stored albums."""

    sources: ConfigSources
    config: LiveFile[Config]
    startup_config: Config  # the address and the directories keep these values until a restart
    admin_token: str
    semantic_cache: SemanticCache
    run_configs: RunConfigs
    upstream_client: UpstreamClient
    ephemeral_runs: EphemeralRuns
    tasks: ShieldedTasks
    faults: Faults
    run_end_callbacks: list[Callable[[str], Coroutine[Any, Any, None]]]  # each takes the id of a run that has ended
    started_at: float = field(default_factory=time.time)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    calls: CallsInFlight = field(default_factory=CallsInFlight)

    @property
    def all_album_services(self) -> tuple[AlbumServices, ...]:
        return self, self.ephemeral_runs.in_memory

    def select_pipeline(self, client_request: ClientRequest) -> Pipeline:
        """Return the pipeline whose album database may hold the text of `client_request`."""
        if not client_request.is_ephemeral:
            return self.pipeline
        self.ephemeral_runs.record_call(client_request.run_id, client_request.received_at)
        return self.ephemeral_runs.in_memory.pipeline


SERVICES = web.AppKey("services", Services)


@asynccontextmanager
async def open_services(sources: ConfigSources, config: LiveFile[Config], admin_token: str) -> AsyncIterator[Services]:
    settings, tasks, faults = config.current, ShieldedTasks(), Faults()
    async with AsyncExitStack() as stack:
        databases = await stack.enter_async_context(open_databases(get_database_path(settings), settings.state.enabled))
        memory_database = await stack.enter_async_context(Database(None))
        http_session = await stack.enter_async_context(forwarding.open_session())

        meter = Meter(databases.ledger, faults)
        stack.push_async_callback(meter.close)
        budget_sessions = BudgetSessions(await databases.ledger.run(accounts.list_recent_sessions, time.time()))
        await meter.settle_abandoned_calls()
        semantic_cache = SemanticCache(config, get_state_dir(settings) / "models")
        stack.callback(semantic_cache.close)
        resolver, call_log = ModelResolver(sources.environ), CallLog(get_log_path(settings).parent)
        limiter = Limiter(config, databases.ledger, meter, faults)
        windows = await ContextWindows.open(databases.ledger)
        upstream_client = UpstreamClient(http_session, call_log)
        parser, chains = CallParser(resolver, budget_sessions), ModelChainFactory(resolver, call_log)
        cache_planner, keep_alive = CachePlanner(meter.levers), KeepAlive(config, meter.levers, faults)

        async def open_album_services(databases: Databases, ephemeral_store: TextStore | None) -> AlbumServices:
            repository = await AlbumRepository.open(databases, faults)
            reply_storage = ReplyStorage(databases.albums)
            indexer = await stack.enter_async_context(aclosing(Indexer(databases)))
            history = HistoryQueries(
                databases, repository, reply_storage, indexer, config.get, SEARCH_INDEX_TIMEOUT_SECONDS, ephemeral_store
            )
            feedback = ProviderFeedback(repository, windows, faults)
            pipeline = Pipeline(
                parser=parser,
                reply_cache=ReplyCache(reply_storage, semantic_cache, repository, meter, tasks, faults),
                chains=chains,
                shaper=Shaper(repository, feedback, AutoRecall(indexer, http_session, faults), cache_planner, faults),
                limiter=limiter,
                attempts=AttemptFactory(limiter, upstream_client, meter, feedback, call_log, tasks),
                keep_alive=keep_alive,
                faults=faults,
            )
            operations = Operations(databases, history, reply_storage, config.get)
            return AlbumServices(databases, repository, indexer, reply_storage, pipeline, operations)

        in_memory = await open_album_services(databases.replace_albums(memory_database), None)
        stored = await open_album_services(replace(databases, ephemeral_albums=memory_database), in_memory.text_store)
        ephemeral_runs = EphemeralRuns(stored, in_memory)

        stack.push_async_callback(tasks.wait_until_idle)
        stack.push_async_callback(keep_alive.close)
        yield Services(
            **vars(stored),
            sources=sources,
            config=config,
            startup_config=settings,
            admin_token=admin_token,
            semantic_cache=semantic_cache,
            run_configs=RunConfigs(databases.ledger, config, settings),
            upstream_client=upstream_client,
            ephemeral_runs=ephemeral_runs,
            tasks=tasks,
            faults=faults,
            run_end_callbacks=[keep_alive.stop_run, ephemeral_runs.end_run],
        )
