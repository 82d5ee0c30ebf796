"""Build condensed messages, each of which replaces consecutive complete turns.

A condensed message holds the model's text, calls and edits, or only their identifiers. Its source entry is an index of
the messages that it replaces.

It is sent as the result of a synthetic tool call. That keeps the roles alternating, gives quoted output no more
authority than it had, and avoids model calls that contain a stub, which the model could imitate.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from propcache.api import cached_property

from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import MessageState, SentMessage, estimate_bulk_tokens, sum_tokens
from acsd.shaping.entry import Role, ToolCall
from acsd.shaping.repair import collect_call_ids, generate_call_id, select_reasoning_field
from acsd.shaping.trimming import call_lists, identifiers, markup, policy, staleness, stubs
from acsd.shaping.trimming.excerpts import OMISSION_MARK, ExcerptSelector
from acsd.shaping.trimming.identifiers import IdentifierTracker
from acsd.shaping.trimming.staleness import ToolOutput, Turn
from acsd.shaping.trimming.stubs import format_recall_hint, get_recall_id
from acsd.shaping.trimming.tool_kinds import (
    DESCRIPTION_KEYS,
    WORKING_DIRECTORY_KEYS,
    ToolKind,
    has_failed,
    list_arguments,
    strip_wrapper,
)

CONDENSED_OVERHEAD_TOKENS = 60
MAX_DROPPED_IDENTIFIER_CHARS = 1200
QUOTED_ARGUMENT_CHARS, BOUND_ARGUMENT_CHARS = 2_000, 400  # the second under bound reasoning
MIN_ARCHIVED_ARGUMENT_CHARS = 400
QUOTED_EDIT_CHARS = 200_000
BRIEF_ARGUMENT_CHARS = 120
QUOTED_SEARCH_CHARS = 200
QUOTED_OUTPUT_CHARS = 160
MAX_NARRATION_CHARS = 2_000

_REPLACED_TEXT_KEY = re.compile(r"old|^search$", re.IGNORECASE)
_PATH = re.compile(r"(?P<heading>(?:\*\*\* \w+ File: )?)/\S{8,300}(?P<end>/[^\s/]+/[^\s/]+)")
# Matches a final sentence that only announces the next call.
_ANNOUNCEMENT = re.compile(
    r"(?:^|(?<=[.!?] )|(?<=\n))(?:(?:Now|Next|First),? )?(?:[Ll]et me|[Ll]et\Ws|I\Wll|I\Wm (?:\w+ )?\w+ing)\b"
    r"(?:[^.!?\n]|[.!?](?=\S))*[.!?]?\s*\Z"
)
# A call of these kinds is omitted if a later call repeats it.
_SUPERSEDED_KINDS = (ToolKind.READ, ToolKind.SEARCH, ToolKind.CHECKLIST)
_EDIT_CONFIRMATION = re.compile(r"[Ss]uccess")
_HEADING_OR_REMOVED_LINE = re.compile(r"\n(?:\*\*\* |-).*")  # of a patch
_PATCH_DELIMITERS = ("*** Begin Patch", "*** End Patch")


def condense_turns(
    sent_messages: list[SentMessage],
    turns: Sequence[Turn],
    existing_condensed: Sequence[Turn],
    tracker: IdentifierTracker,
    context: ShapingContext,
    is_brief: bool = False,
) -> list[SentMessage]:
    """Replace each run of consecutive `turns` with one condensed message, and return the new list.

    Omit the lines that `existing_condensed` contains and the identifiers that `tracker` has seen. With
    `is_brief`, edits are shortened like any other arguments.
    """
    summarizer = _TurnSummarizer(sent_messages, existing_condensed, tracker, context, is_brief)
    summaries = {turn.start: summarizer.summarize_turn(turn) for turn in reversed(turns)}
    builder = _MessageBuilder(sent_messages, turns, context)
    result = sent_messages[:]
    for run in reversed(_group_consecutive(index for turn in turns for index in range(turn.start, turn.end))):
        body = "\n".join(summaries[index] for index in run if summaries.get(index))
        result[run.start : run.stop] = builder.build_messages(run, body, "")
    estimate_bulk_tokens(entry for message in result for entry in (message.entry, message.source) if entry)
    return result


def estimate_argument_saving(turn: SentMessage) -> int:
    """Estimate the tokens that a brief condensed message saves on the long arguments of `turn`."""
    long_chars = sum(
        len(call.arguments) - BRIEF_ARGUMENT_CHARS
        for call in turn.entry.calls
        if len(call.arguments) > MIN_ARCHIVED_ARGUMENT_CHARS
    )
    return max(0, long_chars // 4 - CONDENSED_OVERHEAD_TOKENS - staleness.STUB_TOKENS)


def archive_messages(
    sent_messages: list[SentMessage], indexes: Iterable[int], context: ShapingContext
) -> list[SentMessage]:
    """Replace the messages at `indexes` with stubs. One with tool calls is condensed briefly, with its results."""
    archived_indexes = set(indexes)
    if not archived_indexes:
        return sent_messages
    tracker = IdentifierTracker(
        message.entry for index, message in enumerate(sent_messages) if index not in archived_indexes
    )
    all_turns = staleness.analyze_staleness(sent_messages).turns
    outputs = {output.index: output for turn in all_turns for output in turn.outputs}
    turns = [turn for turn in all_turns if turn.start in archived_indexes]
    archived_indexes.difference_update(*(range(turn.start, turn.end) for turn in turns))
    result = sent_messages[:]
    for index in sorted(archived_indexes, reverse=True):
        result[index] = stubs.archive_message(sent_messages[index], tracker, context, outputs.get(index))
    return condense_turns(result, turns, [], tracker, context, is_brief=True)


def drop_messages(
    sent_messages: list[SentMessage], indexes: Iterable[int], context: ShapingContext
) -> list[SentMessage]:
    """Replace each run of consecutive `indexes` with a condensed message that lists only identifiers and calls.

    `indexes` must cover complete turns. A run is left unchanged if the replacement would not be smaller.
    """
    dropped_indexes = set(indexes)
    if not dropped_indexes:
        return sent_messages
    tracker = IdentifierTracker(
        message.entry for index, message in enumerate(sent_messages) if index not in dropped_indexes
    )
    builder = _MessageBuilder(sent_messages, staleness.analyze_staleness(sent_messages).turns, context)
    result = sent_messages[:]
    for run in reversed(_group_consecutive(sorted(dropped_indexes))):
        replaced = sent_messages[run.start : run.stop]
        if (
            replaced[-1].state is MessageState.CONDENSED
            and replaced[0].source in (None, replaced[-1].source)
            and len(replaced) <= 2
            and not markup.has_summary(replaced[-1].entry.text)
        ):
            continue
        model_entries = [
            message.entry
            for message in reversed(replaced)
            if message.entry.role is Role.MODEL or message.state is MessageState.CONDENSED
        ]
        model_text = "\n".join(map(identifiers.get_visible_text, model_entries))
        call_list = call_lists.format_call_list(
            "\n".join(message.entry.text for message in replaced if message.state is MessageState.CONDENSED)
        )
        tracker.mark_seen(call_list)
        identifier_list = tracker.format_unseen(model_text, min(MAX_DROPPED_IDENTIFIER_CHARS, len(model_text) // 10))
        replacement = builder.build_messages(run, None, identifier_list + call_list)
        if sum_tokens(replacement) < sum_tokens(replaced):
            result[run.start : run.stop] = replacement
    return result


def _group_consecutive(indexes: Iterable[int]) -> list[range]:
    runs: list[range] = []
    for index in indexes:
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + 1))
    return runs


class _MessageBuilder:
    def __init__(self, sent_messages: list[SentMessage], turns: Sequence[Turn], context: ShapingContext) -> None:
        self._sent_messages, self._context = sent_messages, context
        self._outputs = {output.index: output for turn in turns for output in turn.outputs}
        self._used_ids = collect_call_ids(sent_messages)
        self._reasoning_field = select_reasoning_field(sent_messages, context)

    def build_messages(self, run: range, summary: str | None, identifier_list: str) -> list[SentMessage]:
        """Return the messages that replace `run`: a synthetic call and its result, or one model message.

        The single message is used if `run` has no tool calls.
        """
        replaced, editor = self._sent_messages[run.start : run.stop], self._context.editor
        lines = [line for index in run for line in self._list_index_lines(index)]
        index = editor.make_result(ToolCall("index", "", "{}"), "\n".join(lines))
        recall_hint = format_recall_hint(get_recall_id(index), self._context)
        text = markup.format_condensed(summary, len(lines), recall_hint, identifier_list)
        position, has_external_text = replaced[-1].position, any(message.has_external_text for message in replaced)
        if not any(message.entry.calls for message in replaced):
            return [
                SentMessage(
                    editor.make_turn(text, [], self._reasoning_field),
                    position,
                    index,
                    MessageState.CONDENSED,
                    has_external_text,
                )
            ]
        call = ToolCall(generate_call_id(get_recall_id(index), self._used_ids), markup.CONDENSED_TOOL_NAME, "{}")
        self._used_ids.add(call.id)
        return [
            SentMessage(
                editor.make_turn("", [call], self._reasoning_field),
                position,
                None,
                MessageState.SYNTHETIC,
                has_external_text,
            ),
            SentMessage(editor.make_result(call, text), position, index, MessageState.CONDENSED, has_external_text),
        ]

    def _list_index_lines(self, index: int) -> list[str]:
        """Return the index lines for the message at `index`. A condensed message contributes its whole index."""
        message = self._sent_messages[index]
        if message.source is None:
            return []
        if message.state is MessageState.CONDENSED:
            return message.source.text.split("\n")
        recall_id = get_recall_id(message.source)
        if output := self._outputs.get(index):
            line = markup.format_result_line(
                recall_id, output.call_info, is_refetch=output.is_refetch, is_repeated=output.is_repeated
            )
            return [line]
        return [markup.format_message_line(recall_id, message.source)]


class _TurnSummarizer:
    """Summarizes turns, latest first, so that each identifier and line is kept at its last occurrence."""

    def __init__(
        self,
        sent_messages: list[SentMessage],
        existing_condensed: Sequence[Turn],
        tracker: IdentifierTracker,
        context: ShapingContext,
        is_brief: bool,
    ) -> None:
        self._sent_messages, self._tracker, self._context, self._is_brief = sent_messages, tracker, context, is_brief
        self._seen_lines: set[str] = set()  # lines in condensed messages
        self._seen_paths: set[str] = set()
        self._is_bound = policy.has_bound_reasoning(sent_messages, context)
        for turn in existing_condensed:
            self._mark_lines_seen(sent_messages[turn.end - 1].entry.text)

    @cached_property
    def _selector(self) -> ExcerptSelector:
        """It scans the whole prompt, so it is built only for the first file read."""
        return ExcerptSelector(self._sent_messages, self._is_bound or policy.has_small_window(self._context))

    def summarize_turn(self, turn: Turn) -> str:
        """Return the model's text, calls and results in `turn`, without content that was already seen."""
        if turn.is_condensed:
            return markup.parse_summary(self._sent_messages[turn.end - 1].entry.text)
        message = self._sent_messages[turn.start]
        original = message.source or message.entry
        outputs = {self._sent_messages[output.index].entry.call_id: output for output in turn.outputs}
        text = message.entry.text
        model_text = (_ANNOUNCEMENT.sub("", text) if len(text) < MAX_NARRATION_CHARS else text).strip()
        lines = [f"You said: {model_text}"] if model_text else []
        self._tracker.mark_seen(model_text)
        for sent_call, call in zip(message.entry.calls, original.calls, strict=True):
            output = outputs.get(sent_call.id)
            if (
                output
                and output.is_repeated
                and not output.is_failure
                and (output.kind in _SUPERSEDED_KINDS or not output.saving_tokens)
            ):
                continue
            call_text = " ".join(
                [f"> {call.name}", *self._format_arguments(call, output.call_info.kind if output else ToolKind.COMMAND)]
            )
            if self._is_brief:
                call_text += f" [shortened; intact via {format_recall_hint(get_recall_id(original), self._context)}]"
            self._tracker.mark_seen(call_text)
            identifier_list = self._tracker.format_unseen(
                "\n".join(text for _, text in list_arguments(call)), QUOTED_ARGUMENT_CHARS
            )
            lines.append(call_text + identifier_list + (self._format_result(output) if output else ""))
        return "\n".join(lines)

    def _format_arguments(self, call: ToolCall, kind: ToolKind) -> Iterator[str]:
        """Yield the arguments of `call`, each truncated to the limit for `kind`."""
        arguments = [(key, _truncate_middle(text, QUOTED_EDIT_CHARS)) for key, text in list_arguments(call)]
        max_chars = {ToolKind.EDIT: QUOTED_EDIT_CHARS, ToolKind.SEARCH: QUOTED_SEARCH_CHARS}.get(
            kind, BOUND_ARGUMENT_CHARS if self._is_bound else QUOTED_ARGUMENT_CHARS
        )
        max_chars = min(max_chars, BRIEF_ARGUMENT_CHARS) if self._is_brief else max_chars
        remaining_chars = 4 * max_chars
        for number, (key, text) in enumerate(arguments):
            if remaining_chars < 0:
                yield "…"
                break
            is_replaced = kind is ToolKind.EDIT and _REPLACED_TEXT_KEY.search(key)
            if (
                is_replaced
                or (key in DESCRIPTION_KEYS and len(arguments) > 1)
                or (key in WORKING_DIRECTORY_KEYS and text in self._seen_paths)
            ):
                continue
            if "\n" not in text:
                formatted = _truncate_middle(self._abbreviate_path(text), max_chars)
            elif number or text.startswith(_PATCH_DELIMITERS):
                formatted = _truncate_middle(self._format_unseen_lines(text), max_chars)
            else:  # the first line of a script names the command, so it is always kept
                first, _, rest = text.partition("\n")
                formatted = _truncate_middle(first + self._format_unseen_lines(rest), max_chars)
            remaining_chars -= len(formatted)
            yield formatted if number == 0 or formatted.startswith("\n") else f"{key}={formatted}"
        if kind is ToolKind.EDIT and not self._is_brief:
            for key, text in arguments:
                if not _REPLACED_TEXT_KEY.search(key):
                    self._mark_lines_seen(text)

    def _format_unseen_lines(self, text: str) -> str:
        """Return `text` without the lines that a patch removes, or that a condensed message already has."""
        lines = text.split("\n")
        if _PATCH_DELIMITERS[1] in text:
            lines = [self._abbreviate_path(line) for line in lines if not line.startswith(("-", *_PATCH_DELIMITERS))]
        return "\n" + "\n".join(stubs.collapse_repeated_lines(lines, self._seen_lines, OMISSION_MARK))

    def _abbreviate_path(self, line: str) -> str:
        """Return `line`, abbreviated if it is a long path that was already written in full."""
        path = _PATH.fullmatch(line)
        if path and line in self._seen_paths:
            return f"{path['heading']}…{path['end']}"
        if path:
            self._seen_paths.add(line)
        return line

    def _mark_lines_seen(self, text: str) -> None:
        self._seen_lines.update(stubs.normalize_lines(_HEADING_OR_REMOVED_LINE.sub("", f"\n{text}")))

    def _format_result(self, output: ToolOutput) -> str:
        """Return `output` quoted if it is short; otherwise its size and recall hint, and an excerpt of a read."""
        message = self._sent_messages[output.index]
        original = message.source or message.entry
        recall_hint, is_edit = (
            format_recall_hint(get_recall_id(original), self._context),
            output.call_info.kind is ToolKind.EDIT,
        )
        is_failure = output.is_failure or (is_edit and has_failed(original.text))
        text = strip_wrapper(original.text).strip("\n")
        if not original.attachments:
            is_confirmation = (
                is_edit and not is_failure and len(text) <= 2 * QUOTED_OUTPUT_CHARS and _EDIT_CONFIRMATION.search(text)
            )
            if is_confirmation or not text.strip():
                return ""
            if len(text) <= QUOTED_OUTPUT_CHARS:
                self._tracker.mark_seen(text)
                return f"\n= {text}"
        excerpt = ""
        if output.kind is ToolKind.READ and not self._is_brief:
            excerpt = "\n".join(self._selector.select_lines(text, output, self._seen_lines))
            self._tracker.mark_seen(excerpt)
            self._mark_lines_seen(excerpt)
        details = stubs.format_details(original.text, self._tracker, is_failure)
        stub = f"{stubs.format_size(original.text, original.attachments)}, {recall_hint}.{details}"
        return f"\n= [excerpt of {stub}]\n{excerpt}" if excerpt else f"\n= [{stub}]"


def _truncate_middle(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} … {text[-max_chars // 2 :]}"
