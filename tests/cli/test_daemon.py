import asyncio
import os
import signal
import socket
import stat

import aiohttp
import pytest

from acsd import __version__
from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.daemon import wait_until
from tests.support.messages import make_assistant_message, make_session, make_tool_turns, make_user_message
from tests.support.survival import SMALL_WATERLINE, PausedStream, find_free_port


@pytest.fixture
def client(daemon_process, provider, http_client):
    return Agent(CHAT, daemon_process, provider, http_client)


async def get_status(daemon):
    return (await daemon.run_cli("status", "--json")).json()


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_version_option_prints_version(daemon_process):
    assert (await daemon_process.run_cli("--version")).text == f"acsd {__version__}\n"


async def test_daemon_starts_serves_and_stops(daemon_process, client):
    assert (await daemon_process.run_cli("status")).code == 3
    start_result = await daemon_process.start()
    assert f"{daemon_process.url}/v1" in start_result.text
    await client.send_request([make_user_message("hello")])
    assert "1 calls" in (await daemon_process.run_cli("status")).text
    assert "200 test-model main/one" in (await daemon_process.run_cli("logs")).text
    modes = {stat.S_IMODE(path.stat().st_mode) for path in daemon_process.state_directory.path.iterdir()}
    assert (stat.S_IMODE(daemon_process.state_directory.path.stat().st_mode), modes) == (0o700, {0o600})

    assert (await daemon_process.run_cli("stop")).code == 0
    assert await get_status(daemon_process) == {"running": False, "stalePidFile": False}


async def test_stop_waits_for_stream_to_finish(daemon_process, client):
    await daemon_process.start()
    async with PausedStream(client) as stream:
        stop_task = asyncio.create_task(daemon_process.run_cli("stop"))
        await wait_until(lambda: daemon_process.state_directory.read_address().control_port)
        assert (await get_status(daemon_process))["stopping"]
        assert not stop_task.done()
        assert await stream.finish()
    assert "Waiting for 1 call" in (await stop_task).text
    assert daemon_process.query_rows("SELECT status FROM calls") == [{"status": 200}]


async def test_stop_now_aborts_graceful_shutdown(daemon_process, client):
    await daemon_process.start()
    async with PausedStream(client) as stream:
        os.kill(daemon_process.state_directory.read_address().pid, signal.SIGTERM)
        await wait_until(lambda: daemon_process.state_directory.read_address().control_port)
        assert (await daemon_process.run_cli("stop", "--now")).code == 0
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.finish()
    assert daemon_process.query_rows("SELECT status FROM calls WHERE output_tokens > 0")


async def test_restart_rejects_no_call_while_streams_drain(daemon_process, client, provider):
    daemon_process.environ["ACS_PORT"] = str(find_free_port())
    del daemon_process.environ["ACS_UPSTREAM_BASE_URL"]
    await daemon_process.start("--upstream", provider.url)
    old_address = daemon_process.state_directory.read_address()

    async with PausedStream(client) as first:
        restart_task = asyncio.create_task(daemon_process.run_cli("restart"))
        while not restart_task.done():
            async with client.post([make_user_message("served by the old daemon")], "other") as response:
                assert response.status == 200
                if response.headers.get("connection") == "close":
                    break
            await asyncio.sleep(0.1)
        async with PausedStream(client) as second:
            assert await first.finish()
            await wait_until(lambda: daemon_process.state_directory.read_address().control_port)
            assert (await get_status(daemon_process))["stopping"]
            await wait_until(lambda: is_port_open(old_address.port))
            queued = asyncio.create_task(client.send_request([make_user_message("served by the new daemon")], "other"))
            await asyncio.sleep(0.05)
            assert await second.finish()
            await queued

    assert (await restart_task).code == 0
    status = await get_status(daemon_process)
    assert (status["url"], status["upstream"]) == (old_address.url, provider.url)
    assert status["pid"] != old_address.pid


async def test_restart_keeps_old_daemon_if_new_one_fails_to_start(daemon_process, client):
    await daemon_process.start()
    old_address = daemon_process.state_directory.read_address()
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        daemon_process.environ["ACS_PORT"] = str(occupied_socket.getsockname()[1])
        restart_result = await daemon_process.run_cli("restart")
    assert restart_result.code == 1 and "is taken" in restart_result.text
    assert daemon_process.state_directory.read_address() == old_address
    await client.send_request([make_user_message("still here")])


