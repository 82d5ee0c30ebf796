"""Fallback and cheaper models."""

import asyncio
from itertools import groupby

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import unused_port

from acsd.config.spending import CheaperSettings, FallbackSettings
from acsd.proxy import reply_stream
from acsd.spending.models import OutageTracker, find_cheaper_model
from tests.support.apis import APIS
from tests.support.calls import ALL_PRICES, CHEAP_MODEL, FALLBACK_MODEL, make_unique_prompt, read_ledger, try_request
from tests.support.messages import MODEL, make_assistant_message, make_session, make_system_message, make_user_message
from tests.support.provider import Provider

FALLBACK_CONFIG = f'[fallback.models]\n"{MODEL}" = ["{FALLBACK_MODEL}", "{CHEAP_MODEL}"]\n'
CHEAPER_MODEL_CONFIG = f'[cheaper.models]\n"test-*" = "{CHEAP_MODEL}"\n'
OUTAGE_EVENT = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
SUMMARY = [make_user_message("Summarize the conversation so far.")]
TITLE = [
    make_system_message("You are a title generator. You output ONLY a thread title. Nothing else."),
    make_user_message("Fix the build."),
]


def fail_models(provider, models, status=503, headers=None):
    async def respond_with_error(request):
        model = provider.last.model
        return (
            web.json_response({"error": {"message": model}}, status=status, headers=headers)
            if model in models
            else None
        )

    provider.override = respond_with_error


def pop_requested_models(provider):
    models = [upstream_request.model for upstream_request in provider.received]
    provider.received.clear()
    return models


@pytest.mark.parametrize("status", [429, 500, 529])
@pytest.mark.parametrize("stream", [False, True])
async def test_fallback_replaces_failing_model(agent, daemon, provider, status, stream):
    daemon.configure(f"{FALLBACK_CONFIG}[budget.total]\nusd = 1\n", ALL_PRICES)
    fail_models(provider, [MODEL], status)
    result = await try_request(agent, make_unique_prompt(1), stream=stream)
    assert result.status == 200 and pop_requested_models(provider) == [MODEL, FALLBACK_MODEL]
    assert (result.headers["x-acs-model"], result.headers["x-acs-model-reason"]) == (FALLBACK_MODEL, "fallback")
    rows = [(row["model"], row["asked_model"], row["status"], row["cost_usd"] > 0) for row in read_ledger(daemon)]
    assert rows == [(MODEL, "", status, False), (FALLBACK_MODEL, MODEL, 200, True)]
    assert daemon.query_rows("SELECT * FROM reservations") == []


@pytest.mark.parametrize("status", [400, 401, 402, 404])
async def test_fallback_ignores_client_errors(chat, daemon, provider, status):
    daemon.configure(FALLBACK_CONFIG)
    fail_models(provider, [MODEL], status)
    assert (await try_request(chat, make_unique_prompt(1))).status == status and pop_requested_models(provider) == [
        MODEL
    ]


@pytest.mark.parametrize(
    ("kind", "expected"), [("overloaded_error", [MODEL, FALLBACK_MODEL]), ("invalid_request_error", [MODEL])]
)
async def test_fallback_handles_outage_in_first_stream_event(agent, daemon, provider, kind, expected):
    async def fail_in_stream(request):
        event = f'event: error\ndata: {{"type": "error", "error": {{"type": "{kind}"}}}}\n\n'
        return web.Response(text=event, content_type="text/event-stream") if provider.last.model == MODEL else None

    daemon.configure(FALLBACK_CONFIG)
    provider.override = fail_in_stream
    await asyncio.gather(try_request(agent, make_unique_prompt(1), stream=True), return_exceptions=True)
    assert list(dict.fromkeys(pop_requested_models(provider))) == expected and read_ledger(daemon)[0]["cost_usd"] == 0


def fail_after_preamble(agent, model, error_event, between_events=b""):
    """Make `model` stream the first event of a reply without text, then `between_events`, then `error_event`."""

    async def send_stream(request):
        if agent.provider.last.model != model:
            return None
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(
            agent.api.build_events(make_assistant_message(""), agent.provider.last)[0] + between_events
        )
        await (has_received_preamble.wait() if between_events else asyncio.sleep(0.01))
        await response.write(error_event)
        return response

    has_received_preamble, agent.provider.override = asyncio.Event(), send_stream
    return has_received_preamble


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_outage_after_stream_preamble_falls_back(agent, daemon, provider, monkeypatch):
    monkeypatch.setattr(reply_stream, "READ_AHEAD_SECONDS", 3600)
    daemon.configure(FALLBACK_CONFIG)
    fail_after_preamble(agent, MODEL, OUTAGE_EVENT)
    await agent.send_request(make_unique_prompt(1), stream=True)
    assert agent.api.extract_streamed_text(agent.response_body) == "ok" and b"overloaded" not in agent.response_body
    assert pop_requested_models(provider) == [MODEL, FALLBACK_MODEL]


