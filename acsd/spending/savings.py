"""Estimates the usage of the baseline: the client's unshaped prompt or, in observe mode, the shaped one.

A provider's token counts differ from acsd's, and the ratio differs between tool output and the stubs that replace it.
The baseline is therefore sized from the provider's earlier counts, and only the remainder is scaled.

A client compacts by the usage that it is sent, so shaping moves its compactions. The baseline has its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from acsd.spending.prices import Usage

MIN_CACHEABLE_TOKENS = 1024
MAX_TRACKED_MODELS = 4
# A summary has this share of the history's tokens, up to the maximum.
SUMMARY_SHARE, MAX_SUMMARY_TOKENS = 0.02, 3_000
# The same for the user's messages, which a client retains or repeats in its summary.
RETAINED_SHARE, MAX_RETAINED_TOKENS = 0.1, 20_000
# A history that shrinks to this share, after a summary request or near the threshold, has been compacted.
COMPACTED_SHARE, NEAR_THRESHOLD_SHARE = 0.7, 0.9
# Two prompt sizes that differ by less than this factor count as equal.
SIZE_TOLERANCE = 1.02
# The same, if one of them is estimated.
ESTIMATE_TOLERANCE = 1.08


@dataclass(frozen=True)
class Size:
    """A prompt's size by acsd's tokenizer."""

    tokens: int
    prefix_tokens: int  # the prefix that an earlier call has sent


@dataclass(frozen=True)
class SentCall:
    """An answered call. `usage` is its pass over the prompt, as it would be with the client's TTL and no refresh."""

    model: str
    started_at: float
    usage: Usage
    sent: Size
    baseline: Size  # before any compaction of the baseline's own
    preamble_tokens: int
    cache_ttl_seconds: float  # the baseline's cache lasts at least this long
    hit_probability: float | None = None  # of the baseline's cache, if `usage` cannot show whether it had expired
    is_main: bool = True  # False for a title or a summary, which the next call does not extend
    is_summary: bool = False
    is_manual: bool = False  # the user requested the compaction
    is_recall: bool = False  # its new messages fetch archived text again
    compaction_tokens: int | None = None  # the client's threshold, in the provider's tokens
    count_user_tokens: Callable[[], int] = int
    count_turn_tokens: Callable[[], int] = int  # from the model's last turn on


@dataclass(frozen=True)
class _TokenCounts:
    """A prompt's size as counted by acsd and as billed by the provider."""

    counted: int
    billed: float

    def scale_to_billed(self, counted: int) -> float:
        return counted * self.billed / self.counted


@dataclass(frozen=True)
class _Call:
    sent: _TokenCounts
    baseline: _TokenCounts
    started_at: float
    output_tokens: int


