"""Answers a call from the reply cache, or stores its reply. A fault here only costs a hit."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from acsd.faults import Faults
from acsd.history.album_repository import AlbumRepository
from acsd.history.reply_storage import MAX_REPLY_BYTES, ReplyStorage
from acsd.proxy.call import ModelCall
from acsd.proxy.meter import Meter
from acsd.proxy.reply_stream import ClientReply, ReplyStream
from acsd.proxy.semantic_cache import SemanticCache
from acsd.replies import keys
from acsd.replies.keys import CacheControl
from acsd.shaping import compaction
from acsd.store import replies
from acsd.store.replies import Question, StoredReply, Tier
from acsd.tasks import ShieldedTasks
from acsd.wire import sse
from acsd.wire.dialect import Ending
from acsd.wire.endpoints import parse_endpoint
from acsd.wire.reply import Reply

log = logging.getLogger(__name__)

HIT_HEADER = "x-acs-cache"
MAX_INLINE_REPLY_BYTES = 32 << 10  # a longer reply is parsed on a thread
USAGE_TAIL_BYTES = 4096
MAX_PENDING_HITS = 16


@dataclass
class Lookup:
    """The reply cache's part in one call."""

    cached_reply: ClientReply | None = None
    stream: ReplyStream | None = None  # set by the caller; stored on exit if it is complete


@dataclass
class _Query:
    call: ModelCall
    key_scope: list[str]
    key: bytes
    stored_after: float  # older replies do not match
    generation: int
    question: Question | None = None


