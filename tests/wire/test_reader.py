"""Request parsing: edge cases pass unchanged, invalid requests get errors, and caching never affects the result."""

import gzip
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acsd.wire import DIALECTS
from acsd.wire.reader import Reader
from tests.support.apis import ALL_APIS, GEMINI, Gemini
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    get_message_text,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

EDGE_CASE_TEXTS = ["cut emoji \ud83d", "<|endoftext|>", "nul \0 byte", 'a "quote" ]} and \\', " " * 40_000 + "x"]


@pytest.mark.parametrize("text", EDGE_CASE_TEXTS, ids=lambda text: ascii(text[:12]))
async def test_edge_case_text_survives_rewrite_and_restart(agent, text):
    messages = [
        make_system_message(text),
        make_user_message(text),
        make_tool_call("x"),
        make_tool_result("x", text),
        make_tool_call("x"),
        make_tool_result("x", text),
    ]
    for _ in range(2):
        upstream_request = await agent.send_request(messages, text[:5].strip("\0 ") or "s", seed=10**30, user=text)
        assert [get_message_text(message) for message in upstream_request.messages] == [text, text, "", text, "", text]
        assert upstream_request.body["seed"] == 10**30
        await agent.daemon.restart()


async def test_trim_preserves_images_unknown_fields_and_large_integers(chat):
    chat.daemon.configure(LOW_TRIGGER_CONFIG)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
    history = make_session("Look.", count=60)
    history[1] = make_user_message([{"type": "text", "text": "Look."}, image]) | {"x_custom": {"id": 2**80}}
    history += [{"role": "function", "name": "legacy", "content": "old style"}, make_user_message("Go on.")]
    upstream_request = await chat.send_request(history, vendor={"a": [1.5]})
    assert upstream_request.contains_text("acsd recall")
    assert (upstream_request.messages[1], upstream_request.messages[-2], upstream_request.body["vendor"]) == (
        history[1],
        history[-2],
        {"a": [1.5]},
    )


async def test_large_integers_keep_full_precision(chat):
    for number in (2**70, 2**70 + 1):
        assert (await chat.send_request([make_user_message("Hi.") | {"n": number}])).messages[0]["n"] == number


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
async def test_compressed_body_is_decompressed(agent, encoding, compress):
    raw = json.dumps(agent.api.build_request([make_user_message("Hi.")])).encode()
    upstream_request = await agent.send_request(compress(raw), headers={"content-encoding": encoding})
    assert upstream_request.raw == raw and "content-encoding" not in upstream_request.headers


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b"", "must be a JSON object"),
        (b"[]", "must be a JSON object"),
        (b'{"model": ', "not valid JSON"),
        (b'{"HISTORY": [{"role": "user", "content": "a"}]} x', "not valid JSON"),
        (b'{"HISTORY": [{"role": "user", "content": "a"},]}', "not valid JSON"),
        (b'{"HISTORY": [{"role": "user" "content": "a"}]}', "not valid JSON"),
        (b'{"HISTORY": [{"role": "user", "content": "\xff"}]}', "not valid JSON"),
        (b'{"HISTORY": 7}', "`HISTORY` must be"),
        (b'{"HISTORY": [{"role": "user", "content": "a"}, 7]}', "`HISTORY[1]` must be an object"),
        (b'{"HISTORY": [{"role": "user", "content": 7}]}', "`HISTORY[0]` has a `content`"),
        (b'{"model": 7, "HISTORY": [{"role": "user", "content": "a"}]}', "`model` must be a string"),
        (b'{"a": 1, "a": 2}', "twice"),
        (b'{"a": ' + b"[" * 100_000, "200 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_invalid_request_gets_api_error_and_stores_nothing(agent, body, expected_message):
    field = DIALECTS[agent.api.name].history_field
    if agent.api is GEMINI and ("`content`" in expected_message or "`model`" in expected_message):
        pytest.skip("a Gemini body has no such field")
    async with agent.post(body.replace(b"HISTORY", field.encode())) as response:
        error_body = await response.json()
    assert response.status == 400
    assert error_body.keys() == agent.api.build_error("").keys()
    assert expected_message.replace("HISTORY", field) in error_body["error"]["message"]
    assert not agent.provider.received
    assert not agent.daemon.query_rows("SELECT 1 FROM albums UNION SELECT 1 FROM calls")


async def test_size_limit_applies_after_decompression(chat):
    oversized_body = gzip.compress(b" " * (129 << 20), compresslevel=1)
    for body, status in ((oversized_body, 413), (b"not gzip", 400)):
        async with chat.post(body, headers={"content-encoding": "gzip"}) as response:
            assert response.status == status
            assert (await response.json())["error"]["message"]


MESSAGE_GROUPS = [
    [make_user_message("a")],
    [make_user_message("ab")],
    [make_assistant_message("b")],
    [make_system_message("s")],
    [make_tool_call("x", "y"), make_tool_result("x", "1"), make_tool_result("y", "2")],
]
MESSAGE_GROUPS += [
    [make_assistant_message("c") | make_tool_call("z") | {"content": "c"}],
    [make_tool_result("z", "3")],
    [make_user_message("long " * 200)],
]


@settings(max_examples=300)
@given(
    st.sampled_from([*ALL_APIS.values(), Gemini(has_call_ids=False)]),
    st.lists(st.tuples(st.integers(0, 12), st.lists(st.sampled_from(MESSAGE_GROUPS), max_size=4)), max_size=6),
)
def test_cached_reader_matches_new_reader(api, edits):
    name = api.name
    reader, groups = Reader(DIALECTS[name]), [[make_user_message("task")], [make_user_message("long " * 200)]]
    for index, replacement in edits:
        groups[2 + index : 3 + index] = replacement
        if index > 8:  # another first message, and perhaps a shifted history
            groups[: index - 8] = [[make_user_message(f"task {index}")]]
        body = json.dumps(api.build_request([message for group in groups for message in group])).encode()
        cached, uncached = (
            current_reader.read_request(body).conversation for current_reader in (reader, Reader(DIALECTS[name]))
        )
        assert [entry.raw for entry in cached.entries] == [entry.raw for entry in uncached.entries]


@pytest.mark.parametrize("api", ALL_APIS.values(), ids=ALL_APIS)
@pytest.mark.parametrize("is_sliding", [True, False], ids=["sliding window", "changing first message"])
def test_shifted_history_is_parsed_and_cached_once(api, is_sliding):
    reader, turns = Reader(DIALECTS[api.name]), make_session("Port it.", count=60, tokens=200)[2:]
    for number in range(5):
        task = make_user_message("Port it." if is_sliding else f"Port it. Call {number}.")
        body = json.dumps(api.build_request([task, *turns[2 * number * is_sliding : 80 + 2 * number]])).encode()
        entries = reader.read_request(body, max_new_bytes=len(body) // 10 if number else None).conversation.entries
        expected_entries = Reader(reader.dialect).read_request(body).conversation.entries
        assert [entry.raw for entry in entries] == [entry.raw for entry in expected_entries]
    assert len(reader.histories.values()) == 1


@given(st.lists(st.text('\\"]},a\n', max_size=12), min_size=1, max_size=4))
def test_scanner_finds_message_boundaries_with_backslashes_and_quotes(texts):
    messages = [make_user_message(text) | {"name": json.dumps(json.dumps(text))} for text in texts]
    request = Reader(DIALECTS["chat"]).read_request(json.dumps({"messages": messages, "model": "m"}).encode())
    assert [json.loads(entry.raw) for entry in request.conversation.entries] == messages
