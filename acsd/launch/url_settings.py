"""Locates the setting from which each client reads its provider's base URL."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from acsd.config.document import Tree
from acsd.config.presets import PRESETS
from acsd.launch import claude, codex, gemini, plugins
from acsd.launch.edits import get_value
from acsd.launch.launch import get_table, merge_trees

TreeReader = Callable[[Path], Tree]

GEMINI_AUTH_PATH = ("security", "auth", "selectedType")


class UrlSetting(NamedTuple):
    """A key in a client's file, and the URL that is in effect, which is empty if only the client knows it."""

    file: Path
    path: tuple[str, ...]
    url: str


def find_claude_url(environ: Mapping[str, str], read_tree: TreeReader) -> UrlSetting:
    endpoint = find_claude_endpoint(environ, read_tree)
    return UrlSetting(claude.get_user_files(environ)[0], ("env", endpoint.variable), endpoint.upstream)


def find_claude_endpoint(environ: Mapping[str, str], read_tree: TreeReader) -> claude.Endpoint:
    settings = read_tree(claude.get_user_files(environ)[0])
    return claude.find_endpoint(merge_trees(dict(environ), get_table(settings, "env")))


def find_codex_url(environ: Mapping[str, str], read_tree: TreeReader) -> UrlSetting:
    file = codex.get_config_directory(environ) / "config.toml"
    provider = str(read_tree(file).get("model_provider", "openai"))
    if provider != "openai":
        return _read_setting(read_tree, file, ("model_providers", provider, "base_url"))
    setting = _read_setting(read_tree, file, ("openai_base_url",))
    return setting._replace(url=setting.url or PRESETS["openai"].base_url)


def find_gemini_url(environ: Mapping[str, str], read_tree: TreeReader) -> UrlSetting:
    env_files = gemini.list_home_env_files(environ)
    file = next(filter(Path.is_file, env_files), env_files[0])  # a new file would hide an existing one
    env = read_tree(file) | dict(environ)
    selected_type = get_value(read_tree(gemini.get_config_directory(environ) / "settings.json"), GEMINI_AUTH_PATH)
    auth_type = gemini.get_auth_type(env, selected_type)
    variable, default_url = gemini.get_url_setting(auth_type, env)
    is_supported = auth_type in (gemini.API_KEY_AUTH, gemini.VERTEX_AUTH)
    return UrlSetting(file, (variable,), (env.get(variable) or default_url) if is_supported else "")


def find_opencode_url(environ: Mapping[str, str], read_tree: TreeReader, client: str = "opencode") -> UrlSetting:
    directory = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / client
    file = next(filter(Path.is_file, [directory / f"{client}.jsonc"]), directory / f"{client}.json")
    name = _get_provider_name(read_tree(file).get("model"))
    version_2_setting = _read_setting(read_tree, file, ("providers", name, "settings", "baseURL"))
    if version_2_setting.url:
        return version_2_setting
    return _read_setting(read_tree, file, ("provider", name, "options", "baseURL"))


def find_pi_url(environ: Mapping[str, str], read_tree: TreeReader) -> UrlSetting:
    directory = plugins.get_pi_directory(environ)
    name = str(read_tree(directory / "settings.json").get("defaultProvider"))
    return _read_setting(read_tree, directory / "models.json", ("providers", name, "baseUrl"))


def find_openclaw_url(environ: Mapping[str, str], read_tree: TreeReader) -> UrlSetting:
    directory = Path(environ.get("OPENCLAW_STATE_DIR") or Path.home() / ".openclaw")
    file = Path(environ.get("OPENCLAW_CONFIG_PATH") or directory / "openclaw.json").expanduser()
    name = _get_provider_name(get_value(read_tree(file), get_openclaw_model_path(read_tree(file))))
    return _read_setting(read_tree, file, ("models", "providers", name, "baseUrl"))


def get_openclaw_model_path(settings: Tree) -> tuple[str, ...]:
    path = ("agents", "defaults", "model")
    return path if isinstance(get_value(settings, path), str) else (*path, "primary")


def _get_provider_name(model: Any) -> str:
    return str(model).partition("/")[0]


def _read_setting(read_tree: TreeReader, file: Path, path: tuple[str, ...]) -> UrlSetting:
    return UrlSetting(file, path, str(get_value(read_tree(file), path) or "").rstrip("/"))


URL_FINDERS: dict[str, Callable[[Mapping[str, str], TreeReader], UrlSetting]] = {
    "claude": find_claude_url,
    "codex": find_codex_url,
    "gemini": find_gemini_url,
    "opencode": find_opencode_url,
    "openclaw": find_openclaw_url,
    "pi": find_pi_url,
}