@dataclass
class BaselineEstimator:
    """Estimates the baseline usage of one conversation. Its fields are stored, so that it survives a restart."""

    is_observed: bool = False  # the baseline is the shaped prompt, so it has no compactions of its own
    calls_by_model: dict[str, _Call] = field(default_factory=dict)  # each model's last main call, oldest first
    absent_tokens: int = 0  # in the client's history but not in the baseline's; negative for the reverse
    largest_sent_tokens: float = 0  # the largest reported size after which the client did not compact
    learned_compaction_tokens: float | None = None
    has_summary: bool = False  # a summary was requested since the last main call
    has_manual_summary: bool = False
    has_compacted: bool = False  # at a point where the client did not

    def estimate_calls(self, call: SentCall) -> list[Usage]:
        """Return the usage of the calls that the baseline makes in place of `call`: none, one, or a summary and one."""
        previous = next(reversed(self.calls_by_model.values()), None)
        if previous is None or self.is_observed or not (call.is_main or call.is_summary):
            return [self._estimate_call(call, call.baseline)]
        is_baseline_smaller = previous.baseline.billed * ESTIMATE_TOLERANCE < previous.sent.billed
        if not call.is_main:
            self.has_summary, self.has_manual_summary = True, call.is_manual
            is_extra = is_baseline_smaller and not call.is_manual
            return [] if is_extra else [self._estimate_call(call, self._exclude_absent_tokens(call))]

        threshold = self.learned_compaction_tokens or call.compaction_tokens or float("inf")
        added_tokens = call.baseline.tokens - self.absent_tokens - previous.baseline.counted
        has_summary, is_manual = self.has_summary, self.has_manual_summary or call.is_manual
        self.has_summary = self.has_manual_summary = False
        previous_tokens = previous.baseline.counted + self.absent_tokens
        has_shrunk = call.baseline.tokens < COMPACTED_SHARE * previous_tokens
        retained_tokens = call.baseline.prefix_tokens - call.preamble_tokens
        is_summarized = has_summary and retained_tokens < COMPACTED_SHARE * (previous_tokens - call.preamble_tokens)
        if is_summarized or (has_shrunk and previous.sent.billed > NEAR_THRESHOLD_SHARE * threshold):
            if is_summarized and not is_manual:
                # The client compacted somewhere between the last two sizes that it was sent.
                learned_tokens = (min(self.largest_sent_tokens, previous.sent.billed) + previous.sent.billed) / 2
                learned_tokens = max(learned_tokens, NEAR_THRESHOLD_SHARE * previous.sent.billed)
                self.learned_compaction_tokens = min(learned_tokens, self.learned_compaction_tokens or learned_tokens)
            if is_baseline_smaller and not is_manual:
                continued = Size(previous.baseline.counted + call.count_turn_tokens(), previous.baseline.counted)
                self.absent_tokens = call.baseline.tokens - continued.tokens
                return [self._estimate_call(call, continued, is_edited=True)]
            self.absent_tokens = 0
            return [self._estimate_call(call, call.baseline)]

        self.largest_sent_tokens = max(self.largest_sent_tokens, previous.sent.billed)
        if call.is_recall and added_tokens > 0:
            # The baseline gets this reply one call earlier, in place of the one that requested the text.
            self.absent_tokens += added_tokens
            self._estimate_call(call, self._exclude_absent_tokens(call))
            output_tokens = max(0, call.usage.output - previous.output_tokens)
            return [_replace_counts(call.usage, 0, output_tokens, 0, 0)]
        if call.baseline.tokens - self.absent_tokens <= call.preamble_tokens or (has_shrunk and self.absent_tokens < 0):
            self.absent_tokens = 0  # the client has left the branch on which the histories diverged
        if added_tokens > 0 and previous.baseline.billed > max(threshold, SIZE_TOLERANCE * self.largest_sent_tokens):
            return self._estimate_compaction(call, previous.baseline.counted, added_tokens)
        return [self._estimate_call(call, self._exclude_absent_tokens(call))]

    def _exclude_absent_tokens(self, call: SentCall) -> Size:
        prefix_tokens = call.baseline.prefix_tokens
        if prefix_tokens > call.preamble_tokens:
            prefix_tokens = max(call.preamble_tokens, prefix_tokens - self.absent_tokens)
        return Size(max(1, call.baseline.tokens - self.absent_tokens), prefix_tokens)

    def _estimate_compaction(self, call: SentCall, history_tokens: int, added_tokens: int) -> list[Usage]:
        """Return the usage of the baseline's summary request, and of its call with the summary and `added_tokens`."""
        summary_tokens = min(MAX_SUMMARY_TOKENS, int(SUMMARY_SHARE * history_tokens))
        retained_tokens = min(MAX_RETAINED_TOKENS, int(RETAINED_SHARE * history_tokens), call.count_user_tokens())
        history = Size(history_tokens, min(history_tokens, self._exclude_absent_tokens(call).prefix_tokens))
        summary_usage = self._estimate_call(replace(call, is_main=False), history)
        compacted = Size(call.preamble_tokens + retained_tokens + summary_tokens + added_tokens, call.preamble_tokens)
        self.absent_tokens, self.has_compacted = call.baseline.tokens - compacted.tokens, True
        usage = self._estimate_call(replace(call, hit_probability=1.0), compacted, is_edited=True)
        self.calls_by_model = {model: last for model, last in self.calls_by_model.items() if model == call.model}
        return [replace(summary_usage, output=summary_tokens, reported_usd=None), usage]

    def _estimate_call(self, call: SentCall, baseline: Size, is_edited: bool = False) -> Usage:
        """Return the usage of a prompt of size `baseline`, if the cache had performed as it did for `call`."""
        last_call = self.calls_by_model.get(call.model)
        sent_counts = _TokenCounts(call.sent.tokens, call.usage.input)
        billed_tokens = max(1, _estimate_billed_tokens(baseline.tokens, sent_counts, last_call))
        current = _Call(sent_counts, _TokenCounts(baseline.tokens, billed_tokens), call.started_at, call.usage.output)
        if self.absent_tokens and last_call is None:
            baseline = Size(baseline.tokens, 0)  # this model has not been sent the baseline's own summary
        if call.is_main and not call.usage.estimated:
            self.calls_by_model.pop(call.model, None)
            self.calls_by_model = dict([*self.calls_by_model.items(), (call.model, current)][-MAX_TRACKED_MODELS:])
        if baseline == call.sent:
            return call.usage
        usage, tokens = call.usage, round(billed_tokens)
        if usage.cache_read is None:
            return replace(usage, input=tokens, reported_usd=None)
        read = min(tokens, max(0, round(_estimate_read_tokens(call, baseline, current, last_call, is_edited))))
        unmarked = usage.input - usage.cache_read - (usage.cache_write or 0)
        is_caching = usage.cache_write or (usage.cache_write == 0 and usage.cache_read)
        written = max(0, tokens - read - unmarked) if is_caching else usage.cache_write
        return _replace_counts(usage, tokens, usage.output, read, written)


