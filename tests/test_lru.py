"""The cache of parsed histories and albums keeps its working set, within its limits."""

from acsd import lru
from acsd.lru import WorkingSetCache


def count_hits(cache, keys, size):
    hit_count = 0
    for key in keys:
        hit_count += cache.get(key) is not None
        cache.put(key, key, size)
    return hit_count


def test_items_used_in_turn_stay_cached_above_limit():
    cache = WorkingSetCache(10, 100)
    count_hits(cache, [*range(30)] * 2, 3)
    assert count_hits(cache, range(30), 3) == 30


def test_most_items_stay_cached_when_working_set_exceeds_max_limit():
    cache = WorkingSetCache(10, 100)
    count_hits(cache, [*range(12)] * 3, 10)
    assert count_hits(cache, [*range(12)] * 3, 10) >= 18
    assert len(cache.values()) == 10


def test_unreused_items_fill_half_of_max_limit_and_evict_no_reused_item():
    cache = WorkingSetCache(10, 100)
    count_hits(cache, ["reused", "reused", *range(30)], 10)
    assert cache.values() == [29, 28, 27, 26, 25, "reused"]


def test_numerous_or_idle_items_are_evicted_down_to_limit(monkeypatch):
    cache = WorkingSetCache(10, 1000)
    count_hits(cache, range(100), 1)
    assert len(cache.values()) == lru.WORKING_SET_ITEM_COUNT
    monkeypatch.setattr(lru, "WORKING_SET_IDLE_SECONDS", -1)
    cache.put("new", "new", 1)
    assert len(cache.values()) == 10
