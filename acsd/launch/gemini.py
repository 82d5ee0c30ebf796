"""Gemini CLI. It reads its base URL from the environment, or else from the first .env file that it finds."""

from collections.abc import Mapping
from pathlib import Path

from acsd.config.state_directory import TOKEN_HEADER
from acsd.launch.launch import Launch, get_table, is_enabled, merge_trees, read_assignments, read_settings

BASE_URL_VARIABLE = "GOOGLE_GEMINI_BASE_URL"
VERTEX_URL_VARIABLE = "GOOGLE_VERTEX_BASE_URL"
DEFAULT_URL = "https://generativelanguage.googleapis.com"
API_KEY_AUTH, VERTEX_AUTH = "gemini-api-key", "vertex-ai"
SIGN_IN_PROBLEM = "Gemini CLI is signed in with Google, whose API acsd does not support; use an API key"

_HEADERS_VARIABLE = "GEMINI_CLI_CUSTOM_HEADERS"


def prepare_gemini(launch: Launch) -> None:
    """Route Gemini CLI through acsd, unless it is signed in with Google."""
    env_file = find_env_file(launch.environ, Path.cwd(), launch.has_flag("--ignore-env"))
    file_variables = read_assignments([env_file] if env_file else [])
    env = file_variables | launch.environ
    auth_type = get_auth_type(env, read_selected_auth_type(launch.environ))
    if auth_type not in (API_KEY_AUTH, VERTEX_AUTH):
        launch.bypass_reasons.append(f"{SIGN_IN_PROBLEM}.")
        return
    variable, default_url = get_url_setting(auth_type, env)
    is_project_file = env_file not in list_home_env_files(launch.environ)
    if is_project_file and variable in file_variables and not (launch.upstream or launch.environ.get(variable)):
        # Gemini CLI lets only a trusted project redirect the user's API key. acsd must not bypass that check.
        launch.bypass_reasons.append(f"{env_file} sets {variable}; export it, or use `acsd run --upstream`.")
        return
    launch.environ[variable] = launch.get_proxy_url(env.get(variable) or default_url)
    pin_auth_type(launch, env)
    if launch.access_token:
        headers = [env.get(_HEADERS_VARIABLE), f"{TOKEN_HEADER}: {launch.access_token}"]
        launch.environ[_HEADERS_VARIABLE] = ", ".join(filter(None, headers))


def pin_auth_type(launch: Launch, env: Mapping[str, str]) -> None:
    """Select the API key if no type is selected: a base URL would imply the type "gateway", which then is rejected."""
    if env.get("GEMINI_API_KEY") and not read_selected_auth_type(launch.environ):
        launch.environ["GEMINI_CLI_AUTH_OVERRIDE"] = get_auth_type(env, None)


def get_auth_type(env: Mapping[str, str], selected_type: str | None) -> str:
    if selected_type:
        return API_KEY_AUTH if selected_type == "gateway" else selected_type
    if is_enabled(env.get("GOOGLE_GENAI_USE_GCA")):
        return "oauth-personal"
    return VERTEX_AUTH if is_enabled(env.get("GOOGLE_GENAI_USE_VERTEXAI")) else API_KEY_AUTH


def get_url_setting(auth_type: str, env: Mapping[str, str]) -> tuple[str, str]:
    """Return the variable that holds the base URL for `auth_type`, and its default value."""
    if auth_type != VERTEX_AUTH:
        return BASE_URL_VARIABLE, DEFAULT_URL
    location = "global" if env.get("GOOGLE_API_KEY") else env.get("GOOGLE_CLOUD_LOCATION") or "global"
    return VERTEX_URL_VARIABLE, get_vertex_url(location)


def get_vertex_url(location: str) -> str:
    """Return the origin of Vertex AI for a region, a multi-region or "global"."""
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"


def get_config_directory(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("GEMINI_CLI_HOME") or Path.home()) / ".gemini"


def list_home_env_files(environ: Mapping[str, str]) -> list[Path]:
    directory = get_config_directory(environ)
    return [directory / ".env", directory.parent / ".env"]


def find_env_file(environ: Mapping[str, str], directory: Path, ignore_project: bool = False) -> Path | None:
    """Return the only .env file that Gemini CLI reads when it starts in `directory`."""
    names = (".gemini/.env",) if ignore_project else (".gemini/.env", ".env")
    paths = [parent / name for parent in (directory, *directory.parents) for name in names]
    return next(filter(Path.is_file, [*paths, *list_home_env_files(environ)]), None)


def read_selected_auth_type(environ: Mapping[str, str]) -> str | None:
    files = (get_config_directory(environ) / "settings.json", Path.cwd() / ".gemini/settings.json")
    settings = merge_trees(*map(read_settings, files))
    return environ.get("GEMINI_CLI_AUTH_OVERRIDE") or get_table(settings, "security", "auth").get("selectedType")
