"""Tests that the ledger matches the usage that the provider reports."""

import asyncio
import json
import random
from itertools import cycle

import pytest
from aiohttp import web

from tests.support.agent import Agent
from tests.support.apis import APIS, MESSAGES
from tests.support.calls import compute_billed_usd, make_unique_prompt, read_ledger
from tests.support.daemon import wait_until
from tests.support.messages import MODEL, make_assistant_message, make_session, make_system_message, make_user_message
from tests.support.provider import Provider

TOKEN_COUNTS = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
STOP_CHOICE = {"index": 0, "delta": {}, "finish_reason": "stop"}


def make_usage_fields(**fields):
    return {"usage": TOKEN_COUNTS | {"prompt_tokens_details": fields}}


# (reply fields, expected cache read, cache write and output tokens). Each case has 1000 input tokens.
CHAT_USAGE = {
    "openai": (make_usage_fields(cached_tokens=600, cache_write_tokens=300), 600, 300, 50),
    "deepseek": (
        {"usage": TOKEN_COUNTS | {"prompt_cache_hit_tokens": 640, "prompt_cache_miss_tokens": 360}},
        640,
        None,
        50,
    ),
    "gemini": ({"usage": make_usage_fields(cached_tokens=600)["usage"] | {"total_tokens": 1400}}, 600, None, 400),
    "openrouter": (
        {"usage": make_usage_fields(cached_tokens=0, cache_write_tokens=9)["usage"] | {"cost": 3}},
        0,
        9,
        50,
    ),
    "glm, ollama": (make_usage_fields(cached_tokens=600), 600, None, 50),
    "kimi": ({"choices": [STOP_CHOICE | {"usage": TOKEN_COUNTS | {"cached_tokens": 512}}]}, 512, None, 50),
    "qwen": (make_usage_fields(cached_tokens=100, cache_creation_input_tokens=800), 100, 800, 50),
    "xai": (
        {"usage": TOKEN_COUNTS | {"total_tokens": 1250, "completion_tokens_details": {"reasoning_tokens": 200}}},
        None,
        None,
        250,
    ),
    "vllm": (make_usage_fields(cached_tokens=16, created_cache_tokens=976), 16, 976, 50),
    "vllm without details": ({"usage": TOKEN_COUNTS | {"prompt_tokens_details": None}}, None, None, 50),
    "llama.cpp": ({"usage": TOKEN_COUNTS, "timings": {"cache_n": 900, "prompt_n": 100}}, 900, None, 50),
    "llama.cpp timings": ({"timings": {"cache_n": 900, "prompt_n": 100, "predicted_n": 50}}, 900, None, 50),
}


def set_reply_payloads(provider, *payloads):
    """Make `provider` stream all `payloads`, or return the last one to a non-streaming request."""

    async def handle_request(request):
        if not (await request.json()).get("stream"):
            return web.json_response(payloads[-1])
        events = "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads)
        return web.Response(text=f"{events}data: [DONE]\n\n", content_type="text/event-stream")

    provider.override = handle_request


def get_token_counts(row):
    return row["input_tokens"], row["cache_read_tokens"], row["cache_write_tokens"], row["output_tokens"]


@pytest.mark.parametrize("name", CHAT_USAGE)
async def test_meter_parses_usage_format_of_each_provider(chat, daemon, provider, name):
    fields, *expected = CHAT_USAGE[name]
    partial_event = {"choices": [{"delta": {"content": "o"}}], "usage": {"prompt_tokens": 1000, "completion_tokens": 1}}
    early_event = partial_event if name == "gemini" else partial_event | {"usage": None}
    set_reply_payloads(provider, early_event, early_event, {"choices": [STOP_CHOICE], **fields})
    for stream in (False, True):
        await chat.send_request(make_unique_prompt(1, 10), stream=stream)
    assert [(*get_token_counts(row), row["estimated"]) for row in read_ledger(daemon)] == [(1000, *expected, 0)] * 2


