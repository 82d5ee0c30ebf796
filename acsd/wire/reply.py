"""A provider's reply, parsed on demand."""

from dataclasses import dataclass

from acsd.spending.prices import Usage
from acsd.wire import codec, sse
from acsd.wire.codec import Json, get_list, get_text
from acsd.wire.dialect import Dialect, Ending

CLIENT_CLOSED_REQUEST = 499


@dataclass(frozen=True)
class InputTransformation:
    """A provider's report that one piece of reasoning in the prompt did not match its binding."""

    is_dropped: bool  # False if the model saw the reasoning despite the mismatch
    reason: str  # as the provider words it

    @property
    def is_caused_by_prefix(self) -> bool:
        """Whether the cause is a changed prompt, as opposed to another model, account or turn."""
        return self.reason.startswith("prefix_")


@dataclass(frozen=True)
class Reply:
    """A provider's response. `body` has the bytes that were received, and may be truncated."""

    dialect: Dialect
    status: int
    body: bytes = b""
    is_stream: bool = False
    is_abandoned: bool = False  # acsd stopped waiting, but the provider may have continued to generate

    @property
    def is_billed(self) -> bool:
        return self.status < 300 or self.status == CLIENT_CLOSED_REQUEST or self.is_abandoned

    @property
    def is_finished(self) -> bool:
        """Whether the usage in `body`, if any, is final."""
        return not self.is_stream or self.dialect.is_finished(self.body)

    def read_usage(self) -> Usage | None:
        """Return the reported usage, or None. Zero counts are ignored: some gateways send them for unknown values."""
        dialect = self.dialect
        if self.is_stream:
            usage = dialect.read_stream_usage(self.body)
        else:
            usage = next(filter(None, map(dialect.read_usage, reversed(self.parse_payloads()))), None)
        return usage if usage and (usage.input or usage.reported_usd is not None) else None

    def read_error(self) -> bytes:
        """Return the error body, or empty bytes. Providers also report errors in replies with status 200."""
        if self.status >= 400:
            return self.body
        payloads = (
            sse.iter_payloads_reversed(self.body, b'"error"') if self.is_stream else codec.parse_objects(self.body)
        )
        return next((codec.dumps(payload) for payload in payloads if self.dialect.read_error(payload)), b"")

    def read_input_transformations(self) -> list[InputTransformation]:
        """Return the last `input_transformations` array of the reply, or an empty list."""
        key = "input_transformations"
        if (quoted_key := codec.dumps(key)) not in self.body:
            return []
        payloads = sse.iter_payloads_reversed(self.body, quoted_key) if self.is_stream else self.parse_payloads()
        arrays = (get_list(payload, *path, key) for payload in payloads for path in ((), ("message",), ("response",)))
        return [
            InputTransformation(not get_text(item, "type").endswith("_allowed"), get_text(item, "reason"))
            for item in next(filter(None, arrays), [])
        ]

    def parse_payloads(self) -> list[Json]:
        """Return the JSON of each stream event or array element, or else a list of the one object in `body`."""
        return (
            list(map(sse.parse_payload, sse.split_events(self.body)))
            if self.is_stream
            else codec.parse_objects(self.body)
        )

    def classify_ending(self) -> Ending:
        """Return how the reply ended: INCOMPLETE unless the model stopped normally, with text or tool calls."""
        payloads = self.parse_payloads()
        endings = {ending for payload in payloads for ending in self.dialect.iter_endings(payload)}
        has_error = any(payload.get("error") for payload in payloads)
        if has_error or Ending.INCOMPLETE in endings or Ending.TEXT not in endings:
            return Ending.INCOMPLETE
        if Ending.TOOL_CALLS in endings:
            return Ending.TOOL_CALLS
        has_text = any(self.dialect.read_text(payload)[0].strip() for payload in payloads)
        return Ending.TEXT if has_text else Ending.INCOMPLETE

    def read_text(self) -> tuple[str, str]:
        """Return the visible text and the other billed output, such as reasoning and tool arguments."""
        pairs = list(map(self.dialect.read_text, self.parse_payloads()))
        return "".join(text for text, _ in pairs), "".join(other_output for _, other_output in pairs)
