"""Tests `acsd connect` and `acsd disconnect`, and what `acsd doctor` reports about their setups."""

import json
import tomllib

import pytest
from click.testing import CliRunner

from acsd.cli.main import main
from acsd.launch.setups import SETUPS
from tests.cli.test_system import get_doctor_problems
from tests.support.messages import make_user_message
from tests.support.provider import Provider
from tests.support.survival import find_free_port

USER_FILES = {
    "claude": {".claude/settings.json": '\ufeff{"env": {"ANTHROPIC_API_KEY": "sk-own0123456789abcdefghij"}}'},
    "codex": {".codex/config.toml": "# mine\nmodel = 'o3'\n\n[mcp_servers.mine]\ncommand = 'x'\n"},
    "gemini": {".env": "GEMINI_API_KEY=sk-own0123456789abcdefghij\n"},
    "opencode": {".config/opencode/opencode.jsonc": '{\n  // mine\n  "model": "a/b",\n}\n'},
    "openclaw": {".openclaw/openclaw.json": "{agents: {defaults: {model: 'a/b'}}}"},
    "pi": {},
}


@pytest.fixture
def connect(daemon_process):
    def run_connect(*arguments):
        return CliRunner().invoke(main, ["connect", *arguments], env=daemon_process.environ | {"ACS_PORT": "4321"})

    return run_connect


def write_files(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)


def snapshot_files(home):
    """Return the content of each file and directory in `home`, except acsd's state."""
    paths = (path for path in home.rglob("*") if not path.is_relative_to(home / "state"))
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.parametrize("client", SETUPS)
def test_connect_prints_files_that_parse(connect, daemon_process, client):
    steps = json.loads(connect(client, "--json").stdout)["steps"]
    for step in steps:
        if (step["file"] or "").endswith(".json"):
            json.loads(step["text"])
        elif step["file"] == str(daemon_process.config):
            daemon_process.configure(step["text"])
        elif (step["file"] or "").endswith(".toml"):
            tomllib.loads(step["text"])
    text = connect(client).stdout
    assert "http://127.0.0.1:4321" in text and "acsd start" in text
    assert ('"mcp"' in text) == (client not in ("aider", "mini"))


def test_connect_fills_in_the_window_and_never_prints_a_key(connect, daemon_process):
    daemon_process.configure('[upstream]\napi_key = "sk-configured"')
    text = connect("OpenClaw", "--model", "test-model").stdout
    assert '"contextWindow": 1000000' in text and '"apiKey": "unused"' in text
    assert "sk-configured" not in text


def test_connect_lists_clients_and_rejects_invalid_arguments(connect):
    assert connect().stdout.split() == list(SETUPS)
    assert "choose from claude" in connect("emacs").output
    assert connect("aider", "--model", "$(date)").exit_code == connect("aider", "--apply").exit_code == 2
    assert "needs --model NAME" in connect("pi", "--apply").output
    assert "password or query" in connect("codex", "--apply", "--upstream", "http://gateway.test/?key=1").output


@pytest.mark.parametrize("client", USER_FILES)
async def test_apply_is_idempotent_and_disconnect_restores_files(daemon, tmp_path, client):
    write_files(tmp_path, USER_FILES[client])
    original_files = snapshot_files(tmp_path)
    first = await daemon.run_cli("connect", client, "--apply", "--model", "test-model")
    assert first.code == 0 and f"+++ {tmp_path}" in first.text and "sk-own" not in first.text, first.text
    assert "sk-own" not in (tmp_path / f"state/connections/{client}.json").read_text()
    connected_files = snapshot_files(tmp_path)
    assert "already connected" in (await daemon.run_cli("connect", client, "--apply", "--model", "test-model")).text
    assert snapshot_files(tmp_path) == connected_files
    assert "is disconnected" in (await daemon.run_cli("disconnect", client)).text
    assert snapshot_files(tmp_path) == original_files


async def test_disconnect_keeps_later_edits_and_symbolic_link(daemon, tmp_path):
    write_files(tmp_path, {"dotfiles/claude.json": "{}", ".claude/other": ""})
    (file := tmp_path / ".claude/settings.json").symlink_to(tmp_path / "dotfiles/claude.json")
    await daemon.run_cli("connect", "claude", "--apply", "--statusline")
    settings = json.loads(file.read_text())
    assert settings["statusLine"]["command"].endswith(" statusline")
    settings["permissions"]["allow"].append("Read")
    file.write_text(json.dumps(settings | {"statusLine": {"command": "date"}}))
    assert await get_doctor_problems(daemon, "--offline") == [("clients", "warning")]
    assert "statusLine in" in (await daemon.run_cli("disconnect", "claude")).text
    assert json.loads(file.read_text()) == {"permissions": {"allow": ["Read"]}, "statusLine": {"command": "date"}}
    assert file.is_symlink()


async def test_apply_changes_no_file_if_one_is_invalid(daemon, tmp_path):
    write_files(tmp_path, {".claude.json": '{"mcpServers": '})
    original_files = snapshot_files(tmp_path)
    result = await daemon.run_cli("connect", "claude", "--apply")
    assert result.code == 1 and ".claude.json" in result.text and snapshot_files(tmp_path) == original_files


async def test_connected_client_reaches_its_own_provider_on_every_path(daemon, provider, http_client, tmp_path):
    file, headers = tmp_path / ".codex/config.toml", {"authorization": "Bearer sk-own"}
    async with Provider() as gateway:
        write_files(tmp_path, {".codex/config.toml": f'openai_base_url = "{gateway.url}"\n'})
        await daemon.run_cli("connect", "codex", "--apply")
        url = tomllib.loads(file.read_text())["openai_base_url"]
        body = {"model": "o3", "messages": [make_user_message("Hello")]}
        assert (await http_client.post(f"{url}/chat/completions", json=body, headers=headers)).status == 200
        assert (await http_client.get(f"{url}/files", headers=headers)).status == 200
        assert await get_doctor_problems(daemon) == []
    assert gateway.last.headers["authorization"] == "Bearer sk-own" and not provider.received
    assert [request.path for request, _ in gateway.relayed] == ["/v1/files", "/v1/models"]
    assert daemon.query_rows("SELECT run_id FROM calls") == [{"run_id": ""}]


async def test_doctor_judges_actual_setup_and_hook_starts_daemon(daemon_process, tmp_path):
    del daemon_process.environ["ACS_UPSTREAM_BASE_URL"]
    daemon_process.environ["ACS_PORT"] = port = str(find_free_port())
    assert await get_doctor_problems(daemon_process) == []
    write_files(tmp_path, {".codex/config.toml": f'openai_base_url = "http://localhost:{port}/v1"\n'})
    assert await get_doctor_problems(daemon_process) == [("clients", "fault"), ("daemon", "fault")]
    assert "pass --upstream" in (await daemon_process.run_cli("connect", "codex", "--apply")).text
    await daemon_process.run_cli("connect", "codex", "--apply", "--upstream", "openai")
    assert await get_doctor_problems(daemon_process, "--offline") == []
    await daemon_process.kill()
    assert (await daemon_process.run_cli("service", "start")).text == ""
    assert daemon_process.state_directory.is_locked()
