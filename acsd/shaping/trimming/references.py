"""Keep a result usable when a later result only refers to it, such as "File unchanged since last read".

The client does not know that acsd archived the earlier result, so reading the file again would not bring it back.
"""

from dataclasses import replace

from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Conversation, MessageState, SentMessage
from acsd.shaping.entry import Entry, Role, ToolCall
from acsd.shaping.trimming.stubs import format_recall_hint, get_recall_id
from acsd.shaping.trimming.tool_kinds import classify_call, is_reference, select_referenced

_NOTE_PREFIX = "[acsd archived the earlier result that this refers to"


def restore_referenced_results(
    sent_messages: list[SentMessage], start: int, conversation: Conversation, context: ShapingContext
) -> list[SentMessage]:
    """Append the archived result that it refers to, to each reference at client position `start` or later."""
    return _annotate_references(sent_messages, start, conversation, context, includes_text=True)


def add_recall_hints(
    sent_messages: list[SentMessage], start: int, conversation: Conversation, context: ShapingContext
) -> list[SentMessage]:
    """Like `restore_referenced_results`, but append only a recall hint. A trim uses this, to stay within its limit."""
    return _annotate_references(sent_messages, start, conversation, context, includes_text=False)


def _annotate_references(
    sent_messages: list[SentMessage],
    start: int,
    conversation: Conversation,
    context: ShapingContext,
    includes_text: bool,
) -> list[SentMessage]:
    first_index = len(sent_messages)
    while first_index and sent_messages[first_index - 1].position >= start:
        first_index -= 1
    result = sent_messages
    for index, message in enumerate(sent_messages[first_index:], first_index):
        entry = message.entry
        is_original = message.state is MessageState.FULL and not message.has_external_text
        if entry.role is not Role.RESULT or not is_original or not is_reference(entry) or _NOTE_PREFIX in entry.text:
            continue
        referenced = _find_referenced_result(conversation.entries[: message.position + 1])
        if referenced is None or _is_visible(referenced, result):
            continue
        if includes_text and not referenced.attachments:
            note = f"{_NOTE_PREFIX}. It was:]\n{referenced.text}"
        else:
            note = f"{_NOTE_PREFIX}; intact via {format_recall_hint(get_recall_id(referenced), context)}]"
        result = [
            *result[:index],
            replace(message, entry=context.editor.append_note(entry, note)),
            *result[index + 1 :],
        ]
    return result


def _find_referenced_result(entries: list[Entry]) -> Entry | None:
    """Return the earlier result that the last of `entries` refers to, or None if there is none."""
    calls: dict[str, ToolCall] = {}
    results: list[tuple[ToolCall, Entry]] = []
    for entry in entries:
        calls.update((call.id, call) for call in entry.calls)
        if entry.role is Role.RESULT and entry.call_id in calls:
            results.append((calls[entry.call_id], entry))
    if not results or results[-1][1] is not entries[-1]:
        return None
    call = results.pop()[0]
    earlier = [
        (classify_call(earlier_call), entry)
        for earlier_call, entry in results
        if earlier_call.name == call.name and not is_reference(entry)
    ]
    return select_referenced(classify_call(call), earlier)


def _is_visible(original: Entry, sent_messages: list[SentMessage]) -> bool:
    return any(
        message.state is MessageState.FULL
        and message.entry.attachments >= original.attachments
        and original.text in message.entry.text
        and (not original.attachments or message.entry.rest == original.rest)
        for message in sent_messages
    )
