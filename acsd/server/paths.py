"""The URL prefixes of the provider APIs.

An API path starts with one of API_ROOTS. A /run/ID before it selects the upstream of one client.
"""

import re

from aiohttp import web

SCOPE_PREFIXES = ("", "/run/{run}")
# OpenAI and Anthropic; Google; Azure; Bedrock.
API_ROOTS = ("v1", "v1beta", "v1beta1", "v1alpha", "upload", "openai", "model")

_API_PREFIXES = tuple(f"/{segment}/" for segment in (*API_ROOTS, "run"))
_UNRESERVED_ESCAPE = re.compile(r"%(?:3\d|[46][1-9A-F]|[57][\dA]|2[DE]|5F)", re.IGNORECASE)
_PREFIX = re.compile(r"(?:/run/[^/]+)?(?:/v1(?=/|$))?")


def is_api_request(request: web.Request) -> bool:
    return request.path.startswith(_API_PREFIXES)


def get_api_path(request: web.Request) -> str:
    """Return the percent-encoded path of `request` without its scope prefix, a leading /v1 and empty segments."""
    raw_path = _UNRESERVED_ESCAPE.sub(lambda match: chr(int(match[0][1:], 16)), request.rel_url.raw_path)
    path = "".join([f"/{segment}" for segment in raw_path.split("/") if segment])
    return _PREFIX.sub("", path, count=1) or "/"
