"""Model prices and context windows, from the user's configuration or else the genai-prices table."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from yarl import URL

from acsd.config.presets import PRESETS
from acsd.config.schema import Config, PriceSettings
from acsd.spending.prices import DEFAULT_TOOL_FEES, PriceTiers, Rates
from acsd.upstream.hosting import Hosting, classify_hosting
from acsd.upstream.routing import Route

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo as CatalogModel

# Some prices depend on the time of day, and change on the hour or the half hour.
PRICE_PERIOD_SECONDS = 1800
MAX_CACHED_REPLY_MODELS = 16
MAX_MODEL_NAME_CHARS = 200

# In each table of patterns, the first that matches a model's name applies.
# The multipliers of the service tiers for which a model has no listed price.
_SERVICE_TIER_MULTIPLIERS = (
    (r"claude", {"fast": 2.0, "flex": 0.5, "batch": 0.5}),  # its priority tier is prepaid capacity
    (r"", {"fast": 2.0, "priority": 2.0, "ultrafast": 3.0, "flex": 0.5, "batch": 0.5}),
)
# The unlisted price of a long-TTL cache write, as a multiple of the input price, if short-TTL writes have a surcharge.
_LONG_WRITE_MULTIPLIERS = ((r"gpt-", 2.5), (r"", 2.0))
# Agents' helper models that have no listed price, and the model at whose price each is counted.
_SURROGATE_MODELS = ((r"(?:^|/)codex-auto-", "gpt-5.5"),)

_TOOL_FEE_COLUMNS = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}
_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")
_BEDROCK_AFFIXES = re.compile(r"^(?:[a-z-]+\.){1,2}(?=[a-z])|-v\d+(?::\d+)?$")
_FREE = PriceTiers(((0, Rates(0, 0, 0, 0, 0)),), tool_fees={})


@dataclass(frozen=True)
class ModelInfo:
    """A model's prices and context window. Each is None if unknown."""

    price_tiers: PriceTiers | None = None
    window_tokens: int | None = None
    is_window_known: bool = False  # the user set `context_window`; a window from the price table is only a hint


def get_model_info(requested_model: str, route: Route, config: Config, now: float) -> ModelInfo:
    """Return the prices and context window of `route.model` at time `now`.

    A `config.prices` entry for `route.model` or `requested_model` overrides the genai-prices table.
    """
    settings = config.prices.get(route.model) or config.prices.get(requested_model)
    info = _build_model_info(route.model, settings, route, config, now)
    if info.price_tiers is None:
        return info
    find_prices = lru_cache(MAX_CACHED_REPLY_MODELS)(partial(_find_reply_model_prices, route, config, now))
    return replace(info, price_tiers=replace(info.price_tiers, find_model_prices=find_prices))


def load_price_table() -> None:
    """Import the price table in advance, so that the first model call does not wait for it."""
    _find_catalog_model("", "")


def _find_reply_model_prices(route: Route, config: Config, now: float, model: str) -> PriceTiers | None:
    """Return the prices of `model`, which a reply names, or None if those of `route.model` apply."""
    undated_name = _DATE_SUFFIX.sub("", model)
    if route.model in (model, undated_name) or route.model.endswith(":free") or len(model) > MAX_MODEL_NAME_CHARS:
        return None
    settings = config.prices.get(model) or config.prices.get(undated_name)
    price_tiers = _build_model_info(model, settings, route, config, now).price_tiers
    return None if price_tiers is _FREE else price_tiers


