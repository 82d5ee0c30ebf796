import os
from pathlib import Path

import pytest

from tests.clients.drivers import DRIVERS
from tests.clients.script import Script


@pytest.fixture(autouse=True)
def loopback_only_network():
    if not os.environ.get("ACSD_TEST_CLIENTS"):
        pytest.skip("real clients run only under `python -m tests.clients`")
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "there must be no network but loopback"


@pytest.fixture
def client(request, daemon_process, provider, tmp_path):
    """Yield the driver that the test's parameter names, configured for the mock provider."""
    daemon_process.environ["ACS_PORT"] = "18801"  # stable across restarts; the network namespace is private
    driver = DRIVERS[request.param](tmp_path, daemon_process, provider.url)
    provider.reply = driver.script = Script(driver)
    yield driver
    for upstream_request in provider.received:
        (tmp_path / f"received-{upstream_request.number:03}.json").write_bytes(upstream_request.raw)
