"""Estimates what a client would have saved by compacting at a smaller prompt size."""

from collections.abc import Sequence
from dataclasses import replace

from acsd.spending.prices import PriceTiers, Usage, compute_list_price_usd
from acsd.spending.savings import MAX_RETAINED_TOKENS, MAX_SUMMARY_TOKENS


def estimate_saving_usd(calls: Sequence[tuple[Usage, PriceTiers]], threshold_tokens: int) -> float:
    """Return the saving if the conversation that made `calls` had compacted whenever it exceeded `threshold_tokens`.

    A compaction costs a summary request, and a write of the summary and of the files that are read again.
    """
    saved_usd, absent_tokens, previous_tokens = 0.0, 0, 0
    preamble_tokens = min((usage.input for usage, _ in calls), default=0)
    compacted_tokens = preamble_tokens + MAX_SUMMARY_TOKENS + MAX_RETAINED_TOKENS
    for usage, price_tiers in calls:
        if usage.input - absent_tokens < preamble_tokens:
            absent_tokens = 0  # the client itself has compacted or cleared its history
        smaller = _remove_prefix(usage, absent_tokens)
        if min(previous_tokens, smaller.input) > max(threshold_tokens, compacted_tokens):
            saved_usd -= compute_list_price_usd(replace(smaller, output=MAX_SUMMARY_TOKENS), price_tiers)
            absent_tokens = usage.input - compacted_tokens
            smaller = _replace_input(usage, compacted_tokens, preamble_tokens)
        saved_usd += compute_list_price_usd(usage, price_tiers) - compute_list_price_usd(smaller, price_tiers)
        previous_tokens = smaller.input
    return saved_usd


def _remove_prefix(usage: Usage, tokens: int) -> Usage:
    """Return `usage` without `tokens` of old history, which are taken from the cache read first."""
    return _replace_input(usage, usage.input - tokens, max(0, (usage.cache_read or 0) - tokens)) if tokens else usage


def _replace_input(usage: Usage, input_tokens: int, read_tokens: int) -> Usage:
    written = input_tokens - read_tokens
    written_1h = written if usage.cache_write_1h else 0
    return replace(usage, input=input_tokens, cache_read=read_tokens, cache_write=written, cache_write_1h=written_1h)
