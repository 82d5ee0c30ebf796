"""Finds how much of a branch a summary covers, when no recorded request holds the summarized history as messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from acsd.shaping import clients
from acsd.shaping.entry import Entry, Role

# Clients truncate long messages in a transcript, so only the start of each is searched for.
MAX_USER_PROBE_CHARS = 300
MAX_PROBE_CHARS = 80
# A shorter text can occur in a transcript by chance.
MIN_PROBE_CHARS = 6

_UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
_NON_WORD = re.compile(r"(?:\\+[nrt]|[^\w\\])+|\\+")


def count_transcribed_entries(entries: Sequence[Entry], transcript: Sequence[Entry]) -> int:
    """Return the number of leading `entries` up to the last one in `transcript`, a history flattened into text."""
    end = max((index + 1 for index, is_found in _locate_entries(entries, transcript) if is_found), default=0)
    while end and end < len(entries) and entries[end].role is Role.RESULT:
        end += 1
    return end


def count_before_missing_message(entries: Sequence[Entry], user_entries: Sequence[Entry]) -> int:
    """Return the number of `entries` before the first user message that the retained `user_entries` should include."""
    indexes = [index for index, entry in enumerate(entries) if entry.role is Role.USER]
    located = list(_locate_entries([entries[index] for index in indexes], user_entries))
    if not located:
        return 0
    index, is_found = located[-1]
    return len(entries) if is_found else indexes[index]


def _locate_entries(entries: Sequence[Entry], sources: Sequence[Entry]) -> Iterator[tuple[int, bool]]:
    """Yield the index of each of `entries` that occurs in the text of `sources`, in order, with True.

    Stop at the first user message that is missing after one of them, and yield its index with False.
    """
    text, offset = _normalize_text("\n".join(entry.text for entry in sources)), 0
    for index, entry in enumerate(entries):
        probe = _build_probe(entry)
        start = text.find(probe, offset)
        if start >= 0 and len(probe) >= MIN_PROBE_CHARS:
            offset = start + len(probe)
            yield index, True
        elif start < 0 and offset and entry.role is Role.USER:
            yield index, False
            return


def _build_probe(entry: Entry) -> str:
    """Return the normalized text by which to find `entry` in a transcript."""
    if entry.role is Role.USER:
        return _normalize_text(clients.extract_user_text(entry.text)[:MAX_USER_PROBE_CHARS])
    values = (call.parsed.values() if isinstance(call.parsed, dict) else [call.parsed] for call in entry.calls)
    arguments = (value for value in chain.from_iterable(values) if isinstance(value, str))
    return _normalize_text((entry.text.strip() or max(arguments, key=len, default=""))[:MAX_PROBE_CHARS])


def _normalize_text(text: str) -> str:
    """Remove punctuation, whitespace and JSON escapes, which differ between a message and its transcript."""
    return _NON_WORD.sub("", _UNICODE_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text))
