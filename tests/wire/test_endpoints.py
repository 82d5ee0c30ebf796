"""Every spelling of a model call's path is metered, and reaches the provider at the right URL with the right key."""

import base64
import json
import struct
import zlib
from types import SimpleNamespace

import anthropic
import openai
import pytest
from aiohttp import web
from yarl import URL

from acsd.config.schema import Config, UpstreamSettings
from acsd.upstream.headers import build_upstream_headers
from acsd.upstream.routing import resolve_route
from acsd.wire import eventstream
from acsd.wire.endpoints import Operation, parse_endpoint, replace_path_model
from tests.support.agent import KEY
from tests.support.apis import CHAT, MESSAGES
from tests.support.calls import ALL_PRICES, CHEAP_MODEL, read_ledger, try_request
from tests.support.messages import MODEL, make_assistant_message, make_user_message

HELLO = [make_user_message("Hello.")]
VERTEX = "/projects/p/locations/global/publishers"
BEDROCK_MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
GOOGLE_URL, AZURE_URL = "https://generativelanguage.googleapis.com", "https://r.openai.azure.com"


@pytest.fixture
def root_upstream(daemon, provider):
    """Make the provider's bare host the upstream, as for Azure, Vertex AI and Bedrock."""
    daemon.environ["ACS_UPSTREAM_BASE_URL"] = provider.url.removesuffix("/v1")
    daemon.configure("")


def build_route(base_url):
    return resolve_route("m", Config(upstream=UpstreamSettings(base_url=base_url, api_key="secret")), {})


def reply_with_json(provider, reply):
    async def send_reply(request):
        return web.json_response(reply)

    provider.override = send_reply


@pytest.mark.parametrize(
    "template", ["/v1/v1{}", "/v1//v1/{}/", "/v1/api/v1{}", "/v1/.{}", "/%761{}", "/v1{};a=b", "upper", "escaped"]
)
async def test_any_spelling_of_model_path_is_stopped_by_budget(agent, daemon, provider, http_client, template):
    daemon.configure("[budget.total]\ntokens = 1\n")
    path = agent.api.path
    paths = {"upper": f"/v1{path[:-1]}{path[-1].upper()}", "escaped": f"/v1{path[:-1]}%{ord(path[-1]):x}"}
    url = URL(daemon.url + paths.get(template, template.format(path)), encoded=True)
    async with http_client.post(url, json=agent.api.build_request(HELLO)) as response:
        assert "total budget" in await response.text()
    assert not provider.received and not provider.relayed


@pytest.mark.parametrize(
    "path", ["/threads/t/messages", "/messages/batches", "/responses/r/cancel", "/responses/input_tokens", "/files"]
)
def test_other_paths_are_not_model_calls(path):
    assert parse_endpoint(path).operation is Operation.OTHER


@pytest.mark.parametrize(
    ("base_url", "path", "expected", "key_headers"),
    [
        ("https://h/v1", "/v1/messages", "https://h/v1/messages", {"x-api-key", "authorization"}),
        ("https://h/anthropic", "/v1/messages", "https://h/anthropic/v1/messages", {"x-api-key", "authorization"}),
        ("https://h/api/v4", "/v1/chat/completions", "https://h/api/v4/chat/completions", {"authorization"}),
        ("gemini", "/v1beta/models/m:countTokens", f"{GOOGLE_URL}/v1beta/models/m:countTokens", {"x-goog-api-key"}),
        ("gemini", "/models/m:generateContent", f"{GOOGLE_URL}/v1beta/models/m:generateContent", {"x-goog-api-key"}),
        ("gemini", "/upload/v1beta/files", f"{GOOGLE_URL}/upload/v1beta/files", {"x-goog-api-key"}),
        ("gemini", "/chat/completions", f"{GOOGLE_URL}/v1beta/openai/chat/completions", {"authorization"}),
        (GOOGLE_URL, "/models/m:generateContent", f"{GOOGLE_URL}/v1/models/m:generateContent", {"x-goog-api-key"}),
        (
            "https://h",
            f"{VERTEX}/anthropic/models/m:rawPredict",
            f"https://h/v1{VERTEX}/anthropic/models/m:rawPredict",
            {"authorization"},
        ),
        ("https://h", "/model/anthropic.m/invoke", "https://h/model/anthropic.m/invoke", {"authorization"}),
        (
            f"{AZURE_URL}/openai/v1?api-version=1",
            "/openai/deployments/d/embeddings",
            f"{AZURE_URL}/openai/deployments/d/embeddings?api-version=1",
            {"api-key"},
        ),
        ("openai", "/openai/deployments/d/embeddings", "https://api.openai.com/v1/embeddings", {"authorization"}),
    ],
)
def test_upstream_url_and_key_header_follow_the_api(base_url, path, expected, key_headers):
    route = build_route(base_url)
    url = route.build_url(path)
    assert (str(url), set(build_upstream_headers({}, route, frozenset(), None, url))) == (expected, key_headers)


