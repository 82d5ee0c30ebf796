"""API-independent representations of a client request and of the prompt sent upstream for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from propcache.api import cached_property

from acsd.shaping.entry import Entry, Role

T = TypeVar("T")

# Conversations that start alike can share a greeting or a first tool call, but rarely this much output.
MIN_IDENTIFYING_CHARS = 200
# Above this size, the errors of estimated token counts average out to about 2%, and to less as it grows.
MAX_COUNTED_BYTES = 64 << 10


@dataclass(frozen=True)
class Preamble:
    """The system messages and tool definitions that precede the history."""

    system: tuple[Entry, ...] = ()
    tools: tuple[Entry, ...] = ()

    @cached_property
    def tokens(self) -> int:
        return sum(entry.tokens for entry in (*self.tools, *self.system))

    @cached_property
    def raw_entries(self) -> list[bytes]:
        return [entry.raw for entry in (*self.tools, *self.system)]


@dataclass(frozen=True, eq=False)
class Conversation:
    """The preamble and history of one client request."""

    preamble: Preamble
    entries: list[Entry]
    transient_entries: tuple[Entry, ...] = ()  # sent last and never stored

    @cached_property
    def first_turn_index(self) -> int | None:
        return next((index for index, entry in enumerate(self.entries) if entry.role is Role.MODEL), None)

    @cached_property
    def last_turn_index(self) -> int | None:
        indexes = reversed(range(len(self.entries)))
        return next((index for index in indexes if self.entries[index].role is Role.MODEL), None)

    @property
    def answered_count(self) -> int:
        """The number of entries up to and including the last model turn."""
        return 0 if self.last_turn_index is None else self.last_turn_index + 1

    @cached_property
    def final_user_entry(self) -> Entry | None:
        """The last non-system entry if it is a user message, else None. Some clients append system messages."""
        last = next((entry for entry in reversed(self.entries) if entry.role is not Role.SYSTEM), None)
        return last if last and last.role is Role.USER else None

    def to_prompt(self) -> "Prompt":
        return Prompt(self.preamble, wrap_entries(self.entries))

    def has_same_bytes(self, prompt: "Prompt") -> bool:
        """Return whether the preamble and messages of `prompt` are byte-identical to this conversation's."""
        sent_entries = [message.entry for message in prompt.sent_messages]
        return prompt.preamble.raw_entries == self.preamble.raw_entries and (
            sent_entries == self.entries
            or [entry.raw for entry in sent_entries] == [entry.raw for entry in self.entries]
        )

    def precompute_properties(self) -> None:
        """Compute the cached digests and token counts of all entries now, instead of on first use."""
        estimate_bulk_tokens(self.entries)
        for entry in (*self.preamble.tools, *self.preamble.system, *self.entries):
            _ = entry.id, entry.match_key, entry.variant_digests, entry.tokens


class MessageState(StrEnum):
    """How a sent message relates to the client's entry. The values are stored in the database."""

    FULL = "whole"
    ARCHIVED = "archived"  # partly or fully replaced by a stub
    CONDENSED = "ledger"  # replaces dropped turns
    SYNTHETIC = "made"  # generated for call pairing, usually the call for an orphan result or a condensed message
    PLACEHOLDER = "filler"  # substitutes for a result that is missing from the request


@dataclass(frozen=True, slots=True)
class SentMessage:
    """One message of a prompt as sent upstream."""

    entry: Entry
    position: int  # index of the corresponding client entry
    source: Entry | None = None  # the original entry, which a recall returns
    state: MessageState = MessageState.FULL
    has_external_text: bool = False  # contains text that is not in the request
    is_reasoning_stripped: bool = False  # its signed reasoning became invalid and must not be restored
    note: str = ""  # appended text with the current volatile values

    @property
    def is_original(self) -> bool:
        """Whether this is the client's entry with no edit of any kind."""
        is_edited = self.has_external_text or self.is_reasoning_stripped or self.note
        return self.entry is self.source and self.state is MessageState.FULL and not is_edited

    @property
    def is_turn(self) -> bool:
        """Whether this is a model turn from the client, as opposed to one that acsd generated."""
        return self.entry.role is Role.MODEL and self.source is not None and self.state is not MessageState.CONDENSED


@dataclass(frozen=True, eq=False)
class Prompt:
    """The preamble and messages sent upstream for one request."""

    preamble: Preamble
    sent_messages: list[SentMessage]

    @cached_property
    def tokens(self) -> int:
        return self.preamble.tokens + sum_tokens(self.sent_messages)


def identifies_conversation(entries: Iterable[Entry], min_turn_count: int) -> bool:
    """Return whether no other conversation is likely to contain `entries`.

    That takes a signature, a random call id, or `min_turn_count` model turns with `MIN_IDENTIFYING_CHARS` of output.
    """
    turn_count = char_count = 0
    for entry in entries:
        turn_count += entry.role is Role.MODEL
        char_count += len(entry.text) if entry.role in (Role.MODEL, Role.RESULT) else 0
        if entry.signature or (turn_count >= min_turn_count and char_count >= MIN_IDENTIFYING_CHARS):
            return True
        if any(call.has_random_id for call in entry.calls):
            return True
    return False


def estimate_bulk_tokens(entries: Iterable[Entry]) -> None:
    """Estimate the token counts that `entries` lack, if those entries total more than `MAX_COUNTED_BYTES`."""
    new_entries = [entry for entry in entries if not entry.has_token_count]
    if sum(len(entry.raw) for entry in new_entries) > MAX_COUNTED_BYTES:
        for entry in new_entries:
            entry.estimate_token_count()


def sum_tokens(sent_messages: Sequence[SentMessage]) -> int:
    return sum([message.entry.tokens for message in sent_messages])


def wrap_entries(entries: Sequence[Entry], start: int = 0) -> list[SentMessage]:
    """Return `entries[start:]` as unmodified sent messages."""
    return [SentMessage(entry, position, entry) for position, entry in enumerate(entries[start:], start)]


def count_common_prefix(first: list[T], second: list[T]) -> int:
    """Return the length of the common prefix. Binary search over slices is much faster than a loop over items."""
    low, high = 0, min(len(first), len(second))
    middle = high
    while low < high:
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
