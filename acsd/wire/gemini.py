"""The Gemini generateContent wire format. The model and the choice of streaming are in the path, not in the body."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from acsd.errors import ProxyError
from acsd.shaping.entry import Entry, Role, ToolCall
from acsd.spending.prices import Usage
from acsd.wire import codec, content, gemini_call_ids, sse
from acsd.wire import gemini_contents as contents
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value
from acsd.wire.dialect import STRIPPED_REASONING_TEXT, Dialect, Ending, Options, classify_stop_reason
from acsd.wire.gemini_contents import CALL, PLACEHOLDER_SIGNATURE, RESPONSE, SIGNATURE, get_field, get_object

_DECLARATIONS = "functionDeclarations"
_DECLARATIONS_START, _DECLARATIONS_END = b'{"%b":[' % _DECLARATIONS.encode(), b"]}"
_NOTE_KEY = "acsd_note"
_PRICED_TIERS = ("priority", "flex")
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    402: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_FINISHED = re.compile(rb'"(?:finishReason|blockReason)": ?"\w|^(?:data: ?)?\{\s*"error"', re.MULTILINE)


class Gemini(Dialect):
    """The dialect of Google's generateContent API, in AI Studio and in Vertex AI."""

    name = "gemini"
    history_field = "contents"
    system_fields = contents.list_spellings("systemInstruction")
    key_header = "x-goog-api-key"
    base_url_omits_version = True
    has_multi_item_turns = True
    has_implicit_call_ids = True

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        settings = get_object(fields, "generationConfig")
        return Options(
            model="",
            stream=False,
            user="",
            max_output_tokens=get_count(get_field(settings, "maxOutputTokens")),
            temperature=settings.get("temperature"),
            reply_count=get_count(get_field(settings, "candidateCount")) or 1,
            is_stateful=bool(get_field(fields, "cachedContent")),
        )

    def read_message(self, raw: bytes, message: Any) -> list[Entry]:
        if not isinstance(message, dict) or not message or gemini_call_ids.IDS_FIELD in message:
            raise ValueError("must be an object with `parts`")
        return contents.split_content(message, raw)

    def read_entry(self, raw: bytes) -> Entry:
        return contents.restore_entry(raw)

    def read_non_list_history(self, history: Any) -> list[Entry]:
        if isinstance(history, dict) and history and gemini_call_ids.IDS_FIELD not in history:
            return contents.split_content(history, codec.dumps(history))
        return super().read_non_list_history(history)

    def link_entries(self, entries: list[Entry], start: int) -> None:
        gemini_call_ids.assign_call_ids(entries, start)

    def read_system(self, raw: bytes, block: Any) -> Entry:
        if not isinstance(block, dict):
            raise ValueError("must be an object with `parts`")
        entry = contents.build_entry([content.drop_keys(block, "role")], raw)
        return Entry(Role.SYSTEM, raw, entry.text, opaque_tokens=entry.opaque_tokens, rest=entry.rest)

    def read_tools(self, raw: bytes, tool: Any) -> list[Entry]:
        """Return one entry per function declaration, since a client puts all of them in one tool."""
        declarations = get_field(tool, _DECLARATIONS)
        if not declarations or not isinstance(declarations, list):
            return [self.read_tool(raw, tool)]
        other_tool = content.drop_keys(tool, *contents.list_spellings(_DECLARATIONS))
        tools = [{_DECLARATIONS: [declaration]} for declaration in declarations] + [other_tool] * bool(other_tool)
        return [self.read_tool(codec.dumps(tool), tool) for tool in tools]

    def read_tool(self, raw: bytes, tool: Any) -> Entry:
        name = get_text(tool, _DECLARATIONS, 0, "name") or (next(iter(tool), "") if isinstance(tool, dict) else "")
        return Entry(Role.TOOL, raw, codec.dumps(tool, sort_keys=True).decode(), name=name)

    def list_callable_names(self, definition: Any) -> list[str]:
        return [get_text(declaration, "name") for declaration in get_list(definition, _DECLARATIONS)]

    def is_server_tool(self, tool: Any) -> bool:
        return bool(tool) and not any(get_field(tool, name) is not None for name in (_DECLARATIONS, "computerUse"))

    def restore_entry(self, role: Role, raw: bytes) -> Entry:
        return self.read_system(raw, codec.loads(raw)) if role is Role.SYSTEM else super().restore_entry(role, raw)

    def serialize_history(self, entries: Sequence[Entry], raws: list[bytes]) -> list[bytes]:
        return contents.join_contents(entries, raws)

    def serialize_tools(self, raws: list[bytes]) -> list[bytes]:
        tools: list[bytes] = []
        for is_declaration, group in groupby(raws, lambda raw: raw.startswith(_DECLARATIONS_START + b"{")):
            if is_declaration:
                declarations = (raw[len(_DECLARATIONS_START) : -len(_DECLARATIONS_END)] for raw in group)
                tools.append(_DECLARATIONS_START + b",".join(declarations) + _DECLARATIONS_END)
            else:
                tools += group
        return tools

    def is_system_list(self, raws: list[bytes]) -> bool:
        return len(raws) > 1

    def add_marker(self, entry: Entry, marker: Json) -> bytes | None:
        return None

    def replace_text(self, entry: Entry, text: str) -> Entry:
        items = contents.parse_contents(entry.raw)
        parts = [part for item in items for part in contents.list_parts(item)]
        if entry.role is Role.RESULT:
            body = _find_response(items)
            key = contents.find_text_key(body.get("response"))
            body["response"] = {"output": text} if key is None else body["response"] | {key: text}
            body.pop("parts", None)
            parts = [part for part in parts if not contents.is_attachment(part)]
        else:
            thoughts = [part for part in parts if get_value(part, "thought")]
            # The signature of a turn without calls is on its last text part.
            signed_texts = [part for part in parts if contents.is_text(part) and get_field(part, SIGNATURE)]
            text_part = signed_texts[-1] if signed_texts else {}
            calls = [part for part in parts if get_object(part, CALL)]
            parts = [*thoughts, *([text_part | {"text": text}] if text or not calls else []), *calls]
        return contents.rebuild_entry(entry, [items[0] | {"parts": parts}])

    def append_note(self, entry: Entry, note: str) -> Entry:
        items = contents.parse_contents(entry.raw)
        if entry.role is Role.RESULT:
            body = _find_response(items)
            response = body["response"] if isinstance(body.get("response"), dict) else {"output": body.get("response")}
            key = contents.find_text_key(response) or _NOTE_KEY
            body["response"] = response | {key: content.append_text(get_text(response, key), note)}
        else:
            items[-1]["parts"] = [*contents.list_parts(items[-1]), {"text": note}]
        return contents.rebuild_entry(entry, items)

    def replace_calls(self, entry: Entry, calls: Sequence[ToolCall]) -> Entry:
        items = contents.parse_contents(entry.raw)
        bodies = filter(None, (get_object(part, CALL) for item in items for part in contents.list_parts(item)))
        for body, old_call, new_call in zip(bodies, entry.calls, calls, strict=True):
            if new_call.id != old_call.id:
                body |= _build_id_field(new_call.id)
            if new_call.arguments != old_call.arguments:
                body["args"] = new_call.parsed
        return contents.rebuild_entry(entry, items, [call.id for call in calls])

    def replace_call_id(self, entry: Entry, call_id: str) -> Entry:
        items = contents.parse_contents(entry.raw)
        _find_response(items).update(_build_id_field(call_id))
        return contents.rebuild_entry(entry, items, [call_id])

    def strip_signed_reasoning(self, entry: Entry) -> Entry:
        items = contents.parse_contents(entry.raw)
        parts = [
            content.drop_keys(part, *contents.list_spellings(SIGNATURE))
            for item in items
            for part in contents.list_parts(item)
            if isinstance(part, dict) and not part.get("thought")
        ]
        parts = [part for part in parts if part not in ({}, {"text": ""})] or [{"text": STRIPPED_REASONING_TEXT}]
        return contents.rebuild_entry(entry, [items[0] | {"parts": _sign_first_call(parts)}])

    def make_turn(self, text: str, calls: Sequence[ToolCall], reasoning_field: str) -> Entry:
        parts: list[Json] = [{"text": text}] if text else []
        parts += [{CALL: _build_id_field(call.id) | {"name": call.name, "args": call.parsed}} for call in calls]
        turn = {"role": "model", "parts": _sign_first_call(parts)}
        return contents.build_entry_with_ids([turn], [call.id for call in calls])

    def make_result(self, call: ToolCall, text: str) -> Entry:
        body = _build_id_field(call.id) | {"name": call.name, "response": {"output": text}}
        return contents.build_entry_with_ids([{"role": "user", "parts": [{RESPONSE: body}]}], [call.id])

    def make_user_message(self, text: str) -> Entry:
        return contents.build_entry([{"role": "user", "parts": [{"text": text}]}])

    def read_usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usageMetadata")
        if (prompt_tokens := get_count(usage, "promptTokenCount")) is None:
            return None
        tool_tokens = get_count(usage, "toolUsePromptTokenCount") or 0
        tier = (get_text(usage, "serviceTier") or get_text(usage, "trafficType")).lower()
        search_count = len(get_list(reply, "candidates", 0, "groundingMetadata", "webSearchQueries"))
        return Usage(
            input=prompt_tokens,
            output=sum(get_count(usage, name) or 0 for name in ("candidatesTokenCount", "thoughtsTokenCount")),
            cache_read=get_count(usage, "cachedContentTokenCount") or 0,  # the API omits a count of zero
            has_server_passes=bool(tool_tokens),
            model=get_text(reply, "modelVersion"),
            service_tier=next((name for name in _PRICED_TIERS if name in tier), ""),
            tool_uses=(("web_search", search_count),) if search_count else (),
        ).add_passes((Usage(tool_tokens, 0),) if tool_tokens else ())

    def read_stream_usage(self, stream: bytes) -> Usage | None:
        events = sse.iter_payloads_reversed(stream, b'"promptTokenCount"')
        usage = next(filter(None, map(self.read_usage, events)), None)
        return replace(usage, estimated=True) if usage and not self.is_finished(stream) else usage

    def read_text(self, reply: Json) -> tuple[str, str]:
        parts = contents.list_parts(get_value(reply, "candidates", 0, "content"))
        thoughts = [get_text(part, "text") for part in parts if get_value(part, "thought")]
        calls = [codec.dumps(call).decode() for part in parts if (call := get_object(part, CALL))]
        return "".join(part["text"] for part in parts if contents.is_text(part)), "".join([*thoughts, *calls])

    def iter_endings(self, reply: Json) -> Iterator[Ending]:
        for candidate in get_list(reply, "candidates"):
            yield from classify_stop_reason(get_value(candidate, "finishReason"), ("STOP",))
            if any(get_object(part, CALL) for part in contents.list_parts(get_value(candidate, "content"))):
                yield Ending.TOOL_CALLS

    def has_final_event(self, lines: bytes) -> bool:
        """Return False: a stream has no terminator, and usage may follow the event with the finish reason."""
        return False

    def is_finished(self, stream: bytes) -> bool:
        return _FINISHED.search(stream) is not None

    def format_error_body(self, error: ProxyError) -> bytes:
        name = _STATUS_NAMES.get(error.status, "INVALID_ARGUMENT" if error.status < 500 else "INTERNAL")
        return codec.dumps({"error": {"code": error.status, "message": error.message, "status": name}})

    def format_error_event(self, error: ProxyError) -> bytes:
        return b"data: " + self.format_error_body(error) + b"\n\n"


def _find_response(items: list[Json]) -> Json:
    return next(filter(None, (get_object(part, RESPONSE) for part in contents.list_parts(items[0]))))


def _build_id_field(call_id: str) -> Json:
    return {"id": call_id} if gemini_call_ids.is_client_visible(call_id) else {}


def _sign_first_call(parts: list[Json]) -> list[Json]:
    """Add the placeholder signature to the first function call in `parts`, which Gemini 3 and later require."""
    for part in [part for part in parts if get_object(part, CALL)][:1]:
        part[SIGNATURE] = PLACEHOLDER_SIGNATURE
    return parts
