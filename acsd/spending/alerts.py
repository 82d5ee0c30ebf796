"""Describes why a budget, a quota or the loop breaker stops a call, and how to continue.

Clients retry or compact on phrases such as "rate limit", "too many" and "context", so these texts avoid them.
"""

import json
import math
import shlex
from datetime import datetime
from typing import NamedTuple

from acsd.spending.budgets import Amount, BudgetDecision, BudgetStatus

# The suggested grant, as a fraction of the limit.
GRANT_FRACTION = 0.25
MIN_GRANT = Amount(usd=0.01, tokens=1, percent=1)


class Alert(NamedTuple):
    """A condition that needs the user's attention."""

    kind: str  # budget, quota, price or loop
    message: str
    remedy: str  # a whole sentence
    is_blocking: bool = True
    required: Amount = Amount()  # the cost bound of the rejected call


def make_budget_alert(decision: BudgetDecision, required: Amount, model: str = "") -> Alert:
    """Return the alert for `decision`, which is over budget for a call to `model` that needs `required`."""
    account, unit, message = decision.account, decision.unit, describe_spending(decision)
    option = f"--session={shlex.quote(account.name)}" if account.scope == "session" else f"--{account.scope}"
    remedies = [
        f"run `acsd budget add {_format_grant(decision, required.get_value(unit))} {option}`",
        f"raise budget.{account.scope}.{unit} in acsd's configuration",
    ]
    if decision.budget.action == "downgrade" and model:
        remedies.append(f"name a model for {json.dumps(model)} under [cheaper.models]")
    if decision.status is BudgetStatus.TOO_LARGE:
        message += f", and the call could cost {format_amount(required.get_value(unit), unit)}"
        remedies.append("send a shorter prompt or a lower output limit")
    if account.resets_at:
        remedies.append(f"wait until {datetime.fromtimestamp(account.resets_at):%Y-%m-%d %H:%M}")
    elif account.scope != "quota" and required.get_value(unit) <= decision.limit:
        remedies.append(f"run `acsd budget reset {option}`")
        remedies += ["wait until midnight"] if account.scope == "daily" else []
    kind = "quota" if account.scope == "quota" else "budget"
    return Alert(kind, message, f"To continue, {', or '.join(remedies)}.", required=required)


def make_unknown_price_alert(model: str) -> Alert:
    return Alert(
        "price",
        f"a budget is set in USD, and {model!r} has no known price",
        f"Add [prices.{json.dumps(model)}] to acsd's configuration, with `input = ...` and `output = ...` in USD per"
        " million tokens (0 for a model that is free).",
    )


def make_loop_alert(tool_name: str, repeat_count: int, is_blocking: bool) -> Alert:
    remedy = (
        "To continue, send it a new message, or raise loop_breaker.stop_after in acsd's configuration."
        if is_blocking
        else "To end the loop, send it a new message, or set loop_breaker.stop_after in acsd's configuration."
    )
    message = f"the agent has called {tool_name} {repeat_count} times in a row with the same result"
    return Alert("loop", message, remedy, is_blocking)


def describe_spending(decision: BudgetDecision) -> str:
    spent, limit = format_amount(decision.spent, decision.unit), format_amount(decision.limit, decision.unit)
    if decision.account.scope == "quota":
        return f"{spent} of the plan's {decision.account.name} quota is used, and the quota budget is {limit}"
    return f"{spent} of the {decision.account.scope} budget of {limit} is spent"


def format_amount(amount: float, unit: str) -> str:
    if unit != "usd":
        return f"{amount:,.0f} tokens" if unit == "tokens" else f"{amount:g}%"
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 2) == amount else f"${amount:.4f}"


def _format_grant(decision: BudgetDecision, required: float) -> str:
    """Return the arguments of `acsd budget add` for an amount after which a call of `required` fits."""
    step = MIN_GRANT.get_value(decision.unit)
    headroom = 100 - decision.limit if decision.unit == "percent" else GRANT_FRACTION * decision.limit
    amount = step * math.ceil((max(0, decision.spent + required - decision.limit) + max(step, headroom)) / step)
    return f"{amount:.2f}" if decision.unit == "usd" else f"{amount:.0f}" + " --tokens" * (decision.unit == "tokens")
