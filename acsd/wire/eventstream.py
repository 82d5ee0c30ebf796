"""Amazon's binary event stream, in which Bedrock wraps the events of the Messages API. Decoded only for metering."""

import base64
import struct
from contextlib import suppress

from acsd.wire import codec

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct(">III")  # the length of the frame, the length of its headers, and a checksum
_CHECKSUM_BYTES = 4


def convert_to_sse(stream: bytes) -> bytes:
    """Return the events of the complete frames in `stream` as server-sent events. An exception becomes an error."""
    events, offset = [], 0
    while offset + _PRELUDE.size <= len(stream):
        frame_length, headers_length, _ = _PRELUDE.unpack_from(stream, offset)
        if not _PRELUDE.size < frame_length <= len(stream) - offset:
            break
        payload_start, offset = offset + _PRELUDE.size + headers_length, offset + frame_length
        payload = codec.parse_object(stream[payload_start : offset - _CHECKSUM_BYTES])
        if "bytes" not in payload:
            events.append(b"event: error\ndata: %b\n\n" % codec.dumps({"error": payload}))
            continue
        with suppress(ValueError):
            events.append(b"data: %b\n\n" % base64.b64decode(codec.get_text(payload, "bytes")))
    return b"".join(events)
