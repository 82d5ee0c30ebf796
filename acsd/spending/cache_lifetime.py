"""Estimates the odds that an idle conversation resumes, and from them its cheapest TTL and number of refreshes."""

from bisect import bisect_right
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

MINUTE, HOUR = 60, 3600
# A refresh is due this long before the expiry, or this share of the TTL if that is longer.
MIN_REFRESH_MARGIN_SECONDS, REFRESH_MARGIN_SHARE = 60, 1 / 12
# A shorter interval between two calls is not a pause: no cache needs a refresh to outlast it.
MIN_PAUSE_SECONDS = 5 * MINUTE - MIN_REFRESH_MARGIN_SECONDS
# The prior has the weight of this many recorded pauses.
PRIOR_PAUSE_COUNT = 20
# An expired prompt is trimmed for free before it is written again, so a miss costs only this share of a full write.
REWRITTEN_SHARE = 0.5


class PauseKind(StrEnum):
    """What an idle conversation is waiting for. The values are stored in the ledger."""

    TOOL = "tool"  # a tool or a sub-agent
    PERSON = "person"
    EXIT = "exit"  # nothing: the agent has exited, or the sub-agent has returned its result


_DURATIONS = (MIN_PAUSE_SECONDS, *(m * MINUTE for m in (10, 20, 35)), *(h * HOUR for h in (1, 2, 3, 6, 12, 18, 24)))
# The share of pauses that outlast each of _DURATIONS. The last value is the share that never ends.
_PRIOR_SURVIVAL = {
    PauseKind.TOOL: (1, 0.48, 0.31, 0.21, 0.14, 0.08, 0.07, 0.06, 0.05, 0.045, 0.04),
    PauseKind.PERSON: (1, 0.78, 0.64, 0.55, 0.48, 0.41, 0.38, 0.35, 0.32, 0.29, 0.28),
    PauseKind.EXIT: (1,) * len(_DURATIONS),
}


class Pause(NamedTuple):
    """The time from the start of a call to the start of its conversation's next call, or to now."""

    kind: PauseKind
    seconds: float
    has_ended: bool = True


class ReturnOdds(NamedTuple):
    """The survival function of one kind of pause, sampled at _DURATIONS."""

    survival: tuple[float, ...]

    def get_idle_share(self, seconds: float) -> float:
        """Return the share of pauses that last longer than `seconds`."""
        index = bisect_right(_DURATIONS, seconds)
        if index in (0, len(_DURATIONS)):
            return self.survival[-1 if index else 0]
        fraction = (seconds - _DURATIONS[index - 1]) / (_DURATIONS[index] - _DURATIONS[index - 1])
        return self.survival[index - 1] + fraction * (self.survival[index] - self.survival[index - 1])


class Ttl(NamedTuple):
    """A cache lifetime that a provider offers."""

    name: str  # as written in a request
    seconds: float  # guaranteed after a write
    renewal_seconds: float  # guaranteed after a read
    grace_seconds: float = 0  # an entry may last up to this much longer

    def get_refresh_delay(self, is_renewed: bool) -> float:
        """Return the time from the write, or from the last refresh if `is_renewed`, until a refresh is due."""
        margin = max(MIN_REFRESH_MARGIN_SECONDS, REFRESH_MARGIN_SHARE * self.renewal_seconds)
        return self.get_lifetime(is_renewed) - margin

    def get_lifetime(self, is_renewed: bool) -> float:
        return self.renewal_seconds if is_renewed else self.seconds

    def estimate_hit_probability(self, idle_seconds: float) -> float:
        """Return the probability that an entry still exists after `idle_seconds` without a refresh."""
        overdue_seconds = idle_seconds - self.seconds
        return 1.0 if overdue_seconds < 0 else max(0.0, 1 - overdue_seconds / (self.grace_seconds or 1e-9))


class CacheOption(NamedTuple):
    """A TTL with its prices per token."""

    ttl: Ttl
    read_price: float
    write_price: float


