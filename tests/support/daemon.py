"""The real daemon, with a loopback port and a database, in the test's process or in a separate one."""

import asyncio
import json
import os
import signal
import sqlite3
import sys
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass

from acsd.config.live import LiveFile
from acsd.config.loading import ConfigSources
from acsd.config.state_directory import StateDirectory
from acsd.daemon.main import open_daemon
from acsd.server.listener import create_listener
from tests.support.messages import MODEL

PRICES = (
    f'[prices."{MODEL}"]\ninput = 1.0\ncache_read = 0.1\ncache_write = 1.25\noutput = 5.0\ncontext_window = 1000000\n'
)
# A trim trigger that a short session exceeds.
LOW_TRIGGER_CONFIG = "[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 8000\n"


@dataclass
class CommandResult:
    """The exit code and output of a finished command."""

    code: int
    stdout: bytes
    stderr: str

    @property
    def text(self):
        return self.stdout.decode() + self.stderr

    def json(self):
        return json.loads(self.stdout)


class DaemonEnvironment:
    """A configuration file, a state directory and the environment variables that point to them."""

    def __init__(self, path, upstream_url):
        self.config = path / "config.toml"
        self.state_directory = StateDirectory(path / "state")
        self.environ = {
            "PATH": os.environ["PATH"],
            "HOME": str(path),
            "ACS_CONFIG": str(self.config),
            "ACS_PORT": "0",
            "ACS_STATE_DIR": str(self.state_directory.path),
            "ACS_UPSTREAM_BASE_URL": upstream_url,
        }
        self.configure("")

    def configure(self, toml, prices=PRICES):
        """Write the configuration file and advance its mtime, so that a running daemon reloads it."""
        previous_mtime_ns = self.config.stat().st_mtime_ns if self.config.exists() else 0
        self.config.write_text(f"{toml}\n{prices}")
        mtime_ns = max(previous_mtime_ns + 1_000_000, self.config.stat().st_mtime_ns)
        os.utime(self.config, ns=(mtime_ns, mtime_ns))

    @property
    def url(self):
        return self.state_directory.read_address().url

    @property
    def admin_headers(self):
        return {"x-acs-token": self.state_directory.read_token()}

    def query_rows(self, query, *parameters):
        with closing(sqlite3.connect(self.state_directory.path / "acsd.db")) as db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(query, parameters)]

    async def run_cli(self, *arguments, stdin=b""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "acsd", *arguments, env=self.environ, **pipes
        )
        stdout, stderr = await process.communicate(stdin)
        return CommandResult(process.returncode, stdout, stderr.decode())


class InProcessDaemon(DaemonEnvironment):
    """A daemon in the test's event loop. It starts quickly, and CLI commands find it through its pid file."""

    async def start(self):
        self._stack = AsyncExitStack()
        self.state_directory.ensure_exists()
        self._stack.enter_context(self.state_directory.hold_lock())
        sources = ConfigSources(self.environ)
        listener = self._stack.enter_context(create_listener("127.0.0.1", 0))
        config = LiveFile(sources.path, sources.load_config)
        daemon = await self._stack.enter_async_context(open_daemon(sources, config, self.state_directory, listener))
        self.services = daemon.services

    async def stop(self):
        await self._stack.aclose()

    async def restart(self):
        await self.stop()
        await self.start()


class DaemonProcess(DaemonEnvironment):
    """A daemon in a separate process, started by `acsd start`."""

    async def start(self, *arguments):
        result = await self.run_cli("start", *arguments)
        assert result.code == 0, result.text
        return result

    async def kill(self):
        if self.state_directory.is_locked():
            os.kill(self.state_directory.read_address().pid, signal.SIGKILL)
        await wait_until(lambda: not self.state_directory.is_locked())


async def wait_until(condition):
    """Poll `condition` and return its first truthy result. Raise TimeoutError after at least 60 seconds."""
    for _ in range(6000):
        if result := condition():
            return result
        await asyncio.sleep(0.01)
    raise TimeoutError(f"{condition!r} was still false after 60 s")
