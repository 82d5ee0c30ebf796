"""Text formatting for commands. It has no slow imports, because `acsd statusline` uses it."""

from collections.abc import Mapping
from typing import Any

from acsd.escaping import escape_unprintable as escape_unprintable

LEVER_LABELS = {
    "prefix": "stable prefix",
    "markers": "cache markers",
    "lifetime": "cache lifetime",
    "refreshes": "cache refreshes",
    "trims": "trims",
    "carry": "carrying past compactions",
    "replyCache": "reply cache",
}


def format_usd(amount: float) -> str:
    """Format `amount` in dollars, with four decimals if it is nonzero and under $0.10, and two otherwise."""
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{2 if abs(amount) >= 0.1 or amount == 0 else 4}f}"


def format_total_cost(sums: Mapping[str, Any], unknown: str = "unknown") -> str:
    """Format the cost in `sums`. It ends in "+" if some calls are unpriced, and is `unknown` if no cost is known."""
    if sums["unpricedCalls"] and not sums["costUsd"]:
        return unknown
    return format_usd(sums["costUsd"]) + "+" * bool(sums["unpricedCalls"])
