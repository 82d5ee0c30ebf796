"""Tests that replies are relayed unchanged and unbuffered, and that a truncated reply never appears complete."""

import asyncio
import gzip
import json
from contextlib import suppress
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from acsd.proxy import reply_stream
from acsd.wire import DIALECTS
from acsd.wire.reply import Reply
from tests.support.apis import CHAT, MESSAGES, RESPONSES, parse_events
from tests.support.calls import make_unique_prompt, read_ledger, try_request
from tests.support.daemon import wait_until
from tests.support.messages import MODEL, make_assistant_message, make_user_message

HELLO = [make_user_message("Hello.")]
RECEIVED_REQUEST = SimpleNamespace(
    number=0,
    model=MODEL,
    tokens=700,
    cached=200,
    written=0,
    output=30,
    body={"stream_options": {"include_usage": True}},
)


def build_stream_events(api, text="Hello ~"):
    """Return the events that stream `text`, with each `~` replaced by multi-byte characters that a chunk can split."""
    return [
        event.replace(b"~", "ü世🙂".encode())
        for event in api.build_events(make_assistant_message(text), RECEIVED_REQUEST)
    ]


def join_client_events(events):
    """Join `events`, omitting the Chat Completions usage event, which the client did not request."""
    return b"".join(event for event in events if b'"choices": []' not in event)


def set_reply_steps(provider, *steps, content_type="text/event-stream"):
    """Make `provider` run `steps`: bytes to send, an event to wait for, or None to close the connection."""

    async def handle_request(request):
        response = web.StreamResponse(headers={"content-type": content_type})
        await response.prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
            elif isinstance(step, bytes):
                await response.write(step)
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            else:
                await step.wait()
        return response

    provider.override = handle_request


async def read_until_payload_error(response):
    received = b""
    with pytest.raises(aiohttp.ClientPayloadError):
        while chunk := await response.content.readany():
            received += chunk
    return received


async def test_relay_forwards_each_event_before_next_is_sent(agent, provider):
    events = [event for event in build_stream_events(agent.api) if join_client_events([event])]
    arrived = [asyncio.Event() for _ in events]
    set_reply_steps(provider, *(step for pair in zip(events, arrived, strict=True) for step in pair))
    async with agent.post(HELLO, stream=True) as response:
        for event, has_arrived in zip(events, arrived, strict=True):
            assert await response.content.readexactly(len(event)) == event
            has_arrived.set()
        assert await response.read() == b""


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
async def test_stream_split_at_every_byte_is_relayed_and_metered(agent, daemon, provider, line_end):
    events = [event.replace(b"\n", line_end) for event in build_stream_events(agent.api)]
    set_reply_steps(provider, *(bytes([byte]) for byte in b"".join(events)))
    assert (await try_request(agent, HELLO, stream=True)).body == join_client_events(events)
    (row,) = read_ledger(daemon)
    assert (row["input_tokens"], row["cache_read_tokens"], row["output_tokens"], row["estimated"]) == (700, 200, 30, 0)


async def test_multi_megabyte_event_is_relayed(agent, daemon, provider):
    events = build_stream_events(agent.api, "x" * 3_000_000)
    set_reply_steps(provider, *events)
    assert (await try_request(agent, HELLO, stream=True)).body == join_client_events(events)
    assert read_ledger(daemon)[0]["output_tokens"] == 30


async def test_protocol_text_in_content_is_relayed_as_content(agent, daemon, provider):
    text = (
        'data: [DONE]\n\ndata: {"type":"message_stop"}\n\n{"type":"response.completed","choices":[],"prompt_tokens":1}'
    )
    provider.reply, provider.pause_seconds = make_assistant_message(text * 2), 0.002
    upstream_request = await agent.send_request(HELLO, stream=True)
    assert agent.api.extract_streamed_text(agent.response_body) == text * 2
    assert [(row["output_tokens"], row["estimated"]) for row in read_ledger(daemon)] == [(upstream_request.output, 0)]


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
async def test_usage_event_is_always_requested_but_relayed_only_on_request(chat, daemon, options):
    upstream_request = await chat.send_request(HELLO, stream=True, stream_options=options)
    assert upstream_request.body["stream_options"] == {"include_usage": True}
    assert any("usage" in event for event in parse_events(chat.response_body)) is (options == {"include_usage": True})
    assert read_ledger(daemon)[0]["input_tokens"] == upstream_request.tokens


