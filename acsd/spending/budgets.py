"""Budget decisions. The invariant is that settled plus reserved spending stays within the limit."""

from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from typing import NamedTuple

from acsd.config.spending import Budget, QuotaBudget, Scope
from acsd.spending.prices import Usage

UNITS = ("usd", "tokens", "percent")
WARNING_FRACTION = 0.8
OPTIONAL_CALL_FRACTION = 0.9

AnyBudget = Budget | QuotaBudget


class Amount(NamedTuple):
    """A quantity in each budget unit."""

    usd: float = 0
    tokens: int = 0
    percent: float = 0  # of a quota window

    def get_value(self, unit: str) -> float:
        return self[UNITS.index(unit)]


@dataclass(frozen=True)
class CostBound:
    """Bounds on a call's cost. They differ if the request does not bound its input or output."""

    required: Amount  # must fit within the limit, together with settled spending
    reserved: Amount  # is unavailable to other calls until this one settles
    is_free: bool = False  # no USD limit applies


@dataclass(frozen=True)
class Account:
    """Settled and reserved spending for one session, one day, the total or one quota window."""

    scope: str
    name: str
    spent: Amount
    reserved: Amount
    granted: Amount  # added to the limits for the current period
    resets_at: float | None = None  # of a quota window


class BudgetStatus(Enum):
    """The result of checking a call against one budget."""

    FITS = auto()
    NEAR_LIMIT = auto()  # the call fits, and at least WARNING_FRACTION of the limit is spent
    MUST_WAIT = auto()  # for other calls to settle
    TOO_LARGE = auto()  # a smaller call may still fit
    TRIPPED = auto()  # settled spending has reached the limit


@dataclass(frozen=True)
class BudgetDecision:
    """A status, with the account, budget and unit that caused it."""

    status: BudgetStatus
    account: Account
    budget: AnyBudget
    unit: str = ""

    @property
    def is_over_budget(self) -> bool:
        return self.status in (BudgetStatus.TOO_LARGE, BudgetStatus.TRIPPED)

    @property
    def spent(self) -> float:
        return self.account.spent.get_value(self.unit)

    @property
    def limit(self) -> float:
        return get_limits(self.account, self.budget)[self.unit]


ZERO_COST = CostBound(Amount(), Amount())


def get_account_name(scope: Scope, session: str, now: float) -> str:
    return {"session": session, "daily": date.fromtimestamp(now).isoformat(), "total": ""}[scope]


def get_limits(account: Account, budget: AnyBudget) -> dict[str, float]:
    """Return the limits that `budget` sets, by unit, plus the amounts granted to `account`."""
    limits = {unit: getattr(budget, unit, None) for unit in UNITS}
    return {unit: limit + account.granted.get_value(unit) for unit, limit in limits.items() if limit is not None}


def build_worst_case_usage(input_tokens: int, output_tokens: int, has_long_ttl: bool) -> Usage:
    """Return the usage of a pass whose whole prompt is written to a cold cache."""
    return Usage(input_tokens, output_tokens, 0, input_tokens, input_tokens if has_long_ttl else 0)


def evaluate_budget(account: Account, budget: AnyBudget, cost_bound: CostBound) -> BudgetDecision:
    """Decide whether a call with `cost_bound` fits `budget`, given the spending in `account`."""
    decisions = [
        BudgetDecision(_evaluate_limit(account, budget, unit, limit, cost_bound), account, budget, unit)
        for unit, limit in get_limits(account, budget).items()
        if not (unit == "usd" and cost_bound.is_free)
    ]
    fits = BudgetDecision(BudgetStatus.FITS, account, budget)
    return max(decisions, key=lambda decision: decision.status.value, default=fits)


def evaluate_budgets(
    accounts: list[tuple[Account, AnyBudget]], cost_bound: CostBound, is_downgraded: bool
) -> list[BudgetDecision]:
    """Return a decision for each of `accounts`, or only the decisions that require a downgrade.

    A call that is about to be downgraded must not be rejected by another budget at its original model's price.
    """
    decisions = [evaluate_budget(account, budget, cost_bound) for account, budget in accounts]
    downgrading = [
        decision for decision in decisions if decision.is_over_budget and decision.budget.action == "downgrade"
    ]
    return downgrading if downgrading and not is_downgraded else decisions


def is_blocking(decision: BudgetDecision, is_downgraded: bool) -> bool:
    """Return whether `decision` prevents sending the call unchanged. A downgraded call satisfies `downgrade`."""
    action = decision.budget.action
    return (decision.is_over_budget or decision.status is BudgetStatus.MUST_WAIT) and (
        action == "block" or (action == "downgrade" and not is_downgraded)
    )


def has_headroom(account: Account, budget: AnyBudget, cost: Amount) -> bool:
    """Return whether an optional call of `cost` leaves room for another, with under OPTIONAL_CALL_FRACTION used."""
    for unit, limit in get_limits(account, budget).items():
        used = account.spent.get_value(unit) + account.reserved.get_value(unit)
        if used >= OPTIONAL_CALL_FRACTION * limit or used + 2 * cost.get_value(unit) > limit:
            return False
    return True


def _evaluate_limit(account: Account, budget: AnyBudget, unit: str, limit: float, bound: CostBound) -> BudgetStatus:
    spent, reserved = account.spent.get_value(unit), account.reserved.get_value(unit)
    if spent >= limit:
        return BudgetStatus.TRIPPED
    if budget.action != "warn" and spent + bound.required.get_value(unit) > limit:
        return BudgetStatus.TOO_LARGE
    if budget.action != "warn" and reserved and spent + reserved + bound.reserved.get_value(unit) > limit:
        return BudgetStatus.MUST_WAIT
    return BudgetStatus.NEAR_LIMIT if spent >= WARNING_FRACTION * limit else BudgetStatus.FITS
