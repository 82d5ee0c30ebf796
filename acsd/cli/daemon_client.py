"""Finds, starts and controls the daemon. It never signals a stored pid, which may have been reused."""

import json
import math
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from acsd.config import document, state_directory
from acsd.config.state_directory import POLL_INTERVAL_SECONDS, TOKEN_HEADER, Address, Predecessor, StateDirectory
from acsd.errors import UserError

START_TIMEOUT_SECONDS = 120
REQUEST_TIMEOUT_SECONDS = 30
CONNECT_TIMEOUT_SECONDS = 5
MAX_ARGUMENTS_BYTES = 20_000

# An agent runs these from its shell, which may have no network and a read-only file system.
_READ_ONLY_OPERATIONS = ("recall", "search", "own_search", "state", "own_state")

# The operations with routes of their own, which take their arguments as query parameters.
_OPERATION_ROUTES = {
    "usage": ("GET", "/admin/usage"),
    "budget": ("GET", "/admin/budget"),
    "budget_reset": ("POST", "/admin/budget/reset"),
    "cache_stats": ("GET", "/admin/cache"),
    "cache_clear": ("POST", "/admin/cache/clear"),
    "explain": ("GET", "/admin/explain"),
}


class DaemonUnreachableError(UserError):
    """The daemon holds its lock, but no connection to it could be made."""


def get_acsd_command() -> list[str]:
    """Return the command that runs this acsd (package, zipapp or binary) from any working directory."""
    if getattr(sys, "frozen", False):
        return [sys.executable]
    if zipapp := getattr(getattr(sys.modules["__main__"], "__loader__", None), "archive", None):
        return [sys.executable, str(Path(zipapp).absolute())]
    # -P keeps the working directory off sys.path, so its files cannot shadow modules.
    return [sys.executable, "-P", "-m", "acsd"]


class DaemonClient:
    """A client for the daemon of one state directory. The daemon need not be running."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.environ = environ
        self.directory = state_directory.find_state_directory(environ)

    def is_running(self) -> bool:
        return self.directory.is_locked()

    def send_request(self, method: str, path: str, timeout: float | None = REQUEST_TIMEOUT_SECONDS) -> Any:
        """Send an authenticated request, and return its parsed JSON response. `timeout` is in seconds.

        Raise UserError if the daemon is not running, does not respond, or returns a status other than 200.
        """
        from http.client import HTTPConnection, HTTPException

        address = self._wait_for_address()
        host, port = ("127.0.0.1", address.control_port) if address.control_port else (address.host, address.port)
        connection = HTTPConnection(host, port, timeout=CONNECT_TIMEOUT_SECONDS)
        error_class: type[UserError] = DaemonUnreachableError
        try:
            connection.connect()
            error_class = UserError
            connection.sock.settimeout(timeout)
            connection.request(method, path, headers={TOKEN_HEADER: self.directory.read_token()})
            response = connection.getresponse()
            raw_body = response.read()
            if response.status != 200:
                raise UserError(_parse_error_message(raw_body) or f"acsd answered with status {response.status}")
            return json.loads(raw_body)
        except (OSError, HTTPException, ValueError):
            raise error_class(f"acsd (pid {address.pid}) is not responding; `acsd logs` may show why") from None
        finally:
            connection.close()

    def start_daemon(self, upstream: str | None) -> Address:
        """Start a detached daemon, and return its address once it is healthy.

        Concurrent callers all receive the address of the daemon that acquired the lock.
        """
        return self._spawn_daemon(upstream, [], None)

    def restart_daemon(self, upstream: str | None, now: bool) -> Address:
        """Replace the running daemon, and return the new address. If `now` is set, abort calls in flight.

        The new daemon shuts down the old one, so an interrupted command always leaves one running.
        """
        old_address = self._wait_for_address()
        self.directory = StateDirectory(document.resolve_state_dir(self.environ))
        return self._spawn_daemon(upstream, ["--take-over", "now" if now else "gently"], old_address.pid)

    def get_predecessor(self, now: bool) -> Predecessor | None:
        """Return a handle through which a new daemon replaces the running one, or None if none is running."""
        if not self.is_running():
            return None
        address = self._wait_for_address()
        path = "/admin/stop?now" if now else "/admin/hand-over"
        return Predecessor(
            address.port, lambda: self.send_request("POST", path), lambda: self._is_running_with_pid(address.pid)
        )

    def wait_until_stopped(self) -> None:
        address = self.directory.read_address()
        while self._is_running_with_pid(address.pid if address else 0):
            time.sleep(POLL_INTERVAL_SECONDS)

    def _is_running_with_pid(self, pid: int) -> bool:
        address = self.directory.read_address()
        return self.is_running() and (address is None or address.pid == pid)

    def _wait_for_address(self) -> Address:
        """Poll for the address, which a daemon writes shortly after it locks. Raise UserError if there is none."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            if address := self.directory.read_address():
                return address
            time.sleep(POLL_INTERVAL_SECONDS)
        raise UserError("acsd is not running; `acsd start` starts it")

    def _spawn_daemon(self, upstream: str | None, options: list[str], replaced_pid: int | None) -> Address:
        """Spawn a detached daemon, and wait until one other than `replaced_pid` is healthy.

        Raise UserError with the process's output if it exits or times out first.
        """
        import subprocess

        self.directory.ensure_exists()
        options = [*options, "--upstream", upstream] if upstream else options
        with self.directory.output_file.open("wb") as output:
            process = subprocess.Popen(
                [*get_acsd_command(), "start", "--foreground", "--quiet", *options],
                env={**self.environ, **resolve_path_variables(self.environ)},
                cwd=self.directory.path,  # the working directory may later be deleted or unmounted
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
            )
        deadline = math.inf if replaced_pid else time.monotonic() + START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            has_exited = process.poll() is not None
            if (address := self.directory.read_address()) and address.pid != replaced_pid:
                with suppress(UserError):
                    self.send_request("GET", "/health")
                    return address
            if has_exited:
                break
            time.sleep(POLL_INTERVAL_SECONDS)
        process.terminate()
        error_output = self.directory.output_file.read_text(errors="replace").strip().removeprefix("Error: ")
        raise UserError(error_output or "the daemon did not start; `acsd logs` may show why")


