"""Decides whether a draft is trimmed, and appends the trim step."""

from dataclasses import dataclass, replace

from acsd.shaping import compaction, draft, prefix
from acsd.shaping.album import AnsweredCall, Event
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Preamble, Prompt, SentMessage, count_common_prefix, sum_tokens
from acsd.shaping.draft import Draft
from acsd.shaping.repair import repair_tool_calls
from acsd.shaping.trimming import attachments, policy, references, staleness, user_messages
from acsd.shaping.trimming.policy import TrimLimits, TrimRange
from acsd.shaping.trimming.trim import trim_stale, trim_to_limits

# Carrying cost grows slowly, so it is computed only once per this many calls.
PRICING_INTERVAL_CALLS = 4


@dataclass(frozen=True)
class TrimReason:
    """The event that triggers a trim, and the range to trim."""

    event: Event
    trim_range: TrimRange | None = None  # if None, trim down to the target size
    replaces_compaction: bool = False  # the client is about to compact


def find_trim_reason(current: Draft, context: ShapingContext, force_pricing: bool = False) -> TrimReason | None:
    """Return the reason to trim `current`, or None. `force_pricing` ignores `PRICING_INTERVAL_CALLS`."""
    prompt = current.prompt
    limits = policy.compute_limits(prompt, context)

    def exceeds_limit(limit: int) -> bool:
        transient_entries = current.conversation.transient_entries
        return current.max_tokens > limit and prompt.tokens + sum(entry.tokens for entry in transient_entries) > limit

    if (limits.window and exceeds_limit(limits.window)) or attachments.exceeds_size_limits(prompt, context):
        return TrimReason(Event.WINDOW)
    if current.max_tokens <= min(limits.floor, limits.hint_trigger, limits.ceiling_trigger):
        return None
    if is_trim_exempt(prompt, context):
        return None
    is_bound = policy.has_bound_reasoning(prompt.sent_messages, context)
    is_restricted = is_bound and context.waterline.trim_bound_reasoning == "between_turns"
    is_summary_request = compaction.is_summary_request(current.conversation)
    is_near_ceiling = (
        exceeds_limit(int(policy.EARLY_SHARE_OF_CEILING_TRIGGER * limits.ceiling_trigger))
        and not is_summary_request
        and not _has_passed_ceiling(current, context)
    )
    if is_near_ceiling and exceeds_limit(limits.ceiling_trigger):
        return TrimReason(Event.WATERLINE, replaces_compaction=True)
    if is_restricted and (is_summary_request or not user_messages.has_user_just_spoken(current.conversation)):
        if not (is_near_ceiling and _is_pricing_due(current)):
            return None
        is_cold = _is_cache_cold(current, context)
        return _find_priced_reason(current, limits, context, is_cold, True, policy.MIN_MID_TURN_TRIM_SHARE)
    if exceeds_limit(limits.trigger) and not policy.should_postpone_trim(prompt, limits):
        return TrimReason(Event.WATERLINE)
    if not current.steps or is_summary_request:
        return None

    is_cold = _is_cache_cold(current, context)
    is_due = force_pricing or is_restricted or _is_pricing_due(current)
    is_due = (is_cold or is_due) and exceeds_limit(limits.floor)
    if is_due and (reason := _find_priced_reason(current, limits, context, is_cold, is_restricted and is_near_ceiling)):
        return reason
    if exceeds_limit(limits.hint_trigger) and (trim_range := policy.find_stale_output_range(prompt, limits, context)):
        return TrimReason(Event.WATERLINE, trim_range)
    return None


def _is_pricing_due(current: Draft) -> bool:
    return bool(current.steps) and current.steps[-1].generation % PRICING_INTERVAL_CALLS == 0


def _find_priced_reason(
    current: Draft,
    limits: TrimLimits,
    context: ShapingContext,
    is_cold: bool,
    replaces_compaction: bool,
    min_share: float | None = None,
) -> TrimReason | None:
    """Return the reason for an early trim that pays, or None. `min_share` is that of `find_profitable_range`."""
    if context.waterline.policy != "priced" or (context.is_priced_trim_stopped and not is_cold):
        return None
    prompt, event = current.prompt, Event.COLD if is_cold else Event.PRICED
    loses_preamble = _refresh_preamble(current).raw_entries != prompt.preamble.raw_entries
    is_bound = policy.has_bound_reasoning(prompt.sent_messages, context)
    trim_range = policy.find_profitable_range(prompt, limits, context, is_cold, loses_preamble, is_bound, min_share)
    if trim_range is None:
        return None
    return TrimReason(event, replaces_compaction=True) if replaces_compaction else TrimReason(event, trim_range)


def trim_prompt(current: Draft, reason: TrimReason, context: ShapingContext, ceiling: int | None = None) -> Draft:
    """Return `current` with a trim step, or unchanged if trimming does not reduce its tokens or make it fit.

    A trim invalidates the cache anyway, so it also applies the client's pending edits and current preamble. `ceiling`
    is the prompt size at which the client compacts, if known.
    """
    conversation, original, trim_range = current.conversation, current.prompt, reason.trim_range
    preamble, limits = _refresh_preamble(current), policy.compute_limits(original, context, ceiling)
    if reason.replaces_compaction:
        limits = replace(policy.compute_limits(original, context, limits.ceiling_trigger), keeps_user_messages=True)
    transient_tokens = sum(entry.tokens for entry in conversation.transient_entries)
    start = trim_range.start if trim_range else 0
    sent_messages = draft.apply_client_edits(original.sent_messages, conversation, context, start)
    if trim_range:
        sent_messages = trim_stale(sent_messages, trim_range, context)
    else:
        sent_messages = _fit_prompt(Prompt(preamble, sent_messages), transient_tokens, limits, context)
    # A late result may have lost its call.
    sent_messages, _ = repair_tool_calls(sent_messages, context)
    start_position = original.sent_messages[start].position if start else 0
    sent_messages = references.add_recall_hints(sent_messages, start_position, conversation, context)
    prompt = prefix.append_current_values(Prompt(preamble, sent_messages), conversation.preamble, context.editor)
    is_too_long = limits.window is not None and policy.USABLE_SHARE_OF_WINDOW * prompt.tokens > limits.window
    min_saving = policy.MIN_LARGE_TRIM_SHARE * sum_tokens(original.sent_messages) if reason.replaces_compaction else 1
    if original.tokens - prompt.tokens < min_saving or is_too_long or attachments.exceeds_size_limits(prompt, context):
        return current
    anchor = _select_anchor(current, reason, limits, context)
    return current.append_step(draft.strip_invalid_reasoning(prompt, original, context), anchor, context, reason.event)


