"""A strict mock provider for all four APIs. It counts four characters as one token.

It validates tool call pairing, call ids, cache marker limits and reasoning signatures. Messages caches only at the
breakpoints that a request marks; the other APIs cache every prefix automatically.
"""

import asyncio
import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.apis import CHAT, GEMINI, MESSAGES, RESPONSES, parse_events
from tests.support.messages import get_message_text, make_assistant_message

CALL_ID_PATTERNS = {"chat": r"(?s).+", "messages": r"[a-zA-Z0-9_-]+", "responses": r"(?s).{1,64}", "gemini": r"(?s).+"}
LOOKBACK_BLOCKS = 20
MODEL_PATHS = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses": RESPONSES,
    "/v1/responses/compact": RESPONSES,
    "/{prefix:v1.*}/models/{model}:{method:generateContent|streamGenerateContent|countTokens}": GEMINI,
    "/openai/deployments/{deployment}/chat/completions": CHAT,
    "/openai/v1/chat/completions": CHAT,
    "/openai/responses": RESPONSES,
    "/openai/v1/responses": RESPONSES,
    "/{prefix:v1.*}/anthropic/models/{model}:{method:rawPredict|streamRawPredict}": MESSAGES,
    "/model/{model}/invoke": MESSAGES,
}


@dataclass
class ReceivedRequest:
    """A model call that the provider received, with its token counts and its error message (`fault`), if any."""

    number: int
    api: object
    path: str
    headers: dict
    raw: bytes
    body: dict
    messages: list  # in Chat Completions format, including system messages
    tokens: int = 0
    cached: int = 0
    written: int = 0
    output: int = 0
    fault: str | None = None
    markers: list = field(default_factory=list)

    @property
    def model(self):
        return self.api.parse_model(self.path, self.body)

    def contains_text(self, text):
        arguments = [call["function"]["arguments"] for m in self.messages for call in m.get("tool_calls") or []]
        return any(text in content for content in [*map(get_message_text, self.messages), *arguments])


def find_pairing_error(messages, id_pattern=CALL_ID_PATTERNS["chat"], async_ids=()):
    """Return a description of the first invalid tool call or tool result in `messages`, or None.

    A call in `async_ids` may have any number of results, anywhere after it.
    """
    pending_ids, used_ids = set(), set()
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if call_id not in pending_ids and not (call_id in async_ids and call_id in used_ids):
                return f"message {index} is a tool result with no pending call"
            pending_ids.discard(call_id)
        elif pending_ids:
            return f"message {index} precedes the results of pending tool calls"
        for call in message.get("tool_calls") or []:
            if call["id"] in used_ids or not re.fullmatch(id_pattern, call["id"]):
                return f"message {index} has an invalid or duplicate call id"
            used_ids.add(call["id"])
            pending_ids |= {call["id"]}.difference(async_ids)
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return f"message {index} has arguments that are not JSON"
    return "the last calls have no results" if pending_ids else None


def _list_async_ids(body):
    """Return the ids of the calls in `body` that are asynchronous, are still running or have further outputs."""
    items = body["input"] if isinstance(body.get("input"), list) else []
    output_counts = Counter(item.get("call_id") for item in items if item.get("type", "").endswith("_output"))
    blocks = [b for turn in body.get("messages", []) if isinstance(turn.get("content"), list) for b in turn["content"]]
    return {
        *(item["call_id"] for item in items if item.get("async")),
        *(call_id for call_id, count in output_counts.items() if count > 1),
        *(block["tool_use_id"] for block in blocks if block.get("status") == "running"),
    }


def _strip_cache_markers(value):
    if isinstance(value, dict):
        return {
            key: _strip_cache_markers(item)
            for key, item in value.items()
            if key not in ("cache_control", "prompt_cache_breakpoint")
        }
    return list(map(_strip_cache_markers, value)) if isinstance(value, list) else value


