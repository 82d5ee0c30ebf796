"""The setups that `acsd connect --apply` can make, as key-level edits.

A client keeps its provider: the provider's URL moves to acsd's [clients] table, and the client calls /run/NAME.
"""

import re
from collections.abc import Callable
from urllib.parse import urlsplit

from acsd.config.document import Tree
from acsd.config.presets import PRESETS
from acsd.config.schema import is_loopback
from acsd.errors import UserError
from acsd.launch import claude, codex, gemini, plugins, url_settings
from acsd.launch.edits import Edit, get_value
from acsd.launch.launch import MCP_NAME
from acsd.launch.setup_target import MAX_OUTPUT_TOKENS, MODEL_PLACEHOLDER, Setup, SetupStep, SetupTarget
from acsd.launch.url_settings import UrlSetting


def is_acsd_url(url: str, acsd_url: str) -> bool:
    parts, acsd_parts = urlsplit(url), urlsplit(acsd_url)
    is_same_host = parts.hostname == acsd_parts.hostname or is_loopback(parts.hostname or "")
    return is_same_host and parts.netloc.endswith(f":{acsd_parts.port}")


def _register_client(target: SetupTarget, client: str, current_url: str, model_prefix: str = "") -> tuple[str, Setup]:
    """Return the acsd URL for `client`, without /v1, and a setup that forwards it to `current_url` or --upstream.

    If `current_url` is acsd itself, the provider is the one that acsd uses for `model_prefix`.
    """
    upstream = target.upstream or current_url
    if is_acsd_url(upstream, target.url):
        provider = target.config.models.providers.get(model_prefix)
        forwarded_url = provider.base_url if provider and provider.forward_client_key else None
        if not (upstream := target.config.clients.get(client) or forwarded_url or ""):
            return target.url, Setup(names_model=False)
    if upstream not in PRESETS and not re.fullmatch(r"https?://[^@?{}\s]+", upstream):
        raise UserError(
            f"the provider of {client} must be a preset, or a URL with no variable, password or query; pass --upstream"
        )
    edit = Edit(target.config_file, ("clients", client), upstream)
    return f"{target.url}/run/{client}", Setup([edit], names_model=False)


def _build_claude_setup(target: SetupTarget) -> Setup:
    file, state_file = claude.get_user_files(target.environ)
    endpoint, acsd = url_settings.find_claude_endpoint(target.environ, target.read_tree), target.acsd
    url, setup = _register_client(target, "claude", endpoint.upstream, "claude")
    upstream = setup.edits[0].value if setup.edits else ""
    hooks = (
        claude.build_hook("compact", acsd.format_shell_command(*claude.RECAP_ARGUMENTS)),
        # Claude Code retries a refused connection for minutes without any output.
        claude.build_hook("startup|resume", acsd.format_shell_command("service", "start")),
    )
    setup.edits += [
        *(Edit(file, ("env", name), value) for name, value in endpoint.build_overrides(url, upstream).items()),
        Edit(file, ("permissions", "allow"), claude.RECALL_TOOL, is_item=True),
        *(Edit(file, ("hooks", "SessionStart"), hook, is_item=True) for hook in hooks),
        Edit(state_file, ("mcpServers", MCP_NAME), acsd.mcp_entry),
    ]
    if target.sets_status_line:
        status_line = {"type": "command", "command": acsd.format_shell_command("statusline")}
        setup.edits.append(Edit(file, ("statusLine",), status_line))
    else:
        instruction = "Optionally, show the cost and budget in Claude Code's status line with `acsd statusline`"
        setup.steps.append(SetupStep(instruction, "acsd connect claude --apply --statusline"))
    return setup


def _build_codex_setup(target: SetupTarget) -> Setup:
    file, path, current_url = url_settings.find_codex_url(target.environ, target.read_tree)
    if not current_url:
        raise UserError(f"{file} has no {'.'.join(path)} to redirect; use `acsd run -- codex`")
    url, setup = _register_client(target, "codex", current_url, "gpt")
    mcp_config = codex.build_mcp_config(target.acsd)
    setup.edits += [Edit(file, path, f"{url}/v1"), Edit(file, ("mcp_servers", MCP_NAME), mcp_config)]
    return setup


