"""Estimates of the provider's token ratio and the model's window, from reported usage and overflow errors."""

from typing import NamedTuple

# A ratio outside this range means that the provider counted a different prompt.
MIN_TOKENS_PER_COUNT, MAX_TOKENS_PER_COUNT = 0.5, 4.0
# Added to both counts, so that a provider's fixed overhead does not skew the ratio on a short prompt.
PRIOR_TOKENS = 2_000
MIN_WINDOW_TOKENS = 500


class WindowEstimate(NamedTuple):
    window_tokens: int
    tokens_per_count: float


def estimate_tokens_per_count(reported_tokens: int, counted_tokens: int) -> float | None:
    """Return the smoothed ratio of `reported_tokens` to `counted_tokens`, or None if it is implausible."""
    is_plausible = MIN_TOKENS_PER_COUNT < reported_tokens / counted_tokens <= MAX_TOKENS_PER_COUNT
    return (reported_tokens + PRIOR_TOKENS) / (counted_tokens + PRIOR_TOKENS) if is_plausible else None


def estimate_window_from_overflow(
    reported_window: int | None, reported_tokens: int | None, counted_tokens: int, ratio: float, reply_tokens: int
) -> WindowEstimate | None:
    """Estimate the window and token ratio after the provider rejected a prompt of `counted_tokens` as too long.

    `reported_window` and `reported_tokens` come from the error, and `ratio` is the current estimate. Return None if a
    shorter prompt would not help, for example when `reply_tokens` alone exceeds the window.
    """
    ratio = reported_tokens / counted_tokens if reported_tokens else ratio
    window = reported_window or int(0.9 * ratio * counted_tokens)
    # The prompt was rejected, so the ratio must be high enough that it exceeds the window.
    min_ratio = 1.02 * (window - min(reply_tokens, window // 2)) / counted_tokens
    is_caused_by_prompt = min_ratio <= max(MAX_TOKENS_PER_COUNT, 1.5 * ratio) and (
        reply_tokens < window or not reported_window
    )
    return (
        WindowEstimate(window, max(ratio, min_ratio)) if is_caused_by_prompt and window >= MIN_WINDOW_TOKENS else None
    )
