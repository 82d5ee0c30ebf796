"""Prices a call and writes it to the ledger."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

from acsd.faults import Faults
from acsd.proxy.call import ModelCall
from acsd.proxy.lever_accounting import CallAccounting
from acsd.proxy.lever_store import LeverStore
from acsd.proxy.shaping_result import ShapingResult
from acsd.shaping import compaction
from acsd.shaping.identity import Lane
from acsd.spending.cache_lifetime import PauseKind
from acsd.spending.levers import Lever
from acsd.spending.prices import Usage, compute_cost_usd, compute_list_price_usd
from acsd.spending.savings import estimate_repeat_usage
from acsd.store import accounts, ledger
from acsd.store.accounts import Settlement
from acsd.store.connection import Connection
from acsd.store.database import Database
from acsd.store.ledger import CallRecord
from acsd.wire.reply import Reply

log = logging.getLogger(__name__)

MAX_PENDING_SETTLEMENTS = 50_000
RETRY_SECONDS = 5


class Meter:
    """Writes ledger rows. A row that cannot be written is retried with the next one, and every RETRY_SECONDS."""

    def __init__(self, database: Database, faults: Faults) -> None:
        self._database, self._faults = database, faults
        self._pending_settlements: deque[Settlement] = deque(maxlen=MAX_PENDING_SETTLEMENTS)
        self.levers = LeverStore(database, faults)
        self._retry_task: asyncio.Task[None] | None = None

    async def settle_abandoned_calls(self) -> None:
        """Charge an estimate for each reservation that a crashed daemon left. Called once, at start-up."""
        if abandoned := await self._database.run(accounts.list_abandoned_reservations):
            log.warning("%d calls were in flight when acsd last crashed; each is charged an estimate", len(abandoned))
            await self.write_settlements(*abandoned)

    def price_call(self, call: ModelCall, result: ShapingResult, reply: Reply, usage: Usage) -> CallRecord:
        """Return the ledger row of a finished call. Call it once per call, in order: it updates the lever state."""
        plan, pause_kind, saved_usd = result.cache_plan, _classify_pause(call, result, reply), {}
        album, draft, shaped, direct = result.album, result.draft, result.shaped_size, result.direct_size
        if album and draft and shaped and direct and (usage.prompt_tokens or plan.is_refresh):
            with self._faults.suppress_errors("ledger"):
                accounting = CallAccounting(self.levers, album, call, result, usage)
                if plan.is_refresh:
                    saved_usd = accounting.record_refresh(reply.status, time.time())
                else:
                    saved_usd = accounting.record_call(draft, shaped, direct, pause_kind)
        total_usd = None if call.model_info.price_tiers is None and usage.input else sum(saved_usd.values(), 0.0)
        record = build_call_record(call, result, reply.status, usage, total_usd)
        starts_pause = plan.cache_api and plan.is_main and not plan.is_refresh and usage.input
        return record._replace(
            pause_kind=pause_kind.value if starts_pause else "",
            saved_markers_usd=saved_usd.get(Lever.MARKERS, 0.0),
            saved_lifetime_usd=saved_usd.get(Lever.LIFETIME, 0.0),
            saved_refreshes_usd=saved_usd.get(Lever.REFRESHES, 0.0),
            saved_trims_usd=saved_usd.get(Lever.TRIMS, 0.0),
            saved_carry_usd=saved_usd.get(Lever.CARRY, 0.0),
        )

    async def record_cache_hit(self, call: ModelCall, tier: str, cached_usage: Usage | None) -> CallRecord:
        """Record a call that the reply cache answered. `cached_usage` is the usage in the cached reply."""
        price_tiers, saved_usd = call.model_info.price_tiers, None
        if cached_usage and price_tiers:
            saved_usd = compute_list_price_usd(estimate_repeat_usage(cached_usage), price_tiers)
        record = build_call_record(call, ShapingResult(), 200, Usage(0, 0), saved_usd)._replace(reply_cache=tier)
        await self.write_settlements(Settlement(record))
        return record

    async def write_settlements(self, *settlements: Settlement) -> None:
        """Write `settlements`, or keep them in memory if the database fails."""
        self._pending_settlements.extend(settlements)
        try:
            await self.flush_settlements()
        except Exception as error:
            self._faults.record_error("ledger", error, "its rows are kept in memory until they can be written")
            if self._retry_task is None or self._retry_task.done():
                self._retry_task = asyncio.create_task(self._retry_flush())

    async def flush_settlements(self) -> None:
        """Write the pending settlements. Raise the database's error on failure."""
        if batch := list(self._pending_settlements):
            self._pending_settlements.clear()
            states = []
            with self._faults.suppress_errors("ledger"):  # no error in a state may lose a call's row
                states = self.levers.pop_unsaved_states()

            def write_batch(db: Connection) -> None:
                accounts.settle_calls(db, batch)
                ledger.save_lever_states(db, states)

            try:
                await self._database.write(write_batch)
            except Exception:
                self._pending_settlements.extend(batch)
                raise

    async def close(self) -> None:
        await self.write_settlements()
        if self._retry_task:
            self._retry_task.cancel()

    async def _retry_flush(self) -> None:
        while self._pending_settlements:
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(Exception):
                await self.flush_settlements()


def build_call_record(
    call: ModelCall, result: ShapingResult, status: int, usage: Usage, saved_usd: float | None
) -> CallRecord:
    identity = call.identity
    is_free = not (usage.input or usage.output or usage.reported_usd)
    return CallRecord(
        started_at=call.started_at,
        seconds=time.time() - call.started_at,
        api=call.request.dialect.name,
        model=call.model_label,
        upstream=call.route.host,
        status=status,
        credential=identity.credential,
        lane=identity.lane,
        session_key=identity.session_key,
        task_id=identity.task_id,
        task_name=identity.task_name,
        batch_name=identity.batch_name,
        group_name=identity.group_name,
        album=result.album.id if result.album else None,
        step=result.step,
        observed=call.is_observed or result.is_observed,
        estimated=usage.estimated,
        input_tokens=usage.input,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        output_tokens=usage.output,
        cost_usd=0.0 if is_free else compute_cost_usd(usage, call.model_info.price_tiers),
        saved_usd=saved_usd,
        run_id=call.client_request.run_id,
        budget_session=call.budget_session,
        asked_model=call.swapped_from,
        project=call.client_request.run_project or identity.project,
        agent=identity.agent,
        purpose="refresh" if result.cache_plan.is_refresh else "",
        cache_ttl_seconds=result.cache_plan.ttl.seconds if result.cache_plan.ttl else None,
        client_tokens=_estimate_client_tokens(call, result, usage),
    )


def _estimate_client_tokens(call: ModelCall, result: ShapingResult, usage: Usage) -> int | None:
    """Return the size of the client's own history in provider tokens, if a shaped prompt was sent and billed.

    It is 0 after a compaction request, and None after any other call that does not extend the history.
    """
    plan, shaped, direct = result.cache_plan, result.shaped_size, result.direct_size
    if result.prompt is None or not usage.input or plan.is_refresh:
        return None
    if call.is_provider_compaction or (not plan.is_main and compaction.is_summary_request(call.request.conversation)):
        return 0
    return round(usage.prompt_tokens * direct.tokens / shaped.tokens) if shaped and direct and plan.is_main else None


def _classify_pause(call: ModelCall, result: ShapingResult, reply: Reply) -> PauseKind:
    if (cache_api := result.cache_plan.cache_api) and cache_api.has_tool_calls(reply):
        return PauseKind.TOOL
    return PauseKind.PERSON if call.identity.lane is Lane.MAIN else PauseKind.EXIT
