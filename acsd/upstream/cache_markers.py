"""The cache markers and cache key that acsd adds for providers that are known to accept them."""

import hashlib

from acsd.shaping.conversation import Prompt
from acsd.shaping.entry import Entry, Role
from acsd.upstream.providers import get_model_family
from acsd.upstream.routing import Route
from acsd.wire import codec, markers
from acsd.wire.codec import Json, get_value
from acsd.wire.refresh import CACHE_APIS, CacheApi
from acsd.wire.request import Request

MIN_CACHEABLE_TOKENS = 512
# The number of entries before a breakpoint to search for one that can have a marker.
MAX_LOOKBACK_ENTRIES = 4

_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def find_cache_api(request: Request, route: Route) -> CacheApi | None:
    """Return the TTLs and the refresh call for `request`, or None unless its provider documents them."""
    is_documented = (route.traits.is_anthropic and request.dialect.supports_cache_control) or _has_breakpoints(
        request, route
    )
    return CACHE_APIS.get(request.dialect.name) if is_documented else None


def needs_markers(request: Request, route: Route) -> bool:
    """Return whether `request` has no marker although its model caches only at markers."""
    is_needed = get_model_family(route.model).needs_cache_control or route.traits.is_anthropic
    return is_needed and _supports_cache_control(request, route) and not request.markers


def is_known_to_need_markers(route: Route) -> bool:
    """Return False for a host that may add markers itself, as some gateways do."""
    return route.traits.is_anthropic or route.traits.supports_cache_control_on_chat


def select_default_markers(
    request: Request, prompt: Prompt, breakpoints: list[int], marks_history: bool, ttl_name: str | None
) -> dict[Entry, bytes]:
    """Return the marked serialization of the entries to mark in a request that `needs_markers`.

    They are the end of the preamble and, with `marks_history`, the end of the prompt and `breakpoints`.
    """
    if prompt.tokens < MIN_CACHEABLE_TOKENS:
        return {}
    preamble = [*(prompt.preamble.tools if request.dialect.supports_tool_markers else ()), *prompt.preamble.system]
    groups = _list_candidates(prompt, [len(prompt.sent_messages), *breakpoints]) if marks_history else []
    groups.insert(1, preamble if prompt.preamble.tokens >= MIN_CACHEABLE_TOKENS else [])
    marker = markers.set_ttl(_CACHE_CONTROL, ttl_name) if ttl_name else _CACHE_CONTROL
    return _mark_last_entries(request, groups, marker, markers.MAX_PER_REQUEST)


def select_breakpoint_markers(
    request: Request, prompt: Prompt, breakpoints: list[int], route: Route
) -> dict[Entry, bytes]:
    """Return the marked serialization of the entries that acsd marks in addition to the client's own markers.

    `breakpoints` are the indexes in `prompt.sent_messages` from which the next trim may change the prompt, most likely
    first. A marker costs nothing only before one of the client's, so none is added after the last of those.
    """
    if not breakpoints:
        return {}
    client_markers = request.markers
    free_slots = markers.MAX_PER_REQUEST - len(client_markers)
    is_implicit = False
    if _supports_cache_control(request, route) and all("cache_control" in marker for marker in client_markers or [{}]):
        # Longer TTLs must precede shorter ones, so the last marker has the shortest TTL.
        marker = {"cache_control": client_markers[-1]["cache_control"]}
        if len(set(map(markers.has_1h_ttl, client_markers))) > 1 and _has_1h_ttl_in_history(request):
            return {}
    elif _has_breakpoints(request, route):
        marker, is_implicit = _BREAKPOINT, get_value(request.fields, "prompt_cache_options", "mode") != "explicit"
    else:
        return {}
    if not is_implicit and not markers.get_marker(request.fields):
        end = _find_marked_end(request)
        breakpoints = [index for index in breakpoints if index and prompt.sent_messages[index - 1].position < end]
    free_slots -= is_implicit
    # A trim needs two markers: one reads the old breakpoint, and one writes the new. No later call could write it.
    unmarked = _unmark_preamble(request, prompt) if len(breakpoints) > max(1, free_slots) else {}
    candidates = _list_candidates(prompt, breakpoints)
    return unmarked | _mark_last_entries(request, candidates, marker, free_slots + len(unmarked))


def build_cache_key_fields(request: Request, prompt: Prompt, route: Route) -> Json:
    """Return the `prompt_cache_key` field that routes a conversation and its forks to one cache, or `{}`."""
    is_useful = route.traits.supports_cache_key and not get_model_family(route.model).hits_only_at_breakpoints
    if not is_useful or not request.dialect.supports_cache_key or "prompt_cache_key" in request.fields:
        return {}
    first_entry = prompt.sent_messages[0].source if prompt.sent_messages else None
    # A single-turn request shares its preamble with others, so the default routing by prefix is better.
    if first_entry is None or not (prompt.preamble.tools or request.conversation.first_turn_index is not None):
        return {}
    return {"prompt_cache_key": "acsd-" + hashlib.sha256(first_entry.normalized_digest).hexdigest()[:16]}


def _supports_cache_control(request: Request, route: Route) -> bool:
    dialect = request.dialect
    return dialect.supports_cache_control or (
        dialect.has_cache_control_extension and route.traits.supports_cache_control_on_chat
    )


def _has_breakpoints(request: Request, route: Route) -> bool:
    is_supported = request.dialect.supports_breakpoints and route.traits.supports_breakpoints
    return is_supported and get_model_family(route.model).hits_only_at_breakpoints


def _find_marked_end(request: Request) -> int:
    """Return the number of history entries up to and including the client's last marker."""
    conversation = request.conversation
    entries = conversation.entries
    if any(entry.raw_with_markers for entry in conversation.transient_entries):
        return len(entries)
    return next((index + 1 for index in reversed(range(len(entries))) if entries[index].raw_with_markers), 0)


def _unmark_preamble(request: Request, prompt: Prompt) -> dict[Entry, bytes]:
    """Return the unmarked serialization of the first marked entry of the preamble, if a later one is marked too."""
    sent, client = prompt.preamble, request.conversation.preamble
    pairs = zip((*sent.tools, *sent.system), (*client.tools, *client.system), strict=True)
    marked = [sent_entry for sent_entry, client_entry in pairs if client_entry.raw_with_markers]
    return {entry: entry.raw for entry in marked[:-1][:1]}


def _list_candidates(prompt: Prompt, indexes: list[int]) -> list[list[Entry]]:
    return [
        [message.entry for message in prompt.sent_messages[max(0, index - MAX_LOOKBACK_ENTRIES) : index]]
        for index in indexes
    ]


def _mark_last_entries(
    request: Request, candidate_groups: list[list[Entry]], marker: Json, max_count: int
) -> dict[Entry, bytes]:
    """Return the marked serialization of the last markable entry of each group, for up to `max_count` groups."""
    marked_entries: dict[Entry, bytes] = {}
    for entries in candidate_groups:
        for entry in reversed(entries if len(marked_entries) < max_count else []):
            is_deferred = entry.role is Role.TOOL and not markers.accepts_marker(codec.loads(entry.raw))
            if entry.role is not Role.OTHER and not is_deferred and (raw := request.dialect.add_marker(entry, marker)):
                marked_entries[entry] = raw
                break
    return marked_entries


def _has_1h_ttl_in_history(request: Request) -> bool:
    return any(entry.raw_with_markers and b'"1h"' in entry.raw_with_markers for entry in request.conversation.entries)
