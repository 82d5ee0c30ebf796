"""The persistent setup of each client, as `acsd connect` prints it. `setup_edits` has those that it can apply."""

import json
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import tomli_w

from acsd.config.document import Tree
from acsd.config.state_directory import TOKEN_HEADER
from acsd.errors import UserError
from acsd.launch.edits import Edit, apply_edit
from acsd.launch.setup_edits import APPLICABLE_SETUPS, build_opencode_setup
from acsd.launch.setup_target import MODEL_PLACEHOLDER, Setup, SetupStep, SetupTarget


def _make_json_step(file: str, tree: Tree) -> SetupStep:
    return SetupStep(f"Merge into {file}", json.dumps(tree, indent=2, ensure_ascii=False), file)


def _make_shell_step(*lines: str) -> SetupStep:
    return SetupStep("Run", "\n".join(lines))


def _make_export_step(**variables: str) -> SetupStep:
    return SetupStep(
        "Add to your shell's profile", "\n".join(f'export {name}="{value}"' for name, value in variables.items())
    )


def _build_qwen_steps(target: SetupTarget) -> list[SetupStep]:
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"generationConfig": {"customHeaders": {"x-session-id": "${session_id}"}}},
        "outboundCorrelation": {"allowDynamicHeaderValues": True},
        "mcpServers": target.mcp_servers,
    }
    return [
        _make_export_step(
            OPENAI_BASE_URL=target.base_url, OPENAI_API_KEY=target.format_key_reference("$%"), OPENAI_MODEL=target.model
        ),
        _make_json_step("~/.qwen/settings.json", settings),
    ]


def _build_hermes_steps(target: SetupTarget) -> list[SetupStep]:
    file = "~/.hermes/config.yaml"
    model = {"provider": "custom", "default": target.model, "base_url": target.base_url}
    model |= {"api_key": target.format_key_reference("${%}")}
    tables = {"model": model | {"context_length": target.window_tokens}, "mcp_servers": target.mcp_servers}
    lines = [
        line
        for name, table in tables.items()
        for line in (f"{name}:", *(f"  {key}: {json.dumps(value)}" for key, value in table.items()))
    ]
    return [SetupStep(f"Merge into {file}", "\n".join(lines), file)]


def _build_cline_steps(target: SetupTarget) -> list[SetupStep]:
    options = (
        f'--apikey "{target.format_key_reference("$%")}" --modelid {shlex.quote(target.model)}'
        f" --baseurl {target.base_url}"
    )
    return [
        _make_shell_step(f"cline auth --provider openai-compatible {options}"),
        _make_json_step("~/.cline/data/settings/cline_mcp_settings.json", {"mcpServers": target.mcp_servers}),
    ]


def _make_settings_form_step(target: SetupTarget, location: str, model: str) -> SetupStep:
    key = f"the value of {target.key_variable}" if target.key_variable else "unused"
    return SetupStep(f"In {location}, enter", f"Base URL  {target.base_url}\nAPI key   {key}\nModel     {model}")


def _build_roo_steps(target: SetupTarget) -> list[SetupStep]:
    return [
        _make_settings_form_step(target, "Roo Code's settings, for the provider OpenAI Compatible", target.model),
        _make_json_step(".roo/mcp.json", {"mcpServers": target.mcp_servers}),
    ]


def _build_openhands_steps(target: SetupTarget) -> list[SetupStep]:
    return [
        _make_settings_form_step(
            target, "the advanced LLM settings, or as arguments of the SDK's LLM", f"openai/{target.model}"
        ),
        SetupStep("Pass as the agent's mcp_config", json.dumps({"mcpServers": target.mcp_servers}, indent=2)),
    ]


def _build_litellm_steps(target: SetupTarget, model_variable: str) -> list[SetupStep]:
    model = {model_variable: f"openai/{target.model}"}
    return [
        _make_export_step(OPENAI_API_BASE=target.base_url, OPENAI_API_KEY=target.format_key_reference("$%"), **model)
    ]


