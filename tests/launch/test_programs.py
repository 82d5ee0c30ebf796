"""Tests each client's arguments and environment. Nothing is sent: `make_proxy_url` replaces registration."""

import json
import tomllib
from pathlib import Path

import pytest

from acsd.errors import UserError
from acsd.launch import claude, codex, programs
from acsd.launch.launch import AcsdCommand, Launch

ACSD = AcsdCommand(["/opt/my tools/acsd"], {"ACS_RUN_ID": "r1"})
OPENAI, ANTHROPIC, GATEWAY = "https://api.openai.com/v1", "https://api.anthropic.com/v1", "http://gateway.test/v1"


def make_proxy_url(url):
    return f"<{url}>"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for directory in ("home", "scratch", "project/.git"):
        (tmp_path / directory).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(codex, "_SYSTEM_SETTINGS", tmp_path / "system.toml")
    monkeypatch.chdir(tmp_path / "project")


def write_windows_file(file, content):
    """Write `content`, as JSON unless it is a string, with a BOM and CRLF line endings."""
    path = Path(file).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig", newline="\r\n")


def prepare_launch(name, *arguments, upstream=None, token=None, version="1.19.5", mcp=True, **environ):
    temp_directory = Path.cwd().parent / "scratch"
    registration_url = "http://127.0.0.1:1/admin/runs/r1"
    launch = Launch(
        ["sh", "-c", f"echo {version}"],
        list(arguments),
        environ,
        temp_directory,
        make_proxy_url,
        registration_url,
        temp_directory / "token",
        upstream,
        token,
        ACSD,
        mcp,
        False,
    )
    programs.prepare_launch(name, launch)
    return launch


def get_claude_settings(launch):
    [text] = launch.get_option_values("--settings")
    return json.loads(text if text.startswith("{") else Path(text).read_text())


def get_codex_settings(launch):
    return tomllib.loads("\n".join(launch.get_option_values("--config")))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/usr/local/bin/claude -p hi", ("claude", 1)),
        ("Codex.cmd", ("codex", 1)),
        ("npx -y @openai/codex@latest exec", ("codex", 3)),
        ("uvx mini-swe-agent", ("mini", 2)),
        ("python agent.py", ("python", 1)),
    ],
)
def test_identify_program_returns_name_and_prefix_length(command, expected):
    assert programs.identify_program(command.split()) == expected


def test_claude_defaults_to_anthropic_as_first_party():
    launch = prepare_launch("claude", "fix it")
    assert get_claude_settings(launch)["env"] == {
        claude.BASE_URL_VARIABLE: make_proxy_url(ANTHROPIC),
        claude.FIRST_PARTY_VARIABLE: "1",
    }
    assert json.loads(launch.get_option_values("--mcp-config")[0]) == {"mcpServers": {"acsd": ACSD.mcp_entry}}
    assert launch.arguments[-1] == "fix it"


def test_claude_settings_override_environment():
    write_windows_file("~/.claude/settings.json", {"env": {claude.BASE_URL_VARIABLE: "http://gateway.test/"}})
    launch = prepare_launch("claude", ANTHROPIC_BASE_URL="http://other.test")
    assert get_claude_settings(launch)["env"] == {claude.BASE_URL_VARIABLE: make_proxy_url(GATEWAY)}
    launch = prepare_launch("claude", "--setting-sources", "project", ANTHROPIC_BASE_URL="http://other.test")
    assert launch.environ[claude.BASE_URL_VARIABLE] == make_proxy_url("http://other.test/v1")


def test_claude_settings_option_is_merged():
    user_hook, recap_command = claude.build_hook("", "date"), "ACS_RUN_ID=r1 '/opt/my tools/acsd' hook session-start"
    write_windows_file(
        "mine.json",
        {
            "model": "m",
            "hooks": {"SessionStart": [user_hook]},
            "permissions": {"allow": ["Read"]},
            "env": {claude.BASE_URL_VARIABLE: "http://gateway.test"},
        },
    )
    assert get_claude_settings(prepare_launch("claude", "--settings", "mine.json")) == {
        "model": "m",
        "permissions": {"allow": ["Read", claude.RECALL_TOOL]},
        "hooks": {"SessionStart": [user_hook, claude.build_hook("compact", recap_command)]},
        "env": {claude.BASE_URL_VARIABLE: make_proxy_url(GATEWAY)},
    }