async def test_event_with_usage_and_content_is_relayed(chat, provider):
    last_event = b'data: {"choices":[{"delta":{"content":"!"},"finish_reason":"stop"}],"usage":{"prompt_tokens":5}}\n\n'
    set_reply_steps(provider, last_event, b"data: [DONE]\n\n")
    assert (await try_request(chat, HELLO, stream=True)).body == last_event + b"data: [DONE]\n\n"


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500, 529])
@pytest.mark.parametrize("stream", [False, True])
async def test_provider_error_is_relayed_unchanged_and_costs_nothing(agent, daemon, provider, status, stream):
    body = b'{ "error": {"message": "caf\xc3\xa9"} }\n'
    headers = [("retry-after", "17"), ("x-should-retry", "true"), ("request-id", "r1"), ("link", "a"), ("link", "b")]

    async def send_error(request):
        return web.Response(status=status, body=body, headers=headers, content_type="application/problem+json")

    provider.override = send_error
    result = await try_request(agent, HELLO, stream=stream)
    assert (result.status, result.body, result.headers["content-type"]) == (status, body, "application/problem+json")
    assert set(headers) <= {(name.lower(), value) for name, value in result.headers.items()}
    assert [(row["status"], row["cost_usd"]) for row in read_ledger(daemon)] == [(status, 0)]
    # Only a request that acsd changed is tried again, as the client sent it.
    assert all(
        received.body != agent.api.build_request(HELLO, max_tokens=20, stream=stream)
        for received in provider.received[:-1]
    )


async def test_compressed_reply_is_readable_and_metered(agent, daemon, provider):
    reply = agent.api.build_reply(make_assistant_message("ok"), RECEIVED_REQUEST)

    async def send_gzip_reply(request):
        headers = {"content-encoding": "gzip", "content-type": "application/json"}
        return web.Response(body=gzip.compress(json.dumps(reply).encode()), headers=headers)

    provider.override = send_gzip_reply
    assert json.loads((await try_request(agent, HELLO)).body) == reply
    assert read_ledger(daemon)[0]["input_tokens"] == 700


@pytest.mark.parametrize("event_count", [0, 2], ids=["before the reply", "mid-stream"])
async def test_client_disconnect_cancels_call_and_is_charged_an_estimate(agent, daemon, provider, event_count):
    canceled = asyncio.Event()

    async def block_until_canceled(request):
        if event_count:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"".join(build_stream_events(agent.api)[:event_count]))
        try:
            await asyncio.Event().wait()
        finally:
            canceled.set()

    provider.override = block_until_canceled
    call = asyncio.ensure_future(agent.post(make_unique_prompt(1), stream=True))
    await wait_until(lambda: provider.received)
    if event_count:
        await (await call).content.readany()
        call.result().close()
    call.cancel()
    await wait_until(canceled.is_set)
    (row,) = await wait_until(lambda: read_ledger(daemon))
    assert row["estimated"] and row["input_tokens"] >= 700 and row["cost_usd"] > 0


@pytest.mark.parametrize("final_steps", [[None], []], ids=["dropped", "closed cleanly"])
async def test_truncated_stream_ends_with_error_event(agent, daemon, provider, final_steps):
    *complete_events, truncated_event = build_stream_events(agent.api, "word " * 200)[: 3 if agent.api is CHAT else 5]
    set_reply_steps(provider, *complete_events, truncated_event[:30], *final_steps)
    async with agent.post(HELLO, stream=True) as response:
        received = await read_until_payload_error(response)
    assert received.startswith(b"".join(complete_events))
    assert "before its reply was complete" in parse_events(received)[-1]["error"]["message"]
    (row,) = read_ledger(daemon)
    assert row["estimated"] and row["output_tokens"] >= 100


async def test_official_sdks_raise_on_truncated_stream(daemon, provider):
    openai_client = openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="k")
    anthropic_client = anthropic.AsyncAnthropic(base_url=daemon.url, api_key="k")
    calls = {
        CHAT: lambda: openai_client.chat.completions.create(model=MODEL, messages=HELLO, stream=True),
        RESPONSES: lambda: openai_client.responses.create(model=MODEL, input="Hello.", stream=True),
        MESSAGES: lambda: anthropic_client.messages.create(model=MODEL, messages=HELLO, max_tokens=9, stream=True),
    }
    async with openai_client, anthropic_client:
        for api, call in calls.items():
            first, second, *_ = build_stream_events(api)
            set_reply_steps(provider, first, second[:40], None)
            with pytest.raises((openai.APIError, anthropic.APIError), match="before its reply was complete"):
                _ = [event async for event in await call()]


