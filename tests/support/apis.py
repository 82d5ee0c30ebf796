"""Converters between Chat Completions messages and the wire formats of the four APIs.

Signed reasoning is `reasoning_details: [{"text": ..., "signature": ...}]` on an assistant message. Each `received`
parameter is the `ReceivedRequest` being answered.
"""

import json
from urllib.parse import unquote

from tests.support.messages import MODEL, get_message_text


def _encode_event(payload, has_event_name=False):
    return (
        (f"event: {payload['type']}\n" if has_event_name else "").encode()
        + b"data: "
        + json.dumps(payload).encode()
        + b"\n\n"
    )


def _split_in_half(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _get_parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or [])


def _flatten_parts(parts):
    """Return `parts` without cache markers or annotations. A single text part is returned as a string."""
    if isinstance(parts, str):
        return parts
    stripped = [{k: v for k, v in part.items() if k not in ("cache_control", "annotations")} for part in parts]
    return stripped[0]["text"] if len(stripped) == 1 and stripped[0].get("type") == "text" else stripped or None


def _build_tool_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_events(stream):
    """Return the JSON payloads of the server-sent events in `stream`."""
    lines = stream.decode().splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:") and "[DONE]" not in line[:12]]


class Chat:
    """The OpenAI Chat Completions API, and the base class of the others."""

    name, path, limit_field = "chat", "/chat/completions", "max_tokens"
    usage_field = "usage"

    def get_path(self, body):
        """Return the path, after /v1, to which `body` from `build_request` is posted."""
        return getattr(body, "path", self.path)

    def build_auth_headers(self, key):
        return {"authorization": f"Bearer {key}"}

    def build_request(self, messages, **fields):
        return {"model": MODEL, "messages": messages, **fields}

    def parse_conversation(self, body):
        return body["messages"]

    def parse_model(self, path, body):
        return body.get("model")

    def get_tool_names(self, body):
        return [tool.get("function", tool).get("name") for tool in body.get("tools", [])]

    def build_error(self, message, code=None):
        return {"error": {"message": message, "type": "invalid_request_error", "code": code}}

    def build_overflow_error(self, tokens, window):
        message = f"This model's maximum context length is {window} tokens. Your messages resulted in {tokens} tokens."
        return self.build_error(message, "context_length_exceeded")

    def build_usage(self, received):
        details = {"cached_tokens": received.cached}
        counts = {"prompt_tokens": received.tokens, "completion_tokens": received.output}
        return {**counts, "total_tokens": received.tokens + received.output, "prompt_tokens_details": details}

    def build_reply(self, message, received):
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if message.get("tool_calls") else "stop",
        }
        envelope = {
            "id": f"chatcmpl-{received.number}",
            "object": "chat.completion",
            "created": 0,
            "model": received.model,
        }
        return {**envelope, "choices": [choice], "usage": self.build_usage(received)}

    def build_events(self, message, received):
        reply = self.build_reply(message, received)
        envelope = {key: reply[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        deltas = [{k: v for k, v in message.items() if k not in ("content", "tool_calls")}]
        deltas += [{"content": half} for half in _split_in_half(get_message_text(message)) if half]
        deltas += [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.get("tool_calls") or [])]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": reply["choices"][0]["finish_reason"]})
        events = [_encode_event({**envelope, "choices": [choice]}) for choice in choices]
        if (received.body.get("stream_options") or {}).get("include_usage"):
            events.append(_encode_event({**envelope, "choices": [], "usage": reply["usage"]}))
        return [*events, b"data: [DONE]\n\n"]

    def parse_reply(self, reply):
        return reply["choices"][0]["message"]

    def extract_streamed_text(self, stream):
        return "".join(
            c["delta"].get("content") or "" for event in parse_events(stream) for c in event.get("choices", [])
        )


class Messages(Chat):
    """The Anthropic Messages API."""

    name, path = "messages", "/messages"

    def build_auth_headers(self, key):
        return {"x-api-key": key, "anthropic-version": "2023-06-01"}

    def build_request(self, messages, tools=(), **fields):
        body, remaining = {"model": MODEL, "max_tokens": 1024}, list(messages)
        while remaining and remaining[0]["role"] == "system":
            body.setdefault("system", []).extend(_get_parts(remaining.pop(0)["content"]))
        if tools:
            functions = [tool["function"] for tool in tools]
            body["tools"] = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
        turns = []
        for message in remaining:
            if message["role"] == "tool":
                block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
                turn = {"role": "user", "content": [block]}
            elif message["role"] == "assistant":
                turn = {"role": "assistant", "content": self._build_blocks(message)}
            else:
                turn = message
            previous_content = turns[-1]["content"] if turns and turns[-1]["role"] == turn["role"] == "user" else None
            if isinstance(previous_content, list) and previous_content[-1]["type"] == "tool_result":
                turns[-1] = {"role": "user", "content": [*previous_content, *_get_parts(turn["content"])]}
            else:
                turns.append(turn)
        return {**body, "messages": turns, **fields}

    def _build_blocks(self, message):
        reasoning = message.get("reasoning_details", [])
        blocks = [{"type": "thinking", "thinking": t["text"], "signature": t["signature"]} for t in reasoning]
        blocks += _get_parts(message.get("content") or None)
        for call in message.get("tool_calls") or []:
            arguments = json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
        return blocks

    def parse_conversation(self, body):
        messages = [{"role": "system", "content": part.get("text", "")} for part in _get_parts(body.get("system"))]
        for turn in body["messages"]:
            blocks = _get_parts(turn["content"])
            if turn["role"] == "assistant":
                messages.append(self.parse_reply(turn | {"content": blocks}))
                continue
            while blocks and blocks[0]["type"] == "tool_result":
                block = blocks.pop(0)
                content = _flatten_parts(block.get("content", ""))
                messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content})
            if blocks:
                messages.append({"role": turn["role"], "content": _flatten_parts(blocks)})
        return messages

    def parse_reply(self, reply):
        blocks = reply["content"]
        content_blocks = [block for block in blocks if block["type"] not in ("tool_use", "thinking")]
        message = {"role": "assistant", "content": _flatten_parts(content_blocks)}
        if calls := [block for block in blocks if block["type"] == "tool_use"]:
            json_options = {"separators": (",", ":"), "ensure_ascii": False}
            message["tool_calls"] = [
                _build_tool_call(c["id"], c["name"], json.dumps(c["input"], **json_options)) for c in calls
            ]
        if reasoning := [block for block in blocks if block["type"] == "thinking"]:
            message["reasoning_details"] = [{"text": t["thinking"], "signature": t["signature"]} for t in reasoning]
        return message

    def build_error(self, message, code=None):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    def build_overflow_error(self, tokens, window):
        return self.build_error(f"prompt is too long: {tokens} tokens > {window} maximum")

    def build_usage(self, received):
        return {
            "input_tokens": received.tokens - received.cached - received.written,
            "cache_read_input_tokens": received.cached,
            "cache_creation_input_tokens": received.written,
            "output_tokens": received.output,
        }

    def build_reply(self, message, received):
        envelope = {"id": f"msg_{received.number}", "type": "message", "role": "assistant", "model": received.model}
        stop_fields = {"stop_reason": "tool_use" if message.get("tool_calls") else "end_turn", "stop_sequence": None}
        return {**envelope, "content": self._build_blocks(message), **stop_fields, "usage": self.build_usage(received)}

    def build_events(self, message, received):
        reply = self.build_reply(message, received)
        initial_message = reply | {"content": [], "stop_reason": None, "usage": reply["usage"] | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": initial_message}]
        for index, block in enumerate(reply["content"]):
            if block["type"] == "text":
                empty_fields, deltas = (
                    {"text": ""},
                    [{"type": "text_delta", "text": half} for half in _split_in_half(block["text"])],
                )
            elif block["type"] == "thinking":
                empty_fields = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{field}_delta", field: block[field]} for field in empty_fields]
            else:
                empty_fields, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty_fields})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        stop_fields = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        events += [{"type": "message_delta", "delta": stop_fields, "usage": {"output_tokens": received.output}}]
        return [_encode_event(event, has_event_name=True) for event in [*events, {"type": "message_stop"}]]

    def extract_streamed_text(self, stream):
        return "".join(event.get("delta", {}).get("text", "") for event in parse_events(stream))


