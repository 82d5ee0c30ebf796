import asyncio
import os
import re
import signal
import sys

import pytest


@pytest.fixture
def demo_environment(daemon_process, tmp_path):
    """An environment with a no-op browser and a private TMPDIR. Asserts at teardown that no files remain."""
    (tmp_path / "scratch").mkdir()
    daemon_process.environ |= {"TMPDIR": str(tmp_path / "scratch"), "BROWSER": "true"}
    yield daemon_process
    assert not list((tmp_path / "scratch").iterdir())
    assert not daemon_process.state_directory.path.exists()


async def test_demo_does_not_prompt_without_terminal(demo_environment):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "acsd", "demo", "--turns", "110", env=demo_environment.environ, **pipes
    )
    output = (await asyncio.wait_for(process.stdout.read(), 120)).decode()  # stdin stays open throughout
    assert await process.wait() == 0
    assert "This is a simulation" in output
    assert "dashboard" not in output
    assert re.search(r"Trims +0 +[1-9]", output)
    assert re.search(r"Cache refreshes +0 +[1-9]", output)
    assert int(re.search(r"it cost (\d+)%", output)[1]) < 100


async def test_short_demo_costs_only_its_last_refreshes_more_than_direct(demo_environment):
    report = (await demo_environment.run_cli("demo", "--turns", "3", "--json")).json()
    assert report["simulation"]
    assert report["acsd"]["inputTokens"] == report["direct"]["inputTokens"]
    assert 1 < report["acsd"]["billUsd"] / report["direct"]["billUsd"] <= 1.06


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
async def test_demo_on_terminal_offers_dashboard_and_cleans_up_on_sighup(demo_environment, http_client):
    controller_fd, terminal_fd = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "acsd", "demo", "--turns", "3", env=demo_environment.environ, **streams
    )
    os.close(terminal_fd)

    async def read_until(expected_bytes):
        output = b""
        while expected_bytes not in output:
            output += await asyncio.to_thread(os.read, controller_fd, 4096)
        return output.decode(errors="replace")

    await read_until(b"dashboard? [Y/n]")
    os.write(controller_fd, b"\n")
    link = re.search(r"(http://[\d.:]+)/dashboard#ticket=([\w-]+)&album=(\w+)", await read_until(b"Press Enter"))
    try:
        async with http_client.post(f"{link[1]}/dashboard/enter", headers={"x-acs-ticket": link[2]}) as response:
            headers = {"x-acs-token": (await response.json())["token"]}
        async with http_client.get(f"{link[1]}/dashboard/data/albums/{link[3]}", headers=headers) as response:
            assert response.status == 200, await response.text()
            assert len((await response.json())["calls"]) >= 3  # plus the refreshes
    finally:
        process.send_signal(signal.SIGHUP)
        assert await process.wait() == 128 + signal.SIGHUP
        os.close(controller_fd)
