"""Report a session's cache misses, their cost, and advice for each cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace

from acsd.config.schema import Config
from acsd.reports import lever_report, misses
from acsd.reports.misses import Cause, Miss
from acsd.reports.model_lookup import resolve_model_info
from acsd.reports.records import ReportSource
from acsd.spending.prices import Usage, compute_list_price_usd
from acsd.store import activity, outlines
from acsd.store.activity import CallRow, Stats
from acsd.store.outlines import Outlines
from acsd.store.sessions import Selection

MAX_EXPLAINED_CALLS = 1_000

_TITLES_AND_ADVICE = {
    Cause.MODEL: (
        "Switched model",
        "Each model has a cache of its own. Switch between tasks, or give the other model a sub-agent.",
    ),
    Cause.IDLE: (
        "Cache expired during a pause",
        "With an Anthropic or OpenAI API key, acsd keeps the cache alive only while that is likely to pay; behind a"
        " gateway, that needs upstream.behaves_like. After a long break, a new session is cheaper.",
    ),
    Cause.TOOLS: (
        "Tool list changed",
        "Any change to the tools invalidates the cache. Connect MCP servers before the session starts, keep variable"
        " values out of their descriptions, and narrow the tools with tool_choice rather than by editing the list.",
    ),
    Cause.SYSTEM: (
        "System prompt changed",
        "Any change to the system text invalidates the cache from that point."
        " Move what changes into the newest message.",
    ),
    Cause.HISTORY: (
        "An earlier message changed",
        "A message changed after it was sent. If that was not your own edit, turn off the client's pruning"
        " or whatever plugin rewrites old messages.",
    ),
    Cause.COMPACTION: (
        "Agent compacted its history",
        "The client summarized its history. acsd keeps the prompt inside the window, so you can raise the client's"
        " threshold for compacting.",
    ),
    Cause.TRIM: (
        "acsd trimmed the prompt",
        "A trim is paid for once and makes every later call smaller; the net saving counts it. For fewer trims,"
        " raise waterline.trim_floor_tokens, or trim_trigger_tokens under the fixed policy.",
    ),
    Cause.REASONING_STRIPPED: (
        "Reasoning was removed",
        "The provider binds reasoning to the exact preceding history, and rejected some. Editing earlier messages,"
        " the system text or the tools, or switching models, invalidates it.",
    ),
    Cause.CLEARED: (
        "Provider cleared old history",
        "The provider removed old tool results or reasoning itself, as context editing asks it to. Like a trim, that"
        " is paid for once and makes later calls smaller.",
    ),
    Cause.FLAT: (
        "History is never cached",
        "The growing history is not being written to the cache. Where a provider caches only at markers, put one"
        " (cache_control) on the last message, and check that no gateway strips it. On a server of your own,"
        " turn on prefix caching.",
    ),
    Cause.PROVIDER: (
        "Provider dropped its cache",
        "The provider evicted the prompt or served it from another machine, or a setting that acsd does not store"
        " changed, such as the reasoning effort or tool_choice. Behind a gateway, pin one provider; with OpenAI,"
        " keep prompt_cache_key the same.",
    ),
}


def explain_selection(source: ReportSource, selection: Selection | None, max_calls: int = MAX_EXPLAINED_CALLS) -> Stats:
    """Return the report for the last `max_calls` calls of `selection`, which is None if there is no session yet."""
    albums = source.query_albums(activity.list_selected_albums, selection) if selection else []
    calls = source.query_ledger(activity.list_album_calls, [album.id for album in albums], max_calls)
    calls_by_album: dict[str, list[CallRow]] = defaultdict(list)
    for call in calls:
        calls_by_album[call.album or ""].append(call)
    cache_misses = [
        miss
        for album_id, album_calls in calls_by_album.items()
        for miss in find_album_misses(source, album_calls, source.query_albums(outlines.load_outlines, album_id))
    ]
    return {
        "session": selection.name if selection else None,
        "hasEarlierCalls": len(calls) == max_calls,
        **build_report(calls, cache_misses, source.config),
        **lever_report.build_lever_report(source, calls_by_album),
    }


def find_album_misses(source: ReportSource, calls: Sequence[CallRow], album_outlines: Outlines) -> list[Miss]:
    """Return the cache misses among one album's `calls`, loading message text from `source` on demand."""
    return misses.find_misses(
        calls, album_outlines, lambda message_ids: source.query_albums(outlines.load_entries, message_ids)
    )


