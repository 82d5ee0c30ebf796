"""Wire formats: parse each API's JSON into API-neutral entries, and serialize entries, requests and errors."""

from acsd.wire.endpoints import find_dialect
from acsd.wire.registry import DIALECTS

__all__ = ["DIALECTS", "find_dialect"]
