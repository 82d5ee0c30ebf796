"""A parsed request, and the serialization of its upstream body."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from propcache.api import cached_property

from acsd.shaping.conversation import Conversation, MessageState, Prompt
from acsd.shaping.entry import Entry
from acsd.wire import codec, content, markers
from acsd.wire.codec import Json
from acsd.wire.dialect import Dialect, Options
from acsd.wire.endpoints import parse_endpoint

_SERVER_TOOL_FIELDS = ("mcp_servers", "plugins", "search_parameters", "enable_search")
_SEARCH_MODEL = re.compile(r":online\b|-search-|deep-research|\bsonar\b")
_markers_by_entry: WeakKeyDictionary[Entry, list[Json]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Request:
    """A client's request, as both the original bytes and the parsed conversation."""

    dialect: Dialect
    body: bytes
    members: dict[str, bytes]  # the original bytes of each top-level value, except the history
    fields: Json  # the parsed top-level values, except the history, the system text and the tools
    options: Options
    conversation: Conversation
    outer_system_count: int = 0  # the number of system entries that came from a top-level field
    has_model_in_body: bool = True  # False if only the path names the model

    def apply_path(self, path: str) -> "Request":
        """Return this request with the options that its `path` sets: the model, unless the body has one, and stream."""
        endpoint, options = parse_endpoint(path), self.options
        if not endpoint.model:
            return self
        model, stream = options.model or endpoint.model, options.stream or endpoint.stream
        return replace(
            self, options=replace(options, model=model, stream=stream), has_model_in_body=bool(options.model)
        )

    @cached_property
    def tool_names(self) -> list[str]:
        """The names of the functions that the model can call. A function in a namespace is `NAMESPACE.NAME`."""
        preamble = self.conversation.preamble
        definitions = [*preamble.tools, *(entry for entry in preamble.system if entry.opaque_tokens)]
        return [name for entry in definitions for name in _list_callable_names(self.dialect, entry.raw)]

    @cached_property
    def markers(self) -> list[Json]:
        """The client's cache markers, in prompt order."""
        conversation = self.conversation
        entries = (
            *conversation.preamble.tools,
            *conversation.preamble.system,
            *conversation.entries,
            *conversation.transient_entries,
        )
        entry_markers = [marker for entry in entries if entry.raw_with_markers for marker in _list_entry_markers(entry)]
        return [*entry_markers, *filter(None, [markers.get_marker(self.fields)])]

    @cached_property
    def has_server_tools(self) -> bool:
        """Whether the provider may run a tool itself, which adds passes and tokens to the reported usage."""
        return (
            any(map(self.fields.get, _SERVER_TOOL_FIELDS))
            or "web_search_options" in self.fields
            or _SEARCH_MODEL.search(self.options.model) is not None
            or any(_is_server_tool(self.dialect, tool.raw) for tool in self.conversation.preamble.tools)
        )

    @property
    def has_1h_ttl(self) -> bool:
        return any(map(markers.has_1h_ttl, self.markers))

    def render_body(
        self, prompt: Prompt | None, changes: Json, marked_entries: Mapping[Entry, bytes] | None = None
    ) -> bytes:
        """Serialize the request with `prompt` and the top-level fields in `changes`.

        `marked_entries` has the bytes to send for each entry to which acsd adds a cache marker. Return the client's
        original bytes if nothing differs.
        """
        conversation, marked_entries = self.conversation, marked_entries or {}
        if not self.has_model_in_body:
            changes = content.drop_keys(changes, "model")
        if not changes and not marked_entries and (prompt is None or conversation.has_same_bytes(prompt)):
            return self.body

        preamble, client_entries = conversation.preamble, conversation.entries
        sent_entries = [sent_message.entry for sent_message in prompt.sent_messages] if prompt else client_entries
        sent_preamble = prompt.preamble if prompt else preamble
        raws = [entry.raw for entry in sent_entries]
        for position in [position for position, entry in enumerate(client_entries) if entry.raw_with_markers]:
            index = _find_sent_index(prompt, position) if prompt else position
            if index is not None:
                raws[index] = self._serialize_with_markers(sent_entries[index], client_entries[position])
        for entry in marked_entries.keys() & set(sent_entries) if marked_entries else ():
            raws[sent_entries.index(entry)] = marked_entries[entry]
        # Markers are copied by index, so a marker on the last tool stays last even if the tools are reordered.
        tools, system = (
            [
                marked_entries.get(sent_entry) or self._serialize_with_markers(sent_entry, client_entry)
                for sent_entry, client_entry in zip(*pair, strict=True)
            ]
            for pair in ((sent_preamble.tools, preamble.tools), (sent_preamble.system, preamble.system))
        )
        history = self.dialect.serialize_history(
            [*sent_entries, *conversation.transient_entries],
            raws + [entry.raw_with_markers or entry.raw for entry in conversation.transient_entries],
        )

        members = {key: [raw] for key, raw in self.members.items()}
        outer_system, inner_system = system[: self.outer_system_count], system[self.outer_system_count :]
        if (inner_system or history) and self.dialect.has_conversation:
            members[self.dialect.history_field] = _serialize_array([*inner_system, *history])
        if outer_system:
            system_field = next(key for key in self.dialect.system_fields if key in members)
            is_list = self.dialect.is_system_list(outer_system)
            members[system_field] = _serialize_array(outer_system) if is_list else outer_system
        if tools != [tool.raw_with_markers or tool.raw for tool in preamble.tools]:
            members["tools"] = _serialize_array(self.dialect.serialize_tools(tools))
        members |= {key: [codec.dumps(value)] for key, value in changes.items()}
        chunks: list[bytes] = []
        for key, value in members.items():
            chunks += [b"," if chunks else b"{", codec.dumps(key), b":", *value]
        return b"".join([*chunks, b"}"])

    def _serialize_with_markers(self, sent_entry: Entry, client_entry: Entry) -> bytes:
        if client_entry.raw_with_markers is None:
            return sent_entry.raw
        return (
            client_entry.raw_with_markers
            if sent_entry.raw == client_entry.raw
            else self.dialect.copy_markers(sent_entry, client_entry.raw_with_markers)
        )


def _list_entry_markers(entry: Entry) -> list[Json]:
    """The result is cached, because a long system text has a marker on every call."""
    if entry not in _markers_by_entry:
        nodes = codec.loads(b"[%b]" % (entry.raw_with_markers or b""))
        _markers_by_entry[entry] = [marker for node in nodes for marker in markers.iter_markers(node)]
    return _markers_by_entry[entry]


@lru_cache(maxsize=512)
def _is_server_tool(dialect: Dialect, raw: bytes) -> bool:
    return dialect.is_server_tool(codec.loads(raw))


@lru_cache(maxsize=512)
def _list_callable_names(dialect: Dialect, raw: bytes) -> list[str]:
    return dialect.list_callable_names(codec.loads(raw))


def _serialize_array(items: list[bytes]) -> list[bytes]:
    """Return the chunks of a JSON array of `items`, unjoined so that a long history is copied only once."""
    chunks = [b","] * (2 * len(items) - 1)
    chunks[::2] = items
    return [b"[", *chunks, b"]"]


def _find_sent_index(prompt: Prompt, position: int) -> int | None:
    """Return the index in `prompt` of the client's entry at `position`, or None if it has no message there."""
    for index in reversed(range(len(prompt.sent_messages))):
        sent_message = prompt.sent_messages[index]
        if (
            sent_message.position == position
            and sent_message.source
            and sent_message.state in (MessageState.FULL, MessageState.ARCHIVED)
        ):
            return index
    return None
