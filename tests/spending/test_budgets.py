"""Budget enforcement, tested over HTTP."""

import asyncio
import sqlite3
import time
from contextlib import closing
from datetime import date, datetime, timedelta

import anthropic
import openai
import pytest

from acsd.config.spending import Budget, BudgetSettings
from acsd.spending.budgets import Amount, BudgetStatus, CostBound
from acsd.store import accounts
from acsd.store.accounts import ReservationRequest, Settlement
from acsd.store.connection import connect
from acsd.store.ledger import CallRecord
from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.calls import (
    ALL_PRICES,
    CHEAP_MODEL,
    compute_billed_usd,
    exhaust_budget,
    make_unique_prompt,
    read_ledger,
    try_request,
)
from tests.support.daemon import wait_until
from tests.support.messages import MODEL, make_assistant_message, make_user_message

LOW_BUDGET_CONFIG = "[budget.session]\nusd = 0.006\n"
CHEAPER_MODEL_CONFIG = f'[cheaper.models]\n"*" = "{CHEAP_MODEL}"\n'


@pytest.mark.parametrize("scope", ["session", "daily", "total"])
@pytest.mark.parametrize("stream", [False, True])
async def test_budget_is_used_but_never_exceeded_by_parallel_calls(agent, daemon, provider, scope, stream):
    daemon.configure(f"[budget.{scope}]\nusd = 0.01\n")
    provider.pause_seconds = 0.001
    sessions = ["one" if scope == "session" else f"s{n}" for n in range(16)]
    results = await asyncio.gather(
        *(try_request(agent, make_unique_prompt(n), name, stream=stream) for n, name in enumerate(sessions))
    )
    assert 0.007 < sum(map(compute_billed_usd, provider.received)) <= 0.01
    assert sum(result.is_rejected for result in results) == 16 - len(provider.received)
    assert daemon.query_rows("SELECT * FROM reservations") == []


async def test_token_budget_counts_input_and_output_without_prices(agent, daemon, provider):
    daemon.configure("[budget.total]\ntokens = 6000\n", prices="")
    error = await exhaust_budget(agent)
    spent = sum(request.tokens + request.output for request in provider.received)
    assert 4000 < spent <= 6000
    assert f"{spent:,} tokens of the total budget of 6,000 tokens" in error.message


async def test_budget_error_is_final_and_names_remedies(agent, daemon):
    daemon.configure(LOW_BUDGET_CONFIG)
    error = await exhaust_budget(agent, "my chat", stream=True)
    assert error.status == (400 if agent.api.name == "responses" else 402)
    assert "budget.session.usd" in error.message
    assert "`acsd budget reset --session='my chat'`" in error.message


async def test_official_sdks_raise_budget_error_without_retry(daemon, provider):
    daemon.configure("[budget.total]\nusd = 0\n")
    async with openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="k") as client:
        with pytest.raises(openai.APIStatusError, match="total budget") as chat:
            await client.chat.completions.create(model=MODEL, messages=[make_user_message("Hello.")])
        with pytest.raises(openai.BadRequestError, match="total budget") as responses:
            await client.responses.create(model=MODEL, input="Hello.")
    async with anthropic.AsyncAnthropic(base_url=daemon.url, api_key="k") as client:
        with pytest.raises(anthropic.APIStatusError, match="total budget") as messages:
            await client.messages.create(model=MODEL, max_tokens=5, messages=[make_user_message("Hello.")])
    assert {raised.value.request.headers["x-stainless-retry-count"] for raised in (chat, responses, messages)} == {"0"}
    assert provider.received == []


async def test_calls_blocked_by_reservations_wait_then_proceed(agent, daemon, provider):
    gate = provider.block_responses()
    daemon.configure("[budget.session]\nusd = 0.1\n")
    calls = asyncio.gather(*(try_request(agent, make_unique_prompt(n, 50), max_tokens=9000) for n in range(6)))
    await wait_until(lambda: len(provider.received) == 2 and len(daemon.services.calls) == 6)
    await asyncio.sleep(0.05)
    assert len(provider.received) == 2
    gate.set()
    assert [result.status for result in await calls] == [200] * 6


async def test_client_that_disconnects_while_waiting_is_not_charged(chat, daemon, provider):
    gate = provider.block_responses()
    daemon.configure("[budget.session]\nusd = 0.1\n")
    first = asyncio.create_task(try_request(chat, make_unique_prompt(1), max_tokens=15_000))
    await wait_until(lambda: provider.received)
    second = asyncio.create_task(try_request(chat, make_unique_prompt(2), max_tokens=15_000))
    await wait_until(lambda: len(daemon.services.calls) == 2)
    second.cancel()
    await wait_until(lambda: len(daemon.services.calls) == 1)
    gate.set()
    await first
    assert len(read_ledger(daemon)) == len(provider.received) == 1
    assert daemon.query_rows("SELECT * FROM reservations") == []


