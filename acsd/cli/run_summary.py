"""The lines that `acsd run` prints when its agent exits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from acsd.cli.daemon_client import run_operation
from acsd.cli.formatting import format_usd
from acsd.cli.leaving import describe_oversized_sessions
from acsd.cli.output import format_count
from acsd.config.loading import ConfigSources, get_database_path
from acsd.errors import UserError
from acsd.spending.sessions import RUN_PREFIX
from acsd.store import sessions
from acsd.store.connection import open_transaction

# The usual remedy adds to this run's budget, which ends with the run.
_RUN_BUDGET_REMEDY = (
    "To continue, resume the agent under a new `acsd run`, which has a full session budget. For more, raise"
    " [budget.session] in acsd's configuration, or use `acsd budget add` during the run."
)


def summarize_run(run_id: str, started_at: float, was_bypassed: bool) -> Iterator[str]:
    """Yield the run's usage, each budget or loop that blocks it, and the step that it needs to leave acsd."""
    budget_session, config = RUN_PREFIX + run_id, ConfigSources(os.environ).load_config()
    with open_transaction(get_database_path(config)) as db:
        name = sessions.get_budget_session_names(db, [budget_session])[budget_session]
    alerts = [
        alert
        for alert in run_operation("budget").get("alerts", [])
        if alert["session"] in ("", budget_session) and (alert["blocking"] or alert["kind"] == "loop")
    ]
    totals = None
    with suppress(UserError):  # a run with no call is an unknown session
        totals = run_operation("usage", by="model", session=budget_session)["total"]
    if totals and totals["calls"]:
        yield ("" if name == budget_session else f"session {name}: ") + _format_totals(totals)
    elif not (alerts or was_bypassed):
        yield "no model call of this run was forwarded. If it made some, see `acsd logs` and `acsd connect`."
    for alert in alerts:
        is_run_budget = alert["kind"] == "budget" and alert["session"]
        yield f"{alert['message']}. {_RUN_BUDGET_REMEDY if is_run_budget else alert['remedy']}"
    yield from describe_oversized_sessions(started_at, run_id)


def _format_totals(total: dict[str, Any]) -> str:
    calls, tokens = total["calls"], total["inputTokens"]
    cached = f" ({100 * total['cacheReadTokens'] / tokens:.0f}% cached)" if tokens else ""
    line = f"{format_count(calls, 'call')}, {tokens:,} tokens in{cached}, {total['outputTokens']:,} out"
    if total["costUsd"] is None:
        return f"{line}; no price is known for the model."
    unpriced = f" (and {total['unpricedCalls']:,} with no known price)" if total["unpricedCalls"] else ""
    amount = total["wouldSaveUsd"] or total["savedUsd"] or 0
    verb = "would have " * bool(total["wouldSaveUsd"]) + ("lost" if amount < 0 else "saved")
    return (
        f"{line}; cost {format_usd(total['costUsd'])}{unpriced},"
        f" {verb} {format_usd(abs(amount))} against a direct connection."
    )
