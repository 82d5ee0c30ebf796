import tomllib

from acsd.config.schema import Config


async def test_config_init_creates_valid_private_file_once(daemon_process):
    daemon_process.config.unlink()
    assert "config init" in (await daemon_process.run_cli("config", "check")).text
    assert (await daemon_process.run_cli("config", "init")).code == 0
    assert daemon_process.config.stat().st_mode & 0o077 == 0
    assert "is valid" in (await daemon_process.run_cli("config", "check")).text
    second_result = await daemon_process.run_cli("config", "init")
    assert second_result.code == 1 and "already exists" in second_result.text


async def test_config_show_prints_toml_with_keys_masked(daemon_process):
    daemon_process.configure(
        "[upstream]\napi_key = 'sk-secret'\nheaders = { 'X-Key' = 'sk-secret' }\n"
        "[models.routes]\n'a.b' = { base_url = 'http://127.0.0.1:1/v1?key=sk-secret' }"
    )
    toml_result, json_result = (
        await daemon_process.run_cli("config", "show"),
        await daemon_process.run_cli("config", "show", "--json"),
    )
    assert "sk-secret" not in toml_result.text + json_result.text
    assert Config.model_validate(tomllib.loads(toml_result.text)).models.routes.keys() == {"a.b"}
    assert tomllib.loads(toml_result.text) == json_result.json()
    assert json_result.json()["waterline"]["trim_trigger_tokens"] == 320_000


async def test_config_show_masks_credentials_in_retriever_url(daemon_process):
    daemon_process.configure('[recall]\nretriever = "http://ann:s3cret@127.0.0.1:1/find?key=s3cret"')
    output = (await daemon_process.run_cli("config", "show")).text
    assert "127.0.0.1:1/find?key=" in output and "s3cret" not in output
