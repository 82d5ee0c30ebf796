"""An API-independent client message, and the interface through which shaping edits one."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

# functools.cached_property takes a lock in Python 3.11, with which a trim thread could block the event loop.
from propcache.api import cached_property

from acsd import tokens
from acsd.shaping import clients

ATTACHMENT_TOKENS = 1_200
MESSAGE_OVERHEAD_TOKENS = 4
ENTRY_OVERHEAD_BYTES = 1_200  # memory per entry, excluding its text
# A result that the client truncates again counts as the same message if its length changes by a factor in this range.
RETRUNCATION_LENGTH_RATIOS = 0.5, 1.05
# Starts the id that a dialect derives from the content of a call that has none.
DERIVED_ID_PREFIX = "acsd0"

# A random id is long or mixes letters and digits, unlike a numbered one such as "functions.bash:12".
_RANDOM_ID = re.compile(r"[A-Za-z0-9]{22}|(?=[A-Za-z0-9]{9})[A-Za-z0-9]*?\d[A-Za-z]++\d++[A-Za-z]")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]")
# `int` rejects NaN and Infinity, which Python accepts but JSON does not.
_JSON_DECODER = json.JSONDecoder(parse_constant=int)


class Role(StrEnum):
    """The kind of an entry. The values are stored and hashed."""

    SYSTEM = "system"
    USER = "user"
    MODEL = "model"
    RESULT = "result"
    TOOL = "tool"  # the definition of a tool
    OTHER = "other"


@dataclass(frozen=True)
class ToolCall:
    """One tool call in a model turn."""

    id: str
    name: str
    arguments: str
    freeform: bool = False  # the arguments are plain text rather than JSON
    is_async: bool = False  # its result may come later or never: an asynchronous call, or one of an unknown type

    @property
    def has_random_id(self) -> bool:
        """Whether `id` looks random, so that no other conversation has a call with it."""
        return not self.id.startswith(DERIVED_ID_PREFIX) and _RANDOM_ID.search(self.id[-64:]) is not None

    @cached_property
    def parsed(self) -> Any:
        """The parsed arguments, or `INVALID_JSON`. Freeform arguments are returned as text."""
        try:
            return self.arguments if self.freeform else _JSON_DECODER.decode(self.arguments)
        except (ValueError, RecursionError):
            return INVALID_JSON


INVALID_JSON = object()


class _HasInstanceDict:
    """Gives a class with slots a `__dict__` for its cached properties, and weak references."""


@dataclass(frozen=True, eq=False, slots=True)
class Entry(_HasInstanceDict):
    """One message or tool definition: its JSON, and the fields that shaping reads. Compared by identity."""

    role: Role
    raw: bytes  # the JSON in the API's format, without cache markers
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # id of the call that a result answers
    name: str = ""
    freeform: bool = False  # the result answers a call with plain-text arguments
    attachments: int = 0
    opaque_tokens: int = 0  # estimated tokens of the parts that are neither text nor attachments
    rest: bytes = b""  # other content that distinguishes the message: images, unknown fields
    reasoning: str = ""
    reasoning_field: str = ""  # name of the field that contained the reasoning, if any
    signed: bool = False  # its reasoning is signed or encrypted
    signature: bytes = b""  # hash of the reasoning that `reasoning` omits, such as signatures and encrypted content
    is_interim: bool = False  # further results for the same call may follow this one
    has_unknown_type: bool = False  # a result that no call from `MessageEditor.make_turn` could pair with
    raw_with_markers: bytes | None = None  # the client's JSON, if it has cache markers
    precomputed_tokens: int | None = None

    @cached_property
    def id(self) -> bytes:
        """A hash of `role` and `raw`, which identifies the entry in the store and in stubs."""
        return hashlib.sha256(self.role.encode() + self.raw).digest()[:16]

    @cached_property
    def digest(self) -> bytes:
        """A content hash that is equal for different serializations of the same message."""
        if self.role is Role.SYSTEM:
            return self._compute_digest(clients.strip_attribution(self.text))
        return self._compute_digest(
            None if self.role is Role.RESULT and clients.is_cleared_result(self.text) else self.text
        )

    @cached_property
    def variant_digests(self) -> tuple[bytes, ...]:
        """The digests of this message after a client strips its decorations or clears it, most reduced last."""
        texts: list[str | None] = []
        if self.role in (Role.USER, Role.RESULT) and (stripped := clients.strip_decorations(self.text)) != self.text:
            texts += [stripped, stripped.rstrip(), stripped.lstrip(), stripped.strip()]
        if self.role is Role.RESULT:
            texts.append(None)
        return tuple(digest for digest in map(self._compute_digest, texts) if digest != self.digest)

    @cached_property
    def match_key(self) -> bytes:
        """Like `digest`, but it also covers the speaker's name and the reasoning."""
        return _extend_digest(self.digest, self._speaker, self.signature or self._reasoning_bytes)

    @property
    def variant_keys(self) -> set[bytes]:
        """The match keys of this message after a client removes its decorations, result, name or reasoning."""
        if not (self.name or self.reasoning or self.signature):
            return set(self.variant_digests)
        return {
            _extend_digest(digest, speaker, reasoning)
            for digest in (self.digest, *self.variant_digests)
            for speaker in {self._speaker, b""}
            for reasoning in {self.signature, self._reasoning_bytes, b""}
        } - {self.match_key}

    @cached_property
    def normalized_digest(self) -> bytes:
        """A digest that is equal for a message and all of its variants."""
        if self.role is Role.USER:
            return self._compute_digest(clients.strip_decorations(self.text).strip())
        return self.variant_digests[-1] if self.variant_digests else self.digest

    @cached_property
    def working_directory(self) -> str:
        """The working directory that a system or user message reports, or an empty string."""
        return clients.find_working_directory(self.text) if self.role in (Role.SYSTEM, Role.USER) else ""

    @cached_property
    def tokens(self) -> int:
        if self.precomputed_tokens is not None:
            return self.precomputed_tokens
        return self._sum_tokens(tokens.count_tokens)

    @property
    def has_token_count(self) -> bool:
        return self.precomputed_tokens is not None or "tokens" in self.__dict__

    def estimate_token_count(self) -> None:
        """Set `tokens` from samples of the text, which is several times faster than counting all of it."""
        self.__dict__["tokens"] = self._sum_tokens(tokens.estimate_tokens)

    def _sum_tokens(self, count_tokens: Callable[[str], int]) -> int:
        texts = [self.text, self.reasoning, *(f"{call.id} {call.name} {call.arguments}" for call in self.calls)]
        return (
            MESSAGE_OVERHEAD_TOKENS
            + ATTACHMENT_TOKENS * self.attachments
            + self.opaque_tokens
            + sum(map(count_tokens, texts))
        )

    @property
    def max_tokens(self) -> int:
        """An upper bound on `tokens` that needs no tokenization, since a token is at least one byte."""
        return MESSAGE_OVERHEAD_TOKENS + ATTACHMENT_TOKENS * self.attachments + len(self.raw)

    def is_variant_of(self, original: "Entry") -> bool:
        """Return whether this entry is `original`, either unchanged or with parts that a client may remove."""
        return (
            self.match_key == original.match_key
            or self.match_key in original.variant_keys
            or self.is_retruncation_of(original)
        )

    def is_retruncation_of(self, original: "Entry") -> bool:
        """Return whether both entries are one tool result, which the client truncated at nearby offsets."""
        min_ratio, max_ratio = RETRUNCATION_LENGTH_RATIOS
        if (
            self.role is not Role.RESULT
            or (self.normalized_digest, self.rest) != (original.normalized_digest, original.rest)
            or not min_ratio * len(original.text) <= len(self.text) <= max_ratio * len(original.text)
        ):
            return False
        parts, original_parts = map(clients.split_truncated_text, (self.text, original.text))
        if parts is None or original_parts is None:
            return False
        (head, tail), (original_head, original_tail) = parts, original_parts
        return (
            bool(head or tail)
            and (head.startswith(original_head) or original_head.startswith(head))
            and (tail.endswith(original_tail) or original_tail.endswith(tail))
        )

    @property
    def _speaker(self) -> bytes:
        return b"" if self.role is Role.RESULT else self.name.encode(errors="surrogatepass")

    @property
    def _reasoning_bytes(self) -> bytes:
        return self.reasoning.strip().encode(errors="surrogatepass")

    def _compute_digest(self, text: str | None) -> bytes:
        """Hash this entry with `text` as its text. If `text` is None, return the digest of a cleared result."""
        parts = [self.role, normalize_call_id(self.call_id)]
        for call in self.calls:
            parts += normalize_call_id(call.id), call.name, call.arguments
        digest = hashlib.sha256(b"" if text is None else b"%d:%b" % (len(self.rest), self.rest))
        for part in parts if text is None else [*parts, text]:
            digest.update(b"%d:%b" % (len(part), part.encode(errors="surrogatepass")))
        return digest.digest()[:16]


