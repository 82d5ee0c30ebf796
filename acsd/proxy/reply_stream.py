"""Reads a provider's reply as it arrives. A truncated reply never looks complete to the client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from acsd.errors import ProxyError
from acsd.upstream import forwarding, headers
from acsd.upstream.errors import is_outage, parse_overflow
from acsd.upstream.forwarding import CONNECTION_ERRORS, UpstreamResponse
from acsd.wire import codec, eventstream, sse
from acsd.wire.dialect import Dialect
from acsd.wire.reply import Reply

# The limits on reading ahead: the wait for the first byte of a successful reply, and the time that it is buffered.
FIRST_BYTE_WAIT_SECONDS = 2.0
READ_AHEAD_SECONDS = 0.3

Settle = Callable[[], Awaitable[None]]


class TruncatedReplyError(Exception):
    """The provider's connection failed after the reply's headers were relayed."""


@dataclass(frozen=True)
class ClientReply:
    """The reply for the client. A `body` that is an iterator may raise TruncatedReplyError."""

    status: int
    headers: Mapping[str, str]
    body: bytes | AsyncIterator[bytes]


class ReplyStream:
    """A provider's response, and the bytes of it that have been read."""

    def __init__(self, response: UpstreamResponse, dialect: Dialect, is_stream_requested: bool) -> None:
        self._response, self._dialect = response, dialect
        self._chunks: list[bytes] = []
        self.status, self.is_complete = response.status, False
        self.rejection = b""  # the provider's error, if it was detected before any byte was relayed
        self.is_outage = False
        content_type = response.content_type
        self._is_binary_stream = content_type == eventstream.CONTENT_TYPE
        self._is_event_stream = response.status == 200 and (
            content_type == "text/event-stream"
            or (is_stream_requested and content_type not in ("application/json", "text/html", eventstream.CONTENT_TYPE))
        )

    @property
    def reply(self) -> Reply:
        body = b"".join(self._chunks)
        if self._is_binary_stream:
            return Reply(self._dialect, self.status, eventstream.convert_to_sse(body), is_stream=True)
        return Reply(self._dialect, self.status, body, self._is_event_stream)

    @property
    def retry_after_seconds(self) -> float:
        value = self._response.headers.get("retry-after", "")
        return float(value) if value.isdecimal() else 0

    @property
    def has_late_outage(self) -> bool:
        """Whether the bytes read so far report an outage. Unlike `is_outage`, this covers bytes already relayed."""
        return self._is_outage_error(self.reply.read_error())

    async def read_head(self, read_ahead: bool) -> None:
        """Read enough to set `rejection` and `is_outage`. Raise ProxyError if the connection fails.

        With `read_ahead`, also detect an error that precedes all content of a successful reply. Reading ahead ends at
        the first content, at the first keep-alive, or READ_AHEAD_SECONDS after the first byte.
        """
        if self.status >= 400:
            self.rejection = await self._read_body() or b"HTTP %d" % self.status
        elif read_ahead and self.status < 300 and not self._is_binary_stream:
            find_error = self._find_error_event if self._is_event_stream else self._find_error_body
            if self._response.content.is_eof():
                self.rejection = await find_error(await self._read_chunk_or_raise())
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(FIRST_BYTE_WAIT_SECONDS):
                        chunk = await self._read_chunk_or_raise()
                    async with asyncio.timeout(READ_AHEAD_SECONDS):
                        self.rejection = await find_error(chunk)
        self.is_outage = self._is_outage_error(self.rejection)

    async def open_reply(self, settle: Settle, hides_usage: bool, added_headers: Mapping[str, str]) -> ClientReply:
        """Return the reply for the client.

        `settle` is awaited before the last bytes are released, so an answered call is always in the ledger. With
        `hides_usage`, the usage event that acsd requested is removed.
        """
        client_headers = headers.build_client_headers(self._response.headers)
        client_headers.update(added_headers)
        if self._is_event_stream:
            return ClientReply(self.status, client_headers, self._iter_events(settle, hides_usage))
        if not self._response.content.is_eof():
            return ClientReply(self.status, client_headers, self._iter_chunks(settle))
        body = await self._read_body()
        await settle()
        return ClientReply(self.status, client_headers, body)

    def release_connection(self) -> None:
        self._response.release()

    def _make_connection_error(self, cause: BaseException | None) -> ProxyError:
        return forwarding.make_connection_error(self._response.url.host or "", cause, self._response.timeout_ms)

    def _is_outage_error(self, error_body: bytes) -> bool:
        return is_outage(self.status, error_body) and not parse_overflow(error_body)

    async def _find_error_body(self, chunk: bytes) -> bytes:
        """Return the error in the body that starts with `chunk`, or empty bytes. Leading whitespace is a keep-alive."""
        is_error_possible = not chunk.isspace() and not chunk.startswith(b"[")  # an array is an incremental reply
        if is_error_possible or self._response.content.is_eof():
            await self._read_body()
        return self.reply.read_error() if b'"error"' in b"".join(self._chunks) else b""

    async def _find_error_event(self, chunk: bytes) -> bytes:
        """Return the payload of an error event that follows only preamble events from `chunk` on, or empty bytes."""
        dialect, buffer, has_keep_alive = self._dialect, bytearray(), False
        while True:
            for event in sse.iter_events(_extract_complete_events(buffer, chunk) if chunk else bytes(buffer)):
                payload = sse.parse_payload(event)
                if dialect.read_error(payload):
                    return codec.dumps(payload)
                if sse.is_keep_alive(event, payload):
                    has_keep_alive = True
                elif not dialect.is_preamble(payload):
                    return b""
            if has_keep_alive:
                return b""
            if not chunk:
                raise self._make_connection_error(None)
            chunk = await self._read_chunk_or_raise()

    async def _read_body(self) -> bytes:
        while not self.is_complete:
            self.is_complete = not await self._read_chunk_or_raise()
        return b"".join(self._chunks)

    async def _iter_chunks(self, settle: Settle) -> AsyncIterator[bytes]:
        yield b"".join(self._chunks)
        while isinstance(chunk := await self._read_chunk(), bytes):
            yield chunk
        self.is_complete = chunk is None
        await settle()
        if not self.is_complete:
            raise TruncatedReplyError

    async def _iter_events(self, settle: Settle, hides_usage: bool) -> AsyncIterator[bytes]:
        """Yield only complete events: a partial one would corrupt the error event that may follow it."""
        dialect, buffer = self._dialect, bytearray()
        chunk = b"".join(self._chunks) or await self._read_chunk()
        while isinstance(chunk, bytes):
            if buffer or not chunk.endswith(b"\n\n"):
                chunk = _extract_complete_events(buffer, chunk)
            if dialect.has_final_event(chunk):
                self.is_complete = True
                await settle()
            yield self._hide_usage(chunk) if hides_usage else chunk
            chunk = await self._read_chunk()
        remainder = bytes(buffer)
        # Some servers close after a complete reply with no final event, or with no blank line after it.
        self.is_complete = (
            self.is_complete
            or dialect.has_final_event(remainder)
            or (chunk is None and (self.reply.is_finished or bool(self.reply.read_error())))
        )
        await settle()
        if not self.is_complete:
            yield dialect.format_error_event(self._make_connection_error(chunk))
            raise TruncatedReplyError
        yield self._hide_usage(remainder) if hides_usage else remainder

    def _hide_usage(self, events: bytes) -> bytes:
        dialect = self._dialect
        if not dialect.is_usage_event(events):
            return events
        stream = b"".join(self._chunks)
        return b"".join(
            dialect.hide_usage(event, stream) if dialect.is_usage_event(event) else event
            for event in sse.iter_events(events)
        )

    async def _read_chunk_or_raise(self) -> bytes:
        """Return the next chunk, or empty bytes at the end of the body. Raise ProxyError if the connection fails."""
        if isinstance(chunk := await self._read_chunk(), BaseException):
            raise self._make_connection_error(chunk)
        return chunk or b""

    async def _read_chunk(self) -> bytes | BaseException | None:
        """Return the next chunk, None at the end of the body, or the error that closed the connection."""
        try:
            chunk = await self._response.content.readany()
        except CONNECTION_ERRORS as error:
            return error
        if chunk:
            self._chunks.append(chunk)
        return chunk or None


def _extract_complete_events(buffer: bytearray, chunk: bytes) -> bytes:
    """Append `chunk` to `buffer`, then remove and return the complete events. Only new bytes are searched."""
    search_start = max(0, len(buffer) - len(b"\n\r"))
    buffer += chunk
    is_comment = not search_start and buffer.endswith(b"\n") and all(line[:1] in b":" for line in buffer.splitlines())
    boundary = len(buffer) if is_comment else sse.find_last_event_boundary(bytes(buffer[search_start:]))
    events = bytes(buffer[: search_start + boundary]) if boundary else b""
    del buffer[: len(events)]
    return events
