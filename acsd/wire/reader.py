"""Incremental request parsing: only the bytes that the conversation's previous request lacked are parsed.

An agent resends its full history on every call. Comparing bytes is much faster than parsing and tokenizing them, and it
reuses the same `Entry` objects, with their cached digests and token counts.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from acsd.errors import make_bad_request_error
from acsd.lru import Lru, WorkingSetCache
from acsd.shaping import clients
from acsd.shaping.conversation import Conversation, Preamble, count_common_prefix
from acsd.shaping.entry import ENTRY_OVERHEAD_BYTES, Entry, Role
from acsd.wire.codec import Json
from acsd.wire.dialect import Dialect
from acsd.wire.request import Request
from acsd.wire.scanner import Scanner

HISTORY_CACHE_BYTES = 32 << 20
MAX_HISTORY_CACHE_BYTES = 256 << 20
PART_CACHE_BYTES = 4 << 20
KEY_BYTES = 512
MAX_HINTS = 1024


class ParseLimitExceeded(Exception):
    """The request has more than `max_new_bytes` of uncached JSON, and should be parsed off the event loop."""


@dataclass
class _History:
    """The entries of one request, with the byte range of each entry's item in `body`, relative to `origin`."""

    body: bytes
    origin: int = 0
    entries: list[Entry] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def find_match_end(self, first_index: int, body: bytes, offset: int) -> int:
        """Return the exclusive end index of the entries from `first_index` that `body` repeats at `offset`."""
        view, shift = memoryview(self.body)[self.origin :], offset - self.starts[first_index]
        low, high, matched_offset = first_index, len(self.entries), self.starts[first_index]
        middle = high
        while low < high:
            if body.startswith(view[matched_offset : self.ends[middle - 1]], matched_offset + shift):
                low, matched_offset = middle, self.ends[middle - 1]
            else:
                high = middle - 1
            # Binary search. Probe near the end first, because usually only the last few items change.
            middle = high - 4 if high == len(self.entries) - 1 and high - 4 > low else (low + high + 1) // 2
        return low

    def find_entry_index(self, prefix: bytes) -> int | None:
        """Return the index of the first entry at which `body` continues with `prefix`, or None."""
        start = self.body.find(prefix, self.origin) - self.origin
        index = bisect_left(self.starts, start)
        return index if self.starts[index : index + 1] == [start] else None