def _build_manual_setup(build_steps: Callable[[SetupTarget], list[SetupStep]], target: SetupTarget) -> Setup:
    return Setup(steps=build_steps(target))


_MANUAL_STEPS: dict[str, Callable[[SetupTarget], list[SetupStep]]] = {
    "qwen": _build_qwen_steps,
    "hermes": _build_hermes_steps,
    "cline": _build_cline_steps,
    "roo": _build_roo_steps,
    "aider": lambda target: _build_litellm_steps(target, "AIDER_MODEL"),
    "mini": lambda target: _build_litellm_steps(target, "MSWEA_MODEL_NAME"),
    "openhands": _build_openhands_steps,
}
SETUPS: dict[str, Callable[[SetupTarget], Setup]] = {
    **APPLICABLE_SETUPS,
    "kilo": partial(build_opencode_setup, client="kilo"),
    **{name: partial(_build_manual_setup, build_steps) for name, build_steps in _MANUAL_STEPS.items()},
}
ALIASES = {
    "claude-code": "claude",
    "gemini-cli": "gemini",
    "opencode2": "opencode",
    "qwen-code": "qwen",
    "roo-code": "roo",
    "mini-swe-agent": "mini",
}
# The ledger's name for each client whose name differs.
AGENT_NAMES = {"claude": "claude-code", "gemini": "gemini-cli"}


def build_setup(client: str, target: SetupTarget, has_upstream: bool, is_applied: bool) -> Setup:
    """Return the setup of `client`, plus steps for a missing upstream, model name, API key or access token.

    If `is_applied` is set, a missing upstream or model name raises UserError instead.
    """
    setup, token_variable = SETUPS[client](target), target.config.auth_token_env
    if not setup.names_model:
        if is_applied and not has_upstream and all(edit.file != target.config_file for edit in setup.edits):
            raise UserError(f"{client} already calls acsd, which has no provider for it; pass --upstream")
        if token_variable:
            setup.steps.append(SetupStep(f"Have it send the value of {token_variable} in the header {TOKEN_HEADER}"))
        return setup
    has_model = target.model != MODEL_PLACEHOLDER
    if is_applied and not (has_upstream and has_model):
        options = ["--model NAME"] * (not has_model) + ["--upstream URL_OR_PRESET"] * (not has_upstream)
        raise UserError(f"acsd adds a provider to the settings of {client}, which needs {' and '.join(options)}")
    if not has_upstream:
        instruction = f"Name your provider, as a URL or a preset, in {target.config_file}"
        setup.steps.insert(0, SetupStep(instruction, '[upstream]\nbase_url = "openai"', str(target.config_file)))
    if not has_model:
        instruction = f"Replace {MODEL_PLACEHOLDER} above, or pass --model to fill in its name and context window"
        setup.steps.append(SetupStep(instruction))
    if target.key_variable and not token_variable:
        setup.steps.append(SetupStep(f"Set {target.key_variable} to your provider's key, which acsd forwards"))
    return setup


def format_edit_steps(edits: list[Edit], config_file: Path) -> Iterator[SetupStep]:
    """Yield the instructions for making `edits` by hand. Paths other than `config_file` are abbreviated with ~."""
    for file in dict.fromkeys(edit.file for edit in edits):
        is_in_home = file != config_file and file.is_relative_to(Path.home())
        name = f"~/{file.relative_to(Path.home()).as_posix()}" if is_in_home else str(file)
        file_edits = [edit for edit in edits if edit.file == file]
        if file.suffix == ".toml":
            for edit in file_edits:
                location = "at the top of" if len(edit.path) == 1 else "in"
                yield SetupStep(f"Set {location} {name}", tomli_w.dumps(edit.build_tree()).strip(), name)
        else:
            text = ""
            for edit in reversed(file_edits):  # each new key goes first
                text, _ = apply_edit(text, edit)
            yield SetupStep(f"Merge into {name}", text.strip(), name)
