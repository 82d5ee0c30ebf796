"""Reads the quota windows that subscription plans report in response headers."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from acsd.spending.quotas import QuotaReading
from acsd.wire.usage import parse_number

MAX_WINDOW_SECONDS = 400 * 86_400
MAX_WINDOW_COUNT = 16


class QuotaHeaders(NamedTuple):
    """One plan's headers. Each name is that of the usage header, with another suffix in place of `usage_suffix`."""

    plan: str
    prefix_pattern: str  # matches the part before a suffix; its groups are `window` and, optionally, `pool`
    usage_suffix: str
    percent_per_unit: float
    reset_time_suffix: str
    reset_delay_suffix: str = ""
    minutes_suffix: str = ""


QUOTA_HEADERS = (
    QuotaHeaders("claude", r"anthropic-ratelimit-unified-(?P<window>[\w-]{1,40})", "-utilization", 100, "-reset"),
    QuotaHeaders(
        "chatgpt",
        r"x-(?:codex-)?(?:(?P<pool>[\w.-]{1,40})-)?(?P<window>primary|secondary)",
        "-used-percent",
        1,
        "-reset-at",
        "-reset-after-seconds",
        "-window-minutes",
    ),
)
_USAGE_SUFFIXES = tuple(row.usage_suffix for row in QUOTA_HEADERS)
# The models that a window limits, by the window's name. The first match applies.
_WINDOW_MODELS = (
    (r"\d+[mhd]|primary|secondary", ""),  # all
    (r".*(overage|grace).*", None),  # none: this allowance is beyond the plan's
    (r".*_(opus|sonnet|haiku|fable)", r"\1"),
)


def read_quota_headers(headers: Mapping[str, str], credential: str, model: str, now: float) -> list[QuotaReading]:
    """Return a reading for each valid window in `headers`, the case-insensitive response headers of a `model` call."""
    usage_names = [name for name in map(str.lower, headers) if name.endswith(_USAGE_SUFFIXES)][:MAX_WINDOW_COUNT]
    return [
        QuotaReading(credential, window, row.plan, percent, resets_at, now, _get_limited_model(window, model))
        for row in QUOTA_HEADERS
        for window, percent, resets_at in _iter_windows(row, usage_names, headers, now)
    ]


def _iter_windows(
    row: QuotaHeaders, usage_names: list[str], headers: Mapping[str, str], now: float
) -> Iterator[tuple[str, float, float | None]]:
    """Yield the name, used percentage and reset time of each window of `row`."""
    for name in usage_names:
        if not (match := re.fullmatch(row.prefix_pattern + row.usage_suffix, name, re.ASCII)):
            continue
        used, reset_time, reset_delay, minutes = (
            parse_number(headers.get(name.removesuffix(row.usage_suffix) + suffix)) if suffix else None
            for suffix in (row.usage_suffix, row.reset_time_suffix, row.reset_delay_suffix, row.minutes_suffix)
        )
        if used is None or minutes == 0:
            continue
        resets_at = reset_time or (None if reset_delay is None else now + reset_delay)
        window = "_".join(filter(None, [_format_minutes(minutes) or match["window"], match.groupdict().get("pool")]))
        is_plausible = resets_at is not None and resets_at < now + MAX_WINDOW_SECONDS
        yield window, round(used * row.percent_per_unit, 6), resets_at if is_plausible else None


def _format_minutes(minutes: float | None) -> str:
    """Return a window's name from its length, because some plans report the weekly window as `primary`."""
    if minutes is None:
        return ""
    unit, size = next((pair for pair in (("d", 1440), ("h", 60)) if minutes % pair[1] == 0), ("m", 1))
    return f"{minutes / size:.0f}{unit}"


def _get_limited_model(window: str, called_model: str) -> str | None:
    """Return `QuotaReading.model`. An unknown window limits only the model whose reply reported it."""
    for pattern, template in _WINDOW_MODELS:
        if match := re.fullmatch(pattern, window):
            return template and match.expand(template)
    return called_model
