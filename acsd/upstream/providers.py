"""Capability tables for provider hosts and model families. In each table, the first matching row applies."""

import re
from dataclasses import dataclass
from functools import lru_cache

from acsd.config.presets import PRESETS
from acsd.wire.messages import CLAUDE_CALL_ID_PATTERN

HOUR = 3600
MIN_CACHE_TTL_SECONDS = 300  # no provider expires its cache sooner


@dataclass(frozen=True)
class Host:
    """The capabilities of the hosts whose name matches `pattern`."""

    pattern: str
    streams_usage_by_default: bool = False
    call_id_pattern: str | None = None  # overrides `Family.call_id_pattern`
    messages_base_path: str | None = None  # the base path of the Messages API, if it differs from the base URL's
    is_anthropic: bool = False  # supports context editing, reads attribution lines, accepts keys only in x-api-key
    supports_cache_control_on_chat: bool = False
    supports_breakpoints: bool = False
    supports_cache_key: bool = False


@dataclass(frozen=True)
class Family:
    """The caching and reasoning behavior of the models whose name matches `pattern`."""

    pattern: str
    cache_ttl_seconds: float = 24 * HOUR  # the maximum known TTL, unless a marker requests a longer one
    binds_reasoning: bool = False
    reasoning_field: str = ""
    call_id_pattern: str = r"(?s).+"
    needs_cache_control: bool = False  # nothing is cached without a `cache_control` marker
    hits_only_at_breakpoints: bool = False


_OPENAI_IDS = r"(?s).{1,40}"

HOSTS = (
    Host(r"api\.anthropic\.com", is_anthropic=True),
    Host(r"api\.openai\.com", call_id_pattern=_OPENAI_IDS, supports_breakpoints=True, supports_cache_key=True),
    Host(r".*\.openai\.azure\.com", call_id_pattern=_OPENAI_IDS),
    Host(r"api\.deepseek\.com", streams_usage_by_default=True, messages_base_path="/anthropic/v1"),
    Host(r"(.*\.)?openrouter\.ai", streams_usage_by_default=True, supports_cache_control_on_chat=True),
    Host(r"api\.moonshot\.(ai|cn)", messages_base_path="/anthropic/v1"),
    Host(r"open\.bigmodel\.cn|api\.z\.ai", messages_base_path="/api/anthropic/v1"),
    Host(r"api\.x\.ai", supports_cache_key=True),
    Host(r"(.*\.)?mistral\.ai", streams_usage_by_default=True, call_id_pattern=r"[a-zA-Z0-9]{9}"),
    Host(r".*"),
)


def _make_claude_family(pattern: str, binds_reasoning: bool) -> Family:
    return Family(
        pattern,
        MIN_CACHE_TTL_SECONDS,
        binds_reasoning,
        "",
        CLAUDE_CALL_ID_PATTERN,
        needs_cache_control=True,
        hits_only_at_breakpoints=True,
    )


FAMILIES = (
    # Before Fable 5.1 and the 5.5 models, thinking was not bound to the history.
    _make_claude_family(r"claude-(?:[23]\b|[a-z]+-4\b|[a-z]+-5(?![.-]\d\b))", binds_reasoning=False),
    _make_claude_family(r"claude", binds_reasoning=True),
    # Reasoning is bound to the history from GPT-6.2 on.
    Family(
        r"(?:^|/)gpt-(?:6\.(?:[2-9]|1\d)|[7-9])",
        binds_reasoning=True,
        call_id_pattern=_OPENAI_IDS,
        hits_only_at_breakpoints=True,
    ),
    Family(r"(?:^|/)gpt-(?:5\.[6-9]|6)", call_id_pattern=_OPENAI_IDS, hits_only_at_breakpoints=True),
    Family(r"(?:^|/)(?:gpt-|o\d|codex)", call_id_pattern=_OPENAI_IDS),
    Family(r"deepseek", cache_ttl_seconds=72 * HOUR, reasoning_field="reasoning_content"),
    Family(r"kimi", cache_ttl_seconds=HOUR, reasoning_field="reasoning_content"),
    Family(r"gemini-[3-9]", reasoning_field="extra_content"),
    Family(r"gemini|glm|qwen|grok|minimax|mistral|llama"),
    # For an unknown model, assume that editing the history invalidates signed reasoning.
    Family(r"", binds_reasoning=True),
)


@lru_cache(maxsize=256)
def get_host_traits(host: str) -> Host:
    """Return the capabilities of `host`, a host name or a preset name."""
    name = PRESETS[host].base_url.split("/")[2] if host in PRESETS else host
    return next(row for row in HOSTS if re.fullmatch(row.pattern, name))


@lru_cache(maxsize=256)
def get_model_family(model: str) -> Family:
    return next(row for row in FAMILIES if re.search(row.pattern, model.lower()))
