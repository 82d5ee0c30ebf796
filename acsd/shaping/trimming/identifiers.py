"""Find the identifiers in an archived text that appear nowhere else in the prompt."""

import re
from collections.abc import Iterable
from itertools import chain, filterfalse
from operator import and_, itemgetter, not_

from acsd.shaping.entry import Entry
from acsd.shaping.trimming.tool_kinds import iter_leaves

MIN_IDENTIFIER_CHARS = 5
# A longer word, such as base64 data, is not an identifier, and a fragment of it would mislead.
MAX_IDENTIFIER_CHARS = 100

# Long text is searched in slices: a regex search holds the GIL, and an identifier list reaches its limit early.
_SLICE_CHARS = 4000
_SLICE = re.compile(rf".{{1,{_SLICE_CHARS}}}[\w-]{{0,{_SLICE_CHARS}}}", re.ASCII | re.DOTALL)
# `bytes.translate` and `split` find words several times faster than a regular expression.
_SEPARATORS_TO_SPACES = re.sub(rb"[^\w\n-]", b" ", bytes(range(256)))
_LEADING_DASHES = re.compile(rb"-(?<=\s-)-*+")
# Words that start with a digit are mostly numbers, dates and amounts; of those, only hashes match.
_IDENTIFIER = re.compile(
    rb"(?=.{%d,%d}+$)(?:\D++\d|[^_]*+_|.*?[a-z][A-Z]|(?=[\d-]*+[a-f])[\da-f-]{7,}+$)"
    % (MIN_IDENTIFIER_CHARS, MAX_IDENTIFIER_CHARS)
)
_ESCAPED_LINES = re.compile(r"\\n[ \\A-Z]")


class IdentifierTracker:
    """Tracks the words that a prompt contains, to list the identifiers and hashes that it would otherwise lose."""

    def __init__(self, visible_entries: Iterable[Entry]) -> None:
        self._seen: set[bytes] = set()
        for entry in visible_entries:
            self.mark_seen(get_visible_text(entry))

    def mark_seen(self, text: str) -> None:
        self._seen.update(_iter_words(text))

    def format_unseen(self, text: str, max_chars: int) -> str:
        """Return a list of the first unseen identifiers in `text`, of up to `max_chars`, and mark them as seen."""
        identifiers = []
        for word in chain.from_iterable(map(self._list_unseen_identifiers, _iter_slices(text))):
            max_chars -= len(word) + 1
            if max_chars < 0:
                break
            identifiers.append(word)
            self._seen.add(word)
        return f" Names: {b' '.join(identifiers).decode()}" if identifiers else ""

    def _list_unseen_identifiers(self, text: str) -> list[bytes]:
        words = dict.fromkeys(filterfalse(self._seen.__contains__, _split_words(text)))
        identifiers = list(filter(_IDENTIFIER.match, words))
        self._seen |= words.keys() - identifiers  # so that no other word is matched twice
        return identifiers


class IdentifierUsage:
    """Tells which lines contain only identifiers that the model has used."""

    def __init__(self, model_texts: Iterable[str]) -> None:
        self._model_words = set(chain.from_iterable(map(_iter_words, model_texts)))
        self._classified_words: set[bytes] = set()
        self._used: set[bytes] = set()
        self._unused: set[bytes] = set()

    def classify_lines(self, lines: list[str]) -> Iterable[bool]:
        """Yield, for each of `lines`, whether it has a used identifier and no unused one."""
        word_lists = list(map(bytes.split, _blank_separators("\n".join(lines)).split(b"\n")))
        new_words = set(chain.from_iterable(word_lists)) - self._classified_words
        self._classified_words |= new_words
        identifiers = set(filter(_IDENTIFIER.match, new_words))
        self._used |= identifiers & self._model_words
        self._unused |= identifiers - self._model_words
        lacks_used, lacks_unused = (map(words.isdisjoint, word_lists) for words in (self._used, self._unused))
        return map(and_, map(not_, lacks_used), lacks_unused)


def get_visible_text(entry: Entry) -> str:
    """Return the text and the argument values of `entry`, without its reasoning."""
    return "\n".join([entry.text, *(text for call in entry.calls for _, text in iter_leaves(call.parsed))])


def _iter_slices(text: str) -> Iterable[str]:
    return [text] if len(text) <= _SLICE_CHARS else map(itemgetter(0), _SLICE.finditer(text))


def _iter_words(text: str) -> Iterable[bytes]:
    return chain.from_iterable(map(_split_words, _iter_slices(text)))


def _split_words(text: str) -> list[bytes]:
    return _blank_separators(text).split()


def _blank_separators(text: str) -> bytes:
    """Return the words and the line breaks of `text`, with spaces for everything else."""
    spaced = f" {_replace_escaped_whitespace(text)}".encode("ascii", "replace").translate(_SEPARATORS_TO_SPACES)
    return _LEADING_DASHES.sub(b" ", spaced)


def _replace_escaped_whitespace(text: str) -> str:
    """Replace JSON newline and tab escapes with spaces, so that their letter does not join the next word."""
    is_escaped = "\\" in text and _ESCAPED_LINES.search(text)
    return text.replace("\\n", " ").replace("\\t", " ") if is_escaped else text
