"""Tests the artifacts of `make wheel zipapp binary`, outside the checkout and with a minimal PATH."""

import asyncio
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
from aiohttp.test_utils import TestServer
from mcp import Client, StdioServerParameters

from tests.support.agent import Agent
from tests.support.apis import APIS, CHAT
from tests.support.daemon import CommandResult, DaemonProcess, wait_until
from tests.support.messages import make_session, make_user_message
from tests.support.provider import Provider

CHECKOUT = Path(__file__).parents[2]
DIST = CHECKOUT / "dist"
MAX_BINARY_BYTES = 35_000_000


class InstalledDaemon(DaemonProcess):
    async def run_cli(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            self.program, *arguments, env=self.environ, cwd=self.config.parent, **pipes
        )
        stdout, stderr = await process.communicate(b"")
        return CommandResult(process.returncode, stdout, stderr.decode())

    async def run_checked(self, *arguments):
        result = await self.run_cli(*arguments)
        assert result.code == 0, result.text
        return result


def install_with_pip(directory, requirement):
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    subprocess.run([directory / "venv/bin/pip", "install", "-q", requirement], check=True)
    return directory / "venv/bin/acsd"


def install_zipapp(directory):
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    (directory / name).symlink_to(Path(sys.executable).resolve())
    return shutil.copy(DIST / "acsd.pyz", directory / "acsd")


INSTALLERS = {
    "binary": lambda directory: shutil.copy(DIST / "acsd", directory),
    "zipapp": install_zipapp,
    "wheel": lambda directory: install_with_pip(directory, next(DIST.glob("acsd-*.whl"))),
    "git": lambda directory: install_with_pip(directory, f"git+{CHECKOUT.as_uri()}"),
}


@pytest.fixture(scope="module", params=INSTALLERS)
def installation(request, tmp_path_factory):
    if request.param == "git" and not (CHECKOUT / ".git").exists():
        pytest.skip("this is not a git checkout")
    directory = tmp_path_factory.mktemp(request.param)
    return directory, str(INSTALLERS[request.param](directory))


@pytest.fixture
async def acsd(installation, tmp_path, provider):
    acsd = InstalledDaemon(tmp_path, provider.url)
    directory, acsd.program = installation
    (tmp_path / "tmp").mkdir()
    acsd.environ |= {"PATH": str(directory), "TMPDIR": str(tmp_path / "tmp")}
    yield acsd
    await acsd.kill()


def test_binary_is_under_size_limit():
    assert (DIST / "acsd").stat().st_size < MAX_BINARY_BYTES


async def test_artifact_runs_main_commands_and_proxies_every_api(acsd, provider, http_client):
    assert (await acsd.run_checked("demo", "--turns", "20", "--json")).json()["acsd"]["billUsd"] > 0
    await acsd.start()
    for api in APIS.values():
        await Agent(api, acsd, provider, http_client).send_request(
            make_session("Fix the build."), api.name, stream=True
        )
    await Agent(CHAT, acsd, provider, http_client).send_request([make_user_message("hello")], "listed", model="gpt-4o")
    assert acsd.query_rows("SELECT cost_usd FROM calls WHERE model = 'gpt-4o'")[0]["cost_usd"] > 0
    async with http_client.get(f"{acsd.url}/dashboard/app.js") as script:
        assert script.status == 200

    await acsd.run_checked("restart")
    assert (await acsd.run_checked("state", "--session", "chat", "--json")).json()["state"]["messages"] == 25
    assert (await acsd.run_checked("reset", "--session", "chat", "--json")).json()["state"]["messages"] == 0
    async with Client(StdioServerParameters(command=acsd.program, args=["mcp"], env=acsd.environ)) as mcp:
        assert "recall" in [tool.name for tool in (await mcp.list_tools()).tools]
    assert "test-model" in (await acsd.run_checked("usage", "--by", "model")).text
    assert (await acsd.run_checked("doctor", "--json")).json()["ok"]
    assert not (await acsd.run_checked("status", "--json")).json()["faults"]

    await acsd.run_checked("stop")
    await wait_until(lambda: not any(Path(acsd.environ["TMPDIR"]).iterdir()))
    acsd.config.unlink()
    await acsd.run_checked("config", "init")
    await acsd.run_checked("config", "check")


async def test_artifact_verifies_upstream_tls_certificate(acsd, tmp_path, http_client):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    provider = Provider()
    server = TestServer(provider.app)
    await server.start_server(ssl=context)
    acsd.environ["ACS_UPSTREAM_BASE_URL"] = f"https://127.0.0.1:{server.port}/v1"
    assert "not trusted" in (await acsd.run_cli("doctor")).text

    acsd.environ["SSL_CERT_FILE"] = str(tmp_path / "ca.pem")
    await acsd.start()
    await Agent(CHAT, acsd, provider, http_client).send_request([make_user_message("hello")])
    await acsd.run_checked("stop")
    await server.close()
