"""Converters from Chat Completions messages to each agent's transcript format. The content is synthetic."""

import json
from datetime import UTC, datetime

from tests.support.messages import MODEL

START_TIME = 1_790_000_000


def format_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_timestamp(seconds):
    return datetime.fromtimestamp(START_TIME + seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _list_tool_calls(message):
    return [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or []]


def _build_text_parts(message, kind="text"):
    return [{"type": kind, "text": message["content"]}] if message["content"] else []


def make_claude_record(uuid, parent, kind, content=None, seconds=0, reply=None, **fields):
    record = {"parentUuid": parent, "isSidechain": False, "sessionId": "s", "type": kind, "uuid": uuid}
    if content is not None:
        record["message"] = {"role": kind, "content": content} | ({"id": reply, "model": MODEL} if reply else {})
    return record | {"timestamp": format_timestamp(seconds)} | fields


def make_claude_code_transcript(messages, pause=1):
    records = [{"type": "summary", "summary": "A title", "leafUuid": "elsewhere"}]
    for index, message in enumerate(messages):
        kind, contents = "user", [message["content"]]
        if message["role"] == "tool":
            contents = [
                [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
            ]
        elif message["role"] == "assistant":
            tool_uses = [
                {"type": "tool_use", "id": i, "name": n, "input": json.loads(a)}
                for i, n, a in _list_tool_calls(message)
            ]
            kind, contents = "assistant", [[block] for block in _build_text_parts(message) + tool_uses]
        for content in contents:
            reply = f"msg_{index}" if kind == "assistant" else None
            records.append(
                make_claude_record(f"u{len(records)}", records[-1].get("uuid"), kind, content, index * pause, reply)
            )
    return records


def make_codex_record(kind, seconds=0, **payload):
    return {"timestamp": format_timestamp(seconds), "type": kind, "payload": payload}


def make_codex_transcript(messages, pause=1):
    records = [make_codex_record("session_meta", id="s", cwd="/src"), make_codex_record("turn_context", model=MODEL)]
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            items = [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
        else:
            content = _build_text_parts(message, "output_text" if message["role"] == "assistant" else "input_text")
            items = [{"type": "message", "role": message["role"], "content": content}] * bool(content)
            items += [
                {"type": "function_call", "call_id": i, "name": n, "arguments": a}
                for i, n, a in _list_tool_calls(message)
            ]
        records += [make_codex_record("response_item", index * pause, **item) for item in items]
    return records


def make_pi_transcript(messages, pause=1):
    records = [{"type": "session", "version": 3, "id": "s", "timestamp": format_timestamp(0), "cwd": "/src"}]
    for index, message in enumerate(messages):
        pi_message = {"role": message["role"], "content": _build_text_parts(message)}
        if message["role"] == "tool":
            pi_message |= {"role": "toolResult", "toolCallId": message["tool_call_id"]}
        elif message["role"] == "assistant":
            calls = [
                {"type": "toolCall", "id": i, "name": n, "arguments": json.loads(a)}
                for i, n, a in _list_tool_calls(message)
            ]
            pi_message |= {"content": pi_message["content"] + calls, "model": MODEL, "stopReason": "stop"}
        parent = f"e{index - 1}" if index else None
        records.append(
            {
                "type": "message",
                "id": f"e{index}",
                "parentId": parent,
                "timestamp": format_timestamp(index * pause),
                "message": pi_message,
            }
        )
    return records


def make_opencode_transcript(messages, pause=1):
    """Return an export in the format of opencode 1."""
    outputs, rows = _get_tool_outputs(messages), []
    for index, message in enumerate(messages):
        info = {"role": message["role"], "modelID": MODEL, "time": {"created": 1000 * (START_TIME + index * pause)}}
        tool_parts = [
            {"type": "tool", "callID": i, "tool": n, "state": {"input": json.loads(a), "output": outputs[i]}}
            for i, n, a in _list_tool_calls(message)
        ]
        if message["role"] != "tool":
            rows.append({"info": info, "parts": _build_text_parts(message) + tool_parts})
    return [{"info": {"id": "ses_1", "directory": "/src"}, "messages": rows}]


def make_gemini_transcript(messages, pause=1):
    """Return JSON Lines in which each reply is logged again with its tool calls and their results."""
    outputs, records = _get_tool_outputs(messages), [{"sessionId": "s", "projectHash": "p"}]
    for index, message in enumerate(messages):
        record = {"id": f"m{index}", "timestamp": format_timestamp(index * pause), "content": message["content"] or ""}
        if message["role"] == "assistant":
            calls = [
                {"id": i, "name": n, "args": json.loads(a), "result": [_make_function_response(i, outputs[i])]}
                for i, n, a in _list_tool_calls(message)
            ]
            record |= {"type": "gemini", "model": MODEL}
            records += [record, {"$set": {"lastUpdated": record["timestamp"]}}, record | {"toolCalls": calls}]
        elif message["role"] == "tool":
            part = _make_function_response(message["tool_call_id"], message["content"])
            records.append(record | {"type": "user", "content": [part]})
        else:
            records.append(record | {"type": "user"})
    return records


def _get_tool_outputs(messages):
    return {message["tool_call_id"]: message["content"] for message in messages if message["role"] == "tool"}


def _make_function_response(call_id, output):
    return {"functionResponse": {"id": call_id, "response": {"output": output}}}


def make_chat_transcript(messages, pause=1):
    return [{"model": MODEL, "messages": messages, "times": [index * pause for index in range(len(messages))]}]
