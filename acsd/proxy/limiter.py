"""Delays a call until its budgets and rate limits have capacity. A budget that cannot be checked rejects the call."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from acsd.config.live import LiveFile
from acsd.config.schema import Config
from acsd.errors import ProxyError
from acsd.faults import Faults
from acsd.lru import Lru
from acsd.proxy import estimates, loop_breaker
from acsd.proxy.call import ModelCall
from acsd.proxy.meter import Meter, build_call_record
from acsd.proxy.shaping_result import ShapingResult
from acsd.spending import budgets, errors
from acsd.spending.alerts import Alert, make_budget_alert, make_unknown_price_alert
from acsd.spending.budgets import BudgetDecision, BudgetStatus
from acsd.spending.rates import RateLimiter, Slot
from acsd.spending.sessions import MAX_TRACKED_SESSIONS
from acsd.store import accounts, alerts, budget_report
from acsd.store.accounts import ReservationRequest
from acsd.store.connection import Connection
from acsd.store.database import Database
from acsd.store.ledger import CallRecord
from acsd.wire import billing
from acsd.wire.reply import CLIENT_CLOSED_REQUEST

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# Capacity also appears without a settlement: after a budget reset, or when the ledger becomes writable again.
RECHECK_SECONDS = 1.0
_SILENT_STATUSES = (BudgetStatus.FITS, BudgetStatus.MUST_WAIT)


class BudgetCheck(NamedTuple):
    """The result of a reservation. Nothing is reserved if `error` is set."""

    error: ProxyError | None = None
    can_downgrade: bool = False  # a cheaper model would avoid `error`
    exceeded: Sequence[BudgetDecision] = ()  # the budgets that are nearly or fully spent, but admit the call


class Limiter:
    """Enforces the budgets, rate limits and loop breaker of the live configuration."""

    def __init__(self, config: LiveFile[Config], database: Database, meter: Meter, faults: Faults) -> None:
        self._config, self._database, self._meter, self._faults = config, database, meter, faults
        self._session_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._settled = asyncio.Event()
        self._rate_limiter = RateLimiter()
        self._is_looping_by_caller: Lru[str, bool] = Lru(MAX_TRACKED_SESSIONS)
        self._abandoned_at_by_credential: Lru[str, float] = Lru(MAX_TRACKED_SESSIONS)
        # The models that are listed as free, but whose replies showed a cost, as a local gateway's do.
        self._is_billed_by_model: Lru[str, bool] = Lru(MAX_TRACKED_SESSIONS)

    def check_for_loop(self, call: ModelCall) -> str | None:
        """Store or end the loop alert of `call`, and return its warning. Raise ProxyError if it is blocking."""
        if alert := loop_breaker.detect_loop(call):
            self._is_looping_by_caller.put(_build_caller(call).key, True)
            self._save_alert(call, alert)
            if alert.is_blocking:
                raise errors.make_alert_error(alert)
            return alert.message
        # A call with a single message, such as one for a title, does not show that a loop has ended.
        if len(call.request.conversation.entries) > 1:
            caller = _build_caller(call)
            if self._is_looping_by_caller.get(caller.key) is not False:
                self._is_looping_by_caller.put(caller.key, False)
                self._schedule_write(lambda db: alerts.delete_alerts(db, caller, "loop"))
        return None

    async def is_downgrading(self, call: ModelCall) -> bool:
        """Return whether a `downgrade` budget has tripped. Checked first, so a call is shaped for one model only."""
        settings = call.config.budget
        return (
            bool(call.config.cheaper.models)
            and any(budget.action == "downgrade" for budget in settings.get_active_budgets().values())
            and await self._run_budget_check(accounts.is_downgrade_tripped, settings, call.budget_session, time.time())
        )

    async def reserve_budgets(self, call: ModelCall, result: ShapingResult, reservation_id: str) -> BudgetCheck:
        """Reserve the worst-case cost of `call`, waiting while other calls' reservations are in the way."""
        has_usd_limit = any(budget.usd is not None for budget in call.config.budget.get_active_budgets().values())
        if has_usd_limit and call.model_info.price_tiers is None:
            return self._reject_call(call, make_unknown_price_alert(call.model_label))
        request = self._build_reservation_request(call, result, reservation_id)
        try:
            decisions = await self._wait_for_decisions(call.budget_session, request)
        except ProxyError as error:
            return BudgetCheck(error)
        for decision in decisions:
            if decision.is_over_budget and budgets.is_blocking(decision, call.is_downgraded):
                alert = make_budget_alert(decision, request.cost_bound.required, call.request.options.model)
                return self._reject_call(call, alert, can_downgrade=decision.budget.action != "block")
        return BudgetCheck(exceeded=[decision for decision in decisions if decision.status not in _SILENT_STATUSES])

    async def is_near_budget(self, call: ModelCall, result: ShapingResult) -> bool:
        """Return whether a budget is nearly used, cannot be checked, or has no room for twice the cost of `call`."""
        if not call.config.budget.get_active_budgets():
            return False
        cost = estimates.compute_cost_bound(call, result, estimates.estimate_prompt_usage(call, result).input).reserved
        try:
            pairs = await self._run_budget_check(
                budget_report.load_accounts, call.config.budget, time.time(), [call.budget_session]
            )
        except ProxyError:
            return True
        return not all(budgets.has_headroom(account, budget, cost) for account, budget in pairs)

    async def wait_for_pending_checks(self) -> None:
        """Wait for the checks that are queued on the database, which run even if their callers were cancelled."""
        with suppress(Exception):
            await self._database.run(lambda _: None)

    def follows_abandoned_call(self, call: ModelCall) -> bool:
        """Return whether the credential's last call to end before `call` started was abandoned."""
        return call.started_at > (self._abandoned_at_by_credential.get(call.identity.credential) or math.inf)

    def record_outcome(self, call: ModelCall, record: CallRecord, is_abandoned: bool) -> None:
        """Update `follows_abandoned_call`, and note whether the model of `call` is billed."""
        if not is_abandoned:
            self._abandoned_at_by_credential.discard(record.credential)
        elif not self._abandoned_at_by_credential.get(record.credential):
            self._abandoned_at_by_credential.put(record.credential, time.time())
        if record.cost_usd:
            self._is_billed_by_model.put(call.model_key, True)

    def wake_waiting_calls(self) -> None:
        self._settled.set()
        self._settled = asyncio.Event()

    async def acquire_rate_slot(self, call: ModelCall, tokens: int) -> Slot:
        """Wait until `tokens` fit the rate limits. Raise ProxyError if that takes over `max_wait_seconds`."""
        settings = call.config.rate_limit
        deadline = time.monotonic() + settings.max_wait_seconds
        while True:
            now = time.monotonic()
            slot_or_delay = self._rate_limiter.acquire_slot(settings, call.budget_session, tokens, now)
            if isinstance(slot_or_delay, Slot):
                return slot_or_delay
            if now + slot_or_delay.seconds > deadline:
                raise errors.make_rate_limit_error(slot_or_delay, settings.window_seconds)
            await asyncio.sleep(slot_or_delay.seconds)

    def _build_reservation_request(
        self, call: ModelCall, result: ShapingResult, reservation_id: str
    ) -> ReservationRequest:
        crash_usage = estimates.apply_requested_options(call, estimates.estimate_prompt_usage(call, result))
        cost_bound = estimates.compute_cost_bound(call, result, crash_usage.input)
        if not (cost_bound.reserved.usd or self._is_billed_by_model.get(call.model_key)):
            cost_bound = replace(cost_bound, is_free=True)
        if not billing.stops_on_disconnect(call.request):
            crash_usage = estimates.add_unseen_output(call, crash_usage)
        crash_record = build_call_record(call, result, CLIENT_CLOSED_REQUEST, crash_usage, None)
        return ReservationRequest(reservation_id, cost_bound, call.is_downgraded, crash_record, _build_caller(call))

    async def _wait_for_decisions(self, budget_session: str, request: ReservationRequest) -> list[BudgetDecision]:
        """Return the budgets' decisions. The call is reserved unless one of them blocks it."""
        async with self._session_locks.setdefault(budget_session, asyncio.Lock()):
            while True:
                # The configuration is read on each pass, so a lowered limit also stops the calls that are waiting.
                settled, settings = self._settled, self._config.get().budget
                decisions = await self._run_budget_check(accounts.reserve_budgets, settings, request, time.time())
                blocking = [decision for decision in decisions if budgets.is_blocking(decision, request.is_downgraded)]
                if not blocking or any(decision.is_over_budget for decision in blocking):
                    return decisions
                with suppress(TimeoutError):
                    async with asyncio.timeout(RECHECK_SECONDS):
                        await settled.wait()

    def _reject_call(self, call: ModelCall, alert: Alert, can_downgrade: bool = False) -> BudgetCheck:
        if alert.kind != "quota":  # that alert follows from the stored reading
            self._save_alert(call, alert)
        return BudgetCheck(errors.make_alert_error(alert), can_downgrade)

    def _save_alert(self, call: ModelCall, alert: Alert) -> None:
        caller, now = _build_caller(call), time.time()
        self._schedule_write(lambda db: alerts.save_alert(db, caller, alert, now))

    def _schedule_write(self, write: Callable[[Connection], None]) -> None:
        self._database.schedule_write(write, lambda error: log.debug("cannot update an alert: %s", error))

    async def _run_budget_check(
        self, check: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        try:
            await asyncio.shield(self._meter.flush_settlements())
            return await self._database.run(check, *args, **kwargs)
        except Exception as error:
            self._faults.record_error("budget", error, "the call is rejected")
            raise errors.make_unchecked_budget_error() from None


def _build_caller(call: ModelCall) -> alerts.Caller:
    parts = call.budget_session, call.identity.session_key, call.identity.task_id, call.request.options.model
    return alerts.Caller(hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest(), call.budget_session)
