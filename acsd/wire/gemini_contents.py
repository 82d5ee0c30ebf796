"""Conversion between Gemini's `contents` and entries.

A model turn may span several contents; its `raw` is their JSON joined by commas. A content with function responses is
split into one entry per response. Google accepts every field name in camelCase and in snake_case.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from acsd.shaping.entry import Entry, Role, ToolCall
from acsd.wire import codec, content
from acsd.wire.codec import Json, get_text
from acsd.wire.gemini_call_ids import IDS_FIELD, add_ids_field, remove_ids_field

CALL, RESPONSE, SIGNATURE = "functionCall", "functionResponse", "thoughtSignature"
# Google's documented signature for a function call that the model did not make.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"

_ROLES = {"": Role.USER, "user": Role.USER, "function": Role.USER, "tool": Role.USER, "model": Role.MODEL}
_USER_START, _USER_END = b'{"role":"user","parts":[', b"]}"
# Prefixes the JSON of an entry that has the text after the last response of a content. JSON parsers ignore it.
_CONTINUATION_PREFIX = b" "


@cache
def list_spellings(name: str) -> tuple[str, str]:
    """Return the camelCase `name` and its snake_case form."""
    return name, re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", name)


def get_field(value: Any, name: str) -> Any:
    """Return the field of `value` with either spelling of `name`, or None."""
    camel_case, snake_case = list_spellings(name)
    return value.get(camel_case, value.get(snake_case)) if isinstance(value, dict) else None


def get_object(value: Any, name: str) -> Json:
    return field if isinstance(field := get_field(value, name), dict) else {}


def list_parts(item: Any) -> list[Any]:
    """Return the parts of the content `item`. A single part need not be in a list."""
    parts = codec.get_value(item, "parts")
    return parts if isinstance(parts, list) else [parts] if parts else []


def is_text(part: Any) -> bool:
    return isinstance(codec.get_value(part, "text"), str) and not part.get("thought")


def is_attachment(part: Any) -> bool:
    return bool(get_field(part, "inlineData") or get_field(part, "fileData"))


def find_text_key(response: Any) -> str | None:
    """Return the key of the only value of a function's `response`, if that value is a string."""
    keys = [key for key in response if key != "name"] if isinstance(response, dict) else []
    return keys[0] if len(keys) == 1 and isinstance(response[keys[0]], str) else None


def split_content(item: Json, raw: bytes) -> list[Entry]:
    """Return the entries of the content `item`. The parts between two function responses stay with the first."""
    parts = list_parts(item)
    starts = [index for index, part in enumerate(parts) if get_object(part, RESPONSE)]
    if not starts or _ROLES.get(get_text(item, "role")) is not Role.USER:
        return [build_entry([item], raw)]
    end = next((index for index in range(starts[-1], len(parts)) if is_text(parts[index])), len(parts))
    bounds, fields = [0, *starts[1:], end], content.drop_keys(item, "parts")
    entries = [build_entry([fields | {"parts": parts[a:b]}]) for a, b in pairwise(bounds)]
    if end < len(parts):
        remainder = fields | {"parts": parts[end:]}
        entries.append(build_entry([remainder], _CONTINUATION_PREFIX + codec.dumps(remainder)))
    return entries


def join_contents(entries: Sequence[Entry], raws: list[bytes]) -> list[bytes]:
    """Return the contents to send: the results of a turn in one content, and no two model turns in a row."""
    items: list[bytes] = []
    previous_role = None
    for entry, raw in zip(entries, map(remove_ids_field, raws), strict=True):
        if previous_role is Role.RESULT and (entry.role is Role.RESULT or raw.startswith(_CONTINUATION_PREFIX)):
            items[-1] = _merge_contents(items[-1], raw.lstrip())
        elif previous_role is Role.MODEL is entry.role:
            items[-1] = _merge_contents(items[-1], raw)
        else:
            items.append(raw)
        previous_role = entry.role
    return items


def parse_contents(raw: bytes) -> list[Json]:
    items: list[Json] = codec.loads(b"[%b]" % remove_ids_field(raw))
    return items


def restore_entry(raw: bytes) -> Entry:
    """Rebuild the entry whose `Entry.raw` is `raw`."""
    items: list[Json] = codec.loads(b"[%b]" % raw)
    return build_entry(items, raw, items[0].pop(IDS_FIELD, ()))