async def test_lowered_limit_rejects_waiting_calls(chat, daemon, provider):
    gate = provider.block_responses()
    daemon.configure("[budget.session]\nusd = 0.1\n")
    calls = asyncio.gather(*(try_request(chat, make_unique_prompt(n, 50), max_tokens=15_000) for n in range(3)))
    await wait_until(lambda: provider.received and len(daemon.services.calls) == 3)
    daemon.configure("[budget.session]\nusd = 0\n")
    gate.set()
    assert sorted(result.status for result in await calls) == [200, 402, 402]


async def test_oversized_call_is_rejected_without_tripping_breaker(agent, daemon):
    daemon.configure(LOW_BUDGET_CONFIG)
    await agent.send_request(make_unique_prompt(1), max_tokens=20)
    error = await try_request(agent, make_unique_prompt(2), max_tokens=100_000)
    assert error.is_rejected and "lower output limit" in error.message
    await agent.send_request(make_unique_prompt(3), max_tokens=20)


async def test_call_that_does_not_fit_leaves_the_rest_of_the_budget_to_cheaper_calls(chat, daemon):
    await chat.send_request(make_unique_prompt(1, 6000))
    spent_usd = read_ledger(daemon)[0]["cost_usd"]
    daemon.configure(f"[budget.daily]\nusd = {spent_usd / 0.79}\n")
    assert (await try_request(chat, make_unique_prompt(2, 10), max_tokens=1000)).is_rejected
    results = [await try_request(chat, make_unique_prompt(n, 200), "two") for n in (3, 4)]
    assert [(result.status, "x-acs-warning" in result.headers) for result in results] == [(200, False), (200, True)]


async def test_reservation_covers_every_choice(chat, daemon):
    daemon.configure(LOW_BUDGET_CONFIG)
    assert (await try_request(chat, make_unique_prompt(1, 10), max_tokens=500, n=4)).is_rejected
    await chat.send_request(make_unique_prompt(1, 10), max_tokens=500)


async def test_budget_without_output_limit_is_exceeded_only_by_last_reply(chat, daemon, provider):
    daemon.configure("[budget.session]\nusd = 0.01\n")
    provider.reply = make_assistant_message("word " * 1000)
    await asyncio.gather(*(try_request(chat, make_unique_prompt(n, 10), max_tokens=None) for n in range(8)))
    assert sum(map(compute_billed_usd, provider.received[:-1])) < 0.01 < sum(map(compute_billed_usd, provider.received))


async def test_reply_allowance_limits_concurrency_of_unbounded_calls(chat, daemon, provider):
    gate = provider.block_responses()
    daemon.configure("[budget]\nreply_allowance_tokens = 600\n[budget.session]\nusd = 0.01\n")
    calls = asyncio.gather(*(try_request(chat, make_unique_prompt(n, 10), max_tokens=None) for n in range(5)))
    await wait_until(lambda: len(provider.received) == 3)
    await asyncio.sleep(0.05)
    assert len(provider.received) == 3
    gate.set()
    await calls


async def test_breaker_survives_restart_and_reset_until_limit_is_raised(chat, daemon, http_client):
    await chat.send_request(make_unique_prompt(1, 6000))
    daemon.configure(LOW_BUDGET_CONFIG)
    await daemon.restart()
    (await http_client.post(f"{daemon.url}/reset?all")).close()
    assert (await try_request(chat, [make_user_message("Hi.")], max_tokens=1)).is_rejected
    await chat.send_request(make_unique_prompt(0), "another", max_tokens=20)
    daemon.configure("[budget.session]\nusd = 0.02\n")
    await chat.send_request([make_user_message("Hi.")], max_tokens=1)


async def test_budget_counts_spending_from_before_it_was_set(chat, daemon):
    await chat.send_request(make_unique_prompt(1, 5000))
    daemon.configure("[budget.daily]\nusd = 0.005\n")
    assert "wait until midnight" in (await try_request(chat, [make_user_message("Hi.")])).message


def test_daily_breaker_closes_at_local_midnight():
    midnight = datetime.combine(date.today() + timedelta(days=1), datetime.min.time()).timestamp()

    def make_call_record(timestamp):
        return CallRecord(timestamp, 1, *"abc", 200, *"defghij", None, None, False, False, 1, 0, 0, 1, 1.0, 0.0)

    def get_status(timestamp):
        request = ReservationRequest(str(timestamp), CostBound(Amount(), Amount()), False, make_call_record(timestamp))
        return accounts.reserve_budgets(db, BudgetSettings(daily=Budget(usd=1)), request, timestamp)[0].status

    with closing(connect(None)) as db:
        accounts.settle_calls(db, [Settlement(make_call_record(midnight - 2))])
        assert (get_status(midnight - 1), get_status(midnight)) == (BudgetStatus.TRIPPED, BudgetStatus.FITS)
        accounts.settle_calls(db, [Settlement(make_call_record(midnight - 3))])
        assert get_status(midnight + 1) is BudgetStatus.FITS


