"""The cost of each pass, tier, region, server tool and cache TTL, and of self-hosted models."""

import json

import pytest
from aiohttp import web

from acsd.config.schema import Config
from acsd.upstream.catalog import get_model_info
from acsd.upstream.routing import resolve_route
from tests.support.calls import make_unique_prompt, read_ledger, try_request

SONNET, OPUS, HAIKU = "claude-sonnet-4-6", "claude-opus-5-6", "claude-haiku-4-5"  # $3/$15, $4/$20 and $1/$5
COUNTS = {"input_tokens": 100_000, "output_tokens": 10_000}
CHAT_COUNTS = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
WRITE_COUNTS = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 100_000}
LONG_WRITE = {"cache_creation": {"ephemeral_1h_input_tokens": 100_000}}
SEARCH = {"type": "web_search_call", "status": "completed", "action": {"type": "search"}}


def make_passes(*passes, **fields):
    rows = [COUNTS | {"type": kind} | ({"model": model} if model else {}) for kind, model in passes]
    return {"usage": COUNTS | {"iterations": rows} | fields}


def make_events(api_name, reply):
    if api_name == "chat":
        return [
            {"choices": [{"delta": {}, "finish_reason": "stop"}]} | reply | {"usage": None},
            {"usage": reply["usage"], "model": reply.get("model")},
        ]
    if api_name == "messages":
        start = {"type": "message_start", "message": reply | {"usage": {"input_tokens": 1}}}
        return [start, {"type": "message_delta", "usage": reply["usage"]}, {"type": "message_stop"}]
    items = [{"type": "response.output_item.done", "item": item} for item in reply.get("output", [])]
    return [*items, {"type": "response.completed", "response": reply | {"output": []}}]


def set_reply(agent, reply, headers=None):
    async def send_reply(_):
        if not agent.provider.last.body.get("stream"):
            return web.json_response(reply, headers=headers)
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in make_events(agent.api.name, reply))
        return web.Response(text=text, content_type="text/event-stream", headers=headers)

    agent.provider.override = send_reply


COST_CASES = {
    "advisor": ("claude", HAIKU, make_passes(("message", ""), ("advisor_message", OPUS), ("message", "")), 0.9),
    "advisor at standard speed": (
        "claude",
        OPUS,
        make_passes(("message", ""), ("advisor_message", OPUS), speed="fast"),
        1.8,
    ),
    "fallback": ("claude", OPUS, make_passes(("message", ""), ("fallback_message", HAIKU)) | {"model": HAIKU}, 0.75),
    "compaction": ("claude", SONNET, make_passes(("compaction", ""), ("message", "")), 0.9),
    "long-context tier of each pass": ("claude", "claude-sonnet-4-5", make_passes(*[("message", "")] * 3), 1.35),
    "fast": ("claude", OPUS, {"usage": COUNTS | {"speed": "fast", "service_tier": "standard"}}, 1.2),
    "prepaid priority": ("claude", OPUS, {"usage": COUNTS | {"service_tier": "priority"}}, 0.6),
    "region": ("claude", OPUS, {"usage": COUNTS | {"inference_geo": "us"}}, 0.66),
    "web searches": ("claude", OPUS, {"usage": COUNTS | {"server_tool_use": {"web_search_requests": 3}}}, 0.63),
    "1h write in a pass": ("claude", OPUS, {"usage": COUNTS | {"iterations": [WRITE_COUNTS | LONG_WRITE] * 2}}, 1.6),
    "1h write at the top level": (
        "claude",
        OPUS,
        {"usage": WRITE_COUNTS | LONG_WRITE | {"iterations": [WRITE_COUNTS] * 2}},
        1.3,
    ),
    "priority": ("codex", "gpt-5.4", {"usage": COUNTS, "service_tier": "priority"}, 0.8),
    "flex": ("chat", "gpt-5.4", {"usage": CHAT_COUNTS, "service_tier": "flex"}, 0.2),
    "hosted tools": (
        "codex",
        "gpt-5.4",
        {"usage": COUNTS, "output": [SEARCH, SEARCH | {"action": {"type": "open_page"}}, {"type": "file_search_call"}]},
        0.4125,
    ),
    "12h write": (
        "codex",
        "gpt-6.2-sol",
        {
            "usage": COUNTS
            | {
                "input_tokens_details": {
                    "cache_write_tokens": 100_000,
                    "cache_write_tokens_details": {"ttl_12h_tokens": 100_000},
                }
            }
        },
        0.6,
    ),
    "Claude through a Chat gateway": (
        "chat",
        f"anthropic/{OPUS}",
        {"usage": CHAT_COUNTS | LONG_WRITE | {"cache_creation_input_tokens": 100_000, "speed": "fast"}},
        2.0,
    ),
    "a gateway's alias": ("chat", "my-alias", {"usage": CHAT_COUNTS, "model": OPUS}, 0.6),
    "a user's price and a tier": (
        "chat",
        "test-model",
        {"usage": CHAT_COUNTS, "model": OPUS, "service_tier": "priority"},
        0.3,
    ),
    "a helper model": ("codex", "codex-auto-review", {"usage": COUNTS}, 0.8),
}


