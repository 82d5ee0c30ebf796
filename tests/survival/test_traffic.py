"""Tests of one daemon under heavy or malformed traffic. tests/server/test_relay.py covers single stream failures."""

import asyncio
import json
import random
import zlib
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from tests.support.agent import KEY, Agent
from tests.support.apis import APIS, CHAT
from tests.support.daemon import wait_until
from tests.support.messages import make_assistant_message, make_session, make_user_message
from tests.support.survival import PausedStream, get_memory_megabytes, linux_only, scale_count

SSE_HEADERS = {"content-type": "text/event-stream"}
MAX_MEMORY_MEGABYTES = 700


@pytest.fixture
async def client(daemon_process, provider, http_client):
    """Yield an `Agent`. Afterward, assert that the daemon still serves, counted no fault and stored no key."""
    await daemon_process.start()
    client = Agent(CHAT, daemon_process, provider, http_client)
    yield client
    provider.override = None
    await client.send_request([make_user_message("Still there?")], "after")
    assert not (await daemon_process.run_cli("status", "--json")).json()["faults"]
    assert not [path for path in daemon_process.state_directory.path.iterdir() if KEY.encode() in path.read_bytes()]


def mutate_bytes(data, rng):
    """Return `data` with a random range replaced by a random byte sequence."""
    data, start = bytearray(data), rng.randrange(len(data))
    replacements = [
        b"",
        b"\xff",
        b"\n\n",
        b"\r",
        b'"',
        b"[",
        b"}",
        b"\\",
        b"null",
        b"-1e999",
        b"\\ud83d",
        rng.randbytes(4),
    ]
    data[start : start + rng.choice([0, 1, 8, 200])] = rng.choice(replacements)
    return bytes(data)


