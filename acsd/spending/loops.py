"""Detects an agent's repeated tool calls from its history alone."""

from collections.abc import Iterable
from itertools import count, tee

MAX_CYCLE_LENGTH = 4


def count_repeats(rounds: Iterable[object], limit: int) -> int:
    """Return how many times in a row the newest round, or cycle of rounds, occurs, up to `limit`.

    `rounds` is ordered newest first, and is consumed only as far as needed.
    """
    max_repeats = 0
    for period, iterator in zip(count(1), tee(rounds, MAX_CYCLE_LENGTH)):
        matched: list[object] = []
        for item in iterator:
            if len(matched) == period * limit or (len(matched) >= period and item != matched[-period]):
                break
            matched.append(item)
        max_repeats = max(max_repeats, len(matched) // period)
    return max_repeats
