"""Tests of the clients' interactive terminal modes, whose startup differs from their headless modes."""

import asyncio
import fcntl
import os
import pty
import signal
import struct
import sys
import termios
from contextlib import suppress

from tests.clients import installation
from tests.clients.drivers import KEY
from tests.clients.script import TASK
from tests.clients.test_sessions import assert_proxied_without_errors, parametrize_clients
from tests.support.daemon import wait_until

CURSOR_POSITION_QUERY, CURSOR_POSITION_REPLY = b"\x1b[6n", b"\x1b[1;1R"


def skip_onboarding(client):
    trust = {str(client.work_directory): {"hasTrustDialogAccepted": True}}
    approved = {"approved": [KEY[-20:]]}
    client.merge_settings(
        ".claude.json", {"hasCompletedOnboarding": True, "customApiKeyResponses": approved, "projects": trust}
    )
    if client.name == "codex":
        client.add_toml_settings(f'[projects."{client.work_directory}"]\ntrust_level = "trusted"')


@parametrize_clients("claude", "codex", "pi", "opencode")
async def test_interactive_session_is_proxied_and_exits_on_ctrl_c(client, provider):
    def read_screen():
        with suppress(OSError):
            chunk = os.read(controller_fd, 1 << 16)
            screen.extend(chunk)
            (client.home / "screen").write_bytes(screen)
            os.write(controller_fd, CURSOR_POSITION_REPLY * chunk.count(CURSOR_POSITION_QUERY))

    skip_onboarding(client)
    controller_fd, terminal_fd = pty.openpty()
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    screen, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(controller_fd, read_screen)
    command = [installation.find_executable(client.name), *["--prompt"] * (client.name == "opencode"), TASK]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "acsd", "run", "--", *command),
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd),
        env=client.environ | {"TERM": "xterm-256color"},
        cwd=client.work_directory,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
    )
    try:
        await wait_until(lambda: b"tide" in screen)
        for _ in range(100):
            if b"acsd: " not in screen:
                os.write(controller_fd, b"\x03")
                await asyncio.sleep(0.3)
        assert b"against a direct connection" in screen
        await process.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        loop.remove_reader(controller_fd)
        os.close(controller_fd)
        os.close(terminal_fd)
    await assert_proxied_without_errors(client, provider)
