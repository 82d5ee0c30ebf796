"""Each API's conventions for base URLs and for the header that carries an API key."""

import re
from collections.abc import Mapping

from yarl import URL

from acsd.wire.dialect import Dialect
from acsd.wire.endpoints import Operation, find_dialect, parse_endpoint

AZURE_KEY_HEADER = "api-key"

_VERSION = r"/v\d\w*"
_PATH_VERSION = re.compile(rf"(?:(?:/upload)?{_VERSION}(?=/))?")
_BASE_VERSION = re.compile(rf"{_VERSION}(?P<compatibility_suffix>/openai)?$")
_AZURE_PREFIX = re.compile(r"/openai(?:/v1|/deployments/[^/]+)?(?=/)")


def join_api_path(base_path: str, path: str, dialect: Dialect, messages_base_path: str | None) -> str:
    """Return the upstream path for the client's `path`, so that a prefix which both contain appears once.

    `path` is relative to /v1, unless it starts with a version or with Azure's or Bedrock's prefix.
    `messages_base_path` is the base path at which the host serves the Messages API, if it has a separate one.
    """
    base_path = base_path.rstrip("/")
    if path.startswith("/model/"):
        return base_path + path
    if azure_prefix := _AZURE_PREFIX.match(path):
        resource_path = f"{base_path}/".partition("/openai/")[0].rstrip("/")
        is_azure_base = not re.search(_VERSION, resource_path) or "azure" in resource_path
        return resource_path + path if is_azure_base else base_path + path[azure_prefix.end() :]
    if messages_base_path and parse_endpoint(path).dialect is dialect and dialect.has_separate_base_path:
        base_path = base_path if "anthropic" in base_path else messages_base_path
    version = match[0] if (match := _PATH_VERSION.match(path)) else ""
    if not (base_version := _BASE_VERSION.search(base_path)):
        omits_version = dialect.base_url_omits_version or path.startswith("/projects/")
        needs_version = omits_version and (not re.search(_VERSION, base_path) or base_path.endswith("/anthropic"))
        return base_path + ("/v1" if needs_version and not version else "") + path
    if version not in ("", "/v1"):
        return base_path[: base_version.start()] + path
    if base_version["compatibility_suffix"] and dialect.key_header == "x-goog-api-key":
        base_path = base_path.removesuffix("/openai")
    return base_path + path.removeprefix(version)


def list_key_headers(url: URL, client_headers: Mapping[str, str], is_anthropic: bool) -> tuple[str, ...]:
    """Return the names of the headers in which the provider at `url` expects an API key."""
    if "/openai/" in url.path and ("api-version" in url.query or AZURE_KEY_HEADER in client_headers):
        return (AZURE_KEY_HEADER,)
    endpoint = parse_endpoint(url.raw_path)
    key_header = find_dialect(url.raw_path, client_headers).key_header
    is_cloud_path = "/projects/" in url.path or (endpoint.operation is Operation.MODEL_CALL and "/model/" in url.path)
    if is_cloud_path and key_header not in client_headers:
        return ("authorization",)
    # Anthropic-compatible servers differ in whether they read `x-api-key` or `authorization`.
    return (key_header, "authorization") if key_header == "x-api-key" and not is_anthropic else (key_header,)
