"""An album's steps and the messages that they refer to. Stored steps are immutable."""

from collections.abc import Sequence
from dataclasses import replace
from sqlite3 import Row
from typing import NamedTuple

from acsd.shaping.album import Album, Event, Step
from acsd.shaping.conversation import MessageState, Preamble
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming import markup
from acsd.store.connection import Connection
from acsd.store.step_format import decode_change, encode_change, has_new_preamble
from acsd.wire import DIALECTS

MIN_RECALL_ID_CHARS = 6
# Every reply waits for the single connection, so a long history is read and written in short transactions.
ROW_BATCH_SIZE = 100


class PendingMessage(NamedTuple):
    """A message to store and link to an album."""

    entry: Entry
    is_original: bool  # False for a stub or a repaired message


class SerializedSteps(NamedTuple):
    """Steps in their stored format, with the messages that they refer to."""

    messages: list[PendingMessage]
    changes: list[tuple[Step, bytes]]


def serialize_steps(steps: Sequence[Step]) -> SerializedSteps:
    """Serialize `steps` for `append_steps`. This is slow for a long history, so it runs without a connection."""
    messages: dict[bytes, PendingMessage] = {}
    changes = []
    for step in steps:
        preamble = [*step.preamble.system, *step.preamble.tools] if has_new_preamble(step) else []
        sent_messages = step.uncopied_messages
        originals = [*step.uncopied_entries, *preamble, *(sent.source for sent in sent_messages if sent.source)]
        step_messages = {sent.entry.id: PendingMessage(sent.entry, False) for sent in sent_messages}
        step_messages |= {entry.id: PendingMessage(entry, True) for entry in originals}
        messages |= {key: message for key, message in step_messages.items() if key not in messages}
        changes.append((step, encode_change(step)))
    # Sorted by id, a batch of messages touches only a few pages of each index.
    return SerializedSteps([messages[key] for key in sorted(messages)], changes)


def store_messages(db: Connection, album: Album, messages: Sequence[PendingMessage]) -> None:
    """Link `messages` to `album`, and insert those that are not yet stored."""
    for entry, is_original in messages:
        link = db.execute("INSERT OR IGNORE INTO album_messages VALUES (?, ?, ?)", (album.id, entry.id, is_original))
        if link.rowcount:
            row = (entry.id, album.api, entry.role, entry.tokens, entry.raw)
            db.execute("INSERT OR IGNORE INTO messages VALUES (NULL, ?, ?, ?, ?, ?)", row)


def append_steps(db: Connection, album: Album, serialized: SerializedSteps) -> None:
    """Store `serialized` in `album`. Raise LookupError if the preceding step is not stored."""
    if serialized.changes and (first_number := serialized.changes[0][0].number):
        previous_step = db.execute("SELECT 1 FROM steps WHERE album = ? AND number = ?", (album.id, first_number - 1))
        if not previous_step.fetchone():
            raise LookupError(
                f"cannot append step {first_number} to album {album.id}: the preceding step is not stored"
            )
    store_messages(db, album, serialized.messages)
    for step, change in serialized.changes:
        if step.event is Event.FORK:
            _link_condensed_originals(db, album, step)
        parent, model = step.parent and step.parent.number, step.model.encode(errors="surrogatepass")
        db.execute(
            "INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?)",
            (album.id, step.number, parent, step.created_at, model, step.event, change),
        )


def fetch_steps(db: Connection, album_id: str, after: Row | None) -> list[Row]:
    """Return the next ROW_BATCH_SIZE steps of `album_id` that follow the row `after`."""
    query = f"SELECT * FROM steps WHERE album = ? AND number > ? ORDER BY number LIMIT {ROW_BATCH_SIZE}"
    return db.execute(query, (album_id, after["number"] if after else -1)).fetchall()


def fetch_messages(db: Connection, album_id: str, after: Row | None) -> list[Row]:
    """Return the next ROW_BATCH_SIZE messages of `album_id` that follow the row `after`."""
    query = f"""SELECT messages.* FROM album_messages JOIN messages ON id = message
                WHERE album = ? AND message > ? ORDER BY message LIMIT {ROW_BATCH_SIZE}"""
    return db.execute(query, (album_id, after["id"] if after else b"")).fetchall()


def restore_steps(album: Album, steps: list[Row], messages: list[Row]) -> None:
    """Add the fetched `steps` to the empty `album`. This is slow for a long history, and needs no connection."""
    entries = {row["id"].hex(): restore_entry(row, album.api) for row in messages}
    for row in steps:
        change = decode_change(row["change"])
        parent = None if row["parent"] is None else album.steps[row["parent"]]
        copied_range = change.copied_range
        if parent and copied_range:
            change = change.expand_copied_range([entry.id.hex() for entry in album.get_branch(parent).entries])
        if change.preamble:
            preamble = Preamble(*(tuple(entries[key] for key in ids) for ids in change.preamble))
        else:
            preamble = album.steps[row["parent"]].preamble
        album.add_step(
            Step(
                number=row["number"],
                parent=parent,
                shared_entry_count=change.shared_entry_count,
                entries=[entries[key] for key in change.entry_ids],
                shared_message_count=change.shared_message_count,
                sent_messages=[record.resolve_entries(entries) for record in change.sent_records],
                preamble=preamble,
                anchor=change.anchor,
                model=row["model"].decode(errors="surrogatepass"),
                created_at=row["made_at"],
                event=Event(row["event"]) if row["event"] else None,
                copied_range=copied_range,
            )
        )


def restore_entry(message: Row, api: str) -> Entry:
    return replace(
        DIALECTS[api].restore_entry(Role(message["role"]), message["raw"]), precomputed_tokens=message["tokens"]
    )


def get_id_range(recall_id: str) -> list[bytes]:
    """Return the minimum and maximum message id that start with `recall_id`."""
    return [bytes.fromhex(recall_id.ljust(32, digit)) for digit in "0f"]


def _link_condensed_originals(db: Connection, album: Album, step: Step) -> None:
    """Link the originals of inherited condensed messages to `album`, so that they outlive the fork's source album."""
    indexes = [
        sent_message.source.text
        for sent_message in step.sent_messages
        if sent_message.state is MessageState.CONDENSED and sent_message.source
    ]
    recall_ids = [recall_id for index in indexes for recall_id in markup.list_index_ids(index)]
    db.executemany(
        "INSERT OR IGNORE INTO album_messages SELECT ?, id, 1 FROM messages WHERE id BETWEEN ? AND ?",
        [(album.id, *get_id_range(recall_id)) for recall_id in recall_ids],
    )
