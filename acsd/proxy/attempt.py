"""One request to one model: reserved before it is sent, and metered exactly once, however it ends."""

import asyncio
import math
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from acsd.errors import ProxyError
from acsd.proxy import estimates
from acsd.proxy.call import ModelCall
from acsd.proxy.call_log import CallLog
from acsd.proxy.feedback import ProviderFeedback
from acsd.proxy.limiter import BudgetCheck, Limiter
from acsd.proxy.meter import Meter
from acsd.proxy.reply_stream import ReplyStream
from acsd.proxy.request_builder import UpstreamRequest
from acsd.proxy.shaping_result import ShapingResult
from acsd.proxy.upstream_client import UpstreamClient
from acsd.spending.prices import Usage
from acsd.spending.quotas import QuotaReading
from acsd.spending.rates import Slot
from acsd.store.accounts import Settlement
from acsd.store.ledger import CallRecord
from acsd.tasks import ShieldedTasks
from acsd.upstream.forwarding import TIMEOUT_ERROR_CODE
from acsd.upstream.quota_headers import read_quota_headers
from acsd.wire import billing
from acsd.wire.reply import CLIENT_CLOSED_REQUEST, Reply
from acsd.wire.usage import apply_usage_headers


@dataclass(frozen=True)
class AttemptFactory:
    """The long-lived objects that an Attempt uses."""

    limiter: Limiter
    upstream_client: UpstreamClient
    meter: Meter
    feedback: ProviderFeedback
    call_log: CallLog
    tasks: ShieldedTasks

    def create_attempt(self, call: ModelCall, result: ShapingResult) -> "Attempt":
        return Attempt(self, call, result)


