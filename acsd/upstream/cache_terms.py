"""Applies the rules for TTLs and refreshes to one model's prices. The daemon and a replay share it."""

from typing import NamedTuple

from acsd.shaping.context import ShapingContext
from acsd.spending.cache_lifetime import CacheOption, Ttl, count_profitable_refreshes
from acsd.spending.lever_state import CacheEntry, LeverState, OddsLookup
from acsd.spending.levers import Lever
from acsd.spending.prices import PriceTiers
from acsd.wire.refresh import CacheApi


class CacheTerms(NamedTuple):
    """The TTLs and prices that apply to one call."""

    api: CacheApi
    client_ttl: Ttl
    price_tiers: PriceTiers
    can_refresh: bool

    def get_ttl(self, entry: CacheEntry | None) -> Ttl:
        return self.api.long_ttl if entry and entry.is_upgraded else self.client_ttl

    def estimate_refresh_usd(self, entry: CacheEntry) -> float:
        """Return the cost of one refresh. The tokens after the last marker are billed as plain input."""
        rates = self.price_tiers.get_rates(entry.tokens + entry.uncached_tokens)
        return (entry.tokens * rates.cache_read + entry.uncached_tokens * rates.input) / 1e6

    def should_refresh(self, state: LeverState, entry: CacheEntry, get_odds: OddsLookup) -> bool:
        """Return whether the next refresh of `entry` is affordable, and is expected to save more than it costs."""
        cost_usd = self.estimate_refresh_usd(entry)
        if not (self.can_refresh and entry.tokens) or cost_usd > self._compute_allowance_usd(state):
            return False
        option = self._build_option(self.get_ttl(entry), entry.tokens)._replace(read_price=cost_usd / entry.tokens)
        return count_profitable_refreshes(get_odds(entry.pause_kind), option, entry.used_at - entry.called_at) > 0

    def should_upgrade(self, state: LeverState, get_odds: OddsLookup, tokens: float, cached_tokens: float) -> bool:
        """Return whether a prompt of `tokens`, of which the cache has `cached_tokens`, should get the long TTL."""
        if not state.pause_counts or self.client_ttl == self.api.long_ttl:
            return False
        short, long = (self._build_option(ttl, int(tokens)) for ttl in (self.api.short_ttl, self.api.long_ttl))
        return long.write_price > short.write_price and state.is_long_ttl_profitable(
            (short, long), get_odds, self.can_refresh, tokens, cached_tokens, self._compute_allowance_usd(state)
        )

    def get_write_rate(self, ttl: Ttl, prompt_tokens: int = 0) -> float:
        """Return the price of a write with `ttl`, in USD per million tokens."""
        rates = self.price_tiers.get_rates(prompt_tokens)
        return rates.cache_write_1h if ttl == self.api.long_ttl else rates.cache_write

    def _build_option(self, ttl: Ttl, prompt_tokens: int) -> CacheOption:
        read_rate = self.price_tiers.get_rates(prompt_tokens).cache_read
        return CacheOption(ttl, read_rate / 1e6, self.get_write_rate(ttl, prompt_tokens) / 1e6)

    def _compute_allowance_usd(self, state: LeverState) -> float:
        return state.account.compute_allowance_usd(self.price_tiers.get_rates(0).input / 1e6)


def apply_lever_state(
    context: ShapingContext, state: LeverState, entry: CacheEntry | None, terms: CacheTerms | None
) -> ShapingContext:
    """Return `context` with the levers that are losing, and with the real expiry and write price of `entry`."""
    is_trim_losing, is_carry_losing = state.account.is_losing(Lever.TRIMS), state.account.is_losing(Lever.CARRY)
    if is_trim_losing or is_carry_losing:
        context = context._replace(is_priced_trim_stopped=is_trim_losing, is_carry_stopped=is_carry_losing)
    if terms is None or context.write_price is None:
        return context
    ttl, last_call = terms.get_ttl(entry), context.last_call
    seconds = ttl.get_lifetime(bool(entry and entry.refreshed_at)) + ttl.grace_seconds
    if last_call and entry:
        last_call = last_call._replace(started_at=entry.used_at, cache_ttl_seconds=seconds)
    return context._replace(last_call=last_call, cache_ttl_seconds=seconds, write_price=terms.get_write_rate(ttl))
