"""The line that `acsd statusline` prints.

Claude Code runs it after every message, so this module imports neither click nor http.client, each of which takes
longer than the rest of the command.
"""

import json
import os
import socket
import sys
import time
from typing import Any

from acsd.cli.formatting import escape_unprintable, format_total_cost, format_usd
from acsd.config.state_directory import RUN_VARIABLE, TOKEN_HEADER, find_state_directory
from acsd.errors import UserError

TIMEOUT_SECONDS = 3.0


def print_status_line() -> None:
    """Print the line for the calling session. A failure is printed too, since the caller shows only stdout."""
    try:
        line = format_status_line(fetch_session_status(read_caller_selector()))
    except UserError as error:
        line = str(error)
    sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))


def read_caller_selector() -> dict[str, str]:
    """Return the session id that Claude Code passes on stdin, or else the enclosing run or the working directory."""
    try:
        session_id = None if sys.stdin is None or sys.stdin.isatty() else json.load(sys.stdin.buffer)["session_id"]
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        session_id = None
    if session_id and isinstance(session_id, str):
        return {"caller": session_id}
    if run_id := os.environ.get(RUN_VARIABLE):
        return {"caller": f"run:{run_id}"}
    try:
        return {"directory": os.getcwd()}  # noqa: PTH109
    except OSError:
        return {}


def fetch_session_status(selector: dict[str, str]) -> dict[str, Any]:
    """Return the daemon's report on the session in `selector`. Raise UserError if that fails."""
    directory = find_state_directory(os.environ)
    if not (directory.is_locked() and (address := directory.read_address())):
        raise UserError("acsd is not running")
    host, port = ("127.0.0.1", address.control_port) if address.control_port else (address.host, address.port)
    body = json.dumps({name: value.encode(errors="replace").decode() for name, value in selector.items()})
    request = (
        f"POST /admin/statusline HTTP/1.0\r\nhost: localhost\r\n{TOKEN_HEADER}: {directory.read_token()}\r\n"
        f"content-length: {len(body)}\r\n\r\n{body}"
    )
    try:
        with socket.create_connection((host, port), TIMEOUT_SECONDS) as connection, connection.makefile("rb") as file:
            connection.sendall(request.encode())
            response: dict[str, Any] = json.loads(file.read().partition(b"\r\n\r\n")[2])
    except (OSError, ValueError):
        raise UserError("acsd is not responding") from None
    if "error" in response:
        raise UserError(escape_unprintable(response["error"]["message"]))
    return response


def format_status_line(status: dict[str, Any]) -> str:
    totals, parts = status["totals"], []
    if totals["calls"]:
        parts.append(format_total_cost(totals, "unknown cost"))
        if totals["savedUsd"] or not totals["observedCalls"]:
            parts.append(f"{'lost' if totals['savedUsd'] < 0 else 'saved'} {format_usd(abs(totals['savedUsd']))}")
        if totals["observedCalls"]:
            parts.append(f"would save {format_usd(totals['wouldSaveUsd'])}")
    if status["cacheExpiresAt"] is not None:
        seconds = int(status["cacheExpiresAt"] - time.time())
        parts.append(f"cache {seconds // 60}m{seconds % 60:02}s" if seconds > 0 else "cache expired")
    if budget := max(status["budgets"], key=lambda budget: budget["usedFraction"], default=None):
        amounts = [] if budget["leftUsd"] is None else [format_usd(budget["leftUsd"])]
        amounts += [] if budget["leftTokens"] is None else [f"{budget['leftTokens']:,} tokens"]
        parts.append(f"{budget['scope']} budget {', '.join(amounts)} left")
    if quota := min(status["quotas"], key=lambda quota: quota["leftPercent"], default=None):
        parts.append(f"{quota['window']} quota {quota['leftPercent']:.0f}% left")
    if alert := next((alert for alert in status["alerts"] if alert["blocking"] or alert["kind"] == "loop"), None):
        parts.append(f"{'blocked' if alert['blocking'] else 'warning'}: {alert['kind']}, see `acsd status`")
    return escape_unprintable(f"acsd: {' | '.join(parts) or 'no calls yet'}")