def remove_lifetime_effects(usage: Usage, read_tokens: float, is_upgraded: bool) -> Usage:
    """Return `usage` with `read_tokens` read and the remaining cached tokens written, with the client's own TTL."""
    cached_tokens = (usage.cache_read or 0) + (usage.cache_write or 0)
    read = min(cached_tokens, round(read_tokens))
    written = None if usage.cache_write is None else cached_tokens - read
    result = _replace_counts(usage, usage.input, usage.output, read, written)
    return replace(result, cache_write_1h=0) if is_upgraded else result


def remove_caching(usage: Usage) -> Usage:
    return _replace_counts(usage, usage.input, usage.output, 0, 0)


def estimate_repeat_usage(first: Usage) -> Usage:
    """Return the usage that a caching provider would report if the call with usage `first` were repeated."""
    prompt_pass = first.first_pass
    if prompt_pass.cache_read is None or prompt_pass.input < MIN_CACHEABLE_TOKENS:
        return first
    read = prompt_pass.input if prompt_pass.cache_write is None else prompt_pass.cache_read + prompt_pass.cache_write
    return first.replace_first_pass(_replace_counts(prompt_pass, prompt_pass.input, prompt_pass.output, read, 0))


def _replace_counts(usage: Usage, input_tokens: int, output_tokens: int, read: int, written: int | None) -> Usage:
    """Return `usage` with other counts. The share of writes with the long TTL stays the same."""
    long_share = usage.cache_write_1h / usage.cache_write if usage.cache_write else 0
    return replace(
        usage,
        input=input_tokens,
        output=output_tokens,
        cache_read=read,
        cache_write=written,
        cache_write_1h=round(long_share * (written or 0)),
        reported_usd=None,
    )


def _estimate_billed_tokens(counted: int, sent: _TokenCounts, last_call: _Call | None) -> float:
    """Convert `counted` to the provider's tokens, using the estimate that scales the fewest tokens."""
    difference = counted - sent.counted
    estimates = [(abs(difference), sent.scale_to_billed(counted))]
    if last_call:
        new_difference = difference - (last_call.baseline.counted - last_call.sent.counted)
        billed_difference = last_call.baseline.billed - last_call.sent.billed
        estimates += [
            (abs(new_difference), sent.billed + billed_difference + sent.scale_to_billed(new_difference)),
            (abs(counted - last_call.baseline.counted), last_call.baseline.scale_to_billed(counted)),
        ]
    return min(estimates, key=lambda estimate: estimate[0])[1]


def _estimate_read_tokens(
    call: SentCall, baseline: Size, current: _Call, last_call: _Call | None, is_edited: bool
) -> float:
    """Return the baseline's cache read, in the provider's tokens."""
    sent, read, earlier = call.sent, call.usage.cache_read or 0, last_call or current
    baseline_prefix = _estimate_prefix_tokens(baseline.prefix_tokens, current.baseline, earlier.baseline)
    sent_prefix = _estimate_prefix_tokens(sent.prefix_tokens, current.sent, earlier.sent)
    rewritten_tokens = (sent.tokens - sent.prefix_tokens) - (baseline.tokens - baseline.prefix_tokens)
    dropped_tokens = (earlier.sent.counted - sent.prefix_tokens) - (earlier.baseline.counted - baseline.prefix_tokens)
    is_edited = is_edited or max(rewritten_tokens, dropped_tokens) > MIN_CACHEABLE_TOKENS
    if is_edited or not sent_prefix:
        # A miss caused by acsd's edit implies no miss for the baseline, unless the cache had time to expire.
        is_idle = last_call is not None and call.started_at - last_call.started_at > call.cache_ttl_seconds
        has_expired = is_idle and sent_prefix > MIN_CACHEABLE_TOKENS and not read
        probability = float(not has_expired) if call.hit_probability is None else call.hit_probability
        shared_tokens = min(read, current.sent.scale_to_billed(call.preamble_tokens)) if last_call is None else 0
        return max(probability * baseline_prefix, shared_tokens)
    missed = max(0.0, sent_prefix - read)
    if missed < 0.1 * sent_prefix:
        return baseline_prefix - missed  # rounding down to cache blocks loses a constant number of tokens
    if call.hit_probability is None and read <= ESTIMATE_TOLERANCE * current.sent.scale_to_billed(call.preamble_tokens):
        return min(read, baseline_prefix)  # another conversation kept the preamble cached
    return baseline_prefix * read / sent_prefix


def _estimate_prefix_tokens(counted: int, prompt: _TokenCounts, earlier: _TokenCounts) -> float:
    """Return the provider's count for a prefix of `counted` tokens of `prompt`. The prefix is usually `earlier`."""
    return min(earlier, prompt, key=lambda counts: abs(counts.counted - counted)).scale_to_billed(counted)
