"""The errors returned when a budget, a rate limit or the loop breaker stops a call."""

import math

from acsd.errors import NO_RETRY_HEADERS, ProxyError
from acsd.spending.alerts import Alert
from acsd.spending.rates import Delay

_ERROR_CODES = {
    "budget": "budget_exceeded",
    "quota": "budget_exceeded",
    "price": "price_unknown",
    "loop": "loop_detected",
}


def make_alert_error(alert: Alert) -> ProxyError:
    return _make_final_error(_ERROR_CODES[alert.kind], f"{alert.message}. {alert.remedy}")


def make_unchecked_budget_error() -> ProxyError:
    """Return the error for a budget that cannot be checked because the database is not writable."""
    return _make_final_error(
        "budget_unchecked",
        "a budget is set, and its database cannot be written, so the budget cannot be checked. The disk may be full, or"
        " another program may hold the database. `acsd logs` shows the cause.",
    )


def make_rate_limit_error(delay: Delay, window_seconds: float) -> ProxyError:
    seconds = math.ceil(delay.seconds)
    message = (
        f"acsd's own rate limit of {delay.limit:,} {delay.unit} in {window_seconds:g} seconds"
        f" (rate_limit.{delay.scope}.{delay.unit}) is reached. Try again in {seconds} seconds."
    )
    return ProxyError(429, "rate_limit_exceeded", message, {"retry-after": str(seconds)})


def _make_final_error(code: str, reason: str) -> ProxyError:
    """Return an HTTP 402 error that clients must not retry."""
    return ProxyError(402, code, f"acsd stopped this call: {reason}", NO_RETRY_HEADERS)
