"""Distinguishes a self-hosted model from a provider's model of the same name behind a local gateway."""

import ipaddress
import re
from enum import Enum, auto

from yarl import URL

from acsd.config.presets import PRESETS

# Names that exist only in a provider's API, so a local server that accepts one is a gateway.
_API_ONLY_MODEL = re.compile(
    r"(?:[a-z]+\.){0,2}(?:claude|opus|sonnet|haiku|fable|gpt-[3-9]|chatgpt|o[1-9](?:-|$)|codex|gemini|grok"
    r"|deepseek-(?:chat|reasoner)$|[^:]*-latest$)"
)
# A file name, a quantization, or a tag such as `:8b`.
_LOCAL_BUILD = re.compile(r"gguf|mlx|[-:_.]q\d_|:(?:latest|[\dx.]+[bm]\b)")
_PRIVATE_SUFFIXES = (".local", ".lan", ".internal", ".home.arpa", ".ts.net")
_OLLAMA_PORT = URL(PRESETS["ollama"].base_url).port


class Hosting(Enum):
    """Who runs a model."""

    PROVIDER = auto()
    LOOPBACK = auto()
    PRIVATE = auto()  # another machine of the user's network


def classify_hosting(model: str, base_url: URL, behaves_like: str | None) -> Hosting:
    """Return who runs `model` at `base_url`. `behaves_like` is the upstream's preset, if the user has set one."""
    name, location = model.lower(), _classify_host(base_url.host or "")
    if behaves_like == "ollama" or (not behaves_like and base_url.port == _OLLAMA_PORT):
        return Hosting.LOOPBACK if location is Hosting.LOOPBACK else Hosting.PRIVATE
    if _LOCAL_BUILD.search(name):
        return location
    return Hosting.PROVIDER if behaves_like or _API_ONLY_MODEL.match(name.rpartition("/")[2]) else location


def _classify_host(host: str) -> Hosting:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if f".{host}".endswith(".localhost") or host == "host.docker.internal":
            return Hosting.LOOPBACK
        return Hosting.PRIVATE if "." not in host or host.endswith(_PRIVATE_SUFFIXES) else Hosting.PROVIDER
    if address.is_loopback or address.is_unspecified:
        return Hosting.LOOPBACK
    return Hosting.PROVIDER if address.is_global else Hosting.PRIVATE
