"""The OpenAI Responses wire format.

A model turn is a sequence of items: reasoning, messages and tool calls. They form one entry, whose `raw` is the items'
JSON joined by commas.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from acsd.errors import ProxyError, make_bad_request_error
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
from acsd.wire.usage import read_responses_stream_usage, read_responses_usage

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.MODEL}
# The arguments field of each call type whose arguments and output are text.
_ARGUMENT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_TEXT_OUTPUTS = ("function_call_output", "custom_tool_call_output")
# Clients regenerate or add these fields when they resume a session.
_TRANSIENT_FIELDS = ("id", "status", "internal_chat_message_metadata_passthrough")
_FINAL_EVENT_TYPES = rb'"type": ?"response\.(?:completed|incomplete|failed)"'
_ENDED = re.compile(_FINAL_EVENT_TYPES + rb"[^\n]*\n\r?\n")
_FINISHED = re.compile(_FINAL_EVENT_TYPES + rb"[^\n]*\}\s*\Z|^event: ?error", re.MULTILINE)


class Responses(Dialect):
    """The OpenAI Responses dialect."""

    name = "responses"
    history_field = "input"
    system_fields = ("instructions",)
    pairs_by_id = True
    has_multi_item_turns = True
    text_type = "input_text"
    call_id_pattern = r"(?s).{1,64}"
    preamble_event_types = (
        "response.created",
        "response.queued",
        "response.in_progress",
        "response.output_item.added",
        "response.content_part.added",
    )
    supports_breakpoints = True
    supports_cache_key = True

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        item_types = {entry.name for entry in entries if entry.name and entry.role is Role.OTHER}
        return Options(
            model=read_model(fields),
            stream=fields.get("stream") is True,
            user=get_text(fields, "user"),
            max_output_tokens=get_count(fields, "max_output_tokens"),
            temperature=fields.get("temperature"),
            is_stateful="item_reference" in item_types
            or any(map(fields.get, ("previous_response_id", "conversation", "prompt"))),
            is_provider_managed=bool(fields.get("context_management")),
            is_compaction="compaction_trigger" in item_types,
        )

    def read_message(self, raw: bytes, message: Any) -> list[Entry]:
        if not isinstance(message, dict) or not (get_text(message, "type") or message.keys() & {"role", "id"}):
            raise ValueError("must be an object with a `type` or a `role`")
        if _get_item_type(message) == "message":
            content.validate_message(message)
        unmarked, unmarked_raw, raw_with_markers = markers.strip_markers(message, raw)
        return [_build_entry([unmarked], unmarked_raw, raw_with_markers)]

    def read_entry(self, raw: bytes) -> Entry:
        return _build_entry(_parse_items(raw), raw)

    def read_non_list_history(self, history: Any) -> list[Entry]:
        if isinstance(history, str):
            return [_build_entry([{"role": "user", "content": history}])]
        if history not in (None, []):
            raise make_bad_request_error("`input` must be a string or a list of items.")
        return []

    def copy_markers(self, entry: Entry, raw_with_markers: bytes) -> bytes:
        return entry.raw if entry.role is Role.MODEL else super().copy_markers(entry, raw_with_markers)

    def add_marker(self, entry: Entry, marker: Json) -> bytes | None:
        item = _parse_items(entry.raw)[0]
        if entry.role is Role.MODEL or not isinstance(item, dict) or not (key := _get_text_field(item)):
            return None
        marked = markers.mark_last_part(item, key, marker, self.text_type)
        return codec.dumps(marked) if marked else None

    def replace_text(self, entry: Entry, text: str) -> Entry:
        items = _parse_items(entry.raw)
        text_items = [item for item in items if _get_text_field(item)]
        for item in text_items:
            kind = "output_text" if entry.role is Role.MODEL else self.text_type
            item_text = text if item is text_items[0] else "…"
            item[_get_text_field(item)] = (
                item_text if entry.role is Role.RESULT else [{"type": kind, "text": item_text}]
            )
        return _build_entry(items) if text_items else entry

    def append_note(self, entry: Entry, note: str) -> Entry:
        item = _parse_items(entry.raw)[0]
        key = _get_text_field(item)
        return _build_entry([item | {key: content.append_text(item.get(key), note, self.text_type)}]) if key else entry

    def replace_calls(self, entry: Entry, calls: Sequence[ToolCall]) -> Entry:
        items = _parse_items(entry.raw)
        for item, old_call, new_call in zip(filter(_is_call, items), entry.calls, calls, strict=True):
            item["call_id"] = new_call.id
            if new_call.arguments != old_call.arguments and item["type"] in _ARGUMENT_FIELDS:
                item[_ARGUMENT_FIELDS[item["type"]]] = new_call.arguments
        return _build_entry(items)

    def replace_call_id(self, entry: Entry, call_id: str) -> Entry:
        return _build_entry([_parse_items(entry.raw)[0] | {"call_id": call_id}])

    def strip_signed_reasoning(self, entry: Entry) -> Entry:
        # The API rejects an item that has its `id` but lacks its associated reasoning item.
        retained_items = [item for item in _parse_items(entry.raw) if _get_item_type(item) != "reasoning"]
        items = [
            content.drop_keys(item, "id") if _is_call(item) or _get_text_field(item) else item
            for item in retained_items
        ]
        return _build_entry(items) if items else self.make_turn(STRIPPED_REASONING_TEXT, [], "")

    def make_turn(self, text: str, calls: Sequence[ToolCall], reasoning_field: str) -> Entry:
        items: list[Json] = [
            {"type": "message", "role": "assistant", "content": content.list_parts(text, "output_text")}
        ]
        for call in calls:
            kind = "custom_tool_call" if call.freeform else "function_call"
            items.append({"type": kind, "call_id": call.id, "name": call.name, _ARGUMENT_FIELDS[kind]: call.arguments})
        return _build_entry(items if text else items[1:])

    def make_result(self, call: ToolCall, text: str) -> Entry:
        return _build_entry([{"type": _TEXT_OUTPUTS[call.freeform], "call_id": call.id, "output": text}])

    def read_usage(self, reply: Json) -> Usage | None:
        return read_responses_usage(reply)

    def read_stream_usage(self, stream: bytes) -> Usage | None:
        return read_responses_stream_usage(stream)

    def read_text(self, reply: Json) -> tuple[str, str]:
        if delta := get_text(reply, "delta"):
            return (delta, "") if reply.get("type") == "response.output_text.delta" else ("", delta)
        items = content.list_parts(reply.get("output"))
        texts = [
            content.parse_content(item.get("content")).text for item in items if get_text(item, "role") == "assistant"
        ]
        return "".join(texts), "".join(get_text(item, key) for item in items for key in _ARGUMENT_FIELDS.values())

    def read_error(self, reply: Json) -> Any:
        return (
            reply.get("error")
            or get_value(reply, "response", "error")
            or (reply if reply.get("type") == "error" else None)
        )

    def iter_endings(self, reply: Json) -> Iterator[Ending]:
        response = reply.get("response", reply)
        if (status := get_value(response, "status")) not in ("queued", "in_progress"):
            yield from classify_stop_reason(status, ("completed",))
        for item in [*get_list(response, "output"), reply.get("item")]:
            if item and get_text(item, "type") not in ("message", "reasoning"):
                yield Ending.TOOL_CALLS
        if reply.get("type") == "error":
            yield Ending.INCOMPLETE

    def has_final_event(self, lines: bytes) -> bool:
        return (b'ed"' in lines or b'incomplete"' in lines) and _ENDED.search(lines) is not None

    def is_finished(self, stream: bytes) -> bool:
        return _FINISHED.search(stream) is not None

    def get_error_status(self, error: ProxyError) -> int:
        """Return the HTTP status for `error`. 402 becomes 400, because Codex retries a 402 but not a 400."""
        return 400 if error.status == 402 else error.status

    def format_error_event(self, error: ProxyError) -> bytes:
        fields = codec.loads(self.format_error_body(error))["error"]
        return b"event: error\ndata: " + codec.dumps(fields | {"type": "error", "error": fields}) + b"\n\n"


def _parse_items(raw: bytes) -> list[Any]:
    items: list[Any] = codec.loads(b"[" + raw + b"]")
    return items


def _get_item_type(item: Json) -> str:
    return get_text(item, "type") or ("message" if "role" in item else "item_reference")


def _is_call(item: Json) -> bool:
    return _get_item_type(item).endswith("_call") and isinstance(item.get("call_id"), str)


def _get_text_field(item: Json) -> str:
    return "content" if _get_item_type(item) == "message" else "output" if _get_item_type(item) in _TEXT_OUTPUTS else ""


def _get_role(item: Json) -> Role:
    kind = _get_item_type(item)
    if kind == "message":
        return _ROLES.get(item["role"], Role.OTHER)
    if kind.endswith("_output") and isinstance(item.get("call_id"), str):
        return Role.RESULT
    if kind == "reasoning" or kind.endswith("_call"):
        return Role.MODEL
    return Role.SYSTEM if kind == "additional_tools" else Role.OTHER


def _build_entry(items: list[Json], raw: bytes | None = None, raw_with_markers: bytes | None = None) -> Entry:
    role, first_item_type = _get_role(items[0]), _get_item_type(items[0])
    parsed, calls, reasoning_items = content.Content(), [], []
    extra_fields: Json = {}
    for item in items:
        item_type, key = _get_item_type(item), _get_text_field(item)
        item_fields = content.drop_keys(item, "type", "call_id", *_TRANSIENT_FIELDS)
        if item_type == "reasoning":
            reasoning_items.append(item)
        elif key:
            for part in content.list_parts(item.get(key)):
                parsed.add_part(part)
            extra_fields |= content.drop_keys(
                item_fields, key, "name", *([] if role in (Role.SYSTEM, Role.OTHER) else ["role"])
            )
        elif item_type in _ARGUMENT_FIELDS and _is_call(item):
            arguments = get_text(item, _ARGUMENT_FIELDS[item_type])
            is_freeform, is_async = item_type == "custom_tool_call", item.get("async") is True
            calls.append(ToolCall(item["call_id"], get_text(item, "name"), arguments, is_freeform, is_async=is_async))
        else:
            calls += [ToolCall(item["call_id"], item_type, "{}", is_async=True)] if _is_call(item) else []
            parsed.add_part(item if item_type == "item_reference" else item_fields | {"type": item_type})
    return Entry(
        role=role,
        raw=raw or b",".join(map(codec.dumps, items)),
        calls=tuple(calls),
        call_id=items[0]["call_id"] if role is Role.RESULT else "",
        freeform=first_item_type == "custom_tool_call_output",
        has_unknown_type=role is Role.RESULT and first_item_type not in _TEXT_OUTPUTS,
        name=first_item_type if role is Role.OTHER else get_text(items[0], "name") * (first_item_type == "message"),
        reasoning="".join(
            get_text(part, "text") for item in reasoning_items for part in content.list_parts(item.get("summary"))
        ),
        signed=any(item.get("encrypted_content") or item.get("id") for item in reasoning_items),
        signature=content.hash_signatures(
            value
            for item in reasoning_items
            for value in (item.get("encrypted_content"), *(get_text(p, "text") for p in get_list(item, "content")))
        ),
        raw_with_markers=raw_with_markers,
        **parsed.build_entry_fields(extra_fields),
    )