async def test_outage_after_relayed_bytes_sends_clients_retry_to_fallback(agent, daemon, provider):
    daemon.configure(FALLBACK_CONFIG)
    has_received_preamble = fail_after_preamble(agent, MODEL, OUTAGE_EVENT, b": busy\n\n")
    async with agent.post(make_unique_prompt(1), stream=True) as response:
        has_received_preamble.set()
        assert OUTAGE_EVENT in await response.read()
    await agent.send_request(make_unique_prompt(1), stream=True)
    assert pop_requested_models(provider) == [MODEL, FALLBACK_MODEL]


@pytest.mark.parametrize("status", [400, 401, 404])
@pytest.mark.parametrize("has_recovered", [False, True])
async def test_chain_ends_with_requested_model_if_fallbacks_reject(agent, daemon, provider, status, has_recovered):
    async def respond(request):
        if provider.last.model != MODEL:
            return web.json_response(agent.api.build_error("Unsupported."), status=status)
        return None if has_recovered and provider.last.number else web.json_response({}, status=529)

    daemon.configure(FALLBACK_CONFIG)
    provider.override = respond
    result = await try_request(agent, [make_user_message("Hello.")])
    assert result.status == (200 if has_recovered else 529) and "x-acs-model" not in result.headers
    assert [model for model, _ in groupby(pop_requested_models(provider))] == [
        MODEL,
        FALLBACK_MODEL,
        CHEAP_MODEL,
        MODEL,
    ]


async def test_request_that_cheaper_model_rejects_goes_to_requested_model(chat, daemon, provider):
    daemon.configure(CHEAPER_MODEL_CONFIG)
    fail_models(provider, [CHEAP_MODEL], 400)
    assert (await chat.send_request(make_unique_prompt(1), headers={"x-acs-priority": "low"})).model == MODEL


async def test_exhausted_chain_relays_last_error_and_is_retried_in_full(chat, daemon, provider):
    daemon.configure(FALLBACK_CONFIG)
    fail_models(provider, [MODEL, FALLBACK_MODEL, CHEAP_MODEL], 429, {"retry-after": "7"})
    for _ in range(2):
        result = await try_request(chat, make_unique_prompt(1))
        assert (result.status, result.message, result.headers["retry-after"]) == (429, CHEAP_MODEL, "7")
        assert pop_requested_models(provider) == [MODEL, FALLBACK_MODEL, CHEAP_MODEL]


async def test_fallback_from_unreachable_upstream_sends_only_its_own_key(agent, daemon, provider):
    async with Provider() as fallback_provider:
        unreachable_route = f'"{MODEL}" = {{ base_url = "http://127.0.0.1:{unused_port()}/v1" }}'
        fallback_route = (
            f'"{FALLBACK_MODEL}" = {{ base_url = "{fallback_provider.url}", api_key = "sk-spare", model = "its-name" }}'
        )
        daemon.configure(f"{FALLBACK_CONFIG}[models.routes]\n{unreachable_route}\n{fallback_route}\n")
        assert (await try_request(agent, make_unique_prompt(1))).status == 200
        header_values = " ".join(fallback_provider.last.headers.values())
        assert (
            fallback_provider.last.model == "its-name"
            and "sk-spare" in header_values
            and "first-user" not in header_values
        )


async def test_fallback_without_key_is_skipped(chat, daemon, provider):
    daemon.configure(
        f'{FALLBACK_CONFIG}[models.providers.spare]\nbase_url = "{provider.url}"\napi_key_env = "UNSET_KEY"\n'
    )
    fail_models(provider, [MODEL])
    assert (await try_request(chat, make_unique_prompt(1))).status == 200 and pop_requested_models(provider) == [
        MODEL,
        CHEAP_MODEL,
    ]


@pytest.mark.parametrize(("first_bytes", "expected"), [(b"", [MODEL, FALLBACK_MODEL]), (b": hello\n\n", [MODEL])])
async def test_broken_stream_falls_back_only_before_first_byte(agent, daemon, provider, first_bytes, expected):
    async def abort_stream(request):
        if provider.last.model != MODEL:
            return None
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(first_bytes)
        await asyncio.sleep(0.05)
        request.transport.close()
        return response

    daemon.configure(FALLBACK_CONFIG)
    provider.override = abort_stream
    (result,) = await asyncio.gather(try_request(agent, make_unique_prompt(1), stream=True), return_exceptions=True)
    assert pop_requested_models(provider) == expected
    assert isinstance(result, aiohttp.ClientPayloadError) if first_bytes else result.status == 200


