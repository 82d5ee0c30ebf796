"""Finds a request's album, in memory or in the store, and commits its steps."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from acsd.config.schema import Config
from acsd.faults import Faults
from acsd.history.draft_write import DraftWrite
from acsd.lru import Lru, WorkingSetCache
from acsd.shaping import compaction, overlap, recap
from acsd.shaping.album import (
    Album,
    AnsweredCall,
    Step,
    compute_first_turn_hash,
    compute_task_hash,
    estimate_memory_bytes,
)
from acsd.shaping.album_state import AlbumState
from acsd.shaping.compaction import Summary
from acsd.shaping.conversation import Conversation
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Entry, Role
from acsd.shaping.identity import Identity, Lane
from acsd.store import albums, ledger, steps
from acsd.store.connection import Connection, Row
from acsd.store.databases import Databases
from acsd.tasks import defer_cancellation, run_in_worker

ALBUM_CACHE_BYTES = 32 << 20
MAX_ALBUM_CACHE_BYTES = 256 << 20
MAX_ALBUM_BYTES = 32 << 20
ALBUM_OVERHEAD_BYTES = 4_000
MAX_CACHED_ALBUM_IDS = 10_000
MAX_CACHED_SUMMARIES = 64
MAX_CANDIDATES = 4

T = TypeVar("T")


class AlbumRepository:
    """The cache of loaded albums, and the only writer of their steps."""

    def __init__(self, databases: Databases, summaries: list[Summary], faults: Faults) -> None:
        self.database, self._ledger, self._faults = databases.albums, databases.ledger, faults
        self.summaries = deque(summaries, maxlen=MAX_CACHED_SUMMARIES)  # newest first
        self._cache: WorkingSetCache[str, Album] = WorkingSetCache(ALBUM_CACHE_BYTES, MAX_ALBUM_CACHE_BYTES)
        # An album that a call still holds must not be loaded a second time.
        self._loaded_albums: WeakValueDictionary[str, Album] = WeakValueDictionary()
        self._album_ids: Lru[Hashable, str] = Lru(MAX_CACHED_ALBUM_IDS)
        self._locks: WeakKeyDictionary[Album, asyncio.Lock] = WeakKeyDictionary()
        self._predecessor_ids: WeakKeyDictionary[Album, str] = WeakKeyDictionary()  # until an album's first commit
        self._lookup_lock = asyncio.Lock()

    @classmethod
    async def open(cls, databases: Databases, faults: Faults) -> "AlbumRepository":
        return cls(databases, await databases.albums.run(albums.list_latest_summaries, MAX_CACHED_SUMMARIES), faults)

    def is_loaded(self, album: Album) -> bool:
        """Return False once `album` has been reset, deleted or replaced, or was evicted after a failed write."""
        return self._loaded_albums.get(album.id) is album

    def get_lock(self, album: Album) -> asyncio.Lock:
        """Return the lock that a caller holds from reading `album` until committing to it."""
        return self._locks.get(album) or self._locks.setdefault(album, asyncio.Lock())

    def list_cached_albums(self) -> list[Album]:
        return self._cache.values()

    async def find_album(self, api: str, identity: Identity, conversation: Conversation, now: float) -> Album:
        """Return the album that the request continues, or a new empty one."""
        has_unique_id = identity.identifies_one_conversation
        first_turn_hash = None if has_unique_id else compute_first_turn_hash(conversation)
        cache_key = api, identity.credential, identity.lane, identity.session_key, identity.task_id, first_turn_hash
        album = self._get_recent_album(cache_key, identity)
        if album and not self._needs_rollover(album, identity, conversation):
            return album
        async with self._lookup_lock:
            album = self._get_recent_album(cache_key, identity)
            if not album and has_unique_id:
                album_id = await self.database.run(albums.find_by_identity, api, identity)
                album = await self._load_album(album_id) if album_id else None
            elif not album:
                album = await self._find_by_content(api, identity, conversation)
            if album is None or self._needs_rollover(album, identity, conversation):
                predecessor, album = album, albums.create_album(api, identity, now)
                self._loaded_albums[album.id] = album
                if predecessor:
                    album.continue_metadata(predecessor.metadata)
                    self._predecessor_ids[album] = predecessor.id
            if has_unique_id or first_turn_hash:
                self._album_ids.put(cache_key, album.id)
            return album

    async def find_fork_sources(self, album: Album, conversation: Conversation) -> list[Album]:
        """Return the albums other than `album` from which `conversation` may have been copied."""
        if (first_turn_hash := compute_first_turn_hash(conversation)) is None:
            return []
        async with self._lookup_lock:
            sources = await self._find_by_lookup_hash(album.api, album.identity, [first_turn_hash], only_peers=False)
        return [source for source in sources if source is not album]

    async def commit_draft(
        self, album: Album, identity: Identity, draft: Draft, head: int | None, now: float
    ) -> DraftWrite:
        """Store the steps of `draft` and add them to `album`. Rewritten messages are committed before this returns.

        An append-only draft is written while its call is in flight. If that write fails, the next request contains
        the same messages again. A cancellation never leaves `album` half updated.
        """
        self._check_loaded(album)
        album.complete_identity(identity)
        if draft.compaction_tokens:
            album.record_compaction_size(draft.compaction_tokens)
        write = DraftWrite(album, draft, album.build_next_metadata(head, now))
        if write.is_small and draft.is_append_only:
            self.database.schedule_write(write.store_rows, partial(self._evict_after_write_error, album))
            self._advance_album(write, draft.steps)
        else:
            await defer_cancellation(self._write_and_advance(write))
        return write

    async def save_metadata(self, album: Album) -> None:
        self._check_loaded(album)
        await self.database.write(partial(albums.save_album, album=album, metadata=album.metadata))

    async def add_summary(self, summary: Summary) -> None:
        if summary.album_id in self._loaded_albums:
            self.summaries.appendleft(summary)
            await self.database.run(albums.add_summary, summary)

    async def build_hook_recap(self, session_id: str, config: Config) -> str:
        """Return the recap for the client of `session_id` to add after its compaction.

        It is empty unless the session is a Claude sign-in, whose prompts acsd does not change.
        """
        settings = config.sessions
        if config.mode == "observe" or settings.shape_claude_subscriptions or not settings.keep_after_compaction:
            return ""
        async with self._lookup_lock:
            album_id = await self.database.run(albums.find_by_session_id, session_id)
            album = await self._load_album(album_id) if album_id else None
        if album is None or album.metadata.subscription != "claude":
            return ""
        async with self.get_lock(album):
            summaries = await self.database.run(albums.list_latest_summaries, MAX_CACHED_SUMMARIES)
            return await run_in_worker(partial(recap.build_hook_recap, album, summaries), 0)

    async def reset_albums(self, session: str | None, all_sessions: bool, now: float) -> AlbumState | None:
        return await self.remove_albums(lambda db: albums.reset_session(db, session, all_sessions, now))

    async def remove_albums(self, change: Callable[[Connection], tuple[list[str], T]]) -> T:
        """Run `change`, which retires or deletes albums and returns their ids, and evict those albums from memory."""
        async with self._lookup_lock:
            album_ids, result = await self.database.run(change)
            for album_id in album_ids:
                self._evict_album(album_id)
            self._album_ids = Lru(MAX_CACHED_ALBUM_IDS)
            summaries = await self.database.run(albums.list_latest_summaries, MAX_CACHED_SUMMARIES)
            self.summaries = deque(summaries, maxlen=MAX_CACHED_SUMMARIES)
            return result

    def evict_idle_sub_agents(self, idle_since: float) -> None:
        """Evict the sub-agent albums last used before `idle_since` from memory. They are reloaded on demand."""
        for album in self._cache.values():
            if album.identity.lane is not Lane.MAIN and album.metadata.used_at < idle_since:
                self._cache.discard(album.id)

    def _needs_rollover(self, album: Album, identity: Identity, conversation: Conversation) -> bool:
        """Return whether `album` is so large, from inactive branches, that the session must continue in a new one.

        The new album inherits the active branch as a fork does.
        """
        if album.size_bytes < MAX_ALBUM_BYTES or album.size_bytes < 3 * estimate_memory_bytes(conversation.entries):
            return False
        match = album.match_prefix(conversation)
        if match.branch and album.size_bytes < 3 * estimate_memory_bytes(
            [sent_message.entry for sent_message in match.branch.prompt.sent_messages]
        ):
            return False
        is_compacting = compaction.is_summary_request(conversation) or compaction.find_summary(
            conversation, match.depth, identity, self.summaries
        )
        return not is_compacting

    def _get_recent_album(self, cache_key: Hashable, identity: Identity) -> Album | None:
        """Return the loaded album that was last found for `cache_key`, unless it conflicts with `identity`."""
        album = self._loaded_albums.get(self._album_ids.get(cache_key) or "")
        return None if album is None or album.identity.conflicts_with(identity) else album

    async def _find_by_content(self, api: str, identity: Identity, conversation: Conversation) -> Album | None:
        """Return the album with the first turn of `conversation`, with its first call, or with its last entries."""
        if first_turn_hash := compute_first_turn_hash(conversation):
            if matches := await self._find_by_lookup_hash(api, identity, [first_turn_hash], limit=1):
                return matches[0]
            candidates = await self._find_by_lookup_hash(api, identity, [compute_task_hash(conversation)])
            if first_call_album := _find_first_call_album(candidates, conversation):
                return first_call_album
        summary_match = compaction.find_summary(conversation, 0, identity, self.summaries)
        if summary_match is None:
            return await self._find_by_overlap(api, identity, conversation)
        turn_digests = [turn.digest for turn in compaction.select_tail_turns(conversation, summary_match)]
        tail_albums = await self._find_by_lookup_hash(api, identity, turn_digests) if turn_digests else []
        linked = [album for album in tail_albums if compaction.find_link(album, conversation, summary_match, False)]
        summarized_ids = {reply.album_id for reply in summary_match.replies}
        linked = [album for album in linked if album.id in summarized_ids] or linked
        return linked[0] if len(linked) == 1 else None

    async def _find_by_overlap(self, api: str, identity: Identity, conversation: Conversation) -> Album | None:
        """Return the album whose head `conversation` continues, although it starts with other entries."""
        turns = [entry for entry in conversation.entries if entry.role is Role.MODEL][-MAX_CANDIDATES:-1]
        if not turns or len(conversation.entries) <= overlap.MIN_OVERLAP_LENGTH:
            return None
        candidates = await self._find_by_lookup_hash(api, identity, [turn.digest for turn in turns])
        matches = [album for album in candidates if album.head and overlap.continues_branch(conversation, album.head)]
        return matches[0] if len(matches) == 1 else None

    async def _find_by_lookup_hash(
        self, api: str, identity: Identity, hashes: list[bytes], only_peers: bool = True, limit: int = MAX_CANDIDATES
    ) -> list[Album]:
        ids = await self.database.run(albums.find_by_lookup_hashes, api, identity, hashes, only_peers, limit)
        return [album for album_id in ids if (album := await self._load_album(album_id))]

    async def _load_album(self, album_id: str) -> Album | None:
        if album := self._loaded_albums.get(album_id):
            return album
        album = await self.database.run(albums.load_album, album_id)
        if album:
            rows = await self._fetch_all(steps.fetch_steps, album_id)
            messages = await self._fetch_all(steps.fetch_messages, album_id)
            await run_in_worker(
                partial(steps.restore_steps, album, rows, messages), sum(len(row["raw"]) for row in messages)
            )
            if last_call := await self._ledger.run(ledger.find_last_answered_call, album_id):
                album.record_call(AnsweredCall(*last_call))
            self._cache_album(album)
        return album

    async def _fetch_all(self, fetch: Callable[[Connection, str, Row | None], list[Row]], album_id: str) -> list[Row]:
        rows: list[Row] = []
        while True:
            page = await self.database.run(fetch, album_id, rows[-1] if rows else None)
            rows += page
            if len(page) < steps.ROW_BATCH_SIZE:
                return rows

    async def _write_and_advance(self, write: DraftWrite) -> None:
        album, new_steps = write.album, write.draft.steps
        if write.is_small:
            await self.database.write(write.store_rows)
            self._advance_album(write, new_steps)
            return
        size_bytes = estimate_memory_bytes(write.draft.conversation.entries)
        await run_in_worker(write.serialize_rows, size_bytes)
        while messages := write.pop_messages():
            self._check_loaded(album)
            await self.database.write(partial(write.store_messages, messages))
        self._check_loaded(album)
        await self.database.write(write.store_rows)
        for step in new_steps:
            await run_in_worker(partial(album.add_step, step), size_bytes)
        self._advance_album(write, ())

    def _advance_album(self, write: DraftWrite, unadded_steps: Iterable[Step]) -> None:
        album = write.album
        for step in unadded_steps:
            album.add_step(step)
        album.advance_head(write.metadata.head, write.metadata.used_at)
        if self._predecessor_ids:
            self._evict_album(self._predecessor_ids.pop(album, ""))
        if album.id in self._loaded_albums:
            self._cache_album(album)

    def _evict_after_write_error(self, album: Album, error: Exception) -> None:
        """Evict `album`, which has steps that the store lacks, so that the next call reloads it."""
        self._faults.record_error("storage", error)
        if self.is_loaded(album):
            self._evict_album(album.id)

    def _evict_album(self, album_id: str) -> None:
        self._cache.discard(album_id)
        self._loaded_albums.pop(album_id, None)

    def _check_loaded(self, album: Album) -> None:
        if not self.is_loaded(album):
            raise LookupError(f"album {album.id} was reset or deleted during the call")

    def _cache_album(self, album: Album) -> Album:
        self._loaded_albums[album.id] = album
        self._cache.put(album.id, album, ALBUM_OVERHEAD_BYTES + album.size_bytes)
        return album


def _find_first_call_album(candidates: list[Album], conversation: Conversation) -> Album | None:
    """Return the album of the first call of `conversation`. If `candidates` differ, it must add no text."""
    task_entries = conversation.entries[: conversation.first_turn_index]
    heads = {album: head for album in candidates if (head := album.head)}
    raws_by_album = {
        album: [message.entry.raw for message in head.prompt.sent_messages]
        for album, head in heads.items()
        if len(head.entries) == len(task_entries) and all(map(Entry.is_variant_of, task_entries, head.entries))
    }
    are_equal = len(raws_by_album) == len(candidates) and len(set(map(tuple, raws_by_album.values()))) == 1
    client_raws = [entry.raw for entry in task_entries]
    return next((album for album, raws in raws_by_album.items() if are_equal or raws == client_raws), None)
