"""One-line descriptions of budgets, quota windows and alerts, for `acsd status` and `acsd watch`."""

from datetime import datetime
from typing import Any

from acsd.cli.formatting import format_usd


def describe_budget(budget: dict[str, Any]) -> str:
    amounts = [
        f"{format_amount(budget[f'spent{unit}'])} of {format_amount(budget[f'limit{unit}'])}{suffix},"
        f" {format_amount(budget[f'left{unit}'])} left"
        for unit, format_amount, suffix in (("Usd", format_usd, ""), ("Tokens", "{:,}".format, " tokens"))
        if budget[f"limit{unit}"] is not None
    ]
    name = budget["session"] if budget["scope"] == "session" else budget["scope"]
    return f"{name}: {'; '.join(amounts)}" + f", reached ({budget['action']})" * bool(budget["tripped"])


def describe_quota(quota: dict[str, Any]) -> str:
    reset_text = f", resets {datetime.fromtimestamp(quota['resetsAt']):%a %H:%M}" if quota["resetsAt"] else ""
    limit_text = "" if quota["limitPercent"] is None else f" (limit {quota['limitPercent']:g}%)"
    return f"{quota['plan']} {quota['window']}: {quota['usedPercent']:.0f}% used{limit_text}{reset_text}"


def describe_alert(alert: dict[str, Any]) -> str:
    return f"{alert['message']}. {alert['remedy']}"


def select_budgets(budgets: list[dict[str, Any]], max_session_count: int) -> list[dict[str, Any]]:
    """Return the daily and total budgets, then the `max_session_count` fullest session budgets."""
    session_budgets = [budget for budget in budgets if budget["scope"] == "session"]
    session_budgets.sort(key=lambda budget: -budget["usedFraction"])
    return [*(budget for budget in budgets if budget["scope"] != "session"), *session_budgets[:max_session_count]]