class Responses(Chat):
    """The OpenAI Responses API."""

    name, path, limit_field = "responses", "/responses", "max_output_tokens"

    def build_request(self, messages, tools=(), **fields):
        body, remaining = {"model": MODEL, "store": False}, list(messages)
        if remaining and remaining[0]["role"] == "system" and isinstance(remaining[0]["content"], str):
            body["instructions"] = remaining.pop(0)["content"]
        if tools:
            body["tools"] = [{"type": "function", **tool["function"]} for tool in tools]
        if "max_tokens" in fields:
            fields["max_output_tokens"] = fields.pop("max_tokens")
        return {**body, "input": [item for message in remaining for item in self._build_items(message)], **fields}

    def _build_items(self, message):
        def convert_parts(kind):
            return [
                part | {"type": kind} if part["type"] == "text" else part for part in _get_parts(message["content"])
            ]

        if message["role"] == "tool":
            return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
        if message["role"] != "assistant":
            return [{"type": "message", "role": message["role"], "content": convert_parts("input_text")}]
        items = [
            {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": t["text"]}],
                "encrypted_content": t["signature"],
            }
            for t in message.get("reasoning_details", [])
        ]
        if message.get("content"):
            items.append({"type": "message", "role": "assistant", "content": convert_parts("output_text")})
        calls = message.get("tool_calls") or []
        return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]

    def parse_conversation(self, body):
        def normalize_content(content):
            return _flatten_parts([part | {"type": "text"} if "text" in part else part for part in _get_parts(content)])

        messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        for item in items:
            kind = item.get("type", "message")
            if kind.endswith("_call_output"):
                messages.append(
                    {
                        "role": "tool",
                        "tool_call_id": item["call_id"],
                        "content": normalize_content(item["output"]) or "",
                    }
                )
            elif kind in ("reasoning", "function_call", "custom_tool_call") or item.get("role") == "assistant":
                turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
                # Assistant text between a tool call and its output belongs to the turn of that call.
                if not turn or (kind == "message" and turn["content"] and "tool_calls" not in turn):
                    messages.append({"role": "assistant", "content": None})
                self._merge_item(messages[-1], item, kind, normalize_content)
            elif kind == "message":
                messages.append({"role": item["role"], "content": normalize_content(item["content"])})
            else:
                messages.append({"role": kind, "content": json.dumps(item)})
        return messages

    def _merge_item(self, turn, item, kind, normalize_content):
        if kind == "message":
            turn["content"] = normalize_content([*_get_parts(turn["content"]), *_get_parts(item["content"])])
        elif kind == "reasoning":
            reasoning = {
                "text": "".join(s["text"] for s in item["summary"]),
                "signature": item.get("encrypted_content"),
            }
            turn.setdefault("reasoning_details", []).append(reasoning)
        else:
            arguments = item["arguments"] if kind == "function_call" else json.dumps({"input": item["input"]})
            turn.setdefault("tool_calls", []).append(_build_tool_call(item["call_id"], item["name"], arguments))

    def parse_reply(self, reply):
        return self.parse_conversation({"input": reply["output"]})[0]

    def build_overflow_error(self, tokens, window):
        return self.build_error("Your input exceeds the context window of this model.", "context_length_exceeded")

    def build_usage(self, received):
        counts = {
            "input_tokens": received.tokens,
            "output_tokens": received.output,
            "total_tokens": received.tokens + received.output,
        }
        details = {"input_tokens_details": {"cached_tokens": received.cached}}
        return {**counts, **details, "output_tokens_details": {"reasoning_tokens": 0}}

    def build_reply(self, message, received):
        output = [item | {"id": f"item_{received.number}_{n}"} for n, item in enumerate(self._build_items(message))]
        envelope = {"id": f"resp_{received.number}", "object": "response", "created_at": 0, "model": received.model}
        return {**envelope, "status": "completed", "output": output, "usage": self.build_usage(received)}

    def build_events(self, message, received):
        reply = self.build_reply(message, received)
        events = [
            {"type": "response.created", "response": reply | {"status": "in_progress", "output": [], "usage": None}}
        ]
        for index, item in enumerate(reply["output"]):
            empty_fields = {"content": []} if item["type"] == "message" else {}
            events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty_fields})
            if empty_fields:
                position = {"item_id": item["id"], "output_index": index, "content_index": 0}
                part = {"type": "output_text", "text": "", "annotations": []}
                events.append({"type": "response.content_part.added", **position, "part": part})
                events += [
                    {"type": "response.output_text.delta", **position, "delta": h}
                    for h in _split_in_half(get_message_text(message))
                ]
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        events.append({"type": "response.completed", "response": reply})
        return [
            _encode_event(event | {"sequence_number": number}, has_event_name=True)
            for number, event in enumerate(events)
        ]

    def extract_streamed_text(self, stream):
        return "".join(
            event["delta"] for event in parse_events(stream) if event["type"] == "response.output_text.delta"
        )