def rebuild_entry(original: Entry, items: list[Json], call_ids: Sequence[str] | None = None) -> Entry:
    """Return the entry of `items`, an edit of `original`. It keeps the call ids unless `call_ids` is given."""
    if call_ids is None:
        call_ids = [original.call_id] if original.role is Role.RESULT else [call.id for call in original.calls]
    prefix = _CONTINUATION_PREFIX * original.raw.startswith(_CONTINUATION_PREFIX)
    return build_entry_with_ids(items, call_ids, prefix)


def build_entry_with_ids(items: list[Json], call_ids: Sequence[str], prefix: bytes = b"") -> Entry:
    raw = prefix + b",".join(map(codec.dumps, items))
    written_ids = [
        _read_call_id(body)
        for item in items
        for part in list_parts(item)
        if (body := get_object(part, CALL) or get_object(part, RESPONSE))
    ]
    needs_ids_field = call_ids and written_ids != list(call_ids)
    return build_entry(items, add_ids_field(raw, call_ids) if needs_ids_field else raw, call_ids)


def build_entry(items: list[Json], raw: bytes | None = None, call_ids: Sequence[str] = ()) -> Entry:
    """Return the entry of the contents `items`. `call_ids` override the ids of their first calls or their response."""
    raw, role = raw or b",".join(map(codec.dumps, items)), _ROLES.get(get_text(items[0], "role"), Role.OTHER)
    parts = [part for item in items for part in list_parts(item)]
    extra_fields = content.drop_keys(items[0], "parts", *([] if role is Role.OTHER else ["role"]))
    if role is Role.USER and any(get_object(part, RESPONSE) for part in parts):
        return _build_result(parts, raw, extra_fields, call_ids)
    parsed, thoughts = content.Content(), []
    calls: list[ToolCall] = []
    for part in parts:
        if role is Role.MODEL and (call := get_object(part, CALL)):
            call_id = call_ids[len(calls)] if len(calls) < len(call_ids) else _read_call_id(call)
            calls.append(ToolCall(call_id, get_text(call, "name"), codec.dumps(call.get("args") or {}).decode()))
        elif codec.get_value(part, "thought"):
            thoughts.append(get_text(part, "text"))
        elif not is_text(part):
            _add_non_text_part(parsed, part)
        elif part["text"]:
            parsed.texts.append(part["text"])
    signatures = [value for part in parts if (value := get_field(part, SIGNATURE)) and value != PLACEHOLDER_SIGNATURE]
    return Entry(
        role=role,
        raw=raw,
        calls=tuple(calls),
        reasoning="".join(thoughts),
        signed=bool(signatures),
        signature=content.hash_signatures(signatures),
        **parsed.build_entry_fields(extra_fields),
    )


def _build_result(parts: list[Any], raw: bytes, extra_fields: Json, call_ids: Sequence[str]) -> Entry:
    body = next(filter(None, (get_object(part, RESPONSE) for part in parts)))
    response, parsed = body.get("response"), content.Content()
    key = find_text_key(response)
    parsed.texts.append(codec.dumps(response).decode() if key is None else body["response"][key])
    for part in [*list_parts(body), *(part for part in parts if not get_object(part, RESPONSE))]:
        _add_non_text_part(parsed, part)
    extra_fields |= content.drop_keys(body, "id", "name", "response", "parts") | {"is_error": key == "error"}
    return Entry(
        Role.RESULT,
        raw,
        call_id=call_ids[0] if call_ids else _read_call_id(body),
        name=get_text(body, "name"),
        **parsed.build_entry_fields(extra_fields),
    )


def _read_call_id(body: Json) -> str:
    """Return the id of a function call or response, without the name that Gemini CLI prefixes when it resumes."""
    return content.format_id(body.get("id")).removeprefix(f"{get_text(body, 'name')}__")


def _add_non_text_part(parsed: content.Content, part: Any) -> None:
    if isinstance(part, dict):
        part = content.drop_keys(part, *list_spellings(SIGNATURE))
    if part:
        parsed.add_part(part | {"type": "file"} if is_attachment(part) else part)


def _merge_contents(first: bytes, second: bytes) -> bytes:
    """Return one content with the parts of `first` followed by those of `second`."""
    if all(raw.startswith(_USER_START) and raw.endswith(_USER_END) for raw in (first, second)):
        return b",".join([first.removesuffix(_USER_END), second.removeprefix(_USER_START)])
    items = parse_contents(first + b"," + second)
    return codec.dumps(items[0] | {"parts": [part for item in items for part in list_parts(item)]})
