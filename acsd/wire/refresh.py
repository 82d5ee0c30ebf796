"""Each API's cache TTLs, and its call that renews a cache entry without generating output."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from acsd.shaping.conversation import Preamble
from acsd.shaping.entry import Entry
from acsd.spending.cache_lifetime import HOUR, MINUTE, Ttl
from acsd.wire import codec, markers
from acsd.wire.codec import Json, get_text, get_value
from acsd.wire.reply import Reply
from acsd.wire.request import Request

_STREAM_FIELDS = ("stream", "stream_options")
_OPTIONS_FIELD = "prompt_cache_options"
# How a provider's error names the fields that select a TTL.
TTL_FIELDS = (".ttl", _OPTIONS_FIELD)


@dataclass(frozen=True)
class CacheApi:
    """How one API selects a TTL and requests no output."""

    short_ttl: Ttl  # the default
    long_ttl: Ttl
    read_ttl_name: Callable[[Request], str]  # of the request's last cache entry; empty for the default
    set_ttl: Callable[[Request, Ttl], Request]
    build_no_output_fields: Callable[[Json], Json | None]  # from the request's fields; None if they rule it out
    tool_call_types: tuple[bytes, ...]  # JSON fragments that occur only in a reply with a tool call

    def get_client_ttl(self, request: Request) -> Ttl:
        return self.long_ttl if self.read_ttl_name(request) == self.long_ttl.name else self.short_ttl

    def can_refresh(self, request: Request) -> bool:
        return self.build_no_output_fields(request.fields) is not None

    def build_refresh(self, request: Request) -> Request:
        """Return the non-streaming, no-output form of `request`, for which `can_refresh` must hold."""
        request = _set_fields(request, self.build_no_output_fields(request.fields) or {})
        request = replace(
            request,
            members={key: raw for key, raw in request.members.items() if key not in _STREAM_FIELDS},
            options=replace(request.options, stream=False, max_output_tokens=1),
        )
        return replace(request, body=request.render_body(None, {"model": request.options.model}))

    def has_tool_calls(self, reply: Reply) -> bool:
        """Like `Reply.classify_ending`, but without parsing the body."""
        return any(fragment in reply.body for fragment in self.tool_call_types)


def is_warm_up(request: Request) -> bool:
    """Return whether `request` only writes or renews a cache entry."""
    return request.options.max_output_tokens in (0, 1) or get_value(request.fields, _OPTIONS_FIELD, "prewarm") is True


def _set_fields(request: Request, fields: Json) -> Request:
    members = request.members | {key: codec.dumps(value) for key, value in fields.items()}
    return replace(request, members=members, fields=request.fields | fields)


def _set_marker_ttl(request: Request, ttl: Ttl) -> Request:
    def update_entry(entry: Entry) -> Entry:
        if not entry.raw_with_markers:
            return entry
        return replace(
            entry, raw_with_markers=codec.dumps(markers.set_ttl(codec.loads(entry.raw_with_markers), ttl.name))
        )

    conversation = request.conversation
    preamble = conversation.preamble
    conversation = replace(
        conversation,
        preamble=Preamble(tuple(map(update_entry, preamble.system)), tuple(map(update_entry, preamble.tools))),
        entries=[update_entry(entry) if entry.raw_with_markers else entry for entry in conversation.entries],
        transient_entries=tuple(map(update_entry, conversation.transient_entries)),
    )
    top_level_marker = markers.set_ttl(markers.get_marker(request.fields), ttl.name)
    return _set_fields(replace(request, conversation=conversation), top_level_marker)


def _build_messages_no_output_fields(fields: Json) -> Json | None:
    is_refused = (
        get_text(fields, "thinking", "type") == "enabled"
        or get_text(fields, "tool_choice", "type") in ("any", "tool")
        or get_value(fields, "output_config", "format")
        or fields.get("output_format")
    )
    return None if is_refused else {"max_tokens": 0}


def _merge_cache_options(fields: Json, options: Json) -> Json:
    existing = fields.get(_OPTIONS_FIELD)
    return {_OPTIONS_FIELD: (existing if isinstance(existing, dict) else {}) | options}


def _build_responses_no_output_fields(fields: Json) -> Json | None:
    return None if fields.get("background") else _merge_cache_options(fields, {"prewarm": True}) | {"store": False}


# Keyed by `Dialect.name`.
CACHE_APIS = {
    "messages": CacheApi(
        Ttl("5m", 5 * MINUTE, 5 * MINUTE),
        Ttl("1h", HOUR, HOUR),
        lambda request: get_text(request.markers[-1:], 0, "cache_control", "ttl"),
        _set_marker_ttl,
        _build_messages_no_output_fields,
        (b'"tool_use"',),
    ),
    "responses": CacheApi(
        Ttl("30m", 30 * MINUTE, 30 * MINUTE, grace_seconds=30 * MINUTE),
        Ttl("12h", 12 * HOUR, 30 * MINUTE, grace_seconds=30 * MINUTE),
        lambda request: get_text(request.fields, _OPTIONS_FIELD, "ttl"),
        lambda request, ttl: _set_fields(request, _merge_cache_options(request.fields, {"ttl": ttl.name})),
        _build_responses_no_output_fields,
        (b'"call_id"',),
    ),
}