@pytest.mark.parametrize(
    ("api_name", "usage"),
    [
        (
            "messages",
            {
                "input_tokens": 100,
                "cache_read_input_tokens": 600,
                "cache_creation_input_tokens": 300,
                "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
            },
        ),
        (
            "responses",
            {
                "input_tokens": 1000,
                "input_tokens_details": {
                    "cached_tokens": 600,
                    "cache_write_tokens": 300,
                    "cache_write_tokens_details": {"ttl_30m_tokens": 100, "ttl_12h_tokens": 200},
                },
            },
        ),
    ],
)
async def test_meter_prices_cache_reads_and_both_write_ttls(
    daemon, provider, http_client, monkeypatch, api_name, usage
):
    monkeypatch.setattr(APIS[api_name], "build_usage", lambda received: usage | {"output_tokens": received.output})
    for stream in (False, True):
        received = await Agent(APIS[api_name], daemon, provider, http_client).send_request(
            make_unique_prompt(1, 10), stream=stream
        )
        row = read_ledger(daemon)[-1]
        assert get_token_counts(row) == (1000, 600, 300, received.output)
        assert row["cost_usd"] * 1e6 == pytest.approx(100 + 600 * 0.1 + 100 * 1.25 + 200 * 2 + 5 * received.output)


@pytest.mark.parametrize(
    ("model", "reported", "expected"),
    [
        ("test-model", 7, 0.00125),
        ("gpt-4o", 7, 7),
        ("gpt-4o", None, 0.003),
        ("gpt-9-unlisted", 7, 7),
        ("gpt-9-unlisted", None, None),
    ],
)
async def test_price_precedence_is_config_then_provider_then_catalog(chat, daemon, provider, model, reported, expected):
    set_reply_payloads(provider, {"usage": TOKEN_COUNTS | {"cost": reported}})
    await chat.send_request(make_unique_prompt(1, 10), model=model)
    assert read_ledger(daemon)[0]["cost_usd"] == pytest.approx(expected)


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gemini-2.5-pro", "gpt-5.4", "gpt-4o-mini"])
@pytest.mark.parametrize("tokens", [100_000, 200_000, 200_001, 400_000])
async def test_long_context_tiers_match_genai_prices(chat, daemon, provider, model, tokens):
    from genai_prices import Usage, calc_price

    write_tokens = 10_000 if "claude" in model else 0
    cache = {"cached_tokens": 50_000, "cache_write_tokens": write_tokens}
    set_reply_payloads(
        provider, {"usage": {"prompt_tokens": tokens, "completion_tokens": 900, "prompt_tokens_details": cache}}
    )
    await chat.send_request(make_unique_prompt(1, 10), model=model)
    usage = Usage(input_tokens=tokens, cache_read_tokens=50_000, cache_write_tokens=write_tokens, output_tokens=900)
    assert read_ledger(daemon)[0]["cost_usd"] == pytest.approx(float(calc_price(usage, model).total_price))


@pytest.mark.parametrize(
    "usage", [None, "n/a", {"prompt_tokens": -5}, {"prompt_tokens": 10**30}, dict.fromkeys(TOKEN_COUNTS, 0)]
)
async def test_reply_without_valid_usage_is_charged_an_estimate(chat, daemon, provider, usage):
    set_reply_payloads(provider, {"choices": [{"message": make_assistant_message("word " * 100)}], "usage": usage})
    await chat.send_request(make_unique_prompt(1))
    (row,) = read_ledger(daemon)
    assert row["estimated"] and 900 < row["input_tokens"] < 1500 and 90 < row["output_tokens"] < 110


@pytest.mark.parametrize("stream", [False, True])
async def test_error_body_with_status_200_costs_nothing(chat, daemon, provider, stream):
    set_reply_payloads(provider, {"error": {"message": "The provider is overloaded.", "code": 502}})
    await chat.send_request(make_unique_prompt(1), stream=stream)
    assert read_ledger(daemon)[0]["cost_usd"] == 0


