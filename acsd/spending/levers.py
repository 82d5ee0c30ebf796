"""The net saving of each lever, and the rules that stop a lever that loses money."""

from dataclasses import dataclass, field
from enum import StrEnum

# A conversation may spend its net saving on refreshes and a longer TTL, plus a share of its direct bill.
MAX_LOSS_SHARE = 0.06
# Until it has resumed after its TTL, that share is lower, except for an amount worth this many input tokens.
UNPROVEN_LOSS_SHARE, UNPROVEN_LOSS_TOKENS = 0.018, 10_000
# Early trims, and carrying past a compaction, stop while their net loss exceeds this share of the direct bill.
TOLERATED_LOSS_SHARE = 0.02

# After this long, a lever that was stopped for a kind of traffic is tried again.
RETRY_SECONDS = 6 * 3600
MAX_SUCCESS_BALANCE = 3
# The weight of earlier calls in a MarkerBalance, per call.
MARKER_BALANCE_DECAY = 0.9


class Lever(StrEnum):
    """A way in which acsd changes a bill. The values are JSON keys."""

    MARKERS = "markers"
    LIFETIME = "lifetime"
    REFRESHES = "refreshes"
    TRIMS = "trims"
    CARRY = "carry"
    PREFIX = "prefix"
    REPLY_CACHE = "replyCache"


class StopReason(StrEnum):
    """Why a lever is stopped. The values are stored, and are JSON values."""

    LOSING = "losing"
    NOT_REUSED = "notReused"
    VANISHED = "vanished"
    WROTE = "wrote"
    REFUSED = "refused"
    IGNORED = "ignored"
    CLIENT_REFRESHES = "clientRefreshes"


@dataclass
class LeverAccount:
    """One conversation's direct bill and net saving by lever, in USD."""

    direct_usd: float = 0.0
    saved_usd: dict[Lever, float] = field(default_factory=dict)
    stopped: dict[Lever, StopReason] = field(default_factory=dict)  # permanently, for this conversation
    has_resumed: bool = False  # after a pause that outlasted the client's own TTL
    limit_trim_usd: float = 0.0  # the cost of the trims at a limit, which stopping early trims would not avoid

    def add_call(self, direct_usd: float, saved_usd: dict[Lever, float], is_trimmed_at_limit: bool = False) -> None:
        if is_trimmed_at_limit:
            self.limit_trim_usd += max(0.0, -saved_usd.get(Lever.TRIMS, 0.0))
        self.direct_usd += direct_usd
        for lever, amount in saved_usd.items():
            self.saved_usd[lever] = self.saved_usd.get(lever, 0.0) + amount

    def is_losing(self, lever: Lever, tolerated_share: float = TOLERATED_LOSS_SHARE) -> bool:
        excluded_usd = self.limit_trim_usd if lever is Lever.TRIMS else 0.0
        return self.saved_usd.get(lever, 0.0) + excluded_usd < -tolerated_share * self.direct_usd

    def compute_allowance_usd(self, input_price: float) -> float:
        """Return what may be spent on a future saving. `input_price` is in USD per token.

        This bounds the loss of a conversation that never resumes.
        """
        loss_usd = MAX_LOSS_SHARE * self.direct_usd
        if not self.has_resumed:
            loss_usd = min(loss_usd, max(UNPROVEN_LOSS_SHARE * self.direct_usd, UNPROVEN_LOSS_TOKENS * input_price))
        return sum(self.saved_usd.values()) + loss_usd


@dataclass
class LeverHealth:
    """Whether a provider has honored one lever for one kind of traffic. It stops when failures outnumber successes."""

    success_balance: int = 0
    failed_at: float = 0.0
    reason: StopReason | None = None

    def record_success(self) -> None:
        self.success_balance = min(self.success_balance + 1, MAX_SUCCESS_BALANCE)

    def record_failure(self, reason: StopReason, now: float) -> None:
        self.success_balance, self.failed_at, self.reason = max(self.success_balance - 1, -1), now, reason

    def get_stop_reason(self, now: float) -> StopReason | None:
        return self.reason if self.success_balance < 0 and now < self.failed_at + RETRY_SECONDS else None


@dataclass(frozen=True)
class MarkerOutcome:
    """The effect of a cache marker on one call, had every call had it. Amounts are in uncached input tokens."""

    read_gain: float = 0.0
    write_premium: float = 0.0


@dataclass
class MarkerBalance:
    """What a marker has recently saved on one kind of traffic. Unmarked calls count too, so marking can resume."""

    balance: float = 0.0

    def compute_net(self, outcome: MarkerOutcome) -> float:
        """Return the balance after the read of the call with `outcome`. Below zero, earlier writes were not repaid."""
        return self.balance + outcome.read_gain

    def record_outcome(self, outcome: MarkerOutcome) -> None:
        self.balance = MARKER_BALANCE_DECAY * self.balance + outcome.read_gain - outcome.write_premium
