"""List the commands and the edited files of condensed messages that are dropped. A model often repeats them."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from acsd.shaping.entry import ToolCall
from acsd.shaping.trimming.tool_kinds import SCAN_CHARS, ToolKind, classify_call

MAX_LIST_CHARS, LIST_SHARE = 4_000, 0.1
MIN_LINE_CHARS, MAX_LINE_CHARS = 12, 200

_LIST_PREFIX, _SEPARATOR = " Calls: ", " ¦ "
_PATCH_HEADING = "*** "
_LIST = re.compile(rf"^\[acsd archived .*?{_LIST_PREFIX}(.*)\]$", re.MULTILINE)
# The tool name and the arguments of a call in a condensed message.
_CALL = re.compile(r"^> (\S+) ?(.*(?:\n(?![=>] |You said: |\[acsd ).*)*)", re.MULTILINE)


def format_call_list(condensed_text: str) -> str:
    """Return one line with the calls in `condensed_text`, and those that it lists already, or "" if there are none.

    Edited files come first, then repeated lines, then the newest.
    """
    earlier_lists = _LIST.findall(condensed_text)
    counts = Counter(line for call in reversed(_CALL.findall(condensed_text)) for line in _iter_call_lines(*call))
    counts.update(line for text in reversed(earlier_lists) for line in text.split(_SEPARATOR))
    remaining_chars = min(MAX_LIST_CHARS, LIST_SHARE * len(condensed_text) + sum(map(len, earlier_lists)))
    lines = []
    for line in sorted(counts, key=lambda line: (not line.startswith(_PATCH_HEADING), counts[line] == 1)):
        remaining_chars -= len(line) + len(_SEPARATOR)
        if remaining_chars < 0:
            break
        lines.append(line)
    return _LIST_PREFIX + _SEPARATOR.join(lines) if lines else ""


def _iter_call_lines(tool_name: str, arguments: str) -> Iterator[str]:
    """Yield the lines of `arguments`. For an edit, yield only those that name a file or a command."""
    lines = arguments.partition(" Names: ")[0].split("\n")
    if classify_call(ToolCall("", tool_name, json.dumps([arguments[:SCAN_CHARS]]))).kind is ToolKind.EDIT:
        lines[1:] = [line for line in lines[1:] if line.startswith(_PATCH_HEADING)]
    # A line with an ellipsis is abbreviated.
    return (line.strip() for line in lines if MIN_LINE_CHARS <= len(line) <= MAX_LINE_CHARS and "…" not in line)