@pytest.mark.parametrize("settings", ["", "[budget.total]\nusd = 100\n"], ids=["no budget", "budget"])
async def test_ledger_matches_provider_after_200_concurrent_calls(daemon, provider, http_client, settings):
    daemon.configure(settings)
    rng, agents = random.Random(4), cycle(Agent(api, daemon, provider, http_client) for api in APIS.values())
    kinds = [rng.choice(["plain", "plain", "stream", "stream", "disconnect", "fail"]) for _ in range(200)]
    provider.reply = lambda received: make_assistant_message(
        f"Done with {received.number}. " * (1 + received.number % 9)
    )

    async def inject_failure(request):
        kind = kinds[int(request.headers["x-number"])]
        if kind == "fail":
            return web.json_response({"error": {"message": "Overloaded."}}, status=529)
        if kind == "disconnect":
            received = next(
                received
                for received in provider.received
                if received.headers["x-number"] == request.headers["x-number"]
            )
            received.tokens = len(json.dumps(received.messages)) // 4
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(received.api.build_events(make_assistant_message("ok"), received)[0])
            await asyncio.Event().wait()
        return None

    async def send_call(number, agent):
        headers = {"x-acs-task-name": str(number), "x-number": str(number)}
        messages = make_session(f"Job {number % 20}.", count=number % 5)
        async with agent.post(
            messages, f"s{number % 20}", headers=headers, stream=kinds[number] != "plain"
        ) as response:
            await (response.content.readany() if kinds[number] == "disconnect" else response.read())

    provider.override = inject_failure
    await asyncio.gather(*map(send_call, range(200), agents))
    await wait_until(lambda: not daemon.services.calls)
    await daemon.services.tasks.wait_until_idle()
    rows = {row["task_name"]: row for row in read_ledger(daemon)}
    assert len(read_ledger(daemon)) == len(rows) == len(provider.received) == 200
    for received in provider.received:
        row, kind = rows[received.headers["x-number"]], kinds[int(received.headers["x-number"])]
        assert row["estimated"] == (kind == "disconnect")
        if kind == "disconnect":
            assert row["input_tokens"] == pytest.approx(received.tokens, rel=0 if received.api is MESSAGES else 0.2)
        else:
            assert (row["input_tokens"], row["cache_read_tokens"] or 0, row["output_tokens"]) == (
                received.tokens,
                received.cached,
                received.output,
            )
            assert row["cost_usd"] == pytest.approx(compute_billed_usd(received))
    assert daemon.query_rows("SELECT * FROM reservations") == []


async def test_ledger_contains_every_answered_call_after_kill(daemon_process, provider, http_client):
    await daemon_process.start()
    answered = []

    async def send_calls(agent, stream):
        """Count a streaming call as answered at its last event, before the connection closes."""
        for number in range(10_000):
            name = f"{agent.api.name} {stream} {number}"
            async with agent.post(
                make_unique_prompt(number, 10), name, headers={"x-acs-task-name": name}, stream=stream
            ) as response:
                async for line in response.content:
                    if not stream or any(
                        terminator in line for terminator in (b"[DONE]", b'"message_stop"', b'.completed"')
                    ):
                        answered.append(name)

    agents = [Agent(api, daemon_process, provider, http_client) for api in APIS.values()]
    callers = asyncio.gather(
        *(send_calls(a, stream) for a in agents for stream in (False, True)), return_exceptions=True
    )
    await wait_until(lambda: len(answered) > 60)
    await daemon_process.kill()
    await callers
    assert set(answered) <= {row["task_name"] for row in read_ledger(daemon_process)}


