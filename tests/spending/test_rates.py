import asyncio
import time

from hypothesis import given
from hypothesis import strategies as st

from acsd.config.spending import RateLimitSettings
from acsd.spending.rates import RateLimiter, Slot
from tests.support.calls import make_unique_prompt, read_ledger, try_request
from tests.support.messages import make_assistant_message


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from("ab"), st.integers(1, 100)), max_size=60))
def test_rate_limiter_never_exceeds_limits_and_delays_exactly(calls):
    settings = RateLimitSettings(session={"requests": 2, "tokens": 100}, overall={"requests": 3, "tokens": 150})
    limiter, now, admitted = RateLimiter(), 0, []
    for pause, session, tokens in calls:
        now += pause
        if not isinstance(delay := limiter.acquire_slot(settings, session, tokens, now), Slot):
            now += delay.seconds
            assert not isinstance(limiter.acquire_slot(settings, session, tokens, now - 0.5), Slot)
            assert isinstance(limiter.acquire_slot(settings, session, tokens, now), Slot)
        admitted = [call for call in admitted if call[0] > now - 60] + [(now, session, tokens)]
        session_tokens = [tokens for _, name, tokens in admitted if name == session]
        assert len(session_tokens) <= 2 and sum(session_tokens) <= 100
        assert len(admitted) <= 3 and sum(tokens for *_, tokens in admitted) <= 150


async def test_long_wait_returns_429_with_retry_after(agent, daemon, provider):
    daemon.configure("[rate_limit.session]\nrequests = 2\n[budget.total]\nusd = 1\n")
    *_, third = [await try_request(agent, make_unique_prompt(n, 10)) for n in range(3)]
    assert third.status == 429 and 20 < int(third.headers["retry-after"]) <= 60
    assert "rate_limit.session.requests" in third.message
    await agent.send_request(make_unique_prompt(4, 10), "two")
    assert len(read_ledger(daemon)) == len(provider.received) == 3
    assert daemon.query_rows("SELECT * FROM reservations") == []


async def test_short_wait_is_queued(agent, daemon):
    daemon.configure("[rate_limit]\nwindow_seconds = 0.15\n[rate_limit.overall]\nrequests = 2\n")
    started_at = time.monotonic()
    results = await asyncio.gather(*(try_request(agent, make_unique_prompt(n, 10), f"s{n}") for n in range(5)))
    assert [result.status for result in results] == [200] * 5
    assert time.monotonic() - started_at >= 0.3


async def test_zero_max_wait_disables_queueing(chat, daemon):
    daemon.configure("[rate_limit]\nwindow_seconds = 15\nmax_wait_seconds = 0\n[rate_limit.overall]\nrequests = 1\n")
    assert [(await try_request(chat, make_unique_prompt(n, 10), f"s{n}")).status for n in range(2)] == [200, 429]


async def test_token_limit_uses_provider_counts(agent, daemon, provider):
    daemon.configure("[rate_limit.overall]\ntokens = 500\n")
    provider.reply = make_assistant_message("word " * 300)
    assert [(await try_request(agent, make_unique_prompt(n, 10), f"s{n}")).status for n in range(3)] == [200, 200, 429]


async def test_call_larger_than_limit_is_admitted_to_empty_window(chat, daemon):
    daemon.configure("[rate_limit.session]\ntokens = 500\n")
    assert [(await try_request(chat, make_unique_prompt(n, 1000))).status for n in range(2)] == [200, 429]