def _build_model_info(
    model: str, settings: PriceSettings | None, route: Route, config: Config, now: float
) -> ModelInfo:
    behaves_like = _find_preset_name(route.base_url, config)
    hosting, listed = classify_hosting(model, route.base_url, behaves_like), ModelInfo()
    if hosting is Hosting.PROVIDER:
        base_url = PRESETS[behaves_like].base_url if behaves_like else ""
        listed = _get_catalog_model_info(model, str(route.base_url), base_url, int(now // PRICE_PERIOD_SECONDS))
    price_tiers = _FREE if hosting is Hosting.LOOPBACK or model.endswith(":free") else listed.price_tiers
    settings = settings or PriceSettings()
    return ModelInfo(
        _build_user_price_tiers(model, settings, listed.price_tiers) or price_tiers,
        settings.context_window or listed.window_tokens,
        is_window_known=bool(settings.context_window),
    )


def _find_preset_name(base_url: URL, config: Config) -> str | None:
    """Return the `behaves_like` of the configured upstream at `base_url`."""
    upstreams = (config.upstream, *config.models.providers.values(), *config.models.routes.values())
    return next(
        (row.behaves_like for row in upstreams if row.behaves_like and URL(row.base_url or "") == base_url), None
    )


def _build_user_price_tiers(model: str, price: PriceSettings, listed: PriceTiers | None) -> PriceTiers | None:
    """Return the rates in `price`. Its service tiers keep the ratios of `listed`, the model's built-in prices."""
    if price.input is None or price.output is None:
        return None
    read_rate = price.input if price.cache_read is None else price.cache_read
    write_rate = price.input if price.cache_write is None else price.cache_write
    rates = Rates(
        price.input, price.output, read_rate, write_rate, _get_long_write_rate(model, price.input, write_rate)
    )
    price_tiers = PriceTiers(((0, rates),), is_user_defined=True)
    multipliers = _match_model(model, _SERVICE_TIER_MULTIPLIERS)
    if listed and (standard_rate := listed.get_rates(0).input):
        multipliers = {name: listed.get_rates(0, name).input / standard_rate for name in listed.service_tiers}
    return replace(
        price_tiers,
        service_tiers={name: price_tiers.scale_rates(multiplier) for name, multiplier in multipliers.items()},
        tool_fees=(listed or price_tiers).tool_fees if price.input or price.output else {},
    )


@lru_cache(maxsize=256)
def _get_catalog_model_info(model: str, base_url: str, preset_url: str, period: int) -> ModelInfo:
    catalog_model = _find_catalog_model(model, base_url, preset_url)
    window_tokens = catalog_model.context_window if catalog_model else None
    if catalog_model is None and (surrogate := _match_model(model, _SURROGATE_MODELS)):
        catalog_model = _find_catalog_model(surrogate, base_url, preset_url)
    timestamp = datetime.fromtimestamp(period * PRICE_PERIOD_SECONDS, UTC)
    if catalog_model is None or (prices := catalog_model.get_prices(timestamp)).input_mtok is None:
        return ModelInfo(None, window_tokens)
    standard = _convert_prices(model, prices)
    multipliers = _match_model(model, _SERVICE_TIER_MULTIPLIERS)
    service_tiers = {name: standard.scale_rates(multiplier) for name, multiplier in multipliers.items()}
    for variant in catalog_model.price_variants or ():
        for name in variant.when.values():
            service_tiers[name] = _convert_prices(model, catalog_model.get_prices(timestamp, variant.when))
    fees = {tool: getattr(prices, column) for tool, column in _TOOL_FEE_COLUMNS.items()}
    tool_fees = DEFAULT_TOOL_FEES | {
        tool: _get_tier_rate(0, fee) / 1000 for tool, fee in fees.items() if fee is not None
    }
    return ModelInfo(replace(standard, service_tiers=service_tiers, tool_fees=tool_fees), window_tokens)


def _convert_prices(model: str, prices: Any) -> PriceTiers:
    """Convert `prices`, a genai-prices ModelPrice, whose columns are flat or tiered by prompt size."""
    columns = [
        prices.input_mtok,
        prices.output_mtok or 0,
        prices.cache_read_mtok or prices.input_mtok,
        prices.cache_write_mtok or prices.input_mtok,
        prices.cache_write_1h_mtok or 0,
    ]
    tiers = []
    for start in sorted({0, *(tier.start for column in columns for tier in getattr(column, "tiers", []))}):
        rates = Rates(*(_get_tier_rate(start, column) for column in columns))
        long_write_rate = rates.cache_write_1h or _get_long_write_rate(model, rates.input, rates.cache_write)
        tiers.append((start, replace(rates, cache_write_1h=long_write_rate)))
    return PriceTiers(tuple(tiers))


def _get_long_write_rate(model: str, input_rate: float, write_rate: float) -> float:
    multiplier: float = _match_model(model, _LONG_WRITE_MULTIPLIERS)
    return max(write_rate, multiplier * input_rate) if write_rate > input_rate else write_rate


def _get_tier_rate(start: int, column: Any) -> float:
    """Return the rate of `column`, a flat or tiered price, in the tier that begins at `start` tokens."""
    applicable_rates = [tier.price for tier in getattr(column, "tiers", []) if tier.start <= start]
    return float(applicable_rates[-1] if applicable_rates else getattr(column, "base", column))


def _match_model(model: str, table: tuple[tuple[str, Any], ...]) -> Any:
    """Return the value of the first row of `table` whose pattern matches `model`, or None."""
    return next((value for pattern, value in table if re.search(pattern, model.lower())), None)


def _find_catalog_model(model: str, *base_urls: str) -> "CatalogModel | None":
    """Look up `model` under the providers at `base_urls`, then, for gateways, under the model's vendor."""
    from genai_prices.data_snapshot import get_snapshot

    vendor_names = model, model.rpartition("/")[2], _BEDROCK_AFFIXES.sub("", model)
    for name, url in (*((model, url) for url in base_urls), *((name, None) for name in vendor_names)):
        try:
            return get_snapshot().find_provider_model(name, None, None, url)[1]
        except LookupError:
            continue
    return None