@pytest.mark.parametrize(
    ("template", "model"),
    [
        ("/v1beta/models/{}:generateContent", "google/gemini-3-pro"),
        (VERTEX + "/anthropic/models/{}:streamRawPredict", "claude-sonnet-4-5@20250929"),
        ("/model/{}/invoke", "anthropic.claude-v1%3A0"),
        ("/openai/deployments/{}/chat/completions", "chat-prod"),
    ],
)
def test_model_in_path_is_replaced(template, model):
    assert replace_path_model(template.format(model), "other") == template.format("other")


@pytest.mark.usefixtures("root_upstream")
@pytest.mark.parametrize("is_run", [False, True])
async def test_azure_sdk_calls_are_metered(daemon, provider, http_client, is_run):
    prefix = "/run/r1" * is_run
    registration = {"params": {"upstream": provider.url.removesuffix("/v1")}, "headers": daemon.admin_headers}
    async with http_client.post(f"{daemon.url}/admin/runs/r1", **registration) as response:
        assert response.status == 200
    options = {"azure_endpoint": daemon.url + prefix, "api_key": KEY, "api_version": "2025-04-01", "max_retries": 0}
    async with openai.AsyncAzureOpenAI(**options) as client:
        chunks = [
            chunk async for chunk in await client.chat.completions.create(model=MODEL, messages=HELLO, stream=True)
        ]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ok"
        assert (await client.responses.create(model=MODEL, input="Hello.")).output_text == "ok"
    assert [(received.path, received.headers["api-key"]) for received in provider.received] == [
        (f"/openai/deployments/{MODEL}/chat/completions?api-version=2025-04-01", KEY),
        ("/openai/responses?api-version=2025-04-01", KEY),
    ]
    rows = [(row["model"], row["input_tokens"], row["run_id"]) for row in read_ledger(daemon)]
    assert rows == [(MODEL, received.tokens, "r1" * is_run) for received in provider.received]


@pytest.mark.usefixtures("root_upstream")
async def test_azure_deployment_changes_only_with_the_model(daemon, provider):
    daemon.configure(f'[upstream]\napi_key = "own"\n[cheaper.models]\n"{MODEL}" = "{CHEAP_MODEL}"\n', ALL_PRICES)
    options = {"azure_endpoint": daemon.url, "azure_deployment": "prod", "api_key": KEY, "api_version": "1"}
    async with openai.AsyncAzureOpenAI(**options) as client:
        for priority in ("normal", "low"):
            await client.chat.completions.create(
                model=MODEL, messages=HELLO, extra_headers={"x-acs-priority": priority}
            )
    assert [received.path.split("/")[3] for received in provider.received] == ["prod", CHEAP_MODEL]
    assert provider.last.headers["api-key"] == "own" and KEY not in str(provider.last.headers)


@pytest.mark.usefixtures("root_upstream")
async def test_vertex_sdk_call_is_metered(daemon, provider):
    options = {"base_url": f"{daemon.url}/v1", "region": "global", "project_id": "p", "access_token": "token"}
    async with anthropic.AsyncAnthropicVertex(**options) as client:
        await client.messages.create(model=MODEL, messages=HELLO, max_tokens=9)
    assert (
        provider.last.path == f"/v1{VERTEX}/anthropic/models/{MODEL}:rawPredict" and "model" not in provider.last.body
    )
    assert [(row["model"], row["input_tokens"]) for row in read_ledger(daemon)] == [(MODEL, provider.last.tokens)]


@pytest.mark.usefixtures("root_upstream")
async def test_bedrock_stream_is_relayed_unchanged_and_metered(daemon, provider, http_client):
    def encode_frame(event):
        payload = json.dumps({"bytes": base64.b64encode(event.partition(b"data: ")[2].strip()).decode()}).encode()
        headers = b"\x0b:event-type\x07\x00\x05chunk"
        prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
        return frame + struct.pack(">I", zlib.crc32(frame))

    async def send_stream(request):
        return web.Response(body=stream, content_type=eventstream.CONTENT_TYPE)

    counts = SimpleNamespace(number=0, model=MODEL, tokens=700, cached=200, written=0, output=30)
    stream = b"".join(map(encode_frame, MESSAGES.build_events(make_assistant_message("ok"), counts)))
    provider.override, path = send_stream, f"/model/{BEDROCK_MODEL}/invoke-with-response-stream"
    async with http_client.post(daemon.url + path, json={"max_tokens": 9, "messages": HELLO}) as response:
        assert await response.read() == stream and provider.relayed[0][0].path == path
    rows = [(row["model"], row["input_tokens"], row["output_tokens"], row["estimated"]) for row in read_ledger(daemon)]
    assert rows == [(BEDROCK_MODEL, 700, 30, 0)]


