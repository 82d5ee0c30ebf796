"""Builds the prompt that carries earlier turns past a compaction: those turns, the summary, then what is new."""

from dataclasses import replace
from itertools import pairwise

from acsd.shaping.compaction import CompactionLink, SummaryMatch
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Conversation, MessageState, SentMessage, wrap_entries
from acsd.shaping.entry import Entry, Role
from acsd.shaping.repair import select_reasoning_field

COMPACTION_NOTICE = "[The conversation was compacted at this point.]"


def merge_histories(link: CompactionLink, conversation: Conversation, summary_match: SummaryMatch) -> list[SentMessage]:
    """Return the sent messages of the summarized branch, merged with the request's entries that it lacks."""
    entries, tail, end = conversation.entries, link.tail, link.end
    retained = range(tail.branch_start, min(end, tail.branch_start + tail.length))
    offset = tail.request_start - tail.branch_start

    def remap_message(message: SentMessage) -> SentMessage:
        if message.position in retained and not message.has_external_text:
            return replace(
                message, position=message.position + offset, has_external_text=message.state is MessageState.CONDENSED
            )
        if (
            retained
            and message.position >= retained.stop
            and message.entry.role is Role.RESULT
            and not message.has_external_text
        ):
            # A result of the last retained turn. A result in the request overrides it.
            return replace(
                message, position=retained[-1] + offset, state=MessageState.PLACEHOLDER, has_external_text=True
            )
        return replace(message, position=summary_match.position, has_external_text=True)

    branch_messages = [remap_message(message) for message in link.branch.prompt.sent_messages if message.position < end]
    sent_positions = {position + offset for position in retained} | _find_retained_head(
        link.branch.entries[:end], entries[: summary_match.position]
    )
    new_messages = [message for message in wrap_entries(entries) if message.position not in sent_positions]
    before_tail = [message for message in new_messages if not retained or message.position < tail.request_start]
    after_tail, insert_index = new_messages[len(before_tail) :], len(branch_messages)
    if retained and all(message.entry.role in (Role.SYSTEM, Role.RESULT) for message in after_tail):
        # No new turn follows the summary, so insert it before the last model turn, whose results must stay last.
        insert_index = max(
            (index for index, message in enumerate(branch_messages) if message.is_turn), default=insert_index
        )
    return [*_join_messages(branch_messages[:insert_index], before_tail), *branch_messages[insert_index:], *after_tail]


def _find_retained_head(branch_entries: list[Entry], head: list[Entry]) -> set[int]:
    """Return the indexes of the entries in `head` that also occur in `branch_entries`, in the same order."""
    digests, start, positions = [entry.digest for entry in branch_entries], 0, set()
    for position, entry in enumerate(head):
        if entry.digest in digests[start:]:
            start = digests.index(entry.digest, start) + 1
            positions.add(position)
    return positions


def _join_messages(first: list[SentMessage], second: list[SentMessage]) -> list[SentMessage]:
    """Concatenate `first` and `second`, moving trailing system messages after the leading user messages of `second`.

    Some providers accept a system message in the history only after a user message.
    """
    end = len(first)
    while end and first[end - 1].entry.role is Role.SYSTEM:
        end -= 1
    user_count = next(
        (index for index, message in enumerate(second) if message.entry.role is not Role.USER), len(second)
    )
    return [*first[:end], *second[:user_count], *first[end:], *second[user_count:]]


def restore_alternation(
    sent_messages: list[SentMessage], conversation: Conversation, context: ShapingContext
) -> list[SentMessage]:
    """Insert a notice of the other role before each message that repeats a role, if `conversation` repeats none.

    Some chat templates require user and model messages to alternate, not counting tool calls and results.
    """
    roles = [entry.role for entry in conversation.entries if _must_alternate(entry)]
    if any(first is second for first, second in pairwise(roles)):
        return sent_messages
    result: list[SentMessage] = []
    previous_role = None
    for message in sent_messages:
        if _must_alternate(message.entry):
            if message.entry.role is previous_role:
                notice = (
                    context.editor.make_turn(COMPACTION_NOTICE, [], select_reasoning_field(sent_messages, context))
                    if previous_role is Role.USER
                    else context.editor.make_user_message(COMPACTION_NOTICE)
                )
                result.append(SentMessage(notice, message.position, state=MessageState.SYNTHETIC))
            previous_role = message.entry.role
        result.append(message)
    return result


def _must_alternate(entry: Entry) -> bool:
    return entry.role is Role.USER or (entry.role is Role.MODEL and not entry.calls)
