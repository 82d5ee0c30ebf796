"""Look up prices and context window by model name, as recorded in the ledger or in an agent's log."""

from yarl import URL

from acsd.config.schema import Config
from acsd.upstream.catalog import ModelInfo, get_model_info
from acsd.upstream.providers import get_host_traits
from acsd.upstream.routing import Route


def resolve_model_info(model: str, host: str, config: Config, now: float) -> ModelInfo:
    """Return the ModelInfo of `model` at `host`, preferring prices configured for an alias that routes to it."""
    aliases = (name for name, route in config.models.routes.items() if route.model == model and name in config.prices)
    route = Route(
        "", URL.build(scheme="https", host=host or "unknown.invalid"), model, None, False, {}, get_host_traits(host)
    )
    return get_model_info(next(aliases, model), route, config, now)