class ReplyCache:
    """The exact tier, with the semantic tier behind it. Concurrent identical calls share one upstream request."""

    def __init__(
        self,
        storage: ReplyStorage,
        semantic_cache: SemanticCache,
        repository: AlbumRepository,
        meter: Meter,
        tasks: ShieldedTasks,
        faults: Faults,
    ) -> None:
        self._storage, self._semantic_cache, self._repository = storage, semantic_cache, repository
        self._meter, self._tasks, self._faults = meter, tasks, faults
        # The result of each future is whether its client stayed connected.
        self._in_flight: dict[bytes, asyncio.Future[bool]] = {}
        self._pending_hits: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def open_lookup(self, call: ModelCall) -> AsyncIterator[Lookup]:
        """Yield a Lookup with the cached reply to `call`, if there is one. On exit, store `Lookup.stream`."""
        if (query := self._build_query(call)) is None:
            yield Lookup()
            return
        exact_hit = await self._find_or_wait(query)
        if exact_hit and not call.is_observed:
            yield Lookup(await self._serve_hit(call, "exact", exact_hit))
            return
        finished: asyncio.Future[bool] = asyncio.Future()
        self._in_flight.setdefault(query.key, finished)
        lookup, is_connected = Lookup(), True
        try:
            semantic_hit = None if exact_hit else await self._find_semantic_hit(query)
            if semantic_hit and not (call.is_observed or call.config.cache.semantic.shadow):
                lookup.cached_reply = await self._serve_hit(call, "semantic", semantic_hit)
            else:
                self._tasks.run_shielded(self._record_miss(bool(exact_hit or semantic_hit)))
            yield lookup
        except (asyncio.CancelledError, ConnectionError):
            is_connected = False
            raise
        finally:
            # SDKs disconnect on a stream's final event, so a cancelled call may have a complete reply too.
            await self._tasks.run_shielded(self._finish_lookup(query, lookup.stream, finished, is_connected))

    async def wait_for_pending_hits(self) -> None:
        """Return once every served hit is in the ledger and in the cache's counters."""
        if self._pending_hits:
            await asyncio.wait(self._pending_hits)

    def _build_query(self, call: ModelCall) -> _Query | None:
        """Return None if `call` bypasses the cache."""
        settings, request, headers = call.config.cache, call.request, call.headers
        if not (settings.enabled and keys.is_in_scope(request, headers, settings.scope)):
            return None
        # Every program that an agent starts inherits its run's address, and does not expect a cached reply.
        if call.client_request.run_id and not (settings.is_configured or keys.has_cache_request(headers)):
            return None
        cache_control = CacheControl.parse_headers(headers)
        if not cache_control.may_store or self._is_compacting(call):
            return None
        key_scope, max_age_seconds = _build_key_scope(call), min(settings.ttl_seconds, cache_control.max_age_seconds)
        stored_after = call.started_at - max_age_seconds if max_age_seconds else math.inf
        key = keys.compute_exact_key(request, headers, key_scope)
        return _Query(call, key_scope, key, stored_after, self._storage.generation)

    def _is_compacting(self, call: ModelCall) -> bool:
        """An album must see its summary request, and after a compaction the prompt holds more than the request."""
        conversation = call.request.conversation
        return (
            not parse_endpoint(call.client_request.path).is_cacheable
            or compaction.is_summary_request(conversation)
            or compaction.find_summary(conversation, 0, call.identity, self._repository.summaries) is not None
        )

    async def _find_or_wait(self, query: _Query) -> StoredReply | None:
        """Return the exact hit, after waiting for an identical call that is in flight."""
        hit = await self._find_exact_hit(query)
        can_wait = not query.call.is_observed and query.stored_after < query.call.started_at
        while can_wait and not hit and (earlier_call := self._in_flight.get(query.key)):
            # After a failure all waiters proceed at once, instead of each waiting for the next one to fail.
            can_wait = not await asyncio.shield(earlier_call)
            hit = await self._find_exact_hit(query)
        return hit

    async def _find_exact_hit(self, query: _Query) -> StoredReply | None:
        with self._faults.suppress_errors("cache"):
            return await self._storage.find_reply(query.key, query.stored_after)
        return None

    async def _find_semantic_hit(self, query: _Query) -> StoredReply | None:
        if query.call.config.cache.semantic.enabled:
            with self._faults.suppress_errors("cache"):
                query.question, key = await self._semantic_cache.find_match(
                    self._storage.database, query.call, query.key_scope, query.stored_after
                )
                return await self._storage.find_reply(key, query.stored_after) if key else None
        return None

    async def _serve_hit(self, call: ModelCall, tier: Tier, stored: StoredReply) -> ClientReply:
        # A hit is free, so its client waits for the ledger only if that has a backlog.
        recording = self._tasks.run_shielded(self._record_hit(call, tier, stored))
        self._pending_hits.add(recording)
        recording.add_done_callback(self._pending_hits.discard)
        if len(self._pending_hits) > MAX_PENDING_HITS:
            await self.wait_for_pending_hits()
        headers = {
            "content-type": "text/event-stream" if stored.is_stream else "application/json",
            HIT_HEADER: tier,
            "age": str(max(0, int(time.time() - stored.stored_at))),
        }
        return ClientReply(200, headers, _strip_unrequested_usage(call, stored))

    async def _record_hit(self, call: ModelCall, tier: Tier, stored: StoredReply) -> None:
        with self._faults.suppress_errors("cache"):
            usage = Reply(call.request.dialect, 200, stored.body, stored.is_stream).read_usage()
            record = await self._meter.record_cache_hit(call, tier, usage)
            log.info("200 %s %s/%s reply-cache=%s", record.model, record.lane, record.session_key or "-", tier)
            tokens = usage.input + usage.output if usage else 0
            await self._storage.database.run(replies.record_hit, tier, stored.key, record, tokens)

    async def _record_miss(self, would_have_hit: bool) -> None:
        with self._faults.suppress_errors("cache"):
            await self._storage.database.run(replies.record_miss, would_have_hit)

    async def _finish_lookup(
        self, query: _Query, stream: ReplyStream | None, finished: asyncio.Future[bool], is_connected: bool
    ) -> None:
        """Store the reply in `stream` if it is cacheable, then release the calls that wait for it."""
        if stream and stream.is_complete and stream.status == 200:
            with self._faults.suppress_errors("cache"):
                await self._store_reply(query, stream.reply)
        finished.set_result(is_connected)
        if self._in_flight.get(query.key) is finished:
            del self._in_flight[query.key]

    async def _store_reply(self, query: _Query, reply: Reply) -> None:
        if len(reply.body) >= MAX_REPLY_BYTES:
            return
        is_short = len(reply.body) <= MAX_INLINE_REPLY_BYTES
        ending = reply.classify_ending() if is_short else await asyncio.to_thread(reply.classify_ending)
        if ending is not Ending.INCOMPLETE and query.generation == self._storage.generation:
            stored = StoredReply(query.key, time.time(), reply.is_stream, reply.body)
            question = query.question if ending is Ending.TEXT else None
            await self._storage.save_reply(stored, query.call.identity.session_key, question, query.call.config.cache)


def _build_key_scope(call: ModelCall) -> list[str]:
    """Return the values, beside the request itself, that must be equal for two calls to share a reply."""
    route, client_request = call.route, call.client_request
    credentials = [call.identity.credential, route.api_key or "", repr(sorted(route.headers.items()))]
    return [*credentials, str(route.base_url), client_request.path, client_request.url.raw_query_string, route.model]


def _strip_unrequested_usage(call: ModelCall, stored: StoredReply) -> bytes:
    """Return the stored body without the usage event, unless the client requested one."""
    request = call.request
    if not (stored.is_stream and request.options.usage_fields):
        return stored.body
    # The usage event is second to last, and splitting a whole long stream would take longer than the rest of the hit.
    start = sse.find_last_event_boundary(stored.body[:-USAGE_TAIL_BYTES])
    dialect, events = request.dialect, sse.split_events(stored.body[start:])
    tail = [dialect.hide_usage(event, stored.body) if dialect.is_usage_event(event) else event for event in events]
    return b"".join([stored.body[:start], *tail])