@pytest.mark.parametrize("case", COST_CASES)
async def test_reported_usage_is_priced_with_and_without_streaming(chat, claude, codex, daemon, case):
    agent_name, model, reply, expected_usd = COST_CASES[case]
    agent = {"chat": chat, "claude": claude, "codex": codex}[agent_name]
    daemon.configure("[budget.total]\nusd = 100\n")
    set_reply(agent, reply)
    for stream in (False, True):
        await agent.send_request(make_unique_prompt(stream, 10), model=model, stream=stream)
    assert [row["cost_usd"] for row in read_ledger(daemon)] == pytest.approx([expected_usd] * 2)


@pytest.mark.parametrize(
    ("headers", "expected_usd"),
    [({"Msh-Usage-Cache-Write-Tokens-1h": "100000"}, 1.0), ({"x-litellm-response-cost": "7"}, 7)],
)
async def test_usage_in_response_headers_is_priced(chat, daemon, headers, expected_usd):
    set_reply(chat, {"usage": CHAT_COUNTS | {"cache_creation_input_tokens": 100_000}}, headers)
    await chat.send_request(make_unique_prompt(1, 10), model=OPUS)
    assert read_ledger(daemon)[0]["cost_usd"] == pytest.approx(expected_usd)


@pytest.mark.parametrize(("served_tier", "expected_usd"), [(None, 0.8), ("default", 0.4)])
async def test_requested_tier_applies_unless_reply_reports_another(codex, daemon, served_tier, expected_usd):
    set_reply(codex, {"usage": COUNTS, "service_tier": served_tier})
    await codex.send_request(make_unique_prompt(1, 10), model="gpt-5.4", service_tier="priority")
    assert read_ledger(daemon)[0]["cost_usd"] == pytest.approx(expected_usd)


@pytest.mark.parametrize("fields", [{"speed": "fast"}, {"inference_geo": "us"}])
async def test_reservation_includes_requested_speed_and_region(claude, daemon, fields):
    daemon.configure("[budget.total]\nusd = 0.21\n")
    assert (await try_request(claude, make_unique_prompt(1, 10), model=OPUS, max_tokens=10_000, **fields)).is_rejected
    await claude.send_request(make_unique_prompt(1, 10), model=OPUS, max_tokens=10_000)


@pytest.mark.parametrize(
    ("base_url", "behaves_like", "model", "expected"),
    [
        ("http://127.0.0.1:8080/v1", None, "deepseek-r1", "free"),
        ("http://localhost:1234/v1", None, "openai/gpt-oss-20b", "free"),
        ("http://[::1]:8080/v1", None, "home-made", "free"),
        ("ollama", None, SONNET, "free"),
        ("http://127.0.0.1:8080/v1", "deepseek", "deepseek-r1:8b", "free"),
        ("openrouter", None, "vendor/new-model:free", "free"),
        ("http://192.168.1.5:8000/v1", None, "deepseek-r1", "unknown"),
        ("http://gpu-server:8000/v1", None, "gpt-oss-20b", "unknown"),
        ("https://models.example.com/v1", "ollama", "deepseek-r1", "unknown"),
        ("http://127.0.0.1:4000/v1", None, "gpt-9-unlisted", "unknown"),
        ("http://127.0.0.1:4000/v1", None, SONNET, "listed"),
        ("http://10.0.0.2:4000/v1", "deepseek", "deepseek-r1", "listed"),
        ("https://gateway.example.com/v1", None, "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "listed"),
    ],
)
def test_self_hosted_model_has_no_hosted_price_or_window(base_url, behaves_like, model, expected):
    config = Config.model_validate({"upstream": {"base_url": base_url, "behaves_like": behaves_like}})
    info = get_model_info(model, resolve_route(model, config, {}), config, 1.8e9)
    kind = "unknown" if not info.price_tiers else "listed" if info.price_tiers.get_rates(0).input else "free"
    assert (kind, info.window_tokens is not None) == (expected, expected == "listed")


async def test_free_model_runs_under_spent_budget_until_it_reports_a_cost(chat, daemon):
    daemon.configure("[budget.total]\nusd = 0\n")
    await chat.send_request(make_unique_prompt(1), model="qwen3:8b")
    assert read_ledger(daemon)[0]["cost_usd"] == 0
    set_reply(chat, {"usage": CHAT_COUNTS | {"cost": 1}})
    await chat.send_request(make_unique_prompt(2), model="my-alias")
    assert (await try_request(chat, make_unique_prompt(3), model="my-alias")).is_rejected
