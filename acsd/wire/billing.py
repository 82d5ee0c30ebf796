"""Reads the fields of a request that affect its cost, other than its token counts."""

import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

from acsd.shaping.entry import Entry
from acsd.wire import codec, markers
from acsd.wire.codec import get_text
from acsd.wire.request import Request

_SERVER_TOOL_TYPES = (
    "web_search",
    "web_fetch",
    "file_search",
    "code_execution",
    "code_interpreter",
    "image_generation",
    "mcp",
    "advisor",
    "x_search",
)
# Gemini names a tool by its key.
_SERVER_TOOL_KEY = re.compile(r"google_?(search|maps)|url_?context|code_?execution|file_?search", re.IGNORECASE)
_SERVER_TOOL_FIELDS = ("mcp_servers", "web_search_options", "plugins")
_DOCUMENT_TYPE = re.compile(
    rb'"type":\s*"(?:input_)?(?:document|file|audio|video)|"mime_?[tT]ype":\s*"(?!image/)|"file_?[uU]ri"'
)

# Entries are reused from one request to the next, so each is examined once.
_has_document_by_entry: WeakKeyDictionary[Entry, bool] = WeakKeyDictionary()
_server_tool_by_entry: WeakKeyDictionary[Entry, tuple[bool, str]] = WeakKeyDictionary()


class CostFactors(NamedTuple):
    """What a request can add to the cost of its text."""

    attachment_count: int
    has_documents: bool  # attachments other than images, whose token counts have no bound
    has_server_tools: bool
    tool_models: list[str]  # the models that server tools run, such as an advisor


def read_cost_factors(request: Request) -> CostFactors:
    entries = [entry for entry in request.conversation.entries if entry.attachments]
    tools = list(map(_classify_tool, request.conversation.preamble.tools))
    return CostFactors(
        attachment_count=sum(entry.attachments for entry in entries),
        has_documents=any(map(_has_document, entries)),
        has_server_tools=any(is_server_tool for is_server_tool, _ in tools)
        or any(request.fields.get(name) not in (None, []) for name in _SERVER_TOOL_FIELDS),
        tool_models=[model for _, model in tools if model],
    )


def read_service_tier(request: Request) -> str:
    """Return the speed or service tier that `request` selects, or an empty string."""
    fields = request.fields
    return (
        "fast" if fields.get("speed") == "fast" else get_text(fields, "service_tier") or get_text(fields, "serviceTier")
    )


def read_region(request: Request) -> str:
    return get_text(request.fields, "inference_geo")


def is_background(request: Request) -> bool:
    """Return whether the provider may reply before it has generated the output."""
    return request.fields.get("background") is True


def stops_on_disconnect(request: Request) -> bool:
    """Return whether providers stop generating, and billing, when the connection closes."""
    return request.options.stream and not is_background(request)


def has_long_ttl(request: Request) -> bool:
    """Return whether `request` asks for the long cache TTL for any part of its prompt."""
    return get_text(request.fields, "prompt_cache_options", "ttl") == "12h" or any(
        markers.has_1h_ttl(marker) or b'"12h"' in codec.dumps(marker) for marker in request.markers
    )


def _has_document(entry: Entry) -> bool:
    if entry not in _has_document_by_entry:
        _has_document_by_entry[entry] = _DOCUMENT_TYPE.search(entry.raw) is not None
    return _has_document_by_entry[entry]


def _classify_tool(entry: Entry) -> tuple[bool, str]:
    """Return whether the provider runs the tool `entry`, and the model that the tool names."""
    if entry not in _server_tool_by_entry:
        tool = codec.parse_object(entry.raw)
        is_server_tool = get_text(tool, "type").startswith(_SERVER_TOOL_TYPES) or any(map(_SERVER_TOOL_KEY.match, tool))
        _server_tool_by_entry[entry] = is_server_tool, get_text(tool, "model")
    return _server_tool_by_entry[entry]
