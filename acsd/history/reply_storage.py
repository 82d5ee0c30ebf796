"""Stored replies, with an in-memory cache over SQLite. The cache holds no reply that the database has deleted."""

from acsd.config.replies import CacheSettings
from acsd.lru import Lru
from acsd.store import replies
from acsd.store.database import Database
from acsd.store.replies import Question, StoredReply

MAX_CACHED_BYTES = 16 << 20
OVERHEAD_BYTES = 500
MAX_REPLY_BYTES = 8 << 20


class ReplyStorage:
    """Reads and writes the replies of one database."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.generation = 0  # a reply that was requested before a deletion must not be stored after it
        self._memory: Lru[bytes, StoredReply] = Lru(MAX_CACHED_BYTES)

    async def find_reply(self, key: bytes, stored_after: float) -> StoredReply | None:
        """Return the reply with `key` if it was stored after the timestamp `stored_after`."""
        reply, memory = self._memory.get(key), self._memory
        if reply is None and (reply := await self.database.run(replies.find_reply, key)):
            memory.put(key, reply, OVERHEAD_BYTES + len(reply.body))
        return reply if reply and reply.stored_at > stored_after else None

    async def save_reply(
        self, reply: StoredReply, session_key: str, question: Question | None, settings: CacheSettings
    ) -> None:
        if len(reply.body) + OVERHEAD_BYTES > min(settings.max_bytes, MAX_REPLY_BYTES):
            return
        memory = self._memory
        evicted_keys = await self.database.run(replies.save_reply, reply, session_key, question, settings)
        memory.put(reply.key, reply, OVERHEAD_BYTES + len(reply.body))
        for key in evicted_keys:
            memory.discard(key)

    async def prune_replies(self, settings: CacheSettings, now: float) -> None:
        for key in await self.database.run(replies.prune_replies, settings, now):
            self._memory.discard(key)

    def clear_memory(self) -> None:
        self.generation += 1
        self._memory = Lru(MAX_CACHED_BYTES)