async def test_in_flight_call_is_charged_after_daemon_is_killed(daemon_process, provider, http_client):
    provider.block_responses()
    daemon_process.configure("[budget.total]\nusd = 1\n")
    await daemon_process.start()
    call = asyncio.create_task(try_request(Agent(CHAT, daemon_process, provider, http_client), make_unique_prompt(1)))
    await wait_until(lambda: provider.received)
    await daemon_process.kill()
    await asyncio.gather(call, return_exceptions=True)
    await daemon_process.start()
    (row,) = read_ledger(daemon_process)
    (account,) = (await daemon_process.run_cli("budget", "--json")).json()["budgets"]
    assert row["estimated"] and account["spentUsd"] == row["cost_usd"] > 0.001 and account["reservedUsd"] == 0


async def test_unknown_price_error_names_table_to_add(agent, daemon, provider):
    daemon.configure(LOW_BUDGET_CONFIG)
    error = await try_request(agent, make_unique_prompt(1), model="gpt-9-unlisted")
    assert error.is_rejected and '[prices."gpt-9-unlisted"]' in error.message and not provider.received
    daemon.configure(LOW_BUDGET_CONFIG + '[prices."gpt-9-unlisted"]\ninput = 0\noutput = 0\n')
    await agent.send_request(make_unique_prompt(1), model="gpt-9-unlisted")


@pytest.mark.parametrize(
    ("session", "headers"),
    [
        ("agent:main:main", {"x-acs-task-id": "research"}),
        ("agent:main:main", {"x-acs-lane": "task"}),
        ("agent:main:subagent:7f3a", {}),
        ("agent:main:main:subagent:1", {}),
        (None, {"x-session-id": "child", "x-parent-session-id": "agent:main:main"}),
    ],
)
async def test_sub_agents_share_parent_budget(chat, daemon, session, headers):
    daemon.configure(LOW_BUDGET_CONFIG)
    await exhaust_budget(chat, "agent:main:main")
    await chat.send_request(make_unique_prompt(0), "agent:other:main", max_tokens=20)
    await daemon.restart()
    assert (await try_request(chat, make_unique_prompt(1), session, headers=headers)).is_rejected


@pytest.mark.parametrize(
    ("id_header", "parent_header"), [("x-session-id", "x-parent-session-id"), ("thread-id", "x-codex-parent-thread-id")]
)
async def test_nested_sub_agents_share_root_budget_across_restarts(chat, daemon, monkeypatch, id_header, parent_header):
    await chat.send_request(make_unique_prompt(0), None, headers={id_header: "agent0"})
    real_time = time.time
    for depth in range(1, 5):
        if depth > 2:
            monkeypatch.setattr(time, "time", lambda depth=depth: real_time() + 7200 * depth)
            await daemon.restart()
        headers = {id_header: f"agent{depth}", parent_header: f"agent{depth - 1}"}
        await chat.send_request(make_unique_prompt(depth), None, key=f"key{depth}", headers=headers)
    assert {row["budget_session"] for row in read_ledger(daemon)} == {"agent0"}


async def test_sub_agent_identified_by_text_shares_parent_budget(chat, daemon):
    await chat.send_request(make_unique_prompt(1, 6000), "parent")
    daemon.configure(LOW_BUDGET_CONFIG)
    task = make_user_message("Look it up.\nRuntime: agent=main | session=agent:main:subagent:7f | sessionId=own-id")
    assert (await try_request(chat, [task], None)).is_rejected


async def test_anonymous_chats_share_budget_until_idle(chat, daemon, monkeypatch):
    daemon.configure(LOW_BUDGET_CONFIG)
    await exhaust_budget(chat, None)
    await chat.send_request(make_unique_prompt(0), None, key="sk-another-user", max_tokens=20)
    real_time = time.time
    for minutes, expect_rejection in ((25, True), (50, True), (75, True), (106, False)):
        monkeypatch.setattr(time, "time", lambda minutes=minutes: real_time() + 60 * minutes)
        await daemon.restart()
        assert (await try_request(chat, make_unique_prompt(minutes), None)).is_rejected is expect_rejection


