"""Refreshes the provider's cache of an idle conversation while the expected saving exceeds the cost.

The last request of each conversation, with its API key, is held in memory and nowhere else.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from acsd.config.live import LiveFile
from acsd.config.schema import Config
from acsd.errors import ProxyError
from acsd.faults import Faults
from acsd.lru import Lru
from acsd.proxy import cache_planner
from acsd.proxy.attempt import AttemptFactory
from acsd.proxy.call import ModelCall
from acsd.proxy.lever_store import LeverStore
from acsd.proxy.request_builder import build_upstream_request
from acsd.proxy.shaping_result import ShapingResult
from acsd.shaping.album import Album
from acsd.spending.cache_lifetime import Ttl
from acsd.spending.lever_state import CacheEntry
from acsd.spending.levers import Lever
from acsd.upstream.cache_terms import CacheTerms
from acsd.wire.refresh import is_warm_up

log = logging.getLogger(__name__)

# Due times are compared with the wall clock at this interval. A timer would not count the time of a system sleep.
POLL_SECONDS = 5
# A refresh is not sent in the last seconds of an entry, since it could arrive after the expiry.
MIN_REMAINING_SECONDS = 5
MAX_HELD_BYTES = 128 << 20
MAX_ENDED_RUNS = 1024


@dataclass(eq=False)
class _HeldCall:
    """A conversation's last main call, with what is needed to send it again."""

    call: ModelCall
    result: ShapingResult
    album: Album
    terms: CacheTerms
    ttl: Ttl
    attempts: AttemptFactory
    is_loaded: Callable[[Album], bool]
    config: Config
    size_bytes: int
    task: asyncio.Task[None] | None = None  # the refresh in flight


