"""Find the first difference between two texts, as a short excerpt."""

import re
from dataclasses import dataclass

from acsd.recall.passages import truncate_text
from acsd.shaping.conversation import count_common_prefix
from acsd.shaping.entry import Entry
from acsd.shaping.trimming.stubs import get_original_text

MAX_CONTEXT_CHARS = 48
MAX_CHANGE_CHARS = 120

_WORD_START = re.compile(r"^\w{0,24}")
_WORD_END = re.compile(r"\w{0,24}\Z")


@dataclass(frozen=True)
class Span:
    """The `removed` and `added` text of one change, with the unchanged context `before` and `after` it."""

    before: str
    removed: str
    added: str
    after: str


def compare_entries(old: list[Entry], new: list[Entry]) -> Span:
    """Return the first difference in the entries' text, or in their serialized JSON if the text is equal."""
    texts = ["\n".join(map(get_original_text, entries)) for entries in (old, new)]
    if texts[0] == texts[1]:
        texts = [b"\n".join(entry.raw for entry in entries).decode(errors="replace") for entries in (old, new)]
    return compare_texts(*texts)


def compare_texts(old: str, new: str) -> Span:
    """Return the change within the first line that differs, expanded to word boundaries."""
    start = count_common_prefix(list(old), list(new))
    before = old[:start].rpartition("\n")[2]
    removed, added = (_get_rest_of_line(text, start) for text in (old, new))
    suffix_length = count_common_prefix(list(reversed(removed)), list(reversed(added)))
    after = removed[len(removed) - suffix_length :]
    removed, added = removed[: len(removed) - suffix_length], added[: len(added) - suffix_length]
    head, tail = _find_match(_WORD_END, before[-MAX_CONTEXT_CHARS:]), _find_match(_WORD_START, after)
    before, after = before[: len(before) - len(head)], after[len(tail) :]
    return Span(
        before if len(before) <= MAX_CONTEXT_CHARS else "…" + before[-MAX_CONTEXT_CHARS:],
        truncate_text(head + removed + tail, MAX_CHANGE_CHARS),
        truncate_text(head + added + tail, MAX_CHANGE_CHARS),
        truncate_text(after, MAX_CONTEXT_CHARS),
    )


def _get_rest_of_line(text: str, start: int) -> str:
    """Return `text` from `start` to the end of the line, or of the next line if `text[start]` is a newline."""
    end = text.find("\n", start + 1)
    return text[start:] if end < 0 else text[start:end]


def _find_match(pattern: re.Pattern[str], text: str) -> str:
    return match[0] if (match := pattern.search(text)) else ""
