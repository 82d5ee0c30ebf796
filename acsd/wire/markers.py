"""Operations on cache markers.

Markers belong to a request, not to a message: clients move them on every call, so they are never stored.
"""

from collections.abc import Iterator
from typing import Any

from acsd.wire import codec, content
from acsd.wire.codec import Json, get_text, get_value

FIELDS = ("cache_control", "prompt_cache_breakpoint")
MAX_PER_REQUEST = 4

# A marker is on a message or on an element of one of these lists, never inside a tool's arguments or schema.
_CHILD_LIST_KEYS = ("content", "output", "tool_calls")
# The parts that acsd marks. A provider may reject a marker on any other, such as a thinking block.
_MARKABLE_TYPES = (
    *content.TEXT_TYPES,
    *("image", "image_url", "input_image", "document", "input_file", "search_result", "tool_use", "tool_result"),
)
# A message or a tool with one of these fields is not a permanent part of the prompt, and cannot have a marker.
_UNMARKABLE_FIELDS = ("clear_at", "defer_loading")


def get_marker(node: Any) -> Json:
    """Return the marker fields of `node` itself, or `{}`."""
    return {field: node[field] for field in FIELDS if field in node} if isinstance(node, dict) else {}


def has_1h_ttl(marker: Json) -> bool:
    return get_text(marker, "cache_control", "ttl") == "1h"


def accepts_marker(node: Any) -> bool:
    """Return whether the message or tool definition `node` may have a marker."""
    return not any(get_value(node, field) not in (None, False, "never") for field in _UNMARKABLE_FIELDS)


def set_ttl(node: Any, ttl_name: str) -> Any:
    """Return `node` with `ttl_name` in each `cache_control` marker of itself and its descendants."""
    if not has_markers(node):
        return node
    node = node | {key: [set_ttl(child, ttl_name) for child in children] for key, children in _get_child_lists(node)}
    marker = node.get("cache_control")
    return node | {"cache_control": marker | {"ttl": ttl_name}} if isinstance(marker, dict) else node


def iter_markers(node: Any) -> Iterator[Json]:
    """Yield the markers of `node` and its descendants, in prompt order."""
    for _, children in _get_child_lists(node):
        for child in children:
            yield from iter_markers(child)
    if marker := get_marker(node):
        yield marker


def has_markers(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    for key in _CHILD_LIST_KEYS:
        if isinstance(children := node.get(key), list) and any(map(has_markers, children)):
            return True
    return not node.keys().isdisjoint(FIELDS)


def strip_markers(node: Any, raw: bytes) -> tuple[Any, bytes, bytes | None]:
    """Return `node` without markers, the JSON of that value, and `raw` if `node` had markers, else None."""
    if not has_markers(node):
        return node, raw, None
    unmarked = _remove_markers(node)
    return unmarked, codec.dumps(unmarked), raw


def copy_markers(source: Any, target: Any, text_type: str) -> Any:
    """Return `target` with the markers of `source`, another version of the same message."""
    if isinstance(target, str) and get_marker(source):
        target = {"type": text_type, "text": target}
    if not isinstance(target, dict) or (accepts_marker(source) and not accepts_marker(target)):
        return target
    target = target | get_marker(source)
    for key, source_children in _get_child_lists(source):
        for index, child in enumerate(source_children):
            if has_markers(child) and (children := content.list_parts(target.get(key), text_type)[:]):
                target_index = -1 if index == len(source_children) - 1 else min(index, len(children) - 1)
                children[target_index] = copy_markers(child, children[target_index], text_type)
                target[key] = children
    return target


def mark_last_part(node: Json, key: str, marker: Json, text_type: str) -> Json | None:
    """Return `node` with `marker` on the last part of `node[key]`, or None if that part cannot have one."""
    children = content.list_parts(node.get(key), text_type)
    last_part = children[-1] if children else None
    is_blank = get_text(last_part, "type") in content.TEXT_TYPES and not get_text(last_part, "text").strip()
    is_markable = isinstance(last_part, dict) and last_part.get("type") in _MARKABLE_TYPES and accepts_marker(node)
    if not is_markable or is_blank:
        return None
    return node | {key: [*children[:-1], children[-1] | marker]}


def _remove_markers(node: Any) -> Any:
    if not has_markers(node):
        return node
    return content.drop_keys(node, *FIELDS) | {
        key: list(map(_remove_markers, children)) for key, children in _get_child_lists(node)
    }


def _get_child_lists(node: Any) -> list[tuple[str, list[Any]]]:
    return (
        [(key, node[key]) for key in _CHILD_LIST_KEYS if isinstance(node.get(key), list)]
        if isinstance(node, dict)
        else []
    )
