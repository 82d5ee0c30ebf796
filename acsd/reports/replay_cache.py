"""Simulates the lifetime of a conversation's cache entry in a replay, by the daemon's rules for TTLs and refreshes."""

import math
import re
from dataclasses import dataclass, field, replace

from acsd.shaping.context import ShapingContext
from acsd.spending import savings
from acsd.spending.cache_lifetime import PauseKind
from acsd.spending.lever_state import CacheEntry, LeverState, OddsLookup
from acsd.spending.levers import Lever
from acsd.spending.prices import PriceTiers, Usage, compute_list_price_usd
from acsd.upstream.cache_terms import CacheTerms
from acsd.upstream.providers import get_model_family
from acsd.wire.refresh import CACHE_APIS

# These models think only with a token budget, and Anthropic rejects a refresh of such a request.
_BUDGET_THINKING_MODEL = re.compile(r"claude-(?:3|[a-z]+-4(?:[.-][0-5]\b|-\d{8}|$))")


def find_cache_terms(
    model: str, price_tiers: PriceTiers, has_long_ttl: bool, has_reasoning: bool, is_keep_alive_enabled: bool
) -> CacheTerms | None:
    """Return the terms of `model` at its vendor's own API, or None if that has no TTLs that acsd can use."""
    family = get_model_family(model)
    if not family.hits_only_at_breakpoints:
        return None
    api = CACHE_APIS["messages" if family.needs_cache_control else "responses"]
    can_refresh = is_keep_alive_enabled and not (has_reasoning and _BUDGET_THINKING_MODEL.search(model))
    return CacheTerms(api, api.long_ttl if has_long_ttl else api.short_ttl, price_tiers, can_refresh)


@dataclass
class CacheSimulator:
    """The lever state of one conversation. For each call: `send_refreshes`, then `apply_lifetime`."""

    get_odds: OddsLookup
    state: LeverState = field(default_factory=LeverState)
    terms: CacheTerms | None = None  # of the call that wrote `state.entry`

    def send_refreshes(self, until: float = math.inf) -> list[Usage]:
        """Refresh the entry for as long as the daemon would before the time `until`. Return the refreshes' usage."""
        entry, terms, refreshes = self.state.entry, self.terms, list[Usage]()
        if not (entry and terms):
            return refreshes
        ttl, usage = terms.get_ttl(entry), Usage(entry.tokens + entry.uncached_tokens, 0, entry.tokens, 0)
        while terms.should_refresh(self.state, entry, self.get_odds):
            if (due_at := entry.used_at + ttl.get_refresh_delay(bool(entry.refreshed_at))) >= until:
                break
            entry.refreshed_at = due_at
            self.state.account.add_call(0, {Lever.REFRESHES: -terms.estimate_refresh_usd(entry)})
            refreshes.append(usage)
        return refreshes

    def apply_lifetime(
        self, usage: Usage, prefix_tokens: float, context: ShapingContext, terms: CacheTerms | None, pause: PauseKind
    ) -> tuple[Usage, dict[Lever, float]]:
        """Return `usage` as it would be with acsd's TTL and refreshes, and what each of them saves on this call.

        `usage` is that of the shaped prompt, of which `prefix_tokens` are unchanged. `pause` follows the call.
        """
        state, entry, self.terms = self.state, self.state.get_entry(context.model), terms
        if terms is None or usage.cache_read is None:
            state.entry = None
            return usage, {}
        if usage.cache_write is None:
            usage = replace(usage, cache_write=usage.input - usage.cache_read)
        read_tokens, lever = float(usage.cache_read or 0), Lever.LIFETIME
        if entry and context.now - entry.called_at >= terms.client_ttl.seconds:
            state.account.has_resumed |= not terms.client_ttl.estimate_hit_probability(context.now - entry.called_at)
            if context.now - entry.used_at < terms.get_ttl(entry).get_lifetime(bool(entry.refreshed_at)):
                read_tokens = max(read_tokens, min(prefix_tokens, entry.tokens))
                lever = Lever.REFRESHES if entry.refreshed_at else Lever.LIFETIME
        warm_usage = sent_usage = savings.remove_lifetime_effects(usage, read_tokens, is_upgraded=False)
        if is_upgraded := terms.should_upgrade(state, self.get_odds, usage.input, read_tokens):
            # The first call with the long TTL cannot read the entries with the short one.
            sent_usage = savings.remove_lifetime_effects(usage, read_tokens * bool(entry and entry.is_upgraded), False)
            sent_usage = replace(sent_usage, cache_write_1h=sent_usage.cache_write or 0)
        cached_tokens = (usage.cache_read or 0) + (usage.cache_write or 0)
        state.replace_entry(
            CacheEntry(
                context.model, context.now, cached_tokens, usage.input - cached_tokens, pause, is_upgraded, False
            )
        )
        plain_usd, warm_usd, sent_usd = (
            compute_list_price_usd(version, terms.price_tiers) for version in (usage, warm_usage, sent_usage)
        )
        saved_usd = {Lever.LIFETIME: warm_usd - sent_usd}
        saved_usd[lever] = saved_usd.get(lever, 0.0) + plain_usd - warm_usd
        return sent_usage, saved_usd