def generate_requests(has_clock, turns=70):
    history = make_session("Port the build.", count=turns, tokens=500)
    for turn in range(turns + 1):
        clock = f"Current time: 2027-01-05T09:{turn // 60:02}:{turn % 60:02}Z\n" * has_clock
        yield [make_system_message(clock + history[0]["content"]), *history[1 : 2 + 2 * turn]]


async def measure_cost(agent, requests, **options):
    options |= {"cache_control": {"type": "ephemeral"}} if agent.api is MESSAGES else {}
    return sum([compute_billed_usd(await agent.send_request(messages, **options)) for messages in requests])


async def measure_direct_cost(api, http_client, requests):
    async with Provider() as provider:
        provider.url = provider.url.removesuffix("/v1")
        return await measure_cost(Agent(api, provider, provider, http_client), requests)


@pytest.mark.parametrize(
    ("has_clock", "settings"),
    [
        (True, ""),
        (False, "[waterline]\ntrim_floor_tokens = 8000\n"),
        (False, '[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 16000\ntrim_target_tokens = 10000\n'),
    ],
    ids=["clock", "priced", "fixed"],
)
async def test_saving_equals_direct_cost_minus_proxied_cost(agent, daemon, http_client, has_clock, settings):
    daemon.configure(settings)
    difference = await measure_direct_cost(agent.api, http_client, generate_requests(has_clock)) - await measure_cost(
        agent, generate_requests(has_clock)
    )
    assert difference > 0
    assert sum(row["saved_usd"] for row in read_ledger(daemon)) == pytest.approx(difference, rel=0.05)


async def test_saving_is_negative_when_trims_cost_more(agent, daemon, http_client):
    daemon.configure('[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 12000\ntrim_target_tokens = 11500\n')
    requests = list(generate_requests(False, turns=26))
    difference = await measure_direct_cost(agent.api, http_client, requests) - await measure_cost(agent, requests)
    assert difference < 0
    assert sum(row["saved_usd"] for row in read_ledger(daemon)) == pytest.approx(difference, rel=0.05)


async def test_unmodified_session_saves_nothing(chat, daemon):
    await chat.send_conversation(make_session("Build."))
    assert {row["saved_usd"] for row in read_ledger(daemon)} == {0}


@pytest.mark.parametrize(("has_clock", "settings"), [(True, ""), (False, "[waterline]\ntrim_floor_tokens = 8000\n")])
async def test_observe_mode_sends_requests_unchanged_and_predicts_saving(chat, daemon, provider, has_clock, settings):
    daemon.configure(f'mode = "observe"\n{settings}')
    direct_usd = await measure_cost(chat, generate_requests(has_clock))
    assert [received.raw for received in provider.received] == [
        json.dumps(chat.api.build_request(m)).encode() for m in generate_requests(has_clock)
    ]
    predicted_saving = sum(row["saved_usd"] for row in read_ledger(daemon) if row["observed"])
    async with Provider() as chat.provider:
        daemon.configure(f'{settings}[models.routes]\n{MODEL} = {{ base_url = "{chat.provider.url}" }}')
        proxied_usd = await measure_cost(chat, generate_requests(has_clock), session="two", key="sk-another-user")
    # In observe mode the provider never counts the stubs, and the mock counts far fewer tokens in them than acsd does.
    assert predicted_saving == pytest.approx(direct_usd - proxied_usd, rel=0.05 if has_clock else 0.2)


async def test_observe_mode_does_not_request_usage(chat, daemon):
    daemon.configure('mode = "observe"')
    assert "stream_options" not in (await chat.send_request([make_user_message("Hello.")], stream=True)).body
    assert read_ledger(daemon)[0]["estimated"]


async def test_model_name_with_lone_surrogate_loses_no_row(chat):
    for model in (MODEL, "cut \ud83d", MODEL):
        await chat.send_request([make_user_message("Hello.")], model=model)
    assert [row["model"] for row in read_ledger(chat.daemon)] == [MODEL, "cut \\ud83d", MODEL]
    assert not chat.daemon.services.faults
