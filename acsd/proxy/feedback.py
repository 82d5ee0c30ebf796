"""What acsd learns from a provider's replies, so that it never causes a session to fail repeatedly."""

import logging

from acsd.faults import Faults
from acsd.history.album_repository import AlbumRepository
from acsd.lru import Lru
from acsd.proxy.call import ModelCall
from acsd.proxy.context_windows import ContextWindows, Rejection
from acsd.proxy.request_builder import OPTIONAL_FIELDS
from acsd.proxy.shaping_result import Retry, ShapingResult
from acsd.shaping import calibration, compaction, draft, plan, retries
from acsd.shaping.album import Album, AnsweredCall
from acsd.shaping.compaction import Summary
from acsd.shaping.draft import Draft
from acsd.spending.prices import Usage
from acsd.upstream.errors import (
    Overflow,
    Unit,
    is_bound_reasoning_error,
    is_invalid_reasoning_error,
    is_outage,
    parse_overflow,
)
from acsd.upstream.shaping_context import get_cache_ttl_seconds
from acsd.wire.reply import Reply

log = logging.getLogger(__name__)

MAX_CACHED_MODELS = 256
# An error that names no field may have had another cause, so the optional fields are tried again after this time.
UNNAMED_REJECTION_TTL_SECONDS = 3600
# The fraction of a rejected prompt's bytes or images that is taken as the limit.
INFERRED_LIMIT_FRACTION = 0.85


