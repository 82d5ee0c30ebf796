"""The database write that commits a draft: the album's row, its new steps and messages, and its lookup hashes."""

from propcache.api import cached_property

from acsd.shaping.album import (
    Album,
    AlbumMetadata,
    Step,
    compute_first_turn_hash,
    compute_task_hash,
    estimate_memory_bytes,
)
from acsd.shaping.album_state import build_album_state
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Role
from acsd.store import albums, steps
from acsd.store.connection import Connection

MAX_SMALL_STEP_ENTRIES = 500
MAX_SMALL_STEP_BYTES = 2 << 20


class DraftWrite:
    """Its values are serialized on first use, by whichever thread needs them."""

    def __init__(self, album: Album, draft: Draft, metadata: AlbumMetadata) -> None:
        self.album, self.draft, self.metadata = album, draft, metadata
        # It fits one transaction, and its steps can be indexed on the event loop.
        self.is_small = all(map(_is_small_step, draft.steps))

    def serialize_rows(self) -> None:
        """Serialize the values now, so that the transaction only runs SQL."""
        _ = self._album_row, self._serialized_steps, self._lookup_hashes

    def pop_messages(self) -> list[steps.PendingMessage]:
        """Return up to ROW_BATCH_SIZE messages for `store_messages`, and omit them from `store_rows`."""
        messages = self._serialized_steps.messages
        batch = messages[: steps.ROW_BATCH_SIZE]
        del messages[: steps.ROW_BATCH_SIZE]
        return batch

    def store_messages(self, messages: list[steps.PendingMessage], db: Connection) -> None:
        """Store `messages` and the album's row, so that they can be deleted even if no step is ever stored."""
        album = self.album
        state = None if album.steps else build_album_state(album.identity, album.metadata, None, None)
        albums.save_album(db, album, album.metadata, state)
        steps.store_messages(db, album, messages)

    def store_rows(self, db: Connection) -> None:
        albums.save_album_row(db, self._album_row)
        steps.append_steps(db, self.album, self._serialized_steps)
        added_hashes, removed_hashes = self._lookup_hashes
        if added_hashes:
            albums.update_lookup_hashes(db, self.album.id, added_hashes, removed_hashes)

    @cached_property
    def _album_row(self) -> albums.AlbumRow:
        album, draft, metadata = self.album, self.draft, self.metadata
        is_head = draft.step is not None and draft.step.number == metadata.head
        state = build_album_state(album.identity, metadata, draft.step, draft.prompt) if is_head else None
        return albums.build_album_row(album, metadata, state)

    @cached_property
    def _serialized_steps(self) -> steps.SerializedSteps:
        return steps.serialize_steps(self.draft.steps)

    @cached_property
    def _lookup_hashes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes to add, and those to remove."""
        draft, has_unique_id = self.draft, self.album.identity.identifies_one_conversation
        conversation, added_hashes = draft.conversation, []
        if not has_unique_id:
            added_hashes = [
                entry.digest for step in draft.steps for entry in step.uncopied_entries if entry.role is Role.MODEL
            ]
        if any(step.shared_entry_count <= (conversation.first_turn_index or 0) for step in draft.steps):
            if first_turn_hash := compute_first_turn_hash(conversation):
                return [*added_hashes, first_turn_hash], [compute_task_hash(conversation)]
            if not has_unique_id:
                added_hashes.append(compute_task_hash(conversation))
        return added_hashes, []


def _is_small_step(step: Step) -> bool:
    entries = step.uncopied_entries + [message.entry for message in step.uncopied_messages]
    return len(step.entries) <= MAX_SMALL_STEP_ENTRIES and estimate_memory_bytes(entries) <= MAX_SMALL_STEP_BYTES
