"""The interface to one model API, with the behavior that all APIs share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from acsd.errors import ProxyError, make_bad_request_error
from acsd.shaping.entry import Entry, MessageEditor, Role
from acsd.spending.prices import Usage
from acsd.wire import codec, markers
from acsd.wire.codec import Json, get_list, get_text, get_value

# Replaces the content of a turn that had only reasoning, because every API rejects an empty turn.
STRIPPED_REASONING_TEXT = "[reasoning omitted]"
_SERVER_TOOL_TYPE = re.compile(r"search|web_fetch|code_execution|code_interpreter|mcp|advisor|image_generation|:")


class Ending(Enum):
    """How a reply ended."""

    INCOMPLETE = auto()  # empty, truncated, refused or failed
    TEXT = auto()
    TOOL_CALLS = auto()


@dataclass(frozen=True)
class Options:
    """The top-level request fields that acsd acts on."""

    model: str
    stream: bool
    user: str
    max_output_tokens: int | None
    temperature: Any = None
    reply_count: int = 1  # the number of outputs that the call is billed for
    usage_fields: Json = field(default_factory=dict)  # fields to add so that the reply reports usage
    is_stateful: bool = False  # the provider stores history or other state for the call
    is_provider_managed: bool = False  # the client enabled provider-side clearing or compaction
    is_compaction: bool = False  # this call is an explicit compaction request
    repeats_previous_prompt: bool = False  # the provider requires the previous call's prompt, unchanged, as its prefix


class Dialect(MessageEditor, ABC):
    """The parser and serializer of one API's requests, replies and errors."""

    name: str
    history_field: str
    system_fields: tuple[str, ...] = ()  # the names of the top-level field for system text, if the API has one
    has_conversation = True  # False for an API whose calls are only metered
    has_multi_item_turns = False  # a model turn may span several consecutive history items
    has_implicit_call_ids = False  # ids are optional, so `link_entries` derives them
    text_type = "text"  # the `type` of a text part in client messages
    call_id_pattern: str | None = None  # overrides the patterns of the host and the model family
    preamble_event_types: tuple[str, ...] = ()  # the stream events that can precede all content

    # Addressing
    key_header = "authorization"
    base_url_omits_version = False  # by convention, a base URL does not end in /v1
    has_separate_base_path = False  # a host that serves several APIs serves this one under another base path

    # Caching. The host and the model family may restrict these further.
    supports_cache_control = False  # `cache_control` markers are part of the API
    has_cache_control_extension = False  # some hosts accept `cache_control` markers as an extension
    supports_tool_markers = False  # a tool definition can have a marker
    supports_breakpoints = False  # `prompt_cache_breakpoint` markers
    supports_cache_key = False  # the `prompt_cache_key` field
    hits_only_at_breakpoints = False  # for every model, a cache hit must end at a marker

    # Requests

    @abstractmethod
    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        """Parse the options from the top-level `fields` and the history `entries`. Raise ProxyError if invalid."""

    @abstractmethod
    def read_message(self, raw: bytes, message: Any) -> list[Entry]:
        """Parse one history item, given as `raw` bytes and as decoded `message`. Raise ValueError if invalid."""

    @abstractmethod
    def read_entry(self, raw: bytes) -> Entry:
        """Rebuild the history entry whose `Entry.raw` is `raw`."""

    def read_non_list_history(self, history: Any) -> list[Entry]:
        """Parse a `history` that is absent, empty or not a list. Raise ProxyError if the API does not allow it."""
        raise make_bad_request_error(f"`{self.history_field}` must be a list with at least one message.")

    def read_input(self, fields: Json) -> list[Entry]:
        """Parse the input of a request whose `fields` have no list of history items."""
        return self.read_non_list_history(fields.pop(self.history_field, None))

    def link_entries(self, entries: list[Entry], start: int) -> None:
        """Replace those of `entries[start:]` whose call ids depend on earlier entries."""
        return

    def read_system(self, raw: bytes, block: Any) -> Entry:
        """Parse the value of a system field, or one of its blocks. Raise ValueError if `block` is not text."""
        text = block if isinstance(block, str) else get_value(block, "text")
        if not isinstance(text, str) or not is_system_block(block):
            raise ValueError("must be a string or a list of text blocks")
        _, unmarked_raw, raw_with_markers = markers.strip_markers(block, raw)
        return Entry(Role.SYSTEM, unmarked_raw, text, rest=b"outside the history", raw_with_markers=raw_with_markers)

    def read_tools(self, raw: bytes, tool: Any) -> list[Entry]:
        """Parse one element of `tools`."""
        return [self.read_tool(raw, tool)]

    def list_callable_names(self, definition: Any) -> list[str]:
        """Return the names of the loaded functions in `definition`: a tool, a namespace or a system item."""
        if get_value(definition, "defer_loading"):
            return []
        name = get_text(definition, "function", "name") or get_text(definition, "name")
        if not (tools := get_list(definition, "tools")):
            return [name] if name else []
        prefix = f"{name}." if name else ""
        return [prefix + tool_name for tool in tools for tool_name in self.list_callable_names(tool)]

    def read_tool(self, raw: bytes, tool: Any) -> Entry:
        unmarked_tool, unmarked_raw, raw_with_markers = markers.strip_markers(tool, raw)
        names = (get_text(tool, *path) for path in (("function", "name"), ("custom", "name"), ("name",), ("type",)))
        text = codec.dumps(unmarked_tool, sort_keys=True).decode()
        return Entry(
            Role.TOOL, unmarked_raw, text, name=next(filter(None, names), ""), raw_with_markers=raw_with_markers
        )

    def is_server_tool(self, tool: Any) -> bool:
        """Return whether the provider, rather than the client, runs the tool with the definition `tool`."""
        return _SERVER_TOOL_TYPE.search(get_text(tool, "type")) is not None and get_text(tool, "execution") != "client"

    def restore_entry(self, role: Role, raw: bytes) -> Entry:
        """Rebuild an entry of any kind from its stored `role` and `raw` bytes."""
        if role is Role.TOOL:
            return self.read_tool(raw, codec.loads(raw))
        if role is Role.SYSTEM and is_system_block(block := codec.loads(raw)):
            return self.read_system(raw, block)
        return self.read_entry(raw)

    def merge_turn_items(self, items: Sequence[Entry]) -> Entry:
        """Merge the consecutive `items` of one model turn into one entry."""
        turn = self.read_entry(b",".join(entry.raw for entry in items))
        raw_with_markers = b",".join(entry.raw_with_markers or entry.raw for entry in items)
        return (
            replace(turn, raw_with_markers=raw_with_markers) if any(entry.raw_with_markers for entry in items) else turn
        )

    def serialize_history(self, entries: Sequence[Entry], raws: list[bytes]) -> list[bytes]:
        """Return the JSON items of the history array. `raws` has the bytes to send for each of `entries`."""
        return raws

    def serialize_tools(self, raws: list[bytes]) -> list[bytes]:
        """Return the JSON elements of `tools` for the tool entries with the bytes `raws`."""
        return raws

    def is_system_list(self, raws: list[bytes]) -> bool:
        """Return whether the system field is an array of `raws`, as opposed to their only element."""
        return len(raws) > 1 or not raws[0].startswith(b'"')

    def copy_markers(self, entry: Entry, raw_with_markers: bytes) -> bytes:
        """Serialize `entry` with the cache markers of `raw_with_markers`, the client's version of the message."""
        return codec.dumps(markers.copy_markers(codec.loads(raw_with_markers), codec.loads(entry.raw), self.text_type))

    @abstractmethod
    def add_marker(self, entry: Entry, marker: Json) -> bytes | None:
        """Serialize `entry` with `marker` at its end. Return None if it cannot have a marker."""

    def make_user_message(self, text: str) -> Entry:
        return self.read_entry(codec.dumps({"role": "user", "content": text}))

    # Replies

    @abstractmethod
    def read_usage(self, reply: Json) -> Usage | None:
        """Return the usage in a non-streaming `reply`, or None if it reports none."""

    @abstractmethod
    def read_stream_usage(self, stream: bytes) -> Usage | None:
        """Return the usage in `stream`, flagged as estimated if the stream ended before the output token count."""

    @abstractmethod
    def read_text(self, reply: Json) -> tuple[str, str]:
        """Return the visible text and the other billed output of `reply`, a non-streaming body or one event."""

    def read_error(self, reply: Json) -> Any:
        """Return the error in `reply`, a non-streaming body or one event, or a falsy value if there is none."""
        return reply.get("error")

    def is_preamble(self, event: Json) -> bool:
        """Return whether the stream `event` has no content, so that the call can still be retried after it."""
        return event.get("type") in self.preamble_event_types

    @abstractmethod
    def iter_endings(self, reply: Json) -> Iterator[Ending]:
        """Yield the endings that `reply`, a non-streaming body or one event, indicates.

        TEXT stands for any normal stop reason, and TOOL_CALLS for a tool call. `Reply.classify_ending` combines them.
        """

    @abstractmethod
    def has_final_event(self, lines: bytes) -> bool:
        """Return whether `lines` contain the complete final event of a stream."""

    @abstractmethod
    def is_finished(self, stream: bytes) -> bool:
        """Return whether `stream` contains a complete reply or an error, even if its final event is missing."""

    def is_usage_event(self, event: bytes) -> bool:
        """Return whether `event` was sent only because of `Options.usage_fields`."""
        return False

    def hide_usage(self, event: bytes, stream: bytes) -> bytes:
        """Return the replacement for the usage `event` of `stream`: empty, unless it has fields that no other has."""
        return b""

    def get_error_status(self, error: ProxyError) -> int:
        return error.status

    def format_error_body(self, error: ProxyError) -> bytes:
        error_types = {402: "insufficient_quota", 429: "rate_limit_error"}
        error_type = error_types.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return codec.dumps({"error": {"message": error.message, "type": error_type, "param": None, "code": error.code}})

    @abstractmethod
    def format_error_event(self, error: ProxyError) -> bytes:
        """Serialize `error` as a server-sent event, for a stream that has already started."""


def classify_stop_reason(reason: object, normal_reasons: tuple[str, ...]) -> Iterator[Ending]:
    """Yield TEXT if `reason` is in `normal_reasons`, INCOMPLETE for any other reason, and nothing if it is absent."""
    if reason:
        yield Ending.TEXT if reason in normal_reasons else Ending.INCOMPLETE


def is_system_block(value: Any) -> bool:
    return isinstance(value, str) or ("role" not in value and value.get("type", "text") == "text")


def read_model(fields: Json) -> str:
    model = fields.get("model", "")
    if not isinstance(model, str):
        raise make_bad_request_error("`model` must be a string.")
    return model
