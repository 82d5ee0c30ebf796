import pytest

from acsd.shaping.conversation import Preamble, Prompt
from acsd.shaping.trimming import decisions
from acsd.shaping.trimming.policy import compute_limits, find_profitable_range
from tests.support.calls import read_ledger
from tests.support.daemon import PRICES
from tests.support.messages import get_message_text, make_system_message, make_tool_output, make_user_message
from tests.support.work import (
    make_command_turns,
    make_context,
    make_sent_messages,
    make_source_code,
    make_tool_turn,
    make_waterline_config,
)

LOW_TRIGGER_SETTINGS = {
    "policy": "fixed",
    "trim_trigger_tokens": 20_000,
    "trim_target_tokens": 16_000,
    "recent_full_tokens": 6_000,
}


def make_history(turn_count, tokens=400):
    return [make_system_message(), make_user_message("Build it all."), *make_command_turns("a", turn_count, tokens)]


def list_intact_outputs(upstream_request, turn_count, tokens=400):
    return [n for n in range(turn_count) if upstream_request.contains_text(make_tool_output("a", n, tokens))]


def list_prefix_changes(provider):
    """Return the indexes of the calls whose prompt does not extend the previous one."""
    prompts = [upstream_request.messages for upstream_request in provider.received]
    return [n for n in range(1, len(prompts)) if prompts[n][: len(prompts[n - 1])] != prompts[n - 1]]


async def test_fixed_policy_trims_from_above_trigger_to_below_target(agent):
    agent.daemon.configure(make_waterline_config(**LOW_TRIGGER_SETTINGS))
    await agent.send_conversation(make_history(70))
    sizes, trims = (
        [upstream_request.tokens for upstream_request in agent.provider.received],
        list_prefix_changes(agent.provider),
    )
    assert trims and max(sizes) <= 20_500 and (await agent.get_state())["trimCount"] == len(trims)
    assert all(sizes[n - 1] > 19_000 and sizes[n] <= 16_000 for n in trims)


@pytest.mark.parametrize(("recent_tokens", "min_count", "max_count"), [(0, 10, 10), (9_000, 18, 22)])
async def test_fixed_policy_keeps_recent_full_tokens_intact(agent, recent_tokens, min_count, max_count):
    agent.daemon.configure(make_waterline_config(**LOW_TRIGGER_SETTINGS | {"recent_full_tokens": recent_tokens}))
    intact = list_intact_outputs(await agent.send_request(make_history(60)), 60)
    assert min_count <= len(intact) <= max_count and intact == list(range(60 - len(intact), 60))


@pytest.mark.parametrize("archive", [500, 3_000])
async def test_fixed_policy_drops_history_beyond_archive_qa_tokens(chat, archive):
    chat.daemon.configure(make_waterline_config(**LOW_TRIGGER_SETTINGS, archive_qa_tokens=archive))
    upstream_request = await chat.send_request(make_history(120))
    assert archive / 2 <= (await chat.get_state())["archiveTokens"] <= archive * 1.3
    assert not upstream_request.contains_text('make a0"') and upstream_request.contains_text('make a104"')


async def test_target_takes_precedence_over_recent_full_tokens(chat):
    chat.daemon.configure(
        make_waterline_config(**LOW_TRIGGER_SETTINGS | {"trim_target_tokens": 8_000, "recent_full_tokens": 15_000})
    )
    upstream_request = await chat.send_request(make_history(60))
    assert (await chat.get_state())["waterTotalTokens"] <= 8_500 and len(
        list_intact_outputs(upstream_request, 60)
    ) >= 10


@pytest.mark.parametrize("chars", [0, 20, 150])
async def test_stub_keeps_archived_tool_prefix_chars(agent, chars):
    agent.daemon.configure(make_waterline_config(**LOW_TRIGGER_SETTINGS, archived_tool_prefix_chars=chars))
    assert get_message_text((await agent.send_request(make_history(60))).messages[3]).startswith(
        make_tool_output("a", 0)[:chars] + "… [acsd archived"
    )


async def test_limits_scale_down_to_window(agent):
    agent.daemon.configure(make_waterline_config(policy="fixed"), PRICES.replace("1000000", "20000"))
    agent.provider.window = 20_000
    await agent.send_conversation(make_history(60))
    assert 14_000 < max(upstream_request.tokens for upstream_request in agent.provider.received) < 16_000


async def test_priced_policy_lowers_cost_with_few_early_trims(agent):
    async def measure_cost(policy):
        agent.daemon.configure(make_waterline_config(policy=policy, trim_floor_tokens=8_000))
        agent.provider.received.clear()
        await agent.send_conversation(
            [make_system_message(), make_user_message(policy), *make_command_turns(policy[0], 90, 400)], session=policy
        )
        return sum(
            0.1 * upstream_request.cached + 1.25 * (upstream_request.tokens - upstream_request.cached)
            for upstream_request in agent.provider.received
        )

    fixed_cost = await measure_cost("fixed")
    assert not list_prefix_changes(agent.provider)
    assert await measure_cost("priced") < 0.8 * fixed_cost and 2 <= len(list_prefix_changes(agent.provider)) <= 5