class ProviderFeedback:
    """Updates albums, prompt limits and the set of rejected optional fields from replies and errors."""

    def __init__(self, repository: AlbumRepository, windows: ContextWindows, faults: Faults) -> None:
        self._repository, self.windows, self._faults = repository, windows, faults
        self._rejected_fields: Lru[str, frozenset[str]] = Lru(MAX_CACHED_MODELS)
        self._unnamed_rejection_times: Lru[str, float] = Lru(MAX_CACHED_MODELS)
        self._bound_models: Lru[str, bool] = Lru(MAX_CACHED_MODELS)

    def get_rejected_fields(self, call: ModelCall) -> frozenset[str]:
        """Return the OPTIONAL_FIELDS that the provider of `call` has rejected for its model."""
        rejected_at = self._unnamed_rejection_times.get(call.model_key)
        if rejected_at and call.started_at - rejected_at < UNNAMED_REJECTION_TTL_SECONDS:
            return frozenset(OPTIONAL_FIELDS)
        return self._rejected_fields.get(call.model_key) or frozenset()

    def is_reasoning_bound(self, call: ModelCall) -> bool:
        """Return whether the provider has reported that it drops this model's reasoning after a changed prefix."""
        return bool(self._bound_models.get(call.model_key))

    def handle_rejection(self, call: ModelCall, result: ShapingResult, status: int, error_body: bytes) -> bool:
        """Learn from `error_body`. Return whether it names a cause that shaping the prompt again removes."""
        body = call.request.body
        if (overflow := parse_overflow(error_body, status)) and not overflow.is_quoted_from(body):
            return self._handle_overflow(call, result, overflow)
        if result.album and is_invalid_reasoning_error(error_body):
            result.album.record_invalid_reasoning(is_bound_reasoning_error(error_body))
            return True
        fields = {name for name in OPTIONAL_FIELDS if name.encode() in error_body and f'"{name}"'.encode() not in body}
        if fields <= self.get_rejected_fields(call):
            return False
        self._rejected_fields.put(call.model_key, self.get_rejected_fields(call) | fields)
        log.info("%s rejected %s, which acsd will not add again", call.model_label, ", ".join(sorted(fields)))
        return True

    async def handle_reply(
        self, call: ModelCall, result: ShapingResult, reply: Reply, usage: Usage | None, error_body: bytes
    ) -> None:
        """Update the album of `call` from its final `reply`. `usage` is the provider's own report, if any."""
        is_answered = reply.status == 200 and not error_body
        if is_answered and result.retry is Retry.WITHOUT_FIELDS and not result.follows_transient_error:
            self._unnamed_rejection_times.put(call.model_key, call.started_at)
            log.info("%s accepted a request only without the fields that acsd adds", call.model_label)
        if result.album is None or result.draft is None:
            return
        with self._faults.suppress_errors("storage"):
            if is_answered:
                await self._handle_answer(call, result, result.album, result.draft, reply, usage)
            elif error_body:
                await self._handle_final_error(call, result, result.album, reply.status, error_body)

    async def _handle_answer(
        self, call: ModelCall, result: ShapingResult, album: Album, sent_draft: Draft, reply: Reply, usage: Usage | None
    ) -> None:
        conversation, step, size = call.request.conversation, result.step, result.sent_size
        if step is None or size is None:
            return
        prompt_tokens = usage.prompt_tokens if usage and not usage.has_server_passes else 0
        ratio = calibration.estimate_tokens_per_count(prompt_tokens, size.tokens)
        # Tokens that acsd cannot count make the ratio an upper bound.
        if ratio and (ratio <= album.metadata.tokens_per_count or _is_countable(call, result)):
            album.set_tokens_per_count(ratio)
        if any(item.is_dropped and item.is_caused_by_prefix for item in reply.read_input_transformations()):
            self._bound_models.put(call.model_key, True)
        ttl_seconds = get_cache_ttl_seconds(call.route.model, call.request.has_1h_ttl)
        album.record_call(AnsweredCall(step, call.started_at, call.route.model, ttl_seconds, conversation))
        await self.windows.record_acceptance(call, album, 0 if call.request.has_server_tools else prompt_tokens)
        if result.retry in (Retry.FROM_REQUEST, Retry.VERBATIM) and not result.follows_transient_error:
            await self._commit_retry(call, album, sent_draft)
        if step == album.metadata.head and album.set_overflowed(False):
            await self._repository.save_metadata(album)
        if compaction.is_summary_request(conversation) and (text := reply.read_text()[0]):
            identity = call.identity
            await self._repository.add_summary(Summary(identity.credential, album.id, step, text, identity.is_manual))

    async def _handle_final_error(
        self, call: ModelCall, result: ShapingResult, album: Album, status: int, error_body: bytes
    ) -> None:
        overflow = parse_overflow(error_body, status)
        # After a transient error the client repeats its request, which must get the same prompt.
        if overflow or not is_outage(status, error_body):
            async with self._repository.get_lock(album):
                if restored := retries.revert_trims(album, call.request.conversation, call.started_at):
                    head = plan.select_head(album, restored)
                    await self._repository.commit_draft(album, call.identity, restored, head, call.started_at)
        if overflow and not result.retry:
            self._handle_overflow(call, result, overflow)
        if overflow and album.set_overflowed(True):
            await self._repository.save_metadata(album)

    def _handle_overflow(self, call: ModelCall, result: ShapingResult, overflow: Overflow) -> bool:
        """Learn the limit that the prompt exceeded. Return whether it should be shaped again."""
        album, size, request = result.album, result.sent_size, call.request
        if album is None or size is None or overflow.is_quoted_from(request.body):
            return False
        if overflow.unit is Unit.TOKENS:
            ratio, reply_tokens = album.metadata.tokens_per_count, request.options.max_output_tokens or 0
            estimate = calibration.estimate_window_from_overflow(
                overflow.window_tokens, overflow.prompt_tokens, size.tokens, ratio, reply_tokens
            )
            if estimate is None:
                return False
            is_model_limit = bool(overflow.window_tokens) or _is_countable(call, result)
            rejection = Rejection(overflow.unit, estimate.window_tokens, is_model_limit, estimate.tokens_per_count)
        else:
            entries = result.list_sent_entries()
            total = sum(len(entry.raw) if overflow.unit is Unit.BYTES else entry.attachments for entry in entries)
            if not total:
                return False
            rejection = Rejection(overflow.unit, max(1, int(INFERRED_LIMIT_FRACTION * total)), is_model_limit=True)
        self.windows.record_rejection(call, album, rejection)
        log.info(
            "%s rejected a prompt as too large; its limit is %d %s", call.model_label, rejection.limit, overflow.unit
        )
        return True

    async def _commit_retry(self, call: ModelCall, album: Album, retry: Draft) -> None:
        async with self._repository.get_lock(album):
            adopted = draft.adopt_retry(album, retry)
            await self._repository.commit_draft(album, call.identity, adopted, adopted.steps[0].number, call.started_at)
        log.info("album %s: the provider rejected the retained history; it continues from the client's", album.id)


def _is_countable(call: ModelCall, result: ShapingResult) -> bool:
    """Return whether the provider's count covers only text that acsd counted too."""
    return not (call.request.has_server_tools or result.has_attachments)
