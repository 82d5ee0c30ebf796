"""Build automatic recall's reminders. They quote content that acsd trimmed, never content that the user undid."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from acsd.recall.passages import sanitize_text, truncate_text
from acsd.recall.redaction import redact_secrets
from acsd.shaping import clients
from acsd.shaping.album import Event, Match
from acsd.shaping.conversation import Conversation, MessageState
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming import markup

MAX_QUERY_CHARS = 4000
MAX_SOURCE_CHARS = 200

# Clients add notices to the user's message, in tags such as <system-reminder> and <turn_aborted>.
_CLIENT_NOTICE = re.compile(r"^<(?!user_)([a-z]+[_-][a-z_-]+)>.*?(?:</\1>|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Snippet:
    """A retrieved text, and a description of where it came from."""

    source: str
    text: str


@dataclass(frozen=True)
class Visibility:
    """The ids of the conversation's messages that the prompt contains in full, and of those that it does not."""

    visible_ids: set[bytes]
    hidden_ids: set[bytes]
    previous_reminders: str  # the text of the reminders on earlier turns


def compute_visibility(match: Match, conversation: Conversation) -> Visibility:
    sent_messages = (
        [message for message in match.branch.prompt.sent_messages if message.position < match.depth]
        if match.branch
        else []
    )
    visible_ids = {
        message.source.id for message in sent_messages if message.source and message.state is MessageState.FULL
    }
    visible_ids.update(entry.id for entry in conversation.entries[match.depth :])
    annotated_texts = [
        message.entry.text for message in sent_messages if message.has_external_text and message.entry.role is Role.USER
    ]
    reminders = "\n".join(map(markup.parse_reminder, annotated_texts))
    return Visibility(visible_ids, {entry.id for entry in _collect_history(match)} - visible_ids, reminders)


def strip_client_notices(text: str) -> str:
    """Return the `text` of a user message without what the client added to it."""
    return _CLIENT_NOTICE.sub("", clients.strip_decorations(text)).strip()


def extract_user_text(turn: Entry) -> str:
    """Return the end of the user's text in `turn`, redacted and without client notices, as a retriever's query."""
    text = strip_client_notices(turn.text)
    return redact_secrets(sanitize_text(text[-8 * MAX_QUERY_CHARS :]))[-MAX_QUERY_CHARS:]


def format_reminder(snippets: Sequence[Snippet], visibility: Visibility, max_count: int, max_chars: int) -> str:
    """Format up to `max_count` new snippets of up to `max_chars` each. Return "" if there are none.

    Each text is a JSON string, so that it cannot be mistaken for the user's own text.
    """
    lines: dict[str, str] = {}
    for snippet in snippets:
        text = json.dumps(truncate_text(sanitize_text(snippet.text), max_chars), ensure_ascii=False)
        if snippet.text.strip() and text not in visibility.previous_reminders:
            lines.setdefault(
                text, f"- {truncate_text(' '.join(sanitize_text(snippet.source).split()), MAX_SOURCE_CHARS)}: {text}"
            )
    return markup.format_reminder(list(lines.values())[:max_count]) if lines else ""


def _collect_history(match: Match) -> list[Entry]:
    """Return the entries on the request's branch, including those from before each compaction."""
    entries: list[Entry] = []
    step, end = match.branch.step if match.branch else None, match.depth
    while step:
        entries += step.entries[: max(0, end - step.shared_entry_count)]
        end = sys.maxsize if step.event is Event.COMPACTION else min(end, step.shared_entry_count)
        step = step.parent
    return entries
