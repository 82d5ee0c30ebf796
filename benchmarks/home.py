"""A temporary acsd home, shared by this process and its subprocesses, and a daemon that runs in it."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from acsd.cli.daemon_client import DaemonClient

UNUSED_UPSTREAM_URL = "http://127.0.0.1:9/v1"


@contextmanager
def create_temporary_home(configuration=""):
    """Point the ACS_* environment variables at a temporary state directory, and yield its path."""
    with tempfile.TemporaryDirectory() as name:
        (config := Path(name, "config.toml")).write_text(configuration)
        os.environ |= {"ACS_CONFIG": str(config), "ACS_STATE_DIR": name, "ACS_PORT": "0"}
        os.environ["ACS_UPSTREAM_BASE_URL"] = UNUSED_UPSTREAM_URL
        yield Path(name)


@contextmanager
def run_provider():
    """Serve the provider of `benchmarks.bare`, as the upstream of the daemons that start inside the block."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    os.environ["ACS_UPSTREAM_BASE_URL"] = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen([sys.executable, "-m", "benchmarks.bare", str(port)]) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def run_daemon():
    """Start a daemon, yield its client and address, and stop it on exit."""
    daemon = DaemonClient()
    address = daemon.start_daemon(None)
    try:
        yield daemon, address
    finally:
        daemon.send_request("POST", "/admin/stop")
        daemon.wait_until_stopped()
