"""Every tool call is directly followed by exactly one result."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acsd.config.schema import WaterlineSettings
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Prompt, wrap_entries
from acsd.shaping.repair import LATE_RESULT, NO_RESULT, repair_tool_calls
from acsd.wire import DIALECTS
from acsd.wire.reader import Reader
from tests.support.apis import APIS
from tests.support.messages import (
    get_message_text,
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)
from tests.support.provider import CALL_ID_PATTERNS, find_pairing_error


def list_result_texts(upstream_request):
    return [get_message_text(message) for message in upstream_request.messages if message["role"] == "tool"]


async def test_missing_result_gets_stable_placeholder(agent):
    messages = [
        make_user_message("Go."),
        make_tool_call("x", "y"),
        make_tool_result("x", "first"),
        make_user_message("Stop."),
    ]
    before = await agent.send_request(messages)
    assert list_result_texts(before) == ["first", NO_RESULT]
    assert (await agent.send_request([*messages, *make_tool_turns("a", 1)])).messages[:-2] == before.messages


async def test_missing_result_is_restored_if_exactly_one_was_recorded(agent):
    await agent.send_conversation([make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "42 files")])
    assert list_result_texts(
        await agent.send_request([make_user_message("Go."), make_tool_call("x"), make_user_message("And?")])
    ) == ["42 files"]
    await agent.send_request([make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "43 files")])
    assert list_result_texts(
        await agent.send_request([make_user_message("Go."), make_tool_call("x"), make_user_message("Well?")])
    ) == [NO_RESULT]


async def test_result_is_not_restored_from_another_call_with_same_id(agent):
    history = [make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "first run")]
    await agent.send_conversation(history)
    assert list_result_texts(await agent.send_request([*history, make_tool_call("x"), make_user_message("And?")])) == [
        "first run",
        NO_RESULT,
    ]


async def test_result_is_not_restored_for_another_key(agent):
    await agent.send_conversation([make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "private")])
    assert list_result_texts(
        await agent.send_request(
            [make_user_message("Go."), make_tool_call("x"), make_user_message("And?")], key="sk-other"
        )
    ) == [NO_RESULT]


async def test_orphan_result_gets_call_and_keeps_text(agent):
    assert list_result_texts(
        await agent.send_request(
            [make_user_message("Go."), make_tool_result("gone", "42 files"), make_user_message("And?")]
        )
    ) == ["42 files"]


async def test_late_result_replaces_placeholder(agent):
    history = [make_user_message("Go."), make_tool_call("x"), make_user_message("Hurry.")]
    await agent.send_request(history)
    upstream_request = await agent.send_request(
        [*history, make_assistant_message("Waiting."), make_tool_result("x", "real output"), make_user_message("Now?")]
    )
    assert list_result_texts(upstream_request) == ["real output"]
    assert upstream_request.messages[2]["role"] == "tool"


async def test_moved_last_result_is_replaced_by_user_message(agent):
    upstream_request = await agent.send_request(
        [
            make_user_message("Go."),
            make_tool_call("x"),
            make_user_message("Hurry."),
            make_assistant_message("Waiting."),
            make_tool_result("x", "real output"),
        ]
    )
    assert (list_result_texts(upstream_request), upstream_request.messages[-1]) == (
        ["real output"],
        make_user_message(LATE_RESULT),
    )


async def test_real_result_replaces_client_placeholder(agent):
    messages = [
        make_user_message("Go."),
        make_tool_call("x"),
        make_tool_result("x", "No result provided"),
        make_user_message("Summary."),
        make_tool_result("x", "real output"),
    ]
    assert list_result_texts(await agent.send_request(messages)) == ["real output"]


async def test_two_real_results_for_one_call_are_both_kept(agent):
    assert list_result_texts(
        await agent.send_request(
            [make_user_message("Go."), make_tool_call("x"), make_tool_result("x", "one"), make_tool_result("x", "two")]
        )
    ) == ["one", "two"]


async def test_duplicate_id_repair_is_deterministic_across_restart(agent):
    messages = [
        make_user_message("Go."),
        *(message for n in range(4) for message in (make_tool_call("x"), make_tool_result("x", f"run {n}"))),
    ]
    before = await agent.send_conversation(messages)
    assert list_result_texts(before) == [f"run {n}" for n in range(4)]
    await agent.daemon.restart()
    assert (await agent.send_request(messages, "another", key="sk-other")).messages == before.messages


async def test_invalid_call_id_is_replaced(agent):
    invalid_id = "functions.bash:" + "0" * 70
    upstream_request = await agent.send_request(
        [make_user_message("Go."), make_tool_call(invalid_id), make_tool_result(invalid_id, "done")], model="gpt-5.4"
    )
    assert len(upstream_request.messages[1]["tool_calls"][0]["id"]) <= 40


async def test_truncated_arguments_are_wrapped_in_valid_json(chat):
    upstream_request = await chat.send_request(
        [
            make_user_message("Go."),
            make_tool_call("x", arguments='{"command": "make che'),
            make_tool_result("x", "bad arguments"),
        ]
    )
    assert json.loads(upstream_request.messages[1]["tool_calls"][0]["function"]["arguments"]) == {
        "incomplete_arguments": '{"command": "make che'
    }


async def test_synthetic_turn_has_required_reasoning_field(chat):
    reasoning_turn = make_tool_call("x") | {"reasoning_content": "Build first."}
    upstream_request = await chat.send_request(
        [make_user_message("Go."), reasoning_turn, make_tool_result("x", "built"), make_tool_result("gone", "42 files")]
    )
    assert [
        message.get("reasoning_content") for message in upstream_request.messages if message["role"] == "assistant"
    ] == ["Build first.", " "]
    upstream_request = await chat.send_request(
        [make_user_message("Begin."), make_tool_result("gone", "42 files")], model="deepseek-chat"
    )
    assert upstream_request.messages[1]["reasoning_content"] == " "


IDS = st.sampled_from(["a", "b", "a-1", "a1", "c.d", ""])
CHAINS = st.lists(
    st.one_of(
        st.builds(lambda ids: make_tool_call(*ids), st.lists(IDS, min_size=1, max_size=3)),
        IDS.map(lambda call_id: ("result", call_id)),
        st.just(make_user_message("More.")),
        st.just(make_assistant_message("Well.")),
    ),
    max_size=12,
)


@settings(max_examples=300)
@given(st.sampled_from(sorted(APIS)), CHAINS)
def test_repair_is_valid_lossless_and_idempotent(name, chain):
    api, reader = APIS[name], Reader(DIALECTS[name])
    context = ShapingContext(reader.dialect, "any", 0, WaterlineSettings(), call_id_pattern=CALL_ID_PATTERNS[name])
    messages = [
        make_tool_result(message[1], f"output {n}.") if isinstance(message, tuple) else message
        for n, message in enumerate(chain)
    ]

    def repair_body(body):
        request = reader.read_request(body)
        sent_messages, _ = repair_tool_calls(wrap_entries(request.conversation.entries), context)
        assert repair_tool_calls(sent_messages, context) == (sent_messages, [])
        return request.render_body(Prompt(request.conversation.preamble, sent_messages), {})

    repaired_body = repair_body(json.dumps(api.build_request([make_user_message("Go."), *messages])).encode())
    upstream_messages = api.parse_conversation(json.loads(repaired_body))
    async_ids = {message.get("tool_call_id") for message in upstream_messages if reader.dialect.pairs_by_id}
    assert find_pairing_error(upstream_messages, CALL_ID_PATTERNS[name], async_ids) is None
    assert {get_message_text(message) for message in messages} <= {
        get_message_text(message) for message in upstream_messages
    } | {"Well.", ""}
    assert repair_body(repaired_body) == repaired_body


async def test_switch_to_model_with_stricter_ids_repairs_entire_history(chat):
    long_id = "functions.bash:" + "0" * 40
    history = [
        make_user_message("Go."),
        make_tool_call(long_id),
        make_tool_result(long_id, "done"),
        *make_tool_turns("a", 2),
    ]
    assert (await chat.send_conversation(history)).messages == history
    assert not (await chat.send_request([*history, *make_tool_turns("b", 1)], model="gpt-5.4")).raw.count(
        long_id.encode()
    )


async def test_orphan_result_with_previously_used_id_gets_new_id(agent):
    history = [make_user_message("Go."), *make_tool_turns("a", 3)]
    await agent.send_conversation(history)
    assert list_result_texts(await agent.send_request([*history, make_tool_result("a0", "again")]))[-1] == "again"


async def test_real_result_resembling_placeholder_is_kept(agent):
    messages = [
        make_user_message("Go."),
        make_tool_call("x"),
        make_tool_result("x", "grep: no results; 3 tests cancelled"),
        make_user_message("On."),
        make_tool_result("x", "more"),
    ]
    assert list_result_texts(await agent.send_request(messages)) == ["grep: no results; 3 tests cancelled", "more"]


async def test_restored_result_keeps_original_position(agent):
    before = await agent.send_conversation(
        [make_user_message("Go."), make_tool_call("x", "y"), make_tool_result("x", "1"), make_tool_result("y", "2")]
    )
    assert (
        await agent.send_request(
            [make_user_message("Go."), make_tool_call("x", "y"), make_tool_result("y", "2"), make_user_message("And?")]
        )
    ).messages[:-1] == before.messages


def make_call_item(call_id, item_type="function_call", **fields):
    return {"type": item_type, "call_id": call_id, "name": "run", "arguments": "{}", **fields}


def make_output_item(call_id, item_type="function_call_output"):
    return {"type": item_type, "call_id": call_id, "output": item_type}


def make_use_message(call_id, block_type="tool_use"):
    return make_assistant_message([{"type": block_type, "id": call_id, "name": "run", "input": {}}])


def make_result_block(call_id, block_type="tool_result", **fields):
    return {"type": block_type, "tool_use_id": call_id, "content": f"{call_id} {fields}", **fields}


ASYNC_CALL, WAIT = make_call_item("a", **{"async": True}), [make_assistant_message("Wait."), make_user_message("Well?")]
RUNNING = [make_use_message("a"), make_user_message([make_result_block("a", status="running")])]
VALID_HISTORIES = {
    "unanswered async call": ("responses", [ASYNC_CALL, make_user_message("Meanwhile.")]),
    "late async output": (
        "responses",
        [ASYNC_CALL, make_call_item("b"), make_output_item("b"), *WAIT, make_output_item("a")],
    ),
    "further output": ("responses", [make_call_item("a"), make_output_item("a"), *WAIT, make_output_item("a")]),
    "program": ("responses", [{"type": "program", "call_id": "p"}, make_output_item("p", "program_output")]),
    "shell output by id": (
        "responses",
        [make_call_item("s", "local_shell_call"), {"type": "local_shell_call_output", "id": "s"}],
    ),
    "unknown call": ("responses", [{"type": "job", "call_id": "j"}, make_output_item("j")]),
    "unknown result": ("responses", [make_call_item("a"), {"type": "job_result", "call_id": "a"}]),
    "unknown item between": (
        "responses",
        [make_call_item("a"), {"type": "note"}, make_call_item("b"), make_output_item("a"), make_output_item("b")],
    ),
    "final result first": (
        "messages",
        [*RUNNING, make_use_message("b"), make_user_message([make_result_block("a"), make_result_block("b")])],
    ),
    "final result alone": ("messages", [*RUNNING, WAIT[0], make_user_message([make_result_block("a")])]),
    "unknown call block": ("messages", [make_use_message("a", "job_use"), make_user_message([make_result_block("a")])]),
}


@pytest.mark.parametrize("name", VALID_HISTORIES)
def test_valid_asynchronous_and_unknown_items_are_not_repaired(name):
    api_name, items = VALID_HISTORIES[name]
    dialect = DIALECTS[api_name]
    body = json.dumps({"model": "any", dialect.history_field: [make_user_message("Go."), *items]}).encode()
    sent_messages = wrap_entries(Reader(dialect).read_request(body).conversation.entries)
    context = ShapingContext(dialect, "any", 0, WaterlineSettings())
    for repaired_count in (0, len(sent_messages) - 1):
        assert repair_tool_calls(sent_messages, context, repaired_count) == (sent_messages, [])
