"""What the levers know about one conversation. It is stored as JSON with each ledger row, and has no text."""

from collections.abc import Callable
from dataclasses import dataclass, field

from acsd.spending import cache_lifetime
from acsd.spending.cache_lifetime import MIN_PAUSE_SECONDS, CacheOption, PauseKind, ReturnOdds
from acsd.spending.levers import Lever, LeverAccount, StopReason
from acsd.spending.savings import BaselineEstimator

OddsLookup = Callable[[PauseKind], ReturnOdds]


@dataclass
class CacheEntry:
    """The provider's cache entry for the conversation's last main call."""

    model: str
    called_at: float
    tokens: int  # as billed
    uncached_tokens: int  # the rest of the prompt, after the last marker
    pause_kind: PauseKind
    is_upgraded: bool  # acsd requested a longer TTL than the client did
    is_history_marked: bool  # by acsd
    refreshed_at: float | None = None

    @property
    def used_at(self) -> float:
        return self.refreshed_at or self.called_at


@dataclass
class LeverState:
    account: LeverAccount = field(default_factory=LeverAccount)
    baseline: BaselineEstimator = field(default_factory=BaselineEstimator)
    entry: CacheEntry | None = None
    pause_counts: dict[PauseKind, int] = field(default_factory=dict)
    added_tokens: int = 0  # the total growth of the cached prompt
    peak_tokens: int = 0  # of the cached prompt
    has_compacted: bool = False
    subscription: str = ""  # as in Identity
    uncredited_marker_usd: float = 0.0  # what markers saved if the provider caches only with them
    suspended: dict[Lever, StopReason] = field(default_factory=dict)  # for this kind of traffic, as of the last call

    def get_entry(self, model: str) -> CacheEntry | None:
        return self.entry if self.entry and self.entry.model == model else None

    def replace_entry(self, entry: CacheEntry) -> None:
        """Record a new main call, and the pause before it."""
        previous, self.entry = self.entry, entry
        self.added_tokens += max(0, entry.tokens - (previous.tokens if previous else 0))
        self.peak_tokens = max(self.peak_tokens, entry.tokens)
        if previous and entry.called_at - previous.called_at >= MIN_PAUSE_SECONDS:
            kind = PauseKind.PERSON if previous.pause_kind is PauseKind.EXIT else previous.pause_kind
            self.pause_counts[kind] = self.pause_counts.get(kind, 0) + 1

    def list_stopped_levers(self) -> dict[Lever, StopReason]:
        losing = [lever for lever in (Lever.TRIMS, Lever.CARRY) if self.account.is_losing(lever)]
        return dict.fromkeys(losing, StopReason.LOSING) | self.suspended | self.account.stopped

    def is_long_ttl_profitable(
        self,
        options: tuple[CacheOption, CacheOption],
        get_odds: OddsLookup,
        can_refresh: bool,
        prompt_tokens: float,
        cached_tokens: float,
        allowance_usd: float,
    ) -> bool:
        """Return whether the next call should have the longer of `options`, whose prices are in USD per token.

        `cached_tokens` is the part of its prompt that the cache still has. An upgrade forfeits that part, so it is
        usually chosen only when the cache has expired or the prompt is trimmed.
        """
        pause_counts = [(get_odds(kind), count) for kind, count in self.pause_counts.items()]
        # A prompt that was just trimmed grows back, so later pauses put more than `prompt_tokens` at stake.
        gain_usd = cache_lifetime.estimate_long_ttl_gain(
            pause_counts, *options, can_refresh, max(prompt_tokens, self.peak_tokens), self.added_tokens
        )
        if self.entry and self.entry.is_upgraded:
            return allowance_usd >= 0 and (gain_usd > 0 or 2 * cached_tokens > prompt_tokens)
        upgrade_usd = cache_lifetime.compute_upgrade_cost(*options, prompt_tokens, cached_tokens)
        return upgrade_usd < min(gain_usd, allowance_usd)
