"""Identifies the program that a command starts, and selects the function that routes it through acsd."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from urllib.parse import urlsplit

from acsd.launch import claude, codex, gemini, plugins, variables
from acsd.launch.launch import Launch, is_enabled

PREPARERS: dict[str, Callable[[Launch], None]] = {
    "claude": claude.prepare_claude,
    "codex": codex.prepare_codex,
    "opencode": plugins.prepare_opencode,
    "opencode2": plugins.prepare_opencode,
    "pi": plugins.prepare_pi,
    "gemini": gemini.prepare_gemini,
    "aider": variables.prepare_aider,
    "qwen": variables.prepare_qwen,
    "mini": variables.prepare_mini,
    "openclaw": partial(variables.prepare_self_configured, ".openclaw/openclaw.json"),
    "hermes": partial(variables.prepare_self_configured, ".hermes/config.yaml"),
    "cline": partial(variables.prepare_self_configured, ".cline/data/settings/providers.json"),
    "kilo": partial(variables.prepare_self_configured, ".config/kilo/kilo.json"),
    **dict.fromkeys(("amp", "auggie", "cursor-agent", "kiro-cli"), variables.prepare_hosted),
}

# The flags and the environment variable with which each agent keeps its conversation off the disk.
_EPHEMERAL_SWITCHES: dict[str, tuple[tuple[str, ...], str]] = {
    "claude": (("--no-session-persistence",), "CLAUDE_CODE_SKIP_PROMPT_HISTORY"),
    "codex": (("--ephemeral",), ""),
    "pi": (("--no-session",), ""),
    "qwen": (("--no-chat-recording", "--chat-recording=false"), ""),
}

_PACKAGE_RUNNERS = ("npx", "bunx", "pnpx", "uvx")
_PROGRAMS_BY_PACKAGE = {
    "@anthropic-ai/claude-code": "claude",
    "@openai/codex": "codex",
    "opencode-ai": "opencode",
    "@opencode/cli": "opencode",
    "@google/gemini-cli": "gemini",
    "@earendil-works/pi-coding-agent": "pi",
    "@qwen-code/qwen-code": "qwen",
    "mini-swe-agent": "mini",
}


def identify_program(command: Sequence[str]) -> tuple[str, int]:
    """Return the program's name, and the number of leading items of `command` that precede its arguments."""
    name = PurePath(command[0]).stem.lower()
    if name in _PACKAGE_RUNNERS:
        for count, argument in enumerate(command[1:], 2):
            if not argument.startswith("-"):
                package = re.sub(r"(?<=.)@.*", "", argument)
                return _PROGRAMS_BY_PACKAGE.get(package, package), count
    return name, 1


def is_ephemeral(name: str, launch: Launch) -> bool:
    """Return whether `launch` tells the program `name` not to save its conversation."""
    flags, variable = _EPHEMERAL_SWITCHES.get(name, ((), ""))
    return any(map(launch.has_flag, flags)) or is_enabled(launch.environ.get(variable))


def prepare_launch(name: str, launch: Launch) -> None:
    """Modify `launch` so that the program `name` sends its model calls through acsd."""
    PREPARERS.get(name, variables.prepare_generic)(launch)
    _add_to_no_proxy(launch.environ, urlsplit(launch.registration_url).hostname or "")


def _add_to_no_proxy(environ: dict[str, str], host: str) -> None:
    """Exempt `host` from any HTTP proxy, which cannot reach the local daemon and must not see plaintext API keys."""
    if any(environ.get(name) for name in environ if name.lower() in ("http_proxy", "https_proxy", "all_proxy")):
        no_proxy = environ.get("no_proxy") or environ.get("NO_PROXY")
        if no_proxy != "*":
            environ["no_proxy"] = environ["NO_PROXY"] = f"{no_proxy},{host}" if no_proxy else host