async def test_run_is_one_budget_session_for_all_its_chats(chat, daemon, monkeypatch):
    async def resolve_fixed_run(*_):
        return "r1", daemon.services.config.current

    monkeypatch.setattr(daemon.services.run_configs, "resolve_config", resolve_fixed_run)
    daemon.configure(LOW_BUDGET_CONFIG)
    await exhaust_budget(chat)
    assert (await try_request(chat, make_unique_prompt(0), "two")).is_rejected
    assert {(row["run_id"], row["budget_session"]) for row in read_ledger(daemon)} == {("r1", "run:r1")}


async def test_warn_action_allows_calls_and_logs_once(agent, daemon, caplog):
    daemon.configure('[budget.daily]\nusd = 0.002\naction = "warn"\n')
    results = [await try_request(agent, make_unique_prompt(n)) for n in range(5)]
    assert [result.status for result in results] == [200] * 5
    assert "x-acs-warning" not in results[0].headers
    assert "of the daily budget of $0.0020 is spent" in results[-1].headers["x-acs-warning"]
    assert caplog.text.count("daily budget") == 1


async def test_downgrade_uses_cheaper_model_and_reports_it(agent, daemon, provider):
    daemon.configure(f'{LOW_BUDGET_CONFIG}action = "downgrade"\n{CHEAPER_MODEL_CONFIG}', ALL_PRICES)
    results = [await try_request(agent, make_unique_prompt(n)) for n in range(7)]
    original_requests = [request for request in provider.received if request.model == MODEL]
    assert [request.model for request in provider.received] == [MODEL] * len(original_requests) + [CHEAP_MODEL] * (
        7 - len(original_requests)
    )
    assert 0.003 < sum(map(compute_billed_usd, original_requests)) <= 0.006
    assert (results[-1].headers["x-acs-model"], results[-1].headers["x-acs-model-reason"]) == (CHEAP_MODEL, "budget")
    assert "x-acs-model" not in results[0].headers
    last = read_ledger(daemon)[-1]
    assert (last["model"], last["asked_model"]) == (CHEAP_MODEL, MODEL) and last["cost_usd"] < 0.0001


async def test_blocking_budget_prices_downgraded_call_at_cheaper_rate(chat, daemon, provider):
    daemon.configure(
        f'{LOW_BUDGET_CONFIG}action = "downgrade"\n[budget.total]\nusd = 0.006\n{CHEAPER_MODEL_CONFIG}', ALL_PRICES
    )
    for n in range(7):
        await chat.send_request(make_unique_prompt(n), max_tokens=20)
    assert (await try_request(chat, make_unique_prompt(9), max_tokens=100_000)).is_rejected


async def test_downgrade_blocks_model_without_cheaper_model(chat, daemon):
    daemon.configure(
        f'{LOW_BUDGET_CONFIG}action = "downgrade"\n[cheaper.models]\nother = "{CHEAP_MODEL}"\n', ALL_PRICES
    )
    assert "[cheaper.models]" in (await exhaust_budget(chat)).message
    await chat.send_request(make_unique_prompt(0), model=CHEAP_MODEL)


async def test_downgrade_without_cheaper_models_is_configuration_error(chat, daemon):
    daemon.configure(f'{LOW_BUDGET_CONFIG}action = "downgrade"\n')
    await chat.send_request(make_unique_prompt(0))
    assert "[cheaper.models]" in daemon.services.config.error


async def test_locked_database_rejects_only_budgeted_calls_and_loses_no_record(chat, daemon, provider):
    await daemon.services.databases.ledger.run(lambda db: db.execute("PRAGMA busy_timeout = 10").fetchall())
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        await chat.send_request(make_unique_prompt(1))
        daemon.configure("[budget.total]\nusd = 1\n")
        error = await try_request(chat, make_unique_prompt(2))
        assert error.is_rejected and "cannot be checked" in error.message
    await chat.send_request(make_unique_prompt(3))
    assert [row["input_tokens"] for row in read_ledger(daemon)] == [request.tokens for request in provider.received]
    assert daemon.services.faults["ledger"] and daemon.services.faults["budget"]
    daemon.services.faults.clear()


async def test_full_database_rejects_only_budgeted_calls(chat, daemon, provider):
    await daemon.services.databases.ledger.run(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
    long_name = {"x-acs-task-name": "x" * 8000}
    await chat.send_request(make_unique_prompt(1), headers=long_name)
    daemon.configure("[budget.total]\nusd = 1\n")
    assert (await try_request(chat, make_unique_prompt(2))).is_rejected
    await daemon.services.databases.ledger.run(lambda db: db.execute("PRAGMA max_page_count = 100000").fetchall())
    daemon.services.faults.clear()
    await daemon.restart()
    assert len(read_ledger(daemon)) == len(provider.received) == 1
