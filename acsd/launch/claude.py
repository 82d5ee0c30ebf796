"""Claude Code. The `env` in its settings overrides the environment, so acsd's URL is passed in --settings."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from acsd.config.document import Tree
from acsd.config.presets import PRESETS
from acsd.config.state_directory import TOKEN_HEADER
from acsd.errors import UserError
from acsd.launch.gemini import get_vertex_url
from acsd.launch.launch import (
    MCP_NAME,
    Launch,
    find_project_root,
    get_table,
    is_enabled,
    merge_trees,
    parse_settings,
    read_settings,
    read_text,
)

BASE_URL_VARIABLE = "ANTHROPIC_BASE_URL"
# Unless this is set, Claude Code assumes a smaller window and disables features at a non-Anthropic base URL.
FIRST_PARTY_VARIABLE = "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL"
RECALL_TOOL = f"mcp__{MCP_NAME}__recall"
RECAP_ARGUMENTS = ("hook", "session-start")

_HEADERS_VARIABLE = "ANTHROPIC_CUSTOM_HEADERS"
_UNSUPPORTED_CLOUDS = ("MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")


class Endpoint(NamedTuple):
    """The provider that Claude Code is configured for."""

    variable: str  # holds its base URL
    upstream: str
    proxy_suffix: str = ""  # appended to acsd's URL to form the variable's value

    def build_overrides(self, proxy_url: str, upstream: str) -> dict[str, str]:
        """Return the variables that send calls to `proxy_url`, which forwards them to `upstream`."""
        is_first_party = upstream in (PRESETS["anthropic"].base_url, "anthropic")
        return {self.variable: proxy_url + self.proxy_suffix} | ({FIRST_PARTY_VARIABLE: "1"} if is_first_party else {})


def find_endpoint(env: Tree) -> Endpoint:
    """Return the provider that the variables `env` select. Raise UserError if acsd does not support its API."""
    for variable in (f"CLAUDE_CODE_USE_{cloud}" for cloud in _UNSUPPORTED_CLOUDS):
        if is_enabled(env.get(variable)):
            raise UserError(f"with {variable}, Claude Code calls a cloud provider's API, which acsd does not support")

    def make_endpoint(variable: str, default_url: str, upstream_suffix: str = "", proxy_suffix: str = "") -> Endpoint:
        return Endpoint(variable, str(env.get(variable) or default_url).rstrip("/") + upstream_suffix, proxy_suffix)

    if is_enabled(env.get("CLAUDE_CODE_USE_BEDROCK")):
        if not (env.get("AWS_BEARER_TOKEN_BEDROCK") or is_enabled(env.get("CLAUDE_CODE_SKIP_BEDROCK_AUTH"))):
            raise UserError(
                "with CLAUDE_CODE_USE_BEDROCK, acsd needs AWS_BEARER_TOKEN_BEDROCK: it cannot forward signed requests"
            )
        region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"
        return make_endpoint("ANTHROPIC_BEDROCK_BASE_URL", f"https://bedrock-runtime.{region}.amazonaws.com")
    if is_enabled(env.get("CLAUDE_CODE_USE_VERTEX")):
        if any(name.startswith("VERTEX_REGION_") for name in env) and not env.get("ANTHROPIC_VERTEX_BASE_URL"):
            raise UserError("acsd forwards to one Vertex region; unset VERTEX_REGION_*, and set CLOUD_ML_REGION")
        vertex_url = get_vertex_url(env.get("CLOUD_ML_REGION") or "us-east5")
        return make_endpoint("ANTHROPIC_VERTEX_BASE_URL", f"{vertex_url}/v1", proxy_suffix="/v1")
    if is_enabled(env.get("CLAUDE_CODE_USE_FOUNDRY")):
        if not env.get("ANTHROPIC_FOUNDRY_BASE_URL"):
            raise UserError("with CLAUDE_CODE_USE_FOUNDRY, acsd needs the address in ANTHROPIC_FOUNDRY_BASE_URL")
        return make_endpoint("ANTHROPIC_FOUNDRY_BASE_URL", "", "/v1")
    return make_endpoint(BASE_URL_VARIABLE, PRESETS["anthropic"].base_url.removesuffix("/v1"), "/v1")


def get_user_files(environ: Mapping[str, str]) -> tuple[Path, Path]:
    """Return the paths of the user's settings file and of the state file, which also lists MCP servers."""
    directory = environ.get("CLAUDE_CONFIG_DIR")
    return Path(directory or Path.home() / ".claude") / "settings.json", Path(directory or Path.home()) / ".claude.json"


