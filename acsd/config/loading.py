"""Builds a validated, immutable Config from the file, the environment and the command line."""

import difflib
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from acsd.config import document
from acsd.config.document import Tree
from acsd.config.presets import PRESETS
from acsd.config.schema import Config
from acsd.errors import UserError

_PATH_SETTINGS = (("runtime", "state_dir"), ("runtime", "log_dir"), ("identity", "openclaw_session_store"))


@dataclass(frozen=True)
class ConfigSources:
    """The sources of settings. The command line overrides the environment, which overrides the file."""

    environ: Mapping[str, str]
    upstream: str | None = None

    @cached_property
    def path(self) -> Path:
        return document.get_config_path(self.environ)

    def load_config(self) -> Config:
        """Read, merge and validate the settings. Raise UserError if they are invalid."""
        tree = document.read_config_tree(self.environ)
        self._resolve_paths(tree)
        self._apply_overrides(tree)
        try:
            config = Config.model_validate(tree)
        except ValidationError as error:
            messages = [
                _format_validation_error(detail["type"], detail["loc"], detail["msg"]) for detail in error.errors()
            ]
            raise UserError(f"bad configuration ({self.path}): " + "; ".join(messages)) from None
        if config.auth_token_env and not self.environ.get(config.auth_token_env):
            raise UserError(f"auth_token_env is {config.auth_token_env}; set that variable to a long random string")
        return config

    def _resolve_paths(self, tree: Tree) -> None:
        for name, key in _PATH_SETTINGS:
            section = tree.get(name)
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = document.resolve_relative_path(self.path, section[key])

    def _apply_overrides(self, tree: Tree) -> None:
        for key in ("host", "port"):
            if value := self.environ.get(f"ACS_{key.upper()}"):
                tree[key] = value
        upstream, runtime = tree.setdefault("upstream", {}), tree.setdefault("runtime", {})
        if not isinstance(upstream, dict) or not isinstance(runtime, dict):
            return
        if directory := self.environ.get("ACS_STATE_DIR"):
            runtime["state_dir"] = Path(directory).expanduser().absolute()
        if base_url := self.environ.get("ACS_UPSTREAM_BASE_URL"):
            upstream["base_url"] = base_url
        if self.upstream:
            # Never send the file's credentials to a different provider selected by --upstream.
            if _normalize_upstream_url(upstream.get("base_url", self.upstream)) != _normalize_upstream_url(
                self.upstream
            ):
                upstream.clear()
            upstream["base_url"] = self.upstream
        if "api_key" in upstream or self.environ.get(str(upstream.get("api_key_env"))):
            return
        if key := self.environ.get("ACS_UPSTREAM_API_KEY", ""):
            upstream["api_key"] = key
        elif self.upstream and (preset := PRESETS.get(self.upstream.lower())):
            upstream.setdefault("api_key_env", preset.api_key_env)


def get_state_dir(config: Config) -> Path:
    return config.runtime.state_dir or document.get_default_state_dir()


def get_log_path(config: Config) -> Path:
    return (config.runtime.log_dir or get_state_dir(config)) / "acsd.log"


def get_database_path(config: Config) -> Path:
    """Return the database path. The suffix is always .db, so Agent Cache Stabilizer's JSON state is not overwritten."""
    return get_state_dir(config) / (config.state.file or Path("acsd")).expanduser().with_suffix(".db")


def _normalize_upstream_url(upstream: object) -> str:
    preset = PRESETS.get(str(upstream).lower())
    return preset.base_url if preset else str(upstream).rstrip("/")


def _format_validation_error(kind: str, location: Sequence[str | int], message: str) -> str:
    """Format one pydantic error. The invalid value is omitted, because it may be an API key."""
    name = ".".join(map(str, location))
    if kind == "extra_forbidden" and len(location) > 2 and str(location[-1])[:1].isdigit():
        *table, start, end = map(str, location)
        return f'unknown key {name}; a name with a dot needs quotes, as in {".".join(table)}."{start}.{end}"'
    if kind == "extra_forbidden":
        return f"unknown key {name}; did you mean {_find_closest_key(location)}?"
    message = message.removeprefix("Value error, ")
    return f"{name}: {message}" if name else message


def _find_closest_key(location: Sequence[str | int]) -> str:
    """Suggest a valid key for the unknown one at `location`: the same name in another table, or the closest match."""
    *parents, unknown_key = map(str, location)
    section: Any = Config
    for part in parents:
        is_table = typing.get_origin(section) is dict
        section = typing.get_args(section)[1] if is_table else _unwrap_optional(section.model_fields[part].annotation)
    if unknown_key not in section.model_fields and (
        matches := [key for key in _list_dotted_keys(Config) if key.split(".")[-1] == unknown_key]
    ):
        return matches[0] if "." in matches[0] else f"{matches[0]}, above the first [section]"
    closest_key = difflib.get_close_matches(unknown_key, section.model_fields, n=1, cutoff=0)[0]
    return ".".join([*parents, closest_key])


def _list_dotted_keys(section: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(name)
        inner = _unwrap_optional(field.annotation)
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            keys += [f"{name}.{key}" for key in _list_dotted_keys(inner)]
    return keys


def _unwrap_optional(annotation: Any) -> Any:
    """Return X for the annotation `X | None`, and any other annotation unchanged."""
    return typing.get_args(annotation)[0] if isinstance(annotation, types.UnionType) else annotation