class KeepAlive:
    """The scheduler. A refresh is an ordinary attempt: reserved under the budgets, and a row in the ledger."""

    def __init__(self, config: LiveFile[Config], levers: LeverStore, faults: Faults) -> None:
        self._config, self._levers, self._faults = config, levers, faults
        self._held_calls: dict[str, _HeldCall] = {}  # by album id, oldest first
        self.held_bytes = 0
        self._ended_runs: Lru[str, bool] = Lru(MAX_ENDED_RUNS)
        self._poll_task: asyncio.Task[None] | None = None
        self._refresh_tasks: set[asyncio.Task[None]] = set()
        self._is_announced = False

    def track_call(
        self, call: ModelCall, result: ShapingResult, attempts: AttemptFactory, is_loaded: Callable[[Album], bool]
    ) -> None:
        """End the pause of the conversation of `call`, which is about to be sent, and hold `call` for the next one.

        It is released once `is_loaded` is false for its album, as after a reset or a deletion.
        """
        plan, album = result.cache_plan, result.album
        if album is None or not plan.is_main:
            return
        self._release_call(album.id)
        if plan.ttl is None or call.identity.subscription or call.is_observed:
            return
        terms = cache_planner.build_cache_terms(call, plan.cache_api)
        if (
            not (terms and terms.can_refresh)
            or is_warm_up(call.request)
            or self._ended_runs.get(call.client_request.run_id)
        ):
            return
        size_bytes, config = len(call.request.body) + album.size_bytes, self._config.current
        self._held_calls[album.id] = _HeldCall(
            call, result, album, terms, plan.ttl, attempts, is_loaded, config, size_bytes
        )
        self.held_bytes += size_bytes
        while self.held_bytes > MAX_HELD_BYTES:
            self._release_call(next(iter(self._held_calls)))
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll())

    async def stop_run(self, run_id: str) -> None:
        """Stop refreshing the conversations of `run_id`, whose agent has exited."""
        self._ended_runs.put(run_id, True)
        album_ids = [
            album_id for album_id, held in self._held_calls.items() if held.call.client_request.run_id == run_id
        ]
        for album_id in album_ids:
            self._release_call(album_id)
        with self._faults.suppress_errors("ledger"):
            await self._levers.record_exits(album_ids)

    async def send_due_refreshes(self) -> None:
        """Send the refreshes that are due now, and wait for their replies."""
        self._start_due_refreshes()
        await asyncio.gather(*self._refresh_tasks)

    async def close(self) -> None:
        tasks = [*self._refresh_tasks, *filter(None, [self._poll_task])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _poll(self) -> None:
        while self._held_calls:
            await asyncio.sleep(POLL_SECONDS)
            self._start_due_refreshes()

    def _start_due_refreshes(self) -> None:
        now, config = time.time(), self._config.get()
        for held in [held for held in self._held_calls.values() if held.task is None]:
            # A new configuration may have other keys, routes or budgets than the held call.
            is_outdated = held.config is not config and held.config != config
            entry = self._get_entry(held)
            if is_outdated or not held.is_loaded(held.album) or self._is_too_late(held, now):
                self._release_call(held.album.id)
            elif entry and now >= entry.used_at + held.ttl.get_refresh_delay(bool(entry.refreshed_at)):
                held.task = asyncio.create_task(self._refresh_or_release(held, entry))
                self._refresh_tasks.add(held.task)
                held.task.add_done_callback(self._refresh_tasks.discard)

    def _get_entry(self, held: _HeldCall) -> CacheEntry | None:
        """Return the cache entry that `held` wrote, or None if it is in flight or has failed."""
        entry = self._levers.get_state(held.album.id).entry
        return entry if entry and entry.called_at == held.call.started_at else None

    def _is_too_late(self, held: _HeldCall, now: float) -> bool:
        entry = self._get_entry(held)
        refreshed_at = entry.refreshed_at if entry else None
        expires_at = (refreshed_at or held.call.started_at) + held.ttl.get_lifetime(bool(refreshed_at))
        return now > expires_at - MIN_REMAINING_SECONDS

    def _release_call(self, album_id: str) -> None:
        if held := self._held_calls.pop(album_id, None):
            self.held_bytes -= held.size_bytes

    async def _refresh_or_release(self, held: _HeldCall, entry: CacheEntry) -> None:
        used_at = entry.used_at
        with self._faults.suppress_errors("keep_alive"), suppress(ProxyError):
            await self._levers.load_pauses(time.time())
            if self._is_profitable(held, entry):
                await self._send_refresh(held)
        held.task = None
        if entry.used_at == used_at and self._held_calls.get(held.album.id) is held:
            self._release_call(held.album.id)

    def _is_profitable(self, held: _HeldCall, entry: CacheEntry) -> bool:
        call, state = held.call, self._levers.get_state(held.album.id)
        if self._levers.find_stop_reason(call, state, Lever.REFRESHES):
            return False
        return held.terms.should_refresh(state, entry, partial(self._levers.get_odds, call.identity.agent))

    async def _send_refresh(self, held: _HeldCall) -> None:
        request = held.terms.api.build_refresh(held.call.request)
        client_request = replace(held.call.client_request, received_at=time.time())
        call = replace(held.call, client_request=client_request, request=request)
        result = replace(held.result, cache_plan=replace(held.result.cache_plan, is_refresh=True))
        if await held.attempts.limiter.is_near_budget(call, result):
            return
        async with held.attempts.create_attempt(call, result) as attempt:
            check = await attempt.reserve_capacity()
            is_current = self._held_calls.get(held.album.id) is held and held.is_loaded(held.album)
            if check.error or check.exceeded or not is_current or self._is_too_late(held, time.time()):
                return
            self._announce_first_use()
            await attempt.send_request(build_upstream_request(call, result), read_ahead=True)

    def _announce_first_use(self) -> None:
        if not self._is_announced:
            self._is_announced = True
            log.warning(
                "keep-alive is refreshing an idle conversation's cache with your API key. Each refresh is billed as a"
                " cache read, and `acsd explain` shows the net saving. To turn it off, set keep_alive.enabled = false"
            )
