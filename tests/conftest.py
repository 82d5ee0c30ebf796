import signal

import aiohttp
import pytest
from hypothesis import HealthCheck, settings

from tests.support.agent import Agent
from tests.support.apis import ALL_APIS, CHAT, MESSAGES, RESPONSES
from tests.support.daemon import DaemonProcess, InProcessDaemon
from tests.support.provider import Provider

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Child processes inherit the ignored signals of a background job, but not handlers, so install a no-op handler.
for signal_number in [getattr(signal, name) for name in ("SIGINT", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]:
    if signal.getsignal(signal_number) is signal.SIG_IGN:
        signal.signal(signal_number, lambda *_: None)


@pytest.fixture
async def provider():
    async with Provider() as provider:
        yield provider


@pytest.fixture
async def http_client():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


@pytest.fixture
async def daemon(tmp_path, provider):
    """Yield a running in-process daemon, and assert afterward that it counted no fault.

    Shaping fails open, so a test that expects a fault must clear `daemon.services.faults`.
    """
    daemon = InProcessDaemon(tmp_path, provider.url)
    await daemon.start()
    yield daemon
    await daemon.stop()
    assert not daemon.services.faults


@pytest.fixture
async def daemon_process(tmp_path, provider):
    """Yield a `DaemonProcess` that is not started yet, and kill it afterward."""
    daemon = DaemonProcess(tmp_path, provider.url)
    yield daemon
    await daemon.kill()


@pytest.fixture(params=ALL_APIS)
def api(request):
    return ALL_APIS[request.param]


@pytest.fixture
def agent(api, daemon, provider, http_client):
    """Return an `Agent`. A test that uses this fixture runs once per API."""
    return Agent(api, daemon, provider, http_client)


@pytest.fixture
def chat(daemon, provider, http_client):
    return Agent(CHAT, daemon, provider, http_client)


@pytest.fixture
def claude(daemon, provider, http_client):
    return Agent(MESSAGES, daemon, provider, http_client)


@pytest.fixture
def codex(daemon, provider, http_client):
    return Agent(RESPONSES, daemon, provider, http_client)
