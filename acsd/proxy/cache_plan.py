"""The decisions about the provider's cache for one call."""

from dataclasses import dataclass, replace

from acsd.spending.cache_lifetime import Ttl
from acsd.spending.levers import MarkerOutcome
from acsd.wire.refresh import CacheApi


@dataclass(frozen=True)
class MarkerPlan:
    """The markers for a request that has none of its own, on a provider that caches only at markers."""

    marks_history: bool
    marks_preamble: bool
    traffic_key: int  # equal for requests of the same kind
    preamble_key: int
    history_outcome: MarkerOutcome
    preamble_outcome: MarkerOutcome


@dataclass(frozen=True)
class CachePlan:
    is_main: bool = True  # False for a title or a summary, which the next call does not extend
    cache_api: CacheApi | None = None  # set if the provider's TTLs are known
    client_ttl: Ttl | None = None
    ttl: Ttl | None = None  # as sent
    markers: MarkerPlan | None = None
    compaction_tokens: int | None = None  # the size at which the client would compact
    is_refresh: bool = False

    @property
    def is_upgraded(self) -> bool:
        return self.ttl != self.client_ttl

    @property
    def has_long_ttl(self) -> bool:
        return self.cache_api is not None and self.ttl == self.cache_api.long_ttl

    def remove_edits(self) -> "CachePlan":
        """Return the plan of the same call if it is sent as the client wrote it."""
        return replace(self, ttl=self.client_ttl, markers=None)
