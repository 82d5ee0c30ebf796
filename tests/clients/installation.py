"""Installs a pinned version of each client in a separate directory outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

INSTALL_DIRECTORY = Path(os.environ.get("ACSD_CLIENTS_DIR") or user_cache_path("acsd-clients")).absolute()
NODE_MAJOR = 26

# Install scripts are disabled, so native executables come from the platform-specific packages.
NODE_CLIENTS = {
    "claude": ("@anthropic-ai/claude-code@2.1.358", "@anthropic-ai/claude-code-linux-*/claude"),
    "codex": ("@openai/codex@0.177.4", ".bin/codex"),
    "opencode": ("opencode-ai@1.19.5", "opencode-linux-*/bin/opencode"),
    "opencode2": ("@opencode/cli@2.2.5", "@opencode/cli-linux-*/bin/opencode"),
    "gemini": ("@google/gemini-cli@0.72.0", ".bin/gemini"),
    "pi": ("@earendil-works/pi-coding-agent@1.11.0", ".bin/pi"),
    "openclaw": ("openclaw@2026.9.6", ".bin/openclaw"),
    "qwen": ("@qwen-code/qwen-code@0.24.4", ".bin/qwen"),
    "cline": ("cline@3.0.76", "@cline/cli-linux-*/bin/cline"),
}
PYTHON_CLIENTS = {"aider": "aider-chat==0.86.2", "hermes": "hermes-agent==0.19.0", "mini": "mini-swe-agent==2.4.6"}


def find_executable(name):
    if name in PYTHON_CLIENTS:
        return INSTALL_DIRECTORY / name / "bin" / name
    return min((INSTALL_DIRECTORY / name / "node_modules").glob(NODE_CLIENTS[name][1]), key=lambda path: len(str(path)))


def get_search_path():
    return f"{INSTALL_DIRECTORY / 'node/bin'}{os.pathsep}{os.environ['PATH']}"


def install_clients():
    _install_node()
    for name, (package, _) in NODE_CLIENTS.items():
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefix", INSTALL_DIRECTORY / name]
        _install_once(name, package, ["npm", "install", *options, package])
    for name, package in PYTHON_CLIENTS.items():
        venv_command = [sys.executable, "-m", "venv", INSTALL_DIRECTORY / name]
        _install_once(name, package, venv_command, [INSTALL_DIRECTORY / name / "bin/pip", "install", "-q", package])


def _install_node():
    node = shutil.which("node", path=get_search_path())
    if node and int(subprocess.check_output([node, "--version"])[1:].split(b".")[0]) >= NODE_MAJOR:
        return
    if not shutil.which("micromamba"):
        raise SystemExit(f"The clients need Node {NODE_MAJOR} or later on PATH, or micromamba to install it with.")
    package = f"nodejs={NODE_MAJOR}"
    _install_once(
        "node",
        package,
        ["micromamba", "create", "-y", "-q", "-p", INSTALL_DIRECTORY / "node", "-c", "conda-forge", package],
    )


def _install_once(name, package, *commands):
    """Run `commands`, unless the stamp file of `name` shows that `package` is installed."""
    stamp_file = INSTALL_DIRECTORY / name / "installed"
    if not stamp_file.exists() or stamp_file.read_text() != package:
        print(f"Installing {package} in {stamp_file.parent}", flush=True)
        for command in commands:
            subprocess.run(command, check=True, env=os.environ | {"PATH": get_search_path()})
        stamp_file.write_text(package)
