"""The base class of all configuration tables."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable table that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)
