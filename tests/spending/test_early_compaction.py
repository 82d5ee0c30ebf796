import pytest

from acsd.spending.early_compaction import estimate_saving_usd
from acsd.spending.prices import PriceTiers, Rates, Usage

PRICES = PriceTiers(((0, Rates(input=1, output=5, cache_read=0.1, cache_write=1.25, cache_write_1h=2)),))


def make_calls(last_tokens):
    return [(Usage(size, 100, size - 1000, 1000), PRICES) for size in range(30_000, last_tokens + 1, 1000)]


def test_session_below_threshold_saves_nothing():
    assert estimate_saving_usd(make_calls(200_000), 200_000) == 0


def test_compaction_just_before_the_end_is_a_loss():
    assert estimate_saving_usd(make_calls(202_000), 200_000) < 0


def test_each_later_call_saves_the_read_of_the_removed_history():
    shorter_usd, longer_usd = (estimate_saving_usd(make_calls(size), 200_000) for size in (250_000, 260_000))
    assert longer_usd - shorter_usd == pytest.approx(10 * (202_000 - 53_000) * 0.1 / 1e6)
