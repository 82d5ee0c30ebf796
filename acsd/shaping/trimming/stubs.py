"""Replace content with stubs. A stub states the original's size, that it is intact, and how to recall it.

A stub never replaces a tool call's arguments: a model imitates its own calls, and would write stubs to files.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import replace

from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import MessageState, SentMessage
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming import markup
from acsd.shaping.trimming.identifiers import IdentifierTracker
from acsd.shaping.trimming.staleness import NEVER, ToolOutput
from acsd.shaping.trimming.tool_kinds import ToolKind, extract_error_lines, extract_wrapper

MIN_TRUNCATED_CHARS = 240
# The length limit of a stub's identifier list: base, share of the original's length, and maximum.
IDENTIFIER_LIST_CHARS = 300, 0.12, 1200
MAX_ERROR_CHARS = 240
MAX_COMPARED_CHARS = 400_000
# Removing repeated lines makes a result harder to read, so it must save at least this share of it.
MIN_REPEATED_SHARE = 0.15
# Shorter lines, such as a closing brace, do not count as duplicates.
MIN_SIGNIFICANT_LINE_CHARS = 12
MIN_REPEATED_RUN_CHARS = 25

_LINE_PREFIX = re.compile(r"\n(?:[^\S\n]*+\d++[\t→:|]|[+-])")  # a line number, or the sign in a diff


def get_recall_id(entry: Entry) -> str:
    return entry.id.hex()[: markup.RECALL_ID_CHARS]


def get_original_text(entry: Entry) -> str:
    """Return the text and tool calls of `entry`, as `acsd recall` prints them."""
    return "\n".join(filter(None, [entry.text, *(f"{call.name} {call.arguments}" for call in entry.calls)]))


def format_recall_hint(entry_id: str, context: ShapingContext) -> str:
    """Return the call that recalls `entry_id`: the recall tool if the request has it, otherwise the command."""
    return f'{context.recall_tool}(id="{entry_id}")' if context.recall_tool else f"`acsd recall {entry_id}`"


def archive_message(
    message: SentMessage, tracker: IdentifierTracker, context: ShapingContext, output: ToolOutput | None = None
) -> SentMessage:
    """Return `message` with a stub in place of its content, or unchanged if that is not smaller."""
    original = message.source or message.entry
    stub = markup.format_stub(
        original.text[: context.waterline.archived_tool_prefix_chars],
        format_size(original.text, original.attachments),
        format_recall_hint(get_recall_id(original), context),
        format_details(original.text, tracker, is_failure=bool(output and output.is_failure)),
        is_repeated=bool(output and output.is_repeated),
    )
    return _replace_if_smaller(message, context.editor.replace_text(message.entry, stub))


def archive_attachments(message: SentMessage, context: ShapingContext) -> SentMessage:
    """Return `message` with its text, and a stub in place of its attachments."""
    recall_hint = format_recall_hint(get_recall_id(message.source or message.entry), context)
    stub = f"[acsd archived {message.entry.attachments} attachment(s) here; intact via {recall_hint}]"
    text = f"{message.entry.text}\n{stub}".lstrip("\n")
    return _replace_if_smaller(message, context.editor.replace_text(message.entry, text))


def remove_repeated_lines(
    sent_messages: list[SentMessage], outputs: Sequence[ToolOutput], mutable_range: range, context: ShapingContext
) -> list[SentMessage]:
    """Remove duplicate lines from the reads and instructions among `outputs` whose index is in `mutable_range`.

    A line is a duplicate if a user message contains it, or a later output that does not go stale sooner.
    """
    result = sent_messages[:]
    user_texts = [
        message.entry.text[:MAX_COMPARED_CHARS] for message in sent_messages if message.entry.role is Role.USER
    ]
    visible_until = dict.fromkeys(_normalize_each(_split_lines("\n".join(user_texts))), 2 * NEVER)
    for output in reversed(outputs):
        message = sent_messages[output.index]
        original = message.source or message.entry
        if output.index < mutable_range.start or output.kind not in (ToolKind.READ, ToolKind.INSTRUCTION):
            continue
        is_eligible = message.state is MessageState.FULL or markup.has_repeated_lines_marker(message.entry.text)
        if not is_eligible or original.attachments or len(original.text) > MAX_COMPARED_CHARS:
            continue
        lines = _split_lines(original.text)
        normalized = set(_normalize_each(lines))
        repeated = {line for line in normalized if visible_until.get(line, -1) >= output.stale_at}
        visible_until.update(dict.fromkeys(normalized - repeated, output.stale_at))
        if repeated and output.index in mutable_range:
            retained_lines = collapse_repeated_lines(lines, repeated, markup.REPEATED_LINES_TEMPLATE)
            recall_hint = format_recall_hint(get_recall_id(original), context)
            text = "".join([*retained_lines, f"\n[acsd archived the whole; intact via {recall_hint}]"])
            if len(text) <= (1 - MIN_REPEATED_SHARE) * len(message.entry.text):
                result[output.index] = _replace_if_smaller(message, context.editor.replace_text(message.entry, text))
    return result


def normalize_lines(text: str) -> list[str]:
    """Return the lines of `text` without line numbers, diff signs and whitespace, so that reads and patches match."""
    stripped = _LINE_PREFIX.sub("\n", f"\n{text}\n").replace("\\n\n", "\n")
    return list(map(str.strip, stripped[1:-1].split("\n")))


def collapse_repeated_lines(lines: list[str], repeated: Container[str], template: str) -> list[str]:
    """Replace each long run of lines that are in `repeated` with `template`, formatted with the line count."""
    runs: list[list[int]] = []  # the start and end of each; short lines only join the repeated lines around them
    is_in_run = False
    for index, text in enumerate(_normalize_each(lines)):
        if len(text) >= MIN_SIGNIFICANT_LINE_CHARS:
            was_in_run, is_in_run = is_in_run, text in repeated
            if is_in_run:
                runs.append([runs.pop()[0] if was_in_run else index, index + 1])
    result = lines[:]
    for start, end in reversed(runs):
        if sum(map(len, lines[start:end])) >= max(MIN_REPEATED_RUN_CHARS, 3 * len(template)):
            result[start:end] = [template.format(end - start)]
    return result


def truncate_message(message: SentMessage, max_tokens: int, context: ShapingContext) -> SentMessage:
    """Return `message` with its text reduced to its head and tail, in about `max_tokens`."""
    original = message.source or message.entry
    recall_hint = format_recall_hint(get_recall_id(original), context)
    end_chars = len(original.text) * max_tokens // original.tokens // 2
    while True:
        entry = message.entry
        if len(original.text) >= 2 * end_chars + MIN_TRUNCATED_CHARS or original.attachments:
            head, rest = original.text[:end_chars], original.text[end_chars:]
            middle, tail = rest[: max(0, len(rest) - end_chars)], rest[max(0, len(rest) - end_chars) :]
            size = format_size(middle, original.attachments)
            stub = f"[acsd archived {size} here to fit the window; intact via {recall_hint}]"
            entry = context.editor.replace_text(entry, f"{head}\n{stub}\n{tail}")
        if entry.tokens <= max_tokens or end_chars == 0:
            return _replace_if_smaller(message, entry)
        end_chars = end_chars * max_tokens // entry.tokens * 9 // 10


def format_size(text: str, attachments: int) -> str:
    line_count = text.count("\n") + 1
    size = f"{line_count} lines" if line_count > 1 else f"{len(text)} characters"
    return f"{size} and {attachments} attachment(s)" if attachments else size


def format_details(text: str, tracker: IdentifierTracker, is_failure: bool) -> str:
    """Return the error lines of `text` if `is_failure`, and the identifiers that `tracker` has not seen."""
    error_text = f" It failed: {' | '.join(extract_error_lines(text))[:MAX_ERROR_CHARS]}" if is_failure else ""
    tracker.mark_seen(error_text + extract_wrapper(text))
    base_chars, share, max_chars = IDENTIFIER_LIST_CHARS
    return error_text + tracker.format_unseen(text, min(max_chars, base_chars + int(share * len(text))))


def _normalize_each(lines: list[str]) -> list[str]:
    return normalize_lines("\n".join([line.rstrip("\n") for line in lines]))


def _split_lines(text: str) -> list[str]:
    """Split `text` into lines with their terminators. An escaped newline in a JSON string also ends a line."""
    lines = []
    for line in text.splitlines(keepends=True):
        *inner, last = line.split("\\n")
        lines += [*(f"{piece}\\n" for piece in inner), last] if inner else [last]
    return lines


def _replace_if_smaller(message: SentMessage, entry: Entry) -> SentMessage:
    if entry.tokens >= message.entry.tokens:
        return message
    return replace(message, entry=entry, source=message.source or message.entry, state=MessageState.ARCHIVED, note="")
