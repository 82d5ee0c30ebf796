"""The daemon's periodic background jobs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from acsd.history import deletion
from acsd.reports.caches import update_report_caches
from acsd.server.services import Services

log = logging.getLogger(__name__)

INDEX_INTERVAL_SECONDS = 5
INDEX_THROTTLE_SECONDS = 1
# After a shorter gap, an agent is probably running a quick tool between two calls.
MIN_IDLE_SECONDS = 2
RETENTION_DELAY_SECONDS = 60
# The first commit after a checkpoint waits for an fsync, so most calls should not follow one.
CHECKPOINT_INTERVAL_SECONDS = 30
MAX_UNCHECKPOINTED_ROWS = 1000
FAULT_DELAY_SECONDS = 60


class Job(NamedTuple):
    """A function that is called periodically."""

    fault_kind: str
    function: Callable[[Services], Awaitable[None]]
    initial_delay_seconds: float
    interval_seconds: float


@asynccontextmanager
async def run_jobs(services: Services) -> AsyncIterator[None]:
    """Run every job until the block exits."""
    eviction_seconds = min(30, 60 * services.startup_config.sessions.sub_agent_ttl_minutes)
    jobs = [
        Job("index", update_index, INDEX_INTERVAL_SECONDS, INDEX_INTERVAL_SECONDS),
        Job("retention", apply_retention, RETENTION_DELAY_SECONDS, 3600),
        Job("checkpoint", checkpoint_database, CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_INTERVAL_SECONDS),
        Job("checkpoint", checkpoint_large_wal, 1, 1),
        Job("retention", end_idle_runs, 60, 60),
        Job("reports", update_reports, 5, 60),
        Job("cache", maintain_reply_cache, 0, 60),
        Job("storage", evict_idle_sub_agents, eviction_seconds, eviction_seconds),
    ]
    tasks = [asyncio.create_task(_repeat_job(services, job)) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def update_index(services: Services) -> None:
    """Index new messages. Indexing competes with calls for the CPU, so it is throttled unless the daemon is idle."""

    async def throttle_indexing() -> None:
        if services.calls.idle_seconds < MIN_IDLE_SECONDS:
            await asyncio.sleep(INDEX_THROTTLE_SECONDS)

    for album_services in services.all_album_services:
        await album_services.indexer.update_index(throttle=throttle_indexing)


async def apply_retention(services: Services) -> None:
    settings, reader = services.config.get().retention, services.databases.album_reader
    if deleted_count := await deletion.apply_retention(services.repository, reader, settings, time.time()):
        log.info("the retention rule deleted %d idle albums", deleted_count)
    await services.indexer.prune_index()


async def checkpoint_database(services: Services) -> None:
    """Sync the WAL to the disk, which bounds what a power failure loses."""
    await services.databases.ledger.run_checkpoint()


async def checkpoint_large_wal(services: Services) -> None:
    """Checkpoint after many writes, so that no commit waits long behind an automatic checkpoint."""
    await services.databases.ledger.run_checkpoint(MAX_UNCHECKPOINTED_ROWS)


async def update_reports(services: Services) -> None:
    await update_report_caches(services.databases)


async def end_idle_runs(services: Services) -> None:
    await services.ephemeral_runs.end_idle_runs(time.time())


async def maintain_reply_cache(services: Services) -> None:
    """Load or release the semantic models, and delete expired replies even if no new one is stored."""
    settings = services.config.current.cache
    services.semantic_cache.prepare_models(settings)
    for album_services in services.all_album_services:
        await album_services.reply_storage.prune_replies(settings, time.time())


async def evict_idle_sub_agents(services: Services) -> None:
    ttl_seconds = 60 * services.config.current.sessions.sub_agent_ttl_minutes
    for album_services in services.all_album_services:
        album_services.repository.evict_idle_sub_agents(time.time() - ttl_seconds)


async def _repeat_job(services: Services, job: Job) -> None:
    delay_seconds = job.initial_delay_seconds
    while True:
        await asyncio.sleep(delay_seconds)
        delay_seconds = job.interval_seconds + FAULT_DELAY_SECONDS
        with services.faults.suppress_errors(job.fault_kind):
            await job.function(services)
            delay_seconds = job.interval_seconds
