"""Detect that one text quotes another. Clients change the whitespace, quoting and escaping, so only words count."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

from acsd.recall.passages import split_unspaced_scripts

T = TypeVar("T")

HEAD_WORDS = 3
# A shorter text, such as "go on", also occurs by coincidence.
MIN_QUOTATION_CHARS = 20
# How much of a text a client quotes, at least, when it truncates it.
MIN_TRUNCATED_CHARS = 40

_WORD = re.compile(r"\w+")
_WHITESPACE_ESCAPE = re.compile(r"\\+[nrt]")


class HeadIndex(Generic[T]):
    """Maps the first words of many texts to their keys, so that a quoting text is scanned only once."""

    def __init__(self) -> None:
        self._keys: defaultdict[tuple[str, ...], set[T]] = defaultdict(set)

    def add_text(self, text: str, key: T) -> None:
        if head := tuple(normalize_words(text[:300]).split()[:HEAD_WORDS]):
            self._keys[head].add(key)

    def find_keys(self, normalized_text: str) -> Iterator[T]:
        """Yield the key of each text whose first words occur in `normalized_text`."""
        words = normalized_text.split()
        for length in range(1, HEAD_WORDS + 1):
            for head in self._keys.keys() & zip(*(words[start:] for start in range(length)), strict=False):
                yield from self._keys[head]


def normalize_words(text: str) -> str:
    """Return the words of `text`, with one space before, between and after them."""
    return f" {' '.join(_WORD.findall(split_unspaced_scripts(_WHITESPACE_ESCAPE.sub(' ', text))))} "


def is_quoted(text: str, normalized_text: str, allow_partial: bool) -> bool:
    """Return whether `normalized_text` contains `text`. With `allow_partial`, a short or truncated text counts too."""
    words = normalize_words(text)
    if allow_partial:
        return words[:MIN_TRUNCATED_CHARS] in normalized_text
    return len(words.strip()) >= MIN_QUOTATION_CHARS and words in normalized_text
