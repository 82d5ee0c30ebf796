"""The exact tier of the reply cache."""

import asyncio
import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web

from acsd.store import replies
from tests.support.apis import RESPONSES
from tests.support.daemon import wait_until
from tests.support.messages import (
    MODEL,
    SUMMARY_PREFIX,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_definition,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import Provider
from tests.support.runs import start_run

QUESTION = make_user_message("Name a color.")
UPSTREAM_REQUEST = SimpleNamespace(number=0, model=MODEL, tokens=9, cached=0, written=0, output=1, body={})
with_and_without_streaming = pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])


def set_provider_reply(cache_client, message, stream, edit=lambda text: text):
    body = (
        b"".join(cache_client.api.build_events(message, UPSTREAM_REQUEST)).decode()
        if stream
        else json.dumps(cache_client.api.build_reply(message, UPSTREAM_REQUEST))
    )

    async def override(request):
        return web.Response(text=edit(body), content_type="text/event-stream" if stream else "application/json")

    cache_client.provider.override = override


async def wait_for_calls(daemon, count):
    await wait_until(lambda: len(daemon.services.calls) == count)
    await asyncio.sleep(0.05)


@with_and_without_streaming
async def test_repeated_request_gets_same_bytes_at_no_cost(cache_client, stream):
    assert await cache_client(stream=stream) is None
    body, content_type = cache_client.body, cache_client.headers["content-type"].partition(";")[0]
    assert await cache_client(stream=stream, session="another") == "exact"
    assert (cache_client.body, cache_client.headers["content-type"], len(cache_client.provider.received)) == (
        body,
        content_type,
        1,
    )
    miss_row, hit_row = cache_client.daemon.query_rows("SELECT * FROM calls ORDER BY id")
    assert miss_row["cost_usd"] > 0
    assert (hit_row["cost_usd"], hit_row["input_tokens"], hit_row["output_tokens"], hit_row["reply_cache"]) == (
        0,
        0,
        0,
        "exact",
    )
    stats = await cache_client.call_admin_api()
    assert (stats["entries"], stats["exactHits"], stats["misses"], stats["hitRate"]) == (1, 1, 1, 0.5)
    assert stats["savedTokens"] == miss_row["input_tokens"] + miss_row["output_tokens"]
    assert 0 < stats["savedUsd"] == hit_row["saved_usd"] <= miss_row["cost_usd"]


@pytest.mark.parametrize("word_count", [1, 20_000])
async def test_cached_stream_includes_usage_only_if_requested(chat_cache_client, word_count):
    chat_cache_client.provider.reply = make_assistant_message("word " * word_count)
    for fields, has_usage in (({}, False), ({"stream_options": {"include_usage": True}}, True)):
        for tier in (None, "exact"):
            assert await chat_cache_client(stream=True, **fields) == tier
            assert (b'"usage"' in chat_cache_client.body) is has_usage
            assert chat_cache_client.api.extract_streamed_text(chat_cache_client.body) == "word " * word_count


async def test_key_includes_everything_that_affects_reply(cache_client):
    def make_schema(*names):
        return {"response_format": {"properties": dict.fromkeys(names, 1)}}

    variants = [
        {},
        {"messages": "Name a color!"},
        {"messages": [make_system_message("Be brief."), QUESTION]},
        {"messages": [make_system_message("Be long."), QUESTION]},
        {"messages": [make_user_message([{"type": "text", "text": "Name a color."}, {"type": "image", "url": "a"}])]},
        {"messages": [make_user_message([{"type": "text", "text": "Name a color."}, {"type": "image", "url": "b"}])]},
        {"messages": "Name a \ud83d"},
        {"model": "other"},
        {"max_tokens": 5},
        {"stream": True},
        {"seed": 2**64},
        {"seed": 2**64 + 1},
        make_schema("reason", "verdict"),
        make_schema("verdict", "reason"),
        {"key": "sk-of-another-user"},
        {"headers": {"anthropic-beta": "long-output"}},
        {"headers": {"x-gateway-provider": "elsewhere"}},
        {"path": f"{cache_client.api.path}?api-version=2"},
    ]
    for tier in (None, "exact"):
        assert [await cache_client(**variant) for variant in variants] == [tier] * len(variants)


async def test_key_ignores_tracing_headers_and_field_order(cache_client):
    await cache_client(top_p=1, seed=1)
    names = ["user-agent", "x-request-id", "traceparent", "x-stainless-retry-count", "x-session-id", "idempotency-key"]
    assert await cache_client(seed=1, top_p=1, headers=dict.fromkeys(names, "2")) == "exact"


