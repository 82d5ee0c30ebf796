"""Budget accounts and reservations. A check and its reservation share one transaction, so calls cannot race."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from acsd.config.spending import BudgetSettings, Scope
from acsd.spending import budgets
from acsd.spending.budgets import Account, Amount, AnyBudget, BudgetDecision, BudgetStatus, CostBound
from acsd.spending.quotas import QuotaReading
from acsd.spending.sessions import SessionActivity
from acsd.store import alerts, ledger, quotas
from acsd.store.connection import Connection
from acsd.store.ledger import LAST_CALL_ID, CallRecord

# The number of ledger rows from which budget sessions are restored at start-up.
RESTORED_CALL_LIMIT = 20_000


@dataclass(frozen=True)
class ReservationRequest:
    """A request to reserve a call's cost. `fallback_record` is charged if the daemon dies before settlement."""

    id: str  # empty if only the quota is checked
    cost_bound: CostBound
    is_downgraded: bool
    fallback_record: CallRecord
    caller: alerts.Caller | None = None  # whose alerts end if the call is admitted


@dataclass(frozen=True)
class Settlement:
    """A finished call to record, the reservation to release, and the quota that its reply reported."""

    call: CallRecord | None  # None if nothing was sent
    reservation_id: str = ""
    quota_readings: Sequence[QuotaReading] = ()


def reserve_budgets(
    db: Connection, settings: BudgetSettings, request: ReservationRequest, now: float
) -> list[BudgetDecision]:
    """Evaluate the budgets in `settings`, and reserve the cost unless a decision blocks the call."""
    call, reserved = request.fallback_record, request.cost_bound.reserved
    accounts: list[tuple[Account, AnyBudget]] = [
        (load_account(db, scope, budgets.get_account_name(scope, call.budget_session, call.started_at)), budget)
        for scope, budget in settings.get_active_budgets().items()
    ]
    db.executemany(
        f"""INSERT INTO accounts (scope, name, last_call, usd, tokens, checked_at)
            VALUES (?1, ?2, {LAST_CALL_ID}, ?3, ?4, ?5) ON CONFLICT (scope, name) DO UPDATE
            SET (last_call, usd, tokens, checked_at) = (excluded.last_call, excluded.usd, excluded.tokens, ?5)""",
        [(account.scope, account.name, account.spent.usd, account.spent.tokens, now) for account, _ in accounts],
    )
    if settings.quota.percent is not None:
        accounts += [
            (reading.to_account(), settings.quota)
            for reading in quotas.list_readings(db, now, call.credential)
            if reading.is_enforced(now) and (reading.model or "") in call.model
        ]
    decisions = budgets.evaluate_budgets(accounts, request.cost_bound, request.is_downgraded)
    if request.id and not any(budgets.is_blocking(decision, request.is_downgraded) for decision in decisions):
        row = request.id, call.budget_session, reserved.usd, reserved.tokens, json.dumps(call._asdict())
        db.execute("INSERT INTO reservations VALUES (?, ?, ?, ?, ?)", row)
        if request.caller:
            alerts.delete_alerts(db, request.caller, "budget", "price")
    return decisions


def is_downgrade_tripped(db: Connection, settings: BudgetSettings, session: str, now: float) -> bool:
    """Return whether the settled spending of `session` has reached a budget whose action is `downgrade`."""
    accounts = (
        (load_account(db, scope, budgets.get_account_name(scope, session, now)), budget)
        for scope, budget in settings.get_active_budgets().items()
        if budget.action == "downgrade"
    )
    return any(budgets.evaluate_budget(*pair, budgets.ZERO_COST).status is BudgetStatus.TRIPPED for pair in accounts)


def settle_calls(db: Connection, settlements: list[Settlement]) -> None:
    """Record each settlement's call in the ledger, delete its reservation and store its quota readings."""
    for settlement in settlements:
        if settlement.call:
            ledger.record_call(db, settlement.call)
        if settlement.reservation_id:
            db.execute("DELETE FROM reservations WHERE id = ?", (settlement.reservation_id,))
        if settlement.quota_readings:
            quotas.save_readings(db, settlement.quota_readings)


