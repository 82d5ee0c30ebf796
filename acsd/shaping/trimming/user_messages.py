"""Tell the user's own messages from the other content that clients send in the user role."""

import re

from acsd.shaping import clients
from acsd.shaping.conversation import Conversation, MessageState, SentMessage
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming.tool_kinds import ToolKind, classify_call, has_user_feedback

MAX_REMINDER_CHARS = 20_000

_REMINDERS = re.compile(r"(?:\s*<system-reminder>(?>.*?</system-reminder>))+\s*", re.DOTALL)


def is_reminder(entry: Entry) -> bool:
    """Return True if `entry` has only a client's system reminders, with no text from the user."""
    if len(entry.text) >= MAX_REMINDER_CHARS or entry.attachments:
        return False
    return _REMINDERS.fullmatch(entry.text) is not None and not has_user_feedback(entry.text)


def has_user_just_spoken(conversation: Conversation) -> bool:
    """Return whether a message from the user follows the model's last turn.

    After tool results, only the user's own text counts: clients put skills, images and notifications there too.
    """
    index = conversation.last_turn_index
    if index is None:
        return False
    calls = conversation.entries[index].calls
    entries = [
        entry for entry in conversation.entries[index + 1 :] if entry.role is Role.USER and not is_reminder(entry)
    ]
    if not calls:
        return bool(entries)
    has_user_text = any(not entry.attachments and clients.extract_user_text(entry.text) for entry in entries)
    return has_user_text and all(classify_call(call).kind is not ToolKind.INSTRUCTION for call in calls)


def find_newest_user_indexes(sent_messages: list[SentMessage]) -> set[int]:
    """Return the indexes of the user's newest message, which no trim may alter.

    These are the user messages that opened the current turn, and the last ones that followed tool results since.
    """
    opening: list[int] = []
    latest: list[int] = []
    run: list[int] = []
    follows_calls = False
    for index, message in enumerate(sent_messages):
        entry = message.entry
        if entry.role is Role.MODEL:
            run, follows_calls = [], bool(entry.calls)
        elif entry.role is Role.USER and message.state is not MessageState.SYNTHETIC and not is_reminder(entry):
            run.append(index)
            latest, opening = run, opening if follows_calls else run
    return {*opening, *latest}