async def test_key_includes_upstream_and_api_key(chat_cache_client):
    async with Provider() as other_provider:
        for url, key in (
            (chat_cache_client.provider.url, "sk-a"),
            (other_provider.url, "sk-a"),
            (other_provider.url, "sk-b"),
        ):
            chat_cache_client.daemon.configure(
                f'[models.routes]\n"{MODEL}" = {{ base_url = "{url}", api_key = "{key}" }}'
            )
            assert [await chat_cache_client(), await chat_cache_client()] == [None, "exact"]


@pytest.mark.parametrize(
    ("setting", "expected_hits"),
    [
        ("", [1, 0, 0, 0, 0, 0, 0]),
        ('scope = "temperature_zero"', [1, 1, 1, 1, 1, 0, 0]),
        ('scope = "all"', [1, 1, 1, 1, 1, 1, 1]),
        ("enabled = false", [0, 0, 0, 0, 0, 0, 0]),
    ],
)
async def test_scope_selects_cacheable_requests(cache_client, setting, expected_hits):
    cache_client.daemon.configure(f"[cache]\n{setting}")
    requests = [
        {"temperature": 0.0},
        {"tools": [make_tool_definition("bash")]},
        {"web_search_options": {}},
        {"messages": [QUESTION, make_assistant_message("Red."), make_user_message("Another.")]},
        {"messages": [QUESTION, make_tool_call("a"), make_tool_result("a", "Red.")]},
        {"temperature": 0.1},
        {"temperature": None},
    ]
    assert [await cache_client(**request) for request in requests] == [None] * len(requests)
    assert [await cache_client(**request) == "exact" for request in requests] == expected_hits


@pytest.mark.parametrize("api", [RESPONSES])
@pytest.mark.parametrize("state", [{"previous_response_id": "resp_1"}, {"conversation": "conv_1"}, {"store": True}])
async def test_stateful_request_is_never_cached(cache_client, state):
    cache_client.daemon.configure('[cache]\nscope = "all"')
    assert [await cache_client(**state), await cache_client(**state), cache_client.status] == [None, None, 200]


@pytest.mark.parametrize("api", [RESPONSES])
async def test_key_includes_string_input(cache_client):
    bodies = [{"model": MODEL, "temperature": 0, "input": text} for text in ("Red?", "Blue?", "Red?")]
    assert [await cache_client(body) for body in bodies] == [None, None, "exact"]


@with_and_without_streaming
async def test_temperature_zero_scope_caches_tool_calls(cache_client, stream):
    cache_client.daemon.configure('[cache]\nscope = "temperature_zero"')
    cache_client.provider.reply = make_tool_call("a")
    assert [await cache_client(tools=[make_tool_definition("bash")], stream=stream) for _ in range(2)] == [
        None,
        "exact",
    ]


async def test_compacted_history_is_never_cached(chat_cache_client):
    compacted = [make_user_message(f"{SUMMARY_PREFIX}\n\nThe build was fixed."), make_user_message("Go on.")]
    assert [await chat_cache_client(compacted), await chat_cache_client(compacted)] == [None, None]


@with_and_without_streaming
@pytest.mark.parametrize("defect", ["empty", "truncated", "not JSON", "error"])
async def test_incomplete_reply_is_not_stored(cache_client, stream, defect):
    def corrupt_body(text):
        if defect == "truncated":
            text = text.replace('"stop"', '"length"').replace('"end_turn"', '"max_tokens"')
            return text.replace('"completed"', '"incomplete"').replace('"STOP"', '"MAX_TOKENS"')
        if defect == "error":
            error = json.dumps(cache_client.api.build_error("Overloaded"))
            return f"data: {error}\n\n{text}" if stream else error
        return text.replace('{"', "{") if defect == "not JSON" else text

    set_provider_reply(
        cache_client, make_assistant_message("  " if defect == "empty" else "Red."), stream, corrupt_body
    )
    await asyncio.gather(cache_client(stream=stream), return_exceptions=True)
    assert (await cache_client.call_admin_api())["entries"] == 0
    set_provider_reply(cache_client, make_assistant_message("Red."), stream)
    assert [await cache_client(stream=stream), await cache_client(stream=stream)] == [None, "exact"]