def _build_gemini_setup(target: SetupTarget) -> Setup:
    env_file, (variable,), current_url = url_settings.find_gemini_url(target.environ, target.read_tree)
    if not current_url:
        raise UserError(gemini.SIGN_IN_PROBLEM)
    url, setup = _register_client(target, "gemini", current_url, "gemini")
    file = gemini.get_config_directory(target.environ) / "settings.json"
    auth_type = gemini.API_KEY_AUTH if variable == gemini.BASE_URL_VARIABLE else gemini.VERTEX_AUTH
    setup.edits += [
        Edit(env_file, (variable,), url),
        Edit(file, url_settings.GEMINI_AUTH_PATH, auth_type),  # see `gemini.pin_auth_type`
        Edit(file, ("mcpServers", MCP_NAME), target.acsd.mcp_entry),
    ]
    if target.environ.get(variable):
        instruction = f"Your shell's {variable} overrides {env_file}, so change it"
    else:
        instruction = f"Gemini CLI ignores {env_file} in untrusted directories and those with their own .env file"
        instruction += ", so also add to your shell's profile"
    setup.steps.append(SetupStep(instruction, f'export {variable}="{url}"'))
    return setup


def _redirect_provider(target: SetupTarget, client: str, setting: UrlSetting) -> Setup | None:
    """Return a setup that redirects the client's provider, or None if its URL is unknown or --model adds another."""
    if not setting.url or target.model != MODEL_PLACEHOLDER:
        return None
    url, setup = _register_client(target, client, setting.url)
    # pi and OpenClaw add /v1 themselves for the Messages API.
    is_messages_api = get_value(target.read_tree(setting.file), (*setting.path[:-1], "api")) == "anthropic-messages"
    setup.edits.append(Edit(setting.file, setting.path, url if is_messages_api else f"{url}/v1"))
    return setup


def _start_new_provider(target: SetupTarget, client: str) -> tuple[str, Setup]:
    """Return the base URL for a new provider in `client`, and a setup that registers --upstream if it is set."""
    url, setup = _register_client(target, client, target.upstream) if target.upstream else (target.url, Setup())
    setup.names_model = True
    return f"{url}/v1", setup


def build_opencode_setup(target: SetupTarget, client: str = "opencode") -> Setup:
    setting = url_settings.find_opencode_url(target.environ, target.read_tree, client)
    file = setting.file
    if not (setup := _redirect_provider(target, client, setting)):
        base_url, setup = _start_new_provider(target, client)
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": base_url, "apiKey": target.format_key_reference("{env:%}")},
            "models": {target.model: {"limit": {"context": target.window_tokens, "output": MAX_OUTPUT_TOKENS}}},
        }
        setup.edits += [Edit(file, ("provider", "acsd"), provider), Edit(file, ("model",), f"acsd/{target.model}")]
    setup.edits.append(Edit(file, ("mcp", MCP_NAME), plugins.build_opencode_mcp_config(target.acsd)))
    return setup


def _build_pi_setup(target: SetupTarget) -> Setup:
    directory = plugins.get_pi_directory(target.environ)
    models_file, settings_file = directory / "models.json", directory / "settings.json"
    if not (setup := _redirect_provider(target, "pi", url_settings.find_pi_url(target.environ, target.read_tree))):
        base_url, setup = _start_new_provider(target, "pi")
        setup.edits += [
            Edit(models_file, ("providers", "acsd"), _build_pi_provider(target, base_url)),
            Edit(settings_file, ("defaultProvider",), "acsd"),
            Edit(settings_file, ("defaultModel",), target.model),
        ]
    setup.edits.append(Edit(directory / "mcp.json", ("mcpServers", MCP_NAME), plugins.build_pi_mcp_config(target.acsd)))
    return setup


def _build_openclaw_setup(target: SetupTarget) -> Setup:
    setting = url_settings.find_openclaw_url(target.environ, target.read_tree)
    file = setting.file
    if not (setup := _redirect_provider(target, "openclaw", setting)):
        model_path = url_settings.get_openclaw_model_path(target.read_tree(file))
        base_url, setup = _start_new_provider(target, "openclaw")
        setup.edits += [
            Edit(file, ("models", "providers", "acsd"), _build_pi_provider(target, base_url)),
            Edit(file, model_path, f"acsd/{target.model}"),
        ]
    setup.edits.append(Edit(file, ("mcp", "servers", MCP_NAME), target.acsd.mcp_entry))
    return setup


def _build_pi_provider(target: SetupTarget, base_url: str) -> Tree:
    model = {
        "id": target.model,
        "name": target.model,
        "contextWindow": target.window_tokens,
        "maxTokens": MAX_OUTPUT_TOKENS,
        "compat": {"sendSessionAffinityHeaders": True},
    }
    key_reference = target.format_key_reference("${%}")
    return {"baseUrl": base_url, "api": "openai-completions", "apiKey": key_reference, "models": [model]}


APPLICABLE_SETUPS: dict[str, Callable[[SetupTarget], Setup]] = {
    "claude": _build_claude_setup,
    "codex": _build_codex_setup,
    "gemini": _build_gemini_setup,
    "opencode": build_opencode_setup,
    "openclaw": _build_openclaw_setup,
    "pi": _build_pi_setup,
}
