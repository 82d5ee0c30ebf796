"""Select the lines of a stale file read that the model is likely to need again.

In recorded sessions the model reuses the code that it is working on: imports, lines in and near its edits, lines that
it has read twice, and lines whose identifiers it has used. It seldom reuses long lines, prose or comments.
"""

import re
from itertools import compress, count

from acsd.shaping.conversation import MessageState, SentMessage
from acsd.shaping.entry import Role
from acsd.shaping.trimming.identifiers import IdentifierUsage, get_visible_text
from acsd.shaping.trimming.staleness import ToolOutput
from acsd.shaping.trimming.stubs import MIN_SIGNIFICANT_LINE_CHARS, normalize_lines

OMISSION_MARK = "[…]"
# A line is kept if its score reaches the minimum. `_score_lines` and `select_lines` list the points.
MIN_SCORE, STRICT_MIN_SCORE = 1, 3
NEARBY_LINES = 5
LONG_LINE_CHARS = 60
# These bound the time and the size of an excerpt.
MAX_SCANNED_CHARS, MAX_EXCERPT_CHARS = 100_000, 20_000

_LINE_NUMBER = re.compile(r"\n *+\d++[\t→]")
_COMMENT_OR_IMPORT = re.compile(
    r'(?P<comment>//|#(?!include)|/?\*|--\s|""")|(?:import|from|use|using|require|#include)\b|(?:\w++ )?"[\w./@-]++"$'
)
_NEARBY_FLAGS = b"\1" * (2 * NEARBY_LINES + 1)
_PROSE_SUFFIXES = (".md", ".mdx", ".txt", ".rst")


class ExcerptSelector:
    """Scores lines by their relation to the messages of one prompt that are not archived yet."""

    def __init__(self, sent_messages: list[SentMessage], is_strict: bool) -> None:
        self._min_score = STRICT_MIN_SCORE if is_strict else MIN_SCORE
        texts: dict[Role, list[str]] = {Role.MODEL: [], Role.RESULT: []}
        for message in sent_messages:
            if message.state is MessageState.FULL and message.entry.role in texts:
                texts[message.entry.role].append(get_visible_text(message.entry)[:MAX_SCANNED_CHARS])
        self._identifier_usage = IdentifierUsage(texts[Role.MODEL])
        self._written_lines = {
            line
            for text in texts[Role.MODEL]
            for line in normalize_lines(text)
            if len(line) >= 2 * MIN_SIGNIFICANT_LINE_CHARS
        }
        self._recurring_lines: set[str] = set()  # in more than one result
        result_lines: set[str] = set()
        for text in texts[Role.RESULT]:
            lines = set(normalize_lines(text))
            self._recurring_lines |= lines & result_lines
            result_lines |= lines

    def select_lines(self, text: str, output: ToolOutput, seen_lines: set[str]) -> list[str]:
        """Return the lines to keep of `text`, the content of `output`, with `OMISSION_MARK` for each gap.

        Normalized lines in `seen_lines` are omitted. Return an empty list if no line is kept.
        """
        # Edits invalidate line numbers, so remove them.
        text = _LINE_NUMBER.sub("\n", f"\n{text[:MAX_SCANNED_CHARS]}")[1:]
        normalized_lines = normalize_lines(text)
        is_nearby = bytearray(len(normalized_lines) + 2 * NEARBY_LINES)  # offset by NEARBY_LINES
        for index in compress(count(), map(self._written_lines.__contains__, normalized_lines)):
            is_nearby[index : index + len(_NEARBY_FLAGS)] = _NEARBY_FLAGS
        is_prose = any(file.endswith(_PROSE_SUFFIXES) for file in output.call_info.files)
        min_score = self._min_score - output.is_file_edited + 2 * is_prose
        scores = self._score_lines(
            [line for line in set(normalized_lines) - seen_lines if len(line) >= MIN_SIGNIFICANT_LINE_CHARS]
        )
        selected: list[str] = []
        is_kept, is_in_gap, remaining_chars = False, False, MAX_EXCERPT_CHARS
        for line, normalized, bonus in zip(text.split("\n"), normalized_lines, is_nearby[NEARBY_LINES:], strict=False):
            # A short line, such as a closing brace, is kept or omitted with the previous one.
            if len(normalized) >= MIN_SIGNIFICANT_LINE_CHARS:
                is_kept = normalized in scores and scores[normalized] + bonus >= min_score
            if is_kept and len(line) < remaining_chars:
                selected.append(line)
                scores.pop(normalized, None)
                is_in_gap, remaining_chars = False, remaining_chars - len(line) - 1
            elif not is_in_gap:
                selected.append(OMISSION_MARK)
                is_in_gap = True
        return selected if remaining_chars < MAX_EXCERPT_CHARS else []

    def _score_lines(self, lines: list[str]) -> dict[str, float]:
        usages = self._identifier_usage.classify_lines(lines)
        recurring_lines, written_lines = self._recurring_lines, self._written_lines
        return {
            line: (-5 if match["comment"] else 5)
            if match
            else is_used + 2 * ((line in recurring_lines) + (line in written_lines) - (len(line) > LONG_LINE_CHARS))
            for line, match, is_used in zip(lines, map(_COMMENT_OR_IMPORT.match, lines), usages, strict=False)
        }
