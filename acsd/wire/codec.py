"""Lossless JSON encoding and decoding, and typed access to nested values.

orjson is fast, but rejects lone surrogates and rounds integers above 64 bits, so those fall back to `json`.
"""

import json
from typing import Any

import orjson

Json = dict[str, Any]

# `bytes.translate` finds a run of digits several times faster than a regular expression.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_HUGE_INTEGER = b"0" * 19


def loads(raw: bytes) -> Any:
    """Parse `raw` as JSON. Raise ValueError if it is invalid."""
    if _HUGE_INTEGER not in raw.translate(_DIGITS_AS_ZEROS):
        try:
            return orjson.loads(raw)
        except orjson.JSONDecodeError:
            pass
    return json.loads(raw.decode())


def dumps(value: object, sort_keys: bool = False) -> bytes:
    try:
        # orjson returns its buffer, which is several times too large, and an entry keeps these bytes in memory.
        return bytes(memoryview(orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)))
    except orjson.JSONEncodeError:
        return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys).encode()


def parse_object(raw: bytes) -> Json:
    """Return the JSON object in `raw`, or `{}` if there is none.

    Used for replies, which are relayed even if invalid.
    """
    try:
        value = loads(raw)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_objects(raw: bytes) -> list[Json]:
    """Return the JSON object in `raw` as a list of one, or the objects of the JSON array in `raw`."""
    if not raw.lstrip().startswith(b"["):
        return [parse_object(raw)]
    return [value for value in get_list(parse_object(b'{"":%b}' % raw), "") if isinstance(value, dict)]


def get_value(value: object, *path: str | int) -> Any:
    """Return the nested value at `path`, a sequence of keys and indexes, or None if it is absent."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def get_count(value: object, *path: str | int) -> int | None:
    """Return the number at `path` as an int, or None unless it is in the range [0, 2**53)."""
    field_value = get_value(value, *path)
    return int(field_value) if type(field_value) in (int, float) and 0 <= field_value < 1 << 53 else None


def get_list(value: object, *path: str | int) -> list[Any]:
    """Return the list at `path`, or an empty list if the value is absent or has another type."""
    field_value = get_value(value, *path)
    return field_value if isinstance(field_value, list) else []


def get_text(value: object, *path: str | int) -> str:
    """Return the string at `path`, or an empty string if the value is absent or has another type."""
    field_value = get_value(value, *path)
    return field_value if isinstance(field_value, str) else ""
