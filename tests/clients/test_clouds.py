"""Tests of Claude Code on Bedrock and Vertex AI, with the mock provider in their place."""

import base64
import json
import struct
import zlib

import pytest
from aiohttp import web

from acsd.wire import eventstream
from tests.clients.drivers import KEY
from tests.clients.script import DONE, TASK
from tests.clients.test_sessions import parametrize_clients
from tests.support.apis import MESSAGES
from tests.support.messages import make_assistant_message
from tests.support.provider import ReceivedRequest

FRAME_HEADERS = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
STRING_HEADER_TYPE = 7


def encode_frame(event):
    """Convert a server-sent event to a frame of AWS's binary event stream."""
    payload = json.dumps({"bytes": base64.b64encode(event.partition(b"data: ")[2].strip()).decode()}).encode()
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", STRING_HEADER_TYPE, len(value)) + value
        for name, value in FRAME_HEADERS.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


async def stream_bedrock_reply(request):
    if not request.path.endswith("/invoke-with-response-stream"):
        return web.json_response({})
    assert request.headers["authorization"] == f"Bearer {KEY}"
    received = ReceivedRequest(
        0, MESSAGES, request.path, {}, b"", {"model": "claude-sonnet-5"}, [], tokens=900, output=9
    )
    events = MESSAGES.build_events(make_assistant_message(DONE), received)
    return web.Response(body=b"".join(map(encode_frame, events)), content_type=eventstream.CONTENT_TYPE)


@pytest.mark.parametrize("cloud", ["BEDROCK", "VERTEX"])
@parametrize_clients("claude")
async def test_claude_call_to_cloud_provider_is_metered(client, provider, cloud):
    url = provider.url
    if cloud == "BEDROCK":
        url, provider.override = url.removesuffix("/v1"), stream_bedrock_reply
    client.write_file(".claude/settings.json", "{}")
    client.environ |= {f"CLAUDE_CODE_USE_{cloud}": "1", f"ANTHROPIC_{cloud}_BASE_URL": url}
    client.environ |= {"AWS_BEARER_TOKEN_BEDROCK": KEY, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    client.environ |= {"CLAUDE_CODE_SKIP_VERTEX_AUTH": "1", "ANTHROPIC_VERTEX_PROJECT_ID": "dummy"}
    client.environ |= {"METADATA_SERVER_DETECTION": "none"}
    assert DONE in (await client.send_prompt(TASK)).text
    assert client.daemon.query_rows("SELECT DISTINCT status, estimated FROM calls") == [{"status": 200, "estimated": 0}]
