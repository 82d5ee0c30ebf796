"""Run a proxy for a benchmark, as a child process on a loopback port with its own home and environment."""

import asyncio
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ACSD = f"{shlex.quote(sys.executable)} -m acsd start --foreground --quiet"
HELP = "another proxy, as NAME=COMMAND. The command may use {port}, {upstream} and {dir}"
START_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Proxy:
    url: str
    pid: int
    environ: dict[str, str]
    start_seconds: float

    def read_peak_megabytes(self):
        """Return the peak resident set size of the process. This and the other readings need Linux."""
        return self._read_status_megabytes("VmHWM:")

    def read_resident_megabytes(self):
        return self._read_status_megabytes("VmRSS:")

    def read_cpu_milliseconds(self):
        """Return the CPU time of the process's running threads."""
        return (
            sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{self.pid}/task").glob("*/schedstat")) / 1e6
        )

    def _read_status_megabytes(self, label):
        return int(Path(f"/proc/{self.pid}/status").read_text().partition(label)[2].split()[0]) / 1024


@asynccontextmanager
async def run_proxy(command, upstream="", configuration=""):
    """Start `command`, yield a Proxy once it listens, and kill its process group on exit.

    `upstream` is a base URL without /v1. `configuration` is TOML for acsd.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as output:
        Path(directory, "config.toml").write_text(configuration)  # noqa: ASYNC240
        environ = {"PATH": os.environ["PATH"], "HOME": directory, "ACS_CONFIG": f"{directory}/config.toml"}
        environ |= {
            "ACS_STATE_DIR": f"{directory}/state",
            "ACS_PORT": str(port),
            "ACS_UPSTREAM_BASE_URL": f"{upstream}/v1",
        }
        arguments = shlex.split(command.format(port=port, upstream=upstream, dir=directory))
        started_at = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *arguments, env=environ, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            while not _is_listening(port):
                if process.returncode is not None or time.perf_counter() - started_at > START_TIMEOUT_SECONDS:
                    output.seek(0)
                    raise SystemExit(f"{command} did not start:\n{output.read().decode()[-2000:]}")
                await asyncio.sleep(0.005)
            yield Proxy(f"http://127.0.0.1:{port}", process.pid, environ, time.perf_counter() - started_at)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
