"""Baselines for the overhead benchmark: a provider that does no work, and a proxy that only copies bytes.

python -m benchmarks.bare PORT              the provider
python -m benchmarks.bare PORT UPSTREAM     the relay
"""

import asyncio
import sys
from functools import partial
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from tests.support.apis import APIS
from tests.support.messages import make_assistant_message

# A request that contains LONG_STREAM gets a stream of LONG_STREAM_EVENTS events.
LONG_STREAM, LONG_STREAM_EVENTS = "stream at length", 2000


async def send_reply(api, request):
    body = await request.read()
    tokens, request_fields = len(body) // 4, {"stream_options": {"include_usage": True}}
    upstream_request = SimpleNamespace(
        number=1, model="gpt-5.4", body=request_fields, tokens=tokens, cached=tokens * 9 // 10, written=0, output=2
    )
    if not any(b'"stream":true' in end.replace(b" ", b"") for end in (body[:200], body[-200:])):
        return web.json_response(api.build_reply(make_assistant_message("word word"), upstream_request))
    events = api.build_events(make_assistant_message("word word"), upstream_request)
    if LONG_STREAM.encode() in body[:500]:
        delta = next(index for index, event in enumerate(events) if b'"word"' in event)
        events[delta:delta] = [events[delta]] * (LONG_STREAM_EVENTS - len(events))
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in events:
        await response.write(event)
        await asyncio.sleep(0)
    return response


async def relay_request(session, upstream, request):
    async with session.post(upstream + request.path, data=await request.read()) as reply:
        response = web.StreamResponse(status=reply.status, headers={"content-type": reply.content_type})
        await response.prepare(request)
        while chunk := await reply.content.readany():
            await response.write(chunk)
    return response


async def create_app(upstream=None):
    app, session = web.Application(client_max_size=1 << 30), aiohttp.ClientSession()
    app.on_cleanup.append(lambda _: session.close())
    for api in APIS.values():
        app.router.add_post(
            f"/v1{api.path}", partial(relay_request, session, upstream) if upstream else partial(send_reply, api)
        )
    return app


if __name__ == "__main__":
    web.run_app(create_app(*sys.argv[2:]), host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None)
