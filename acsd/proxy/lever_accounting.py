"""Splits a call's saving by lever, and checks each lever against the provider's usage.

The levers are removed one at a time: the TTL and refreshes, then the shaping, then the markers. Each is credited with
the difference that its removal makes.
"""

from functools import partial

from acsd.proxy.cache_plan import MarkerPlan
from acsd.proxy.call import ModelCall
from acsd.proxy.lever_store import LeverStore
from acsd.proxy.shaping_result import ShapingResult
from acsd.shaping import compaction
from acsd.shaping.album import Album, Event
from acsd.shaping.conversation import Conversation
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Role
from acsd.shaping.trimming.tool_kinds import ToolKind, classify_call
from acsd.spending import savings
from acsd.spending.cache_lifetime import PauseKind
from acsd.spending.lever_state import CacheEntry, LeverState
from acsd.spending.levers import Lever, StopReason
from acsd.spending.prices import Usage, compute_list_price_usd
from acsd.spending.savings import BaselineEstimator, SentCall, Size
from acsd.upstream import cache_markers
from acsd.upstream.providers import MIN_CACHE_TTL_SECONDS
from acsd.wire import refresh

# A call has missed the cache if it read less than this share of the entry that it should have read.
MIN_HIT_SHARE = 0.5
# A refresh has failed if it wrote more than this share of its prompt.
MAX_REFRESH_WRITE_SHARE = 0.05
# A warm-up that follows a call sooner than this is not a keep-alive.
MIN_KEEP_ALIVE_INTERVAL_SECONDS = 60
# Every provider with a cache stores a prompt of this size.
SURELY_CACHEABLE_TOKENS = 8192


