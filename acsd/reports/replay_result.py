"""The totals of a replay."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from acsd.spending.levers import Lever
from acsd.spending.prices import PriceTiers, Usage, compute_list_price_usd
from acsd.wire.codec import Json


@dataclass
class Bill:
    """The accumulated cost and token counts of a set of calls."""

    input_usd: float = 0.0
    output_usd: float = 0.0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    largest_prompt_tokens: int = 0

    def add_usage(self, usage: Usage, price_tiers: PriceTiers) -> None:
        input_usd = compute_list_price_usd(replace(usage, output=0), price_tiers)
        output_usd = compute_list_price_usd(usage, price_tiers) - input_usd
        self.add_bill(Bill(input_usd, output_usd, usage.input, usage.cache_read or 0, usage.prompt_tokens))

    def add_bill(self, other: "Bill") -> None:
        self.input_usd += other.input_usd
        self.output_usd += other.output_usd
        self.input_tokens += other.input_tokens
        self.cache_read_tokens += other.cache_read_tokens
        self.largest_prompt_tokens = max(self.largest_prompt_tokens, other.largest_prompt_tokens)

    def to_json(self) -> Json:
        return {
            "costUsd": self.input_usd + self.output_usd,
            "inputCostUsd": self.input_usd,
            "inputTokens": self.input_tokens,
            "cacheReadTokens": self.cache_read_tokens,
            "largestPromptTokens": self.largest_prompt_tokens,
        }


@dataclass
class ReplayResult:
    """The direct and shaped bills of a replay, with `notes` on its limitations."""

    direct: Bill = field(default_factory=Bill)
    shaped: Bill = field(default_factory=Bill)
    saved_usd: defaultdict[Lever, float] = field(default_factory=lambda: defaultdict(float))
    calls_by_model: Counter[str] = field(default_factory=Counter)
    unpriced_calls_by_model: Counter[str] = field(default_factory=Counter)  # also in `calls_by_model`
    trim_count: int = 0
    refresh_count: int = 0
    period: tuple[float, ...] = ()  # the first and last timestamp, if the log has any
    is_proxied: bool = False  # the log was written through acsd, so nothing is counted
    notes: list[str] = field(default_factory=list)

    def add_savings(self, saved_usd: dict[Lever, float]) -> None:
        for lever, amount in saved_usd.items():
            self.saved_usd[lever] += amount

    def extend_period(self, *timestamps: float) -> None:
        if all_timestamps := (*self.period, *timestamps):
            self.period = min(all_timestamps), max(all_timestamps)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def add_result(self, other: "ReplayResult") -> None:
        self.direct.add_bill(other.direct)
        self.shaped.add_bill(other.shaped)
        self.add_savings(other.saved_usd)
        self.extend_period(*other.period)
        self.calls_by_model += other.calls_by_model
        self.unpriced_calls_by_model += other.unpriced_calls_by_model
        self.trim_count += other.trim_count
        self.refresh_count += other.refresh_count

    def to_json(self) -> Json:
        direct, shaped = self.direct.to_json(), self.shaped.to_json()
        return {
            "calls": self.calls_by_model.total(),
            "unpricedCalls": self.unpriced_calls_by_model.total(),
            "models": [model for model, _ in self.calls_by_model.most_common()],
            "firstCallAt": round(1000 * self.period[0]) if self.period else None,
            "lastCallAt": round(1000 * self.period[1]) if self.period else None,
            "trims": self.trim_count,
            "refreshes": self.refresh_count,
            "direct": direct,
            "acsd": shaped,
            "savedUsd": direct["costUsd"] - shaped["costUsd"],
            "savedByLever": {lever.value: self.saved_usd.get(lever, 0.0) for lever in Lever},
            "inputCostShare": self.shaped.input_usd / self.direct.input_usd if self.direct.input_usd else None,
        }
