"""Runs the shaping decisions for a call and commits them. After any fault here, the call continues."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from acsd.faults import Faults
from acsd.history.album_repository import AlbumRepository
from acsd.proxy.auto_recall import AutoRecall
from acsd.proxy.cache_planner import CachePlanner
from acsd.proxy.call import ModelCall
from acsd.proxy.call_context import build_call_context
from acsd.proxy.feedback import ProviderFeedback
from acsd.proxy.shaping_result import Retry, ShapingResult
from acsd.shaping import compaction, draft, plan, retries
from acsd.shaping.album import Album, Event
from acsd.shaping.context import ShapingContext
from acsd.shaping.draft import Draft
from acsd.shaping.trimming import decisions
from acsd.tasks import run_in_worker
from acsd.upstream.errors import is_invalid_reasoning_error, is_outage, is_unrelated_to_body, parse_overflow

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_SHAPED_BODY_BYTES = 112 << 20


class Shaper:
    """Builds the prompt of a call, and commits it as a separate stage."""

    def __init__(
        self,
        repository: AlbumRepository,
        feedback: ProviderFeedback,
        auto_recall: AutoRecall,
        cache_planner: CachePlanner,
        faults: Faults,
    ) -> None:
        self._repository, self._feedback, self._auto_recall = repository, feedback, auto_recall
        self._cache_planner, self._faults = cache_planner, faults
        self.is_loaded = repository.is_loaded

    async def shape_prompt(self, call: ModelCall, retry: Retry | None = None) -> ShapingResult:
        """Return the prompt for `call`. Nothing is stored until `commit_prompt`."""
        if call.is_shaped:
            with self._faults.suppress_errors("shaping"):
                album = await self._repository.find_album(
                    call.request.dialect.name, call.identity, call.request.conversation, call.started_at
                )
                async with self._repository.get_lock(album):
                    return await self._build_result(call, album, retry)
        return self._build_unshaped_result(call)

    async def commit_prompt(self, call: ModelCall, result: ShapingResult) -> ShapingResult:
        """Store the steps of `result` and return the prompt to send.

        The prompt is shaped again if its album has changed since `shape_prompt`.
        """
        if result.album and result.base_step_count is not None and not self._repository.is_loaded(result.album):
            result = await self.shape_prompt(call, result.retry)
        if result.album is None or result.base_step_count is None:
            return result
        return await self._commit_to_album(call, result.album, result)

    async def shape_correction(
        self, call: ModelCall, rejected: ShapingResult, status: int, error_body: bytes
    ) -> ShapingResult | None:
        """Return a prompt without the likely cause of the provider's error, or None if no cause is apparent."""
        if self._feedback.handle_rejection(call, rejected, status, error_body):
            return await self.shape_prompt(call, rejected.retry)
        request = call.request
        if request.options.is_provider_managed and not call.is_observed and is_invalid_reasoning_error(error_body):
            # The reasoning may be bound to a history that acsd trimmed before the client enabled provider edits.
            return ShapingResult(draft.strip_conversation_reasoning(request.conversation, request.dialect))
        # The cause may be any text that acsd retained and the client no longer sends.
        is_suspect = rejected.prompt and rejected.draft and rejected.draft.depends_on_history and not rejected.retry
        has_other_cause = is_outage(status, error_body) or is_unrelated_to_body(status, error_body)
        if is_suspect and not has_other_cause and not parse_overflow(error_body, status):
            return await self.shape_prompt(call, Retry.FROM_REQUEST)
        return None

    async def _commit_to_album(self, call: ModelCall, album: Album, result: ShapingResult) -> ShapingResult:
        async with self._repository.get_lock(album):
            if result.base_step_count != len(album.steps):
                rebuilt = await self._build_result(call, album, result.retry)
                result = replace(rebuilt, follows_transient_error=result.follows_transient_error)
            if result.draft is None:
                return result
            with self._faults.suppress_errors("shaping"):
                head = album.metadata.head if result.retry else plan.select_head(album, result.draft)
                if result.is_observed != album.metadata.is_observed:
                    album.set_observed(result.is_observed)
                write = await self._repository.commit_draft(album, call.identity, result.draft, head, call.started_at)
                _log_changes(call, album, result.draft)
                return replace(result, base_step_count=None, write=write)
            return self._build_fallback_result(call, album, result.draft)

    async def _build_result(self, call: ModelCall, album: Album, retry: Retry | None) -> ShapingResult:
        """Shape `call` against `album`, whose lock the caller holds."""
        if call.is_provider_compaction and retry is not Retry.VERBATIM:
            return self._build_fallback_result(call, album, None)
        untrimmed_draft, conversation = None, call.request.conversation
        with self._faults.suppress_errors("shaping"):
            context = build_call_context(call, album, self._feedback)
            context = await self._cache_planner.adjust_context(call, album, context)
            is_observed = call.is_observed
            is_verbatim = retry is Retry.VERBATIM or _must_compact(call)
            if is_verbatim or retry is Retry.FROM_REQUEST:
                build_retry = retries.build_verbatim_retry if is_verbatim else plan.build_uncommitted_retry
                final_draft = await _run_in_worker(call, partial(build_retry, album, conversation, context))
                retry = Retry.VERBATIM if is_verbatim else retry
            else:
                untrimmed_draft, has_unsent_base = await self._extend_prompt(call, album, context)
                if call.is_protected_sign_in:
                    is_observed = is_observed or has_unsent_base or not untrimmed_draft.has_edited_base
                final_draft = await _trim_if_due(call, untrimmed_draft, context, is_observed)
            sends_client_bytes = is_observed or is_verbatim
            needs_breakpoints = context.hits_only_at_breakpoints and not sends_client_bytes
            result = ShapingResult(
                prompt=None if sends_client_bytes else final_draft.prompt,
                album=album,
                draft=final_draft,
                previous_call=album.last_call,
                base_step_count=len(album.steps),
                breakpoints=decisions.select_breakpoints(final_draft, context) if needs_breakpoints else [],
                window_tokens=context.window_tokens,
                retry=retry,
                is_observed=is_observed,
                sends_client_bytes=sends_client_bytes,
                rejected_fields=self._feedback.get_rejected_fields(call),
            )
            return self._cache_planner.plan_caching(call, result, context)
        return self._build_fallback_result(call, album, untrimmed_draft)

    def _build_unshaped_result(self, call: ModelCall) -> ShapingResult:
        return ShapingResult(
            sends_client_bytes=call.is_observed or call.is_protected_sign_in,
            rejected_fields=self._feedback.get_rejected_fields(call),
        )

    def _build_fallback_result(self, call: ModelCall, album: Album, failed_draft: Draft | None) -> ShapingResult:
        """Return a prompt that needs no commit: `failed_draft` if it has no new stub, else the last sent prompt."""
        if call.is_observed or (call.is_protected_sign_in and (album.metadata.is_observed or not album.steps)):
            return self._build_unshaped_result(call)
        prompt = None
        if failed_draft and not failed_draft.is_trimmed:
            prompt = failed_draft.prompt
        else:
            with self._faults.suppress_errors("shaping"):
                prompt = draft.build_fallback_prompt(album, call.request.conversation)
        return ShapingResult(prompt, rejected_fields=self._feedback.get_rejected_fields(call))

    async def _extend_prompt(self, call: ModelCall, album: Album, context: ShapingContext) -> tuple[Draft, bool]:
        """Return the untrimmed draft, and whether it may continue prompts that were recorded but never sent."""
        conversation = call.request.conversation
        match = await _run_function(call, partial(album.match_prefix, conversation))
        can_inherit = plan.can_inherit(album, match, conversation)
        fork_sources = await self._repository.find_fork_sources(album, conversation) if can_inherit else []
        if call.config.recall.enabled and conversation.final_user_entry:
            context = context._replace(recalled_text=await self._auto_recall.retrieve_reminder(call, album, match))
        summaries = list(self._repository.summaries)
        extend = partial(
            plan.extend_prompt, album, match, conversation, call.identity, context, fork_sources, summaries
        )
        has_unsent_base = any(source.metadata.is_observed for source in (album, *fork_sources))
        return await _run_function(call, extend), has_unsent_base


