"""Finds the albums of a session's side calls: titles, summaries and sub-agents that were sent with no session id.

Nothing but their text links them to the session. They quote it, so `acsd forget` must delete them too.
"""

import re
from collections.abc import Iterator, Sequence

from acsd.recall import quotation
from acsd.recall.reminder import strip_client_notices
from acsd.shaping import clients
from acsd.shaping.entry import Role
from acsd.store import deletion, history
from acsd.store.connection import Connection
from acsd.store.history import StoredMessage

# A side call is made within this interval of its session's calls.
MAX_GAP_SECONDS = 3600

_TITLE_REQUEST = re.compile(r"\b(?:title|topic|slug)\b|标题", re.IGNORECASE)


def find_side_call_albums(db: Connection, album_ids: Sequence[str]) -> list[str]:
    """Return the ids of the unnamed albums that quote a message of `album_ids`."""
    candidate_ids = deletion.list_side_call_candidates(db, album_ids, MAX_GAP_SECONDS)
    if not candidate_ids:
        return []
    heads: quotation.HeadIndex[bytes] = quotation.HeadIndex()
    for message in history.iter_original_messages(db, album_ids):
        for text in _iter_quotable_texts(message):
            heads.add_text(text, message.id)
    return [album_id for album_id in candidate_ids if _has_quotation(db, album_id, heads)]


def _has_quotation(db: Connection, album_id: str, heads: quotation.HeadIndex[bytes]) -> bool:
    messages = list(history.iter_original_messages(db, [album_id]))
    system_texts, user_texts = (
        {message.id: message.parse_entry().text for message in messages if message.role == role}
        for role in (Role.SYSTEM, Role.USER)
    )
    is_title_call = any(map(_is_title_prompt, (system_texts | user_texts).values()))
    for message_id, text in (system_texts | user_texts if is_title_call else user_texts).items():
        normalized_text = quotation.normalize_words(text)
        source_ids = set(heads.find_keys(normalized_text))
        if len(user_texts) > 1 and not is_title_call:
            source_ids.discard(message_id)  # unrelated calls may share a message, such as a project's instructions
        for source in (source for key in source_ids for source in history.find_by_id_prefix(db, key.hex())):
            allow_partial = is_title_call and source.role == Role.USER
            if any(quotation.is_quoted(part, normalized_text, allow_partial) for part in _iter_quotable_texts(source)):
                return True
    return False


def _is_title_prompt(text: str) -> bool:
    return bool(_TITLE_REQUEST.search(text[:300])) or clients.has_phrase_near_start(text, clients.TITLE_PHRASES)


def _iter_quotable_texts(message: StoredMessage) -> Iterator[str]:
    """Yield the text of `message` and its tool calls' string arguments, one of which may be a sub-agent's task."""
    if message.role not in (Role.USER, Role.MODEL, Role.RESULT):
        return
    entry = message.parse_entry()
    yield strip_client_notices(entry.text) if entry.role is Role.USER else entry.text
    for call in entry.calls:
        if isinstance(call.parsed, dict):
            yield from (value for value in call.parsed.values() if isinstance(value, str))
