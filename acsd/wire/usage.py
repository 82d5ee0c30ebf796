"""Reads the usage that a reply reports, for each API. Gateways mix the APIs' fields, so the paths are shared."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from acsd.spending.prices import Usage
from acsd.wire import content, sse
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value

_CACHE_READ_PATHS = (
    ("usage", "prompt_tokens_details", "cached_tokens"),
    ("usage", "prompt_cache_hit_tokens"),
    ("usage", "cached_tokens"),
    ("usage", "cache_read_input_tokens"),
    ("timings", "cache_n"),
)
_CACHE_WRITE_PATHS = (
    ("usage", "prompt_tokens_details", "cache_write_tokens"),
    ("usage", "prompt_tokens_details", "cache_creation_input_tokens"),
    ("usage", "prompt_tokens_details", "created_cache_tokens"),
    ("usage", "cache_creation_input_tokens"),
)
# The paths below are relative to `usage`.
_LONG_WRITE_PATHS = (
    ("cache_creation", "ephemeral_1h_input_tokens"),
    ("input_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens"),
    ("prompt_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens"),
    ("prompt_tokens_details", "cache_creation_token_details", "ephemeral_1h_input_tokens"),
    ("prompt_tokens_details", "cache_creation", "ephemeral_1h_input_tokens"),
    ("claude_cache_creation_1_h_tokens",),
)
_WEB_SEARCH_PATHS = (
    ("server_tool_use", "web_search_requests"),
    ("server_tool_use_details", "web_search_requests"),
    ("prompt_tokens_details", "web_search_requests"),
)
_LONG_WRITE_HEADER = "msh-usage-cache-write-tokens-1h"
_COST_HEADER = "x-litellm-response-cost"
_USD_PER_TICK = 1e-10

_PROMPT_PASS_TYPES = ("message", "fallback_message", "")
# The Responses output items that show further passes on the server.
_SERVER_ITEM_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_output",
    "compaction",
)


def read_chat_usage(reply: Json) -> Usage | None:
    reply = reply if reply.get("usage") else reply | {"usage": get_value(reply, "choices", 0, "usage")}
    prompt_tokens = get_count(reply, "usage", "prompt_tokens")
    cache_read, cache_write = _find_count(reply, _CACHE_READ_PATHS), _find_count(reply, _CACHE_WRITE_PATHS)
    if prompt_tokens is None:
        if (uncached_tokens := get_count(reply, "timings", "prompt_n")) is None:
            return None
        return Usage(uncached_tokens + (cache_read or 0), get_count(reply, "timings", "predicted_n") or 0, cache_read)
    # Some providers count reasoning only in the total.
    total_tokens = get_count(reply, "usage", "total_tokens") or 0
    output_tokens = max(get_count(reply, "usage", "completion_tokens") or 0, total_tokens - prompt_tokens)
    return _build_usage(reply, prompt_tokens, output_tokens, cache_read, cache_write)


def read_messages_usage(reply: Json) -> Usage | None:
    if get_count(reply, "usage", "input_tokens") is None:
        return None
    counts = _read_pass(reply["usage"])
    return _build_usage(reply, counts.input, counts.output, counts.cache_read, counts.cache_write)


def read_responses_usage(reply: Json) -> Usage | None:
    usage = reply.get("usage")
    input_tokens, details = get_count(usage, "input_tokens"), get_value(usage, "input_tokens_details")
    if input_tokens is None:
        return None
    cache_read, cache_write = get_count(details, "cached_tokens"), get_count(details, "cache_write_tokens")
    return _build_usage(reply, input_tokens, get_count(usage, "output_tokens") or 0, cache_read, cache_write)


def read_chat_stream_usage(stream: bytes) -> Usage | None:
    events = (
        event for name in (b'"prompt_tokens"', b'"prompt_n"') for event in sse.iter_payloads_reversed(stream, name)
    )
    usage = next(filter(None, map(read_chat_usage, events)), None)
    if usage and not usage.service_tier:
        tier_event = next(sse.iter_payloads_reversed(stream, b'"service_tier"'), {})
        return replace(usage, service_tier=get_text(tier_event, "service_tier"))
    return usage


def read_messages_stream_usage(stream: bytes) -> Usage | None:
    """The result is flagged as estimated if `stream` ended before its output token count."""
    message = get_value(next(_iter_events_reversed(stream, "message_start"), {}), "message")
    delta_event = next(_iter_events_reversed(stream, "message_delta"), {})
    parts = [part for part in (get_value(message, "usage"), delta_event.get("usage")) if isinstance(part, dict)]
    fields = {key: value for part in parts for key, value in part.items() if value is not None}
    usage = read_messages_usage({"model": get_value(message, "model"), "usage": fields})
    return replace(usage, estimated=True) if usage and not delta_event else usage


def read_responses_stream_usage(stream: bytes) -> Usage | None:
    for event in sse.iter_payloads_reversed(stream, b'"input_tokens"'):
        if get_count(event, "response", "usage", "input_tokens") is not None:
            # ChatGPT's backend omits the output items from the final event.
            items = get_list(event, "response", "output") or [
                item_event.get("item") for item_event in _iter_events_reversed(stream, "response.output_item.done")
            ]
            return read_responses_usage(event["response"] | {"output": items})
    return None


def apply_usage_headers(usage: Usage, headers: Mapping[str, str]) -> Usage:
    """Return `usage` with the values that a provider or gateway reports only in the response `headers`."""
    if (long_write := parse_number(headers.get(_LONG_WRITE_HEADER))) and not usage.cache_write_1h:
        usage = replace(usage, cache_write_1h=int(long_write))
    # The cost header is zero if the cost is unknown, as at the start of a stream.
    if (cost := parse_number(headers.get(_COST_HEADER))) and usage.reported_usd is None:
        usage = replace(usage, reported_usd=cost)
    return usage


def parse_number(text: str | None) -> float | None:
    """Return the header value `text` as a number, or None unless it is in the range [0, 2**53)."""
    try:
        return number if text and 0 <= (number := float(text)) < 1 << 53 else None
    except ValueError:
        return None


def _build_usage(
    reply: Json, input_tokens: int, output_tokens: int, cache_read: int | None, cache_write: int | None
) -> Usage:
    """Return the given top-level counts with the other billed details of `reply`."""
    fields, items = reply["usage"], get_list(reply, "output")
    tool_counts = fields.get("server_tool_use")
    tool_uses = _count_tool_uses(reply, items)
    speed, service_tier = get_text(fields, "speed"), get_text(reply, "service_tier") or get_text(fields, "service_tier")
    usage = Usage(
        input_tokens,
        output_tokens,
        cache_read,
        cache_write,
        cache_write_1h=_find_count(fields, _LONG_WRITE_PATHS) or 0,
        reported_usd=_read_reported_cost(fields),
        has_server_passes=bool(tool_uses)
        or (isinstance(tool_counts, dict) and any(get_count(tool_counts, name) for name in tool_counts))
        or any(get_text(item, "type") in _SERVER_ITEM_TYPES for item in items),
        model=get_text(reply, "model"),
        service_tier=speed if speed == "fast" else service_tier or speed,
        region=get_text(fields, "inference_geo"),
        tool_uses=tool_uses,
    )
    rows = content.list_parts(fields.get("iterations"))
    return _apply_iterations(usage, rows) if rows else usage


def _apply_iterations(usage: Usage, rows: list[Json]) -> Usage:
    """Replace the counts of `usage` with those of `rows`. The top-level counts omit compaction and advisor passes."""
    types, passes = [get_text(row, "type") for row in rows], list(map(_read_pass, rows))
    prompt_indexes = [index for index, kind in enumerate(types) if kind in _PROMPT_PASS_TYPES]
    # A gateway may report the TTLs only at the top level.
    long_write = usage.cache_write_1h if not any(one_pass.cache_write_1h for one_pass in passes) else 0
    for index in prompt_indexes:
        share = min(long_write, passes[index].cache_write or 0)
        if share:
            passes[index], long_write = replace(passes[index], cache_write_1h=share), long_write - share
    # The call's speed does not apply to an advisor.
    passes = [
        replace(one_pass, service_tier="standard") if kind == "advisor_message" else one_pass
        for one_pass, kind in zip(passes, types, strict=True)
    ]
    first_pass = passes.pop(prompt_indexes[0] if prompt_indexes else 0)
    return replace(
        usage,
        input=first_pass.input,
        output=first_pass.output,
        cache_read=first_pass.cache_read,
        cache_write=first_pass.cache_write,
        cache_write_1h=first_pass.cache_write_1h,
        # After a fallback, the top-level model is that of the last pass.
        model=first_pass.model or ("" if "fallback_message" in types else usage.model),
        has_server_passes=usage.has_server_passes or not prompt_indexes or "compaction" in types,
    ).add_passes(tuple(passes))


def _read_pass(row: Json) -> Usage:
    """Read counts in the Messages format, in which `input_tokens` excludes cached tokens."""
    cache_read, cache_write = get_count(row, "cache_read_input_tokens"), get_count(row, "cache_creation_input_tokens")
    return Usage(
        input=(get_count(row, "input_tokens") or 0) + (cache_read or 0) + (cache_write or 0),
        output=get_count(row, "output_tokens") or 0,
        cache_read=cache_read,
        cache_write=cache_write,
        cache_write_1h=get_count(row, "cache_creation", "ephemeral_1h_input_tokens") or 0,
        model=get_text(row, "model"),
    )


def _count_tool_uses(reply: Json, items: list[Any]) -> tuple[tuple[str, int], ...]:
    """Return the non-zero counts of the server tools that have a fee. Opening a page is not a search."""
    searches = [
        get_text(item, "type")
        for item in items
        if get_text(item, "action", "type") in ("", "search") and get_text(item, "status") != "failed"
    ]
    counts = {
        "web_search": _find_count(reply["usage"], _WEB_SEARCH_PATHS)
        or get_count(reply, "tool_usage", "web_search", "num_requests")
        or searches.count("web_search_call"),
        "file_search": searches.count("file_search_call"),
    }
    return tuple((tool, count) for tool, count in counts.items() if count)


def _read_reported_cost(usage: Json) -> float | None:
    """Return the cost in USD that OpenRouter, Perplexity or xAI adds to `usage`, or None if it is absent."""
    ticks = get_count(usage, "cost_in_usd_ticks")
    costs: list[Any] = [usage.get("cost"), get_value(usage, "cost", "total_cost")]
    if usage.get("is_byok"):
        costs.append(get_value(usage, "cost_details", "upstream_inference_cost"))
    valid_costs = [cost for cost in costs if type(cost) in (int, float) and 0 <= cost < 1e9]
    return sum(valid_costs) if valid_costs else ticks * _USD_PER_TICK if ticks else None


def _find_count(value: Json, paths: Iterable[tuple[str, ...]]) -> int | None:
    """Return the count at the first of `paths` that has one."""
    for path in paths:
        if path[0] in value and (count := get_count(value, *path)) is not None:
            return count
    return None


def _iter_events_reversed(stream: bytes, event_type: str) -> Iterator[Json]:
    events = sse.iter_payloads_reversed(stream, b'"%b"' % event_type.encode())
    return (event for event in events if event.get("type") == event_type)
