"""Behavior specific to the OpenAI Responses API."""

import json

import aiohttp
import pytest

from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    MODEL,
    make_session,
    make_tool_output,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)


async def test_string_input_is_forwarded_unchanged(codex):
    raw = json.dumps({"model": MODEL, "instructions": None, "input": "Hello."}).encode()
    assert (await codex.send_request(raw)).raw == raw


async def test_regenerated_item_ids_do_not_change_sent_items(codex):
    def make_body(count, id_prefix):
        request = codex.api.build_request(make_session("Build.", count=count))
        return request | {"input": [item | {"id": f"{id_prefix}_{n}"} for n, item in enumerate(request["input"])]}

    previous_request = await codex.send_request(make_body(2, "first"))
    assert (await codex.send_request(make_body(3, "second"))).body["input"][:-2] == previous_request.body["input"]


async def test_trim_preserves_codex_specific_items(codex):
    codex.daemon.configure(LOW_TRIGGER_CONFIG)
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "exec"}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    items = [tools, {"role": "developer", "content": "Work."}, {"role": "user", "content": "Build."}]
    for n in range(60):
        items += [
            {"type": "custom_tool_call", "call_id": f"c{n}", "name": "exec", "input": f"run(make {n})"},
            {
                "type": "custom_tool_call_output",
                "call_id": f"c{n}",
                "output": [{"type": "input_text", "text": make_tool_output("a", n)}],
            },
            *([update] if n == 5 else []),
        ]
    sent_items = (await codex.send_request({"model": MODEL, "input": items})).body["input"]
    assert codex.provider.last.contains_text("acsd recall")
    assert (sent_items[:3], sent_items[-10:]) == (items[:3], items[-10:])
    assert update in sent_items


async def test_orphan_output_gets_call_of_matching_type(codex):
    items = [{"role": "user", "content": "Go."}, {"type": "custom_tool_call_output", "call_id": "x", "output": "42"}]
    assert (await codex.send_request({"model": MODEL, "input": items})).body["input"][1]["type"] == "custom_tool_call"


async def test_stateful_request_is_metered_but_not_shaped(codex):
    raw = json.dumps(
        codex.api.build_request([make_tool_result("earlier", "42 files")], previous_response_id="resp_1")
    ).encode()
    assert (await codex.send_request(raw)).raw == raw
    assert codex.daemon.query_rows("SELECT album FROM calls") == [{"album": None}]


async def test_automatic_provider_compaction_is_metered_but_not_shaped(codex):
    codex.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session("Build.", count=60)
    assert (await codex.send_request(history, context_management=[{"type": "compaction"}])).messages == history


@pytest.mark.parametrize("method", ["path", "trigger"])
async def test_explicit_provider_compaction_is_metered_and_starts_new_history(codex, method):
    codex.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session("Build.", count=60)
    previous_request, body = (
        await codex.send_request(history),
        codex.api.build_request([*history, *make_tool_turns("b", 1)]),
    )
    body["input"] += [{"type": "compaction_trigger"}] * (method == "trigger")
    upstream_request = await codex.send_request(body, path="/responses/compact" if method == "path" else None)
    assert upstream_request.body["input"] == previous_request.body["input"] + body["input"][len(history) - 1 :]
    assert len(codex.daemon.query_rows("SELECT id FROM calls WHERE cost_usd > 0")) == 2

    compacted_body = codex.api.build_request([history[0], make_user_message("Build.")])
    compacted_body["input"].append({"type": "compaction", "encrypted_content": "opaque"})
    assert (await codex.send_request(compacted_body)).body == compacted_body


async def test_websocket_upgrade_is_rejected_with_426(codex):
    with pytest.raises(aiohttp.WSServerHandshakeError) as error:
        await codex.http_client.ws_connect(f"{codex.daemon.url}/v1/responses")
    assert error.value.status == 426
    assert not codex.provider.relayed