def list_abandoned_reservations(db: Connection) -> list[Settlement]:
    """Return a settlement for every reservation. Call only at startup, when all belong to a dead daemon."""
    rows = db.execute("SELECT id, call FROM reservations")
    return [Settlement(CallRecord(**json.loads(row["call"])), row["id"]) for row in rows]


def list_recent_sessions(db: Connection, now: float) -> list[SessionActivity]:
    """Return the latest activity, up to `now`, of each session and sub-agent in the newest calls, oldest first.

    A session whose calls are all rejected adds nothing to the ledger, so budget checks also count as activity.
    """
    rows = db.execute(
        f"""WITH latest (id, at) AS (
                SELECT id, started_at + seconds FROM calls WHERE id > {LAST_CALL_ID} - :limit
                UNION ALL
                SELECT (SELECT max(id) FROM calls WHERE budget_session = name), checked_at
                FROM accounts WHERE scope = 'session' AND checked_at > :now - 86400
            )
            SELECT credential, session_key, budget_session, min(max(at), :now) AS last, task_id
            FROM latest JOIN calls USING (id) WHERE run_id = '' GROUP BY 1, 2, 3, 5 ORDER BY last""",
        {"limit": RESTORED_CALL_LIMIT, "now": now},
    )
    return [SessionActivity(*row) for row in rows]


def load_account(db: Connection, scope: Scope, name: str) -> Account:
    """Return the stored account plus the calls that were settled since it was stored. Nothing is written."""
    row = db.execute(
        "SELECT last_call, usd, tokens, granted_usd, granted_tokens FROM accounts WHERE scope = ? AND name = ?",
        (scope, name),
    ).fetchone()
    last_call, stored_usd, stored_tokens, granted_usd, granted_tokens = row or (0, 0, 0, 0, 0)
    parameters: dict[str, object] = {"name": name, "last_call": last_call}
    session_filter = "budget_session = :name" if scope == "session" else "true"
    call_filter = f"id > :last_call AND {session_filter}"
    if scope == "daily":
        midnight = datetime.fromisoformat(name)
        parameters |= {"start": midnight.timestamp(), "end": (midnight + timedelta(days=1)).timestamp()}
        # The unary plus disables the index on started_at, which would scan the whole day instead of the new rows.
        column = "+started_at" if last_call else "started_at"
        call_filter = f"id > :last_call AND {column} >= :start AND {column} < :end"
    usd, tokens = db.execute(
        f"SELECT total(cost_usd), total(input_tokens + output_tokens) FROM calls WHERE {call_filter}", parameters
    ).fetchone()
    reserved_usd, reserved_tokens = db.execute(
        f"SELECT total(usd), total(tokens) FROM reservations WHERE {session_filter}", parameters
    ).fetchone()
    spent = Amount(stored_usd + usd, int(stored_tokens + tokens))
    return Account(scope, name, spent, Amount(reserved_usd, int(reserved_tokens)), Amount(granted_usd, granted_tokens))


def list_session_names(db: Connection) -> list[str]:
    query = "SELECT budget_session FROM calls UNION SELECT name FROM accounts WHERE scope = 'session'"
    return [row[0] for row in db.execute(query)]


def reset_account(db: Connection, scope: Scope, name: str) -> None:
    """Set the account's spending and grants to zero. The ledger is not modified."""
    db.execute(f"INSERT OR REPLACE INTO accounts (scope, name, last_call) VALUES (?, ?, {LAST_CALL_ID})", (scope, name))


def grant_amount(db: Connection, scope: str, name: str, amount: Amount) -> None:
    """Add `amount` to the account's limits."""
    db.execute(
        """INSERT INTO accounts (scope, name, granted_usd, granted_tokens) VALUES (?1, ?2, ?3, ?4)
           ON CONFLICT (scope, name) DO UPDATE
           SET granted_usd = granted_usd + ?3, granted_tokens = granted_tokens + ?4""",
        (scope, name, amount.usd, amount.tokens),
    )
