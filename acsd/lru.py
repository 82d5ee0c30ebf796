"""Size-limited caches that evict the least recently used items."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

WORKING_SET_ITEM_COUNT = 48
WORKING_SET_IDLE_SECONDS = 1800
MAX_EVICTED_KEYS = 1024


class Lru(Generic[K, V]):
    """A thread-safe LRU cache. The newest item is retained even if its size alone exceeds `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: K, value: V, size: int = 1) -> None:
        with self._lock:
            self._size += size - self._items.pop(key, (value, 0))[1]
            self._items[key] = value, size
            while self._size > self._limit and len(self._items) > 1:
                self._size -= self._items.popitem(last=False)[1][1]

    def discard(self, key: K) -> None:
        with self._lock:
            if key in self._items:
                self._size -= self._items.pop(key)[1]

    def values(self) -> list[V]:
        """Return the values, most recently used first."""
        with self._lock:
            return [value for value, _ in reversed(self._items.values())]


class _Usage(NamedTuple):
    """The size and last use of an item in a WorkingSetCache."""

    size: int
    used_at: float
    is_reused: bool


class WorkingSetCache(Generic[K, V]):
    """A thread-safe cache of large items that callers use in turn, and `put` again on each use.

    It exceeds `limit`, up to `max_limit`, only for the last WORKING_SET_ITEM_COUNT items, and only until they are idle.
    Items that were never reused get half of `max_limit`. The newest item is always retained.
    """

    def __init__(self, limit: int, max_limit: int) -> None:
        self._limit, self._max_limit = limit, max_limit
        self._size = self._unreused_size = 0
        self._items: OrderedDict[K, tuple[V, _Usage]] = OrderedDict()
        self._evicted_usages: Lru[K, _Usage] = Lru(MAX_EVICTED_KEYS)
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        item = self._items.get(key)
        return item[0] if item else None

    def put(self, key: K, value: V, size: int) -> None:
        with self._lock:
            previous = self._remove_item(key) or self._evicted_usages.get(key)
            now = time.monotonic()
            self._items[key] = value, _Usage(size, now, previous is not None)
            self._size += size
            self._unreused_size += 0 if previous else size
            while len(self._items) > 1 and (victim := self._select_victim(key, previous, now)) is not None:
                if usage := self._remove_item(victim):
                    self._evicted_usages.put(victim, usage)

    def discard(self, key: K) -> None:
        with self._lock:
            self._remove_item(key)

    def values(self) -> list[V]:
        """Return the values, most recently used first."""
        with self._lock:
            return [value for value, _ in reversed(self._items.values())]

    def _select_victim(self, newest_key: K, previous: _Usage | None, now: float) -> K | None:
        """Return the key to evict, or None. `previous` is the use of `newest_key` before this one."""
        if self._size <= self._limit:
            return None
        oldest_key, (_, oldest) = next(iter(self._items.items()))
        if len(self._items) > WORKING_SET_ITEM_COUNT or now - oldest.used_at > WORKING_SET_IDLE_SECONDS:
            return oldest_key
        other_keys = [key for key in self._items if key != newest_key]
        if self._size > self._max_limit:
            # If the items are used in turn, the oldest is needed next, and evicting it would make every use a miss.
            return other_keys[-1] if previous and oldest.used_at > previous.used_at else oldest_key
        if 2 * self._unreused_size > self._max_limit:
            return next((key for key in other_keys if not self._items[key][1].is_reused), None)
        return None

    def _remove_item(self, key: K) -> _Usage | None:
        if key not in self._items:
            return None
        _, usage = self._items.pop(key)
        self._size -= usage.size
        self._unreused_size -= 0 if usage.is_reused else usage.size
        return usage