def _list_blocks(body):
    """Return the blocks of a Messages `body` in Anthropic's cache order: tools, system, messages."""
    contents = [body.get("tools", []), body.get("system", []), *(turn["content"] for turn in body["messages"])]
    return [b for c in contents for b in ([{"type": "text", "text": c}] if isinstance(c, str) else c)]


def _hash_prefixes(items):
    """Yield the hash and the token count of each prefix of `items`."""
    digest, tokens = hashlib.sha256(), 0
    for item in items:
        text = json.dumps(_strip_cache_markers(item), sort_keys=True)
        digest.update(text.encode())
        tokens += len(text.replace("\\n", " ")) // 4
        yield digest.hexdigest()[:24], tokens


def _compute_signatures(received):
    """Return the hash of the preceding prompt for each message, and then for the reply."""
    messages = [{key: value for key, value in m.items() if key != "reasoning_details"} for m in received.messages]
    return [digest for digest, _ in _hash_prefixes([received.body.get("tools", []), *messages])]


class Provider:
    """The mock provider's HTTP server. Use it as an async context manager."""

    def __init__(self):
        self.window = 1_000_000
        self.reply = make_assistant_message("ok")  # or a function from a ReceivedRequest to a message
        self.signs_reasoning = False
        self.override = None  # an async function from the aiohttp request to its response
        self.pause_seconds = 0  # before each event of a stream
        self.received = []
        self.relayed = []  # the requests to other paths, with their bodies
        self._cache = set()
        self.app = web.Application(client_max_size=1 << 30)
        for path, api in MODEL_PATHS.items():
            self.app.router.add_post(path, partial(self._handle_model_call, api))
        self.app.router.add_route("*", "/{path:.*}", self._handle_other_request)

    async def __aenter__(self):
        self._server = TestServer(self.app)
        await self._server.start_server(access_log=None, shutdown_timeout=0.1)
        self.url = f"http://127.0.0.1:{self._server.port}/v1"
        return self

    async def __aexit__(self, *_):
        await self._server.close()

    @property
    def last(self):
        return self.received[-1]

    def block_responses(self):
        """Delay every response until the returned event is set."""
        release_event = asyncio.Event()

        async def wait_for_release(_):
            await release_event.wait()

        self.override = wait_for_release
        return release_event

    async def _handle_other_request(self, request):
        self.relayed.append((request, await request.read()))
        return await self.override(request) if self.override else web.json_response({"path": request.path_qs})

    async def _handle_model_call(self, api, request):
        raw = await request.read()
        body = json.loads(raw)
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = ReceivedRequest(
            len(self.received), api, request.path_qs, headers, raw, body, api.parse_conversation(body)
        )
        self.received.append(received)
        if self.override and (response := await self.override(request)) is not None:
            return response
        prefixes = list(
            _hash_prefixes(_list_blocks(body) if api is MESSAGES else [body.get("tools", []), *received.messages])
        )
        received.tokens = prefixes[-1][1]
        received.fault = self._find_error(received)
        if received.fault or received.tokens > self.window:
            error = (
                api.build_error(received.fault)
                if received.fault
                else api.build_overflow_error(received.tokens, self.window)
            )
            received.fault = error["error"]["message"]
            return web.json_response(error, status=400)
        if request.path.endswith("/count_tokens"):
            return web.json_response({"input_tokens": received.tokens})
        if request.path.endswith(":countTokens"):
            return web.json_response({"totalTokens": received.tokens})
        self._update_cache(received, prefixes)
        message = self.reply(received) if callable(self.reply) else self.reply
        if self.signs_reasoning:
            message = message | {
                "reasoning_details": [{"text": "Thinking.", "signature": _compute_signatures(received)[-1]}]
            }
        received.output = len(json.dumps(message)) // 4
        is_gemini_stream = request.path.endswith(":streamGenerateContent")
        if is_gemini_stream and request.query.get("alt") != "sse":
            return web.json_response(parse_events(b"".join(api.build_events(message, received))))
        if not (body.get("stream") or is_gemini_stream):
            return web.json_response(api.build_reply(message, received))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in api.build_events(message, received):
            await asyncio.sleep(self.pause_seconds)
            await response.write(event)
        return response

    def _find_error(self, received):
        if received.api is MESSAGES and (error := self._find_messages_error(received)):
            return error
        if received.api is GEMINI and (error := self._find_gemini_error(received)):
            return error
        if self.signs_reasoning:
            for index, (message, signature) in enumerate(
                zip(received.messages, _compute_signatures(received), strict=False)
            ):
                if any(reasoning["signature"] != signature for reasoning in message.get("reasoning_details", [])):
                    return f"The thinking of message {index} is bound to a different conversation."
        if "previous_response_id" in received.body:
            return None
        id_pattern = CALL_ID_PATTERNS[received.api.name]
        return find_pairing_error(received.messages, id_pattern, _list_async_ids(received.body))

    def _find_gemini_error(self, received):
        call_count = 0
        for index, turn in enumerate(GEMINI.list_turns(received.body)):
            if turn.keys() - {"role", "parts"} or not turn["parts"]:
                return f"contents[{index}] must have parts, and no unknown field."
            if sum("functionResponse" in part for part in turn["parts"]) != call_count:
                return f"contents[{index}] must have as many function responses as the turn before it has calls."
            calls = [part for part in turn["parts"] if "functionCall" in part]
            if calls and received.model.startswith("gemini-3") and "thoughtSignature" not in calls[0]:
                return f"The function call in contents[{index}] is missing a thought_signature."
            call_count = len(calls)
        return None

    def _find_messages_error(self, received):
        blocks = _list_blocks(received.body)
        received.markers = [(index, b["cache_control"]) for index, b in enumerate(blocks) if "cache_control" in b]
        received.markers += (
            [(len(blocks) - 1, received.body["cache_control"])] if "cache_control" in received.body else []
        )
        has_1h_ttl = [marker.get("ttl") == "1h" for _, marker in received.markers]
        if len(received.markers) > 4 or has_1h_ttl != sorted(has_1h_ttl, reverse=True):
            return "At most 4 markers, and those of 1h first."
        if any(blocks[index].get("type") == "thinking" for index, _ in received.markers):
            return "Thinking cannot carry a marker."
        if any(block.get("type") == "text" and not block["text"].strip() for block in blocks):
            return "Text blocks must be non-empty."
        turns, async_ids = received.body["messages"], _list_async_ids(received.body)
        for index, turn in enumerate(turns):
            turn_blocks = _list_blocks({"messages": [turn]})
            call_ids = {
                b["id"] for b in _list_blocks({"messages": turns[max(0, index - 1) : index]}) if b["type"] == "tool_use"
            }
            result_ids = [b["tool_use_id"] for b in turn_blocks if b["type"] == "tool_result"]
            if (
                not turn_blocks
                or not call_ids <= set(result_ids) <= call_ids | async_ids
                or any(b["type"] != "tool_result" for b in turn_blocks[: len(result_ids)])
            ):
                return f"messages.{index} must begin with exactly the results of the message before it."
        return None

    def _update_cache(self, received, prefixes):
        """Set the cache read and write counts of `received`, and cache its prefixes."""
        prefixes = [(f"{received.model} {digest}", tokens) for digest, tokens in prefixes]
        breakpoints = [index for index, _ in received.markers] if received.api is MESSAGES else range(len(prefixes))
        lookback = LOOKBACK_BLOCKS if received.api is MESSAGES else 1
        candidates = [prefix for end in breakpoints for prefix in prefixes[max(0, end + 1 - lookback) : end + 1]]
        received.cached = max((tokens for digest, tokens in candidates if digest in self._cache), default=0)
        received.written = max((prefixes[end][1] for end in breakpoints), default=0) - received.cached
        self._cache.update(prefixes[end][0] for end in breakpoints)