def _fit_prompt(
    prompt: Prompt, transient_tokens: int, limits: TrimLimits, context: ShapingContext
) -> list[SentMessage]:
    """Return the messages of `prompt`, trimmed to the limits on bytes, images and tokens."""
    if attachments.exceeds_size_limits(prompt, context):
        prompt = Prompt(prompt.preamble, attachments.archive_oldest_attachments(prompt, context))
        if context.max_prompt_bytes and (byte_count := attachments.count_bytes(prompt)) > context.max_prompt_bytes:
            # The text is too large by itself, so the byte limit acts as a window.
            window_tokens = int(context.tokens_per_count * prompt.tokens * context.max_prompt_bytes / byte_count)
            window_tokens = min(window_tokens, context.window_tokens or window_tokens)
            limits = policy.compute_limits(prompt, context._replace(window_tokens=window_tokens))
        elif prompt.tokens + transient_tokens <= limits.trigger:
            return prompt.sent_messages
    return trim_to_limits(prompt.sent_messages, prompt.preamble.tokens + transient_tokens, limits, context)


def _select_anchor(current: Draft, reason: TrimReason, limits: TrimLimits, context: ShapingContext) -> int:
    """Return the index of the first client entry that a trim of `current` covers.

    That is normally the last model turn. If only the entries after it exceed a limit, it is the last entry, so that
    undoing them restores the untrimmed prompt.
    """
    conversation, prompt = current.conversation, current.prompt
    anchor = conversation.last_turn_index or 0
    if reason.event in (Event.WINDOW, Event.WATERLINE):
        answered = Prompt(prompt.preamble, [message for message in prompt.sent_messages if message.position <= anchor])
        is_window = reason.event is Event.WINDOW
        limit = limits.window if is_window else min(limits.trigger, limits.hint_trigger, limits.ceiling_trigger)
        if answered.tokens <= (limit or staleness.NEVER) and not attachments.exceeds_size_limits(answered, context):
            anchor = len(conversation.entries) - 1
    return max([anchor, *(step.anchor for step in current.steps if step.event is Event.COMPACTION)])


def select_breakpoints(sent_draft: Draft, context: ShapingContext) -> list[int]:
    """Return the cache breakpoints that let a provider reuse the prefix before a trim.

    They are needed only by providers whose cache hits only at breakpoints.
    """
    sent_messages = sent_draft.prompt.sent_messages
    if sent_draft.is_trimmed and sent_draft.base:
        # The provider finds a cached prefix only shortly before one of this call's breakpoints, so list the
        # previously written breakpoint first.
        shared_count = count_common_prefix(sent_draft.base.prompt.sent_messages, sent_messages)
        cached_breakpoints = [
            index
            for index in staleness.find_trim_breakpoints(sent_draft.base.prompt.sent_messages)
            if index <= shared_count
        ]
        return list(dict.fromkeys([*cached_breakpoints[:1], *staleness.find_trim_breakpoints(sent_messages)]))
    is_trim_near = 2 * sent_draft.max_tokens >= policy.compute_limits(sent_draft.prompt, context).floor
    return (
        staleness.find_trim_breakpoints(sent_messages)
        if is_trim_near or (sent_draft.step and sent_draft.step.trim_count)
        else []
    )


def is_trim_exempt(prompt: Prompt, context: ShapingContext) -> bool:
    """Return whether `prompt` has bound reasoning that the settings forbid invalidating just to reduce cost."""
    return policy.has_bound_reasoning(prompt.sent_messages, context) and not context.waterline.trim_bound_reasoning


def _refresh_preamble(current: Draft) -> Preamble:
    """Return the preamble with the current volatile values, and its tools in their original order."""
    preamble = prefix.select_stable_preamble(current.step, current.conversation.preamble, shares_turn=False)
    return current.prompt.preamble if preamble.raw_entries == current.prompt.preamble.raw_entries else preamble


def _has_passed_ceiling(current: Draft, context: ShapingContext) -> bool:
    """Return whether the client did not compact after a prompt above its default ceiling, so its own is higher."""
    previous_tokens = (current.base or current).prompt.tokens * context.tokens_per_count
    return previous_tokens > (context.known_compaction_tokens or 0)


def _is_cache_cold(current: Draft, context: ShapingContext) -> bool:
    """Return whether the same agent's cached prefix was lost to a model change or to the cache TTL."""
    base = current.base
    if base is None:
        return False
    # Without an answered call, the base was copied from another album or rejected; its age is all that is known.
    last_call = context.last_call or AnsweredCall(base.step.number, base.step.created_at, base.step.model)
    is_expired = context.now - last_call.started_at > max(context.cache_ttl_seconds, last_call.cache_ttl_seconds)
    is_invalidated = base.step.model != context.model or is_expired
    return is_invalidated and prefix.is_same_agent(base.prompt.preamble, current.prompt.preamble)
