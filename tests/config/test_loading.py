"""Tests loading of TOML, Agent Cache Stabilizer's JSON, and environment overrides."""

import json
from pathlib import Path

import pytest

from acsd.config import document
from acsd.config.loading import ConfigSources, get_database_path, get_log_path
from acsd.errors import UserError
from tests.support.messages import make_session, make_user_message

ACS_JSON_CONFIG = {
    "host": "127.0.0.1",
    "port": 18900,
    "requestTimeoutMs": 1000,
    "upstream": {"baseUrl": "http://127.0.0.1:1/v1/chat/completions", "apiKey": "", "headers": {"X-Team": "a"}},
    "models": {
        "providers": {"myCloud": {"baseUrl": "http://127.0.0.1:2/v1", "apiKeyEnv": "CLOUD_KEY"}},
        "routes": {
            "fastOne": "myCloud",
            "headers": {"upstream": {"baseUrl": "http://127.0.0.1:3/v1", "apiKey": "k"}, "targetModel": "Qwen"},
        },
    },
    "identity": {"openclawSessionStore": "", "preferHeaders": ["x-team"], "subAgentSessionPattern": "child:"},
    "sessions": {"subAgentTtlMinutes": 5},
    "waterline": {"trimTriggerTokens": 9000, "trimTargetTokens": 6000, "archiveQaTokens": 100},
    "runtime": {"logDir": "./logs", "stateDir": "./state"},
    "state": {"enabled": True, "file": "main-state.json"},
    "logging": {"logUpstreamRoute": True, "fingerprintOnCacheRateBelow": 90, "debugDumpNext": False},
}


def load_config_text(tmp_path, text, name="config.toml", **environ):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ConfigSources({"ACS_CONFIG": str(tmp_path / name), **environ}).load_config()


def test_environment_overrides_config_file(tmp_path):
    toml = "port = 1\n[upstream]\nbase_url = 'http://127.0.0.1:1'\n[runtime]\nstate_dir = 'own'"
    environ = {"ACS_PORT": "2", "ACS_HOST": "localhost", "ACS_UPSTREAM_BASE_URL": "ollama", "ACS_STATE_DIR": "/else"}
    config = load_config_text(tmp_path, toml, **environ)
    assert (config.port, config.host, config.runtime.state_dir) == (2, "localhost", Path("/else"))
    assert config.upstream.base_url == "http://127.0.0.1:11434/v1"


def test_acs_json_config_is_converted(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ACS_JSON_CONFIG))
    environ = {"AGENT_CACHE_STABILIZER_CONFIG": str(tmp_path / "config.json")}
    config = ConfigSources(environ).load_config()
    inline = config.models.routes["headers"]
    assert (config.upstream.base_url, config.upstream.api_key) == ("http://127.0.0.1:1/v1", None)
    assert list(config.upstream.headers) == ["X-Team"]
    assert config.models.routes["fastOne"].provider == "myCloud"
    assert (inline.base_url, inline.model) == ("http://127.0.0.1:3/v1", "Qwen")
    assert (config.waterline.policy, config.waterline.archive_qa_tokens) == ("fixed", 100)
    assert config.sessions.sub_agent_mode == "passthrough"
    assert document.resolve_state_dir(environ) == tmp_path / "state"
    assert (get_log_path(config), get_database_path(config)) == (
        tmp_path / "logs/acsd.log",
        tmp_path / "state/main-state.db",
    )


async def test_acs_json_config_strips_identity_headers(chat, tmp_path):
    await chat.daemon.stop()
    (tmp_path / "config.json").write_text(json.dumps({"identity": {"preferHeaders": ["X-Team"]}}))
    chat.daemon.environ["ACS_CONFIG"] = str(tmp_path / "config.json")
    await chat.daemon.start()
    headers = dict.fromkeys(["session_id", "x-session-id", "x-session-affinity", "x-team", "x-other"], "a")
    assert headers.keys() & (await chat.send_request([make_user_message("Hi.")], headers=headers)).headers.keys() == {
        "x-other"
    }


async def test_disabled_state_keeps_albums_in_memory_only(chat):
    chat.daemon.configure("[state]\nenabled = false")
    await chat.daemon.restart()
    await chat.send_conversation(make_session("A private task.", count=2))
    assert (await chat.get_state("one"))["messages"] == 5
    assert len(chat.daemon.query_rows("SELECT id FROM calls")) == 3
    assert not any(b"A private task" in path.read_bytes() for path in chat.daemon.state_directory.path.iterdir())


@pytest.mark.parametrize(("name", "text"), [("c.toml", "# é\nport = 7\n"), ("c.json", '{\n"port": 7\n}\n')])
def test_config_accepts_bom_and_crlf(tmp_path, name, text):
    assert load_config_text(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"), name).port == 7


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ("prot = 1", "unknown key prot; did you mean port?"),
        ("[waterline]\ntrim_triger_tokens = 1", "did you mean waterline.trim_trigger_tokens?"),
        ("[waterlines]\npolicy = 'fixed'", "did you mean waterline?"),
        ("[models.routes]\nfast = { modle = 'a' }", "did you mean models.routes.fast.model?"),
        ("[upstream]\nport = 1", "did you mean port, above the first [section]?"),
        ("policy = 'fixed'", "did you mean waterline.policy?"),
        ("[budget.daily]\nusdd = 1", "did you mean budget.daily.usd?"),
        ("[models.routes]\nfast = 'nobody'", 'names the provider "nobody"'),
        ("[prices.m]\ninput = 1", "both input and output are required"),
        ("[prices.gpt-5.4]\ninput = 1\noutput = 1", 'a name with a dot needs quotes, as in prices."gpt-5.4"'),
        ("[upstream]\nbase_url = 'api.example.com'", "starts with http://"),
        ("[upstream]\napi_key_env = 'sk-secret'", "not the key itself"),
        ("[upstream]\nbase_url = 'http://me:sk-secret@127.0.0.1'", "not in the URL"),
        ("[waterline]\ntrim_trigger_tokens = 5\ntrim_target_tokens = 6", "must not be above"),
        ("\nport = [", "not valid TOML"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_config_error_gives_advice_without_leaking_api_key(tmp_path, toml, expected_message):
    with pytest.raises(UserError) as error:
        load_config_text(tmp_path, toml)
    assert expected_message in str(error.value) and "sk-secret" not in str(error.value)


async def test_config_edit_applies_to_next_request_unless_invalid(chat):
    for toml in ("[models.routes]\nalias = { model = 'real' }", "[models"):
        chat.daemon.configure(toml)
        assert (await chat.send_request([make_user_message("Hi.")], model="alias")).model == "real"
    assert "not valid TOML" in chat.daemon.services.config.error
