"""Construction of the shaping context from a call's model, its provider and the configuration."""

from acsd.config.schema import Config
from acsd.shaping.album import Album, AlbumMetadata
from acsd.shaping.context import ShapingContext
from acsd.upstream.catalog import ModelInfo
from acsd.upstream.providers import HOUR, Host, get_model_family
from acsd.wire.dialect import Dialect


def get_cache_ttl_seconds(model: str, has_1h_ttl: bool) -> float:
    """Return the idle time after which the cache of `model` has certainly expired."""
    return max(get_model_family(model).cache_ttl_seconds, HOUR if has_1h_ttl else 0)


def build_shaping_context(
    dialect: Dialect,
    model: str,
    host: Host,
    model_info: ModelInfo,
    config: Config,
    now: float,
    album: Album | None = None,
    has_1h_ttl: bool = False,
) -> ShapingContext:
    """Return the context for `model` on `host`. Fields that depend on the request's body keep their defaults."""
    family = get_model_family(model)
    metadata = album.metadata if album else AlbumMetadata()
    rates = model_info.price_tiers.get_rates(0) if model_info.price_tiers else None
    return ShapingContext(
        editor=dialect,
        model=model,
        now=now,
        waterline=config.waterline,
        keep_after_compaction=config.sessions.keep_after_compaction,
        window_tokens=model_info.window_tokens if model_info.is_window_known else None,
        window_hint_tokens=None if model_info.is_window_known else model_info.window_tokens,
        read_price=rates.cache_read if rates and rates.input else None,
        write_price=rates.cache_write if rates and rates.input else None,
        cache_ttl_seconds=get_cache_ttl_seconds(model, has_1h_ttl),
        last_call=album.last_call if album else None,
        tokens_per_count=metadata.tokens_per_count,
        hits_only_at_breakpoints=family.hits_only_at_breakpoints or dialect.hits_only_at_breakpoints,
        binds_reasoning=family.binds_reasoning or metadata.is_bound,
        reasoning_field=family.reasoning_field,
        call_id_pattern=dialect.call_id_pattern or host.call_id_pattern or family.call_id_pattern,
    )
