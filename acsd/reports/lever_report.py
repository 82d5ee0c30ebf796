"""The part of `acsd explain` about levers: their net savings, those that are stopped, and unused alternatives."""

from collections.abc import Mapping, Sequence

from acsd.config.schema import Config
from acsd.reports.model_lookup import resolve_model_info
from acsd.reports.records import ReportSource
from acsd.shaping.trimming.ceilings import get_client_compaction_tokens
from acsd.spending import early_compaction
from acsd.spending.cache_lifetime import HOUR
from acsd.spending.levers import Lever, StopReason
from acsd.spending.prices import PriceTiers, Usage
from acsd.store import ledger
from acsd.store.activity import CallRow, Stats

# The suggested value of Claude Code's own setting. Published measurements put the cheapest value near it.
EARLY_COMPACTION_WINDOW_TOKENS = 250_000

_STOP_DETAILS = {
    StopReason.LOSING: "it has cost more than it has saved",
    StopReason.NOT_REUSED: "requests like these do not repeat their prefix",
    StopReason.VANISHED: "the provider dropped a cache entry before its TTL",
    StopReason.WROTE: "a refresh was not billed as a cache read",
    StopReason.REFUSED: "the provider rejected a refresh",
    StopReason.IGNORED: "the provider ignored the request field",
    StopReason.CLIENT_REFRESHES: "the agent refreshes its own cache",
}


def build_lever_report(source: ReportSource, calls_by_album: Mapping[str, Sequence[CallRow]]) -> Stats:
    """Return the keys "savedByLever", "stoppedLevers" and "alternatives" for one session's calls."""
    calls = [call for album_calls in calls_by_album.values() for call in album_calls]
    stopped: dict[Lever, StopReason] = {}
    is_sign_in = False
    for album_id, album_calls in calls_by_album.items():
        if state := source.query_ledger(ledger.find_lever_state, album_id):
            stopped |= {} if album_calls[-1].observed else state.list_stopped_levers()
            is_sign_in |= state.subscription == "claude"
    saved_by_lever = source.query_ledger(ledger.sum_saved_by_lever, [call.id for call in calls])
    return {
        "savedByLever": {lever.value: saved_usd for lever, saved_usd in saved_by_lever.items()},
        "stoppedLevers": [
            {"lever": lever.value, "reason": reason.value, "detail": _STOP_DETAILS[reason]}
            for lever, reason in stopped.items()
        ],
        "alternatives": _list_alternatives(calls_by_album, is_sign_in, source.config),
    }


def _list_alternatives(
    calls_by_album: Mapping[str, Sequence[CallRow]], is_sign_in: bool, config: Config
) -> list[Stats]:
    """Return what other settings would have saved on the calls that acsd sent unchanged."""
    observed = [[call for call in calls if call.observed and call.input_tokens] for calls in calls_by_album.values()]
    amounts = [call.saved_usd for calls in observed for call in calls if call.saved_usd is not None]
    if not amounts:
        return []
    if not is_sign_in:
        return [{"setting": 'mode = "active"', "savedUsd": sum(amounts)}]
    threshold = get_client_compaction_tokens("claude-code", EARLY_COMPACTION_WINDOW_TOKENS) or 0
    early_usd = sum(early_compaction.estimate_saving_usd(_list_usages(calls, config), threshold) for calls in observed)
    return [
        {"setting": f"CLAUDE_CODE_AUTO_COMPACT_WINDOW={EARLY_COMPACTION_WINDOW_TOKENS}", "savedUsd": early_usd},
        {"setting": "sessions.shape_claude_subscriptions = true", "savedUsd": sum(amounts)},
    ]


def _list_usages(calls: Sequence[CallRow], config: Config) -> list[tuple[Usage, PriceTiers]]:
    """Return the usage and prices of the `calls` that used the cache, which title calls do not."""
    usages = []
    for call in calls:
        price_tiers = resolve_model_info(call.model, call.upstream, config, call.started_at).price_tiers
        if price_tiers and (call.cache_read_tokens or call.cache_write_tokens):
            written_1h = (call.cache_write_tokens or 0) if call.cache_ttl_seconds == HOUR else 0
            counts = call.input_tokens, call.output_tokens, call.cache_read_tokens, call.cache_write_tokens
            usages.append((Usage(*counts, written_1h), price_tiers))
    return usages
