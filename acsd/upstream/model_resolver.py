"""Resolves a model name to its route and prices, with a cache, since every call needs both."""

from collections.abc import Hashable, Mapping

from acsd.config.schema import Config
from acsd.lru import Lru
from acsd.upstream.catalog import PRICE_PERIOD_SECONDS, ModelInfo, get_model_info
from acsd.upstream.routing import Route, resolve_route

MAX_CACHED_MODELS = 64


class ModelResolver:
    """Resolves models under any configuration. `environ` holds the API keys that a configuration names."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._cache: Lru[Hashable, tuple[Route, ModelInfo, Config]] = Lru(MAX_CACHED_MODELS)

    def resolve_model(self, config: Config, model: str, now: float) -> tuple[Route, ModelInfo]:
        """Return the route of `model` and its prices at `now`. Raise ProxyError if no upstream matches."""
        key = id(config), model, now // PRICE_PERIOD_SECONDS
        if not (cached := self._cache.get(key)):
            route = resolve_route(model, config, self._environ)
            # The reference to `config` prevents its id from being reused.
            self._cache.put(key, cached := (route, get_model_info(model, route, config, now), config))
        return cached[:2]
