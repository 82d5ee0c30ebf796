"""Decide when to trim. Both policies trim at the trigger; `priced` also trims earlier if that lowers the cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Prompt, SentMessage, sum_tokens
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming import staleness
from acsd.shaping.trimming.staleness import StalenessAnalysis, ToolOutput, Turn

# Token counts are estimates, so part of the window is left as a safety margin.
USABLE_SHARE_OF_WINDOW = 0.97
# Clients compact at 80% of the window or above.
TRIGGER_SHARE_OF_WINDOW = 0.75
MAX_TARGET_SHARE_OF_TRIGGER = 0.97
# A trim that saves less than this share of the prompt does not justify the loss of context.
MIN_TRIM_SHARE = 0.08
# The same if a bound history's cache is cold: the next chance to trim may be far off.
MIN_COLD_BOUND_TRIM_SHARE = 0.03
# The carrying cost must exceed the cost of a trim by this factor, since the session may be about to end.
MIN_CARRYING_COST_RATIO = 1.25
# A trim that only avoids a possible limit must save this share.
MIN_LARGE_TRIM_SHARE = 0.2
# Leaves space for the reply and the next tool results, which the client adds to the reported usage.
TRIGGER_SHARE_OF_CLIENT_CEILING = 0.85
# Under bound reasoning, that trim comes as soon as it pays above this share of its trigger.
EARLY_SHARE_OF_CEILING_TRIGGER = 0.75
# Within a turn it must then save this share, since it costs the reasoning of that turn.
MIN_MID_TURN_TRIM_SHARE = 0.7
# Where the client would otherwise compact, a trim must free almost as much as a compaction, or it costs more.
DEEP_TARGET_SHARE = 0.3  # of the space for the history
# A trim that has to keep this share of the trigger waits up to the margin, so that more turns can expire.
CROWDED_SHARE_OF_TRIGGER, TRIGGER_MARGIN = 0.6, 1.05
# The user speaks rarely, so a trim between turns also counts the carrying cost of some of the calls to come.
MAX_EXPECTED_CALLS, EXPECTED_CALLS_PER_TURN = 50, 0.5
# If trims are rare or space is short, an early trim includes what goes stale within this many turns.
EARLY_LOOKAHEAD_TURNS = 20
# To estimate encrypted reasoning from the size of its turn.
BYTES_PER_REASONING_TOKEN, TURN_SYNTAX_BYTES = 5, 200


@dataclass(frozen=True)
class TrimLimits:
    """Token limits, in locally counted tokens rather than the provider's."""

    trigger: int
    target: int
    max_target: int  # a trim may stop here instead of removing recent turns or instructions
    recent: int
    archive: int
    floor: int
    window: int | None
    hint_trigger: int  # stale tool output is archived here, since the window may be near
    ceiling_trigger: int  # the client is about to compact
    is_deep: bool = False  # the target was lowered, because the trim competes with the client's compaction
    keeps_user_messages: bool = False  # unless the window forbids it


@dataclass(frozen=True)
class TrimRange:
    """The message indexes of an early trim. The trim invalidates the provider's cache from `start` on."""

    start: int
    end: int
    is_output_only: bool = False  # no turn is condensed
    turns_ahead: int = 0  # content that goes stale within this many turns counts as stale


