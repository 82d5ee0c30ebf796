"""Reads a request's body, with a size limit that applies after decompression."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from acsd.errors import ProxyError, make_bad_request_error

MAX_BODY_BYTES = 128 << 20
# Reading or copying more in one step would block the event loop and delay other sessions' streams.
MAX_INLINE_BYTES = 2 << 20


async def read_body(request: web.Request) -> bytes:
    """Return the decompressed body of `request`. Raise ProxyError if it is invalid or exceeds MAX_BODY_BYTES.

    aiohttp's `read` is not used, because it decompresses in chunks as large as the limit and buffers several at once.
    """
    if "content-encoding" not in request.headers:
        request.content.set_read_chunk_size(MAX_INLINE_BYTES // 2)  # aiohttp pauses reading at twice this size
    chunks: list[bytes] = []
    byte_count = 0
    try:
        while max(byte_count, request.content_length or 0) <= MAX_BODY_BYTES:
            if not (chunk := await request.content.readany()):
                is_small = byte_count <= MAX_INLINE_BYTES
                return b"".join(chunks) if is_small else await asyncio.to_thread(b"".join, chunks)
            chunks.append(chunk)
            byte_count += len(chunk)
    except (web.RequestPayloadError, HttpProcessingError):
        raise make_bad_request_error("The request body contradicts its Content-Encoding or Content-Length.") from None
    raise ProxyError(413, "request_too_large", f"The request body exceeds the limit of {MAX_BODY_BYTES >> 20} MiB.")
