import os
import plistlib
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from aiohttp import web

from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.messages import make_user_message
from tests.support.survival import find_free_port


async def get_doctor_problems(daemon, *options):
    """Run `acsd doctor`, and return the check and level of each warning or fault, except for disk space."""
    result = await daemon.run_cli("doctor", "--json", *options)
    findings = [finding for finding in result.json()["findings"] if finding["level"] != "ok"]
    assert all(finding["mend"] for finding in findings)
    assert result.code == any(finding["level"] == "fault" for finding in findings)
    assert "sk-secret" not in result.text
    return [(finding["check"], finding["level"]) for finding in findings if finding["check"] != "disk"]


async def test_doctor_reports_only_unpriced_model_in_healthy_setup(daemon_process, provider, http_client):
    await daemon_process.start()
    chat = Agent(CHAT, daemon_process, provider, http_client)
    await chat.send_request([make_user_message("hello")])
    assert await get_doctor_problems(daemon_process) == []
    await chat.send_request([make_user_message("hello")], model="gpt-9-unlisted")
    assert await get_doctor_problems(daemon_process, "--offline") == [("prices", "warning")]
    assert [request.path for request, _ in provider.relayed] == ["/v1/models"]


async def test_doctor_reports_each_fault(daemon_process, provider):
    async def reject_key(request):
        assert request.headers["authorization"] == "Bearer sk-secret"
        return web.json_response({}, status=401)

    provider.override = reject_key
    daemon_process.configure(
        '[upstream]\napi_key = "sk-secret"\n'
        f'[models.providers.keyless]\nbase_url = "{provider.url}"\napi_key_env = "UNSET"\n'
        f'[models.providers.down]\nbase_url = "http://127.0.0.1:{find_free_port()}/v1?key=sk-secret"'
    )
    daemon_process.config.chmod(0o644)
    daemon_process.state_directory.ensure_exists()
    (daemon_process.state_directory.path / "acsd.db").write_text("not a database" * 100)
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        daemon_process.environ["ACS_PORT"] = str(occupied_socket.getsockname()[1])
        problems = await get_doctor_problems(daemon_process)
    assert problems == [
        (check, "fault") for check in ("port", "permissions", "database", "keys", "upstream", "upstream")
    ]


async def test_doctor_reports_newer_database_and_invalid_config(daemon_process):
    daemon_process.state_directory.ensure_exists()
    with closing(sqlite3.connect(daemon_process.state_directory.path / "acsd.db")) as db:
        db.execute("PRAGMA user_version = 999")
    assert await get_doctor_problems(daemon_process) == [("database", "fault")]
    daemon_process.configure("prot = 1")
    assert "did you mean port" in (await daemon_process.run_cli("doctor")).text


def install_fake_manager(daemon, name):
    """Make a fake service manager `name` the only program on PATH. Return the file that logs its arguments."""
    directory = daemon.config.parent / "bin"
    directory.mkdir()
    (directory / name).write_text(f'#!/bin/sh\necho "$@" >> "{directory}/calls"\n')
    (directory / name).chmod(0o755)
    daemon.environ |= {"PATH": str(directory), "OPENAI_API_KEY": "sk-secret", "ACS_UPSTREAM_API_KEY": "sk-secret"}
    return directory / "calls"


async def test_service_installs_and_uninstalls_systemd_unit(daemon_process, tmp_path):
    calls, unit = install_fake_manager(daemon_process, "systemctl"), tmp_path / ".config/systemd/user/acsd.service"
    daemon_process.environ["ACS_STATE_DIR"] = str(tmp_path / '100% "mine"')
    daemon_process.environ |= {"HTTPS_PROXY": "http://me:secret@proxy.test", "NODE_EXTRA_CA_CERTS": "/etc/ours.pem"}
    preview = await daemon_process.run_cli("service", "install", "--dry-run")
    assert not unit.exists() and not calls.exists()

    assert f"Wrote {unit}" in (await daemon_process.run_cli("service", "install")).text
    text = unit.read_text()
    assert text.replace(":secret@", ":***@") in preview.text and "sk-secret" not in text
    assert unit.stat().st_mode & 0o077 == 0
    assert all(line in text for line in ("Restart=always", "=http://me:secret@proxy.test", "CA_CERTS=/etc/ours.pem"))
    assert f'ExecStart="{sys.executable}" "-P" "-m" "acsd" "start" "--foreground"\n' in text
    assert f'Environment="ACS_STATE_DIR={tmp_path}/100%% \\"mine\\""\n' in text
    await daemon_process.run_cli("service", "uninstall")
    assert not unit.exists()
    actions = ["daemon-reload", "enable acsd", "restart acsd", "disable --now acsd"]
    assert calls.read_text().splitlines() == [f"--user {action}" for action in actions]


async def test_service_installs_launchd_agent_and_restarts_through_launchctl(daemon_process, tmp_path):
    calls, path = install_fake_manager(daemon_process, "launchctl"), tmp_path / "Library/LaunchAgents/acsd.plist"
    await daemon_process.run_cli("service", "install")
    agent = plistlib.loads(path.read_bytes())
    assert agent["ProgramArguments"][-2:] == ["start", "--foreground"]

    daemon_process.environ = {
        "HOME": str(tmp_path),
        "PATH": daemon_process.environ["PATH"],
        **agent["EnvironmentVariables"],
    }
    await daemon_process.start()
    assert (await daemon_process.run_cli("restart")).code == 0
    domain = f"gui/{os.getuid()}"
    assert calls.read_text().splitlines() == [f"bootstrap {domain} {path}", f"kickstart -k {domain}/acsd"]


async def test_service_install_fails_without_service_manager(daemon_process, tmp_path):
    daemon_process.environ["PATH"] = str(tmp_path)
    result = await daemon_process.run_cli("service", "install")
    assert result.code == 1 and "neither systemd nor launchd" in result.text


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash 4.4")
def test_completion_script_completes_commands_in_bash():
    script = 'eval "$(acsd completion bash)"; COMP_WORDS=(acsd rest) COMP_CWORD=1\n'
    script += "_acsd_completion acsd; echo $COMPREPLY"
    environ = {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environ, text=True) == "restart\n"


def test_cli_imports_no_slow_or_posix_only_modules():
    script = "import sys, acsd.cli.main; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not imported & {"aiohttp", "asyncio", "fcntl", "mcp", "pydantic", "resource", "rich", "sqlite3", "termios"}