class CallAccounting:
    """Updates the lever state of one conversation from one billed call."""

    def __init__(self, levers: LeverStore, album: Album, call: ModelCall, result: ShapingResult, usage: Usage) -> None:
        self._levers, self._call, self._result, self._plan = levers, call, result, result.cache_plan
        self._total_usage, self._usage = usage, usage.first_pass
        self._state: LeverState = levers.get_state(album.id)
        self._answered_prompts = levers.get_answered_prompts(album)
        self._entry = self._state.get_entry(call.model_label)
        levers.mark_unsaved(album.id)

    def record_refresh(self, status: int, finished_at: float) -> dict[Lever, float]:
        """Return the cost of a refresh as a negative saving. Stop refreshes if it wrote or was refused.

        A write that finished after the entry's expiry may only have been delayed, so it ends just the current pause.
        """
        usage, entry = self._usage, self._entry
        saved_usd = {Lever.REFRESHES: -self._compute_usd(usage)}
        self._state.account.add_call(0, saved_usd)
        if 400 <= status < 500 and status not in (408, 409, 429, 499):
            self._stop_lever(Lever.REFRESHES, StopReason.REFUSED)
        elif status == 200 and _has_rewritten(usage):
            self._record_rewrite(finished_at)
        elif status == 200 and usage.output > 1:
            self._stop_lever(Lever.REFRESHES, StopReason.IGNORED)
        elif status == 200 and entry:
            entry.refreshed_at = self._call.started_at
        return saved_usd

    def record_call(self, draft: Draft, shaped: Size, direct: Size, pause_kind: PauseKind) -> dict[Lever, float]:
        """Return the saving of a client's call by lever. For an observed call, that of shaping it."""
        state, plan, usage, is_observed = self._state, self._plan, self._usage, self._result.is_observed
        if state.baseline.is_observed != is_observed:
            state.baseline = BaselineEstimator(is_observed)
        state.subscription = self._call.identity.subscription
        state.has_compacted |= any(step.event is Event.COMPACTION for step in draft.steps)
        model, hits_only_at_ends = self._call.route.model, self._call.request.dialect.hits_only_at_breakpoints
        if prefixes := self._answered_prompts.measure_cached_prefixes(draft, model, hits_only_at_ends):
            shaped, direct = Size(shaped.tokens, prefixes[0]), Size(direct.tokens, prefixes[1])
        if plan.is_main and not usage.estimated:
            self._answered_prompts.add_prompt(draft, model, (shaped.tokens, direct.tokens))
        sent, baseline = (direct, shaped) if is_observed else (shaped, direct)
        is_summary = not plan.is_main and compaction.is_summary_request(draft.conversation)
        prefix_tokens = usage.input * sent.prefix_tokens / sent.tokens
        probability = self._estimate_direct_hit_probability() if plan.is_main or is_summary else None

        saved_usd, plain_usage = self._remove_lifetime_levers(probability, prefix_tokens)
        sent_call = SentCall(
            self._call.model_label,
            self._call.started_at,
            plain_usage,
            sent,
            baseline,
            draft.prompt.preamble.tokens,
            plan.client_ttl.seconds if plan.client_ttl else MIN_CACHE_TTL_SECONDS,
            probability,
            plan.is_main,
            is_summary,
            self._call.identity.is_manual,
            _is_recall(draft.conversation),
            plan.compaction_tokens,
            partial(_count_user_text_tokens, draft.conversation),
            partial(_count_last_turn_tokens, draft.conversation),
        )
        baseline_usages = state.baseline.estimate_calls(sent_call)
        baseline_usd, plain_usd = self._compute_usd(*baseline_usages), self._compute_usd(plain_usage)
        shaping_lever = self._select_shaping_lever(draft, shaped, direct)
        saved_usd[shaping_lever] = plain_usd - baseline_usd if is_observed else baseline_usd - plain_usd
        if plan.markers:
            saved_usd[Lever.MARKERS] = self._record_markers(plan.markers, baseline_usages, baseline_usd)
        direct_usd = self._compute_usd(usage) + (0 if is_observed else sum(saved_usd.values()))
        state.account.add_call(direct_usd, saved_usd, draft.is_trimmed_at_limit)
        if plan.is_main and not usage.estimated:
            self._check_levers(prefix_tokens)
            cached_tokens = (usage.cache_read or 0) + (usage.cache_write or 0)
            entry = CacheEntry(
                sent_call.model,
                sent_call.started_at,
                cached_tokens,
                usage.input - cached_tokens,
                pause_kind,
                plan.is_upgraded,
                bool(plan.markers and plan.markers.marks_history),
            )
            state.replace_entry(entry)
        return saved_usd

    def _record_rewrite(self, finished_at: float) -> None:
        entry, ttl = self._entry, self._plan.ttl
        if entry and ttl and finished_at >= entry.used_at + ttl.get_lifetime(bool(entry.refreshed_at)):
            self._levers.get_health(self._call, Lever.REFRESHES).record_failure(StopReason.WROTE, finished_at)
            return
        self._stop_lever(Lever.REFRESHES, StopReason.WROTE)
        if self._plan.is_upgraded:
            self._stop_lever(Lever.LIFETIME, StopReason.VANISHED)

    def _compute_usd(self, *prompt_passes: Usage) -> float:
        """Return the list price of the calls with `prompt_passes`. The last has this call's other passes too."""
        if (price_tiers := self._call.model_info.price_tiers) is None or not prompt_passes:
            return 0.0
        usages = (*prompt_passes[:-1], self._total_usage.replace_first_pass(prompt_passes[-1]))
        return sum(compute_list_price_usd(usage, price_tiers) for usage in usages)

    def _estimate_direct_hit_probability(self) -> float | None:
        """Return the probability that the client's own TTL outlasted the pause, if acsd has changed the lifetime."""
        plan, entry = self._plan, self._entry
        if entry and plan.client_ttl and (entry.refreshed_at or entry.is_upgraded or plan.is_upgraded):
            return plan.client_ttl.estimate_hit_probability(self._call.started_at - entry.called_at)
        return None

    def _remove_lifetime_levers(self, probability: float | None, prefix: float) -> tuple[dict[Lever, float], Usage]:
        """Return the savings of the TTL and of refreshes, and the usage without them."""
        usage, entry, is_upgraded = self._usage, self._entry, self._plan.is_upgraded
        if usage.cache_read is None or (probability is None and not is_upgraded):
            return {}, usage
        read_tokens: float = usage.cache_read
        if entry and is_upgraded and not entry.is_upgraded:
            read_tokens = max(read_tokens, min(prefix, entry.tokens))  # the upgrade forfeited the earlier entry
        short_usd = self._compute_usd(savings.remove_lifetime_effects(usage, usage.cache_read, is_upgraded))
        surviving_tokens = read_tokens * (1 if probability is None else probability)
        plain_usage = savings.remove_lifetime_effects(usage, surviving_tokens, is_upgraded)
        read_usd = self._compute_usd(plain_usage) - short_usd
        premium_usd = self._compute_usd(usage) - short_usd
        if entry and entry.refreshed_at and read_usd > 0:
            return {Lever.REFRESHES: read_usd, Lever.LIFETIME: -premium_usd}, plain_usage
        return {Lever.LIFETIME: read_usd - premium_usd}, plain_usage

    def _select_shaping_lever(self, draft: Draft, shaped: Size, direct: Size) -> Lever:
        state = self._state
        # A trim may have kept the client from a compaction that the baseline has made.
        baseline_tokens = direct.tokens - (state.baseline.absent_tokens if state.baseline.has_compacted else 0)
        if (state.has_compacted or state.baseline.has_compacted) and shaped.tokens > baseline_tokens:
            return Lever.CARRY
        return Lever.TRIMS if draft.step and draft.step.trim_count else Lever.PREFIX

    def _record_markers(self, markers: MarkerPlan, baseline_usages: list[Usage], baseline_usd: float) -> float:
        """Return the saving of acsd's markers. A gain counts only if the provider is known to need markers."""
        levers, call, usage, state = self._levers, self._call, self._usage, self._state
        history_balance, preamble_balance = levers.get_marker_balances(markers.traffic_key)
        history_balance.record_outcome(markers.history_outcome)
        preamble_balance.record_outcome(markers.preamble_outcome)
        levers.preamble_times.put(markers.preamble_key, call.started_at)
        if not markers.marks_preamble:
            if usage.input >= SURELY_CACHEABLE_TOKENS and usage.cache_read is not None and not usage.estimated:
                levers.uncached_models.put(call.model_key, not (usage.cache_read or usage.cache_write))
            return 0.0
        saved_usd = self._compute_usd(*map(savings.remove_caching, baseline_usages)) - baseline_usd
        if cache_markers.is_known_to_need_markers(call.route) or levers.uncached_models.get(call.model_key):
            return saved_usd
        previous_usd = state.uncredited_marker_usd
        state.uncredited_marker_usd += saved_usd
        return min(0, state.uncredited_marker_usd) - min(0, previous_usd)

    def _check_levers(self, prefix_tokens: float) -> None:
        """Stop each lever that the provider did not honor in this main call."""
        call, plan, usage, entry, state = self._call, self._plan, self._usage, self._entry, self._state
        if plan.is_upgraded and usage.cache_write and not usage.cache_write_1h:
            self._stop_lever(Lever.LIFETIME, StopReason.IGNORED)
        if entry:
            idle_seconds = call.started_at - entry.called_at
            if refresh.is_warm_up(call.request) and idle_seconds >= MIN_KEEP_ALIVE_INTERVAL_SECONDS:
                self._stop_lever(Lever.REFRESHES, StopReason.CLIENT_REFRESHES)
            if plan.client_ttl and not plan.client_ttl.estimate_hit_probability(idle_seconds):
                state.account.has_resumed = True
            is_unchanged = entry.tokens and prefix_tokens > 0.9 * entry.tokens and entry.is_upgraded >= plan.is_upgraded
            if is_unchanged and (lever := self._find_responsible_lever(entry)):
                self._record_read(lever, (usage.cache_read or 0) >= MIN_HIT_SHARE * entry.tokens)
        levers = [Lever.LIFETIME, Lever.REFRESHES] if plan.cache_api else []
        state.suspended = {
            lever: reason
            for lever in ([*levers, Lever.MARKERS] if plan.markers else levers)
            if (reason := self._levers.get_health(call, lever).get_stop_reason(call.started_at))
        }
        if plan.markers and not plan.markers.marks_preamble:
            state.suspended.setdefault(Lever.MARKERS, StopReason.NOT_REUSED)

    def _find_responsible_lever(self, entry: CacheEntry) -> Lever | None:
        """Return the lever because of which `entry` should still exist, if there is one."""
        plan, now = self._plan, self._call.started_at
        if now - entry.called_at < (plan.client_ttl.seconds if plan.client_ttl else MIN_CACHE_TTL_SECONDS):
            return Lever.MARKERS if plan.markers and plan.markers.marks_history and entry.is_history_marked else None
        if plan.cache_api is None or plan.client_ttl is None:
            return None
        ttl = plan.cache_api.long_ttl if entry.is_upgraded else plan.client_ttl
        if now - entry.used_at >= ttl.get_lifetime(bool(entry.refreshed_at)):
            return None
        return Lever.REFRESHES if entry.refreshed_at else Lever.LIFETIME

    def _record_read(self, lever: Lever, is_hit: bool) -> None:
        health, account = self._levers.get_health(self._call, lever), self._state.account
        if is_hit:
            health.record_success()
            return
        health.record_failure(StopReason.VANISHED, self._call.started_at)
        if account.is_losing(lever, tolerated_share=0):
            account.stopped[lever] = StopReason.VANISHED

    def _stop_lever(self, lever: Lever, reason: StopReason) -> None:
        self._state.account.stopped[lever] = reason
        self._levers.get_health(self._call, lever).record_failure(reason, self._call.started_at)


def _has_rewritten(usage: Usage) -> bool:
    """Return whether the refresh with `usage` was billed as anything but a cache read."""
    return usage.estimated or not usage.cache_read or (usage.cache_write or 0) > MAX_REFRESH_WRITE_SHARE * usage.input


def _count_user_text_tokens(conversation: Conversation) -> int:
    return sum(entry.tokens for entry in conversation.entries if entry.role is Role.USER and not entry.attachments)


def _count_last_turn_tokens(conversation: Conversation) -> int:
    start = conversation.last_turn_index
    return 0 if start is None else sum(entry.tokens for entry in conversation.entries[start:])


def _is_recall(conversation: Conversation) -> bool:
    """Return whether the model's last turn did nothing but fetch archived text, and the user has not spoken since."""
    if conversation.last_turn_index is None or conversation.final_user_entry:
        return False
    calls = conversation.entries[conversation.last_turn_index].calls
    return bool(calls) and all(
        ("acsd" in call.name or "acsd" in call.arguments) and classify_call(call).kind is ToolKind.RECALL
        for call in calls
    )