async def test_cooldown_applies_to_every_conversation_of_credential(chat, daemon, provider):
    daemon.configure(FALLBACK_CONFIG)
    fail_models(provider, [MODEL])
    await chat.send_request(make_unique_prompt(1))
    await chat.send_request(make_unique_prompt(2), "two")
    await chat.send_request(make_unique_prompt(3), "three", key="sk-another-user")
    assert pop_requested_models(provider) == [MODEL, FALLBACK_MODEL, FALLBACK_MODEL, MODEL, FALLBACK_MODEL]


@pytest.mark.parametrize("name", ["one", None])
@pytest.mark.parametrize(("stay_seconds", "expected"), [(300, FALLBACK_MODEL), (0, MODEL)])
async def test_conversation_stays_on_model_with_warm_cache(agent, daemon, provider, name, stay_seconds, expected):
    daemon.configure(f"[fallback]\ncooldown_seconds = 0\nstay_seconds = {stay_seconds}\n{FALLBACK_CONFIG}")
    fail_models(provider, [MODEL])
    await agent.send_request(make_session("Build.", count=2), name)
    provider.override = None
    assert (await agent.send_request(make_session("Build.", count=3), name)).model == expected
    assert (await agent.send_request(make_unique_prompt(1), name and "two")).model == MODEL


def test_cooldown_follows_retry_after_and_sticky_model_expires_when_idle():
    settings, outages = FallbackSettings(models={"a": ["b"]}), OutageTracker()
    outages.record_failure(settings, "a", "key", retry_after=120, now=0)
    assert [outages.rank_models(settings, "a", "key", "chat", now)[0] for now in (119, 121)] == ["b", "a"]
    outages.record_success("a", "b", "key", "chat", now=200)
    assert [outages.rank_models(settings, "a", "key", "chat", now)[0] for now in (499, 501)] == ["b", "a"]


async def test_fallback_with_smaller_window_gets_prompt_that_fits(agent, daemon, provider):
    daemon.configure(f'{FALLBACK_CONFIG}[prices."{FALLBACK_MODEL}"]\ncontext_window = 8000\n')
    fail_models(provider, [MODEL])
    upstream_request = await agent.send_request(make_session("Build.", count=40, tokens=300))
    assert upstream_request.model == FALLBACK_MODEL and upstream_request.tokens < 8000


@pytest.mark.parametrize(
    ("setting", "messages", "headers", "reason"),
    [
        ("", make_unique_prompt(1), {"x-acs-priority": "LOW"}, "priority"),
        ('lanes = ["sub"]', make_unique_prompt(1), {"x-acs-task-id": "t"}, "lane"),
        ('lanes = ["sub"]', make_unique_prompt(1), {}, None),
        ('work = ["summaries"]', SUMMARY, {}, "summary"),
        ('work = ["summaries"]', TITLE, {}, None),
        ('work = ["titles"]', TITLE, {}, "title"),
        ('work = ["titles"]', SUMMARY, {"x-acs-task-id": "t"}, None),
    ],
)
async def test_cheaper_model_is_used_only_for_configured_work(
    agent, daemon, provider, setting, messages, headers, reason
):
    daemon.configure(f"[cheaper]\n{setting}\n{CHEAPER_MODEL_CONFIG}")
    result = await try_request(agent, messages, headers=headers)
    assert result.headers.get("x-acs-model-reason") == reason
    assert pop_requested_models(provider) == [CHEAP_MODEL if reason else MODEL]


@pytest.mark.parametrize(
    "settings", ["", f'mode = "observe"\n{FALLBACK_CONFIG}{CHEAPER_MODEL_CONFIG}'], ids=["default", "observe"]
)
async def test_model_is_not_substituted_by_default_or_in_observe_mode(chat, daemon, provider, settings):
    daemon.configure(settings)
    fail_models(provider, [MODEL])
    assert (await try_request(chat, TITLE, headers={"x-acs-priority": "low"})).status == 503
    assert pop_requested_models(provider) == [MODEL]


def test_cheaper_model_prefers_exact_name_then_longest_pattern():
    settings = CheaperSettings(models={"*": "any", "gpt-*": "gpt-nano", "gpt-5": "gpt-mini"})
    models = [find_cheaper_model(settings, model) for model in ("gpt-5", "gpt-4", "claude", "gpt-mini")]
    assert models == ["gpt-mini", "gpt-nano", "any", "gpt-mini"]
