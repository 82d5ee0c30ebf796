"""Server-sent event parsing on raw chunks, because one event may exceed the limit of a line reader."""

import re
from collections.abc import Iterator

from acsd.wire import codec
from acsd.wire.codec import Json

_EVENT = re.compile(rb".*?\r?\n\r?\n|.+", re.DOTALL)
_KEEP_ALIVE_TYPES = ("ping", "keepalive")


def split_events(stream: bytes) -> list[bytes]:
    """Split `stream` into events, keeping the delimiters, so that their concatenation equals `stream`."""
    return _EVENT.findall(stream)


def iter_events(stream: bytes) -> Iterator[bytes]:
    """Yield the elements of `split_events(stream)` lazily."""
    return (match[0] for match in _EVENT.finditer(stream))


def is_keep_alive(event: bytes, payload: Json) -> bool:
    """Return whether `event`, whose parsed data is `payload`, is a comment, a blank line or a ping."""
    return b"data:" not in event or payload.get("type") in _KEEP_ALIVE_TYPES or event.startswith(b"event: ping")


def find_last_event_boundary(stream: bytes) -> int:
    """Return the offset after the last complete event in `stream`, or 0 if there is none."""
    lf_index, crlf_index = stream.rfind(b"\n\n"), stream.rfind(b"\n\r\n")
    return max(lf_index + 2 if lf_index >= 0 else 0, crlf_index + 3 if crlf_index >= 0 else 0)


def parse_payload(event: bytes) -> Json:
    """Return the JSON object in the `data:` lines of `event`, or `{}`."""
    return codec.parse_object(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))


def iter_payloads_reversed(stream: bytes, substring: bytes) -> Iterator[Json]:
    """Yield the payload of each event that contains `substring`, last first. Other events are not parsed."""
    end = len(stream)
    while (match_index := stream.rfind(substring, 0, end)) >= 0:
        window_start = max(0, match_index - 4096)
        end = window_start + find_last_event_boundary(stream[window_start:match_index])
        if end == window_start:
            end = find_last_event_boundary(stream[:match_index])
        event = _EVENT.match(stream, end)
        yield parse_payload(event[0] if event else b"")