@pytest.mark.parametrize("missing_bytes", [1, 2])
async def test_stream_without_final_blank_line_is_complete(agent, daemon, provider, missing_bytes):
    events = build_stream_events(agent.api)
    set_reply_steps(provider, b"".join(events)[:-missing_bytes])
    assert (await try_request(agent, HELLO, stream=True)).body == join_client_events(events)[:-missing_bytes]
    assert not read_ledger(daemon)[0]["estimated"]


async def test_chat_stream_with_finish_reason_needs_no_done_event(chat, provider):
    set_reply_steps(provider, *build_stream_events(CHAT)[:-1])
    assert (await try_request(chat, HELLO, stream=True)).body == join_client_events(build_stream_events(CHAT)[:-1])


async def test_truncated_json_reply_fails(agent, provider):
    set_reply_steps(provider, b'{"id": "', None, content_type="application/json")
    with suppress(aiohttp.ClientPayloadError):
        assert (await try_request(agent, HELLO)).status == 502


async def test_request_timeout_applies_per_read(agent, daemon, provider):
    daemon.configure("request_timeout_ms = 500")
    provider.pause_seconds = 0.11
    await agent.send_request(HELLO, stream=True)
    assert agent.api.extract_streamed_text(agent.response_body) == "ok"


async def test_read_timeout_before_reply_returns_504_and_is_charged_an_estimate(agent, daemon, provider):
    daemon.configure("request_timeout_ms = 200")
    provider.override = lambda request: asyncio.Event().wait()
    result = await try_request(agent, HELLO)
    assert result.status == 504 and "200 ms" in result.message
    assert [(row["status"], row["estimated"]) for row in read_ledger(daemon)] == [(504, 1)]


async def test_read_timeout_in_stream_ends_with_error_event(agent, daemon, provider):
    daemon.configure("request_timeout_ms = 300")
    set_reply_steps(provider, build_stream_events(agent.api)[0] + b": busy\n\n", asyncio.Event())
    async with agent.post(HELLO, stream=True) as response:
        assert "300 ms" in parse_events(await read_until_payload_error(response))[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "is_relayed"), [({"citations": ["a"]}, True), ({"tier": "flex"}, True), ({"tier": "default"}, False)]
)
async def test_hidden_usage_event_loses_no_field(chat, daemon, provider, fields, is_relayed):
    content_event = {"tier": "default", "choices": [{"delta": {"content": "!"}, "finish_reason": "stop"}]}
    usage_event = {"id": "c", "choices": [], "usage": {"prompt_tokens": 5}, "extra": None} | fields
    events = [b"data: %b\n\n" % json.dumps(event).encode() for event in (content_event, usage_event)]
    set_reply_steps(provider, *events, b"data: [DONE]\n\n")
    _, *other_events = parse_events((await try_request(chat, HELLO, stream=True)).body)
    placeholder = {"choices": [{"index": 0, "delta": {}, "finish_reason": None}]}
    assert other_events == [usage_event | placeholder] * is_relayed and read_ledger(daemon)[0]["input_tokens"] == 5


@pytest.mark.parametrize(
    ("keep_alive", "content_type"),
    [
        (b": busy\n", "text/event-stream"),
        (b'event: ping\ndata: {"type": "ping"}\n\n', "text/event-stream"),
        (b"\n", "application/json"),
    ],
)
async def test_keep_alive_ends_reading_ahead(agent, daemon, provider, monkeypatch, keep_alive, content_type):
    monkeypatch.setattr(reply_stream, "READ_AHEAD_SECONDS", 3600)
    daemon.configure(f'[fallback.models]\n"{MODEL}" = ["other"]\n')
    set_reply_steps(provider, keep_alive, asyncio.Event(), content_type=content_type)
    async with asyncio.timeout(60), agent.post(HELLO, stream="stream" in content_type) as response:
        assert await response.content.readexactly(len(keep_alive)) == keep_alive


@pytest.mark.parametrize("path", [(), ("message",), ("response",)])
def test_input_transformations_are_read_from_body_or_stream(path):
    payload = {
        "input_transformations": [
            {"type": "thinking_dropped", "reason": "prefix_binding_mismatch"},
            {"type": "thinking_mismatch_allowed", "reason": "prefix_binding_mismatch"},
            {"type": "reasoning", "action": "removed", "reason": "model_mismatch"},
        ]
    }
    body = b"data: %b\n\n" % json.dumps({path[0]: payload}).encode() if path else json.dumps(payload).encode()
    transformations = Reply(DIALECTS["messages"], 200, body, bool(path)).read_input_transformations()
    flags = [(item.is_dropped, item.is_caused_by_prefix) for item in transformations]
    assert flags == [(True, True), (False, True), (True, False)]