@pytest.mark.parametrize(("floor", "is_trimmed"), [(20_000, True), (40_000, False)])
async def test_priced_policy_does_not_trim_below_floor(agent, floor, is_trimmed):
    agent.daemon.configure(make_waterline_config(trim_floor_tokens=floor))
    assert (await agent.send_request(make_history(60))).contains_text("acsd archived") is is_trimmed


@pytest.mark.parametrize(
    "prices",
    [PRICES.replace("cache_read = 0.1", "cache_read = 0.001"), ""],
    ids=["negligible carrying cost", "prices are unknown"],
)
async def test_priced_policy_skips_early_trim_without_known_saving(chat, prices):
    chat.daemon.configure(make_waterline_config(trim_floor_tokens=8_000), prices)
    assert (await chat.send_conversation(make_history(60))).messages == make_history(60)


async def test_priced_policy_respects_explicit_recent_full_tokens(agent):
    agent.daemon.configure(make_waterline_config(trim_floor_tokens=8_000, recent_full_tokens=12_000))
    assert 24 <= len(list_intact_outputs(await agent.send_request(make_history(100)), 100)) <= 30


@pytest.mark.parametrize("cause", ["expired TTL", "another model"])
async def test_priced_policy_trims_when_cache_is_cold(chat, monkeypatch, cause):
    chat.daemon.configure(
        make_waterline_config(trim_floor_tokens=4_000), PRICES + PRICES.replace("test-model", "other")
    )
    assert (await chat.send_conversation(make_history(16))).messages == make_history(16)
    if cause == "expired TTL":
        find_trim_reason = decisions.find_trim_reason
        monkeypatch.setattr(
            decisions, "find_trim_reason", lambda d, r, *rest: find_trim_reason(d, r._replace(now=r.now + 9e4), *rest)
        )
    upstream_request = await chat.send_request(
        make_history(17), **({"model": "other"} if cause == "another model" else {})
    )
    assert list_intact_outputs(upstream_request, 17) == list(range(7, 17))


async def test_dropped_turns_list_edited_files_and_repeated_commands(chat):
    chat.daemon.configure(make_waterline_config(trim_floor_tokens=4_000), PRICES.replace("1000000", "12000"))
    patch = f"*** Begin Patch\n*** Update File: shop/cart.py\n{make_source_code('cart')}*** End Patch"
    history = [*make_history(0), *make_tool_turn("p", "apply_patch", "Success.", input=patch)]
    for n in range(45):
        script = f"make check-all\n{make_source_code(f's{n}', 12)}"
        history += make_tool_turn(f"c{n}", "bash", make_tool_output("a", n, 300), command=script)
    upstream_request = await chat.send_conversation(history)
    assert not upstream_request.contains_text("weigh('cart', 9)")
    assert upstream_request.contains_text("Calls: *** Update File: shop/cart.py ¦ make check-all")


async def test_cost_of_trim_at_limit_does_not_stop_early_trims(chat):
    chat.daemon.configure(make_waterline_config(trim_trigger_tokens=20_000, trim_floor_tokens=4_000))
    history = [*make_history(5, 1_000), *make_command_turns("b", 10, 1_500)]
    await chat.send_conversation(history)
    assert sum(row["saved_trims_usd"] for row in read_ledger(chat.daemon)) < 0
    await chat.send_request([*history, *make_command_turns("c", 1, 10)])
    options = {"headers": chat.daemon.admin_headers}
    async with chat.http_client.get(f"{chat.daemon.url}/admin/explain", **options) as response:
        assert not (await response.json())["stoppedLevers"]


def find_trim_range(messages, **changes):
    context = make_context()._replace(read_price=0.1, write_price=1.25, **changes)
    prompt = Prompt(Preamble(), make_sent_messages(messages))
    return find_profitable_range(prompt, compute_limits(prompt, context), context, is_cold=False, loses_preamble=False)


def test_trim_range_excludes_stale_tokens_before_large_message():
    history = [
        make_user_message("Go."),
        *make_command_turns("a", 1),
        make_user_message(make_tool_output("pasted", 0, 30_000)),
        *make_command_turns("b", 50, 400),
    ]
    assert find_trim_range(history).start == 4


def test_trim_range_is_priced_from_breakpoint_if_cache_hits_only_there():
    history = [
        make_user_message("Go."),
        *make_command_turns("a", 1),
        make_user_message(make_tool_output("pasted", 0, 30_000)),
        *make_command_turns("b", 50, 400),
    ]
    assert find_trim_range(history, hits_only_at_breakpoints=True) is None
    assert find_trim_range(history + make_command_turns("c", 60, 400), hits_only_at_breakpoints=True).start == 1