def estimate_return_odds(kind: PauseKind, pauses: Iterable[Pause]) -> ReturnOdds:
    """Return the life-table estimate from the `pauses` of `kind`, with each interval's hazard smoothed by the prior."""
    prior = _PRIOR_SURVIVAL[kind]
    at_risk = [PRIOR_PAUSE_COUNT * share for share in prior[:-1]]
    returned = [PRIOR_PAUSE_COUNT * (share - prior[index + 1]) for index, share in enumerate(prior[:-1])]
    for pause in pauses:
        if pause.kind == kind and (last_index := bisect_right(_DURATIONS, pause.seconds) - 1) >= 0:
            for index in range(min(last_index + pause.has_ended, len(at_risk))):
                at_risk[index] += 1
                returned[index] += index == last_index
    survival = [1.0]
    for return_count, risk_count in zip(returned, at_risk, strict=True):
        survival.append(survival[-1] * (1 - return_count / risk_count))
    return ReturnOdds(tuple(survival))


def count_profitable_refreshes(odds: ReturnOdds, option: CacheOption, renewed_after_seconds: float = 0) -> int:
    """Return the number of further refreshes with the lowest expected cost.

    `renewed_after_seconds` is the time from the start of the pause to its last refresh, or 0 if it has had none.
    """
    costs = _list_expected_costs(odds, option, renewed_after_seconds)
    return costs.index(min(costs))


@lru_cache(maxsize=256)
def estimate_pause_cost(odds: ReturnOdds, option: CacheOption, can_refresh: bool) -> float:
    """Return the expected cost of a pause per prompt token: its refreshes, and the miss if it outlasts them."""
    costs = _list_expected_costs(odds, option, 0)
    return min(costs) if can_refresh else costs[0]


def _list_expected_costs(odds: ReturnOdds, option: CacheOption, renewed_after_seconds: float) -> list[float]:
    """Return the expected cost per token of stopping after 0, 1, 2... further refreshes."""
    ttl, miss_price = option.ttl, REWRITTEN_SHARE * option.write_price - option.read_price
    costs, refresh_cost, seconds = [], 0.0, renewed_after_seconds
    # Refreshes that together cost more than the miss cannot pay.
    for _ in range(1 + int(min(max(0, miss_price) / (option.read_price or 1e-12), _DURATIONS[-1] / MIN_PAUSE_SECONDS))):
        expiry = seconds + ttl.get_lifetime(seconds > 0) + ttl.grace_seconds / 2
        costs.append(refresh_cost + miss_price * (odds.get_idle_share(expiry) - odds.survival[-1]))
        seconds += ttl.get_refresh_delay(seconds > 0)
        refresh_cost += option.read_price * odds.get_idle_share(seconds)
    return costs


def estimate_long_ttl_gain(
    pause_counts: Iterable[tuple[ReturnOdds, int]],
    short: CacheOption,
    long: CacheOption,
    can_refresh: bool,
    prompt_tokens: float,
    added_tokens: float,
) -> float:
    """Return what `long` saves over `short` if a conversation continues for as long again, with the same pauses.

    So far it has had `pause_counts`, and has added `added_tokens` to the cache. A change of TTL is not included.
    """
    pause_gain = sum(
        count * (estimate_pause_cost(odds, short, can_refresh) - estimate_pause_cost(odds, long, can_refresh))
        for odds, count in pause_counts
    )
    return pause_gain * prompt_tokens - (long.write_price - short.write_price) * added_tokens


def compute_upgrade_cost(short: CacheOption, long: CacheOption, prompt_tokens: float, cached_tokens: float) -> float:
    """Return the extra cost of the first call with `long`, assuming that it cannot read the entries of `short`."""
    short_cost = cached_tokens * short.read_price + (prompt_tokens - cached_tokens) * short.write_price
    return prompt_tokens * long.write_price - short_cost