async def test_truncated_stream_and_error_status_are_not_stored(cache_client):
    set_provider_reply(cache_client, make_assistant_message("Red."), True, lambda text: text[: len(text) // 2])
    await asyncio.gather(cache_client(stream=True), return_exceptions=True)

    async def reject_request(request):
        return web.json_response(
            cache_client.api.build_reply(make_assistant_message("Red."), UPSTREAM_REQUEST), status=400
        )

    cache_client.provider.override = reject_request
    await cache_client()
    assert (cache_client.status, (await cache_client.call_admin_api())["entries"]) == (400, 0)


async def test_cache_control_directives_are_applied(cache_client):
    def send_with_cache_control(value):
        return cache_client(headers={"cache-control": value})

    assert [
        await send_with_cache_control("no-store"),
        await cache_client(),
        await send_with_cache_control("No-Store"),
    ] == [None, None, None]
    assert await cache_client() == "exact"
    assert b"Answer 1." in cache_client.body
    assert await send_with_cache_control("no-cache") is None
    assert await send_with_cache_control("max-age=600") == "exact"
    assert b"Answer 3." in cache_client.body
    assert await send_with_cache_control("max-age=0") is None


async def test_explicit_key_is_scoped_by_credential_model_and_format(cache_client):
    key_options = {"headers": {"x-acs-cache-key": "color"}, "temperature": 1}
    assert [await cache_client("Name a color.", **key_options), await cache_client("Say a hue.", **key_options)] == [
        None,
        "exact",
    ]
    for variant in ({"key": "sk-other"}, {"model": "other"}, {"stream": True}, {"headers": {"x-acs-cache-key": "hue"}}):
        assert await cache_client(**key_options | variant) is None


@with_and_without_streaming
async def test_concurrent_identical_requests_share_one_upstream_call(cache_client, stream):
    release_event = cache_client.provider.block_responses()
    calls = asyncio.gather(*(cache_client(stream=stream) for _ in range(20)))
    await wait_for_calls(cache_client.daemon, 20)
    release_event.set()
    assert (await calls).count("exact") == 19
    assert len(cache_client.provider.received) == 1


@with_and_without_streaming
async def test_waiting_request_takes_over_when_first_client_disconnects(chat_cache_client, stream):
    release_event = chat_cache_client.provider.block_responses()
    first = asyncio.create_task(chat_cache_client(stream=stream))
    await wait_until(lambda: chat_cache_client.provider.received)
    others = asyncio.gather(*(chat_cache_client(stream=stream) for _ in range(5)))
    await wait_for_calls(chat_cache_client.daemon, 6)
    first.cancel()
    await wait_until(lambda: len(chat_cache_client.provider.received) == 2)
    release_event.set()
    assert (await others).count("exact") == 4


async def test_failed_reply_is_not_shared(chat_cache_client):
    release_event = chat_cache_client.provider.block_responses()
    chat_cache_client.provider.reply = make_assistant_message("")
    calls = asyncio.gather(*(chat_cache_client() for _ in range(5)))
    await wait_for_calls(chat_cache_client.daemon, 5)
    release_event.set()
    assert (await calls, len(chat_cache_client.provider.received)) == ([None] * 5, 5)


async def test_stream_is_stored_when_sdk_disconnects_at_final_event(chat_cache_client):
    async def close_late(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(
            b"".join(chat_cache_client.api.build_events(make_assistant_message("Red."), UPSTREAM_REQUEST))
        )
        await asyncio.sleep(0.2)
        return response

    chat_cache_client.provider.override = close_late
    async with openai.AsyncOpenAI(base_url=f"{chat_cache_client.daemon.url}/v1", api_key="sk-dummy") as client:
        for _ in range(2):
            stream = await client.chat.completions.create(model=MODEL, messages=[QUESTION], temperature=0, stream=True)
            assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "Red."
    assert len(chat_cache_client.provider.received) == 1


async def test_reply_survives_restart_and_is_deleted_on_expiry(chat_cache_client):
    daemon = chat_cache_client.daemon
    await chat_cache_client()
    await daemon.restart()
    assert await chat_cache_client() == "exact"
    daemon.configure("[cache]\nttl_minutes = 0.0000001")
    assert await chat_cache_client() is None
    await daemon.restart()
    await wait_until(lambda: not daemon.query_rows("SELECT * FROM replies"))


async def test_least_recently_used_replies_are_evicted(chat_cache_client):
    chat_cache_client.daemon.configure("[cache]\nmax_mb = 0.035")
    chat_cache_client.provider.reply = make_assistant_message("x" * 10_000)
    assert [await chat_cache_client(name) for name in "abcadacb"] == [
        None,
        None,
        None,
        "exact",
        None,
        "exact",
        "exact",
        None,
    ]
    chat_cache_client.provider.reply = make_assistant_message("x" * 40_000)
    assert [await chat_cache_client(name) for name in "eeb"] == [None, None, "exact"]
    stats = await chat_cache_client.call_admin_api()
    assert (stats["entries"], 30_000 < stats["bytes"] <= 35_000) == (3, True)


async def test_observe_mode_counts_hits_without_serving(chat_cache_client):
    chat_cache_client.daemon.configure('mode = "observe"')
    assert [await chat_cache_client(), await chat_cache_client()] == [None, None]
    stats = await chat_cache_client.call_admin_api()
    assert (stats["hits"], stats["shadowHits"]) == (0, 1)


async def test_disabled_state_writes_no_reply_text_to_disk(chat_cache_client):
    chat_cache_client.daemon.configure("[state]\nenabled = false")
    await chat_cache_client.daemon.restart()
    assert [await chat_cache_client(), await chat_cache_client()] == [None, "exact"]
    assert not any(
        b"Answer" in path.read_bytes() for path in chat_cache_client.daemon.state_directory.path.glob("acsd.db*")
    )


async def test_session_deletion_removes_replies_it_stored_or_read(chat_cache_client):
    for text, session in (("its own", "a"), ("shared", "b"), ("shared", "a"), ("another's", "b")):
        await chat_cache_client(text, session=session)
    assert await chat_cache_client.daemon.services.databases.ledger.run(replies.delete_replies, None, 0) == 0
    assert await chat_cache_client.daemon.services.databases.ledger.run(replies.delete_replies, "a", None) == 2
    chat_cache_client.daemon.services.reply_storage.clear_memory()
    assert [await chat_cache_client(text) for text in ("its own", "shared", "another's")] == [None, None, "exact"]


async def test_reply_in_flight_during_clear_is_not_stored(chat_cache_client):
    release_event = chat_cache_client.provider.block_responses()
    request_task = asyncio.create_task(chat_cache_client())
    await wait_until(lambda: chat_cache_client.provider.received)
    await chat_cache_client.call_admin_api("POST", "/clear")
    release_event.set()
    assert [await request_task, await chat_cache_client()] == [None, None]


async def test_storage_failure_is_a_cache_miss(chat_cache_client):
    with closing(sqlite3.connect(chat_cache_client.daemon.state_directory.path / "acsd.db")) as db:
        db.executescript("DROP TABLE replies; DROP TABLE reply_totals")
    assert (await chat_cache_client(), chat_cache_client.status) == (None, 200)
    assert chat_cache_client.daemon.services.faults.pop("cache")


@pytest.mark.parametrize("is_running", [True, False])
async def test_cache_commands_report_and_clear_entries(chat_cache_client, is_running):
    daemon = chat_cache_client.daemon
    assert [await chat_cache_client(), await chat_cache_client()] == [None, "exact"]
    live_stats = await chat_cache_client.call_admin_api()
    if not is_running:
        await daemon.stop()
    assert (await daemon.run_cli("cache", "stats", "--json")).json() == live_stats
    assert "1 exact, 0 semantic" in (await daemon.run_cli("cache", "stats")).text
    assert (await daemon.run_cli("cache", "clear")).text == "Deleted 1 stored reply.\n"
    if not is_running:
        await daemon.start()
    stats = await chat_cache_client.call_admin_api()
    assert (stats["entries"], stats["bytes"], stats["hits"], await chat_cache_client()) == (0, 0, 0, None)


@pytest.mark.parametrize(
    ("config", "headers", "expected_tier"),
    [
        ("", {}, None),
        ("[cache]\nmax_mb = 9", {}, None),
        ("[cache]\nenabled = true", {}, "exact"),
        ('[cache]\nscope = "all"', {}, "exact"),
        ("", {"x-acs-cache-key": "name"}, "exact"),
        ("", {"cache-control": "max-age=60"}, "exact"),
    ],
)
async def test_run_gets_cached_replies_only_on_request(chat, config, headers, expected_tier):
    chat.daemon.configure(config)
    run = await start_run(chat)
    for tier in (None, expected_tier):
        async with run.post([QUESTION], headers=headers, temperature=0) as response:
            await response.read()
        assert (response.status, response.headers.get("x-acs-cache")) == (200, tier)
