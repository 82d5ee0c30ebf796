"""The one query for budgets, quota windows and alerts. It writes nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

from acsd.config.spending import Budget, BudgetSettings, QuotaBudget
from acsd.spending import budgets
from acsd.spending.alerts import Alert, make_budget_alert
from acsd.spending.budgets import Account, Amount, AnyBudget, BudgetDecision, BudgetStatus, CostBound
from acsd.spending.quotas import QuotaReading
from acsd.store import accounts, alerts, quotas
from acsd.store.connection import Connection
from acsd.store.ledger import LAST_CALL_ID
from acsd.store.sessions import get_budget_session_names

MAX_LISTED_SESSIONS = 20
SESSION_SCAN_CALL_LIMIT = 5000
CREDENTIAL_PREFIX_CHARS = 8


def build_report(
    db: Connection, settings: BudgetSettings, now: float, sessions: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return the limits, the state of each account and quota window, and the alerts, blocking ones first.

    `sessions` selects budget sessions. By default the report has those that are in flight, recent or tripped.
    """
    pairs = load_accounts(db, settings, now, sessions)
    readings = quotas.list_readings(db, now)
    session_alerts = [(name, alert) for name, _, alert in iter_alerts(db, settings, now, sessions)]
    names = get_budget_session_names(
        db, {*(account.name for account, _ in pairs if account.scope == "session"), *dict(session_alerts)} - {""}
    )
    limits = {scope: budget.model_dump() for scope, budget in settings.get_active_budgets().items()}
    return {
        "limits": limits if settings.quota.percent is None else limits | {"quota": settings.quota.model_dump()},
        "budgets": [
            _describe_account(account, budget)
            | {"session": names.get(account.name, "") if account.scope == "session" else ""}
            for account, budget in pairs
        ],
        "quotas": [_describe_quota(reading, settings.quota, now) for reading in readings],
        "alerts": [
            {
                "kind": alert.kind,
                "session": name,
                "sessionName": names.get(name, ""),
                "blocking": alert.is_blocking,
                "message": alert.message,
                "remedy": alert.remedy,
            }
            for name, alert in sorted(dict.fromkeys(session_alerts), key=lambda pair: not pair[1].is_blocking)
        ],
    }


def load_accounts(
    db: Connection, settings: BudgetSettings, now: float, sessions: Sequence[str] | None
) -> list[tuple[Account, Budget]]:
    """Return the current accounts of the active budgets. `sessions` is as in `build_report`."""
    pairs = []
    for scope, budget in settings.get_active_budgets().items():
        names = [""] if scope != "session" else _list_sessions(db, budget) if sessions is None else sessions
        pairs += [(accounts.load_account(db, scope, budgets.get_account_name(scope, n, now)), budget) for n in names]
    return pairs


def iter_alerts(
    db: Connection, settings: BudgetSettings, now: float, sessions: Sequence[str] | None
) -> Iterator[tuple[str, BudgetDecision | None, Alert]]:
    """Yield each alert with its budget session, which is empty if it concerns all, and the decision that caused it."""
    for account, budget in [*load_accounts(db, settings, now, sessions), *_load_quota_accounts(db, settings, now)]:
        decision = budgets.evaluate_budget(account, budget, budgets.ZERO_COST)
        name = account.name if account.scope == "session" else ""
        if decision.is_over_budget and (not name or sessions is not None or _is_recent(db, name, now)):
            yield name, decision, make_budget_alert(decision, Amount())._replace(is_blocking=budget.action == "block")
    has_usd_limit = any(budget.usd is not None for budget in settings.get_active_budgets().values())
    for name, alert in alerts.list_alerts(db, now):
        if sessions is not None and name not in sessions:
            continue
        if alert.kind == "budget":
            for account, budget in load_accounts(db, settings, now, [name]):
                decision = budgets.evaluate_budget(account, budget, CostBound(alert.required, alert.required))
                if decision.status is BudgetStatus.TOO_LARGE:
                    yield name, decision, make_budget_alert(decision, alert.required)
        elif alert.kind != "price" or has_usd_limit:
            yield name, None, alert


def _load_quota_accounts(db: Connection, settings: BudgetSettings, now: float) -> list[tuple[Account, AnyBudget]]:
    readings = quotas.list_readings(db, now) if settings.quota.percent is not None else []
    return [(reading.to_account(), settings.quota) for reading in readings if reading.is_enforced(now)]


def _list_sessions(db: Connection, budget: Budget) -> list[str]:
    latest = db.execute(
        f"SELECT budget_session FROM calls WHERE id > {LAST_CALL_ID} - ? GROUP BY +budget_session"
        " ORDER BY max(id) DESC LIMIT ?",
        (SESSION_SCAN_CALL_LIMIT, MAX_LISTED_SESSIONS),
    ).fetchall()
    tripped = db.execute(
        """SELECT name FROM accounts
           WHERE scope = 'session' AND (usd >= ? + granted_usd OR tokens >= ? + granted_tokens)
           ORDER BY checked_at DESC LIMIT ?""",
        (budget.usd, budget.tokens, MAX_LISTED_SESSIONS),
    ).fetchall()
    rejected = db.execute("SELECT budget_session FROM alerts WHERE kind = 'budget' LIMIT ?", (MAX_LISTED_SESSIONS,))
    in_flight = db.execute("SELECT budget_session FROM reservations LIMIT ?", (MAX_LISTED_SESSIONS,))
    return list(dict.fromkeys(row[0] for row in [*in_flight, *latest, *tripped, *rejected] if row[0]))


def _is_recent(db: Connection, session: str, now: float) -> bool:
    """Return whether `session` has been checked recently enough for its tripped breaker to be an alert."""
    query = "SELECT 1 FROM accounts WHERE scope = 'session' AND name = ? AND checked_at > ?"
    return db.execute(query, (session, now - alerts.BLOCKING_TTL_SECONDS)).fetchone() is not None


def _describe_account(account: Account, budget: Budget) -> dict[str, Any]:
    limits, spent = budgets.get_limits(account, budget), account.spent
    left = {unit: max(0, limit - spent.get_value(unit)) for unit, limit in limits.items()}
    return {
        "scope": account.scope,
        "name": account.name,
        "action": budget.action,
        "limitUsd": limits.get("usd"),
        "limitTokens": limits.get("tokens"),
        "grantedUsd": account.granted.usd,
        "grantedTokens": account.granted.tokens,
        "spentUsd": spent.usd,
        "spentTokens": spent.tokens,
        "reservedUsd": account.reserved.usd,
        "reservedTokens": account.reserved.tokens,
        "leftUsd": left.get("usd"),
        "leftTokens": left.get("tokens"),
        "usedFraction": max(spent.get_value(unit) / limit if limit else 1 for unit, limit in limits.items()),
        "tripped": not all(left.values()),
    }


def _describe_quota(reading: QuotaReading, budget: QuotaBudget, now: float) -> dict[str, Any]:
    limit = None if reading.model is None else budgets.get_limits(reading.to_account(), budget).get("percent")
    return {
        "credential": reading.credential[:CREDENTIAL_PREFIX_CHARS],
        "plan": reading.plan,
        "window": reading.window,
        "usedPercent": reading.used_percent,
        "resetsAt": reading.resets_at,
        "observedAt": reading.observed_at,
        "limitPercent": limit,
        "leftPercent": max(0, min(100, 100 if limit is None else limit) - reading.used_percent),
        "tripped": limit is not None and reading.used_percent >= limit and reading.is_enforced(now),
    }
