"""The changes that `acsd budget reset` and `acsd budget add` make to accounts."""

from collections.abc import Sequence

from acsd.config.spending import BudgetSettings, Scope
from acsd.errors import UserError
from acsd.spending import budgets
from acsd.spending.budgets import Amount
from acsd.store import accounts, budget_report, quotas
from acsd.store.connection import Connection


def reset_budgets(db: Connection, scopes: Sequence[Scope], sessions: Sequence[str] | None, now: float) -> None:
    """Reset the accounts of `scopes`. The session scope covers the budget sessions `sessions`, or all if it is None."""
    for scope in scopes:
        names = [""] if scope != "session" else accounts.list_session_names(db) if sessions is None else sessions
        for name in names:
            accounts.reset_account(db, scope, budgets.get_account_name(scope, name, now))


def add_to_budgets(
    db: Connection, settings: BudgetSettings, amount: Amount, scopes: Sequence[str], session: str | None, now: float
) -> None:
    """Grant `amount` to the current accounts of `scopes`, of which "session" means the budget session `session`.

    If `scopes` is empty, select the accounts that are stopping calls, or else the only one. Raise UserError if no such
    account has a limit in the unit of `amount`.
    """
    unit = next(unit for unit in budgets.UNITS if amount.get_value(unit))
    if unit == "percent":
        _add_to_quota(db, settings, amount.percent, now)
        return
    pairs = budget_report.load_accounts(db, settings, now, [session] if session else None)
    candidates = {(account.scope, account.name) for account, budget in pairs if getattr(budget, unit) is not None}
    for scope in scopes:
        if not any(candidate_scope == scope for candidate_scope, _ in candidates):
            raise UserError(f"budget.{scope}.{unit} is not set, so there is no limit to add to")
    selected = {key for key in candidates if key[0] in scopes}
    if not scopes:
        decisions = [decision for _, decision, _ in budget_report.iter_alerts(db, settings, now, None) if decision]
        selected = candidates & {(decision.account.scope, decision.account.name) for decision in decisions}
        selected = selected or (candidates if len(candidates) == 1 else set())
    if not selected:
        raise UserError(
            "no budget is stopping calls; select one with --session NAME, --daily or --total"
            if candidates
            else f"no budget has a `{unit}` limit to add to"
        )
    for scope, name in selected:
        accounts.grant_amount(db, scope, name, amount)


def _add_to_quota(db: Connection, settings: BudgetSettings, percent: float, now: float) -> None:
    """Grant `percent` to the windows that have reached their limit, or else to all."""
    if (limit := settings.quota.percent) is None:
        raise UserError("budget.quota.percent is not set, so there is no limit to add to")
    if not (readings := quotas.list_readings(db, now)):
        raise UserError("no plan has reported a quota window yet")
    tripped = [reading for reading in readings if reading.used_percent >= limit + reading.granted_percent]
    quotas.grant_percent(db, tripped or readings, percent)