class Reader:
    """The request parser for one dialect, with LRU caches of previously parsed entries."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.histories: WorkingSetCache[tuple[str, int], _History] = WorkingSetCache(
            HISTORY_CACHE_BYTES, MAX_HISTORY_CACHE_BYTES
        )
        self.latest_keys: Lru[str, tuple[str, int]] = Lru(MAX_HINTS)  # of `histories`, by hint
        # Tool lists and initial messages, which many conversations share, keyed by their first KEY_BYTES bytes.
        self.parts: Lru[tuple[str, bytes], list[tuple[bytes, list[Entry]]]] = Lru(PART_CACHE_BYTES)

    def read_request(self, body: bytes, hint: str = "", max_new_bytes: int | None = None) -> Request:
        """Parse `body`. `hint` distinguishes conversations that have the same prefix.

        Raise ProxyError if `body` is invalid, or ParseLimitExceeded if more than `max_new_bytes` of it is uncached.
        """
        return _RequestParser(self, body, hint, max_new_bytes).parse_request()


class _RequestParser:
    """The state of one `Reader.read_request` call."""

    def __init__(self, reader: Reader, body: bytes, hint: str, max_new_bytes: int | None) -> None:
        self._reader, self._dialect, self._hint = reader, reader.dialect, hint
        self._scanner = Scanner(body)
        self._remaining_bytes = len(body) if max_new_bytes is None else max_new_bytes
        self._system: list[Entry] = []
        self._history = _History(body)
        self._key: tuple[str, int] | None = None
        self._cached: _History | None = None
        self._index_shift = 0  # from an entry's index in this request to its index in `_cached`
        self._replaced_key: tuple[str, int] | None = None  # of `_cached`, if it started with other bytes
        self._reused_count = 0

    def parse_request(self) -> Request:
        scanner, history_field = self._scanner, self._dialect.history_field
        if not scanner.is_at(b"{"):
            raise make_bad_request_error("The request body must be a JSON object.")
        members: dict[str, bytes] = {}
        fields: Json = {}
        tools: list[Entry] = []
        outer_system: list[Entry] = []
        for key in scanner.iter_members():
            if key in members:
                raise make_bad_request_error(f"The request body has the key {key!r} twice.")
            if key == history_field and self._dialect.has_conversation and scanner.is_at(b"["):
                members[key] = b"[]"
                self._read_history()
            elif key == "tools" and scanner.is_at(b"["):
                members[key], tools = self._read_part(self._read_tools)
            elif key in self._dialect.system_fields and not scanner.is_at(b"null"):
                members[key], outer_system = self._read_part(self._read_system)
            else:
                members[key] = self._consume_value()
                fields[key] = scanner.parse_value(members[key])
        scanner.expect_end()
        entries = self._history.entries
        if not (self._system or entries):
            entries = self._dialect.read_input(fields)
        options = self._dialect.read_options(fields, entries)
        if self._key:
            self._cache_history(self._key)
        conversation = _build_conversation(Preamble((*outer_system, *self._system), tuple(tools)), entries)
        return Request(self._dialect, scanner.body, members, fields, options, conversation, len(outer_system))

    def _cache_history(self, key: tuple[str, int]) -> None:
        reader, history = self._reader, self._history
        if self._replaced_key and self._cached and 2 * self._reused_count > len(self._cached.entries):
            reader.histories.discard(self._replaced_key)
        reader.histories.put(key, history, 3 * len(history.body) + ENTRY_OVERHEAD_BYTES * (len(history.entries) + 1))
        reader.latest_keys.put(self._hint, key)

    def _select_cached_history(self, key: tuple[str, int]) -> None:
        """Select the history with `key`, or else the hint's latest if it has the bytes after the first message.

        The latter serves a client that sends a sliding window, or changes its first message on each call.
        """
        reader, scanner = self._reader, self._scanner
        self._cached = reader.histories.get(key)
        if self._cached is None and (latest_key := reader.latest_keys.get(self._hint)):
            latest = reader.histories.get(latest_key)
            following = scanner.body[scanner.offset : scanner.offset + KEY_BYTES].lstrip(b", \t\r\n")
            if latest and (index := latest.find_entry_index(following)) is not None:
                self._cached, self._replaced_key = latest, latest_key
                self._index_shift = index - len(self._history.entries)

    def _read_history(self) -> None:
        scanner, history = self._scanner, self._history
        turn_items: dict[int, list[Entry]] = {}
        for _ in scanner.iter_items():
            start, first_index = scanner.offset, len(history.entries)
            if self._cached and self._reuse_cached_entries(self._cached, first_index + self._index_shift):
                continue
            entries = (
                self._read_message(self._consume_value()) if first_index else self._read_part(self._read_message)[1]
            )
            if not first_index and all(entry.role is Role.SYSTEM for entry in entries):
                self._system += entries
                continue
            if not first_index:
                history.origin = start
            if (
                first_index
                and self._dialect.has_multi_item_turns
                and history.entries[-1].role is Role.MODEL is entries[0].role
            ):
                turn_items.setdefault(first_index - 1, [history.entries[-1]]).append(entries[0])
                history.ends[-1] = scanner.offset - history.origin
                continue
            history.entries += entries
            history.starts += [start - history.origin] * len(entries)
            history.ends += [scanner.offset - history.origin] * len(entries)
            if not first_index:
                self._key = self._hint, hash(scanner.body[start : scanner.offset + KEY_BYTES])
                self._select_cached_history(self._key)
        for index, items in turn_items.items():
            history.entries[index] = self._dialect.merge_turn_items(items)
        if self._dialect.has_implicit_call_ids:
            linked_count = count_common_prefix(self._cached.entries, history.entries) if self._cached else 0
            self._dialect.link_entries(history.entries, linked_count)

    def _reuse_cached_entries(self, cached: _History, first_index: int) -> bool:
        """Copy the matching entries of `cached` from `first_index` and skip their bytes. Return False if none match."""
        scanner, history = self._scanner, self._history
        if first_index >= len(cached.entries) or bisect_left(cached.starts, cached.starts[first_index]) != first_index:
            return False  # `first_index` is past the end, or inside an item that was split into several entries
        if history.entries[-1].role is Role.MODEL is cached.entries[first_index].role:
            return False  # consecutive model items may need merging
        end = cached.find_match_end(first_index, scanner.body, scanner.offset)
        if end == first_index:
            return False
        shift = scanner.offset - history.origin - cached.starts[first_index]
        history.entries += cached.entries[first_index:end]
        self._reused_count += end - first_index
        for offsets, cached_offsets in ((history.starts, cached.starts), (history.ends, cached.ends)):
            offsets.extend(
                [offset + shift for offset in cached_offsets[first_index:end]]
                if shift
                else cached_offsets[first_index:end]
            )
        scanner.offset = history.origin + history.ends[-1]
        return True

    def _read_part(self, read: Callable[[bytes], list[Entry]]) -> tuple[bytes, list[Entry]]:
        """Consume one value and return its bytes and entries, from the part cache or else by calling `read`."""
        scanner = self._scanner
        key = read.__name__, scanner.body[scanner.offset : scanner.offset + KEY_BYTES]
        candidates = self._reader.parts.get(key) or []
        for raw, entries in candidates:
            if scanner.is_at(raw):
                scanner.offset += len(raw)
                return raw, entries
        raw = self._consume_value()
        entries = read(raw)
        candidates = [(raw, entries), *candidates[:3]]
        self._reader.parts.put(key, candidates, sum(ENTRY_OVERHEAD_BYTES + len(raw) for raw, _ in candidates))
        return raw, entries

    def _read_tools(self, raw: bytes) -> list[Entry]:
        parse = self._scanner.parse_value
        return [entry for tool in _split_array(raw) for entry in self._dialect.read_tools(tool, parse(tool))]

    def _read_system(self, raw: bytes) -> list[Entry]:
        blocks = _split_array(raw) if raw.startswith(b"[") else [raw]
        try:
            return [self._dialect.read_system(block, self._scanner.parse_value(block)) for block in blocks]
        except ValueError as error:
            raise make_bad_request_error(f"`{self._dialect.system_fields[0]}` {error}.") from None

    def _read_message(self, raw: bytes) -> list[Entry]:
        message: Any = self._scanner.parse_value(raw)
        try:
            return self._dialect.read_message(raw, message)
        except ValueError as error:
            item_index = len(self._system) + len(set(self._history.starts))
            raise make_bad_request_error(f"`{self._dialect.history_field}[{item_index}]` {error}.") from None

    def _consume_value(self) -> bytes:
        raw = self._scanner.consume_value()
        self._remaining_bytes -= len(raw)
        if self._remaining_bytes < 0:
            raise ParseLimitExceeded
        return raw


def _split_array(array: bytes) -> list[bytes]:
    scanner = Scanner(array)
    return [scanner.consume_value() for _ in scanner.iter_items()]


def _build_conversation(preamble: Preamble, entries: list[Entry]) -> Conversation:
    if len(entries) > 1 and entries[-1].role is Role.USER and entries[-1].text.startswith(clients.TRANSIENT_PREFIXES):
        return Conversation(preamble, entries[:-1], (entries[-1],))
    return Conversation(preamble, entries)
