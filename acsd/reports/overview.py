"""The overview of `acsd watch` and the dashboard: spending over time, sessions and the latest calls."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta

from acsd.reports import session_list
from acsd.reports.records import ReportSource
from acsd.reports.session_list import SessionQuery
from acsd.store import activity, sessions, usage
from acsd.store.activity import CallRow, Stats
from acsd.store.rollups import SLOT_SECONDS, CallFilter

PAGE_SESSION_COUNT = 25
MAX_LATEST_CALLS = 20
MAX_BUCKET_COUNT = 30
HOUR_BUCKET_SECONDS = 120
DAY_SECONDS = 86_400

# The number of calendar days in a period, today included, as in `acsd usage --days`.
_PERIOD_DAYS = {"1d": 1, "24h": 1, "7d": 7, "30d": 30}
PERIODS = ("1h", *_PERIOD_DAYS, "all")


def build_overview(source: ReportSource, period: str, now: float, query: SessionQuery) -> Stats:
    """Return totals, time buckets, models and the sessions that `query` selects for `period`, and the latest calls."""
    starts, bucket_seconds = _compute_buckets(source, period, now)
    call_filter = CallFilter(since=0 if period == "all" else starts[0])
    rows = source.query_ledger(activity.aggregate_by_time, call_filter, min(bucket_seconds, SLOT_SECONDS))
    rows_by_bucket, rows_by_model = defaultdict(list), defaultdict(list)
    for row in rows:
        rows_by_bucket[bisect_right(starts, row["at"]) - 1].append(row)
        rows_by_model[row["model"]].append(row)
    models = [{"model": model, **usage.add_sums(model_rows)} for model, model_rows in rows_by_model.items()]
    failures = source.query_ledger(activity.list_latest_failures, call_filter.since, MAX_LATEST_CALLS)
    page_query = query._replace(since=call_filter.since, limit=PAGE_SESSION_COUNT, with_agents=True)
    return {
        "since": starts[0],
        "bucketSeconds": bucket_seconds,
        "totals": usage.add_sums(models),
        "buckets": [{"at": start, **usage.add_sums(rows_by_bucket[index])} for index, start in enumerate(starts)],
        "models": sorted(models, key=lambda model: (model["costUsd"], model["calls"]), reverse=True),
        **session_list.list_sessions(source, page_query),
        "latestCalls": serialize_calls(source, source.query_ledger(activity.list_latest_calls, MAX_LATEST_CALLS)),
        "latestFailures": serialize_calls(source, failures),
    }


def serialize_calls(source: ReportSource, calls: Sequence[CallRow]) -> list[Stats]:
    names = source.query_ledger(sessions.get_session_names, {call.member for call in calls})
    return [
        {
            "id": call.id,
            "at": call.started_at,
            "seconds": call.seconds,
            "status": call.status,
            "model": call.model,
            "lane": call.lane,
            "session": names[call.member],
            "album": call.album,
            "purpose": call.purpose,
            "replyCache": call.reply_cache,
            "observed": bool(call.observed),
            "estimated": bool(call.estimated),
            "inputTokens": call.input_tokens,
            "cacheReadTokens": call.cache_read_tokens,
            "outputTokens": call.output_tokens,
            "costUsd": call.cost_usd,
            "savedUsd": call.saved_usd,
        }
        for call in calls
    ]


def get_midnight(day: date) -> float:
    """Return the start of `day` in the local time zone, in seconds since the epoch."""
    return datetime.combine(day, time.min).timestamp()


def _compute_buckets(source: ReportSource, period: str, now: float) -> tuple[list[float], int]:
    """Return the start of each bucket of `period`, and the nominal length of a bucket in seconds."""
    if period == "1h":
        last_start = now - now % HOUR_BUCKET_SECONDS
        return [last_start - age * HOUR_BUCKET_SECONDS for age in range(MAX_BUCKET_COUNT)][::-1], HOUR_BUCKET_SECONDS
    today = date.fromtimestamp(now)
    if (day_count := _PERIOD_DAYS.get(period)) is None:
        day_count = max(
            1, 1 + (today - date.fromtimestamp(source.query_ledger(activity.get_first_call_time) or now)).days
        )
    if day_count == 1:
        # A day has 23 or 25 hours when daylight saving time changes.
        return [*range(int(get_midnight(today)), int(get_midnight(today + timedelta(1))), 3600)], 3600
    first_day, bucket_days = today - timedelta(day_count - 1), math.ceil(day_count / MAX_BUCKET_COUNT)
    starts = [get_midnight(first_day + timedelta(offset)) for offset in range(0, day_count, bucket_days)]
    return starts, bucket_days * DAY_SECONDS