def _extend_digest(digest: bytes, speaker: bytes, reasoning: bytes) -> bytes:
    if not (speaker or reasoning):
        return digest
    return hashlib.sha256(b"%b%d:%b%b" % (digest, len(speaker), speaker, reasoning)).digest()[:16]


def normalize_call_id(call_id: str) -> str:
    """Return `call_id` without punctuation, which some clients strip when they resume a session."""
    return _NOT_ALPHANUMERIC.sub("", call_id)


class MessageEditor(Protocol):
    """Edits and creates entries in one API's format. Each edit preserves all unrelated fields."""

    pairs_by_id: bool = False  # the API accepts several results for a call, and items between a call and its result

    def replace_text(self, entry: Entry, text: str) -> Entry:
        """Replace the entire content of `entry`, including attachments, with `text`."""

    def append_note(self, entry: Entry, note: str) -> Entry:
        """Append `note` to the content of `entry`."""

    def replace_calls(self, entry: Entry, calls: Sequence[ToolCall]) -> Entry:
        """Replace the ids and arguments of the tool calls in `entry` with those of `calls`."""

    def replace_call_id(self, entry: Entry, call_id: str) -> Entry: ...

    def strip_signed_reasoning(self, entry: Entry) -> Entry: ...

    def make_turn(self, text: str, calls: Sequence[ToolCall], reasoning_field: str) -> Entry: ...

    def make_user_message(self, text: str) -> Entry:
        """Create a user message that contains `text`."""

    def make_result(self, call: ToolCall, text: str) -> Entry: ...