class GeminiRequest(dict):
    """A request body, with the `path` that names its model and selects streaming."""

    path = ""


class Gemini(Chat):
    """Google's generateContent API. Without `has_call_ids`, calls and responses have no id, as before Gemini 3."""

    name, path = "gemini", f"/models/{MODEL}:generateContent"
    usage_field = "usageMetadata"

    def __init__(self, has_call_ids=True):
        self._has_call_ids = has_call_ids

    def build_auth_headers(self, key):
        return {"x-goog-api-key": key}

    def build_request(self, messages, tools=(), model=MODEL, stream=False, **fields):
        body, remaining, names = GeminiRequest(), list(messages), {}
        body.path = f"/models/{model}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"
        while remaining and remaining[0]["role"] == "system":
            instruction = body.setdefault("systemInstruction", {"parts": []})
            instruction["parts"] += self._build_parts(remaining.pop(0))
        if tools:
            body["tools"] = [{"functionDeclarations": [tool["function"] for tool in tools]}]
        for name, setting in (
            ("max_tokens", "maxOutputTokens"),
            ("temperature", "temperature"),
            ("n", "candidateCount"),
        ):
            if name in fields:
                body.setdefault("generationConfig", {})[setting] = fields.pop(name)
        turns = []
        for message in remaining:
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or []}
            if message["role"] != "tool":
                role = "model" if message["role"] == "assistant" else "user"
                # The API has no system role in the history, so such a message is user text with a label.
                label = {"partMetadata": {"role": "system"}} if message["role"] == "system" else {}
                turns.append({"role": role, "parts": [part | label for part in self._build_parts(message)]})
                continue
            if not (turns and turns[-1]["parts"] and "functionResponse" in turns[-1]["parts"][-1]):
                turns.append({"role": "user", "parts": []})
            turns[-1]["parts"].append(self._build_response(message, names.get(message["tool_call_id"], "bash")))
        body.update(contents=turns, **fields)
        return body

    def _build_id_field(self, call_id):
        return {"id": call_id} if self._has_call_ids else {}

    def _build_response(self, message, name):
        parts = self._build_parts(message)
        output = "\n".join(part["text"] for part in parts if "text" in part)
        response = self._build_id_field(message["tool_call_id"]) | {"name": name, "response": {"output": output}}
        attachments = [part for part in parts if "text" not in part]
        return {"functionResponse": response | ({"parts": attachments} if attachments else {})}

    def _build_parts(self, message):
        reasoning = message.get("reasoning_details", [])
        parts = [{"text": t["text"], "thought": True, "thoughtSignature": t["signature"]} for t in reasoning]
        for part in _get_parts(message.get("content") or None):
            is_text = part["type"] == "text"
            parts.append({"text": part["text"]} if is_text else {"inlineData": {"data": json.dumps(part)}})
        for call in message.get("tool_calls") or []:
            function = {"name": call["function"]["name"], "args": json.loads(call["function"]["arguments"])}
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            signature_field = {"thoughtSignature": signature} if signature else {}
            parts.append({"functionCall": self._build_id_field(call["id"]) | function, **signature_field})
        return parts

    def parse_model(self, path, body):
        return unquote(path.rpartition("/models/")[2].partition(":")[0])

    def get_tool_names(self, body):
        return [function["name"] for tool in body.get("tools", []) for function in tool.get("functionDeclarations", [])]

    def list_turns(self, body):
        """Return the contents of `body`, with the consecutive contents of a streamed model turn merged."""
        turns = []
        for turn in body.get("generateContentRequest", body)["contents"]:
            if turns and turns[-1].get("role") == turn.get("role") == "model":
                turn = turn | {"parts": turns.pop()["parts"] + turn["parts"]}
            turns.append(turn)
        return turns

    def parse_conversation(self, body):
        instruction = body.get("systemInstruction", {"parts": []})
        messages, unanswered_calls = [{"role": "system", "content": part["text"]} for part in instruction["parts"]], []
        for index, turn in enumerate(self.list_turns(body)):
            if turn.get("role") == "model":
                messages.append(self._parse_turn(turn["parts"], f"turn{index}"))
                unanswered_calls = list(messages[-1].get("tool_calls", []))
                continue
            for response in [part["functionResponse"] for part in turn["parts"] if "functionResponse" in part]:
                matches = [call for call in unanswered_calls if call["id"] == response.get("id")] or [
                    call
                    for call in unanswered_calls
                    if call["function"]["name"] == response["name"]
                    and (call["id"].startswith("turn") or "id" not in response)
                ]
                unanswered_calls = [call for call in unanswered_calls if call not in matches[:1]]
                text = response["response"].get("output", json.dumps(response["response"]))
                content = self._parse_parts([{"text": text}, *response.get("parts", [])])
                call_id = matches[0]["id"] if matches else response.get("id")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
            if other_parts := [part for part in turn["parts"] if "functionResponse" not in part]:
                role = other_parts[0].get("partMetadata", {}).get("role", "user")
                messages.append({"role": role, "content": self._parse_parts(other_parts)})
        return messages

    def _parse_parts(self, parts):
        def parse_part(part):
            if "text" in part:
                return {"type": "text", "text": part["text"]}
            data = part.get("inlineData", {}).get("data", "")
            return json.loads(data) if data.startswith("{") else {"type": "unknown", **part}

        return _flatten_parts(list(map(parse_part, parts)))

    def _parse_turn(self, parts, id_prefix):
        content_parts = [part for part in parts if "functionCall" not in part and not part.get("thought")]
        message = {"role": "assistant", "content": self._parse_parts(content_parts)}
        if calls := [part["functionCall"] for part in parts if "functionCall" in part]:
            json_options = {"separators": (",", ":"), "ensure_ascii": False}
            message["tool_calls"] = [
                _build_tool_call(c.get("id", f"{id_prefix}_{n}"), c["name"], json.dumps(c["args"], **json_options))
                for n, c in enumerate(calls)
            ]
        if thoughts := [part for part in parts if part.get("thought")]:
            message["reasoning_details"] = [
                {"text": t["text"], "signature": t.get("thoughtSignature")} for t in thoughts
            ]
        return message

    def parse_reply(self, reply):
        return self._parse_turn(reply["candidates"][0]["content"]["parts"], "reply")

    def build_error(self, message, code=None):
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}

    def build_overflow_error(self, tokens, window):
        return self.build_error(
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."
        )

    def build_usage(self, received):
        counts = {"promptTokenCount": received.tokens, "candidatesTokenCount": received.output}
        cached_count = {"cachedContentTokenCount": received.cached} if received.cached else {}
        return counts | cached_count | {"totalTokenCount": received.tokens + received.output}

    def build_reply(self, message, received):
        candidate = {"content": {"role": "model", "parts": self._build_parts(message)}, "finishReason": "STOP"}
        envelope = {"modelVersion": received.model, "responseId": f"reply{received.number}"}
        return {"candidates": [candidate], "usageMetadata": self.build_usage(received), **envelope}

    def build_events(self, message, received):
        reply, parts = self.build_reply(message, received), []
        for part in self._build_parts(message):
            parts += [{"text": half} for half in _split_in_half(part["text"])] if part.keys() == {"text"} else [part]
        partial_reply = reply | {"usageMetadata": {"promptTokenCount": received.tokens}}
        events = [partial_reply | {"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
        final_candidate = {"content": {"role": "model", "parts": [{"text": ""}]}, "finishReason": "STOP"}
        return [_encode_event(event) for event in [*events, reply | {"candidates": [final_candidate]}]]

    def extract_streamed_text(self, stream):
        parts = [part for event in parse_events(stream) for part in event["candidates"][0]["content"]["parts"]]
        return "".join(part.get("text", "") for part in parts if not part.get("thought"))


CHAT, MESSAGES, RESPONSES, GEMINI = Chat(), Messages(), Responses(), Gemini()
APIS = {api.name: api for api in (CHAT, MESSAGES, RESPONSES)}  # with one fixed path each
ALL_APIS = APIS | {GEMINI.name: GEMINI}
