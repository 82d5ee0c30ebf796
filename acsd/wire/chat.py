"""The OpenAI Chat Completions wire format."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from acsd.errors import ProxyError
from acsd.shaping.entry import Entry, Role, ToolCall
from acsd.spending.prices import Usage
from acsd.wire import codec, content, markers, sse
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value
from acsd.wire.dialect import (
    STRIPPED_REASONING_TEXT,
    Dialect,
    Ending,
    Options,
    classify_stop_reason,
    read_model,
)
from acsd.wire.usage import read_chat_stream_usage, read_chat_usage

_ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "user": Role.USER,
    "assistant": Role.MODEL,
    "tool": Role.RESULT,
}
_PLAIN_REASONING = ("reasoning_content", "reasoning", "reasoning_text")
_SIGNED_REASONING = ("reasoning_details", "thinking_blocks")
_REASONING_FIELDS = frozenset({*_PLAIN_REASONING, *_SIGNED_REASONING, "extra_content"})  # of a message or a call
_REASONING_BLOCK_KEYS = ("signature", "data", "text", "thinking", "summary")
# Fields excluded from `Entry.rest`: they are parsed separately, or do not identify a message.
_HANDLED_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "name", "id", "provider_specific_fields"}
_HANDLED_FIELDS.update(_PLAIN_REASONING, _SIGNED_REASONING)
_GEMINI_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}

_NORMAL_STOP_REASONS = ("stop", "eos", "tool_calls", "function_call")
_DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
_FINISHED = re.compile(rb'"finish_reason": ?"\w|^data: ?\{\s*"error"', re.MULTILINE)
# The fields of a usage event that have no information for a client that did not request usage.
_USAGE_EVENT_FIELDS = ("id", "object", "created", "model", "choices", "usage", "obfuscation")
_NO_CHOICES = re.compile(rb'"choices": ?(?:\[\s*\]|null)')


class Chat(Dialect):
    """The Chat Completions dialect, including the extensions of compatible providers."""

    name = "chat"
    history_field = "messages"
    has_cache_control_extension = True
    supports_breakpoints = True
    supports_cache_key = True

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        stream, stream_options = fields.get("stream") is True, fields.get("stream_options") or {}
        omits_usage = stream and isinstance(stream_options, dict) and not stream_options.get("include_usage")
        return Options(
            model=read_model(fields),
            stream=stream,
            user=get_text(fields, "user"),
            max_output_tokens=get_count(fields, "max_completion_tokens") or get_count(fields, "max_tokens"),
            temperature=fields.get("temperature"),
            reply_count=get_count(fields, "n") or 1,
            usage_fields={"stream_options": stream_options | {"include_usage": True}} if omits_usage else {},
        )

    def read_message(self, raw: bytes, message: Any) -> list[Entry]:
        content.validate_message(message)
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise ValueError("has `tool_calls` that are not a list of objects")
        return [_build_entry(*markers.strip_markers(message, raw))]

    def read_entry(self, raw: bytes) -> Entry:
        return _build_entry(codec.loads(raw), raw)

    def add_marker(self, entry: Entry, marker: Json) -> bytes | None:
        marked = markers.mark_last_part(codec.loads(entry.raw), "content", marker, self.text_type)
        return codec.dumps(marked) if marked else None

    def replace_text(self, entry: Entry, text: str) -> Entry:
        return _build_entry(codec.loads(entry.raw) | {"content": text})

    def append_note(self, entry: Entry, note: str) -> Entry:
        message = codec.loads(entry.raw)
        return _build_entry(message | {"content": content.append_text(message.get("content"), note)})

    def replace_calls(self, entry: Entry, calls: Sequence[ToolCall]) -> Entry:
        message = codec.loads(entry.raw)
        for call_json, old_call, new_call in zip(message.get("tool_calls") or [], entry.calls, calls, strict=True):
            call_json["id"] = new_call.id
            if new_call.arguments != old_call.arguments:
                kind, field = ("custom", "input") if new_call.freeform else ("function", "arguments")
                was_object = isinstance(get_value(call_json, kind, field), dict)
                call_fields = call_json[kind] if isinstance(call_json.get(kind), dict) else {}
                call_json[kind] = call_fields | {field: new_call.parsed if was_object else new_call.arguments}
        return _build_entry(message)

    def replace_call_id(self, entry: Entry, call_id: str) -> Entry:
        return _build_entry(codec.loads(entry.raw) | {"tool_call_id": call_id})

    def strip_signed_reasoning(self, entry: Entry) -> Entry:
        message = content.drop_keys(codec.loads(entry.raw), *_SIGNED_REASONING, *_PLAIN_REASONING)
        return _build_entry(
            message if message.get("content") or entry.calls else message | {"content": STRIPPED_REASONING_TEXT}
        )

    def make_turn(self, text: str, calls: Sequence[ToolCall], reasoning_field: str) -> Entry:
        message: Json = {"role": "assistant", "content": text or None}
        message |= {field: " " for field in reasoning_field.split() if field in _PLAIN_REASONING}
        if calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
            if "extra_content" in reasoning_field:
                message["tool_calls"][0]["extra_content"] = _GEMINI_SIGNATURE
        return _build_entry(message)

    def make_result(self, call: ToolCall, text: str) -> Entry:
        return _build_entry({"role": "tool", "tool_call_id": call.id, "content": text})

    def read_usage(self, reply: Json) -> Usage | None:
        return read_chat_usage(reply)

    def read_text(self, reply: Json) -> tuple[str, str]:
        message = get_value(reply, "choices", 0, "message") or get_value(reply, "choices", 0, "delta")
        calls = get_value(message, "tool_calls")
        arguments = [get_text(call, "function", "arguments") for call in calls] if isinstance(calls, list) else []
        return get_text(message, "content"), "".join(
            [*arguments, *(get_text(message, key) for key in _PLAIN_REASONING)]
        )

    def is_preamble(self, event: Json) -> bool:
        return "choices" in event and not any(
            get_value(choice, "finish_reason")
            or not isinstance(delta := get_value(choice, "delta"), dict)
            or any(content.drop_keys(delta, "role").values())
            for choice in get_list(event, "choices")
        )

    def iter_endings(self, reply: Json) -> Iterator[Ending]:
        for choice in get_list(reply, "choices"):
            yield from classify_stop_reason(get_value(choice, "finish_reason"), _NORMAL_STOP_REASONS)
            message = get_value(choice, "message") or get_value(choice, "delta")
            if get_value(message, "tool_calls") or get_value(message, "function_call"):
                yield Ending.TOOL_CALLS

    def has_final_event(self, lines: bytes) -> bool:
        return b"[DONE]" in lines and _DONE.search(lines) is not None

    def is_finished(self, stream: bytes) -> bool:
        return _FINISHED.search(stream) is not None

    def read_stream_usage(self, stream: bytes) -> Usage | None:
        return read_chat_stream_usage(stream)

    def is_usage_event(self, event: bytes) -> bool:
        return b'"prompt_tokens"' in event and _NO_CHOICES.search(event) is not None

    def hide_usage(self, event: bytes, stream: bytes) -> bytes:
        payload, earlier_events = sse.parse_payload(event), stream[: max(0, stream.rfind(event))]
        for key, value in content.drop_keys(payload, *_USAGE_EVENT_FIELDS).items():
            previous = next(sse.iter_payloads_reversed(earlier_events, codec.dumps(key)), {})
            if value not in (None, previous.get(key)):
                # A client that did not request usage may read `choices[0]` of every event.
                choices = [{"index": 0, "delta": {}, "finish_reason": None}]
                return b"data: " + codec.dumps(payload | {"choices": choices}) + b"\n\n"
        return b""

    def format_error_event(self, error: ProxyError) -> bytes:
        return b"data: " + self.format_error_body(error) + b"\n\n"


def _build_entry(message: Json, raw: bytes | None = None, raw_with_markers: bytes | None = None) -> Entry:
    role, call_objects = _ROLES.get(message["role"], Role.OTHER), message.get("tool_calls") or []
    extra_fields = {key: message[key] for key in message.keys() - _HANDLED_FIELDS}
    if role in (Role.SYSTEM, Role.OTHER):
        extra_fields["role"] = message["role"]
    if call_objects and role is not Role.MODEL:
        extra_fields["tool_calls"], call_objects = call_objects, []
    has_reasoning = not _REASONING_FIELDS.isdisjoint(chain(message, *call_objects))
    return Entry(
        role=role,
        raw=raw or codec.dumps(message),
        calls=tuple(map(_parse_tool_call, call_objects)),
        call_id=content.format_id(message.get("tool_call_id")),
        name=get_text(message, "name"),
        raw_with_markers=raw_with_markers,
        **(_read_reasoning(message, role, call_objects) if has_reasoning else {}),
        **content.parse_content(message.get("content")).build_entry_fields(extra_fields),
    )


def _read_reasoning(message: Json, role: Role, call_objects: list[Json]) -> Json:
    """Return the `Entry` keyword arguments for the reasoning of `message`."""
    reasoning_fields = [field for field in _PLAIN_REASONING if isinstance(message.get(field), str)]
    reasoning_fields += ["extra_content"] if get_value(call_objects, 0, "extra_content", "google") else []
    reasoning_blocks = [block for field in _SIGNED_REASONING for block in content.list_parts(message.get(field))]
    return {
        "reasoning": get_text(message, reasoning_fields[0]) if reasoning_fields else "",
        "reasoning_field": " ".join(reasoning_fields) if role is Role.MODEL else "",
        "signed": any(get_value(block, "signature") or get_value(block, "data") for block in reasoning_blocks),
        "signature": content.hash_signatures(
            [get_value(block, key) for block in reasoning_blocks for key in _REASONING_BLOCK_KEYS]
            + [get_value(call, "extra_content", "google", "thought_signature") for call in call_objects]
        ),
    }


def _parse_tool_call(call: Json) -> ToolCall:
    if isinstance(call.get("custom"), dict):
        return ToolCall(
            content.format_id(call.get("id")), get_text(call, "custom", "name"), get_text(call, "custom", "input"), True
        )
    arguments = get_value(call, "function", "arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else codec.dumps(arguments).decode()
    return ToolCall(content.format_id(call.get("id")), get_text(call, "function", "name"), arguments)