def build_hook(matcher: str, command: str) -> Tree:
    return {"matcher": matcher, "hooks": [{"type": "command", "command": command}]}


def prepare_claude(launch: Launch) -> None:
    """Route Claude Code through acsd. Raise UserError if acsd does not support its provider's API."""
    cli_settings = _pop_settings_option(launch)
    env = merge_trees(launch.environ, *_read_settings_environments(launch), get_table(cli_settings, "env"))
    endpoint = find_endpoint(env)
    upstream = launch.upstream or endpoint.upstream
    env_overrides = endpoint.build_overrides(launch.get_proxy_url(upstream), upstream)
    if launch.access_token:
        env_overrides[_HEADERS_VARIABLE] = (
            f"{env.get(_HEADERS_VARIABLE, '')}\n{TOKEN_HEADER}: {launch.access_token}".lstrip()
        )
    launch.environ |= env_overrides
    settings = merge_trees(cli_settings, {"env": env_overrides})
    # Hooks of all settings files run. If `acsd connect` has added this one, the recap must not be inserted twice.
    if " ".join(RECAP_ARGUMENTS) not in read_text(get_user_files(launch.environ)[0]):
        hooks = get_table(cli_settings, "hooks").get("SessionStart", [])
        recap_hook = build_hook("compact", launch.acsd.format_shell_command(*RECAP_ARGUMENTS))
        settings = merge_trees(settings, {"hooks": {"SessionStart": [*hooks, recap_hook]}})
    if launch.offers_mcp and not launch.has_flag("--strict-mcp-config"):
        allowed_tools = [*get_table(cli_settings, "permissions").get("allow", []), RECALL_TOOL]
        settings = merge_trees(settings, {"permissions": {"allow": allowed_tools}})
        # Without the equals sign, this variadic option would also consume the prompt.
        launch.arguments.insert(0, f"--mcp-config={json.dumps({'mcpServers': {MCP_NAME: launch.acsd.mcp_entry}})}")
    # A background session outlives the temporary file, so a file is used only to hide secrets from `ps`.
    text = json.dumps(settings)
    launch.arguments.insert(
        0,
        f"--settings={launch.write_temp_file('settings.json', text) if cli_settings or launch.access_token else text}",
    )


def _pop_settings_option(launch: Launch) -> Tree:
    """Remove the user's --settings and return its content, to be merged: Claude Code reads only one such option."""
    *_, text = "{}", *launch.pop_option("--settings")
    if text.lstrip().startswith("{"):
        return parse_settings(text, "--settings")
    if not Path(text).is_file():
        raise UserError(f"there is no settings file {text}")
    return read_settings(Path(text))


def _read_settings_environments(launch: Launch) -> list[Tree]:
    """Return the `env` table of each settings file, in increasing order of precedence.

    Raise UserError if an untrusted project sets the base URL.
    """
    user_file, state_file = get_user_files(launch.environ)
    state = read_settings(state_file)
    files = [
        ("user", user_file),
        ("project", Path.cwd() / ".claude/settings.json"),
        ("local", Path.cwd() / ".claude/settings.local.json"),
        ("local", find_project_root() / ".claude/settings.local.json"),
    ]
    *_, sources = "user,project,local", *launch.get_option_values("--setting-sources")
    environments = [get_table(state, "env")]
    for path in (path for source, path in files if source in sources):
        environments.append(get_table(read_settings(path), "env"))
        # Claude Code lets only a trusted project redirect the user's API key. acsd must not bypass that check.
        url_variable = next((name for name in environments[-1] if re.fullmatch(r"ANTHROPIC_\w*BASE_URL", name)), None)
        if url_variable and path != user_file and not launch.upstream and not _is_trusted(state):
            raise UserError(
                f"{path} sets {url_variable}, and Claude Code does not trust this directory yet."
                " Start `claude` here once, or name the provider with `acsd run --upstream`."
            )
    return environments


def _is_trusted(state: Tree) -> bool:
    directories = (Path.cwd(), find_project_root())
    return any(
        get_table(state, "projects", directory.as_posix()).get("hasTrustDialogAccepted") for directory in directories
    )
