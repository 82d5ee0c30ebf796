"""Finds session logs: in a directory, or where each agent keeps them."""

import re
from collections.abc import Mapping
from pathlib import Path

# The variable that moves an agent's directory, its default under the home directory, and the logs' patterns in it.
_LOG_LOCATIONS = (
    ("CLAUDE_CONFIG_DIR", ".claude", ("projects",)),
    ("XDG_CONFIG_HOME", ".config", ("claude/projects",)),
    ("CODEX_HOME", ".codex", ("sessions", "archived_sessions")),
    ("XDG_DATA_HOME", ".local/share", ("opencode/opencode*.db",)),
    ("GEMINI_CLI_HOME", "", (".gemini/tmp/*/chats",)),
    ("PI_CODING_AGENT_DIR", ".pi/agent", ("sessions",)),
    ("OPENCLAW_STATE_DIR", ".openclaw", ("agents/*/sessions",)),
)
# OpenClaw appends a suffix to the log of a session that was reset or deleted.
_LOG_NAME = re.compile(r".*\.jsonl?(?:\.(?:reset|deleted)\..*)?(?:\.gz|\.zst)?|opencode.*\.db")


def find_agent_locations(environ: Mapping[str, str], home: Path) -> list[Path]:
    """Return the existing directories and databases in which the supported agents keep their logs."""
    return [
        path
        for variable, default, patterns in _LOG_LOCATIONS
        for pattern in patterns
        for path in sorted((Path(environ[variable]) if environ.get(variable) else home / default).glob(pattern))
    ]


def list_log_files(directory: Path) -> list[Path]:
    """Return the files under `directory` that may be logs, oldest first, so that an original precedes its fork."""
    paths = [path for path in directory.rglob("*") if _LOG_NAME.fullmatch(path.name) and path.is_file()]
    return sorted(paths, key=lambda path: (path.stat().st_mtime, path))