@pytest.mark.parametrize(
    ("path", "authorization", "expected_text"),
    [
        (f"/model/{BEDROCK_MODEL}/converse-stream", "Bearer key", "cannot meter"),
        ("/model/amazon.nova-pro-v1:0/invoke", "Bearer key", "cannot meter"),
        (f"/v1{VERTEX}/mistralai/models/m:rawPredict", "Bearer key", "cannot meter"),
        (f"/model/{BEDROCK_MODEL}/invoke", "AWS4-HMAC-SHA256 Credential=a", "AWS_BEARER_TOKEN_BEDROCK"),
    ],
)
async def test_unsupported_cloud_call_is_refused(daemon, provider, http_client, path, authorization, expected_text):
    async with http_client.post(daemon.url + path, json={}, headers={"authorization": authorization}) as response:
        assert response.status == 400 and expected_text in await response.text()
    assert not provider.received and not provider.relayed


@pytest.mark.parametrize(
    ("path", "fields", "usage", "output_tokens"),
    [
        ("/embeddings", {"input": ["one", "two"]}, {"prompt_tokens": 900, "total_tokens": 900}, 0),
        ("/embeddings", {"input": [[1, 2, 3]]}, {"total_tokens": 900}, 0),
        ("/completions", {"prompt": "one two", "max_tokens": 9}, {"prompt_tokens": 900, "completion_tokens": 7}, 7),
    ],
)
async def test_single_input_call_is_metered_unshaped_and_budgeted(
    chat, daemon, provider, path, fields, usage, output_tokens
):
    daemon.configure(f'[budget.total]\ntokens = 900\n[cheaper.models]\n"*" = "{CHEAP_MODEL}"\n')
    reply_with_json(provider, {"usage": usage})
    body = json.dumps({"model": MODEL} | fields, indent=1).encode()
    results = [await try_request(chat, body, path=path, headers={"x-acs-priority": "low"}) for _ in range(2)]
    assert [result.status for result in results] == [200, 402] and [raw for _, raw in provider.relayed] == [body]
    assert [(row["input_tokens"], row["output_tokens"]) for row in read_ledger(daemon)] == [(900, output_tokens)]
    assert not daemon.query_rows("SELECT id FROM albums")


async def test_gemini_embedding_without_usage_is_charged_an_estimate(chat, daemon, provider):
    reply_with_json(provider, {"embeddings": [{"values": [0.5]}]})
    body = {"requests": [{"model": f"models/{MODEL}", "content": {"parts": [{"text": "word " * 500}]}}]}
    assert (await try_request(chat, body, path=f"/models/{MODEL}:batchEmbedContents")).status == 200
    (row,) = read_ledger(daemon)
    assert (row["model"], row["estimated"], row["output_tokens"]) == (MODEL, 1, 0) and 500 <= row["input_tokens"] < 520


@pytest.mark.parametrize("stream", [False, True])
async def test_gemini_interaction_is_relayed_and_metered(chat, daemon, provider, stream):
    async def send_reply(request):
        return web.Response(body=reply, content_type="text/event-stream" if stream else "application/json")

    counts = {"total_input_tokens": 90, "total_cached_tokens": 40, "total_output_tokens": 3, "total_thought_tokens": 4}
    event = {"event_type": "interaction.completed", "interaction": {"usage": counts}}
    reply = (f"data: {json.dumps(event)}\n\n" if stream else json.dumps(event["interaction"])).encode()
    provider.override, body = send_reply, {"model": MODEL, "input": "Hello.", "stream": stream}
    assert (await try_request(chat, body, path="beta/interactions")).body == reply
    rows = [(row["input_tokens"], row["cache_read_tokens"], row["output_tokens"]) for row in read_ledger(daemon)]
    assert rows == [(90, 40, 7)] and provider.relayed[0][0].path == "/v1beta/interactions"


async def test_streamed_completion_requests_and_hides_usage(chat, daemon, provider):
    async def send_stream(request):
        return web.Response(body=b"".join(events), content_type="text/event-stream")

    usage = CHAT.build_usage(SimpleNamespace(tokens=40, cached=0, output=3))
    payloads = [{"choices": [{"text": "ok", "finish_reason": "stop"}]}, {"choices": [], "usage": usage}]
    events = [*(b"data: %b\n\n" % json.dumps(payload).encode() for payload in payloads), b"data: [DONE]\n\n"]
    provider.override, body = send_stream, {"model": MODEL, "prompt": "Say", "stream": True}
    assert (await try_request(chat, body, path="/completions")).body == events[0] + events[2]
    assert json.loads(provider.relayed[0][1]) == body | {"stream_options": {"include_usage": True}}
    assert read_ledger(daemon)[0]["output_tokens"] == 3
