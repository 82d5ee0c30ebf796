"""Chooses a call's TTL and markers, and gives the shaper the real expiry and write price of the cache."""

from dataclasses import replace
from functools import partial

from acsd.proxy.cache_plan import CachePlan, MarkerPlan
from acsd.proxy.call import ModelCall
from acsd.proxy.lever_store import LeverStore
from acsd.proxy.shaping_result import ShapingResult
from acsd.shaping import plan, sizes
from acsd.shaping.album import Album
from acsd.shaping.context import ShapingContext
from acsd.shaping.draft import Draft
from acsd.spending.lever_state import CacheEntry, LeverState
from acsd.spending.levers import Lever, MarkerOutcome
from acsd.spending.prices import Rates
from acsd.upstream import cache_markers
from acsd.upstream.cache_terms import CacheTerms, apply_lever_state
from acsd.upstream.providers import MIN_CACHE_TTL_SECONDS
from acsd.wire.markers import FIELDS as MARKER_FIELDS
from acsd.wire.refresh import TTL_FIELDS, CacheApi

# A client with no known threshold is assumed to compact at this share of the window.
COMPACTION_SHARE_OF_WINDOW = 0.9
# Anthropic's multipliers, for a model with no known price.
_DEFAULT_RATES = Rates(input=1, output=5, cache_read=0.1, cache_write=1.25, cache_write_1h=2)


