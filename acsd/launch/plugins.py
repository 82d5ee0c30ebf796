"""opencode and pi. They format requests according to the provider's URL, so a plugin reroutes them after that."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from acsd.config.document import Tree
from acsd.errors import UserError
from acsd.launch.launch import MCP_NAME, AcsdCommand, Launch, is_enabled, merge_trees, parse_settings, read_settings
from acsd.resources import get_resource_path

VERSION_TIMEOUT_SECONDS = 120

# pi recognizes these subcommands only as its first argument. None of them calls a model.
_PI_COMMANDS = ("install", "remove", "uninstall", "update", "list", "config", "auth", "mcp")
# The subcommands of opencode 2 that do not run a session in its shared background server.
_OPENCODE_2_COMMANDS = (
    *("upgrade", "update", "uninstall", "acp", "api", "debug", "auth", "mcp", "plugin", "models", "stats"),
    *("session", "service", "reload", "pair", "serve"),
)
_UNSUPPORTED_PROVIDERS = ("amazon-bedrock", "google-gemini-cli", "google-antigravity")


def prepare_opencode(launch: Launch) -> None:
    variable = "OPENCODE_CONFIG_CONTENT"
    settings = parse_settings(launch.environ.get(variable, ""), variable)
    subcommand = launch.arguments[0] if launch.arguments else ""
    if subcommand == "attach" or launch.get_option_values("--attach", "--server"):
        launch.bypass_reasons.append("the opencode server that this command connects to makes the calls.")
        return
    _check_provider(launch, launch.get_option_values("-m", "--model"))
    if _read_major_version(launch) < 2:
        if launch.has_flag("--pure") or is_enabled(launch.environ.get("OPENCODE_PURE")):
            launch.bypass_reasons.append("with --pure, opencode does not load acsd's plugin.")
        plugin = _write_plugin(launch, "export default async () => (installRerouting(), {});")
    else:
        # Version 2 loads only directories, and its shared server would not see this run's environment.
        plugin = _write_plugin(launch, 'export default { id: "acsd", setup: installSessionHooks };', "index.js").parent
        if subcommand not in _OPENCODE_2_COMMANDS and not launch.has_flag("--standalone"):
            launch.append_options("--standalone")
    plugins_key = "plugins" if "plugins" in settings else "plugin"
    settings[plugins_key] = [*settings.get(plugins_key, []), plugin.as_uri()]
    if launch.offers_mcp:
        settings = merge_trees(settings, {"mcp": {MCP_NAME: build_opencode_mcp_config(launch.acsd)}})
    launch.environ[variable] = json.dumps(settings)


def prepare_pi(launch: Launch) -> None:
    if launch.arguments and launch.arguments[0] in _PI_COMMANDS:
        return
    default_provider = read_settings(get_pi_directory(launch.environ) / "settings.json").get("defaultProvider", "")
    _check_provider(launch, launch.get_option_values("--provider", "--model") or [str(default_provider)])
    registration = ""
    if launch.offers_mcp and not any(map(launch.has_flag, ("--no-mcp", "--no-extensions", "-ne"))):
        registration = (
            f"pi.registerMcpServer?.({json.dumps(MCP_NAME)}, {json.dumps(build_pi_mcp_config(launch.acsd))});"
        )
    plugin = _write_plugin(launch, f"export default (pi) => {{ installRerouting(); {registration} }};")
    launch.arguments[:0] = ["--extension", str(plugin)]


def get_pi_directory(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("PI_CODING_AGENT_DIR") or "~/.pi/agent").expanduser()


def build_opencode_mcp_config(acsd: AcsdCommand) -> Tree:
    """Return opencode's entry for `acsd mcp`. With `codemode`, version 2 hides MCP tools from the request."""
    return {"type": "local", "command": [*acsd.command, "mcp"], "environment": acsd.env, "codemode": False}


def build_pi_mcp_config(acsd: AcsdCommand) -> Tree:
    """Return pi's entry for `acsd mcp`. Without `exposure`, pi hides MCP tools from the model."""
    return acsd.mcp_entry | {"exposure": "direct"}


def _check_provider(launch: Launch, selections: list[str]) -> None:
    """Report each of `selections`, a provider or `provider/model`, that has an API which acsd does not support."""
    for provider in {selection.partition("/")[0] for selection in selections}.intersection(_UNSUPPORTED_PROVIDERS):
        launch.bypass_reasons.append(f"acsd does not support the API of the provider {provider}.")


def _read_major_version(launch: Launch) -> int:
    """Run the program with --version. Raise UserError if it prints no version."""
    try:
        output = subprocess.run(
            [shutil.which(launch.program[0]) or launch.program[0], *launch.program[1:], "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=VERSION_TIMEOUT_SECONDS,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        output = b""
    if match := re.search(rb"(\d+)\.\d+\.\d+", output):
        return int(match[1])
    raise UserError(f"`{' '.join(launch.program)} --version` printed no version, which determines opencode's plugin")


def _write_plugin(launch: Launch, export_statement: str, name: str = "acsd.mjs") -> Path:
    """Write a plugin made of the run's settings, reroute.mjs and `export_statement`, and return its path."""
    run_settings = {
        "registrationUrl": launch.registration_url,
        "tokenFile": str(launch.token_file),
        "upstream": launch.upstream,
        "accessToken": launch.access_token,
        "hasBlockingBudget": launch.has_blocking_budget,
    }
    script = get_resource_path("launch/reroute.mjs").read_text(encoding="utf-8")
    return launch.write_temp_file(name, f"const run = {json.dumps(run_settings)};\n{script}\n{export_statement}\n")
