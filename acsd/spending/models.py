"""Selection of fallback and cheaper models. A model is substituted only when the configuration says so."""

from collections.abc import Hashable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from acsd.config.spending import CheaperSettings, FallbackSettings
from acsd.lru import Lru
from acsd.spending.sessions import MAX_TRACKED_SESSIONS

T = TypeVar("T")

MAX_COOLDOWN_SECONDS = 3600


def find_cheaper_model(settings: CheaperSettings, model: str) -> str | None:
    """Return the cheaper model for `model`, or None. A substitute with no entry of its own maps to itself."""
    if model not in settings.models and model in settings.models.values():
        return model
    return _match_model(model, settings.models)


class OutageTracker:
    """Tracks which models failed recently, and which conversations have a warm cache on a fallback model."""

    def __init__(self) -> None:
        self._cooldown_deadlines: Lru[tuple[str, str], float] = Lru(MAX_TRACKED_SESSIONS)
        self._sticky_models: Lru[tuple[Hashable, str], tuple[str, float]] = Lru(MAX_TRACKED_SESSIONS)

    def rank_models(
        self, settings: FallbackSettings, model: str, credential: str, conversation: Hashable, now: float
    ) -> list[str]:
        """Return `model` and its fallbacks in the order to try them. Models in cooldown come last."""
        chain = list(dict.fromkeys([model, *(_match_model(model, settings.models) or [])]))
        sticky_model, last_used = self._sticky_models.get((conversation, model)) or (model, now)
        warm_model = sticky_model if now - last_used < settings.stay_seconds else model
        return sorted(
            chain, key=lambda name: (now < (self._cooldown_deadlines.get((credential, name)) or 0), name != warm_model)
        )

    def record_failure(
        self, settings: FallbackSettings, model: str, credential: str, retry_after: float, now: float
    ) -> None:
        """Start a cooldown for `model`, extended to `retry_after` seconds up to MAX_COOLDOWN_SECONDS."""
        seconds = max(settings.cooldown_seconds, min(retry_after, MAX_COOLDOWN_SECONDS))
        self._cooldown_deadlines.put((credential, model), now + seconds)

    def record_success(
        self, requested_model: str, model: str, credential: str, conversation: Hashable, now: float
    ) -> None:
        """End the cooldown of `model`, and prefer it when `conversation` next requests `requested_model`."""
        self._cooldown_deadlines.discard((credential, model))
        self._sticky_models.put((conversation, requested_model), (model, now))


def _match_model(model: str, table: Mapping[str, T]) -> T | None:
    """Return the value in `table` for the exact name `model`, or else for the longest matching pattern."""
    if model in table:
        return table[model]
    pattern = max((pattern for pattern in table if fnmatchcase(model, pattern)), key=len, default=None)
    return None if pattern is None else table[pattern]
