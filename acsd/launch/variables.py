"""Programs that read their base URL from the environment: the official SDKs, LiteLLM, Aider and Qwen Code.

A program may also read a base URL and its API key from a file. A default URL set here would then send that key to the
wrong provider, so no default is set for a variable that such a file defines.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from platformdirs import user_config_path

from acsd.config.presets import PRESETS
from acsd.launch import gemini
from acsd.launch.launch import (
    MCP_NAME,
    Launch,
    find_project_root,
    get_table,
    is_enabled,
    parse_assignments,
    read_assignments,
    read_settings,
    read_text,
)


class _Provider(NamedTuple):
    default_url: str | None  # the value that an unset variable implies, if there is one
    variables: tuple[str, ...]  # the SDK's, then LiteLLM's
    registered_suffix: str = ""  # appended to the variable's value to form the provider's base URL
    proxy_suffix: str = "/v1"  # appended to acsd's URL to form the variable's new value


_OPENAI = _Provider(PRESETS["openai"].base_url, ("OPENAI_BASE_URL", "OPENAI_API_BASE"))
_AZURE = _Provider(None, ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"), proxy_suffix="")
_OTHER_PROVIDERS = (
    _Provider(
        PRESETS["anthropic"].base_url.removesuffix("/v1"), ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), "/v1", ""
    ),
    _Provider(PRESETS["deepseek"].base_url, ("DEEPSEEK_API_BASE",)),
    _Provider(PRESETS["openrouter"].base_url, ("OPENROUTER_API_BASE",)),
    _Provider(gemini.DEFAULT_URL, (gemini.BASE_URL_VARIABLE,), proxy_suffix=""),
    _Provider(f"{gemini.DEFAULT_URL}/v1beta", ("GEMINI_API_BASE",), proxy_suffix="/v1beta"),
    _AZURE,
)


def prepare_generic(launch: Launch) -> None:
    env = launch.environ
    # OpenAI's JavaScript SDK prefers OPENAI_BASE_URL to the Azure endpoint, and would send the Azure key there.
    is_azure_only = any(map(env.get, _AZURE.variables)) and not env.get("OPENAI_API_KEY")
    openai = _OPENAI._replace(default_url=None) if is_azure_only else _OPENAI
    vertex_url = gemini.get_url_setting(gemini.VERTEX_AUTH, env)[1]
    uses_vertex = is_enabled(env.get("GOOGLE_GENAI_USE_VERTEXAI"))
    vertex = _Provider(vertex_url if uses_vertex else None, (gemini.VERTEX_URL_VARIABLE,), proxy_suffix="")
    _redirect_providers(launch, (openai, vertex, *_OTHER_PROVIDERS), _list_ancestor_paths(".env"))
    gemini.pin_auth_type(launch, env)  # the program may start Gemini CLI


def prepare_self_configured(settings_file: str, launch: Launch) -> None:
    """Prepare an agent whose provider is set only in `settings_file`, which is relative to the home directory."""
    if f":{urlsplit(launch.registration_url).port}" not in read_text(Path.home() / settings_file):
        launch.bypass_reasons.append("this agent takes its provider from its own settings; see `acsd connect`.")
    _redirect_providers(launch, (_OPENAI, *_OTHER_PROVIDERS), [], use_default_url=False)


def prepare_hosted(launch: Launch) -> None:
    launch.bypass_reasons.append("this agent calls models through its vendor's own service.")


def prepare_mini(launch: Launch) -> None:
    directory = launch.environ.get("MSWEA_GLOBAL_CONFIG_DIR") or user_config_path("mini-swe-agent")
    _load_base_url_variables(launch, Path(directory) / ".env")
    prepare_generic(launch)


def prepare_aider(launch: Launch) -> None:
    """Route Aider through acsd. Its options override its files, which override the environment."""
    directories = [Path.home(), find_project_root(), Path.cwd()]
    env_files = [*(directory / ".env" for directory in directories), *map(Path, launch.get_option_values("--env-file"))]
    config_files = [
        *(directory / ".aider.conf.yml" for directory in directories),
        *map(Path, launch.get_option_values("-c", "--config")),
    ]
    env = launch.environ | read_assignments(env_files)
    env |= parse_assignments("\n".join([*map(read_text, config_files), *launch.get_option_values("--set-env")]))
    *_, option_url = None, *launch.get_option_values("--openai-api-base")
    base_url = (
        option_url or env.get("AIDER_OPENAI_API_BASE") or env.get("openai-api-base") or env.get("OPENAI_API_BASE")
    )
    proxy_url = f"{launch.get_proxy_url(env.get('OPENAI_BASE_URL') or base_url or PRESETS['openai'].base_url)}/v1"
    launch.append_options(f"--openai-api-base={proxy_url}")
    if "OPENAI_BASE_URL" in launch.environ:
        launch.environ["OPENAI_BASE_URL"] = proxy_url
    _redirect_providers(launch, _OTHER_PROVIDERS, [*env_files, *config_files])


def prepare_qwen(launch: Launch) -> None:
    """Route Qwen Code through acsd if its base URL is known. Its default provider is not OpenAI, so none is assumed."""
    home = Path(launch.environ.get("QWEN_HOME") or Path.home() / ".qwen")
    *_, option_url = None, *launch.pop_option("--openai-base-url")
    if base_url := launch.upstream or option_url or launch.environ.get("OPENAI_BASE_URL") or _read_qwen_base_url(home):
        launch.environ["OPENAI_BASE_URL"] = proxy_url = f"{launch.get_proxy_url(base_url)}/v1"
        if re.match(r"https://[\w.-]+\.aliyuncs\.com/", base_url):
            launch.environ["DASHSCOPE_PROXY_BASE_URL"] = proxy_url  # keeps DashScope prompt caching enabled
    else:
        launch.bypass_reasons.append(
            "Qwen Code's provider is not known: set OPENAI_BASE_URL, or use `acsd run --upstream`."
        )
    if '"baseUrl"' in json.dumps(read_settings(home / "settings.json").get("modelProviders")):
        launch.bypass_reasons.append("a model under Qwen Code's modelProviders has a baseUrl of its own.")
    if launch.offers_mcp and not launch.get_option_values("--mcp-config") and launch.arguments[:1] != ["mcp"]:
        launch.append_options(f"--mcp-config={json.dumps({'mcpServers': {MCP_NAME: launch.acsd.mcp_entry}})}")


def _read_qwen_base_url(home: Path) -> str | None:
    """Return the base URL in the user's Qwen Code files.

    Return None if a project file also sets one, because precedence then depends on whether the project is trusted.
    """
    files = _list_ancestor_paths(".env", ".qwen/.env", ".qwen/settings.json")
    project_texts = [read_text(path) for path in files if path.parent not in (home, Path.home())]
    if any("OPENAI_BASE_URL" in text or '"baseUrl"' in text for text in project_texts):
        return None
    settings = get_table(read_settings(home / "settings.json"), "security", "auth")
    return read_assignments([Path.home() / ".env", home / ".env"]).get("OPENAI_BASE_URL") or settings.get("baseUrl")


def _redirect_providers(
    launch: Launch, providers: Iterable[_Provider], files: Sequence[Path], use_default_url: bool = True
) -> None:
    """Replace the base URL variables of `providers` with acsd URLs, and report those defined only in `files`.

    If `use_default_url` is set, a provider with no variable defined anywhere is routed to its default URL.
    """
    if launch.access_token:
        launch.notes.append("acsd has an access token, which this program must send as its key or in x-acs-token.")
    defining_files = {name: path for path in files for name in read_assignments([path])}
    for provider in providers:
        base_urls = {name: launch.environ[name] for name in provider.variables if launch.environ.get(name)}
        file_only_names = [name for name in provider.variables if name in defining_files and name not in base_urls]
        if file_only_names and not launch.upstream:
            launch.bypass_reasons.append(
                f"{defining_files[file_only_names[0]]} sets {file_only_names[0]}."
                " Export that variable, or name the provider with `acsd run --upstream`."
            )
        # Precedence among these variables differs by library, so a default could override one set by the user.
        if provider.default_url and (launch.upstream or (use_default_url and not base_urls and not file_only_names)):
            base_urls = dict.fromkeys(provider.variables, provider.default_url)
        elif launch.upstream:
            base_urls |= dict.fromkeys(file_only_names, launch.upstream)
        for name, value in base_urls.items():
            proxy_url = launch.get_proxy_url(value.rstrip("/") + provider.registered_suffix)
            launch.environ[name] = proxy_url + provider.proxy_suffix


def _load_base_url_variables(launch: Launch, path: Path) -> None:
    """Add the base URL variables in `path`, a file that the program always reads, unless they are already set."""
    names = {name for provider in (_OPENAI, *_OTHER_PROVIDERS) for name in provider.variables}
    launch.environ = {name: value for name, value in read_assignments([path]).items() if name in names} | launch.environ


def _list_ancestor_paths(*names: str) -> list[Path]:
    """Return each of `names` in the working directory and in each of its ancestors."""
    return [directory / name for directory in (Path.cwd(), *Path.cwd().parents) for name in names]