def run_operation(name: str, /, **arguments: object) -> dict[str, Any]:
    """Run an operation of `acsd.operations` in the daemon if it is running, and directly on the database otherwise.

    Raise UserError if the operation fails, or if the encoded arguments exceed MAX_ARGUMENTS_BYTES.
    """
    # Bytes on a command line that are not UTF-8 arrive as lone surrogates.
    encoded = json.dumps(arguments, ensure_ascii=False).encode(errors="replace")
    if len(encoded) > MAX_ARGUMENTS_BYTES:
        raise UserError(
            f"arguments of `{name}` are too long: {len(encoded):,} bytes; the limit is {MAX_ARGUMENTS_BYTES:,}"
        )
    arguments, daemon = json.loads(encoded), DaemonClient()
    if daemon.is_running():
        method, path = _OPERATION_ROUTES.get(name, ("POST", f"/admin/history/{name}"))
        query = arguments if name in _OPERATION_ROUTES else {"with": encoded}
        query_string = urlencode({key: value for key, value in query.items() if value is not None}, doseq=True)
        # `forget` has no timeout: it rewrites the database, in time proportional to its size.
        timeout = None if name == "forget" else REQUEST_TIMEOUT_SECONDS
        try:
            return dict(daemon.send_request(method, f"{path}?{query_string}", timeout))
        except DaemonUnreachableError:
            if name not in _READ_ONLY_OPERATIONS:
                raise
        try:
            return _run_on_database(name, arguments, read_only=True)
        except UserError as error:
            note = "The daemon is unreachable from here, so text that it keeps only in memory needs the MCP tools."
            raise UserError(f"{str(error).removesuffix('.')}. {note}") from None
    return _run_on_database(name, arguments, name in _READ_ONLY_OPERATIONS and not _is_writable(daemon.directory.path))


def resolve_path_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return ACS_CONFIG and ACS_STATE_DIR, where set, as absolute paths for a process in another directory."""
    paths = {"ACS_CONFIG": document.get_explicit_config_path(environ)}
    if environ.get("ACS_STATE_DIR"):
        paths["ACS_STATE_DIR"] = document.resolve_state_dir(environ)
    return {name: str(path) for name, path in paths.items() if path}


def _run_on_database(name: str, arguments: dict[str, Any], read_only: bool) -> dict[str, Any]:
    from acsd.config.loading import ConfigSources
    from acsd.operations import run_without_daemon

    if sys.platform == "win32":
        from asyncio import run
    else:
        # A thread wakes asyncio's own loop through a socket. A sandbox that blocks `send` would hang it.
        from uvloop import run

    environ = dict(os.environ)
    # A sandbox withholds tokens from the environment, and no operation uses this one.
    if variable := document.read_config_tree(environ).get("auth_token_env"):
        environ.setdefault(str(variable), "unused")
    return run(run_without_daemon(ConfigSources(environ).load_config(), name, arguments, read_only))


def _is_writable(directory: Path) -> bool:
    """Try a write, because `os.access` does not reflect a sandbox's rules."""
    import tempfile

    with suppress(OSError), tempfile.TemporaryFile(dir=directory):
        return True
    return False


def _parse_error_message(body: bytes) -> str:
    """Return the message of an error response, or "" if `body` has none."""
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"] or "")
    return ""