async def _trim_if_due(call: ModelCall, current: Draft, context: ShapingContext, is_observed: bool) -> Draft:
    if call.request.options.repeats_previous_prompt:
        return current
    reason = await _run_function(call, partial(decisions.find_trim_reason, current, context, call.needs_worker_thread))
    if not reason or (call.is_protected_sign_in and not is_observed and reason.event is not Event.WINDOW):
        return current
    return await _run_in_worker(call, partial(decisions.trim_prompt, current, reason, context))


def _must_compact(call: ModelCall) -> bool:
    """Return whether the client's own history is about to exceed the size that acsd can receive.

    The provider's error for that history makes the client compact. Its summary request is still shaped to fit.
    """
    return len(call.request.body) > MAX_SHAPED_BODY_BYTES and not compaction.is_summary_request(
        call.request.conversation
    )


async def _run_function(call: ModelCall, function: Callable[[], T]) -> T:
    """Call `function` on a worker thread if `call` needs one, else on the event loop."""
    return await _run_in_worker(call, function) if call.needs_worker_thread else function()


async def _run_in_worker(call: ModelCall, function: Callable[[], T]) -> T:
    return await run_in_worker(function, len(call.request.body))


def _log_changes(call: ModelCall, album: Album, committed: Draft) -> None:
    for step in committed.steps:
        if step.event:
            stripped_count = sum(message.is_reasoning_stripped for message in step.sent_messages)
            note = f"; invalid reasoning stripped from {stripped_count} turns" if stripped_count else ""
            log.info("album %s: %s, now %d tokens%s", album.id, step.event.description, committed.prompt.tokens, note)
    if committed.repairs:
        details = ascii(committed.repairs) if call.config.logging.log_tool_chain_repair_details else ""
        log.info("album %s: %d repairs to its tool chain %s", album.id, len(committed.repairs), details)
