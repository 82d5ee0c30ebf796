"""The quota windows of subscription plans, and when a reading of one applies."""

from typing import NamedTuple

from acsd.spending.budgets import Account, Amount

# Only a call can refresh a reading, and a plan can be upgraded or reset early. So an older reading admits a call.
MAX_READING_AGE_SECONDS = 3600


class QuotaReading(NamedTuple):
    """A row of `quotas`. The migration documents the columns."""

    credential: str
    window: str
    plan: str
    used_percent: float
    resets_at: float | None
    observed_at: float
    model: str | None
    granted_percent: float = 0

    def has_expired(self, now: float) -> bool:
        return now >= (self.resets_at or self.observed_at + MAX_READING_AGE_SECONDS)

    def is_enforced(self, now: float) -> bool:
        return (
            self.model is not None
            and not self.has_expired(now)
            and abs(now - self.observed_at) < MAX_READING_AGE_SECONDS
        )

    def to_account(self) -> Account:
        spent, granted = Amount(percent=self.used_percent), Amount(percent=self.granted_percent)
        return Account("quota", self.window, spent, Amount(), granted, self.resets_at)