class CachePlanner:
    """Its methods change no state, so a call may be planned several times."""

    def __init__(self, levers: LeverStore) -> None:
        self._levers = levers

    async def adjust_context(self, call: ModelCall, album: Album, context: ShapingContext) -> ShapingContext:
        """Return `context` with the effects of refreshes, the chosen TTL and the stopped levers."""
        await self._levers.load_state(album)
        state = self._levers.get_state(album.id)
        terms = build_cache_terms(call, cache_markers.find_cache_api(call.request, call.route))
        if terms and state.pause_counts and not terms.can_refresh:
            await self._levers.load_pauses(call.started_at)  # otherwise keep-alive loads them, during a pause
        return apply_lever_state(context, state, state.get_entry(call.model_label), terms)

    def plan_caching(self, call: ModelCall, result: ShapingResult, context: ShapingContext) -> ShapingResult:
        """Return `result` with its `cache_plan`. `context` is the one that `adjust_context` returned."""
        album, draft, request = result.album, result.draft, call.request
        if album is None or draft is None:
            return result
        state = self._levers.get_state(album.id)
        can_edit = result.prompt is not None and result.rejected_fields.isdisjoint(MARKER_FIELDS)
        can_upgrade = result.rejected_fields.isdisjoint(TTL_FIELDS)
        is_main = draft.step is not None and plan.select_head(album, draft) == draft.step.number
        cache_api = cache_markers.find_cache_api(request, call.route)
        ttl = client_ttl = cache_api.get_client_ttl(request) if cache_api else None
        is_upgradable = can_edit and can_upgrade and is_main and not call.identity.subscription
        if is_upgradable and cache_api and self._should_upgrade(call, album, draft, state, cache_api):
            ttl = cache_api.long_ttl
        needs_markers = can_edit and cache_markers.needs_markers(request, call.route)
        window_tokens = context.window_tokens or context.window_hint_tokens or 0
        compaction_tokens = context.client_compaction_tokens or int(COMPACTION_SHARE_OF_WINDOW * window_tokens)
        markers = self._plan_markers(call, draft, state, context) if needs_markers else None
        cache_plan = CachePlan(is_main, cache_api, client_ttl, ttl, markers, compaction_tokens or None)
        return replace(result, cache_plan=cache_plan)

    def _should_upgrade(self, call: ModelCall, album: Album, draft: Draft, state: LeverState, api: CacheApi) -> bool:
        terms = build_cache_terms(call, api) if state.pause_counts else None
        if (
            terms is None
            or terms.client_ttl == api.long_ttl
            or self._levers.find_stop_reason(call, state, Lever.LIFETIME)
        ):
            return False
        if self._levers.find_stop_reason(call, state, Lever.REFRESHES):
            terms = terms._replace(can_refresh=False)
        tokens, prefix_tokens = (
            count * album.metadata.tokens_per_count for count in sizes.measure_shaped_prompt(draft)
        )
        cached_tokens = prefix_tokens * _estimate_hit_probability(
            state.get_entry(call.model_label), api, call.started_at
        )
        return terms.should_upgrade(state, partial(self._levers.get_odds, call.identity.agent), tokens, cached_tokens)

    def _plan_markers(self, call: ModelCall, draft: Draft, state: LeverState, context: ShapingContext) -> MarkerPlan:
        preamble, now = draft.prompt.preamble, call.started_at
        # A single-turn request is never extended, so a cache write for it would only add cost.
        is_multi_turn = bool(preamble.tools) or draft.conversation.first_turn_index is not None
        tool_names = (tool.name for tool in preamble.tools)
        traffic_key = hash((call.model_key, call.identity.credential, is_multi_turn, *tool_names))
        preamble_key = hash((call.model_key, call.identity.credential, *preamble.raw_entries))
        is_preamble_cached = now - (self._levers.preamble_times.get(preamble_key) or 0) < MIN_CACHE_TTL_SECONDS

        # A marker is at the end of a prompt, so only a request that extends the whole previous one can read it.
        is_extension = draft.base is not None and draft.matched_count >= len(draft.base.entries)
        last_call, ttl_seconds = context.last_call, context.cache_ttl_seconds
        is_history_cached = is_extension and last_call is not None and now - last_call.started_at < ttl_seconds
        tokens, prefix_tokens = sizes.measure_shaped_prompt(draft)
        preamble_read = (
            preamble.tokens if is_preamble_cached or (is_history_cached and prefix_tokens >= preamble.tokens) else 0
        )
        history_read = max(0, prefix_tokens - preamble.tokens) if is_history_cached else 0

        rates = _get_rates(call, tokens)
        rates = rates if rates.input else _DEFAULT_RATES
        gain, premium = 1 - rates.cache_read / rates.input, max(0, rates.cache_write / rates.input - 1)
        history_outcome = MarkerOutcome(gain * history_read, premium * max(0, tokens - preamble.tokens - history_read))
        preamble_outcome = MarkerOutcome(gain * preamble_read, premium * (preamble.tokens - preamble_read))
        history_balance, preamble_balance = self._levers.get_marker_balances(traffic_key)
        history_net = history_balance.compute_net(history_outcome)
        preamble_net = preamble_balance.compute_net(preamble_outcome)
        is_allowed = not self._levers.find_stop_reason(call, state, Lever.MARKERS)
        # A marker in the history also writes the preamble.
        marks_history = is_allowed and is_multi_turn and history_net + min(0, preamble_net) >= 0
        marks_preamble = marks_history or (is_allowed and preamble_net >= 0)
        return MarkerPlan(marks_history, marks_preamble, traffic_key, preamble_key, history_outcome, preamble_outcome)


def build_cache_terms(call: ModelCall, api: CacheApi | None) -> CacheTerms | None:
    """Return the terms of `call` on `api`, or None if its TTLs or its prices are unknown."""
    if api is None or (price_tiers := call.model_info.price_tiers) is None:
        return None
    can_refresh = call.config.keep_alive.enabled and api.can_refresh(call.request)
    return CacheTerms(api, api.get_client_ttl(call.request), price_tiers, can_refresh)


def _get_rates(call: ModelCall, prompt_tokens: int) -> Rates:
    price_tiers = call.model_info.price_tiers
    return price_tiers.get_rates(prompt_tokens) if price_tiers else _DEFAULT_RATES


def _estimate_hit_probability(entry: CacheEntry | None, api: CacheApi, now: float) -> float:
    if entry is None:
        return 0.0
    ttl = api.long_ttl if entry.is_upgraded else api.short_ttl
    renewed_ttl = ttl._replace(seconds=ttl.get_lifetime(bool(entry.refreshed_at)))
    return renewed_ttl.estimate_hit_probability(now - entry.used_at)
