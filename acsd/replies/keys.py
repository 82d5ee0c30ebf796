"""Reply cache keys. Every part of a request is in the key, unless it is known not to affect the reply."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from acsd.config.replies import Scope
from acsd.shaping import clients
from acsd.shaping.entry import Entry, Role
from acsd.shaping.identity import CREDENTIAL_HEADERS
from acsd.wire.request import Request

KEY_HEADER = "x-acs-cache-key"

# Top-level fields that give the model tools or search.
_TOOL_FIELDS = ("tools", "functions", "mcp_servers", "web_search_options", "search_parameters", "plugins")
# The key scope already identifies the credential, by a hash that is stable across token rotation.
_IGNORED_HEADERS = frozenset([*clients.ID_HEADERS, *clients.PARENT_SESSION_HEADERS, *CREDENTIAL_HEADERS])
_IGNORED_HEADER_PATTERN = re.compile(
    r"host|connection|keep-alive|te|expect|transfer-encoding|content-.*|accept(-encoding)?|user-agent|date"
    r"|cache-control|pragma|baggage|b3|(x-)?(.*-)?(trace(parent|state|-?id)?|(request|correlation)-id|idempotency-key)"
    r"|(sec|x-acs|x-openclaw|x-stainless|x-forwarded|x-b3|x-datadog)-.*"
)
_MAX_AGE = re.compile(r'max-age="?(\d{1,12})\b')


@dataclass(frozen=True)
class CacheControl:
    """The directives of a request's Cache-Control header."""

    may_store: bool = True
    max_age_seconds: float = float("inf")

    @classmethod
    def parse_headers(cls, headers: Mapping[str, str]) -> "CacheControl":
        directives = headers.get("cache-control", "").lower()
        if "no-store" in directives or "no-cache" in directives:
            return cls("no-store" not in directives, 0)
        return cls(max_age_seconds=int(match[1])) if (match := _MAX_AGE.search(directives)) else cls()


def has_cache_request(headers: Mapping[str, str]) -> bool:
    """Return whether the caller asks for a cached reply, with a key of its own or with a `max-age`."""
    return bool(headers.get(KEY_HEADER)) or 0 < CacheControl.parse_headers(headers).max_age_seconds < float("inf")


def is_in_scope(request: Request, headers: Mapping[str, str], scope: Scope) -> bool:
    """Return whether `request` is cacheable under the configured `scope`."""
    is_stored_by_provider = request.fields.get("store") or request.fields.get("background")
    if request.options.is_stateful or request.options.is_compaction or is_stored_by_provider:
        return False
    if scope == "all" or headers.get(KEY_HEADER):
        return True
    temperature = request.options.temperature
    if temperature != 0 or temperature is False:
        return False
    conversation = request.conversation
    return scope == "temperature_zero" or not (
        conversation.preamble.tools
        or request.has_server_tools
        or any(request.fields.get(field) not in (None, []) for field in _TOOL_FIELDS)
        or any(entry.role not in (Role.SYSTEM, Role.USER) for entry in conversation.entries)
    )


def compute_exact_key(request: Request, headers: Mapping[str, str], key_scope: Iterable[str]) -> bytes:
    """Return the exact tier's key for `request`. `key_scope` identifies the credential, upstream and model."""
    if explicit_key := headers.get(KEY_HEADER):
        # The caller declares the requests equivalent, but the reply must still have the requested format.
        reply_format = f"stream={request.options.stream} usage={not request.options.usage_fields}"
        return hash_parts(["named", request.dialect.name, reply_format, explicit_key, *key_scope])
    return _compute_key(request, headers, key_scope, request.conversation.entries)


def compute_context_key(request: Request, headers: Mapping[str, str], key_scope: Iterable[str]) -> bytes:
    """Return a key that is equal for requests that differ only in the text of their last message."""
    *earlier_entries, last_entry = request.conversation.entries
    return _compute_key(request, headers, key_scope, [*earlier_entries, request.dialect.replace_text(last_entry, "")])


def hash_parts(parts: Iterable[str | bytes]) -> bytes:
    """Return the SHA-256 digest of `parts`, each prefixed with its length."""
    hasher = hashlib.sha256()
    for part in parts:
        raw = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(b"%d:" % len(raw))
        hasher.update(raw)
    return hasher.digest()


def _compute_key(request: Request, headers: Mapping[str, str], key_scope: Iterable[str], entries: list[Entry]) -> bytes:
    conversation, history_field = request.conversation, request.dialect.history_field
    # Hash the original bytes of each value, because even the property order of a schema affects the reply.
    members = sorted(member for member in request.members.items() if member[0] != history_field)
    significant_headers = sorted(header for header in headers.items() if not _is_ignored_header(header[0]))
    return hash_parts(
        [
            request.dialect.name,
            hash_parts(key_scope),
            hash_parts(part for member in members for part in member),
            hash_parts(part for header in significant_headers for part in header),
            b"".join(
                [entry.id for entry in (*conversation.preamble.system, *entries, *conversation.transient_entries)]
            ),
        ]
    )


@lru_cache(maxsize=256)
def _is_ignored_header(header: str) -> bool:
    return header in _IGNORED_HEADERS or _IGNORED_HEADER_PATTERN.fullmatch(header) is not None
