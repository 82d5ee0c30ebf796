"""Calls with an unknown cost, cancelled checks and rewritten configuration files do not defeat a budget."""

import asyncio
import os
import threading

import pytest
from aiohttp import web

from acsd.config import live
from tests.support.calls import make_unique_prompt, read_ledger, try_request
from tests.support.daemon import PRICES, wait_until
from tests.support.messages import make_user_message

BUDGET_CONFIG = "[budget.daily]\nusd = 1\n"
ZERO_BUDGET_CONFIG = "[budget.daily]\nusd = 0\n"


async def abandon_call(agent, **fields):
    """Send a call, disconnect once the provider has it, and return its ledger row."""
    count = len(agent.provider.received)
    call = asyncio.create_task(try_request(agent, make_unique_prompt(count, 10), max_tokens=50_000, **fields))
    await wait_until(lambda: len(agent.provider.received) > count)
    call.cancel()
    return (await wait_until(lambda: read_ledger(agent.daemon)[count:]))[0]


async def test_abandoned_call_is_charged_its_output_limit(agent, daemon, provider):
    daemon.configure("[budget.daily]\nusd = 0.3\n")
    provider.block_responses()
    row = await abandon_call(agent)
    assert row["estimated"] and row["output_tokens"] == 50_000
    assert (await try_request(agent, make_unique_prompt(9, 10), max_tokens=50_000)).is_rejected


async def test_abandoned_stream_is_charged_its_output_limit_only_in_a_series(agent, daemon, provider):
    daemon.configure(BUDGET_CONFIG)
    provider.block_responses()
    first_row, second_row = [await abandon_call(agent, stream=True) for _ in range(2)]
    assert first_row["output_tokens"] < 10_000 < second_row["output_tokens"] == 50_000


async def test_background_call_is_charged_its_output_limit(codex, daemon, provider):
    async def queue_response(_):
        return web.json_response({"id": "resp_1", "status": "queued", "output": [], "usage": None})

    provider.override = queue_response
    await codex.send_request(make_unique_prompt(1, 10), background=True, max_tokens=50_000)
    assert read_ledger(daemon)[0]["output_tokens"] == 50_000


@pytest.mark.parametrize(
    ("part", "fields"),
    [
        ({"type": "document", "source": {"type": "file", "file_id": "file_1"}}, {}),
        ({"type": "text", "text": "Search."}, {"mcp_servers": [{"type": "url", "name": "docs"}]}),
    ],
)
async def test_calls_with_unbounded_input_run_one_at_a_time_near_the_limit(claude, daemon, provider, part, fields):
    daemon.configure("[budget.daily]\nusd = 0.15\n")
    gate = provider.block_responses()
    prompts = [[make_user_message([part, {"type": "text", "text": f"Question {n}."}])] for n in range(3)]
    calls = asyncio.gather(*(try_request(claude, prompt, str(n), **fields) for n, prompt in enumerate(prompts)))
    await wait_until(lambda: provider.received and len(daemon.services.calls) == 3)
    await asyncio.sleep(0.05)
    assert len(provider.received) == 1
    gate.set()
    assert [result.status for result in await calls] == [200] * 3


async def test_call_cancelled_while_its_check_is_queued_leaves_no_reservation(chat, daemon, monkeypatch):
    daemon.configure(BUDGET_CONFIG)
    database, gate, blockers = daemon.services.databases.ledger, threading.Event(), []
    run, queued_functions = database.run, []

    async def run_behind_blocker(function, *arguments):
        if function.__name__ == "reserve_budgets":
            blockers.append(asyncio.create_task(run(lambda _: gate.wait(60))))
            await asyncio.sleep(0)
        if blockers:
            queued_functions.append(function)
        return await run(function, *arguments)

    monkeypatch.setattr(database, "run", run_behind_blocker)
    call = asyncio.create_task(try_request(chat, make_unique_prompt(1)))
    await wait_until(lambda: blockers)
    call.cancel()
    await wait_until(lambda: len(queued_functions) > 1)  # the release is waiting behind the check
    gate.set()
    await wait_until(lambda: not daemon.services.calls)
    await daemon.services.tasks.wait_until_idle()
    assert await run(lambda db: db.execute("SELECT * FROM reservations").fetchall()) == []


async def test_reservation_is_released_if_metering_fails(chat, daemon, monkeypatch):
    daemon.configure(BUDGET_CONFIG)
    monkeypatch.setattr(daemon.services.pipeline.attempts.meter, "price_call", None)
    await try_request(chat, make_unique_prompt(1))
    assert daemon.query_rows("SELECT * FROM reservations") == []
    daemon.services.faults.clear()


async def test_every_prefix_of_a_rewritten_file_keeps_the_budget_and_its_prices(chat, daemon):
    text = f"mode = 'active'\n{ZERO_BUDGET_CONFIG}{PRICES}"
    daemon.configure(text, prices="")
    daemon.services.config.get()
    for length in range(len(text)):
        daemon.config.write_text(text[:length])
        config = daemon.services.config.get()
        assert config.budget.daily.usd == 0 and config.prices
    assert (await try_request(chat, make_unique_prompt(1))).is_rejected


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_empty_or_deleted_file_keeps_the_budget_until_reload(chat, daemon, monkeypatch, is_deleted):
    monkeypatch.setattr(live, "REMOVAL_DELAY_SECONDS", 0)
    daemon.configure(ZERO_BUDGET_CONFIG)
    daemon.services.config.get()
    daemon.config.unlink() if is_deleted else daemon.config.write_text("")
    for _ in range(2):
        assert (await try_request(chat, make_unique_prompt(1))).is_rejected
    daemon.config.write_text("")
    assert (await daemon.run_cli("reload")).code == 0
    await chat.send_request(make_unique_prompt(1))


async def test_removed_budget_ends_once_the_file_is_stable(chat, daemon, monkeypatch):
    daemon.configure(ZERO_BUDGET_CONFIG)
    daemon.services.config.get()
    monkeypatch.setattr(live, "REMOVAL_DELAY_SECONDS", 0.2)
    daemon.configure("")
    await wait_until(lambda: not daemon.services.config.get().budget.is_set)
    await chat.send_request(make_unique_prompt(1))


async def test_replaced_file_with_same_size_and_mtime_is_reloaded(chat, daemon):
    daemon.configure(BUDGET_CONFIG)
    await chat.send_request(make_unique_prompt(1))
    status, replacement = daemon.config.stat(), daemon.config.with_suffix(".new")
    replacement.write_text(daemon.config.read_text().replace(BUDGET_CONFIG, ZERO_BUDGET_CONFIG))
    os.utime(replacement, ns=(status.st_atime_ns, status.st_mtime_ns))
    replacement.replace(daemon.config)
    assert (await try_request(chat, make_unique_prompt(2))).is_rejected