async def test_edit_with_unchanged_size_and_mtime_is_applied(daemon_process):
    daemon_process.config.write_text('mode = "active" ')
    await daemon_process.start()
    before = daemon_process.config.stat()
    daemon_process.config.write_text('mode = "observe"')
    os.utime(daemon_process.config, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (await get_status(daemon_process))["mode"] == "observe"


@pytest.mark.parametrize("method", ["reload", "SIGHUP"])
async def test_reload_and_sighup_apply_emptied_file(daemon_process, method):
    daemon_process.config.write_text('mode = "observe"\n[budget.total]\nusd = 1')
    await daemon_process.start()
    daemon_process.config.write_text("")
    assert (await get_status(daemon_process))["mode"] == "observe"
    if method == "reload":
        assert (await daemon_process.run_cli("reload")).text == "Reloaded.\n"
    else:
        os.kill(daemon_process.state_directory.read_address().pid, signal.SIGHUP)
    assert (await get_status(daemon_process))["mode"] == "active"


async def test_invalid_config_is_reported_and_daemon_stays_reachable(daemon_process, client):
    del daemon_process.environ["ACS_STATE_DIR"]
    daemon_process.configure('[runtime]\nstate_dir = "state"')
    await daemon_process.start()
    daemon_process.configure('[runtime\nstate_dir = "state"')

    result = await daemon_process.run_cli("status")
    assert result.code == 0 and "is not valid TOML" in result.text and "old configuration is active" in result.text
    assert (await daemon_process.run_cli("reload")).code == 1
    assert (await daemon_process.run_cli("restart")).code == 1
    await client.send_request([make_user_message("still here")])
    assert (await daemon_process.run_cli("stop")).text == "acsd has stopped.\n"


async def test_state_directory_allows_only_one_daemon(daemon_process):
    await asyncio.gather(daemon_process.run_cli("start"), daemon_process.run_cli("start"))
    pid = daemon_process.state_directory.read_address().pid
    for arguments in (["start"], ["start", "--foreground"]):
        result = await daemon_process.run_cli(*arguments)
        assert (
            result.code == 1 and f"already running for {daemon_process.state_directory.path} (pid {pid}," in result.text
        )
    assert (await get_status(daemon_process))["pid"] == pid


async def test_stop_does_not_signal_pid_in_stale_pid_file(daemon_process):
    daemon_process.state_directory.ensure_exists()
    daemon_process.state_directory.write_address("127.0.0.1", 0)  # records the pid of the test process
    result = await daemon_process.run_cli("status")
    assert result.code == 3 and "stale" in result.text
    assert "stale" in (await daemon_process.run_cli("stop")).text
    assert not daemon_process.state_directory.pid_file.exists()


async def test_start_fails_if_port_is_in_use(daemon_process):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = daemon_process.environ["ACS_PORT"] = str(occupied_socket.getsockname()[1])
        start_result = await daemon_process.run_cli("start")
    assert start_result.code == 1 and start_result.text.startswith(f"Error: port {port} is taken")
    assert await get_status(daemon_process) == {"running": False, "stalePidFile": False}


async def test_daemon_without_upstream_starts_and_rejects_calls_with_advice(daemon_process, client):
    del daemon_process.environ["ACS_UPSTREAM_BASE_URL"]
    assert "no default upstream" in (await daemon_process.start()).text
    async with client.post([make_user_message("hello")]) as response:
        assert response.status == 400
        assert "--upstream" in (await response.json())["error"]["message"]


async def test_prompt_prefix_is_unchanged_after_kill(daemon_process, client):
    daemon_process.configure(SMALL_WATERLINE)
    await daemon_process.start()
    history = make_session("Fix the build.", count=60)
    before = await client.send_request(history)
    assert before.messages != history

    await daemon_process.kill()
    assert "did not stop cleanly" in (await daemon_process.start()).text
    after = await client.send_request(
        [*history, *make_tool_turns("b", 1), make_assistant_message("Done."), make_user_message("Thanks.")]
    )
    assert after.messages[: len(before.messages)] == before.messages


def test_non_empty_state_directory_keeps_its_permissions(daemon_process):
    path = daemon_process.state_directory.path
    path.mkdir()
    path.chmod(0o755)
    (path / "notes.txt").touch()
    daemon_process.state_directory.ensure_exists()
    assert stat.S_IMODE(path.stat().st_mode) == 0o755
