"""Split a message into passages for the search index, and extract the snippet for a match."""

import re
from collections.abc import Iterator

from acsd.recall.redaction import redact_secrets

PASSAGE_CHARS = 2000
OVERLAP_CHARS = 100  # overlap of two passages that split a line
# `sanitize_text` removes these characters from every passage.
TOKEN_SEPARATOR, MATCH_START, MATCH_END = "\x1f", "\x02", "\x03"

# Scripts without spaces between words: Thai, Lao, Myanmar, Khmer, kana, Han, and Hangul with its attached particles.
UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
_UNSPACED_RUN = re.compile(f"[{UNSPACED_SCRIPTS}]+")
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_MATCH = re.compile(f"{MATCH_START}([^{MATCH_END}]*)")


def sanitize_text(text: str) -> str:
    """Remove ANSI escapes, which would join adjacent words, and characters that SQLite cannot store."""
    text = _ANSI_ESCAPE.sub("", text.encode(errors="replace").decode())
    for control in ("\0", TOKEN_SEPARATOR, MATCH_START, MATCH_END):
        text = text.replace(control, " ")
    return text


def split_passages(text: str) -> Iterator[tuple[int, str]]:
    """Redact `text`, and yield the first line number and the text of each passage."""
    text, start, line_number = redact_secrets(sanitize_text(text)), 0, 1
    while start < len(text):
        end = next_start = start + PASSAGE_CHARS
        if end < len(text):
            if line_end := text.rfind("\n", start + PASSAGE_CHARS // 2, end) + 1:
                end = next_start = line_end
            else:
                next_start = end - OVERLAP_CHARS
        yield line_number, text[start:end]
        line_number += text.count("\n", start, next_start)
        start = next_start


def split_unspaced_scripts(text: str) -> str:
    """Make each character of an unspaced script a token, so that a run of any length matches as a phrase."""
    return (
        text
        if text.isascii()
        else _UNSPACED_RUN.sub(lambda run: TOKEN_SEPARATOR + TOKEN_SEPARATOR.join(run[0]) + TOKEN_SEPARATOR, text)
    )


def extract_snippet(highlighted: str, max_chars: int) -> tuple[int, str]:
    """Return the line offset and the text of the part of `highlighted` with the most distinct matches.

    The text is one line of at most `max_chars`. `highlighted` has each match between MATCH_START and MATCH_END.
    """
    highlighted = highlighted.replace(TOKEN_SEPARATOR, "")
    matches = [
        (match.start() - 2 * count, match[1].lower()) for count, match in enumerate(_MATCH.finditer(highlighted))
    ][:50]
    text, context_chars = highlighted.replace(MATCH_START, "").replace(MATCH_END, ""), max_chars // 4

    def count_distinct_matches(first: int) -> int:
        return len({word for offset, word in matches if first <= offset < first + max_chars - 2 * context_chars})

    best_offset = max((offset for offset, _ in matches), key=count_distinct_matches, default=0)
    line_start = text.rfind("\n", 0, best_offset) + 1
    start = max(line_start, best_offset - context_chars)
    snippet = " ".join(text[start:].split())
    snippet = ("…" if start > line_start else "") + snippet
    return text.count("\n", 0, best_offset), truncate_text(snippet, max_chars)


def truncate_text(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"
