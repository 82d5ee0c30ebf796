"""The configuration schema and defaults. `config.example.toml` documents them, and a test checks that it matches."""

import ipaddress
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)

from acsd.config.presets import PRESETS
from acsd.config.recall import RecallTables
from acsd.config.replies import ReplyTables
from acsd.config.section import Section
from acsd.config.spending import SpendingTables


def _normalize_base_url(text: str) -> str:
    """Expand a preset name, or validate a URL and strip its fragment, trailing slash and /chat/completions."""
    if text.lower() in PRESETS:
        return PRESETS[text.lower()].base_url
    url = urlsplit(text.strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(f"expected a URL that starts with http:// or https://, or one of {', '.join(PRESETS)}")
    if url.username or url.password:
        raise ValueError("put credentials in api_key or headers, not in the URL")
    return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"), fragment="").geturl()


def _validate_variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", text):
        raise ValueError("expected the name of an environment variable, such as OPENAI_API_KEY, not the key itself")
    return text


def _validate_preset_name(text: str) -> str:
    if text not in PRESETS:
        raise ValueError(f"expected one of {', '.join(PRESETS)}")
    return text


def _validate_file_name(path: Path) -> Path:
    if path.name in ("", ".."):
        raise ValueError("expected a file name, not a directory")
    return path


BaseUrl = Annotated[str, AfterValidator(_normalize_base_url)]
VariableName = Annotated[str, AfterValidator(_validate_variable_name)]


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class UpstreamSettings(Section):
    base_url: BaseUrl | None = None
    api_key: SecretStr | None = None
    api_key_env: VariableName | None = None
    headers: dict[str, SecretStr] = {}
    behaves_like: Annotated[str, AfterValidator(_validate_preset_name)] | None = None


class ProviderSettings(UpstreamSettings):
    forward_client_key: bool = False


class RouteSettings(ProviderSettings):
    provider: str | None = None
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_route(cls, route: Any) -> Any:
        """Accept a bare provider name, and Agent Cache Stabilizer's `upstream` and `target_model` keys."""
        if isinstance(route, str):
            return {"provider": route}
        if isinstance(route, dict):
            route = dict(route)
            if isinstance(route.get("upstream"), dict):
                route |= route.pop("upstream")
            if "target_model" in route:
                route["model"] = route.pop("target_model")
        return route


class ModelSettings(Section):
    providers: dict[str, ProviderSettings] = {}
    routes: dict[str, RouteSettings] = {}

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        for name, provider in self.providers.items():
            if not provider.base_url:
                raise ValueError(f'provider "{name}" needs a base_url')
        for name, route in self.routes.items():
            if route.provider and route.provider not in self.providers:
                raise ValueError(f'route "{name}" names the provider "{route.provider}", which is not defined')
        return self


class PriceSettings(Section):
    input: NonNegativeFloat | None = None
    output: NonNegativeFloat | None = None
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None
    context_window: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.model_fields_set - {"context_window"} and None in (self.input, self.output):
            raise ValueError("both input and output are required")
        return self


class IdentitySettings(Section):
    openclaw_session_store: Path | None = None
    prefer_headers: list[str] = []
    sub_agent_session_pattern: str = "subagent:"
    forward_session_ids: bool = True


class SessionSettings(Section):
    sub_agent_mode: Literal["album", "passthrough"] = "album"
    sub_agent_ttl_minutes: PositiveFloat = 30
    keep_after_compaction: bool = True
    shape_claude_subscriptions: bool = False


class KeepAliveSettings(Section):
    enabled: bool = True


class WaterlineSettings(Section):
    policy: Literal["priced", "fixed"] = "priced"
    trim_trigger_tokens: PositiveInt = 320_000
    trim_target_tokens: PositiveInt = 200_000
    recent_full_tokens: NonNegativeInt = 120_000
    archive_qa_tokens: NonNegativeInt = 80_000
    archived_tool_prefix_chars: NonNegativeInt = 20
    trim_floor_tokens: NonNegativeInt = 48_000
    trim_bound_reasoning: bool | Literal["between_turns"] = "between_turns"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if "trim_target_tokens" in self.model_fields_set and self.trim_target_tokens > self.trim_trigger_tokens:
            raise ValueError(
                f"trim_target_tokens ({self.trim_target_tokens}) must not be above"
                f" trim_trigger_tokens ({self.trim_trigger_tokens})"
            )
        return self


class RuntimeSettings(Section):
    state_dir: Path | None = None
    log_dir: Path | None = None


class StateSettings(Section):
    enabled: bool = True
    file: Annotated[Path, AfterValidator(_validate_file_name)] | None = None


class LoggingSettings(Section):
    log_upstream_route: bool = False
    log_tool_chain_repair_details: bool = False
    fingerprint_on_every_request: bool = False
    fingerprint_on_cache_rate_below: Annotated[float, Field(ge=0, le=100)] = 0
    debug_dump_next: bool = False


class Config(RecallTables, ReplyTables, SpendingTables):
    """The root of the configuration. Each field is a TOML key or table."""

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 18801
    auth_token_env: VariableName | None = None
    allowed_hosts: list[str] = []
    request_timeout_ms: PositiveInt = 600_000
    mode: Literal["active", "observe"] = "active"
    upstream: UpstreamSettings = Field(default_factory=UpstreamSettings)
    models: ModelSettings = Field(default_factory=ModelSettings)
    clients: dict[str, BaseUrl] = {}
    prices: dict[str, PriceSettings] = {}
    identity: IdentitySettings = Field(default_factory=IdentitySettings)
    sessions: SessionSettings = Field(default_factory=SessionSettings)
    waterline: WaterlineSettings = Field(default_factory=WaterlineSettings)
    keep_alive: KeepAliveSettings = Field(default_factory=KeepAliveSettings)
    runtime: RuntimeSettings = Field(default_factory=RuntimeSettings)
    state: StateSettings = Field(default_factory=StateSettings)
    logging: LoggingSettings = Field(default_factory=LoggingSettings)

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if not is_loopback(self.host) and not self.auth_token_env:
            raise ValueError(f"host {self.host} is not a loopback address, so it needs auth_token_env")
        return self