def build_report(calls: Sequence[CallRow], cache_misses: Sequence[Miss], config: Config) -> Stats:
    """Return totals for `calls`, the misses in time order, and their causes in descending order of cost."""
    miss_rows = [_serialize_miss(miss, config) for miss in sorted(cache_misses, key=lambda miss: miss.call.started_at)]
    causes = [
        _summarize_cause(cause, cause_rows)
        for cause in Cause
        if (cause_rows := [miss for miss in miss_rows if miss["cause"] == cause])
    ]
    agent_calls = [call for call in calls if not call.purpose]
    reported_calls = [call for call in agent_calls if call.cache_read_tokens is not None and not call.estimated]
    return {
        "calls": len(agent_calls),
        "refreshCalls": len(calls) - len(agent_calls),
        "unreportedCalls": sum(call.input_tokens > 0 for call in agent_calls)
        - sum(c.input_tokens > 0 for c in reported_calls),
        "inputTokens": sum(call.input_tokens for call in reported_calls),
        "cacheReadTokens": sum(call.cache_read_tokens or 0 for call in reported_calls),
        "costUsd": _sum_known_amounts([call.cost_usd for call in calls]),
        "savedUsd": _sum_known_amounts([call.saved_usd for call in calls if not call.observed]),
        "missCostUsd": _sum_known_amounts([miss["costUsd"] for miss in miss_rows]),
        "causes": sorted(causes, key=lambda cause: (cause["costUsd"] or 0, cause["lostTokens"]), reverse=True),
        "misses": miss_rows,
    }


def _serialize_miss(miss: Miss, config: Config) -> Stats:
    call, diagnosis = miss.call, miss.diagnosis
    return {
        "call": call.id,
        "at": call.started_at,
        "album": call.album,
        "lane": call.lane,
        "model": call.model,
        "inputTokens": call.input_tokens,
        "cacheReadTokens": call.cache_read_tokens,
        "lostTokens": miss.lost_tokens,
        "costUsd": _compute_miss_cost_usd(miss, config),
        "cause": diagnosis.cause.value,
        "title": _TITLES_AND_ADVICE[diagnosis.cause][0],
        "detail": diagnosis.detail,
        "change": asdict(diagnosis.span) if diagnosis.span else None,
    }


def _summarize_cause(cause: Cause, cause_rows: list[Stats]) -> Stats:
    title, advice = _TITLES_AND_ADVICE[cause]
    return {
        "cause": cause.value,
        "title": title,
        "calls": len(cause_rows),
        "lostTokens": sum(miss["lostTokens"] for miss in cause_rows),
        "costUsd": _sum_known_amounts([miss["costUsd"] for miss in cause_rows]),
        "advice": advice,
    }


def _compute_miss_cost_usd(miss: Miss, config: Config) -> float | None:
    """Return the extra cost of not reading `miss.lost_tokens` from the cache, or None if the price is unknown."""
    call = miss.call
    price_tiers = resolve_model_info(call.model, call.upstream, config, call.started_at).price_tiers
    if price_tiers is None:
        return None
    billed_usage = Usage(call.input_tokens, 0, call.cache_read_tokens, call.cache_write_tokens)
    write_tokens = billed_usage.cache_write and max(0, billed_usage.cache_write - miss.lost_tokens)
    hit_usage = replace(
        billed_usage, cache_read=(billed_usage.cache_read or 0) + miss.lost_tokens, cache_write=write_tokens
    )
    return compute_list_price_usd(billed_usage, price_tiers) - compute_list_price_usd(hit_usage, price_tiers)


def _sum_known_amounts(amounts: Sequence[float | None]) -> float | None:
    """Return the sum of the amounts that are not None. Return None if `amounts` is non-empty and all are None."""
    known_amounts = [amount for amount in amounts if amount is not None]
    return sum(known_amounts) if known_amounts or not amounts else None
