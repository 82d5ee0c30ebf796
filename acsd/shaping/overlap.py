"""Finds the entries that a request repeats from the previous one at other indexes, so that they are held only once.

A client that sends a sliding window, or changes an early message on each call, starts a new branch with every request.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from acsd.shaping.album import Branch, CopiedRange
from acsd.shaping.conversation import Conversation, Prompt, SentMessage, identifies_conversation
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Entry

MIN_OVERLAP_LENGTH = 6


class _Overlap(NamedTuple):
    """Consecutive entries that two histories have in common."""

    start: int = 0
    previous_start: int = 0
    length: int = 0


def reference_head(current: Draft, head: Branch | None) -> Draft:
    """Return `current` with its step rebased onto `head`, if that has a long run of its new entries.

    The bytes of the prompt do not change.
    """
    if head is None or len(current.steps) != 1 or len((step := current.steps[0]).entries) < MIN_OVERLAP_LENGTH:
        return current
    entry_count, message_count, sent_messages = (
        step.shared_entry_count,
        step.shared_message_count,
        step.sent_messages[:],
    )
    base_entries = current.base.entries if current.base else []
    if step.event or (head.entries[:entry_count], head.prompt.sent_messages[:message_count]) != (
        base_entries[:entry_count],
        current.prompt.sent_messages[:message_count],
    ):
        return current
    # None for a message that was edited or inserted, which ends a run.
    ids = [message.entry.id if _is_unmodified(message, current.conversation) else None for message in sent_messages]
    start, previous_start, length = _find_overlap(ids, head.entries[entry_count:])
    positions = [message.position for message in sent_messages[start : start + length]]
    if length < MIN_OVERLAP_LENGTH or positions != list(range(positions[0], positions[0] + length)):
        return current
    copied_range = CopiedRange(positions[0] - entry_count, start, entry_count + previous_start, length)
    if copied_range.entry_index < 0:
        return current
    entries, copies = step.entries[:], head.entries[copied_range.parent_index :][:length]
    entries[copied_range.entry_index : copied_range.entry_index + length] = copies
    sent_messages[start : start + length] = map(SentMessage, copies, positions, copies)
    is_same_preamble = step.preamble.raw_entries == head.prompt.preamble.raw_entries
    preamble = head.prompt.preamble if is_same_preamble else step.preamble
    step = replace(
        step,
        parent=head.step,
        entries=entries,
        sent_messages=sent_messages,
        preamble=preamble,
        copied_range=copied_range,
    )
    prompt = Prompt(preamble, current.prompt.sent_messages[:message_count] + sent_messages)
    return replace(current, prompt=prompt, steps=(step,))


def continues_branch(conversation: Conversation, branch: Branch) -> bool:
    """Return whether `conversation` has the last entries of `branch`, enough to identify it, and then new ones."""
    entries = conversation.entries
    start, previous_start, length = _find_overlap([entry.id for entry in entries], branch.entries)
    return (
        length >= MIN_OVERLAP_LENGTH
        and previous_start + length == len(branch.entries)
        and start + length < len(entries)
        and identifies_conversation(entries[start : start + length], min_turn_count=2)
    )


def _is_unmodified(message: SentMessage, conversation: Conversation) -> bool:
    return message.entry is conversation.entries[message.position] and message.is_original


def _find_overlap(ids: Sequence[bytes | None], previous_entries: list[Entry]) -> _Overlap:
    """Return the longest run of `ids` in `previous_entries`, trying only the first occurrence of each id."""
    previous_ids: list[bytes | None] = [entry.id for entry in previous_entries]
    indexes_by_id = {key: index for index, key in reversed(list(enumerate(previous_ids)))}
    longest, start = _Overlap(), 0
    while start < len(ids):
        previous_start, length = indexes_by_id.get(ids[start], len(previous_ids)), 0
        limit = min(len(ids) - start, len(previous_ids) - previous_start)
        while length < limit and ids[start + length] == previous_ids[previous_start + length]:
            length += 1
        if length > longest.length:
            longest = _Overlap(start, previous_start, length)
        start += length or 1
    return longest