def test_claude_project_base_url_requires_trust():
    write_windows_file(".claude/settings.json", {"env": {claude.BASE_URL_VARIABLE: "http://gateway.test"}})
    with pytest.raises(UserError, match="does not trust"):
        prepare_launch("claude")
    assert prepare_launch("claude", upstream="anthropic").environ[claude.BASE_URL_VARIABLE] == make_proxy_url(
        "anthropic"
    )
    write_windows_file("~/.claude.json", {"projects": {str(Path.cwd()): {"hasTrustDialogAccepted": True}}})
    assert prepare_launch("claude").environ[claude.BASE_URL_VARIABLE] == make_proxy_url(GATEWAY)


def test_launch_rejects_unsupported_provider_and_invalid_settings():
    with pytest.raises(UserError, match="CLAUDE_CODE_USE_BEDROCK"):
        prepare_launch("claude", CLAUDE_CODE_USE_BEDROCK="1")
    with pytest.raises(UserError, match="amazon-bedrock"):
        prepare_launch("codex", "-c", "model_provider=amazon-bedrock")
    write_windows_file("~/.codex/config.toml", "model_provider = ")
    with pytest.raises(UserError, match=r"cannot parse .*config\.toml"):
        prepare_launch("codex")


def test_codex_keeps_its_built_in_provider():
    launch = prepare_launch("codex", "exec", "--", "-c is a prompt")
    assert get_codex_settings(launch) == {
        "openai_base_url": f"{make_proxy_url(OPENAI)}/v1",
        "mcp_servers": {"acsd": codex.build_mcp_config(ACSD)},
    }
    assert launch.arguments[-2:] == ["--", "-c is a prompt"]


@pytest.mark.parametrize("choice", [["-p", "work"], ["--profile=work"], ["-c", "model_provider=ours"], ["-pwork"]])
def test_codex_keeps_user_defined_provider(choice):
    write_windows_file("~/.codex/config.toml", f'[model_providers.ours]\nbase_url = "{GATEWAY}"\n')
    write_windows_file("~/.codex/work.config.toml", 'model_provider = "ours"\n')
    settings = get_codex_settings(prepare_launch("codex", *choice, mcp=False))
    assert settings == {
        "model_provider": "ours",
        "model_providers": {"ours": {"base_url": f"{make_proxy_url(GATEWAY)}/v1"}},
    }


def test_codex_routes_local_provider():
    launch = prepare_launch("codex", "--oss", "--local-provider", "lmstudio")
    assert launch.environ["CODEX_OSS_BASE_URL"] == f"{make_proxy_url('http://localhost:1234/v1')}/v1"


@pytest.mark.parametrize("name", ["claude", "codex", "opencode", "pi"])
def test_access_token_is_passed_outside_command_line(name):
    launch = prepare_launch(name, token="long-secret")
    assert "long-secret" not in " ".join(launch.arguments)
    assert "long-secret" in str([launch.environ, *(path.read_text() for path in launch.temp_directory.iterdir())])


def test_opencode_keeps_its_inline_configuration():
    launch = prepare_launch(
        "opencode", OPENCODE_CONFIG_CONTENT='{"model": "a/b", "plugin": ["mine"], "mcp": {"x": {}}}'
    )
    settings = json.loads(launch.environ["OPENCODE_CONFIG_CONTENT"])
    assert (settings["model"], settings["plugin"][0], list(settings["mcp"])) == ("a/b", "mine", ["x", "acsd"])


@pytest.mark.parametrize(("arguments", "is_standalone"), [([], True), (["run", "hi"], True), (["auth", "list"], False)])
def test_opencode_2_gets_plugin_directory_and_private_server(arguments, is_standalone):
    launch = prepare_launch("opencode", *arguments, version="opencode v2.2.5")
    assert json.loads(launch.environ["OPENCODE_CONFIG_CONTENT"])["plugin"] == [launch.temp_directory.as_uri()]
    assert launch.arguments == arguments + ["--standalone"] * is_standalone


@pytest.mark.parametrize(
    ("command", "environ", "reason"),
    [
        ("gemini", {"GOOGLE_GENAI_USE_GCA": "true"}, "signed in with Google"),
        ("opencode --pure", {}, "--pure"),
        ("opencode run --server http://host.test", {}, "opencode server"),
        ("pi --model amazon-bedrock/nova", {}, "amazon-bedrock"),
        ("codex cloud", {}, "another server"),
        ("openclaw", {}, "its own settings"),
        ("amp", {}, "own service"),
    ],
)
def test_launch_reports_why_calls_would_bypass_acsd(command, environ, reason):
    [reported_reason] = prepare_launch(*command.split(), **environ).bypass_reasons
    assert reason in reported_reason


def test_gemini_reads_base_url_from_home_but_not_from_project():
    write_windows_file("~/.gemini/.env", "GOOGLE_GEMINI_BASE_URL=http://gateway.test\n")
    assert prepare_launch("gemini").environ == {"GOOGLE_GEMINI_BASE_URL": make_proxy_url("http://gateway.test")}
    write_windows_file(".env", "GOOGLE_GEMINI_BASE_URL=http://other.test\n")
    launch = prepare_launch("gemini")
    assert launch.environ == {} and "export it" in launch.bypass_reasons[0]


