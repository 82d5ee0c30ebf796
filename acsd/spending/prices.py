"""The only conversion from tokens to USD."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace

# The token price multiplier of each `inference_geo`.
REGION_MULTIPLIERS = {"us": 1.1}
# USD per use of a server tool, unless the model's prices have their own.
DEFAULT_TOOL_FEES = {"web_search": 0.01, "file_search": 0.0025}


@dataclass(frozen=True)
class Usage:
    """A call's token counts, summed over its passes. `input` includes cached tokens. An unreported count is None."""

    input: int
    output: int
    cache_read: int | None = None
    cache_write: int | None = None
    cache_write_1h: int = 0  # the part of `cache_write` with the long TTL: one hour, or 12 hours on OpenAI
    reported_usd: float | None = None
    estimated: bool = False
    has_server_passes: bool = False  # server tools or compaction ran, so `prompt_tokens` is not the prompt's size
    model: str = ""  # the model that the reply names for the first pass
    service_tier: str = ""  # or speed; empty if unreported
    region: str = ""
    tool_uses: tuple[tuple[str, int], ...] = ()  # (server tool, count)
    extra_passes: tuple["Usage", ...] = ()  # all but the first pass over the prompt; the counts above include them

    @property
    def prompt_tokens(self) -> int:
        """The input tokens of one pass over the prompt."""
        return self.first_pass.input

    @property
    def first_pass(self) -> "Usage":
        """This usage without `extra_passes`."""
        return _add_passes(self, self.extra_passes, -1, ()) if self.extra_passes else self

    def replace_first_pass(self, first_pass: "Usage") -> "Usage":
        """Return the total of `first_pass` and this usage's `extra_passes`."""
        return first_pass.add_passes(self.extra_passes)

    def add_passes(self, passes: tuple["Usage", ...]) -> "Usage":
        return _add_passes(self, passes, 1, self.extra_passes + passes) if passes else self


@dataclass(frozen=True)
class Rates:
    """Prices in USD per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float


@dataclass(frozen=True)
class PriceTiers:
    """A model's rates by prompt size, with its other service tiers and its server tool fees."""

    tiers: tuple[tuple[int, Rates], ...]  # (threshold, rates): applies to the whole pass if its input exceeds threshold
    is_user_defined: bool = False
    service_tiers: Mapping[str, "PriceTiers"] = field(default_factory=dict, compare=False)
    tool_fees: Mapping[str, float] = field(default_factory=lambda: DEFAULT_TOOL_FEES, compare=False)
    # Returns the prices of another model at the same upstream, or None if they are unknown.
    find_model_prices: Callable[[str], "PriceTiers | None"] = field(default=lambda _: None, compare=False, repr=False)

    def get_rates(self, input_tokens: int, service_tier: str = "") -> Rates:
        tiers = self.service_tiers.get(service_tier, self).tiers
        for threshold, rates in reversed(tiers):
            if input_tokens > threshold:
                return rates
        return tiers[0][1]

    def scale_rates(self, multiplier: float) -> "PriceTiers":
        """Return these tiers with every rate multiplied by `multiplier`."""
        return PriceTiers(
            tuple((start, Rates(*(multiplier * rate for rate in astuple(rates)))) for start, rates in self.tiers)
        )


def compute_list_price_usd(usage: Usage, price_tiers: PriceTiers) -> float:
    """Return the cost of every pass and server tool in `usage`. `price_tiers` is that of the requested model."""
    # A user-defined price applies whichever model the upstream maps the requested name to.
    is_requested_model = price_tiers.is_user_defined or not usage.model
    prices = price_tiers if is_requested_model else price_tiers.find_model_prices(usage.model) or price_tiers
    token_usd = _compute_pass_usd(usage.first_pass, prices, usage.service_tier)
    for extra_pass in usage.extra_passes:
        is_same_model = extra_pass.model in ("", usage.model)
        pass_prices = prices if is_same_model else price_tiers.find_model_prices(extra_pass.model) or prices
        token_usd += _compute_pass_usd(extra_pass, pass_prices, extra_pass.service_tier or usage.service_tier)
    tool_usd = sum(count * prices.tool_fees.get(tool, 0) for tool, count in usage.tool_uses)
    return token_usd * REGION_MULTIPLIERS.get(usage.region, 1) + tool_usd


def compute_cost_usd(usage: Usage, price_tiers: PriceTiers | None) -> float | None:
    """Return the cost from user-defined prices, else as reported, else from built-in prices. None means unknown."""
    if usage.reported_usd is not None and not (price_tiers and price_tiers.is_user_defined):
        return usage.reported_usd
    return compute_list_price_usd(usage, price_tiers) if price_tiers else None


def _compute_pass_usd(usage: Usage, price_tiers: PriceTiers, service_tier: str) -> float:
    rates = price_tiers.get_rates(usage.input, service_tier)
    read = min(usage.cache_read or 0, usage.input)
    if usage.cache_write is not None:
        written = min(usage.cache_write, usage.input - read)
    else:
        # A provider that caches automatically and reports only reads has written all remaining input.
        written = 0 if usage.cache_read is None else usage.input - read
    written_1h = min(usage.cache_write_1h, written)
    return (
        (usage.input - read - written) * rates.input
        + read * rates.cache_read
        + (written - written_1h) * rates.cache_write
        + written_1h * rates.cache_write_1h
        + usage.output * rates.output
    ) / 1e6


def _add_passes(usage: Usage, passes: tuple[Usage, ...], sign: int, extra_passes: tuple[Usage, ...]) -> Usage:
    """Add (`sign` 1) or subtract (`sign` -1) the counts of `passes`, and set `extra_passes`."""

    def add_count(name: str) -> int:
        return max(0, int(getattr(usage, name) or 0) + sign * sum(int(getattr(other, name) or 0) for other in passes))

    def add_optional_count(name: str) -> int | None:
        return None if all(getattr(other, name) is None for other in (usage, *passes)) else add_count(name)

    return replace(
        usage,
        input=add_count("input"),
        output=add_count("output"),
        cache_read=add_optional_count("cache_read"),
        cache_write=add_optional_count("cache_write"),
        cache_write_1h=add_count("cache_write_1h"),
        extra_passes=extra_passes,
    )