def mutate_json(value, rng):
    """Return the JSON `value` with one random node replaced by a value of an unexpected type."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json(value[key], rng)
        return value
    return rng.choice([None, True, -1, 1.5, 10**30, "", "\ud83d", [], [None], [[]], {}, {"type": []}])


async def test_concurrent_streams_are_all_recorded(client, provider):
    stream_count, release_event = scale_count(100, 500), provider.block_responses()
    calls = asyncio.gather(
        *(client.send_request([make_user_message(f"Task {n}")], f"s{n}", stream=True) for n in range(stream_count))
    )
    await wait_until(lambda: len(provider.received) == stream_count)
    release_event.set()
    await calls
    assert len(client.daemon.query_rows("SELECT id FROM calls WHERE status = 200")) == stream_count


async def test_reload_does_not_interrupt_stream(client):
    async with PausedStream(client) as stream:
        client.daemon.configure('mode = "observe"')
        assert (await client.daemon.run_cli("reload")).code == 0
        assert await stream.finish()


@linux_only
async def test_backpressure_blocks_only_stream_of_stalled_client(client, provider):
    event, written = (
        CHAT.build_events(
            make_assistant_message("x" * 200_000), await client.send_request([make_user_message("hello")])
        )[1],
        [],
    )

    async def stream_forever(request):
        provider.override = None
        response = web.StreamResponse(headers=SSE_HEADERS)
        await response.prepare(request)
        while True:
            await response.write(event)
            written.append(len(event))

    provider.override = stream_forever
    async with client.post([make_user_message("Never stop.")], stream=True):
        for number in range(20):
            await client.send_request([make_user_message(f"Task {number}")], "other")
        await asyncio.sleep(0.5)
        assert sum(written) < 100 << 20
        assert get_memory_megabytes(client.daemon) < MAX_MEMORY_MEGABYTES


async def test_faulty_upstream_replies_never_look_successful(client, provider):
    client.daemon.configure("request_timeout_ms = 1000")
    upstream_request = await client.send_request([make_user_message("hello")])
    streams = {
        api.path: b"".join(api.build_events(make_assistant_message("héllo ✓"), upstream_request))
        for api in APIS.values()
    }

    async def send_faulty_reply(request):
        failure, body = (
            request.headers["x-failure"],
            streams[request.path.removeprefix("/v1")].replace(b"llo", "✓".encode()),
        )
        if failure == "html":
            return web.Response(status=502, text="<h1>Bad gateway</h1>", content_type="text/html")
        response = web.StreamResponse(headers=SSE_HEADERS)
        await response.prepare(request)
        for index in range(0, len(body) if failure == "trickle" else 0, 7):
            await response.write(body[index : index + 7])
            await asyncio.sleep(0)
        if failure != "trickle":
            await response.write(body[:50] + "✓".encode()[:2])
            await asyncio.sleep(3 if failure == "stall" else 0)
        if failure == "reset":
            request.transport.abort()
        return response

    async def is_answered(api, failure):
        agent = Agent(api, client.daemon, provider, client.http_client)
        with suppress(aiohttp.ClientPayloadError):
            async with agent.post(
                [make_user_message("hello")], failure, headers={"x-failure": failure}, stream=True
            ) as response:
                assert KEY.encode() not in await response.read()
                return response.status == 200
        return False

    provider.override = send_faulty_reply
    cases = [(api, failure) for api in APIS.values() for failure in ("html", "trickle", "cut", "stall", "reset")]
    assert await asyncio.gather(*(is_answered(*case) for case in cases)) == [
        failure == "trickle" for _, failure in cases
    ]


@linux_only
async def test_oversized_and_deeply_nested_bodies_are_rejected_in_bounded_memory(client, provider):
    compressor, megabyte = zlib.compressobj(wbits=31), bytes(1 << 20)
    compressed_body = (
        b"".join(compressor.compress(megabyte) for _ in range(scale_count(200, 1000))) + compressor.flush()
    )
    nested_body = b'{"model":"m","messages":[{"role":"user","content":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}]}"
    cases = [
        (compressed_body, {"content-encoding": "gzip"}, 413),
        (nested_body, {}, 400),
        (b"{", {"content-length": "999999999"}, 413),
    ]
    for body, headers, status in cases:
        async with client.post(body, headers=headers | {"connection": "close"}) as response:
            assert response.status == status
    assert not provider.received
    assert get_memory_megabytes(client.daemon, "VmHWM") < MAX_MEMORY_MEGABYTES


async def test_fuzzed_requests_and_replies_never_cause_a_fault(client, provider):
    rng, upstream_request = random.Random(7), await client.send_request([make_user_message("hello")])
    history = make_session("Fix the build.", count=2, tokens=20)

    async def send_fuzzed_reply(request):
        api = provider.last.api if is_valid else CHAT
        events = api.build_events(history[2] | {"content": "Done."}, upstream_request)
        if not is_valid or rng.random() < 0.3:
            return web.json_response(
                mutate_json(api.build_reply(make_assistant_message("Done."), upstream_request), rng)
            )
        index = rng.randrange(len(events) - (api is CHAT))
        head, _, data = events[index].partition(b"data: ")
        mutated_event = head + b"data: " + json.dumps(mutate_json(json.loads(data), rng)).encode() + b"\n\n"
        events[index] = rng.choice([mutated_event, mutate_bytes(events[index], rng)])
        return web.Response(body=b"".join(events), headers=SSE_HEADERS)

    provider.override = send_fuzzed_reply
    for number in range(scale_count(300, 6000)):
        api, is_valid = rng.choice(list(APIS.values())), rng.random() < 0.4
        body = json.dumps(api.build_request(history, stream=True)).encode()
        if not is_valid:
            body = rng.choice([mutate_bytes(body, rng), json.dumps(mutate_json(json.loads(body), rng)).encode()])
        with suppress(aiohttp.ClientPayloadError):
            async with Agent(api, client.daemon, provider, client.http_client).post(
                body, f"s{number % 20}"
            ) as response:
                assert b"acsd_fault" not in await response.read(), body
