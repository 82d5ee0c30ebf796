"""The [cache] table, which configures the reply cache."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from acsd.config.section import Section

Scope = Literal["questions", "temperature_zero", "all"]


class SemanticSettings(Section):
    enabled: bool = False
    shadow: bool = False
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.95
    verifier_threshold: Annotated[float, Field(gt=0, le=1)] = 0.95
    embedder: Annotated[str, Field(min_length=1)] = "Xenova/all-MiniLM-L6-v2"
    verifier: Annotated[str, Field(min_length=1)] = "cross-encoder/nli-MiniLM2-L6-H768"


class CacheSettings(Section):
    enabled: bool = True
    scope: Scope = "questions"
    ttl_minutes: PositiveFloat = 60
    max_mb: Annotated[float, Field(gt=0, le=1e6)] = 256
    semantic: SemanticSettings = Field(default_factory=SemanticSettings)

    @property
    def is_configured(self) -> bool:
        """Whether the user has asked for the cache, rather than left it enabled by default."""
        return bool(self.model_fields_set & {"enabled", "scope"}) or self.semantic.enabled

    @property
    def ttl_seconds(self) -> float:
        return self.ttl_minutes * 60

    @property
    def max_bytes(self) -> int:
        return int(self.max_mb * 1e6)


class ReplyTables(Section):
    """A base class of `Config`."""

    cache: CacheSettings = Field(default_factory=CacheSettings)
