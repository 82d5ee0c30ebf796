"""Rate limiting with sliding windows of requests and tokens: one per session and one overall."""

from collections import deque
from dataclasses import dataclass, field

from acsd.config.spending import RateLimit, RateLimitSettings
from acsd.lru import Lru
from acsd.spending.sessions import MAX_TRACKED_SESSIONS


@dataclass
class Slot:
    """One admitted call."""

    admitted_at: float
    tokens: int
    windows: list["Window"]  # the windows in which it has not expired

    def update_tokens(self, tokens: int) -> None:
        """Replace the estimated token count with the provider's count, `tokens`."""
        for window in self.windows:
            window.tokens += tokens - self.tokens
        self.tokens = tokens


@dataclass(eq=False)
class Window:
    """The admitted calls in one sliding window, oldest first, and their total tokens."""

    slots: deque[Slot] = field(default_factory=deque)
    tokens: int = 0

    def expire_slots(self, start: float) -> None:
        while self.slots and self.slots[0].admitted_at <= start:
            slot = self.slots.popleft()
            slot.windows.remove(self)
            self.tokens -= slot.tokens

    def find_last_blocking_slot(self, limit: RateLimit, unit: str, tokens: int) -> Slot | None:
        """Return the last slot that must expire before a call of `tokens` fits `limit`, or None if it fits now.

        A call larger than the limit is admitted when the window is empty.
        """
        if unit == "requests":
            return self.slots[-limit.requests] if limit.requests and len(self.slots) >= limit.requests else None
        excess = self.tokens + tokens - limit.tokens if limit.tokens else 0
        blocking_slot = None
        for slot in self.slots:
            if excess <= 0:
                break
            excess, blocking_slot = excess - slot.tokens, slot if slot.tokens else blocking_slot
        return blocking_slot


@dataclass(frozen=True)
class Delay:
    """How long a call must wait, and the limit that requires it."""

    seconds: float
    scope: str
    unit: str
    limit: int


class RateLimiter:
    """Admits or delays calls according to the session and overall rate limits."""

    def __init__(self) -> None:
        self._overall = Window()
        self._sessions: Lru[str, Window] = Lru(MAX_TRACKED_SESSIONS)

    def acquire_slot(self, settings: RateLimitSettings, session: str, tokens: int, now: float) -> Slot | Delay:
        """Admit the call and return its Slot, or return the required Delay. `now` must come from a monotonic clock."""
        session_window = self._sessions.get(session) or Window()
        self._sessions.put(session, session_window)
        start, delays = now - settings.window_seconds, []
        for scope, window, limit in (
            ("session", session_window, settings.session),
            ("overall", self._overall, settings.overall),
        ):
            window.expire_slots(start)
            for unit in ("requests", "tokens"):
                if blocking_slot := window.find_last_blocking_slot(limit, unit, tokens):
                    delays.append(Delay(blocking_slot.admitted_at - start, scope, unit, getattr(limit, unit)))
        if delays:
            return max(delays, key=lambda delay: delay.seconds)
        slot = Slot(now, tokens, [session_window, self._overall])
        for window in slot.windows:
            window.slots.append(slot)
            window.tokens += tokens
        return slot
