"""Codex. Only the provider's base URL is overridden, because sign-in and saved sessions are keyed by provider."""

import json
import tomllib
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

from acsd.config.document import Tree
from acsd.config.presets import PRESETS
from acsd.config.state_directory import TOKEN_HEADER
from acsd.errors import UserError
from acsd.launch.launch import MCP_NAME, AcsdCommand, Launch, get_table, merge_trees, read_settings

_SYSTEM_SETTINGS = Path("/etc/codex/config.toml")
_LOCAL_PORTS = {"ollama": "11434", "lmstudio": "1234"}
_TOKEN_VARIABLE = "ACS_RUN_TOKEN"


def prepare_codex(launch: Launch) -> None:
    """Route Codex through acsd. Raise UserError if its provider has no base URL to override."""
    settings = _load_settings(launch)
    provider = settings.get("model_provider", "openai")
    if launch.has_flag("--oss"):
        *_, provider = settings.get("oss_provider", "ollama"), *launch.get_option_values("--local-provider")
    if launch.arguments[:1] == ["cloud"] or launch.get_option_values("--remote"):
        launch.bypass_reasons.append("this Codex session runs on another server.")
    overrides = {}
    if provider in _LOCAL_PORTS:
        port = launch.environ.get("CODEX_OSS_PORT") or _LOCAL_PORTS[provider]
        base_url = launch.environ.get("CODEX_OSS_BASE_URL") or f"http://localhost:{port}/v1"
        launch.environ["CODEX_OSS_BASE_URL"] = f"{launch.get_proxy_url(base_url)}/v1"
    else:
        overrides = _build_provider_overrides(launch, settings, provider)
    launch.environ |= build_shell_function(launch.acsd)
    if launch.offers_mcp:
        server = flatten_tree(build_mcp_config(launch.acsd))
        overrides |= {f"mcp_servers.{MCP_NAME}.{key}": value for key, value in server.items()}
    launch.append_options(*(f"--config={key}={format_toml_value(value)}" for key, value in overrides.items()))


def build_mcp_config(acsd: AcsdCommand) -> Tree:
    """Return Codex's entry for `acsd mcp`.

    A stub can name only a tool that is in the request, so the tools are neither deferred nor nested in code mode.
    Codex waits only for a required server; tools that appeared in a later request would invalidate the cache.
    """
    return acsd.mcp_entry | {"omit_tools_from": ["deferred", "code_mode"], "required": True, "startup_timeout_sec": 60}


def build_shell_function(acsd: AcsdCommand) -> dict[str, str]:
    """Return the variable that defines `acsd` as a bash function. Codex uses login shells, which may reset PATH."""
    return {"BASH_FUNC_acsd%%": f'() {{ {acsd.format_shell_command()} "$@"; }}'}


def flatten_tree(tree: Tree) -> Tree:
    """Flatten nested tables into one dict with dotted keys."""
    flat: Tree = {}
    for name, value in tree.items():
        flat |= (
            {f"{name}.{key}": v for key, v in flatten_tree(value).items()} if isinstance(value, dict) else {name: value}
        )
    return flat


def format_toml_value(value: object) -> str:
    """Format a string, boolean or list as inline TOML. JSON has the same syntax, except for non-ASCII escapes."""
    return json.dumps(value, ensure_ascii=False)


def get_config_directory(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("CODEX_HOME") or Path.home() / ".codex")


def _build_provider_overrides(launch: Launch, settings: Tree, provider: str) -> Tree:
    openai_url = PRESETS["openai"].base_url
    provider_table = get_table(settings, "model_providers", provider)
    if provider == "openai":
        proxy_url = f"{launch.get_proxy_url(settings.get('openai_base_url') or openai_url)}/v1"
        if not launch.access_token:
            return {"openai_base_url": proxy_url}
        # The built-in provider does not accept extra headers, so define an equivalent one.
        provider, provider_table = "acsd", {"name": "OpenAI", "base_url": proxy_url, "requires_openai_auth": True}
    elif provider_table and "aws" not in provider_table:
        provider_table = {"base_url": f"{launch.get_proxy_url(provider_table.get('base_url') or openai_url)}/v1"}
    else:
        raise UserError(f"acsd cannot proxy Codex's provider {provider!r}, which has no base_url")
    if launch.access_token:
        launch.environ[_TOKEN_VARIABLE] = launch.access_token
        provider_table["env_http_headers"] = {TOKEN_HEADER: _TOKEN_VARIABLE}
    return flatten_tree({"model_provider": provider, "model_providers": {provider: provider_table}})


def _load_settings(launch: Launch) -> Tree:
    """Merge the system, user, profile and command-line settings. Project files cannot set a provider."""
    home = get_config_directory(launch.environ)
    files = [] if launch.has_flag("--ignore-user-config") else [home / "config.toml"]
    files += [home / f"{profile}.config.toml" for profile in launch.get_option_values("-p", "--profile")]
    overrides = map(_parse_override, launch.get_option_values("-c", "--config"))
    return merge_trees(*map(read_settings, [_SYSTEM_SETTINGS, *files]), *overrides)


def _parse_override(text: str) -> Tree:
    """Parse a `dotted.key=value` option into nested tables. A value that is not valid TOML is a string."""
    key, _, literal = text.partition("=")
    try:
        value = tomllib.loads(f"value = {literal}")["value"]
    except ValueError:
        value = literal.strip().strip("\"'")
    tree: Tree = reduce(lambda inner, name: {name: inner}, reversed(key.strip().split(".")), value)
    return tree
