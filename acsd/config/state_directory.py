"""The state directory: the lock that a running daemon holds, its address, and its admin token."""

import json
import os
import shlex
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from acsd.config import document
from acsd.errors import UserError

POLL_INTERVAL_SECONDS = 0.005
# `is_locked` briefly takes a shared lock, so acquisition retries.
LOCK_TIMEOUT_SECONDS = 0.5
TOKEN_BYTES = 32
TOKEN_HEADER = "x-acs-token"
# Set for a daemon that systemd or launchd runs.
SERVICE_VARIABLE = "ACS_SERVICE"
# Set for a program that `acsd run` starts.
RUN_VARIABLE = "ACS_RUN_ID"


class Address(NamedTuple):
    """The content of the pid file. The field names are its JSON keys."""

    pid: int
    host: str
    port: int
    control_port: int | None = None  # on 127.0.0.1; accepts admin requests after the daemon has released `port`

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


class Predecessor(NamedTuple):
    """The daemon that a new one replaces."""

    port: int
    request_shutdown: Callable[[], object]
    is_running: Callable[[], bool]


class StateDirectory:
    """Access to the files of one state directory. I/O errors are raised as UserError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid_file = path / "acsd.pid"
        self.output_file = path / "output.log"  # a detached daemon's output before logging starts
        self.token_file = path / "token"
        self.stop_marker_file = path / "stopped"  # exists after a shutdown that `acsd run` must not undo
        self._lock_file = path / "acsd.lock"

    def ensure_exists(self) -> None:
        with self._convert_os_errors():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Keep the mode of a non-empty directory, such as /tmp. acsd's files in it are still private.
            if not any(self.path.iterdir()):
                self.path.chmod(0o700)
            self.output_file.touch(mode=0o600)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the exclusive daemon lock. Raise UserError if another daemon holds it.

        The OS releases the lock when its holder exits, so unlike a pid file it is never stale.
        """
        with self._convert_os_errors():
            file = self._lock_file.open("ab")
        with file:
            deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
            while not _try_lock(file, shared=False):
                if time.monotonic() > deadline:
                    raise self.make_already_running_error()
                time.sleep(POLL_INTERVAL_SECONDS)
            yield

    def is_locked(self) -> bool:
        with self._convert_os_errors(), suppress(FileNotFoundError), self._lock_file.open("rb") as file:
            return not _try_lock(file, shared=True)
        return False

    def make_already_running_error(self) -> UserError:
        address = self.read_address()
        details = f" (pid {address.pid}, {address.url})" if address else ""
        return UserError(f"acsd is already running for {self.path}{details}; use `acsd restart` or `acsd status`")

    def generate_token(self) -> str:
        """Write and return a new admin token. Each daemon generates one, so a leaked token expires on restart."""
        token = os.urandom(TOKEN_BYTES).hex()
        self._write_atomically(self.token_file, token)
        return token

    def read_token(self) -> str:
        with self._convert_os_errors():
            return self.token_file.read_text()

    def write_address(self, host: str, port: int, control_port: int | None = None) -> Address:
        address = Address(os.getpid(), get_connect_host(host), port, control_port)
        self._write_atomically(self.pid_file, json.dumps(address._asdict()))
        return address

    def read_address(self) -> Address | None:
        """Return the address in the pid file, or None if the file is missing or invalid."""
        try:
            return Address(**json.loads(self.pid_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def read_running_address(self) -> Address | None:
        return self.read_address() if self.is_locked() else None

    def write_pointer_file(self, environ: Mapping[str, str]) -> None:
        """Record this directory's path, so that commands find it after the configuration becomes invalid or changes."""
        if pointer_path := _get_pointer_path(environ):
            with suppress(OSError):
                pointer_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                pointer_path.write_bytes(bytes(self.path))

    def write_command_script(self, command: Sequence[str], variables: Mapping[str, str]) -> Path:
        """Write an executable named acsd that runs `command` with `variables` as defaults. Return its path.

        It is not in the temporary directory, where a sandboxed agent could add programs that then run unsandboxed.
        """
        if sys.platform == "win32":
            from subprocess import list2cmdline

            assignments = (f'if not defined {name} set "{name}={value}"' for name, value in variables.items())
            lines = [line.replace("%", "%%") for line in ("@echo off", "setlocal", *assignments, list2cmdline(command))]
            name, text = "acsd.cmd", "\n".join(lines) + " %*\n"
        else:
            exports = "".join(
                f"export {name}; {name}=${{{name}:-{shlex.quote(value)}}}\n" for name, value in variables.items()
            )
            name, text = "acsd", f'#!/bin/sh\n{exports}exec {shlex.join(command)} "$@"\n'
        directory = self.path / "agent-bin"
        with self._convert_os_errors():
            directory.mkdir(mode=0o700, exist_ok=True)
        self._write_atomically(directory / name, text, mode=0o700)
        return directory / name

    def _write_atomically(self, path: Path, text: str, mode: int = 0o600) -> None:
        with self._convert_os_errors():
            temp_path = path.with_suffix(f".{os.getpid()}.new")
            temp_path.touch(mode=mode)
            temp_path.write_bytes(os.fsencode(text))
            temp_path.replace(path)

    @contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot use {self.path} as the state directory: {error.strerror}") from None


def get_connect_host(host: str) -> str:
    """Return the host to which a local client connects when the daemon is bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def find_state_directory(environ: Mapping[str, str]) -> StateDirectory:
    """Return the directory of the daemon running with this configuration, or else the configured directory."""
    if pointer_path := _get_pointer_path(environ):
        with suppress(OSError, UserError):
            directory = StateDirectory(Path(os.fsdecode(pointer_path.read_bytes())))
            if directory.is_locked():
                return directory
    return StateDirectory(document.resolve_state_dir(environ))


def _get_pointer_path(environ: Mapping[str, str]) -> Path | None:
    if environ.get("ACS_STATE_DIR"):
        return None
    return document.get_default_state_dir() / f"folder-{zlib.crc32(bytes(document.get_config_path(environ))):08x}"


def _try_lock(file: BinaryIO, shared: bool) -> bool:
    """Lock `file` until it is closed, without blocking. Return False if a conflicting lock is held.

    Status checks use `shared`, so that concurrent commands do not mistake each other for the daemon.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
