"""Render an original as lines. Search results, `--lines` and `--grep` all use the same line numbers."""

import re
from collections.abc import Iterator

from acsd.errors import UserError
from acsd.shaping.entry import INVALID_JSON, Entry, ToolCall

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_RANGE = re.compile(r"(\d{0,12})(?:([:-])(\d{0,12}))?")


def render_entry(entry: Entry) -> str:
    """Return the text and tool calls of `entry`, with one line for each JSON field and with strings unescaped.

    JSON would hold a whole file in one line. This applies to arguments, and to a text that is one line of JSON.
    """
    text = entry.text
    if text.startswith(("{", "[")) and "\\" in text and "\n" not in text.rstrip():
        text = _expand_arguments(ToolCall("", "", text))
    return "\n".join(filter(None, [text, *(f"{call.name} {_expand_arguments(call)}" for call in entry.calls)]))


def select_lines(text: str, lines: str, grep: str, max_line_chars: int = 0) -> str:
    """Return the lines of `text` in the range `lines`; with `grep`, only those that contain it, numbered.

    `grep` is case-insensitive. A matching line that is longer than a nonzero `max_line_chars` is reduced to the parts
    around its matches. Raise UserError if the range is invalid or no line matches.
    """
    all_lines = _LINE.findall(text)
    first, last = _parse_line_range(lines, len(all_lines)) if lines else (1, len(all_lines))
    selected = all_lines[first - 1 : last]
    if not grep:
        return "".join(selected)
    needle = grep.casefold()
    matches = [(number, line) for number, line in enumerate(selected, first) if needle in line.casefold()]
    if not matches:
        raise UserError(f"none of the {len(selected)} lines contains {grep!r}")
    return "".join(
        _excerpt_long_line(number, line, grep, max_line_chars)
        if 0 < max_line_chars < len(line)
        else f"{number}:{line}" + "\n" * (not line.endswith("\n"))
        for number, line in matches
    )


def _excerpt_long_line(number: int, line: str, grep: str, max_chars: int) -> str:
    """Return one output line, with its offset in `line`, for each part of about `max_chars` that contains `grep`."""
    excerpts, end = list[str](), 0
    spans = [match.span() for match in re.finditer(re.escape(grep), line, re.IGNORECASE)] or [(0, 0)]
    for match_start, match_end in spans:
        if match_end > end or not excerpts:
            start = max(0, match_start - max_chars // 2)
            end = max(match_end, start + max_chars)
            excerpts.append(f"{number}:[offset {start} of {len(line)}] {line[start:end].rstrip(chr(10))}\n")
    return "".join(excerpts)


def _parse_line_range(lines: str, line_count: int) -> tuple[int, int]:
    if match := _RANGE.fullmatch(lines.strip()):
        start, is_range, end = match.groups()
        first = int(start or 1)
        last = int(end or max(first, line_count)) if is_range else first
        if first > line_count:
            raise UserError(
                f"line range {lines!r} starts at line {first}, but the original has only {line_count} lines"
            )
        if 1 <= first <= last:
            return first, last
    raise UserError(f"invalid line range {lines!r}; expected a range such as 10:40, 10: or :40, counted from 1")


def _expand_arguments(call: ToolCall) -> str:
    try:
        return call.arguments if call.parsed is INVALID_JSON else "\n".join(_format_fields(call.parsed, ""))
    except RecursionError:
        return call.arguments


def _format_fields(value: object, label: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _format_fields(item, f"{key}: ")
    elif isinstance(value, list):
        for item in value:
            yield from _format_fields(item, label)
    else:
        yield f"{label}{value}"
