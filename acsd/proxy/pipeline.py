"""The path of a model call. `Pipeline.run_call` holds every stage after admission, in order."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from acsd.errors import ProxyError
from acsd.faults import Faults
from acsd.proxy.attempt import Attempt, AttemptFactory
from acsd.proxy.call import ClientRequest, ModelCall
from acsd.proxy.call_parser import CallParser
from acsd.proxy.keep_alive import KeepAlive
from acsd.proxy.limiter import Limiter
from acsd.proxy.model_chain import ModelChain, ModelChainFactory
from acsd.proxy.rejections import Rejections
from acsd.proxy.reply_cache import ReplyCache
from acsd.proxy.reply_stream import ClientReply, ReplyStream
from acsd.proxy.request_builder import UpstreamRequest, build_upstream_request
from acsd.proxy.retries import Retries
from acsd.proxy.shaper import Shaper
from acsd.proxy.shaping_result import ShapingResult
from acsd.wire.dialect import Dialect

# A smaller request is unlikely to overflow, so if it is unchanged its reply is relayed with no look-ahead.
MIN_READ_AHEAD_BYTES = 8 << 10


@dataclass(frozen=True)
class Pipeline:
    """Runs model calls. It needs no HTTP server: a caller passes a ClientRequest and consumes a ClientReply."""

    parser: CallParser
    reply_cache: ReplyCache
    chains: ModelChainFactory
    shaper: Shaper
    limiter: Limiter
    attempts: AttemptFactory
    keep_alive: KeepAlive
    faults: Faults
    rejections: Rejections = field(default_factory=Rejections)

    @asynccontextmanager
    async def run_call(self, dialect: Dialect, client_request: ClientRequest) -> AsyncIterator[ClientReply]:
        """Yield the reply to `client_request`. Raise ProxyError if acsd itself rejects the call.

        The loop repeats for a cheaper model, a fallback model or a corrected prompt. Each attempt that was sent is
        metered, even if the caller stops reading.
        """
        # Parse, identify, route.
        with self.rejections.record_errors():
            requested_call = await self.parser.parse_call(dialect, client_request)
            client_request.check_route_access(requested_call.route)

        # Reply cache.
        async with self.reply_cache.open_lookup(requested_call) as lookup:
            if lookup.cached_reply:
                yield lookup.cached_reply
                return

            with self.chains.open_chain(requested_call) as chain, self.rejections.record_errors(requested_call):
                chain.add_warning(self.limiter.check_for_loop(requested_call))
                if await self.limiter.is_downgrading(requested_call):
                    chain.select_cheaper_model()
                retries, next_result = Retries(self.shaper, self._build_request), None
                while True:
                    # Shape.
                    call = chain.call
                    result, next_result = next_result or await self.shaper.shape_prompt(call), None
                    async with self.attempts.create_attempt(call, result) as attempt:
                        # Reserve. A call that is rejected here leaves no step in its album.
                        if not chain.apply_budget_check(await attempt.reserve_capacity()):
                            continue

                        # Commit. After a concurrent commit or a fault, the prompt may exceed its reservation.
                        result = await self.shaper.commit_prompt(call, result)
                        if not attempt.accept_prompt(result):
                            next_result = result
                            continue

                        # Forward.
                        upstream_request = self._build_request(call, result)
                        self.keep_alive.track_call(call, result, self.attempts, self.shaper.is_loaded)
                        if not (stream := await _forward_request(chain, attempt, upstream_request)):
                            continue
                        if stream.rejection:
                            next_result = await retries.select_retry(
                                call, result, upstream_request, stream.status, stream.rejection
                            )
                            if next_result:
                                attempt.discard_reply()  # the ledger row is that of the next attempt
                                continue
                            if not stream.is_outage and chain.skip_rejecting_substitute(stream.status):
                                continue

                        # Meter. The attempt is settled before the reply's last bytes are released.
                        lookup.stream = None if call.swapped_from else stream
                        yield await stream.open_reply(attempt.settle, upstream_request.hides_usage, chain.headers)
                        return

    async def build_token_count_request(
        self, dialect: Dialect, client_request: ClientRequest
    ) -> tuple[ModelCall, UpstreamRequest]:
        """Return the request that the same model call would send. No album changes."""
        call = await self.parser.parse_call(dialect, client_request)
        return call, self._build_request(call, await self.shaper.shape_prompt(call))

    def _build_request(self, call: ModelCall, result: ShapingResult) -> UpstreamRequest:
        with self.faults.suppress_errors("shaping"):
            return build_upstream_request(call, result)
        return build_upstream_request(call, ShapingResult(sends_client_bytes=True))


async def _forward_request(chain: ModelChain, attempt: Attempt, request: UpstreamRequest) -> ReplyStream | None:
    """Return the provider's reply, or None if the model failed and `chain` has selected a fallback."""
    call = chain.call
    may_retry = len(request.body) >= MIN_READ_AHEAD_BYTES or request.body != call.request.body
    try:
        stream = await attempt.send_request(request, read_ahead=chain.has_fallback or (may_retry and call.is_shaped))
    except ProxyError as error:
        if chain.select_fallback_model(error.status):
            return None
        raise
    if stream.is_outage:
        return None if chain.select_fallback_model(stream.status, stream.retry_after_seconds) else stream
    if stream.status < 300 and not stream.rejection:
        chain.record_success(stream)
    return stream
