"""The [recall] and [retention] tables."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from acsd.config.section import Section


class RecallSettings(Section):
    enabled: bool = False
    scope: Literal["album", "credential"] = "album"
    max_snippets: Annotated[int, Field(ge=1, le=20)] = 3
    snippet_chars: Annotated[int, Field(ge=40, le=4000)] = 400
    retriever: str | None = None
    timeout_ms: PositiveInt = 500


class RetentionSettings(Section):
    """Limits on stored history. Zero disables a limit."""

    max_idle_days: NonNegativeFloat = 90
    max_megabytes: NonNegativeFloat = 2000


class RecallTables(Section):
    """A base class of `Config`."""

    recall: RecallSettings = Field(default_factory=RecallSettings)
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