class Attempt:
    """An async context manager that settles on exit: it writes the ledger row and releases the reservation."""

    def __init__(self, factory: AttemptFactory, call: ModelCall, result: ShapingResult) -> None:
        self._factory, self._call, self._result = factory, call, result
        self._reservation_id = ""
        self._rate_slot: Slot | None = None
        self._stream: ReplyStream | None = None
        self._missing_reply: Reply | None = None  # recorded if no reply arrives; None until the request is sent
        self._sent_at = 0.0
        self._response_headers: Mapping[str, str] = {}
        self._quota_readings: list[QuotaReading] = []
        self._is_reserving = self._is_discarded = self._is_settled = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._stream:
            self._stream.release_connection()
        await self.settle()

    async def reserve_capacity(self) -> BudgetCheck:
        """Wait for capacity in the budgets and rate limits. Raise ProxyError if a rate limit's wait is too long."""
        call, limiter, check = self._call, self._factory.limiter, BudgetCheck()
        if call.config.budget.is_set:
            # The id exists before the row does, so the row is released even if the client disconnects meanwhile.
            self._reservation_id = uuid.uuid4().hex if call.config.budget.get_active_budgets() else ""
            self._is_reserving = True
            check = await limiter.reserve_budgets(call, self._result, self._reservation_id)
            self._is_reserving = False
        if check.error:
            self._reservation_id = ""
        elif call.config.rate_limit.is_set:
            self._rate_slot = await limiter.acquire_rate_slot(call, self._estimate_prompt_tokens(self._result))
        return check

    def accept_prompt(self, result: ShapingResult) -> bool:
        """Replace the prompt with `result`. Return False if it is larger than the one that was reserved."""
        must_compare = self._reservation_id and result.prompt is not self._result.prompt
        if must_compare and self._estimate_prompt_tokens(result) > self._estimate_prompt_tokens(self._result):
            return False
        self._result = result
        return True

    async def send_request(self, request: UpstreamRequest, read_ahead: bool = False) -> ReplyStream:
        """Send `request` and return its reply. Raise ProxyError if the connection fails.

        With `read_ahead`, wait for the first bytes of a successful reply too, so that an error in them is detected.
        """
        call, dialect = self._call, self._call.request.dialect
        self._missing_reply, self._sent_at = Reply(dialect, CLIENT_CLOSED_REQUEST), time.time()
        try:
            response = await self._factory.upstream_client.send_call(call, request, self._result.precompute_values)
            self._response_headers = response.headers
            self._quota_readings = read_quota_headers(
                response.headers, call.identity.credential, call.model_label, time.time()
            )
            self._stream = ReplyStream(response, dialect, call.request.options.stream)
            await self._stream.read_head(read_ahead)
        except ProxyError as error:
            self._missing_reply = Reply(dialect, error.status, is_abandoned=error.code == TIMEOUT_ERROR_CODE)
            raise
        return self._stream

    def discard_reply(self) -> None:
        """Write no ledger row for this attempt, which the provider rejected without charge."""
        self._is_discarded = True

    async def settle(self) -> None:
        """Record the reply received so far and release the reservation. Only the first call has an effect."""
        if self._is_settled:
            return
        self._is_settled = True
        reply = None if self._is_discarded else self._stream.reply if self._stream else self._missing_reply
        if reply or self._reservation_id or self._quota_readings:
            await self._factory.tasks.run_shielded(self._record_reply(reply) if reply else self._release_reservation())

    def _estimate_prompt_tokens(self, result: ShapingResult) -> int:
        return estimates.estimate_prompt_usage(self._call, result).input

    async def _record_reply(self, reply: Reply) -> None:
        factory, call, result = self._factory, self._call, self._result
        record = None
        try:
            reported_usage = self._read_reported_usage(reply)
            error_body = b"" if reported_usage else reply.read_error()
            usage, is_abandoned = await self._complete_usage(reply, reported_usage, error_body)
            record = factory.meter.price_call(call, result, reply, usage)
            factory.limiter.record_outcome(call, record, is_abandoned)
            # The log line is built while the database's thread writes the row.
            asyncio.get_running_loop().call_soon(factory.call_log.log_result, call, result, record)
        finally:
            await self._write_settlement(record)
        if not result.cache_plan.is_refresh:
            await factory.feedback.handle_reply(call, result, reply, reported_usage, error_body)

    def _read_reported_usage(self, reply: Reply) -> Usage | None:
        usage = reply.read_usage() if reply.is_billed else None
        return usage and apply_usage_headers(usage, self._response_headers)

    async def _complete_usage(self, reply: Reply, reported: Usage | None, error_body: bytes) -> tuple[Usage, bool]:
        """Return the usage to charge, with estimates for what `reported` lacks, and whether the call was abandoned."""
        call = self._call
        is_truncated = self._stream is None or not self._stream.is_complete
        if reported and not reported.estimated and (reply.is_finished or not is_truncated):
            return estimates.apply_requested_options(call, reported), False
        if reported:
            usage = await asyncio.to_thread(estimates.add_estimated_output, reported, reply)
        elif reply.is_billed and not (error_body and not any(reply.read_text())):
            usage = await asyncio.to_thread(estimates.estimate_total_usage, call, self._result, reply)
        else:
            return Usage(0, 0), False
        is_abandoned = is_truncated and not (reply.is_stream and reply.is_finished)
        if billing.is_background(call.request):
            usage = estimates.add_unseen_output(call, usage)
        elif is_abandoned and self._reservation_id:
            # A gateway may not pass a disconnect on. One interruption is likely the user's, but a series is a timeout.
            has_stopped = billing.stops_on_disconnect(call.request) and (
                usage.output > 1 or not self._factory.limiter.follows_abandoned_call(call)
            )
            usage = estimates.add_unseen_output(call, usage, time.time() - self._sent_at if has_stopped else math.inf)
        return estimates.apply_requested_options(call, usage), is_abandoned

    async def _release_reservation(self) -> None:
        if self._is_reserving:
            # The cancelled check is still queued, and would insert its row after the settlement has deleted it.
            await self._factory.limiter.wait_for_pending_checks()
        await self._write_settlement(None)

    async def _write_settlement(self, record: CallRecord | None) -> None:
        if self._rate_slot and record:
            self._rate_slot.update_tokens(record.input_tokens + record.output_tokens)
        await self._factory.meter.write_settlements(Settlement(record, self._reservation_id, self._quota_readings))
        if self._reservation_id:
            self._factory.limiter.wake_waiting_calls()
