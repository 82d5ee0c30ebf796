"""`acsd recall` and `acsd search` work where an agent runs them: with no network and a read-only file system."""

import asyncio
import subprocess
import sys

import pytest
from aiohttp import web

from acsd.cli.daemon_client import DaemonClient
from acsd.errors import UserError
from tests.support.archiving import FILLER, LOW_WATERLINE, get_first_stub_id, make_session_with_old_output

ORIGINAL = f"a lone heron\n{FILLER}"
# Mounts the directory $0 read-only, then runs the other arguments.
SANDBOX = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"']


@pytest.fixture
def run_in_sandbox(tmp_path, daemon):
    if sys.platform != "linux" or subprocess.run([*SANDBOX, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are unavailable")

    async def run_command(*arguments):
        command = [*SANDBOX, tmp_path, sys.executable, "-m", "acsd", *arguments]
        result = await asyncio.to_thread(subprocess.run, command, env=daemon.environ, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_command


@pytest.mark.parametrize("is_running", [True, False])
async def test_recall_and_search_work_in_sandbox(chat, run_in_sandbox, is_running):
    daemon = chat.daemon
    daemon.configure(LOW_WATERLINE)
    stub_id = get_first_stub_id(await chat.send_request(make_session_with_old_output(ORIGINAL)))
    if not is_running:
        await daemon.stop()
    daemon.configure('auth_token_env = "WITHHELD_BY_SANDBOX"')
    assert await run_in_sandbox("recall", stub_id) == ORIGINAL
    assert (await run_in_sandbox("search", "heron")).startswith(stub_id)
    daemon.configure("")


@pytest.mark.parametrize("body", ['{"ok": false}', '{"error": "text"}', "[]", "<html>"])
async def test_error_response_without_message_is_user_error(daemon, aiohttp_server, body):
    async def respond(_):
        return web.Response(status=502, text=body)

    app = web.Application()
    app.router.add_get("/health", respond)
    daemon.state_directory.write_address("127.0.0.1", (await aiohttp_server(app)).port)
    with pytest.raises(UserError, match="status 502"):
        await asyncio.to_thread(DaemonClient(daemon.environ).send_request, "GET", "/health")
