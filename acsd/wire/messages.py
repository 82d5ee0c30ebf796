"""The Anthropic Messages wire format.

One user message contains all of a turn's tool results. The parser splits it into one entry per result, each serialized
as a separate message, and `serialize_history` merges them again.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from acsd.errors import ProxyError
from acsd.shaping.entry import Entry, Role, ToolCall
from acsd.spending.prices import Usage
from acsd.wire import codec, content, markers
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value
from acsd.wire.dialect import (
    STRIPPED_REASONING_TEXT,
    Dialect,
    Ending,
    Options,
    classify_stop_reason,
    read_model,
)
from acsd.wire.usage import read_messages_stream_usage, read_messages_usage

_ROLES = {"system": Role.SYSTEM, "user": Role.USER, "assistant": Role.MODEL}
_THINKING_TYPES = ("thinking", "redacted_thinking")
_USER_START, _USER_END = b'{"role":"user","content":[', b"]}"
# Prefixes the JSON of an entry that has the non-result blocks of a split message. JSON parsers ignore it.
_CONTINUATION_PREFIX = b" "
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_NORMAL_STOP_REASONS = ("end_turn", "stop_sequence", "tool_use")
_STOP = re.compile(rb'^data: ?\{\s*"type": ?"message_stop"|^event: ?message_stop\r?\ndata: ?.*\}', re.MULTILINE)
_FINISHED = re.compile(rb'"stop_reason": ?"\w|^event: ?error', re.MULTILINE)

CLAUDE_CALL_ID_PATTERN = r"[a-zA-Z0-9_-]+"


class Messages(Dialect):
    """The Anthropic Messages dialect."""

    name = "messages"
    history_field = "messages"
    system_fields = ("system",)
    key_header = "x-api-key"
    base_url_omits_version = True
    has_separate_base_path = True
    call_id_pattern = CLAUDE_CALL_ID_PATTERN
    preamble_event_types = ("message_start", "content_block_start")
    supports_cache_control = True
    supports_tool_markers = True
    hits_only_at_breakpoints = True

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        edits = content.list_parts(get_value(fields, "context_management", "edits"))
        return Options(
            model=read_model(fields),
            stream=fields.get("stream") is True,
            user=get_text(fields, "metadata", "user_id"),
            max_output_tokens=get_count(fields, "max_tokens"),
            temperature=fields.get("temperature"),
            is_stateful=bool(fields.get("thread")),
            is_provider_managed=any(not get_text(edit, "type").startswith("clear_thinking") for edit in edits),
            is_compaction=bool(fields.get("compaction")),
            repeats_previous_prompt=bool(fields.get("fallback_credit_token")),
        )

    def read_message(self, raw: bytes, message: Any) -> list[Entry]:
        content.validate_message(message)
        blocks = content.list_parts(message.get("content"))
        if message["role"] != "user" or not any(map(_is_result, blocks)):
            return [_build_unmarked_entry(message, raw)]
        entries: list[Entry] = []
        for is_result_group, group in groupby(blocks, _is_result):
            for entry_blocks in [[block] for block in group] if is_result_group else [list(group)]:
                split_message = ({"role": "user"} if entries else content.drop_keys(message, "content")) | {
                    "content": entry_blocks
                }
                entries.append(
                    _build_unmarked_entry(
                        split_message, codec.dumps(split_message), b"" if is_result_group else _CONTINUATION_PREFIX
                    )
                )
        return entries

    def read_entry(self, raw: bytes) -> Entry:
        return _build_entry(codec.loads(raw), raw)

    def read_system(self, raw: bytes, block: Any) -> Entry:
        """Also accept a block of an unknown type, as opaque content."""
        if get_text(block, "type") in ("", "text") or "role" in block:
            return super().read_system(raw, block)
        unmarked_block, unmarked_raw, raw_with_markers = markers.strip_markers(block, raw)
        fields = content.parse_content([unmarked_block]).build_entry_fields({})
        return Entry(Role.SYSTEM, unmarked_raw, raw_with_markers=raw_with_markers, **fields)

    def restore_entry(self, role: Role, raw: bytes) -> Entry:
        if role is Role.SYSTEM and not get_text(block := codec.loads(raw), "role"):
            return self.read_system(raw, block)
        return super().restore_entry(role, raw)

    def serialize_history(self, entries: Sequence[Entry], raws: list[bytes]) -> list[bytes]:
        items: list[bytes] = []
        follows_result = False
        for entry, raw in zip(entries, raws, strict=True):
            is_result = entry.role is Role.RESULT
            if follows_result and (is_result or entry.raw.startswith(_CONTINUATION_PREFIX)):
                items[-1] = _merge_messages(items[-1], raw.lstrip())
            else:
                items.append(raw)
            follows_result = is_result
        return items

    def add_marker(self, entry: Entry, marker: Json) -> bytes | None:
        value = codec.loads(entry.raw)
        if entry.role is Role.TOOL or isinstance(value, str) or "role" not in value:
            return codec.dumps(markers.copy_markers(marker, value, "text")) if entry.text.strip() else None
        marked = markers.mark_last_part(value, "content", marker, "text")
        return codec.dumps(marked) if marked else None

    def replace_text(self, entry: Entry, text: str) -> Entry:
        message = codec.loads(entry.raw)
        blocks = content.list_parts(message.get("content"))
        if entry.role is Role.RESULT:
            # Removing a `tool_reference` would unload its deferred tool.
            if any(get_text(part, "type") == "tool_reference" for part in content.list_parts(blocks[0].get("content"))):
                return entry
            return _replace_blocks(entry, message, [blocks[0] | {"content": text}])
        thinking = [block for block in blocks if get_text(block, "type") in _THINKING_TYPES]
        calls = [block for block in blocks if get_text(block, "type") == "tool_use"]
        return _replace_blocks(entry, message, [*thinking, *content.list_parts(text), *calls])

    def append_note(self, entry: Entry, note: str) -> Entry:
        message = codec.loads(entry.raw)
        blocks = content.list_parts(message.get("content"))
        if entry.role is Role.RESULT:
            return _replace_blocks(
                entry, message, [blocks[0] | {"content": content.append_text(blocks[0].get("content"), note)}]
            )
        return _replace_blocks(entry, message, content.append_text(blocks, note))

    def replace_calls(self, entry: Entry, calls: Sequence[ToolCall]) -> Entry:
        message = codec.loads(entry.raw)
        blocks = content.list_parts(message.get("content"))
        tool_uses = [block for block in blocks if get_text(block, "type") == "tool_use"]
        for block, old_call, new_call in zip(tool_uses, entry.calls, calls, strict=True):
            block["id"] = new_call.id
            if new_call.arguments != old_call.arguments:
                block["input"] = new_call.parsed
        return _replace_blocks(entry, message, blocks)

    def replace_call_id(self, entry: Entry, call_id: str) -> Entry:
        message = codec.loads(entry.raw)
        return _replace_blocks(entry, message, [message["content"][0] | {"tool_use_id": call_id}])

    def strip_signed_reasoning(self, entry: Entry) -> Entry:
        message = codec.loads(entry.raw)
        blocks = [
            block
            for block in content.list_parts(message.get("content"))
            if get_text(block, "type") not in _THINKING_TYPES
        ]
        return _replace_blocks(entry, message, blocks or content.list_parts(STRIPPED_REASONING_TEXT))

    def make_turn(self, text: str, calls: Sequence[ToolCall], reasoning_field: str) -> Entry:
        tool_uses = [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.parsed} for call in calls]
        return _build_entry({"role": "assistant", "content": [*content.list_parts(text), *tool_uses]})

    def make_result(self, call: ToolCall, text: str) -> Entry:
        return _build_entry(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": text}]}
        )

    def read_usage(self, reply: Json) -> Usage | None:
        return read_messages_usage(reply)

    def read_stream_usage(self, stream: bytes) -> Usage | None:
        return read_messages_stream_usage(stream)

    def read_text(self, reply: Json) -> tuple[str, str]:
        blocks = [*content.list_parts(reply.get("content")), reply.get("delta")]
        inputs = [codec.dumps(get_value(block, "input")).decode() for block in blocks if get_value(block, "input")]
        other_output = [get_text(block, key) for block in blocks for key in ("thinking", "partial_json")]
        return "".join(get_text(block, "text") for block in blocks), "".join([*inputs, *other_output])

    def iter_endings(self, reply: Json) -> Iterator[Ending]:
        reason = reply.get("stop_reason") or get_value(reply, "delta", "stop_reason")
        yield from classify_stop_reason(reason, _NORMAL_STOP_REASONS)
        for block in [*get_list(reply, "content"), reply.get("content_block")]:
            if get_text(block, "type").endswith("tool_use"):
                yield Ending.TOOL_CALLS

    def has_final_event(self, lines: bytes) -> bool:
        return b"message_stop" in lines and _STOP.search(lines) is not None

    def is_finished(self, stream: bytes) -> bool:
        return _FINISHED.search(stream) is not None

    def format_error_body(self, error: ProxyError) -> bytes:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return codec.dumps({"type": "error", "error": {"type": kind, "message": error.message}})

    def format_error_event(self, error: ProxyError) -> bytes:
        return b"event: error\ndata: " + self.format_error_body(error) + b"\n\n"


def _is_result(block: Any) -> bool:
    return get_text(block, "type") == "tool_result"


def _merge_messages(first: bytes, second: bytes) -> bytes:
    """Return one user message with the content blocks of `first` followed by those of `second`."""
    if all(raw.startswith(_USER_START) and raw.endswith(_USER_END) for raw in (first, second)):
        return b",".join([first.removesuffix(_USER_END), second.removeprefix(_USER_START)])
    head, tail = codec.loads(first), codec.loads(second)
    return codec.dumps(head | {"content": [*head["content"], *content.list_parts(tail["content"])]})


def _build_unmarked_entry(message: Json, raw: bytes, prefix: bytes = b"") -> Entry:
    unmarked, unmarked_raw, raw_with_markers = markers.strip_markers(message, raw)
    return _build_entry(unmarked, prefix + unmarked_raw, raw_with_markers)


def _replace_blocks(entry: Entry, message: Json, blocks: list[Any]) -> Entry:
    message = message | {"content": blocks}
    return _build_entry(
        message, _CONTINUATION_PREFIX * entry.raw.startswith(_CONTINUATION_PREFIX) + codec.dumps(message)
    )


def _build_entry(message: Json, raw: bytes | None = None, raw_with_markers: bytes | None = None) -> Entry:
    role, raw = _ROLES.get(message["role"], Role.OTHER), raw or codec.dumps(message)
    blocks, extra_fields = content.list_parts(message.get("content")), content.drop_keys(message, "role", "content")
    if role is Role.USER and blocks and _is_result(blocks[0]):
        extra_fields |= content.drop_keys(blocks[0], "type", "tool_use_id", "content")
        entry_fields = content.parse_content(blocks[0].get("content")).build_entry_fields(extra_fields)
        return Entry(
            Role.RESULT,
            raw,
            call_id=content.format_id(blocks[0].get("tool_use_id")),
            is_interim=blocks[0].get("status") == "running",
            raw_with_markers=raw_with_markers,
            **entry_fields,
        )
    parsed, calls, thinking_blocks = content.Content(), [], []
    for block in blocks:
        kind = get_text(block, "type")
        if kind == "tool_use" and role is Role.MODEL:
            arguments = codec.dumps(block.get("input")).decode() if isinstance(block.get("input"), dict) else ""
            calls.append(ToolCall(content.format_id(block.get("id")), get_text(block, "name"), arguments))
        elif kind in _THINKING_TYPES:
            thinking_blocks.append(block)
        else:
            parsed.add_part(block)
    # A provider's compaction block is the new start of the history. Role.OTHER protects it from edits.
    if any(get_text(block, "type") == "compaction" for block in blocks) and not calls:
        role = Role.OTHER
    return Entry(
        role=role,
        raw=raw,
        calls=tuple(calls),
        reasoning="".join(get_text(block, "thinking") for block in thinking_blocks),
        signed=any(block.get("signature") or block.get("data") for block in thinking_blocks),
        signature=content.hash_signatures(block.get(key) for block in thinking_blocks for key in ("signature", "data")),
        raw_with_markers=raw_with_markers,
        **parsed.build_entry_fields(extra_fields | ({"role": message["role"]} if role is Role.OTHER else {})),
    )