def compute_limits(prompt: Prompt, context: ShapingContext, ceiling: int | None = None) -> TrimLimits:
    """Return the configured limits, scaled down to the context window and to `ceiling`."""
    settings = context.waterline
    trigger = settings.trim_trigger_tokens / context.tokens_per_count
    window = None
    if context.window_tokens:
        usable_tokens = context.window_tokens - min(context.reply_tokens, context.window_tokens // 2)
        window = int(USABLE_SHARE_OF_WINDOW * usable_tokens / context.tokens_per_count)
        trigger = min(trigger, TRIGGER_SHARE_OF_WINDOW * context.window_tokens / context.tokens_per_count, 0.9 * window)
    trigger = min(trigger, ceiling or trigger)

    # If only the trigger is configured, and it is near or below the default target, the target scales down too.
    is_target_default = "trim_target_tokens" not in settings.model_fields_set
    unscaled_trigger = max(settings.trim_trigger_tokens, settings.trim_target_tokens * 1.6 if is_target_default else 0)
    target = settings.trim_target_tokens * trigger / unscaled_trigger

    # The preamble and the task are never trimmed. If they fill the target, offset the limits by their size.
    pinned_tokens = prompt.preamble.tokens + sum_tokens(prompt.sent_messages[: find_task_end(prompt.sent_messages)])
    offset, scale = 0, trigger / settings.trim_trigger_tokens
    if pinned_tokens > 0.9 * target and not ceiling and (window is None or pinned_tokens < window):
        window_scale = min(1.0, 0.8 * (window - pinned_tokens) / trigger) if window else 1.0
        offset, trigger, target, scale = (
            pinned_tokens,
            trigger * window_scale,
            target * window_scale,
            scale * window_scale,
        )
    floor = min(settings.trim_floor_tokens / context.tokens_per_count, target)
    is_scaled = trigger < settings.trim_trigger_tokens / context.tokens_per_count
    deep_target = max(pinned_tokens + DEEP_TARGET_SHARE * (trigger - pinned_tokens), 0 if ceiling else floor)
    is_deep = is_scaled and is_target_default and settings.policy == "priced" and not offset and deep_target < target
    target = deep_target if is_deep else target
    ceiling_trigger = float(staleness.NEVER)
    if context.known_compaction_tokens:
        ceiling_trigger = TRIGGER_SHARE_OF_CLIENT_CEILING * context.known_compaction_tokens / context.tokens_per_count
        ceiling_trigger = min(ceiling_trigger, offset + trigger) if is_scaled else ceiling_trigger
    hint_tokens = None if context.window_tokens else context.window_hint_tokens
    return TrimLimits(
        trigger=offset + int(trigger),
        target=offset + int(target),
        max_target=offset
        + int(target if ceiling or settings.policy == "fixed" else max(target, MAX_TARGET_SHARE_OF_TRIGGER * trigger)),
        recent=int(settings.recent_full_tokens * scale),
        archive=int(settings.archive_qa_tokens * scale),
        floor=int(floor),
        window=window,
        is_deep=is_deep,
        hint_trigger=int(TRIGGER_SHARE_OF_WINDOW * (hint_tokens or staleness.NEVER) / context.tokens_per_count),
        ceiling_trigger=int(ceiling_trigger),
    )


def has_bound_reasoning(sent_messages: list[SentMessage], context: ShapingContext) -> bool:
    return context.binds_reasoning and any(message.entry.signed for message in sent_messages)


def has_small_window(context: ShapingContext) -> bool:
    """Return whether a known window, or the size at which the client compacts, is below the configured trigger."""
    limits = (context.window_tokens, context.known_compaction_tokens)
    return any(limit and limit < context.waterline.trim_trigger_tokens for limit in limits)


def find_task_end(sent_messages: list[SentMessage]) -> int:
    """Return the index of the first model message. The messages before it are the task."""
    return next(
        (index for index, message in enumerate(sent_messages) if message.entry.role is Role.MODEL), len(sent_messages)
    )


def find_recent_start(sent_messages: list[SentMessage], min_tokens: int) -> int:
    """Return the start index of the last turns that total at least `min_tokens` and include the protected turns."""
    start = staleness.find_protected_start(sent_messages)
    recent_tokens = sum_tokens(sent_messages[start:])
    for index in reversed(range(start)):
        if recent_tokens >= min_tokens:
            break
        if sent_messages[index].is_turn:
            start, recent_tokens = index, recent_tokens + sum_tokens(sent_messages[index:start])
    return start


def should_postpone_trim(prompt: Prompt, limits: TrimLimits) -> bool:
    """Return whether a deep trim would free little of `prompt` now, because its protected turns are large."""
    if not limits.is_deep or prompt.tokens > TRIGGER_MARGIN * limits.trigger:
        return False
    protected = prompt.sent_messages[staleness.find_protected_start(prompt.sent_messages) :]
    return prompt.preamble.tokens + sum_tokens(protected) > CROWDED_SHARE_OF_TRIGGER * limits.trigger


def find_stale_end(sent_messages: list[SentMessage], limits: TrimLimits, context: ShapingContext) -> int:
    """Return the end index for trimming by staleness. `recent_full_tokens` applies only if the user has set it."""
    is_set = "recent_full_tokens" in context.waterline.model_fields_set
    return find_recent_start(sent_messages, limits.recent if is_set else 0)


def find_profitable_range(
    prompt: Prompt,
    limits: TrimLimits,
    context: ShapingContext,
    is_cold: bool,
    loses_preamble: bool,
    is_bound: bool = False,
    min_share: float | None = None,
) -> TrimRange | None:
    """Return the range whose carrying cost exceeds its trim cost by the widest margin, or None if there is none.

    The carrying cost is the read price of each stale token on every call so far. The trim cost is the write price minus
    the read price, once, for every token that remains after the range's start; it is zero if `is_cold`.
    `loses_preamble` means that a trim invalidates the cached preamble too, and `is_bound` that it costs reasoning.
    `min_share` overrides the share of the prompt that a range must save.
    """
    read_price, write_price = context.read_price, context.write_price
    if read_price is None or write_price is None:
        return None
    end = find_stale_end(prompt.sent_messages, limits, context)
    rewrite_price = 0.0 if is_cold else max(0.0, write_price - read_price)
    min_saving = prompt.tokens * (min_share or (MIN_COLD_BOUND_TRIM_SHARE if is_cold and is_bound else MIN_TRIM_SHARE))
    # With `hits_only_at_breakpoints`, the only cached prefixes end at the preamble and at the marked breakpoint.
    marker_index = (
        [*staleness.find_trim_breakpoints(prompt.sent_messages), 0][0] if context.hits_only_at_breakpoints else None
    )
    tokens_after_marker = sum_tokens(prompt.sent_messages[marker_index:]) if marker_index is not None else 0
    analysis = staleness.analyze_staleness(prompt.sent_messages)
    expected_calls = min(MAX_EXPECTED_CALLS, EXPECTED_CALLS_PER_TURN * analysis.turn_count) if is_bound else 0
    turns_ahead = EARLY_LOOKAHEAD_TURNS if is_bound or limits.is_deep else 0
    best_start, best_margin = None, 0.0
    for start, saving, token_turns, suffix in _iter_trim_candidates(prompt.sent_messages, analysis, end, turns_ahead):
        uncached = (
            suffix.tokens
            if marker_index is None
            else tokens_after_marker
            if start >= marker_index
            else prompt.tokens - prompt.preamble.tokens
        )
        rewritten_tokens = (prompt.tokens if loses_preamble else uncached) - saving
        total_saving = saving + (suffix.reasoning_tokens if is_bound else 0)
        carrying_cost = read_price * total_saving * (token_turns / saving + expected_calls)
        margin = carrying_cost - MIN_CARRYING_COST_RATIO * rewrite_price * rewritten_tokens
        if margin >= best_margin and total_saving >= min_saving:
            best_start, best_margin = start, margin
    return None if best_start is None else TrimRange(0 if loses_preamble else best_start, end, turns_ahead=turns_ahead)


def find_stale_output_range(prompt: Prompt, limits: TrimLimits, context: ShapingContext) -> TrimRange | None:
    """Return the range that archives all stale tool output, or None if that saves less than `MIN_LARGE_TRIM_SHARE`."""
    end = find_stale_end(prompt.sent_messages, limits, context)
    saving = sum(output.saving_tokens for output in staleness.list_stale_outputs(prompt.sent_messages, range(end)))
    return TrimRange(0, end, is_output_only=True) if saving >= MIN_LARGE_TRIM_SHARE * prompt.tokens else None


class _Suffix(NamedTuple):
    tokens: int
    reasoning_tokens: int  # estimated, of the encrypted reasoning that `tokens` omits


def _iter_trim_candidates(
    sent_messages: list[SentMessage], analysis: StalenessAnalysis, end: int, turns_ahead: int
) -> Iterator[tuple[int, int, int, _Suffix]]:
    """Yield a tuple for each index at which a trim could start, latest first.

    It holds the index, the tokens saved, their token-turns since going stale, and the size from the index on.
    """
    saving = token_turns = suffix_tokens = reasoning_tokens = 0
    start = len(sent_messages)
    for turn in reversed(analysis.turns):
        previous_saving = saving
        parts: tuple[Turn | ToolOutput, ...] = (turn, *turn.outputs) if turn.end <= end else ()
        for part in parts:
            if part.stale_at <= analysis.turn_count + turns_ahead:
                saving += part.saving_tokens
                token_turns += part.saving_tokens * max(0, analysis.turn_count - part.stale_at)
        if saving > previous_saving:
            for message in sent_messages[turn.start : start]:
                suffix_tokens += message.entry.tokens
                reasoning_tokens += _estimate_encrypted_tokens(message.entry) if message.entry.signed else 0
            start = turn.start
            yield start, saving, token_turns, _Suffix(suffix_tokens, reasoning_tokens)


def _estimate_encrypted_tokens(turn: Entry) -> int:
    visible_chars = len(turn.text) + len(turn.reasoning) + sum(len(call.arguments) for call in turn.calls)
    return max(0, len(turn.raw) - visible_chars - TURN_SYNTAX_BYTES) // BYTES_PER_REASONING_TOKEN
