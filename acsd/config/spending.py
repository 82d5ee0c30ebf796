"""The tables that limit spending."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from acsd.config.section import Section

Scope = Literal["session", "daily", "total"]
Action = Literal["block", "warn", "downgrade"]
RepeatCount = Annotated[int, Field(ge=2, le=1000)]


class Budget(Section):
    usd: NonNegativeFloat | None = None
    tokens: NonNegativeInt | None = None
    action: Action = "block"


class QuotaBudget(Section):
    percent: Annotated[float, Field(ge=0, le=100)] | None = None
    action: Action = "block"


class BudgetSettings(Section):
    session: Budget = Field(default_factory=Budget)
    daily: Budget = Field(default_factory=Budget)
    total: Budget = Field(default_factory=Budget)
    quota: QuotaBudget = Field(default_factory=QuotaBudget)
    reply_allowance_tokens: NonNegativeInt = 8192

    @property
    def is_set(self) -> bool:
        return self.quota.percent is not None or bool(self.get_active_budgets())

    def get_active_budgets(self) -> dict[Scope, Budget]:
        """Return the budgets that have a USD or token limit, by scope."""
        budgets: dict[Scope, Budget] = {"session": self.session, "daily": self.daily, "total": self.total}
        return {scope: budget for scope, budget in budgets.items() if (budget.usd, budget.tokens) != (None, None)}


class RateLimit(Section):
    requests: PositiveInt | None = None
    tokens: PositiveInt | None = None


class RateLimitSettings(Section):
    session: RateLimit = Field(default_factory=RateLimit)
    overall: RateLimit = Field(default_factory=RateLimit)
    window_seconds: PositiveFloat = 60
    max_wait_seconds: NonNegativeFloat = 20

    @property
    def is_set(self) -> bool:
        return bool(self.session.requests or self.session.tokens or self.overall.requests or self.overall.tokens)


class LoopBreakerSettings(Section):
    warn_after: RepeatCount = 5
    stop_after: RepeatCount | None = None


class FallbackSettings(Section):
    models: dict[str, list[str]] = {}
    cooldown_seconds: NonNegativeFloat = 60
    stay_seconds: NonNegativeFloat = 300


class CheaperSettings(Section):
    models: dict[str, str] = {}
    work: list[Literal["titles", "summaries"]] = []
    lanes: list[Literal["main", "sub", "task"]] = []


class SpendingTables(Section):
    """A base class of `Config`."""

    budget: BudgetSettings = Field(default_factory=BudgetSettings)
    rate_limit: RateLimitSettings = Field(default_factory=RateLimitSettings)
    loop_breaker: LoopBreakerSettings = Field(default_factory=LoopBreakerSettings)
    fallback: FallbackSettings = Field(default_factory=FallbackSettings)
    cheaper: CheaperSettings = Field(default_factory=CheaperSettings)

    def list_limit_keys(self) -> set[str]:
        """Return the dotted keys of the limits that are set."""
        tables: dict[str, Section] = {
            **{f"budget.{scope}": getattr(self.budget, scope) for scope in ("session", "daily", "total", "quota")},
            **{f"rate_limit.{scope}": getattr(self.rate_limit, scope) for scope in ("session", "overall")},
            "loop_breaker": self.loop_breaker,
        }
        keys = ("usd", "tokens", "percent", "requests", "stop_after")
        return {f"{name}.{key}" for name in tables for key in keys if getattr(tables[name], key, None) is not None}

    @model_validator(mode="after")
    def _check_cheaper_models(self) -> Self:
        actions = [budget.action for budget in self.budget.get_active_budgets().values()]
        has_downgrade = "downgrade" in (*actions, self.budget.quota.percent is not None and self.budget.quota.action)
        if (has_downgrade or self.cheaper.work or self.cheaper.lanes) and not self.cheaper.models:
            setting = 'action = "downgrade"' if has_downgrade else "[cheaper]"
            raise ValueError(f'{setting} needs a target model: add [cheaper.models] with "*" = "MODEL"')
        return self
