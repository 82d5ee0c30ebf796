"""`saved` against the same session played directly, by a client that compacts, switches models or recalls."""

import pytest

from tests.support.agent import Agent
from tests.support.apis import MESSAGES
from tests.support.calls import ALL_PRICES, FALLBACK_MODEL, compute_billed_usd, read_ledger
from tests.support.messages import (
    MODEL,
    SUMMARY_PREFIX,
    make_assistant_message,
    make_session,
    make_tool_call,
    make_tool_output,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)
from tests.support.provider import Provider

TRIM_CONFIG = '[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 20000\ntrim_target_tokens = 12000\n'
WINDOW_TOKENS = 32_000


async def play_session(agent, compaction_tokens=float("inf"), select_model=lambda _: MODEL, restart_turn=None):
    """Return the cost of a session whose client compacts when the reported prompt exceeds `compaction_tokens`."""
    options = {"cache_control": {"type": "ephemeral"}} if agent.api is MESSAGES else {}
    history = make_session("Port the build.", count=0)
    for turn in range(70):
        if turn == restart_turn:
            await agent.daemon.restart()
        history += make_tool_turns("a", 1, 900, start=turn)
        options["model"] = select_model(turn)
        if (await agent.send_request(history, **options)).tokens > compaction_tokens:
            summary = agent.provider.reply = make_assistant_message(make_tool_output("summary", turn, 500))
            request = [make_assistant_message("ok"), make_user_message("Summarize the conversation.")]
            await agent.send_request([*history, *request], **options)
            agent.provider.reply = make_assistant_message("ok")
            history = [history[0], make_user_message(f"{SUMMARY_PREFIX}\n{summary['content']}")]
    return sum(map(compute_billed_usd, agent.provider.received))


async def assert_saving_is_real(agent, restart_turn=None, **options):
    async with Provider() as provider:
        provider.url = provider.url.removesuffix("/v1")
        direct_usd = await play_session(Agent(agent.api, provider, provider, agent.http_client), **options)
    proxied_usd = await play_session(agent, restart_turn=restart_turn, **options)
    saved_usd = sum(row["saved_usd"] for row in read_ledger(agent.daemon))
    assert saved_usd == pytest.approx(direct_usd - proxied_usd, abs=0.05 * direct_usd)


@pytest.mark.parametrize("restart_turn", [None, 45])
async def test_baseline_compacts_although_the_client_never_does(claude, restart_turn):
    claude.daemon.configure(TRIM_CONFIG, ALL_PRICES.replace("1000000", str(WINDOW_TOKENS)))
    await assert_saving_is_real(claude, restart_turn, compaction_tokens=0.9 * WINDOW_TOKENS)
    assert not any(received.contains_text(SUMMARY_PREFIX) for received in claude.provider.received)
    # After the baseline's compaction, its prompt is the smaller one. Early trims did not cause that loss.
    assert sum(row["saved_carry_usd"] for row in read_ledger(claude.daemon)) < 0


@pytest.mark.parametrize("policy", ["priced", "fixed"])
async def test_baseline_keeps_its_own_compactions_when_history_is_carried(chat, policy):
    chat.daemon.configure(f'[waterline]\npolicy = "{policy}"')
    await assert_saving_is_real(chat, compaction_tokens=20_000)
    assert any(row["saved_carry_usd"] for row in read_ledger(chat.daemon))


@pytest.mark.parametrize("period", [1, 16])
async def test_each_model_has_its_own_baseline_cache(chat, period):
    chat.daemon.configure(TRIM_CONFIG, ALL_PRICES)
    await assert_saving_is_real(chat, select_model=lambda turn: (MODEL, FALLBACK_MODEL)[turn // period % 2])


async def test_call_that_follows_a_recall_is_charged_to_acsd(chat, daemon):
    history = make_session("Port the build.", count=3)
    await chat.send_conversation(history)
    history += [make_tool_call("r1", arguments='{"command":"acsd recall 0123456789"}')]
    history += [make_tool_result("r1", make_tool_output("archived", 0, 2000))]
    recall_usd = compute_billed_usd(await chat.send_request(history))
    await chat.send_request(history + make_tool_turns("b", 1))
    *_, recall_row, next_row = read_ledger(daemon)
    assert recall_row["saved_usd"] == pytest.approx(-recall_usd)
    assert next_row["saved_usd"] < 0  # the recalled text stays in the prompt
