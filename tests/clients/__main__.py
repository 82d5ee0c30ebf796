"""Install the clients, then run their tests in a loopback-only network namespace. Arguments are passed to pytest."""

import os
import sys
from pathlib import Path

from tests.clients import installation

if sys.platform != "linux":
    raise SystemExit("These tests require Linux: a network namespace isolates the clients from real providers.")
installation.install_clients()
isolation_command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
pytest_command = [sys.executable, "-m", "pytest", str(Path(__file__).parent), *sys.argv[1:]]
os.execvpe(isolation_command[0], [*isolation_command, *pytest_command], os.environ | {"ACSD_TEST_CLIENTS": "1"})
