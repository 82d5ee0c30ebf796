"""Locates the configuration file and state directory, and parses the file into nested dicts without validation.

Commands that only contact the daemon need nothing more, so this module avoids slow imports.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from acsd.errors import UserError

Tree = dict[str, Any]

# The keys of these tables are user-defined names, which are not converted to snake case.
_USER_KEYED_TABLES = {"providers", "routes", "prices", "headers", "clients"}
_ACS_DEFAULTS: Tree = {
    "waterline": {"policy": "fixed"},
    "sessions": {"sub_agent_mode": "passthrough"},
    "identity": {"forward_session_ids": False},
}


def get_explicit_config_path(environ: Mapping[str, str] = os.environ) -> Path | None:
    """Return the absolute configuration path set in `environ`, or None if none is set."""
    explicit_path = environ.get("ACS_CONFIG") or environ.get("AGENT_CACHE_STABILIZER_CONFIG")
    return Path(explicit_path).expanduser().absolute() if explicit_path else None


def get_config_path(environ: Mapping[str, str] = os.environ) -> Path:
    return get_explicit_config_path(environ) or platformdirs.user_config_path("acsd", appauthor=False) / "config.toml"


def read_tree(path: Path) -> Tree:
    """Parse `path` as TOML, or convert it from Agent Cache Stabilizer's JSON. Raise UserError if that fails."""
    is_json = path.suffix.lower() == ".json"
    try:
        text = path.read_text(encoding="utf-8-sig")
        tree = json.loads(text) if is_json else tomllib.loads(text)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. `acsd config init` writes a new file.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8; save it again with that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must contain one JSON object")
    return _convert_acs_config(tree) if is_json else _remove_empty_values(tree)


def read_config_tree(environ: Mapping[str, str] = os.environ) -> Tree:
    """Parse the configuration file. A missing file yields {} at the default path, and UserError at an explicit one."""
    path = get_config_path(environ)
    return read_tree(path) if get_explicit_config_path(environ) or path.exists() else {}


def resolve_state_dir(environ: Mapping[str, str] = os.environ) -> Path:
    """Return the state directory: ACS_STATE_DIR, else `runtime.state_dir`, else the platform default."""
    if explicit_path := environ.get("ACS_STATE_DIR"):
        return Path(explicit_path).expanduser().absolute()
    path = get_config_path(environ)
    runtime = read_tree(path).get("runtime") if path.exists() else None
    if isinstance(runtime, dict) and isinstance(runtime.get("state_dir"), str):
        return resolve_relative_path(path, runtime["state_dir"])
    return get_default_state_dir()


def get_default_state_dir() -> Path:
    return platformdirs.user_state_path("acsd", appauthor=False)


def resolve_relative_path(config_path: Path, path: str | Path) -> Path:
    """Resolve `path` against the directory of `config_path`, so that it is independent of the working directory."""
    return config_path.parent / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)


def _remove_empty_values(tree: Tree) -> Tree:
    return {
        key: _remove_empty_values(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value not in ("", None)
    }


def _convert_to_snake_case(tree: Tree, preserve_keys: bool = False) -> Tree:
    converted = {}
    for key, value in tree.items():
        name = key if preserve_keys else re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", key).lower()
        is_user_keyed = not preserve_keys and name in _USER_KEYED_TABLES
        converted[name] = _convert_to_snake_case(value, is_user_keyed) if isinstance(value, dict) else value
    return converted


def _convert_acs_config(original: Tree) -> Tree:
    """Convert Agent Cache Stabilizer's configuration to acsd's keys, and apply its defaults."""
    tree = _convert_to_snake_case(_remove_empty_values(original))
    providers = tree["models"].get("providers") if isinstance(tree.get("models"), dict) else None
    if isinstance(providers, dict):
        # Drop providers with an empty URL: they are unused template entries.
        tree["models"]["providers"] = {n: p for n, p in providers.items() if not isinstance(p, dict) or "base_url" in p}
    for section, defaults in _ACS_DEFAULTS.items():
        if isinstance(tree.setdefault(section, {}), dict):
            tree[section] = defaults | tree[section]
    return tree