def test_gemini_uses_vertex_region():
    write_windows_file("~/.gemini/settings.json", '// mine\n{"security": {"auth": {"selectedType": "vertex-ai"}}}')
    environ = prepare_launch("gemini", GOOGLE_CLOUD_LOCATION="asia-east1").environ
    assert environ["GOOGLE_VERTEX_BASE_URL"] == make_proxy_url("https://asia-east1-aiplatform.googleapis.com")


def test_azure_endpoint_suppresses_openai_default():
    environ = prepare_launch("node", AZURE_OPENAI_ENDPOINT="https://ours.openai.azure.com/").environ
    assert environ["AZURE_OPENAI_ENDPOINT"] == make_proxy_url("https://ours.openai.azure.com")
    assert "OPENAI_BASE_URL" not in environ


def test_pi_subcommands_are_unchanged():
    assert prepare_launch("pi", "install", "x").arguments == ["install", "x"]


def test_generic_program_gets_default_base_urls():
    environ = prepare_launch("python").environ
    assert environ["OPENAI_BASE_URL"] == environ["OPENAI_API_BASE"] == f"{make_proxy_url(OPENAI)}/v1"
    assert environ["ANTHROPIC_BASE_URL"] == make_proxy_url(ANTHROPIC)


def test_default_base_url_does_not_override_user_setting():
    environ = prepare_launch("python", OPENAI_API_BASE=GATEWAY).environ
    assert environ["OPENAI_API_BASE"] == f"{make_proxy_url(GATEWAY)}/v1"
    assert "OPENAI_BASE_URL" not in environ
    assert prepare_launch("hermes").environ == prepare_launch("qwen").environ == {}


def test_env_file_base_url_suppresses_default_and_warns():
    write_windows_file(".env", f'export OPENAI_BASE_URL="{GATEWAY}"\nOPENAI_API_KEY=sk-gateway\n')
    launch = prepare_launch("python")
    assert not any(name.startswith("OPENAI") for name in launch.environ)
    assert "sets OPENAI_BASE_URL" in launch.bypass_reasons[0]
    assert prepare_launch("python", upstream=GATEWAY).environ["OPENAI_BASE_URL"] == f"{make_proxy_url(GATEWAY)}/v1"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".env", f"OPENAI_API_BASE={GATEWAY} # ours\n"),
        ("~/.aider.conf.yml", f"#openai-api-base: xxx\nopenai-api-base: '{GATEWAY}'\n"),
        (".aider.conf.yml", f"set-env:\n  - OPENAI_API_BASE={GATEWAY}\n"),
    ],
)
def test_aider_files_override_environment(file, text):
    write_windows_file(file, text)
    launch = prepare_launch("aider", OPENAI_API_BASE="http://other.test/v1")
    assert launch.get_option_values("--openai-api-base") == [f"{make_proxy_url(GATEWAY)}/v1"]


def test_qwen_and_mini_base_urls_are_read_from_their_env_files():
    write_windows_file("~/.qwen/.env", f"OPENAI_BASE_URL={GATEWAY}\n")
    write_windows_file("~/mini/.env", f"OPENAI_API_BASE='{GATEWAY}'\n")
    assert prepare_launch("qwen").environ["OPENAI_BASE_URL"] == f"{make_proxy_url(GATEWAY)}/v1"
    mini = prepare_launch("mini", MSWEA_GLOBAL_CONFIG_DIR=str(Path.home() / "mini"))
    assert mini.environ["OPENAI_API_BASE"] == f"{make_proxy_url(GATEWAY)}/v1"


def test_qwen_keeps_dashscope_mode_unless_project_sets_base_url():
    dashscope = "https://dashscope.aliyuncs.com/compatible-mode/v1"
    write_windows_file("~/.qwen/settings.json", {"security": {"auth": {"baseUrl": dashscope}}})
    environ = prepare_launch("qwen").environ
    assert environ["OPENAI_BASE_URL"] == environ["DASHSCOPE_PROXY_BASE_URL"] == f"{make_proxy_url(dashscope)}/v1"
    write_windows_file(".qwen/.env", f"OPENAI_BASE_URL={GATEWAY}")
    assert prepare_launch("qwen").environ == {}


def test_launch_adds_acsd_host_to_no_proxy():
    environ = prepare_launch("python", HTTP_PROXY="http://proxy.test", NO_PROXY="intranet").environ
    assert environ["no_proxy"] == environ["NO_PROXY"] == "intranet,127.0.0.1"
